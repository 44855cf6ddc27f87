"""Rules for random sampling, in which each replica uses its own generator.

`vmap` would sample one tensor for the stack, so a replica's values would depend on its index. A
sampling function that is not in `RULES` makes `vmap` raise, and the eager loop runs instead.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stagebench.backends.torch.jit.compiler.tape import is_recording
from stagebench.backends.torch.jit.rules.batching import Batching, Rule
from stagebench.errors import JitUnsupportedError


def _sample_tensor(
    function: Callable[..., Tensor], batching: Batching, *args: Any, **kwargs: Any
) -> Any:
    if kwargs.pop("generator", None) is not None:
        return NotImplemented
    return batching.call_single_replica(
        function, *args, **kwargs, generator=_create_placeholder_generator()
    )


def _create_placeholder_generator() -> torch.Generator:
    """Return a placeholder that is replaced by each replica's generator during replay."""
    if not is_recording():  # GPU kernels would generate a different random sequence
        raise JitUnsupportedError(
            "the code draws random numbers, which the JIT supports only on a CPU"
        )
    return torch.Generator()


def _sample_like(
    function: Callable[..., Tensor], batching: Batching, template_tensor: Tensor, **kwargs: Any
) -> Any:
    tensor_options = {"dtype": template_tensor.dtype, "device": template_tensor.device} | kwargs
    return _sample_tensor(function, batching, template_tensor.shape, **tensor_options)


def _sample_in_place(
    method: Callable[..., Tensor], batching: Batching, target_tensor: Tensor, *args: Any
) -> Any:
    if not batching.is_batched(target_tensor):
        return NotImplemented

    def sample_new_tensor(*method_args: Any, generator: torch.Generator) -> Tensor:
        return method(
            torch.empty(target_tensor.shape, dtype=target_tensor.dtype),
            *method_args,
            generator=generator,
        )

    return target_tensor.copy_(_sample_tensor(sample_new_tensor, batching, *args))


def _allocate_empty_tensor(batching: Batching, *args: Any, **kwargs: Any) -> Tensor:
    """Allocate a tensor per replica, as `torch.distributions` fills empty tensors in place."""
    template_tensor = torch.empty(*args, **kwargs)
    return batching.wrap_tensor(
        template_tensor.new_empty(batching.replica_count, *template_tensor.shape)
    )


def apply_dropout(
    batching: Batching,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    shared_dim_count: int = 0,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """Apply dropout. The last `shared_dim_count` dimensions share one mask value."""
    if not training or p == 0:
        return input
    mask_shape = (*input.shape[: input.dim() - shared_dim_count], *[1] * shared_dim_count)
    keep_mask = torch.empty(1, *mask_shape, dtype=input.dtype)
    if strides:
        keep_mask = keep_mask.as_strided(keep_mask.shape, (input.numel(), *strides))
    batching.call_outside_vmap(
        keep_mask.bernoulli_, 1 - p, generator=_create_placeholder_generator()
    )
    scaled_mask = batching.wrap_tensor(keep_mask if p == 1 else keep_mask.div_(1 - p))
    return input.mul_(scaled_mask) if inplace else input * scaled_mask


def _apply_dropout_in_eager_order(
    batching: Batching, input: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    recorded_strides = batching.layouts.get(input.shape)
    return apply_dropout(
        batching,
        input,
        *args,
        **kwargs,
        strides=recorded_strides.pop(0) if recorded_strides else None,
    )


RULES: dict[Callable[..., Any], Rule] = {
    **{
        function: partial(_sample_tensor, function)
        for function in (
            torch.bernoulli,
            torch.multinomial,
            torch.normal,
            torch.poisson,
            torch.rand,
            torch.randint,
            torch.randn,
            torch.randperm,
        )
    },
    **{
        method: partial(_sample_in_place, method)
        for method in (Tensor.bernoulli_, Tensor.exponential_, Tensor.normal_, Tensor.uniform_)
    },
    torch.empty: _allocate_empty_tensor,
    torch.rand_like: partial(_sample_like, torch.rand),
    torch.randn_like: partial(_sample_like, torch.randn),
    functional.dropout: _apply_dropout_in_eager_order,
    functional.dropout1d: partial(apply_dropout, shared_dim_count=1),
    functional.dropout2d: partial(apply_dropout, shared_dim_count=2),
    functional.dropout3d: partial(apply_dropout, shared_dim_count=3),
}
