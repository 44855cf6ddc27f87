"""A stack's examples. Replicas that share a data set share one copy of its tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stagebench.errors import JitUnsupportedError
from stagebench.tracks.data import Batch, list_tensors


class StackedExamples:
    """One data split of every replica, from which batches are gathered."""

    def __init__(self, batches: Sequence[Batch], device: torch.device) -> None:
        self.source_batches, self.example_count, self._device = batches, batches[0].size, device
        tensor_groups = zip(*map(list_tensors, batches), strict=True)
        self._pooled_tensors = [self._pool_tensors(tensor_group) for tensor_group in tensor_groups]

    def gather_rows(self, row_indices: Tensor) -> list[Tensor]:
        """Return the batch's tensors at `row_indices`, of shape [replicas, examples]."""
        return [
            pooled_tensor.index_select(0, (row_indices + row_offsets).flatten()).unflatten(
                0, row_indices.shape
            )
            for pooled_tensor, row_offsets in self._pooled_tensors
        ]

    def gather_slice(self, row_slice: slice) -> list[Tensor]:
        slice_indices = torch.arange(self.example_count, device=self._device)[row_slice]
        return self.gather_rows(slice_indices.expand(len(self.source_batches), -1))

    def has_source_batches(self, batches: Sequence[Batch]) -> bool:
        return all(
            source_batch is batch
            for source_batch, batch in zip(self.source_batches, batches, strict=True)
        )

    def _pool_tensors(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the distinct tensors concatenated, and each replica's row offset in the result."""
        tensor_by_id = {id(tensor): tensor for tensor in tensors}
        if len({tensor.shape for tensor in tensor_by_id.values()}) > 1:
            raise JitUnsupportedError(
                "the seeds' data sets differ in size, got shapes "
                f"{sorted({tuple(tensor.shape) for tensor in tensors})}"
            )
        offset_by_id = {
            tensor_id: index * self.example_count for index, tensor_id in enumerate(tensor_by_id)
        }
        pooled_tensor = (
            torch.cat(list(tensor_by_id.values())) if len(tensor_by_id) > 1 else tensors[0]
        )
        row_offsets = torch.tensor([[offset_by_id[id(tensor)]] for tensor in tensors])
        return pooled_tensor.to(self._device), row_offsets.to(self._device)
