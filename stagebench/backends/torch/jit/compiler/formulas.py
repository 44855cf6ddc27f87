"""torch's pointwise operations on vectors, by name, with arguments in schema order."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stagebench.backends.torch.jit.compiler.vectors import Value

Formula = Callable[..., Value]
"""A function of tensors, as `Value`s, and Python scalars. It may raise `NoKernelError`."""

_ROUNDING_BIAS = 1.5 * 2**23
"""The addend that rounds a float to an integer, which is stored in the low mantissa bits."""
_ROUNDING_BIAS_BITS, _SQRT_HALF_BITS = (
    np.array([_ROUNDING_BIAS, 0.5**0.5], np.float32).view(np.int32).tolist()
)
_LN2 = 355 / 512, math.log(2) - 355 / 512
"""ln 2 as high and low parts, split so that integer multiples of the high part are exact."""
_EXP_UNDERFLOW = -104
"""The argument below which exp rounds to zero in float32."""
_NORMAL_CDF = (
    (2.01559016e-08, 6.5136524e-06, 0.000199134165, 0.0048628196, 0.0368763817, 0.39894214),
    (1.1331891e-06, 8.30786333e-05, 0.00205737571, 0.0303765376, 0.259099842, 1.0),
)
_GELU_DERIVATIVE = (
    (
        1.70463517e-08,
        9.2253042e-07,
        3.40919046e-05,
        0.000202731571,
        0.0138573394,
        -0.0223712367,
        0.797884531,
    ),
    (
        1.31476824e-09,
        3.38978666e-07,
        1.03077369e-05,
        0.000245324218,
        0.00397150909,
        0.044133599,
        0.305294774,
        1.0,
    ),
)
"""P and Q, highest power first, such that ½ + x · P(x²) / Q(x²) is Φ(x), or (x · Φ(x))′.

Both are weighted least-squares fits on [−6, 6], where the float32 error is at most 2.5e-7.
"""
_GELU_SCALE, _GELU_CUBIC = 2 * (2 / math.pi) ** 0.5, 0.044715
"""Coefficients of GELU's tanh approximation."""


class NoKernelError(Exception):
    """No kernel supports the call, so it must fall back to torch."""


def _decompose_exp(x: Value, shift: Value | None = None) -> tuple[Value, Value]:
    """Return (s, p) with exp(x) · 2^shift = s · (2 + 2p), where s is a power of two.

    x + shift · ln 2 must be in [−87.4, 89]. s is zero at the lower bound.
    """
    biased_exponent = x * (1 / math.log(2)) + _ROUNDING_BIAS
    binary_exponent = biased_exponent - _ROUNDING_BIAS
    remainder = x - binary_exponent * _LN2[0] - binary_exponent * _LN2[1]
    taylor_series = remainder.make_operand(1 / math.factorial(7))
    for power in range(6, 1, -1):
        taylor_series = taylor_series * remainder + 1 / math.factorial(power)
    exponent = biased_exponent if shift is None else biased_exponent + shift
    return (
        (exponent.bitcast() + 126) << 23
    ).bitcast(), taylor_series * remainder * remainder + remainder


def emit_exp(x: Value) -> Value:
    """Return exp(x) with gradual underflow, as torch does: subnormal results are not zero."""
    may_underflow = x < -64
    scale, fraction = _decompose_exp(
        _emit_clamp(x, _EXP_UNDERFLOW, 89), x.make_operand(0).replace_where(may_underflow, 64)
    )
    # A zero factor avoids the processor's slow underflow path for masked logits.
    rescale_factor = (
        x.make_operand(1)
        .replace_where(may_underflow, 2.0**-64)
        .replace_where(x < _EXP_UNDERFLOW, 0)
    )
    return scale * (2 + 2 * fraction) * rescale_factor


def emit_flushed_exp(x: Value) -> Value:
    """Return exp(x), or zero below about 1e-38. Faster than `emit_exp`, and exact in a sum >= 1."""
    scale, fraction = _decompose_exp(_emit_clamp(x, -87.4, 89))
    return scale * (2 + 2 * fraction)


def emit_log(x: Value) -> Value:
    """Return log(x). `x` must be NaN, or normal, finite and positive."""
    # x = 2^binary_exponent · m, with m in [√½, √2], and log m = 2 · artanh((m − 1) / (m + 1)).
    bits = x.bitcast()
    binary_exponent = (bits - _SQRT_HALF_BITS) >> 23
    mantissa = (bits - (binary_exponent << 23)).bitcast() + 0 * x
    ratio = (mantissa - 1) / (mantissa + 1)
    artanh_series = ratio.make_operand(2 / 9)
    for power in range(7, 0, -2):
        artanh_series = artanh_series * (ratio * ratio) + 2 / power
    float_exponent = (binary_exponent + _ROUNDING_BIAS_BITS).bitcast() - _ROUNDING_BIAS
    return float_exponent * math.log(2) + ratio * artanh_series


def emit_tanh(x: Value) -> Value:
    scale, fraction = _decompose_exp(2 * _emit_clamp(x, -10, 10))
    expm1 = 2 * scale * fraction + (2 * scale - 1)  # exp(2x) − 1, without cancellation near zero
    return expm1 / (expm1 + 2)


def emit_sigmoid(x: Value) -> Value:
    return 1 / (1 + emit_flushed_exp(-x))


def _evaluate_rational_approximation(x: Value, polynomials: Sequence[Sequence[float]]) -> Value:
    """Evaluate ½ + x · P(x²) / Q(x²), saturating to 0 below −6 and to 1 above 6."""
    x_squared = x * x
    numerator, denominator = (
        _evaluate_polynomial(x_squared, coefficients) for coefficients in polynomials
    )
    return (0.5 + x * numerator / denominator).replace_where(x < -6, 0).replace_where(x > 6, 1)


def _evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    accumulator = x.make_operand(coefficients[0])
    for coefficient in coefficients[1:]:
        accumulator = accumulator * x + coefficient
    return accumulator


def _emit_gelu(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return x * emit_sigmoid(_GELU_SCALE * x * (1 + _GELU_CUBIC * x * x))
    return x * _evaluate_rational_approximation(x, _NORMAL_CDF)


def _emit_gelu_backward(gradient: Value, x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        gate = emit_sigmoid(_GELU_SCALE * x * (1 + _GELU_CUBIC * x * x))
        return gradient * gate * (1 + x * (1 - gate) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x))
    return gradient * _evaluate_rational_approximation(x, _GELU_DERIVATIVE)


def _emit_silu_backward(gradient: Value, x: Value) -> Value:
    gate = emit_sigmoid(x)
    return gradient * gate * (1 + x * (1 - gate))


def _emit_abs(x: Value) -> Value:
    return x.replace_where(x < 0, -x)


def _emit_clamp(x: Value, lower_bound: float | None, upper_bound: float | None) -> Value:
    if isinstance(lower_bound, Value) or isinstance(upper_bound, Value):
        raise NoKernelError
    x = x if lower_bound is None else x.replace_where(x < lower_bound, lower_bound)
    return x if upper_bound is None else x.replace_where(x > upper_bound, upper_bound)


def _emit_pow(x: Value | float, exponent: Value | float) -> Any:
    if isinstance(exponent, Value) or exponent not in (1, 2, 3):
        raise NoKernelError
    return math.prod([x] * int(exponent))


def _emit_division(dividend: Value, divisor: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise NoKernelError
    return dividend / divisor


def _emit_maximum(x: Value, y: Value) -> Value:
    """Return max(x, y), propagating NaN: if both comparisons fail, the sum is NaN."""
    return (x + y).replace_where(x >= y, x).replace_where(x < y, y)


def _emit_sign(x: Value) -> Value:
    return x.make_operand(0).replace_where(x > 0, 1).replace_where(x < 0, -1)


def emit_copy(x: Value) -> Value:
    return x


FORMULAS: dict[str, Formula] = {
    "abs": _emit_abs,
    "add": lambda x, y, alpha=1: x + alpha * y,
    "addcmul": lambda x, y, z, scale=1: x + scale * y * z,
    "clamp": _emit_clamp,
    "clamp_min": lambda x, lower_bound: _emit_clamp(x, lower_bound, None),
    "div": _emit_division,
    "exp": emit_exp,
    "gelu": _emit_gelu,
    "gelu_backward": _emit_gelu_backward,
    "hardshrink": lambda x, threshold: x.replace_where(_emit_abs(x) <= threshold, 0),
    "leaky_relu": lambda x, slope: x.replace_where(x <= 0, x * slope),
    "leaky_relu_backward": lambda gradient, x, slope, _: (gradient * slope).replace_where(
        x > 0, gradient
    ),
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "maximum": _emit_maximum,
    "mul": lambda x, y: x * y,
    "neg": lambda x: -x,
    "pow": _emit_pow,
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: _emit_clamp(x, 0, None),
    "rsqrt": lambda x: 1 / x.sqrt(),
    "rsub": lambda x, y, alpha: y - alpha * x,
    "sgn": _emit_sign,
    "sigmoid": emit_sigmoid,
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
    "sign": _emit_sign,
    "silu": lambda x: x * emit_sigmoid(x),
    "silu_backward": _emit_silu_backward,
    "sqrt": lambda x: x.sqrt(),
    "sub": lambda x, y, alpha=1: x - alpha * y,
    "tanh": emit_tanh,
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "threshold_backward": lambda gradient, x, threshold: gradient.replace_where(x <= threshold, 0),
}
