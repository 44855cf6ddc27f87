"""Describe a study's statistical procedure, for a study's page and a paper's methods section."""

from stagebench.records import formatting
from stagebench.records.base import ARMS, format_params
from stagebench.records.report import Report


def describe_tuning(report: Report) -> str:
    bench_report = report.bench_report
    notes = report.notes
    baseline_config_count, idea_config_count = (
        len(bench_report.get_tuning_result(arm).sweep) for arm in ARMS
    )
    if notes.imported:
        return "The scores are from an imported report, whose tuning stagebench did not do."
    if max(baseline_config_count, idea_config_count) < 2:
        return "Each arm had a single configuration, so nothing was tuned."
    counts_phrase = f"{baseline_config_count} configurations each"
    if baseline_config_count != idea_config_count:
        counts_phrase = (
            f"{baseline_config_count} configurations of the baseline "
            f"and {idea_config_count} of the idea"
        )
    learning_rates = [
        sweep_point.cfg["lr"]
        for arm in ARMS
        for sweep_point in bench_report.get_tuning_result(arm).sweep
        if "lr" in sweep_point.cfg
    ]
    learning_rates_phrase = (
        f" (learning rates from {min(learning_rates):g} to {max(learning_rates):g})"
        if len({*learning_rates}) > 1
        else ""
    )
    seeds_phrase = f"{len(notes.tuning_seeds)} seeds"
    training_count = max(
        sum(sweep_point.seeds or 0 for sweep_point in bench_report.get_tuning_result(arm).sweep)
        for arm in ARMS
    )
    if training_count and notes.protocol_version >= 2:
        seeds_phrase = f"{training_count:,} trainings per tuned arm"
    elif training_count:
        seeds_phrase = f"up to {seeds_phrase}, in a race that pruned the clearly worse ones"
    best_configs_phrase = " and ".join(
        f"{format_params(bench_report.get_tuning_result(arm).best_cfg) or 'its one configuration'} "
        f"for the {arm}"
        for arm in ARMS
    )
    metric_name = formatting.format_metric_name(notes.tuning_objective.name)
    return (
        f"Both arms were tuned on validation {metric_name} over "
        f"{counts_phrase}{learning_rates_phrase}, on {seeds_phrase}. "
        f"That chose {best_configs_phrase}."
    )


def describe_testing(report: Report) -> str:
    comparison = report.comparison
    notes = report.notes
    last_look = report.comparison.looks[-1]
    held_out_phrase = "" if notes.imported else " that tuning had not seen"
    scale_name = "log ratio" if comparison.scale == "log" else "difference"
    sentences = [
        f"The arms were compared on {last_look.pairs:,} paired seeds{held_out_phrase}, "
        "by a two-sided "
        f"{'t-test' if last_look.t_test else 'sign-flip test'} "
        f"of the mean {scale_name} in test {formatting.format_metric_name(notes.metric.name)}"
        + (
            f" and a jackknife over {last_look.rows.blocks} blocks of test rows."
            if last_look.rows
            else "."
        )
    ]
    if notes.looked_before:
        sentences.append(
            f"As the question had been tested before, the level was {last_look.alpha:.3g}."
        )
    elif len(comparison.looks) > 1 or last_look.alpha * notes.family_size < 0.049:
        family_phrase = f" and the {notes.family_size} studies" if notes.family_size > 1 else ""
        sentences.append(
            f"Pairs were to be added until a verdict, with a level of 0.05 shared among the "
            f"rounds{family_phrase} in advance; the last one's was {last_look.alpha:.3g}."
        )
    elif notes.family_size > 1:
        sentences.append(f"A level of 0.05 was divided among the {notes.family_size} studies.")
    if comparison.margin is not None:
        sentences.append(
            f"A change within {formatting.format_margin(comparison)} counts as negligible."
        )
    return " ".join(sentences)


def describe_tuning_error(report: Report) -> str:
    last_look = report.comparison.looks[-1]
    if any(regret.bound != 0 for regret in last_look.regrets.values()):
        return _describe_regrets(report)
    if not last_look.rivals:
        return "No rival configuration was tested: none was left that could change the verdict."
    return (
        f"As tuning may have missed an arm's best configuration, "
        f"{len(last_look.rivals)} of the next "
        "best were tested too, and the interval was widened to hold for them."
    )


def _describe_regrets(report: Report) -> str:
    bound_phrases = []
    for arm, regret in report.comparison.looks[-1].regrets.items():
        bound_text = "any amount"
        if regret.bound is not None:
            signed_text = formatting.format_on_scale(regret.bound, report.comparison)
            bound_text = f"at most {signed_text.lstrip('+')}"
        bound_phrases.append(f"the {arm} by {bound_text}")
    return (
        "By a Gaussian process fitted to the validation scores, better tuning could improve "
        f"{' and '.join(bound_phrases)}. The interval includes that."
    )


def describe_cost(report: Report) -> str:
    if not (compute_by_arm := report.bench_report.compute):
        return ""
    baseline_cost_phrase, idea_cost_phrase = (
        f"{formatting.format_count(arm_compute.parameters)} parameters and "
        f"about {formatting.format_count(arm_compute.flops)} "
        f"FLOPs in {arm_compute.steps:,} steps"
        for arm_compute in (compute_by_arm[arm] for arm in ARMS)
    )
    if baseline_cost_phrase == idea_cost_phrase:
        return f"A training of either arm had {idea_cost_phrase}."
    return (
        f"A training of the baseline had {baseline_cost_phrase}, "
        f"and one of the idea {idea_cost_phrase}."
    )


def explain_mean_difference(report: Report) -> str:
    """Return why `effect_pct` differs from the change in arithmetic means, or "" if close."""
    comparison = report.comparison
    baseline_mean, idea_mean = (report.bench_report.get_arm_scores(arm).mean for arm in ARMS)
    if comparison.imputed:
        return "The means exclude the seeds that diverged, and the effect counts them as losses."
    if (
        comparison.scale != "log"
        or not baseline_mean
        or idea_mean is None
        or comparison.effect_pct is None
    ):
        return ""
    arithmetic_pct = 100 * (idea_mean / baseline_mean - 1)
    if abs(arithmetic_pct - comparison.effect_pct) < max(2, 0.25 * abs(comparison.effect_pct)):
        return ""
    return (
        f"The change of {formatting.format_effect(comparison)} is the geometric mean of the seeds' "
        f"ratios, in which each seed has equal weight. "
        f"The arithmetic means differ by {arithmetic_pct:+.3g}%, as the "
        "seeds with the largest scores dominate them."
    )


def list_covered_factors(report: Report) -> list[str]:
    """Return the sources of uncertainty that the verdict accounts for."""
    last_look = report.comparison.looks[-1]
    notes = report.notes
    factors = ["the variance between seeds"]
    if last_look.rows:
        factors.append("the sampling of the test rows")
    if last_look.regrets:
        factors.append("how much better either arm could be tuned")
    elif notes.tuning_seeds:
        factors.append(
            f"the variance of tuning{', and rival configurations' if last_look.rivals else ''}"
        )
    if len(report.comparison.looks) > 1 or notes.looked_before:
        factors.append("repeated testing over the rounds")
    if notes.family_size > 1:
        factors.append("the other studies of its family")
    return factors


def list_uncovered_factors(report: Report) -> list[str]:
    """Return the sources of uncertainty that the verdict does not account for."""
    notes = report.notes
    factors = ["other data, model sizes and training lengths"]
    if report.comparison.seeds_only or notes.imported:
        factors.append("the sampling of any fixed test rows")
    if notes.imported:
        factors.append("how the scores were made and the arms tuned")
    else:
        has_regrets = report.comparison.looks[-1].regrets
        scope = "outside the search space" if has_regrets else "that neither arm tried"
        factors.append(f"hyperparameter values {scope}")
    if formatting.describe_unequal_cost(report.bench_report):
        factors.append("whether the arms' unequal cost explains it")
    return [*factors, "other ideas and attempts: for those, see the leaderboard's q-value"]


def describe_caveats(report: Report) -> str:
    sentences = [finding.message for finding in report.audit]
    if earlier_attempt_count := report.notes.earlier_attempts:
        sentences.append(
            f"Earlier attempts at this idea on this task: {earlier_attempt_count}; p ignores them."
        )
    if report.bench_report.stopped_early:
        sentences.append("The study stopped once it was decided, which tends to inflate an effect.")
    return " ".join(sentences)


def describe_methods(report: Report) -> str:
    notes = report.notes
    settings_phrase = f", with {format_params(notes.model_extra)}" if notes.model_extra else ""
    baseline_phrase = (
        f"the {notes.baseline}" if notes.baseline.endswith("baseline") else notes.baseline
    )
    comparison_phrase = f"{notes.on} with and without {notes.idea}"
    if notes.on != notes.baseline:
        comparison_phrase = f"{notes.idea} with {baseline_phrase}"
    opening_sentence = (
        f"We compared {comparison_phrase} on {report.bench_report.track}{settings_phrase}."
    )
    last_look = report.comparison.looks[-1]
    tuning_error_text = (
        describe_tuning_error(report) if last_look.rivals or last_look.regrets else ""
    )
    preset_text = "This study used the shortened quick preset." if notes.preset == "quick" else ""
    paragraph_parts = (
        opening_sentence,
        preset_text,
        describe_tuning(report),
        describe_testing(report),
        tuning_error_text,
        describe_cost(report),
    )
    return " ".join(filter(None, [*paragraph_parts, *report.comparison.notes]))
