"""Max pooling rules for a compiled convolution's output, whose example dimension is innermost."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stagebench.backends.torch.jit.compiler.tape import is_recording
from stagebench.backends.torch.jit.rules.batching import Batching, Rule
from stagebench.backends.torch.jit.rules.convolution import build_axes

MAX_TAP_COUNT = 16
"""The maximum window size, limited because each window position requires a separate pass."""


class _MaxPool(torch.autograd.Function):
    """Max pooling. As in torch, a window's gradient propagates to its first maximum."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, tap_indices: Sequence[Any]) -> Tensor:
        maxima = reduce(torch.maximum, (inputs[tap_index] for tap_index in tap_indices))
        ctx.tap_indices, ctx.inputs_and_maxima = tap_indices, (inputs.detach(), maxima.detach())
        return maxima.clone()  # the next layer may mutate the output in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        inputs, maxima = ctx.inputs_and_maxima
        d_inputs = torch.zeros_like(inputs)
        for tap_index in ctx.tap_indices:
            remaining_gradient = torch.ops.aten.threshold_backward(
                gradient, maxima - inputs[tap_index], 0
            )
            d_inputs[tap_index].add_(gradient - remaining_gradient)
            gradient = remaining_gradient
        return d_inputs, None


def _apply_max_pool(
    spatial_rank: int,
    batching: Batching,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if not is_recording() or input.dim() != spatial_rank + 2 or ceil_mode or return_indices:
        return NotImplemented
    raw_input = batching.to_raw(input)
    axes = build_axes(input, kernel_size, stride or kernel_size, padding, dilation)
    tap_indices = [
        (..., *tap_index) for tap_index in itertools.product(*(axis.iter_taps() for axis in axes))
    ]
    if (
        raw_input.stride(1) != 1
        or len(tap_indices) > MAX_TAP_COUNT
        or any(axis.padding for axis in axes)
    ):
        return NotImplemented
    return batching.wrap_tensor(batching.call_outside_vmap(_MaxPool.apply, raw_input, tap_indices))


RULES: dict[Callable[..., Any], Rule] = {
    functional.max_pool1d: partial(_apply_max_pool, 1),
    functional.max_pool2d: partial(_apply_max_pool, 2),
}
