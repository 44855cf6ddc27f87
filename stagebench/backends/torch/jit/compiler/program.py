"""A lowered tape with a memory layout, which can run on any replica's tensors."""

import itertools
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagebench.backends.torch.jit import internals
from stagebench.backends.torch.jit.compiler import kernels
from stagebench.backends.torch.jit.compiler.fusion import fuse_pointwise
from stagebench.backends.torch.jit.compiler.launches import Launch, LaunchBuilder, PointwiseOp
from stagebench.backends.torch.jit.compiler.lowering import lower_call
from stagebench.backends.torch.jit.compiler.tape import GENERATOR, Call, Tape
from stagebench.backends.torch.jit.compiler.vectors import Processor
from stagebench.backends.torch.jit.compiler.views import View

StepFunction = Callable[[torch.Generator], object]
"""A function that runs one step for one replica, given that replica's random generator."""


class LaunchTable:
    """Consecutive launches, encoded for the driver."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.launch_count = len(launches)
        self.encoded_launches = np.array(
            [field for launch in launches for field in launch.encode_row()]
        )


class Program:
    """One replica's compiled pass, not yet bound to memory by `BoundProgram`."""

    def __init__(self, tape: Tape, processor: Processor) -> None:
        self.run_launches = kernels.compile_driver(processor)
        self.buffers = tape.buffers
        self.row_specs = [(tensor.shape[1:], tensor.dtype) for tensor in tape.arguments]
        create_builder = partial(LaunchBuilder, processor, self.buffers)
        scratch_sizes = self.buffers.scratch_sizes
        lowered_steps = [step for call in tape.calls for step in lower_call(call, create_builder)]
        steps = list(
            fuse_pointwise(
                _eliminate_dead_steps(lowered_steps, scratch_sizes), scratch_sizes, processor
            )
        )
        buffer_ids_by_step = [[view.buffer_id for view in step.views] for step in steps]
        overwritable_buffer_ids = [
            step.overwritable_buffer_ids if type(step) is Launch else [] for step in steps
        ]
        self.scratch_offsets, self.scratch_bytes = self.buffers.assign_offsets(
            buffer_ids_by_step, overwritable_buffer_ids
        )
        self.steps: list[Call | LaunchTable] = []
        """Calls that fall back to torch, interleaved with launch tables."""
        for step_type, step_group in itertools.groupby(steps, type):
            group_steps: list[Any] = list(step_group)
            self.steps += group_steps if step_type is Call else [LaunchTable(group_steps)]


class BoundProgram:
    """A program bound to tensors that match its tape's arguments, with one row per replica."""

    def __init__(self, program: Program, arguments: Sequence[Tensor]) -> None:
        replica_count = len(arguments[0])
        shape, dtype = program.row_specs[-1]
        self.output = torch.empty(replica_count, *shape, dtype=dtype)
        # The kernels access memory by raw address, so validate and retain every tensor.
        self._program = program
        self._arguments = [*arguments, self.output]
        for tensor, (shape, dtype) in zip(self._arguments, program.row_specs, strict=True):
            matches_spec = tensor.shape == (replica_count, *shape) and tensor.dtype == dtype
            if not (matches_spec and tensor.is_contiguous()):
                raise ValueError(
                    f"arguments must have contiguous rows of dtype {dtype} and shape {shape}"
                    f", got {tensor.dtype}, shape {tensor.shape} and strides {tensor.stride()}"
                )
        scratch_buffer = torch.empty(program.scratch_bytes, dtype=torch.uint8)
        self._shared_buffers = {
            buffer_id: (scratch_buffer, byte_offset)
            for buffer_id, byte_offset in program.scratch_offsets.items()
        }
        self._shared_buffers |= {
            buffer_id: (constant_tensor, 0)
            for buffer_id, constant_tensor in program.buffers.constants.items()
        }
        self._addresses = np.zeros((replica_count, len(program.buffers)), np.uint64)
        self._addresses[:, list(self._shared_buffers)] = [
            base_tensor.data_ptr() + byte_offset
            for base_tensor, byte_offset in self._shared_buffers.values()
        ]
        self._addresses[:, : len(self._arguments)] = [
            [tensor[replica_index].data_ptr() for tensor in self._arguments]
            for replica_index in range(replica_count)
        ]
        self._step_functions = [
            [self._bind_step(step, replica_index) for step in program.steps]
            for replica_index in range(replica_count)
        ]

    def run_replicas(self, generators: Sequence[torch.Generator]) -> None:
        """Run the program once per replica, with the corresponding element of `generators`."""
        with torch.inference_mode():
            for step_functions, generator in zip(self._step_functions, generators, strict=True):
                for run_step in step_functions:
                    run_step(generator)

    def _bind_step(self, step: Call | LaunchTable, replica_index: int) -> StepFunction:
        if isinstance(step, Call):
            return _bind_torch_call(step, partial(self._materialize_view, replica_index))
        address_table_pointer = self._addresses[replica_index].ctypes.data
        run_launch_table = partial(
            self._program.run_launches,
            step.encoded_launches.ctypes.data,
            step.launch_count,
            address_table_pointer,
        )
        return lambda _: run_launch_table()

    def _materialize_view(self, replica_index: int, view: View) -> Tensor:
        base_tensor, byte_offset = self._shared_buffers.get(view.buffer_id) or (
            self._arguments[view.buffer_id][replica_index],
            0,
        )
        element_offset = (
            base_tensor.storage_offset() * base_tensor.itemsize + byte_offset
        ) // view.dtype.itemsize
        empty_tensor = torch.empty(0, dtype=view.dtype)
        return empty_tensor.set_(
            base_tensor.untyped_storage(), element_offset + view.offset, view.shape, view.strides
        )


def _eliminate_dead_steps(
    steps: Sequence[Launch | PointwiseOp | Call], scratch_buffer_ids: Container[int]
) -> list[Launch | PointwiseOp | Call]:
    """Return `steps` without the launches whose results are never read."""
    live_steps = []
    live_buffer_ids: set[int] = set()
    for step in reversed(steps):
        buffer_ids = [view.buffer_id for view in step.views]
        if (
            isinstance(step, Call)
            or buffer_ids[0] in live_buffer_ids
            or buffer_ids[0] not in scratch_buffer_ids
        ):
            live_steps.append(step)
            live_buffer_ids.update(buffer_ids)
    return live_steps[::-1]


def _bind_torch_call(call: Call, materialize_view: Callable[[View], Tensor]) -> StepFunction:
    def materialize_argument(argument: Any) -> Any:
        if isinstance(argument, View):
            return materialize_view(argument)
        return (
            [materialize_argument(element) for element in argument]
            if isinstance(argument, list)
            else argument
        )

    args = materialize_argument(call.args)
    operation = internals.get_raw_operation(call.operation)
    kwargs = {
        argument_name: materialize_argument(argument)
        for argument_name, argument in call.kwargs.items()
    }
    result_tensors = (
        []
        if internals.get_schema(call.operation).is_mutable
        else materialize_argument(call.results)
    )
    uses_generator = call.kwargs.get("generator") is GENERATOR
    out_variant = internals.find_out_variant(call.operation)
    if (
        out_variant and result_tensors and result_tensors[0].is_contiguous()
    ):  # `out=` may require contiguity
        operation, argument_name = internals.get_raw_operation(out_variant[0]), out_variant[1]
        kwargs, result_tensors = kwargs | {argument_name: result_tensors[0]}, []

    def run_call(generator: torch.Generator) -> None:
        return_value = operation(
            *args, **kwargs | {"generator": generator} if uses_generator else kwargs
        )
        if result_tensors:
            outputs = return_value if isinstance(return_value, tuple | list) else [return_value]
            for result_tensor, output_tensor in zip(result_tensors, outputs, strict=True):
                if result_tensor is not None:
                    result_tensor.copy_(output_tensor)

    return run_call
