"""Fuse adjacent pointwise operations into one kernel, with intermediate results in registers.

Each result is still rounded as if it had been stored, so fusion is bit-exact.
"""

from collections.abc import Container, Iterator, Sequence

from stagebench.backends.torch.jit.compiler import kernels
from stagebench.backends.torch.jit.compiler.kernels import RowAccess, Slot, Stage
from stagebench.backends.torch.jit.compiler.launches import Launch, PointwiseOp
from stagebench.backends.torch.jit.compiler.tape import Call
from stagebench.backends.torch.jit.compiler.vectors import Processor
from stagebench.backends.torch.jit.compiler.views import View

MIN_ELEMENT_COUNT = 512
"""The element count below which compiling a fused kernel takes more time than fusion saves."""
MAX_STAGES = kernels.MAX_OPERAND_COUNT // 4
"""A stage has at most four operands: one result and three inputs."""


def fuse_pointwise(
    steps: Sequence[Launch | PointwiseOp | Call],
    scratch_buffer_ids: Container[int],
    processor: Processor,
) -> Iterator[Launch | Call]:
    """Yield `steps`, with each group of adjacent pointwise operations compiled to one launch."""
    last_use_indices = {
        view.buffer_id: step_index for step_index, step in enumerate(steps) for view in step.views
    }
    step_index = 0
    while step_index < len(steps):
        step = steps[step_index]
        if not isinstance(step, PointwiseOp):
            yield step
            step_index += 1
            continue
        op_group = _collect_fusible_ops(
            step, steps[step_index + 1 : step_index + MAX_STAGES], processor.lanes
        )
        step_index += len(op_group)
        result_buffer_ids = (op.views[0].buffer_id for op in op_group)
        dead_buffer_ids = {
            buffer_id
            for buffer_id in result_buffer_ids
            if buffer_id in scratch_buffer_ids and last_use_indices[buffer_id] < step_index
        }
        yield _compile_group(op_group, dead_buffer_ids, processor)


def _collect_fusible_ops(
    first_op: PointwiseOp, following_steps: Sequence[Launch | PointwiseOp | Call], lane_count: int
) -> list[PointwiseOp]:
    op_group = [first_op]
    for step in following_steps:
        extended_group = (
            _try_extend_group(op_group, step, lane_count) if isinstance(step, PointwiseOp) else None
        )
        if extended_group is None:
            break
        op_group = extended_group
    return op_group


def _try_extend_group(
    op_group: list[PointwiseOp], candidate_op: PointwiseOp, lane_count: int
) -> list[PointwiseOp] | None:
    """Return `op_group` with `candidate_op` appended, or None if fusion is not possible."""
    group_result, candidate_result = op_group[0].views[0], candidate_op.views[0]
    if not (
        op_group[0].is_vectorized
        and candidate_op.is_vectorized
        and group_result.element_count == candidate_result.element_count >= MIN_ELEMENT_COUNT
    ):
        return None
    if group_result.shape != candidate_result.shape:
        if (
            group_result.shape[-1] == group_result.element_count
            and candidate_result.shape[-1] % lane_count == 0
        ):
            op_group = [_reshape_operands(op, candidate_result.shape) for op in op_group]
        elif (
            candidate_result.shape[-1] == candidate_result.element_count
            and group_result.shape[-1] % lane_count == 0
        ):
            candidate_op = _reshape_operands(candidate_op, group_result.shape)
        else:
            return None
    return (
        None if any(_has_hazard(op, candidate_op) for op in op_group) else [*op_group, candidate_op]
    )


def _reshape_operands(op: PointwiseOp, shape: tuple[int, ...]) -> PointwiseOp:
    return op._replace(views=[view.reshape_row(shape) for view in op.views])


def _has_hazard(earlier_op: PointwiseOp, later_op: PointwiseOp) -> bool:
    """Return whether either operation writes memory that the other accesses at another index."""
    for writing_op, accessing_op in ((earlier_op, later_op), (later_op, earlier_op)):
        result_view = writing_op.views[0]
        for view in accessing_op.views:
            if result_view.may_overlap(view) and (view != result_view or result_view.is_broadcast):
                return True
    return False


def _collect_loaded_views(op_group: Sequence[PointwiseOp]) -> list[View]:
    """Return the input views that no earlier operation in `op_group` has produced."""
    loaded_views: dict[View, None] = {}
    written_views = set()
    for result_view, *input_views in (op.views for op in op_group):
        loaded_views |= dict.fromkeys(view for view in input_views if view not in written_views)
        written_views.add(result_view)
    return list(loaded_views)


def _compile_group(
    op_group: Sequence[PointwiseOp], dead_buffer_ids: set[int], processor: Processor
) -> Launch:
    """Compile `op_group` to one launch. Results in `dead_buffer_ids` stay in registers."""
    loaded_views = _collect_loaded_views(op_group)
    slot_by_view = {view: Slot(slot_index) for slot_index, view in enumerate(loaded_views)}
    stages = []
    stored_slot_by_view = {}
    for slot_index, op in enumerate(op_group, start=len(loaded_views)):
        result_view, input_views = op.views[0], iter(op.views[1:])
        arguments = [
            slot_by_view[next(input_views)] if type(arg) is Slot else arg for arg in op.arguments
        ]
        stages.append(Stage(op.formula, tuple(arguments)))
        slot_by_view[result_view] = Slot(slot_index)
        if result_view.buffer_id not in dead_buffer_ids:
            stored_slot_by_view[result_view] = slot_by_view[result_view]
    views = [*stored_slot_by_view, *loaded_views]
    is_vectorized = op_group[0].is_vectorized
    column_count = views[0].shape[-1]
    lane_count = processor.lanes if is_vectorized else 1
    if (
        is_vectorized
        and views[0].element_count >= MIN_ELEMENT_COUNT
        and column_count % (2 * lane_count) == 0
    ):
        lane_count *= 2  # interleave two vectors to hide instruction latency
    read_accesses = [
        RowAccess.BROADCAST if is_vectorized and not view.strides[-1] else RowAccess.CONTIGUOUS
        for view in loaded_views
    ]
    kernel_address = kernels.compile_pointwise(
        processor,
        tuple(read_accesses),
        tuple(stages),
        (*stored_slot_by_view.values(),),
        lane_count,
        column_count % lane_count > 0,
    )
    mismatched_buffer_ids = {view.buffer_id for view in loaded_views if view[1:] != views[0][1:]}
    return Launch(
        kernel_address,
        views,
        overwritable_buffer_ids=[
            view.buffer_id for view in loaded_views if view.buffer_id not in mismatched_buffer_ids
        ],
    )
