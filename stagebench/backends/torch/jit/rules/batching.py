"""Convert between batched and raw tensors, and call functions outside `vmap`.

Idea code receives batched tensors, which have the shape of one training's tensors. A batched tensor
wraps a *raw* tensor, whose first dimension indexes the stack's replicas.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagebench.backends.torch.jit import internals
from stagebench.backends.torch.jit.compiler.tape import is_recording

Rule = Callable[..., Any]
"""A function of the `Batching` and of the arguments of the replaced torch call."""
Layouts = dict[torch.Size, list[tuple[int, ...]]]
"""The eager-mode strides of each dropout input, keyed by shape and in call order."""


class Batching:
    """The context of one `vmap` call over a stack."""

    def __init__(self, replica_count: int, layouts: Layouts) -> None:
        self.replica_count = replica_count
        self.layouts = layouts
        self.cache: dict[Any, Any] = {}
        self._vmap_level = internals.get_vmap_level()

    @property
    def is_innermost(self) -> bool:
        """Return whether the current transform is this `vmap`, not a nested `torch.func` one."""
        return internals.get_vmap_level() == self._vmap_level

    def is_batched(self, tensor: object) -> bool:
        """Return whether `tensor` is a tensor with one value per replica."""
        return isinstance(tensor, Tensor) and internals.is_batched(tensor)

    def unwrap_tensor(self, tensor: Tensor) -> tuple[Tensor, int]:
        """Return the underlying tensor that autograd tracks, and its replica dimension."""
        return internals.unwrap_batched(tensor), internals.get_batch_dimension(tensor)

    def to_raw(self, tensor: Tensor) -> Tensor:
        if not internals.is_batched(tensor):
            return tensor.expand(self.replica_count, *tensor.shape)
        raw_tensor, dim = self.unwrap_tensor(tensor)
        return raw_tensor.movedim(dim, 0) if dim else raw_tensor

    def wrap_tensor(self, raw_tensor: Tensor, dim: int = 0) -> Tensor:
        return internals.add_batch_dimension(raw_tensor, dim, self._vmap_level)

    def call_outside_vmap(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function` on raw tensors, with the `vmap` layer temporarily removed."""
        vmap_layer = internals.pop_vmap_layer()
        try:
            return function(*args, **kwargs)
        finally:
            internals.push_vmap_layer(vmap_layer)

    def call_single_replica(
        self, function: Callable[..., Tensor], *args: Any, **kwargs: Any
    ) -> Tensor:
        """Call `function` unbatched. Valid only during recording, when a stack has one replica."""

        def unbatch_argument(argument: Any) -> Any:
            return self.to_raw(argument).squeeze(0) if self.is_batched(argument) else argument

        args = tuple(map(unbatch_argument, args))
        kwargs = {
            argument_name: unbatch_argument(argument) for argument_name, argument in kwargs.items()
        }
        return self.wrap_tensor(
            self.call_outside_vmap(lambda: function(*args, **kwargs).unsqueeze(0))
        )


def run_unbatched(
    function: Callable[..., Tensor], batching: Batching, *args: Any, **kwargs: Any
) -> Any:
    """Call `function` unbatched during recording. On a GPU, fall back to `vmap`."""
    return (
        batching.call_single_replica(function, *args, **kwargs)
        if is_recording()
        else NotImplemented
    )
