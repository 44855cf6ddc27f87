"""Lower pointwise operations, reductions and matrix products in any layout to kernel launches."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from stagebench.backends.torch.jit.compiler import kernels
from stagebench.backends.torch.jit.compiler.buffers import Buffers
from stagebench.backends.torch.jit.compiler.formulas import Formula, NoKernelError, emit_copy
from stagebench.backends.torch.jit.compiler.kernels import RowAccess, Slot
from stagebench.backends.torch.jit.compiler.vectors import Processor
from stagebench.backends.torch.jit.compiler.views import View, coalesce_dims

MAX_DEPTH = 192
"""The maximum block depth of a matrix product, so that the right operand stays in L1 cache."""
CORE_CACHE_BYTES = 2**19
"""Approximate capacity of the per-core cache."""
MAX_REDUCTION_LENGTH = 2**14
"""The term count above which torch's pairwise sum is measurably more accurate than a serial sum."""
_TENSOR_SLOT = Slot(0)


class Launch(NamedTuple):
    """One call of a kernel."""

    kernel_address: int
    views: Sequence[View]
    """The operands, output first. Each has two outer dimensions, then two matrix dimensions."""
    depth: int = 0
    overwritable_buffer_ids: Sequence[int] = ()
    """The IDs of the input buffers that have the output's layout, so may be overwritten."""

    def encode_row(self) -> list[int]:
        """Return the launch as the row of integers that the kernels read."""
        encoded_fields = [self.kernel_address, len(self.views), *self.views[0].shape, self.depth]
        for view in self.views:
            encoded_fields += view.buffer_id, view.offset, *view.strides
        return encoded_fields


class PointwiseOp(NamedTuple):
    """A pointwise operation. Its kernel is compiled in `fusion`, with the adjacent operations."""

    formula: Formula
    arguments: tuple[Any, ...]
    """Each `Slot` is a placeholder for the next input view."""
    views: Sequence[View]
    """The result, then the inputs, with the same dimensions as in `Launch.views`."""
    is_vectorized: bool


class LaunchBuilder:
    """A builder of the launches and pointwise operations that implement one call."""

    def __init__(self, processor: Processor, buffers: Buffers) -> None:
        self.steps: list[Launch | PointwiseOp] = []
        self._processor = processor
        self._lane_count = processor.lanes
        self._buffers = buffers

    def to_operand(self, view_or_scalar: View | float) -> View:
        return (
            view_or_scalar
            if isinstance(view_or_scalar, View)
            else self._buffers.intern_scalar(view_or_scalar)
        )

    def allocate_scratch(self, shape: Sequence[int], *, is_aligned: bool = False) -> View:
        """Allocate a contiguous tensor. If `is_aligned`, pad each row to whole vectors."""
        padded_shape = (
            [*shape[:-1], shape[-1] + -shape[-1] % self._lane_count] if is_aligned else shape
        )
        strides = tuple(math.prod(padded_shape[dim + 1 :]) for dim in range(len(shape)))
        return View(
            self._buffers.add_scratch(4 * math.prod(padded_shape)), 0, tuple(shape), strides
        )

    def allocate_like(self, view: View) -> View:
        """Allocate a tensor with the shape and memory order of `view`."""
        dim_order = view.memory_order
        scratch_view = self.allocate_scratch([view.shape[dim] for dim in dim_order])
        return scratch_view.permute([dim_order.index(dim) for dim in range(len(dim_order))])

    def emit_pointwise(self, formula: Formula, output_view: View, *arguments: Any) -> View:
        """Emit `formula(*arguments)` into `output_view`, with broadcasting; return that view."""
        broadcast_views = [
            argument.expand(output_view.shape) for argument in arguments if type(argument) is View
        ]
        target_view, *input_views = coalesce_dims([output_view, *broadcast_views])
        is_vectorized = target_view.is_contiguous_along(-1) and target_view.shape[-1] >= 4
        for i, source_view in enumerate(input_views):
            if not is_vectorized or source_view.strides[-1] in (0, 1):
                continue
            if 1 not in source_view.strides or source_view.shape[source_view.strides.index(1)] < 4:
                is_vectorized = False
            elif formula is emit_copy:
                self._emit_transpose(target_view, source_view)
                return output_view
            else:
                input_views[i] = self._emit_transpose(
                    self.allocate_scratch(source_view.shape), source_view
                )
        argument_pattern = tuple(
            [_TENSOR_SLOT if type(argument) is View else argument for argument in arguments]
        )
        views = _reorder_loops([target_view, *input_views], fixed_dim_count=int(is_vectorized))
        self._append_pointwise(formula, argument_pattern, views, is_vectorized)
        return output_view

    def emit_reduction(
        self,
        combine: Formula,
        identity: float,
        source_view: View,
        dims: Iterable[int],
        transform: Formula = emit_copy,
    ) -> View:
        """Reduce `transform(source_view)` along `dims` into a new tensor, with `dims` of size 1."""
        if not source_view.shape:
            raise NoKernelError
        output_view = source_view
        for dim in dims:
            output_view = output_view.narrow(dim, 0, 1)
        if source_view.element_count > MAX_REDUCTION_LENGTH * output_view.element_count:
            raise NoKernelError
        output_view = self.emit_pointwise(
            emit_copy, self.allocate_like(output_view), self.to_operand(identity)
        )
        input_view, target_view = coalesce_dims(
            [source_view, output_view.expand(source_view.shape)]
        )
        if target_view.strides[-1] == 0 and input_view.is_contiguous_along(-1):
            kernel_address = kernels.compile_reduction(
                self._processor, combine, identity, transform
            )
            self._append_launch(
                kernel_address, _reorder_loops([target_view, input_view], fixed_dim_count=1)
            )
        else:
            views = _reorder_loops([target_view, target_view, input_view], fixed_dim_count=1)
            is_vectorized = target_view.strides[-1] == input_view.strides[-1] == 1
            self._append_pointwise(
                _compose_reducer(transform, combine),
                (_TENSOR_SLOT, _TENSOR_SLOT),
                views,
                is_vectorized,
            )
        return output_view

    def emit_matmul(
        self, output_view: View, left_matrix: View, right_matrix: View, addend: View | None = None
    ) -> None:
        """Emit `output_view = left_matrix @ right_matrix + addend`."""
        addend = addend and addend.expand(output_view.shape)
        transposed_operands = (
            output_view.transposed,
            right_matrix.transposed,
            left_matrix.transposed,
            addend and addend.transposed,
        )
        output_view, left_matrix, right_matrix, addend = min(
            (output_view, left_matrix, right_matrix, addend),
            transposed_operands,
            key=self._estimate_cycles,
        )
        target_view = (
            output_view
            if output_view.is_contiguous_along(-1)
            else self.allocate_scratch(output_view.shape, is_aligned=True)
        )
        right_matrix = self._make_rows_contiguous(right_matrix)
        addend = self._make_rows_contiguous(addend) if addend and addend.strides[-1] else addend
        depth = left_matrix.shape[-1]
        block_depth = math.ceil(depth / math.ceil(depth / MAX_DEPTH))
        should_prefetch = (
            4 * left_matrix.shape[-2] * max(depth, output_view.shape[-1]) > CORE_CACHE_BYTES
        )
        for depth_offset in range(0, depth, block_depth):
            factor_blocks = (
                left_matrix.narrow(-1, depth_offset, block_depth),
                right_matrix.narrow(-2, depth_offset, block_depth),
            )
            self._emit_panels(
                target_view,
                *factor_blocks,
                target_view if depth_offset else addend,
                should_prefetch,
            )
        if target_view is not output_view:
            self.emit_pointwise(emit_copy, output_view, target_view)

    def _emit_panels(
        self,
        output_view: View,
        left_matrix: View,
        right_matrix: View,
        addend: View | None,
        should_prefetch: bool,
    ) -> None:
        """Emit the product in column panels that fit in the registers, then the remainder."""
        is_avx512 = self._lane_count == 16  # AVX-512 has twice as many registers
        column_count = output_view.shape[-1]
        panel_width = self._lane_count * (4 if is_avx512 else 2)
        addend_access = addend and (
            RowAccess.CONTIGUOUS if addend.is_contiguous_along(-1) else RowAccess.BROADCAST
        )
        aligned_column_count, remaining_column_count = (
            column_count - column_count % panel_width,
            column_count % panel_width,
        )
        for start_column, segment_length, segment_panel_width in (
            (0, aligned_column_count, panel_width),
            (aligned_column_count, remaining_column_count, remaining_column_count),
        ):
            if segment_length:
                out_panels, right_panels, addend_panels = (
                    matrix.narrow(-1, start_column, segment_length).split_panels(
                        segment_panel_width
                    )
                    for matrix in (output_view, right_matrix, addend or output_view)
                )
                left_panels = left_matrix.unsqueeze(len(left_matrix.shape) - 2)
                vector_count = math.ceil(segment_panel_width / self._lane_count)
                has_remainder = segment_panel_width % self._lane_count > 0
                tile_row_count = _choose_tile_row_count(
                    output_view.shape[-2], vector_count, is_avx512=is_avx512
                )
                kernel_address = kernels.compile_matmul(
                    self._processor,
                    tile_row_count,
                    vector_count,
                    has_remainder,
                    addend_access,
                    should_prefetch,
                )
                self._append_launch(
                    kernel_address,
                    [out_panels, left_panels, right_panels, addend_panels],
                    left_matrix.shape[-1],
                )

    def _estimate_cycles(self, operands: tuple[View, View, View, View | None]) -> float:
        output_view, left_matrix, right_matrix, _ = operands
        copied_element_count = sum(
            math.prod(matrix.shape[-2:])
            for matrix in (output_view, right_matrix)
            if not matrix.is_contiguous_along(-1)
        )
        vector_count = math.ceil(output_view.shape[-1] / self._lane_count)
        return (
            vector_count * max(4, left_matrix.shape[-2]) * left_matrix.shape[-1] / 2
            + 4 * copied_element_count / self._lane_count
        )

    def _make_rows_contiguous(self, matrix: View) -> View:
        if matrix.is_contiguous_along(-1):
            return matrix
        return self.emit_pointwise(
            emit_copy, self.allocate_scratch(matrix.shape, is_aligned=True), matrix
        )

    def _emit_transpose(self, output_view: View, source_view: View) -> View:
        *outer_dims, last_dim = range(len(output_view.shape))
        outer_dims.append(outer_dims.pop(source_view.strides.index(1)))
        operands = [view.permute([*outer_dims, last_dim]) for view in (output_view, source_view)]
        self._append_launch(kernels.compile_transpose(self._processor), operands)
        return output_view

    def _append_pointwise(
        self,
        formula: Formula,
        arguments: tuple[Any, ...],
        views: Sequence[View],
        is_vectorized: bool,
    ) -> None:
        kernels.require_formula(formula, arguments)
        self.steps += [
            PointwiseOp(formula, arguments, operand_views, is_vectorized)
            for operand_views in _split_to_rank_four(views)
        ]

    def _append_launch(self, kernel_address: int, views: Sequence[View], depth: int = 0) -> None:
        self.steps += [
            Launch(kernel_address, operand_views, depth)
            for operand_views in _split_to_rank_four(views)
        ]


def _split_to_rank_four(views: Sequence[View]) -> Iterator[list[View]]:
    """Yield `views` with rank 4, padding a lower rank and unrolling extra leading dimensions."""
    missing_dim_count = 4 - len(views[0].shape)
    if missing_dim_count >= 0:
        shape_padding, stride_padding = (1,) * missing_dim_count, (0,) * missing_dim_count
        yield [
            View(
                view.buffer_id,
                view.offset,
                shape_padding + view.shape,
                stride_padding + view.strides,
            )
            for view in views
        ]
        return
    for i in range(views[0].shape[0]):
        sliced_views = [view.narrow(0, i, 1).permute(range(1, len(view.shape))) for view in views]
        yield from _split_to_rank_four(sliced_views)


def _choose_tile_row_count(row_count: int, vector_count: int, *, is_avx512: bool) -> int:
    """Return the number of rows per tile. A partial tile takes as long as a full tile."""
    default_row_count = 4 if vector_count > 2 else 8 if is_avx512 else 6
    if row_count <= default_row_count:
        return row_count
    candidate_row_counts = range(
        math.ceil(8 / vector_count), min(12, (24 if is_avx512 else 12) // vector_count) + 1
    )
    best_row_count = min(
        candidate_row_counts,
        key=lambda tile_row_count: (
            -row_count % tile_row_count,
            abs(tile_row_count - default_row_count),
        ),
    )
    return (
        best_row_count
        if -row_count % default_row_count - -row_count % best_row_count > row_count / 20
        else default_row_count
    )


@cache
def _compose_reducer(transform: Formula, combine: Formula) -> Formula:
    return lambda accumulator, element: combine(accumulator, transform(element))


def _reorder_loops(views: Sequence[View], fixed_dim_count: int) -> Sequence[View]:
    """Sort all but the last `fixed_dim_count` dimensions by length, shortest outermost."""
    shape = views[0].shape
    free_dim_count = len(shape) - fixed_dim_count
    if free_dim_count < 2:
        return views
    dim_order = [
        *sorted(range(free_dim_count), key=shape.__getitem__),
        *range(free_dim_count, len(shape)),
    ]
    return [view.permute(dim_order) for view in views]
