"""Kernel generators. Each kernel operates on matrices with run-time sizes and strides.

A *launch* is a row of integers: the kernel's address, the operand count, the trip counts of two
outer loops, the rows, columns and depth of the matrices, and for each operand its buffer, offset
and four strides. Output operands come first. The summation order is fixed.
"""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

from stagebench.backends.torch.jit.compiler.formulas import Formula
from stagebench.backends.torch.jit.compiler.vectors import (
    INDEX,
    POINTER,
    Function,
    Processor,
    Value,
)

MAX_OPERAND_COUNT = 64
HEADER_LENGTH = 7
OPERAND_LENGTH = 6


class RowAccess(Enum):
    """An operand's access pattern along a row: unit stride or zero stride."""

    CONTIGUOUS = "contiguous"
    BROADCAST = "broadcast"


@dataclass(frozen=True)
class Slot:
    """The index of a value in a pointwise kernel: inputs first, then each stage's result."""

    index: int


class Stage(NamedTuple):
    """One operation of a pointwise kernel."""

    formula: Formula
    arguments: tuple[Any, ...]
    """Slots and compile-time constants."""


@dataclass(frozen=True)
class _Matrix:
    base_pointer: Value
    row_stride: Value
    column_stride: Value

    def get_row_pointer(self, row_index: Value) -> Value:
        return self.base_pointer.gep(row_index * self.row_stride)


def _create_kernel_function(operand_count: int) -> tuple[Function, list[Value], list[_Matrix]]:
    """Create a kernel, and return it with its (rows, columns, depth) and operand matrices.

    A kernel's parameters are its launch and an array of the operands' base pointers.
    """
    function = Function(POINTER, POINTER)
    launch_pointer, base_pointers = function.parameters
    matrices = []
    for operand_index in range(operand_count):
        operand_end = HEADER_LENGTH + (operand_index + 1) * OPERAND_LENGTH
        base_pointer = base_pointers.load_element(operand_index, POINTER)
        matrices.append(
            _Matrix(
                base_pointer,
                launch_pointer.load_element(operand_end - 2),
                launch_pointer.load_element(operand_end - 1),
            )
        )
    return (
        function,
        [
            launch_pointer.load_element(field_index)
            for field_index in range(HEADER_LENGTH - 3, HEADER_LENGTH)
        ],
        matrices,
    )


@cache
def compile_driver(processor: Processor) -> Callable[[int, int, int], None]:
    """Compile the function that executes a launch table.

    The driver takes the concatenated launches, the launch count, and an array of buffer addresses.
    """
    function = Function(POINTER, INDEX, POINTER)
    launch_table, launch_count, buffer_addresses = function.parameters
    base_pointers = function.allocate_pointers(MAX_OPERAND_COUNT)

    def emit_launch(_: Value, launch_pointer: Value) -> list[Value]:
        def get_operand_pointer(operand_index: Value) -> Value:
            return launch_pointer.gep(HEADER_LENGTH + operand_index * OPERAND_LENGTH, INDEX)

        def emit_kernel_call(i: Value, j: Value) -> None:
            def store_base_pointer(operand_index: Value) -> None:
                buffer_id, offset, outer_stride, inner_stride = map(
                    get_operand_pointer(operand_index).load_element, range(4)
                )
                base_pointer = buffer_addresses.load_element(buffer_id, POINTER).gep(
                    offset + i * outer_stride + j * inner_stride
                )
                base_pointers.gep(operand_index, POINTER).store(base_pointer)

            function.emit_loop(launch_pointer.load_element(1), store_base_pointer)
            function.emit_call(launch_pointer.load_element(0), launch_pointer, base_pointers)

        def emit_inner_loop(i: Value) -> None:
            function.emit_loop(launch_pointer.load_element(3), lambda j: emit_kernel_call(i, j))

        function.emit_loop(launch_pointer.load_element(2), emit_inner_loop)
        return [get_operand_pointer(launch_pointer.load_element(1))]

    function.emit_loop(launch_count, emit_launch, launch_table)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    return signature(function.compile_machine_code(processor))


@cache
def require_formula(formula: Formula, arguments: tuple[Any, ...]) -> None:
    """Raise `NoKernelError` if `formula` rejects `arguments`. Each `Slot` represents a tensor."""
    _apply_stage(Stage(formula, arguments), [Function().make_splat(1, 0)])


@cache
def compile_pointwise(
    processor: Processor,
    read_accesses: tuple[RowAccess, ...],
    stages: tuple[Stage, ...],
    write_slots: tuple[Slot, ...],
    lane_count: int,
    has_remainder: bool,
) -> int:
    """Compile a pointwise kernel and return its address.

    All loads precede all stores. Arbitrary column strides require `lane_count` to be 1.
    """
    function, (row_count, column_count, _), matrices = _create_kernel_function(
        len(write_slots) + len(read_accesses)
    )

    def emit_row(i: Value) -> None:
        row_pointers = [matrix.get_row_pointer(i) for matrix in matrices]

        def emit_vector(j: Value, mask: Value | None) -> None:
            def get_element_pointer(operand_index: int) -> Value:
                return row_pointers[operand_index].gep(
                    j * matrices[operand_index].column_stride if lane_count == 1 else j
                )

            slot_values = [
                get_element_pointer(operand_index).load(lane_count, mask)
                if row_access is RowAccess.CONTIGUOUS
                else row_pointers[operand_index].load_broadcast(lane_count)
                for operand_index, row_access in enumerate(read_accesses, start=len(write_slots))
            ]
            for stage in stages:
                slot_values.append(_apply_stage(stage, slot_values).round_to_float32())
            for operand_index, slot in enumerate(write_slots):
                get_element_pointer(operand_index).store(slot_values[slot.index], mask)

        _emit_row_loop(function, column_count, lane_count, has_remainder, emit_vector)

    function.emit_loop(row_count, emit_row)
    return function.compile_machine_code(processor)


@cache
def compile_reduction(
    processor: Processor, combine: Formula, identity: float, transform: Formula
) -> int:
    """Compile a kernel that reduces each row of operand 1 into that row's scalar in operand 0."""
    function, (row_count, column_count, _), (output_matrix, source_matrix) = (
        _create_kernel_function(2)
    )
    lane_count = processor.lanes

    def emit_row(i: Value) -> None:
        row_pointer = source_matrix.get_row_pointer(i)
        identity_vector = function.make_splat(lane_count, identity)

        def emit_vector(j: Value, mask: Value | None, accumulator: Value) -> list[Value]:
            transformed_vector = transform(row_pointer.gep(j).load(lane_count, mask))
            return [
                combine(
                    accumulator,
                    transformed_vector
                    if mask is None
                    else identity_vector.replace_where(mask, transformed_vector),
                )
            ]

        (reduced_vector,) = _emit_row_loop(
            function, column_count, lane_count, True, emit_vector, identity_vector
        )
        for half_width in (lane_count >> shift for shift in range(1, lane_count.bit_length())):
            reduced_vector = combine(
                *(
                    reduced_vector.shuffle(
                        reduced_vector, range(start_lane, start_lane + half_width)
                    )
                    for start_lane in (0, half_width)
                )
            )
        output_matrix.get_row_pointer(i).store(
            combine(output_matrix.get_row_pointer(i).load(1), reduced_vector)
        )

    function.emit_loop(row_count, emit_row)
    return function.compile_machine_code(processor)


@cache
def compile_transpose(processor: Processor) -> int:
    """Compile a kernel that copies a column-major matrix to a row-major one."""
    function, (row_count, column_count, _), (output_matrix, source_matrix) = (
        _create_kernel_function(2)
    )
    lane_count, half_width = processor.lanes, processor.lanes // 2
    interleaved_lanes = [
        lane_index // 2 + lane_index % 2 * lane_count for lane_index in range(lane_count)
    ]

    def emit_tile(i: Value, j: Value) -> None:
        # Clamp out-of-range indices, which reloads the last column and overwrites the last row.
        row_mask, column_mask = (
            (row_count - i).to_lane_mask(lane_count),
            (column_count - j).to_lane_mask(lane_count),
        )
        column_pointers = [
            source_matrix.base_pointer.gep(
                _clamp_index(j + lane_index, column_count) * source_matrix.column_stride
            )
            for lane_index in range(lane_count)
        ]
        vectors = [pointer.gep(i).load(lane_count, row_mask) for pointer in column_pointers]
        for _ in range(lane_count.bit_length() - 1):
            vectors = [
                first_vector.shuffle(second_vector, [lane + shift for lane in interleaved_lanes])
                for first_vector, second_vector in zip(
                    vectors[:half_width], vectors[half_width:], strict=True
                )
                for shift in (0, half_width)
            ]
        for lane_index in reversed(range(lane_count)):
            output_matrix.get_row_pointer(_clamp_index(i + lane_index, row_count)).gep(j).store(
                vectors[lane_index], column_mask
            )

    def emit_tile_row(i: Value) -> None:
        function.emit_loop(column_count, lambda j: emit_tile(i, j), step=lane_count)

    function.emit_loop(row_count, emit_tile_row, step=lane_count)
    return function.compile_machine_code(processor)


@cache
def compile_matmul(
    processor: Processor,
    tile_row_count: int,
    vector_count: int,
    has_remainder: bool,
    addend_access: RowAccess | None,
    should_prefetch: bool,
) -> int:
    """Compile output = left @ right + addend, for the columns that fit in `vector_count` vectors.

    `tile_row_count` rows at a time are accumulated in registers. The rows of `output_matrix` and
    `right_matrix` must be contiguous. Set `should_prefetch` if `left_matrix` or `output_matrix`
    exceeds the per-core cache.
    """
    (
        function,
        (row_count, column_count, depth),
        (output_matrix, left_matrix, right_matrix, addend_matrix),
    ) = _create_kernel_function(4)
    lane_count = processor.lanes
    column_offsets = range(0, vector_count * lane_count, lane_count)
    last_mask = (
        (column_count - column_offsets[-1]).to_lane_mask(lane_count) if has_remainder else None
    )
    segments = [
        (column_offset, last_mask if column_offset == column_offsets[-1] else None)
        for column_offset in column_offsets
    ]

    def load_row(row_pointer: Value) -> list[Value]:
        return [
            row_pointer.gep(column_offset).load(lane_count, mask)
            for column_offset, mask in segments
        ]

    def load_accumulators(i: Value) -> list[Value]:
        if addend_access is RowAccess.CONTIGUOUS:
            return load_row(addend_matrix.get_row_pointer(i))
        return [
            addend_matrix.get_row_pointer(i).load_broadcast(lane_count)
            if addend_access
            else function.make_splat(lane_count, 0)
        ] * vector_count

    def emit_tile(first_row_index: Value) -> None:
        # Out-of-range indices are clamped, so the last row is recomputed with the same values.
        row_indices = [
            _clamp_index(first_row_index + row_offset, row_count)
            for row_offset in range(tile_row_count)
        ]
        left_row_pointers = [left_matrix.get_row_pointer(i) for i in row_indices]

        def accumulate_products(k: Value, *accumulators: Value) -> list[Value]:
            right_vectors = load_row(right_matrix.get_row_pointer(k))
            left_offset = k * left_matrix.column_stride
            previous_accumulators = iter(accumulators)
            if should_prefetch:
                left_matrix.get_row_pointer(first_row_index + (k & 3) + 16).gep(
                    left_offset
                ).prefetch()
            left_factors = (
                row_pointer.gep(left_offset).load_broadcast(lane_count)
                for row_pointer in left_row_pointers
            )
            return [
                left_factor * right_vector + next(previous_accumulators)
                for left_factor in left_factors
                for right_vector in right_vectors
            ]

        for row_offset, column_offset in itertools.product(
            range(tile_row_count) if should_prefetch else (), column_offsets
        ):
            output_matrix.get_row_pointer(first_row_index + tile_row_count + row_offset).gep(
                column_offset
            ).prefetch()
        accumulators = iter(
            function.emit_loop(
                depth,
                accumulate_products,
                *(accumulator for i in row_indices for accumulator in load_accumulators(i)),
            )
        )
        for row_pointer in map(output_matrix.get_row_pointer, row_indices):
            for column_offset, mask in segments:
                row_pointer.gep(column_offset).store(next(accumulators), mask)

    function.emit_loop(row_count, emit_tile, step=tile_row_count)
    return function.compile_machine_code(processor)


def _apply_stage(stage: Stage, slot_values: Sequence[Value]) -> Value:
    return stage.formula(
        *(slot_values[arg.index] if type(arg) is Slot else arg for arg in stage.arguments)
    )


def _emit_row_loop(
    function: Function,
    column_count: Value,
    lane_count: int,
    has_remainder: bool,
    emit_vector: Callable[..., Sequence[Value] | None],
    *carried_values: Value,
) -> list[Value]:
    """Emit `emit_vector(column, mask, *carried_values)` for each full vector of a row.

    If `has_remainder` is set, one masked iteration follows for the remaining columns.
    """
    aligned_end = column_count & -lane_count
    accumulators = function.emit_loop(
        aligned_end,
        lambda j, *previous_values: emit_vector(j, None, *previous_values),
        *carried_values,
        step=lane_count,
    )

    def emit_remainder(j: Value, *previous_values: Value) -> Sequence[Value] | None:
        return emit_vector(j, (column_count - j).to_lane_mask(lane_count), *previous_values)

    return (
        function.emit_loop(
            column_count, emit_remainder, *accumulators, start=aligned_end, step=lane_count
        )
        if has_remainder
        else accumulators
    )


def _clamp_index(index: Value, length: Value) -> Value:
    return index.replace_where(index >= length, length - 1)
