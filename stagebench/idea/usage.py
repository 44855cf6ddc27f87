"""Detect whether a hook's result contributes to training. Probes do not affect the numerics."""

import gc
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from stagebench.idea.base import Idea


class LossProbe:
    """An observer of a hook's loss, unaffected by later in-place operations on the tensor."""

    def __init__(self, loss: Any) -> None:
        self._loss = loss
        self._gradients = list[Tensor | None]()
        self._edge: GradientEdge | None = None
        is_tensor = isinstance(loss, Tensor) and loss.numel() == 1
        # Under `torch.func` and the JIT's `vmap`, the autograd graph cannot be queried.
        self._is_observable = is_tensor and torch.func.debug_unwrap(loss) is loss
        if self._is_observable and loss.requires_grad:
            self._edge = get_gradient_edge(loss)
            loss.register_hook(self._gradients.append)
        elif torch.is_grad_enabled():  # a constant has no gradient to discard
            self._is_observable = False

    def has_received_gradient(self) -> bool:
        """Return whether the loss received a nonzero gradient, or True if it is not observable."""
        return not self._is_observable or _has_nonzero_element(self._gradients)

    def has_independent_gradient(
        self, inner_losses: Sequence["LossProbe"], model: nn.Module
    ) -> bool:
        """Return whether this loss trains `model` while each of `inner_losses` has weight zero."""
        if self._edge is None or not all(inner_loss._is_observable for inner_loss in inner_losses):
            return False
        if any(_has_nonzero_element(inner_loss._gradients) for inner_loss in inner_losses):
            return False  # an inner loss was already differentiated, as for a surrogate loss
        edges = [inner_loss._edge for inner_loss in inner_losses if inner_loss._edge]
        try:
            if _has_nonzero_element(self._compute_gradients(edges)):
                return False
            # Saturation, as in tanh(loss), zeroes all gradients without discarding `inner_losses`.
            gradients = self._compute_gradients(_get_trained_parameters(model))
            norms = [gradient.norm() for gradient in gradients if gradient is not None]
            return _has_nonzero_element(norms) and all(map(torch.isfinite, [self._loss, *norms]))
        finally:
            for probe in (self, *inner_losses):
                probe._gradients.clear()

    def _compute_gradients(self, inputs: Sequence[Any]) -> Sequence[Tensor | None]:
        if not inputs:
            return ()
        return torch.autograd.grad(self._loss, inputs, retain_graph=True, allow_unused=True)


class StepProbe:
    """A context manager that records a training step's parameter gradients and updates."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = _get_trained_parameters(model)
        self._gradients: list[Tensor | None] = []
        self._handles: list[RemovableHandle] = []

    def __enter__(self) -> Self:
        self._checksums = self._compute_checksums()
        self._handles = [
            parameter.register_hook(self._gradients.append) for parameter in self._parameters
        ]
        return self

    def __exit__(self, *_: object) -> None:
        for handle in self._handles:
            handle.remove()

    def has_gradient(self) -> bool:
        """Return whether a backward pass produced a nonzero gradient for any parameter."""
        return _has_nonzero_element(self._gradients)

    def has_changed_weights(self) -> bool:
        checksum_pairs = zip(self._checksums, self._compute_checksums(), strict=True)
        return not all(
            torch.allclose(*checksum_pair, rtol=0, atol=0, equal_nan=True)
            for checksum_pair in checksum_pairs
        )

    def has_trained(self) -> bool:
        return self.has_gradient() or self.has_changed_weights()

    def _compute_checksums(self) -> list[Tensor]:
        """Return the parameters' sums. A write through `.data` is otherwise undetectable."""
        return [parameter.detach().sum() for parameter in self._parameters]


def is_referenced_by(target: object, roots: Iterable[object]) -> bool:
    """Return whether `target` is among `roots` or their items, attributes and closures."""
    pending_objects = list(roots)
    visited_ids = set[int]()
    while pending_objects:
        current_object = pending_objects.pop()
        if current_object is target:
            return True
        if id(current_object) not in visited_ids and not isinstance(
            current_object, type | ModuleType | Tensor | Idea
        ):
            visited_ids.add(id(current_object))
            module_globals = getattr(current_object, "__globals__", None)
            pending_objects += [
                referent
                for referent in gc.get_referents(current_object)
                if referent is not module_globals
            ]
    return False


def _get_trained_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [
        parameter
        for parameter in model.parameters()
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
    ]


def _has_nonzero_element(tensors: Iterable[Tensor | None]) -> bool:
    return any(tensor is not None and bool(tensor.to_dense().any()) for tensor in tensors)
