"""Buffers that views refer to by ID, and the memory layout of the scratch buffers."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from stagebench.backends.torch.jit.compiler.views import View

CACHE_LINE_BYTES = 64


class Buffers:
    """The buffer table of a tape.

    The first `argument_count` buffers are per replica. The rest are constant or scratch buffers.
    """

    def __init__(self, argument_count: int) -> None:
        self.argument_count = argument_count
        self.constants: dict[int, Tensor] = {}
        self.scratch_sizes: dict[int, int] = {}
        """Size in bytes, by buffer ID."""
        self._scalar_views: dict[float, View] = {}

    def __len__(self) -> int:
        return self.argument_count + len(self.constants) + len(self.scratch_sizes)

    def add_scratch(self, byte_count: int) -> int:
        self.scratch_sizes[buffer_id := len(self)] = byte_count
        return buffer_id

    def add_constant(self, storage: torch.UntypedStorage) -> int:
        self.constants[buffer_id := len(self)] = torch.empty(0, dtype=torch.uint8).set_(storage)
        return buffer_id

    def intern_scalar(self, scalar: float) -> View:
        """Return a view of a float32 constant, so that one kernel supports every `scalar`."""
        if scalar not in self._scalar_views:
            storage = torch.tensor(scalar, dtype=torch.float64).float().untyped_storage()
            self._scalar_views[scalar] = View(self.add_constant(storage), 0, (), ())
        return self._scalar_views[scalar]

    def assign_offsets(
        self,
        buffer_ids_by_step: Sequence[Sequence[int]],
        overwritable_buffer_ids: Sequence[Sequence[int]],
    ) -> tuple[dict[int, int], int]:
        """Return each scratch buffer's byte offset and the total size in bytes.

        An output reuses the offset of an input in `overwritable_buffer_ids` that is dead after the
        step. Otherwise the most recently freed offset, the most likely to be cached, is reused.
        """
        byte_counts = self.scratch_sizes
        scratch_ids_by_step = [
            dict.fromkeys(buffer_id for buffer_id in buffer_ids if buffer_id in byte_counts)
            for buffer_ids in buffer_ids_by_step
        ]
        last_use_indices = {
            buffer_id: step_index
            for step_index, buffer_ids in enumerate(scratch_ids_by_step)
            for buffer_id in buffer_ids
        }
        # Pad by one cache line, or power-of-two sizes would map to the same few cache sets.
        padded_sizes = {
            buffer_id: byte_counts[buffer_id]
            + -byte_counts[buffer_id] % CACHE_LINE_BYTES
            + CACHE_LINE_BYTES
            for buffer_id in last_use_indices
        }
        byte_offsets: dict[int, int] = {}
        free_lists: dict[int, list[int]] = defaultdict(list)
        total_bytes = 0
        for step_index, buffer_ids in enumerate(scratch_ids_by_step):
            if (
                output_id := buffer_ids_by_step[step_index][0]
                if buffer_ids_by_step[step_index]
                else None
            ) in last_use_indices and output_id not in byte_offsets:
                dead_input_ids = (
                    buffer_id
                    for buffer_id in overwritable_buffer_ids[step_index]
                    if buffer_id in byte_offsets and last_use_indices[buffer_id] == step_index
                )
                reusable_ids = (
                    buffer_id
                    for buffer_id in dead_input_ids
                    if padded_sizes[buffer_id] == padded_sizes[output_id]
                )
                if (buffer_id := next(reusable_ids, None)) is not None:
                    byte_offsets[output_id], last_use_indices[buffer_id] = (
                        byte_offsets[buffer_id],
                        -1,
                    )
            for buffer_id in buffer_ids:
                if buffer_id not in byte_offsets:
                    byte_offsets[buffer_id] = (
                        free_lists[padded_sizes[buffer_id]].pop()
                        if free_lists[padded_sizes[buffer_id]]
                        else total_bytes
                    )
                    total_bytes = max(
                        total_bytes, byte_offsets[buffer_id] + padded_sizes[buffer_id]
                    )
            for buffer_id in buffer_ids:
                if last_use_indices[buffer_id] == step_index:
                    free_lists[padded_sizes[buffer_id]].append(byte_offsets[buffer_id])
        return byte_offsets, total_bytes
