"""Check a study for methodological problems. docs/method.md lists the codes."""

import math
import statistics
from collections import Counter
from collections.abc import Callable
from typing import Any

from stagebench.errors import join_truncated
from stagebench.records import formatting
from stagebench.records.base import ARMS, Arm, format_params
from stagebench.records.log import Mechanism, StudyLog
from stagebench.records.plan import Plan
from stagebench.records.report import BenchReport, Finding
from stagebench.stats.samples import get_scaled_margin

Check = Callable[[BenchReport], str | None]


def audit_report(bench_report: BenchReport) -> list[Finding]:
    """Return a finding for each check that `bench_report` fails."""
    checks = _CHECK_BY_CODE
    if bench_report.protocol_notes.preset == "imported":
        checks = _IMPORT_CHECK_BY_CODE | checks
    messages = ((code, check(bench_report)) for code, check in checks.items())
    return [Finding(code=code, message=message) for code, message in messages if message]


def find_failed_measurements(mechanism: Mechanism) -> list[Finding]:
    model_count = len(mechanism.baseline) + len(mechanism.idea)
    message = f"measure() failed on {len(mechanism.failures)} of {model_count} models, first on "
    return [
        Finding(code="measure_failed", message=message + failure)
        for failure in mechanism.failures[:1]
    ]


def find_nondeterminism(plan: Plan, log: StudyLog) -> list[Finding]:
    if not log.nondeterministic_arms:
        return []
    consequence = (
        "Stored trainings were reused untested, because the files in --inputs are unchanged."
        if plan.inputs_digest
        else "No other study's trainings of it were reused. To allow that, declare every file "
        "that it reads with --inputs."
    )
    arm_names_text = " and the ".join(log.nondeterministic_arms)
    message = f"The same seed gives different scores for the {arm_names_text}. {consequence}"
    return [Finding(code="nondeterministic", message=message)]


def check_seed_overlap(bench_report: BenchReport) -> str | None:
    for arm in ARMS:
        scores = [score for score in bench_report.get_arm_scores(arm).per_seed if score is not None]
        sweep_means = [
            point.mean
            for point in bench_report.get_tuning_result(arm).sweep
            if point.mean is not None
        ]
        best_mean = (min if bench_report.comparison.better == "lower" else max)(
            sweep_means, default=math.nan
        )
        for seed_count in range(2, min(len(scores), 64) + 1):
            if math.isclose(statistics.fmean(scores[:seed_count]), best_mean, rel_tol=1e-6):
                return (
                    f"The {arm}'s best sweep mean is the mean of its first {seed_count} reported "
                    "seeds, so it was tuned on the scores that it is judged on."
                )
    return None


def check_missing_sweep(bench_report: BenchReport) -> str | None:
    arms_without_sweep = [arm for arm in ARMS if not bench_report.get_tuning_result(arm).sweep]
    return (
        f"No sweep is shown for the {' or the '.join(arms_without_sweep)}."
        if arms_without_sweep
        else None
    )


def check_duplicate_config(bench_report: BenchReport) -> str | None:
    for arm in ARMS:
        for config_text, occurrence_count in _count_configs(bench_report, arm).items():
            if occurrence_count > 1:
                return f"The {arm}'s sweep has {config_text} {occurrence_count} times."
    return None


def check_unequal_budget(bench_report: BenchReport) -> str | None:
    baseline_count, idea_count = (len(_count_configs(bench_report, arm)) for arm in ARMS)
    if bench_report.protocol_notes.protocol_version >= 2:
        baseline_trainings, idea_trainings = (
            sum(point.seeds or 0 for point in bench_report.get_tuning_result(arm).sweep)
            for arm in ARMS
        )
        if baseline_trainings == idea_trainings > 0:
            return None
    if baseline_count and idea_count and baseline_count != idea_count:
        return (
            f"Distinct configs tried: {idea_count} for the idea, {baseline_count} for the baseline."
        )
    return None


def check_unequal_cost(bench_report: BenchReport) -> str | None:
    if (cost_description := formatting.describe_unequal_cost(bench_report)) is None:
        return None
    suggestion = " --match flops gives the cheaper arm the extra steps."
    if "FLOPs" not in cost_description or "--match" in bench_report.protocol_notes.changed_settings:
        suggestion = ""
    return f"The idea has {cost_description} of the baseline.{suggestion}"


def check_unequal_coverage(bench_report: BenchReport) -> str | None:
    learning_rates = {arm: _get_swept_values(bench_report, arm, "lr") for arm in ARMS}
    for arm, opposite_arm in (ARMS, ARMS[::-1]):
        if learning_rates[arm] and (
            missing_learning_rates := sorted(learning_rates[opposite_arm] - learning_rates[arm])
        ):
            missing_lr_text = join_truncated(missing_learning_rates)
            return f"The {arm} never tried lr {missing_lr_text}, which the {opposite_arm} did."
    return None


def check_identical_arms(bench_report: BenchReport) -> str | None:
    if (
        bench_report.get_arm_scores("baseline").per_seed
        != bench_report.get_arm_scores("idea").per_seed
    ):
        return None
    return (
        "Both arms have the very same score on every seed. If the idea is meant to do something, "
        "its code has no effect at the chosen config."
    )


def check_constant_arm(bench_report: BenchReport) -> str | None:
    for arm in ARMS:
        scores = bench_report.get_arm_scores(arm).per_seed
        if len(scores) > 3 and len(set(scores)) == 1 and scores[0] is not None:
            return (
                f"The {arm} scores {scores[0]:g} on every seed. Check that it is the right metric."
            )
    return None


def check_best_at_edge(bench_report: BenchReport) -> str | None:
    messages = []
    for arm in ARMS:
        for param_name, best_value in bench_report.get_tuning_result(arm).best_cfg.items():
            swept_values = _get_swept_values(bench_report, arm, param_name)
            # With 2 swept values `best_value` is always on the boundary; report that only for lr.
            if len(swept_values) > (1 if param_name == "lr" else 2) and best_value in (
                min(swept_values),
                max(swept_values),
            ):
                boundary_label = "largest" if best_value == max(swept_values) else "smallest"
                messages.append(
                    f"The {arm}'s best {param_name}, {best_value}, "
                    f"is the {boundary_label} that it tried."
                )
    return " ".join(messages) or None


def check_improving_edges(bench_report: BenchReport) -> str | None:
    return formatting.describe_improving_edges(bench_report) or None


def check_statistical_power(bench_report: BenchReport) -> str | None:
    comparison = bench_report.comparison
    margin = get_scaled_margin(bench_report.protocol_notes.metric)
    ci_low, ci_high = comparison.ci
    if comparison.practical_verdict != "inconclusive" or check_tuning_sensitivity(bench_report):
        return None
    if bench_report.stop and bench_report.stop.reason in ("settled", "edge", "repeats"):
        return None
    if (
        ci_low is not None
        and ci_high is not None
        and (margin is None or ci_high - ci_low <= 4 * margin)
    ):
        return None
    required_pair_count = (
        None
        if bench_report.stop and bench_report.stop.reason == "rows"
        else comparison.seeds_needed
    )
    width_phrase = f"is far wider than the margin ({formatting.format_margin(comparison)})"
    return (
        f"No decision, and the interval ({formatting.format_interval(comparison)}) "
        f"{width_phrase if margin else 'has no ends'}."
    ) + (
        f" About {required_pair_count:,} pairs would give 80% power."
        if required_pair_count and required_pair_count > bench_report.n_seeds
        else ""
    )


def check_tuning_sensitivity(bench_report: BenchReport) -> str | None:
    last_look = bench_report.comparison.looks[-1]
    if last_look.p_value > last_look.alpha or last_look.significant:
        return None
    leading_arm, trailing_arm = ARMS[::-1] if last_look.idea_ahead else ARMS
    incumbent_p_value, effective_p_value = map(
        formatting.format_p_value, (last_look.p_value, last_look.effective_p_value)
    )
    alternative = "the best config that may be among" if last_look.regrets else "another config of"
    return (
        f"The {leading_arm} was ahead as tuned (p = {incumbent_p_value}), but not against "
        f"{alternative} the "
        f"{trailing_arm}'s (p = {effective_p_value})."
    )


def check_divergence(bench_report: BenchReport) -> str | None:
    diverged_counts = (
        bench_report.comparison.diverged_baseline,
        bench_report.comparison.diverged_idea,
    )
    return (
        "Seeds that diverged: {} of the baseline, {} of the idea.".format(*diverged_counts)
        if any(diverged_counts)
        else None
    )


def _count_configs(bench_report: BenchReport, arm: Arm) -> Counter[str]:
    return Counter(
        format_params(dict(sorted(point.cfg.items())))
        for point in bench_report.get_tuning_result(arm).sweep
    )


def _get_swept_values(bench_report: BenchReport, arm: Arm, param_name: str) -> set[Any]:
    swept_values = (
        point.cfg.get(param_name) for point in bench_report.get_tuning_result(arm).sweep
    )
    return {value for value in swept_values if type(value) in (int, float)}


_CHECK_BY_CODE: dict[str, Check] = {
    "identical_arms": check_identical_arms,
    "constant_arm": check_constant_arm,
    "best_at_edge": check_best_at_edge,
    "still_improving": check_improving_edges,
    "unequal_budget": check_unequal_budget,
    "unequal_cost": check_unequal_cost,
    "underpowered": check_statistical_power,
    "tuning_luck": check_tuning_sensitivity,
    "diverged": check_divergence,
}
"""The checks of every report, in output order. The codes are stored, so they must not change."""
_IMPORT_CHECK_BY_CODE: dict[str, Check] = {
    "tuned_on_evaluation_seeds": check_seed_overlap,
    "missing_sweep": check_missing_sweep,
    "duplicate_config": check_duplicate_config,
    "unequal_coverage": check_unequal_coverage,
}
"""Additional checks of external reports. The protocol prevents these problems in other studies."""
