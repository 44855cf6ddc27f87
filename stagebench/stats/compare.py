"""Build the reported `Comparison` from the samples of two arms."""

import math
from collections.abc import Sequence

import numpy as np

from stagebench.records.base import to_finite_or_none
from stagebench.records.comparison import Comparison, LookTest
from stagebench.records.plan import Look, Metric
from stagebench.stats import power
from stagebench.stats.interim_test import InterimTest
from stagebench.stats.samples import Samples, get_scaled_margin
from stagebench.stats.tasks import TaskSamples

ALPHA = 0.05


def compare_samples(
    samples: Samples, *, seeds_only: bool = False, one_sided: bool = False
) -> Comparison:
    """Compare the arms at a single look with significance level `ALPHA`.

    With `one_sided`, only an improvement is tested, and the interval is at the 90% level.
    """
    look = Look(
        pairs=len(samples.idea),
        alpha=ALPHA * (1 + one_sided),
        t_test=samples.t_test,
        one_sided=one_sided,
    )
    return summarize_comparison(samples, [InterimTest(look, samples).test], seeds_only=seeds_only)


def summarize_comparison(
    samples: Samples, looks: Sequence[LookTest], *, seeds_only: bool = False
) -> Comparison:
    """Return the comparison for the last look's `samples` and the tests at all `looks`.

    `seeds_only` indicates that the test may omit the sampling variance of fixed test rows.
    """
    metric = samples.metric
    raw_samples = samples.to_raw()
    last_look = looks[-1]
    seed_count = min(len(samples.baseline), len(samples.idea))
    finite_scores = [
        arm_scores[np.isfinite(arm_scores)] for arm_scores in (samples.baseline, samples.idea)
    ]
    baseline_magnitude = (
        abs(math.fsum(finite_scores[0]) / len(finite_scores[0])) if len(finite_scores[0]) else 0.0
    )
    has_finite_scores = all(len(arm_scores) for arm_scores in finite_scores)
    min_detectable_effect = power.compute_half_width(raw_samples.standard_error, seed_count)
    target_effect = max(abs(last_look.effect), get_scaled_margin(metric) or 0)
    noise_model = power.NoiseModel.from_samples(samples)
    # More seeds add no power if folds overlap, or if only a challenger prevents significance.
    is_limited_by_seed_count = not samples.folds and (
        last_look.significant or last_look.p_value > last_look.alpha
    )
    with np.errstate(invalid="ignore"):
        differences = samples.idea - samples.baseline if samples.paired else ()
    return Comparison(
        verdict=last_look.verdict,
        practical_verdict=last_look.practical_verdict,
        system_worked=last_look.practical_verdict == "helps",
        p_value=compute_adjusted_p_value(last_look),
        p_value_nominal=last_look.p_value,
        p_value_raw=raw_samples.test.compute_p_value(),
        exact=not (samples.folds or samples.t_test) and samples.test.exact,
        better=metric.better,
        scale=metric.scale,
        margin=metric.margin,
        effect=last_look.effect,
        ci=last_look.ci,
        ci_level=round(1 - last_look.alpha, 9),
        effect_pct=_to_percent(last_look.effect, metric, baseline_magnitude),
        effect_pct_ci=(
            _to_percent(last_look.ci[0], metric, baseline_magnitude),
            _to_percent(last_look.ci[1], metric, baseline_magnitude),
        ),
        delta_mean=raw_samples.effect if has_finite_scores else None,
        paired=samples.paired,
        n_pairs=seed_count if samples.paired else None,
        n_baseline=len(samples.baseline),
        n_idea=len(samples.idea),
        idea_wins=int((samples.worse_sign * samples.differences < 0).sum())
        if samples.paired
        else None,
        per_seed_diffs=tuple(
            float(difference) if math.isfinite(difference) else None for difference in differences
        ),
        mde=to_finite_or_none(min_detectable_effect) if has_finite_scores else None,
        mde_rel_pct=to_finite_or_none(100 * min_detectable_effect / baseline_magnitude)
        if has_finite_scores and baseline_magnitude
        else None,
        mde_80=to_finite_or_none(
            noise_model.compute_detectable_effect(seed_count, alpha=last_look.alpha)
        ),
        seeds_needed=noise_model.compute_required_seeds(target_effect, alpha=last_look.alpha)
        if is_limited_by_seed_count
        else None,
        diverged_baseline=samples.diverged[0],
        diverged_idea=samples.diverged[1],
        imputed=any(samples.diverged),
        looks=tuple(looks),
        notes=_build_notes(samples, last_look),
        seeds_only=seeds_only,
        method=samples.method,
    )


def compute_adjusted_p_value(look_test: LookTest) -> float:
    """Return the p-value, rescaled to be <= 0.05 if and only if `look_test` is significant."""
    if look_test.one_sided and not look_test.idea_ahead:
        return 1 - look_test.p_value / 2
    return min(
        look_test.effective_p_value * (ALPHA / look_test.alpha),
        ALPHA if look_test.significant else 1.0,
    )


def _to_percent(effect: float | None, metric: Metric, baseline_magnitude: float) -> float | None:
    """Return `effect` as a percentage of the baseline, or None if the ratio is undefined."""
    if effect is None:
        return None
    if metric.scale == "log":
        return 100 * math.expm1(min(effect, 700))
    return 100 * effect / baseline_magnitude if baseline_magnitude else None


def _build_notes(samples: Samples, last_look: LookTest) -> tuple[str, ...]:
    notes = []
    if samples.rows and samples.rows.variance is None:
        notes.append("The score rests on so few test rows that the interval is unbounded.")
    elif last_look.ci == (None, None) and (samples.t_test or samples.repeats):
        notes.append("The differences do not vary, so the t-test's interval is unbounded.")
    elif last_look.ci == (None, None) and not any(
        regret.bound is None for regret in last_look.regrets.values()
    ):
        sample_size_text = "fewer than six pairs" if samples.paired else "so few scores"
        if samples.paired and last_look.pairs >= 6:
            sample_size_text = f"{last_look.pairs} pairs"
        min_p_value_text = f"the least here is {min(1, 2 / samples.test.permutation_count):.3g}"
        if isinstance(samples, TaskSamples):
            sample_size_text, min_p_value_text = "fewer than six tasks", "ties do not count"
        notes.append(
            f"With {sample_size_text} no p-value can reach {last_look.alpha:.2g} "
            f"({min_p_value_text}), so the interval is unbounded."
        )
    if any(samples.diverged):
        notes.append(
            "{} baseline and {} idea trainings diverged. Each counts as a loss for its arm, so "
            "the effect and its interval are imputed, and cannot be negligible.".format(
                *samples.diverged
            )
        )
    return tuple(notes)
