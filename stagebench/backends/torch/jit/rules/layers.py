"""Feed-forward layer rules, with fast layouts and rounding that is independent across replicas.

A matrix of examples by features is stored *feature-major*: transposed in memory, with the examples
adjacent. Biases, slices and narrow layers then operate on long contiguous blocks instead of two or
three elements.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stagebench.backends.torch.jit.compiler.tape import is_recording
from stagebench.backends.torch.jit.rules.batching import Batching, Rule, run_unbatched
from stagebench.backends.torch.jit.rules.random_ops import apply_dropout

MAX_LOGIT_COUNT = 2**22
"""The logit count above which attention uses the fused kernel, which stores no logits."""


def _apply_linear(
    batching: Batching, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Any:
    if input.dim() < 2 or weight.dim() != 2:
        return NotImplemented
    raw_input, raw_weight = batching.to_raw(input), batching.to_raw(weight)
    raw_bias = None if bias is None else batching.to_raw(bias)
    if raw_input.dim() == 3:
        output = (
            torch.bmm(raw_weight, raw_input.mT)
            if raw_bias is None
            else torch.baddbmm(raw_bias.unsqueeze(2), raw_weight, raw_input.mT)
        )
        return batching.wrap_tensor(output.mT)
    flattened_input = raw_input.flatten(1, -2)
    output = (
        torch.bmm(flattened_input, raw_weight.mT)
        if raw_bias is None
        else torch.baddbmm(raw_bias.unsqueeze(1), flattened_input, raw_weight.mT)
    )
    return batching.wrap_tensor(output.unflatten(1, raw_input.shape[1:-1]))


def _concatenate_tensors(
    batching: Batching, tensors: Sequence[Tensor], dim: int = 0, **kwargs: Any
) -> Any:
    if kwargs or dim not in (1, -1) or any(tensor.dim() != 2 for tensor in tensors):
        return NotImplemented
    if not any(map(batching.is_batched, tensors)):
        return NotImplemented
    return batching.wrap_tensor(
        torch.cat([batching.to_raw(tensor).mT for tensor in tensors], dim=1).mT
    )


def _chunk_tensor(batching: Batching, tensor: Tensor, chunks: int, dim: int = 0) -> Any:
    """Split `tensor` along its features, so that its gradient is also feature-major."""
    if dim not in (1, -1) or tensor.dim() != 2 or not batching.is_batched(tensor):
        return NotImplemented
    return tuple(
        batching.wrap_tensor(chunk.mT) for chunk in batching.to_raw(tensor).mT.chunk(chunks, 1)
    )


def _view_tensor(batching: Batching, tensor: Tensor, *shape: Any) -> Any:
    """Reshape `tensor`, which may be feature-major in a stack but contiguous in eager mode."""
    return NotImplemented if isinstance(shape[0], torch.dtype) else tensor.reshape(*shape)


def _apply_batch_norm(
    batching: Batching,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Decompose batch normalization into primitives, which compile for any input layout."""
    reduction_dims = [0, *range(2, input.dim())]
    sample_count = input.numel() // input.shape[1]
    if not is_recording() or sample_count < 2:
        return NotImplemented
    channel_shape = (-1, *[1] * (input.dim() - 2))
    mean = input.mean(reduction_dims) if training else running_mean
    centered_input = input - mean.view(channel_shape)
    variance = centered_input.square().mean(reduction_dims) if training else running_var
    if training and running_mean is not None:
        running_mean.add_(momentum * (mean.detach() - running_mean))
        running_var.add_(
            momentum * (variance.detach() * (sample_count / (sample_count - 1)) - running_var)
        )
    scale = 1 / (variance + eps).sqrt()
    output = centered_input * (scale if weight is None else scale * weight).view(channel_shape)
    return output if bias is None else output + bias.view(channel_shape)


def _apply_attention(
    batching: Batching,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if enable_gqa:
        return NotImplemented
    if (
        is_recording()
        and not dropout_p
        and query.numel() // query.shape[-1] * key.shape[-2] > MAX_LOGIT_COUNT
    ):
        fused_kernel, mask_args = (
            functional.scaled_dot_product_attention,
            (attn_mask, 0.0, is_causal),
        )
        return batching.call_single_replica(
            fused_kernel, query, key, value, *mask_args, scale=scale
        )
    logits = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:  # no row is fully masked, so an additive mask is sufficient
        causal_mask = torch.full(
            logits.shape[-2:], -math.inf, dtype=query.dtype, device=query.device
        )
        attention_weights = (logits + causal_mask.triu(1)).softmax(-1)
    elif attn_mask is None:
        attention_weights = logits.softmax(-1)
    else:
        is_boolean_mask = attn_mask.dtype == torch.bool
        logits = (
            logits.masked_fill(~attn_mask, -math.inf) if is_boolean_mask else logits + attn_mask
        )
        is_fully_masked = logits.amax(-1, keepdim=True) == -math.inf
        attention_weights = (
            logits.masked_fill(is_fully_masked, 0).softmax(-1).masked_fill(is_fully_masked, 0)
        )
    return apply_dropout(batching, attention_weights, dropout_p) @ value


COMPOSITE_FUNCTIONS = {functional.multi_head_attention_forward, functional.gumbel_softmax}
"""Composite Python functions whose inner calls are also dispatched to the rules."""

RULES: dict[Callable[..., Any], Rule] = {
    functional.linear: _apply_linear,
    functional.batch_norm: _apply_batch_norm,
    functional.scaled_dot_product_attention: _apply_attention,
    torch.cat: _concatenate_tensors,
    Tensor.view: _view_tensor,
    Tensor.chunk: _chunk_tensor,
    # `vmap` decomposes `cross_entropy` and `nll_loss` into about 12 calls each.
    **{
        function: partial(run_unbatched, function)
        for function in (functional.cross_entropy, functional.nll_loss)
    },
    functional.embedding: partial(run_unbatched, functional.embedding),
}
