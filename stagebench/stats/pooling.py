"""Random-effects pooling of independent estimates."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special
from statsmodels.stats.meta_analysis import combine_effects

from stagebench.errors import BadInput
from stagebench.records.base import Record


class Pooled(Record):
    """A random-effects estimate of the mean of several, possibly heterogeneous, effects."""

    estimate: float
    se: float
    ci: tuple[float, float]
    p_value: float
    tau2: float
    """The variance of the true effects."""
    i2: float
    """The fraction of the estimates' variance that is due to heterogeneity, not sampling error."""
    k: int


def pool(effects: Sequence[float], variances: Sequence[float]) -> Pooled:
    """Pool `effects` with the given `variances` under a random-effects model.

    Uses the Paule–Mandel τ² and a 95% Hartung–Knapp interval whose scale is at least 1.
    """
    effect_array, variance_array = (
        np.asarray(effects, dtype=float),
        np.asarray(variances, dtype=float),
    )
    if (
        effect_array.ndim != 1
        or effect_array.shape != variance_array.shape
        or len(effect_array) < 2
    ):
        raise BadInput(
            "effects and variances must be one-dimensional with the same length >= 2, "
            f"got sizes {effect_array.size} and {variance_array.size}"
        )
    if not (
        np.isfinite(effect_array).all()
        and np.isfinite(variance_array).all()
        and (variance_array >= 0).all()
    ):
        raise BadInput(
            f"effects must be finite, and variances must be finite and >= 0, "
            f"got {effect_array} and {variance_array}"
        )
    # Zero variance from a few tied seeds is an underestimate: use the smallest positive variance.
    variance_array = np.maximum(
        variance_array, min(variance_array[variance_array > 0], default=1e-12 * effect_array.var())
    )
    if not variance_array.any():
        raise BadInput(
            f"variances are all 0 and effects all equal {effect_array[0]:g}, "
            "so the input is effectively one measurement"
        )
    degrees_of_freedom = len(effect_array) - 1
    with np.errstate(all="ignore"):
        fit_result = combine_effects(
            effect_array - effect_array.mean(), variance_array, method_re="pm", maxiter=1000
        )
    tau2 = float(fit_result.tau2)
    weights = 1 / (variance_array + tau2)
    pooled_effect = float(np.average(effect_array, weights=weights))
    # statsmodels allows a scale below 1, which understates the error if effects agree by chance.
    # At this τ² the Hartung–Knapp scale is at most 1, so the lower bound of 1 always applies.
    standard_error = math.sqrt(1 / weights.sum())
    half_width = float(special.stdtrit(degrees_of_freedom, 0.975)) * standard_error
    return Pooled(
        estimate=pooled_effect,
        se=standard_error,
        ci=(pooled_effect - half_width, pooled_effect + half_width),
        p_value=2 * float(special.stdtr(degrees_of_freedom, -abs(pooled_effect) / standard_error)),
        tau2=tau2,
        i2=max(0.0, float(fit_result.i2)),
        k=len(effect_array),
    )
