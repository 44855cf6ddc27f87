"""Softmax and layer normalization, forward and backward, with the arguments of torch's kernels."""

import math
from collections.abc import Sequence
from typing import Any

from stagebench.backends.torch.jit.compiler.formulas import (
    FORMULAS,
    NoKernelError,
    emit_exp,
    emit_flushed_exp,
    emit_log,
)
from stagebench.backends.torch.jit.compiler.launches import LaunchBuilder
from stagebench.backends.torch.jit.compiler.vectors import Value
from stagebench.backends.torch.jit.compiler.views import View

_ADD, _SUB, _MUL, _DIV = (FORMULAS[formula_name] for formula_name in ("add", "sub", "mul", "div"))


def lower_softmax(builder: LaunchBuilder, output_view: View, x: View, dim: int, _: bool) -> None:
    exponentials = builder.emit_pointwise(
        _compute_exp_difference, builder.allocate_like(x), x, _emit_max(builder, x, dim)
    )
    builder.emit_pointwise(_DIV, output_view, exponentials, _emit_sum(builder, exponentials, [dim]))


def lower_softmax_backward(
    builder: LaunchBuilder, output_view: View, gradient: View, y: View, dim: int, _: Any
) -> None:
    weighted_gradient = builder.emit_pointwise(_MUL, builder.allocate_like(y), gradient, y)
    builder.emit_pointwise(
        _subtract_product,
        output_view,
        weighted_gradient,
        y,
        _emit_sum(builder, weighted_gradient, [dim]),
    )


def lower_log_softmax(
    builder: LaunchBuilder, output_view: View, x: View, dim: int, _: bool
) -> None:
    shifted_logits = builder.emit_pointwise(
        _SUB, builder.allocate_like(x), x, _emit_max(builder, x, dim)
    )
    exponential_sum = builder.emit_reduction(
        _ADD, 0, shifted_logits, [dim], transform=emit_flushed_exp
    )
    builder.emit_pointwise(
        _SUB,
        output_view,
        shifted_logits,
        builder.emit_pointwise(emit_log, exponential_sum, exponential_sum),
    )


def lower_log_softmax_backward(
    builder: LaunchBuilder, output_view: View, gradient: View, y: View, dim: int, _: Any
) -> None:
    builder.emit_pointwise(
        _compute_log_softmax_gradient, output_view, gradient, y, _emit_sum(builder, gradient, [dim])
    )


def lower_layer_norm(
    builder: LaunchBuilder,
    output_view: View,
    mean: View,
    inverse_std: View,
    x: View,
    normalized_shape: Sequence[int],
    weight: View | None,
    bias: View | None,
    eps: float,
) -> None:
    if weight or bias:  # `vmap` applies per-replica weight and bias in separate calls
        raise NoKernelError
    dims = range(-len(normalized_shape), 0)
    element_count = math.prod(normalized_shape)
    builder.emit_pointwise(
        _SUB,
        output_view,
        x,
        builder.emit_pointwise(_DIV, mean, _emit_sum(builder, x, dims), element_count),
    )
    sum_of_squares = builder.emit_reduction(_ADD, 0, output_view, dims, transform=_emit_square)
    builder.emit_pointwise(
        _MUL,
        output_view,
        output_view,
        builder.emit_pointwise(
            _compute_inverse_std, inverse_std, sum_of_squares, element_count, eps
        ),
    )


def lower_layer_norm_backward(
    builder: LaunchBuilder,
    output_view: View,
    d_weight: View | None,
    d_bias: View | None,
    gradient: View,
    x: View,
    normalized_shape: Sequence[int],
    mean: View,
    inverse_std: View,
    weight: View | None,
    *_: Any,
) -> None:
    if weight or d_weight or d_bias:
        raise NoKernelError
    dims = range(-len(normalized_shape), 0)
    element_count = math.prod(normalized_shape)
    normalized_input = builder.emit_pointwise(
        _scale_difference, builder.allocate_like(output_view), x, mean, inverse_std
    )
    projection = _emit_sum(
        builder, builder.emit_pointwise(_MUL, output_view, gradient, normalized_input), dims
    )
    builder.emit_pointwise(
        _subtract_product,
        output_view,
        gradient,
        normalized_input,
        builder.emit_pointwise(_DIV, projection, projection, element_count),
    )
    gradient_sum = _emit_sum(builder, gradient, dims)
    builder.emit_pointwise(
        _scale_difference,
        output_view,
        output_view,
        builder.emit_pointwise(_DIV, gradient_sum, gradient_sum, element_count),
        inverse_std,
    )


def _emit_sum(builder: LaunchBuilder, x: View, dims: Sequence[int]) -> View:
    return builder.emit_reduction(_ADD, 0, x, dims)


def _emit_max(builder: LaunchBuilder, x: View, dim: int) -> View:
    return builder.emit_reduction(_select_max, -math.inf, x, [dim])


def _select_max(x: Value, y: Value) -> Value:
    return x.replace_where(y > x, y)


def _compute_exp_difference(x: Value, y: Value) -> Value:
    return emit_exp(x - y)


def _subtract_product(x: Value, y: Value, z: Value) -> Value:
    return x - y * z


def _compute_log_softmax_gradient(
    gradient: Value, log_probability: Value, gradient_sum: Value
) -> Value:
    return gradient - emit_exp(log_probability) * gradient_sum


def _emit_square(x: Value) -> Value:
    return x * x


def _scale_difference(x: Value, y: Value, scale: Value) -> Value:
    return (x - y) * scale


def _compute_inverse_std(sum_of_squares: Value, element_count: int, eps: float) -> Value:
    return 1 / (sum_of_squares / element_count + eps).sqrt()
