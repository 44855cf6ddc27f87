"""Rules for `torch.autograd.grad` in a loss. The independent replicas share one backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stagebench.backends.torch.jit.rules.batching import Batching, Rule
from stagebench.errors import JitUnsupportedError


def _set_requires_grad(batching: Batching, tensor: Tensor, requires_grad: bool = True) -> Any:
    if not batching.is_batched(tensor):
        return NotImplemented
    batching.call_outside_vmap(batching.unwrap_tensor(tensor)[0].requires_grad_, requires_grad)
    return tensor


def _get_requires_grad(batching: Batching, tensor: Tensor) -> Any:
    return (
        batching.unwrap_tensor(tensor)[0].requires_grad
        if batching.is_batched(tensor)
        else NotImplemented
    )


def _compute_gradients(
    batching: Batching,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Any = None,
    **grad_kwargs: Any,
) -> tuple[Tensor | None, ...]:
    if grad_kwargs.get("is_grads_batched") or not all(map(batching.is_batched, inputs)):
        raise JitUnsupportedError(
            "torch.autograd.grad has no batching rule for is_grads_batched or unbatched inputs"
        )
    raw_outputs = [batching.to_raw(output) for output in outputs]
    output_gradients = (
        grad_outputs if isinstance(grad_outputs, Sequence) else [grad_outputs] * len(raw_outputs)
    )
    cotangents = [
        torch.ones_like(output) if cotangent is None else batching.to_raw(cotangent)
        for output, cotangent in zip(raw_outputs, output_gradients, strict=True)
    ]
    raw_inputs, batch_dims = zip(*map(batching.unwrap_tensor, inputs), strict=True)
    gradients = batching.call_outside_vmap(
        torch.autograd.grad, raw_outputs, raw_inputs, cotangents, **grad_kwargs
    )
    return tuple(
        None if gradient is None else batching.wrap_tensor(gradient, batch_dim)
        for gradient, batch_dim in zip(gradients, batch_dims, strict=True)
    )


def _reject_gradient_hook(batching: Batching, *_: Any) -> None:
    """Reject a gradient hook, which `vmap` would accept but never call."""
    raise JitUnsupportedError("the code registers a gradient hook")


_REQUIRES_GRAD: Any = Tensor.requires_grad
RULES: dict[Callable[..., Any], Rule] = {
    Tensor.requires_grad_: _set_requires_grad,
    _REQUIRES_GRAD.__set__: _set_requires_grad,
    _REQUIRES_GRAD.__get__: _get_requires_grad,
    torch.autograd.grad: _compute_gradients,
    Tensor.register_hook: _reject_gradient_hook,
    Tensor.retain_grad: _reject_gradient_hook,
}
