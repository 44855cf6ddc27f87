"""The models of several trainings, with their weights as the rows of one buffer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stagebench.backends.torch.jit import internals
from stagebench.backends.torch.jit.counters import SLOT_COUNT
from stagebench.backends.torch.jit.rules import Rules
from stagebench.backends.torch.jit.rules.batching import Batching, Layouts
from stagebench.errors import JitUnsupportedError
from stagebench.idea.loader import TrainingInstance
from stagebench.records.config import override_config_values

ALIGNMENT = 32
"""The alignment of each tensor's offset, so that SIMD alignment is equal in every replica's row."""


class Stack:
    """A set of replicas, each an `nn.Module` whose parameters view its row of `weights`.

    Optimizers and hooks therefore receive unbatched tensors. Only `map_replicas` is batched, by
    running the first replica's module under `vmap` on the tensors of all replicas.
    """

    def __init__(
        self, replicas: Sequence[TrainingInstance], device: torch.device, mixes_learning_rates: bool
    ) -> None:
        self.mixes_learning_rates = mixes_learning_rates
        self.replicas, self.device, self.first_replica = replicas, device, replicas[0]
        self.parameters = [list_trained_tensors(replica.model) for replica in replicas]
        first_parameters = self.parameters[0]
        self.padded_sizes = [
            parameter.numel() + -parameter.numel() % ALIGNMENT for parameter in first_parameters
        ]
        self.weights = first_parameters[0].new_zeros(len(replicas), sum(self.padded_sizes))
        self.gradients = torch.zeros_like(self.weights)
        self.gradient_views = self.split_views(self.gradients)
        self._parameter_rows = [view.unbind() for view in self.split_views(self.weights)]
        for tensor_index, view in enumerate(self.split_views(self.weights)):
            _move_into_stacked_tensor(
                view, [parameters[tensor_index] for parameters in self.parameters]
            )
        self.leaf_tensors = self.create_leaf_tensors()

        untrained_tensors = [list_untrained_tensors(replica.model) for replica in replicas]
        tensor_groups = list(zip(*untrained_tensors, strict=True))
        self.buffers = [
            torch.stack(tensor_group).detach().contiguous() for tensor_group in tensor_groups
        ]
        for stacked_tensor, tensor_group in zip(self.buffers, tensor_groups, strict=True):
            _move_into_stacked_tensor(stacked_tensor, tensor_group)
        self.replica_tensors = [
            [*trained_group, *untrained_group]
            for trained_group, untrained_group in zip(
                self.parameters, untrained_tensors, strict=True
            )
        ]
        """Each replica's tensors, which are views of its rows."""
        self._first_replica_tensors = self.replica_tensors[0]
        index_by_id = {
            id(tensor): tensor_index
            for tensor_index, tensor in enumerate(self._first_replica_tensors)
        }
        self._tensor_slots = [
            (tensor_dict, attribute_name, index_by_id[id(tensor)])
            for module in self.first_replica.model.modules()
            for tensor_dict in internals.get_tensor_dicts(module)
            for attribute_name, tensor in tensor_dict.items()
            if isinstance(tensor, Tensor)
        ]

        self.counter_inputs = self.weights.new_zeros(len(replicas), SLOT_COUNT)
        """The scalars that the loss computes from `config.step`."""
        self.generators: Sequence[torch.Generator] = []
        self.layouts: Layouts = {}
        self.has_gradient = [True] * len(first_parameters)
        """Whether each parameter received a gradient in the latest backward pass."""
        for module in self.first_replica.model.modules():
            if isinstance(module, nn.RNNBase):  # on a GPU, RNNs would repack the batched weights
                vars(module)["flatten_parameters"] = lambda: None

    @property
    def state_tensors(self) -> list[Tensor]:
        """All tensors that differ between replicas. Each has one row per replica."""
        return [self.weights, self.gradients, self.counter_inputs, *self.buffers]

    def map_replicas(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Apply `function` to each replica's rows.

        `function` must use the first replica's model and config.
        """

        def run_batched(*batched_inputs: Tensor) -> Tensor:
            batching = Batching(len(self.replicas), self.layouts)
            batched_state = [
                batching.wrap_tensor(raw_tensor)
                for raw_tensor in (*self.leaf_tensors, *self.buffers)
            ]
            for tensor_dict, attribute_name, tensor_index in self._tensor_slots:
                tensor_dict[attribute_name] = batched_state[tensor_index]
            try:
                with (
                    override_config_values(
                        self.first_replica.config, self.get_config_overrides(batching)
                    ),
                    Rules(batching),
                ):
                    output = function(*batched_inputs)
                for tensor_dict, attribute_name, tensor_index in self._tensor_slots:
                    if tensor_dict.get(attribute_name) is not batched_state[tensor_index]:
                        raise JitUnsupportedError(
                            f"{attribute_name} is replaced, not updated in place"
                        )
            finally:
                for tensor_dict, attribute_name, tensor_index in self._tensor_slots:
                    tensor_dict[attribute_name] = self._first_replica_tensors[tensor_index]
            return output

        return torch.vmap(run_batched)(*tensors)

    def backward(self, losses: Tensor) -> None:
        gradients = torch.autograd.grad(losses.sum(), self.leaf_tensors, allow_unused=True)
        self.has_gradient = [gradient is not None for gradient in gradients]
        for view, gradient in zip(self.gradient_views, gradients, strict=True):
            if gradient is None:
                view.zero_()
            else:
                view.copy_(gradient)

    def reattach_parameters(self) -> None:
        """Copy each parameter rebound by `weight.data = …` into `weights`, and restore its view."""
        for rows, parameters in zip(
            self._parameter_rows, zip(*self.parameters, strict=True), strict=True
        ):
            for row, parameter in zip(rows, parameters, strict=True):
                if parameter.data_ptr() != row.data_ptr():
                    parameter.data = row.copy_(parameter.detach())

    def split_views(self, flat_buffer: Tensor) -> list[Tensor]:
        """Split a buffer shaped like `weights` into one [replicas, …] view per parameter."""
        chunks_with_parameters = zip(
            flat_buffer.split(self.padded_sizes, dim=1), self.parameters[0], strict=True
        )
        return [
            chunk[:, : parameter.numel()].view(len(flat_buffer), *parameter.shape)
            for chunk, parameter in chunks_with_parameters
        ]

    def get_config_overrides(self, batching: Batching) -> dict[str, Callable[[], Any]]:
        return {"lr": _reject_lr_read} if self.mixes_learning_rates else {}

    def create_leaf_tensors(self) -> list[Tensor]:
        return [view.detach().requires_grad_() for view in self.split_views(self.weights)]


def list_trained_tensors(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def list_untrained_tensors(model: nn.Module) -> list[Tensor]:
    """Return frozen parameters, buffers, and tensors that were set as `self.x = tensor`."""
    tensor_by_id = {
        id(tensor): tensor
        for module in model.modules()
        for tensor_dict in internals.get_tensor_dicts(module)
        for tensor in tensor_dict.values()
        if isinstance(tensor, Tensor)
        if not (isinstance(tensor, nn.Parameter) and tensor.requires_grad)
    }
    return list(tensor_by_id.values())


def _reject_lr_read() -> None:
    raise JitUnsupportedError("the loss reads config.lr at later steps but not at the first")


def _move_into_stacked_tensor(stacked_tensor: Tensor, tensors: Sequence[Tensor]) -> None:
    """Copy each of `tensors` into its row of `stacked_tensor`, and rebind it to that row."""
    for row, tensor in zip(stacked_tensor.unbind(), tensors, strict=True):
        tensor.data = row.copy_(tensor.detach())
