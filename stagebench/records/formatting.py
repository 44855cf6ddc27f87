"""Format results as text, identically for the terminal, the MLflow UI and HTML pages."""

import html
import math
import re
import textwrap
from collections.abc import Sequence

from stagebench.records.comparison import Comparison, Interval
from stagebench.records.plan import Plan, requires_resume_id
from stagebench.records.report import BenchReport, CheckedClaim, Notes, Report, Requirement

MAX_EQUAL_COST_RATIO = 1.25
_ACRONYMS = {"mse", "mae", "rmse", "nll", "auc", "bleu"}


def format_number(number: float | None) -> str:
    return "n/a" if number is None else f"{number:.4g}"


def format_effect(comparison: Comparison) -> str:
    return format_on_scale(comparison.effect, comparison)


def format_interval(comparison: Comparison) -> str:
    return format_bounds(comparison.ci, comparison) + (", imputed" if comparison.imputed else "")


def format_on_scale(effect: float, comparison: Comparison) -> str:
    """Format `effect` as a percentage on the log scale, or as a difference on the raw scale."""
    if comparison.scale == "raw":
        return f"{effect:+.3g}" if not 1000 <= abs(effect) < 1e7 else f"{effect:+,.0f}"
    percent = 100 * math.expm1(min(effect, 700))
    if -100 < percent < -99.9:  # avoid rounding to -100%
        return f"{percent:+.{min(12, 3 - int(math.log10(100 + percent)) + 1)}g}%"
    return f"{percent:+,.0f}%" if 100 <= abs(percent) < 1e7 else f"{percent:+.3g}%"


def format_bounds(ci: Interval, comparison: Comparison) -> str:
    lower_bound, upper_bound = ci
    if lower_bound is None or upper_bound is None:
        return "unbounded"
    return (
        f"{format_on_scale(lower_bound, comparison)} to {format_on_scale(upper_bound, comparison)}"
    )


def format_metric_name(metric_name: str) -> str:
    """Format a metric name for display, with spaces and upper-case acronyms."""
    return " ".join(word.upper() if word in _ACRONYMS else word for word in metric_name.split("_"))


def format_ci_label(comparison: Comparison) -> str:
    return f"{format_ci_level(comparison)} CI"


def format_ci_level(comparison: Comparison) -> str:
    return f"{100 * comparison.ci_level:.5g}%"


def format_p_value(p_value: float) -> str:
    # Rounding `p_value` to 2 significant digits could cross 0.05 and contradict the verdict.
    return f"{p_value:.4g}" if 0.049 < p_value < 0.051 else f"{p_value:.2g}"


def format_margin(comparison: Comparison) -> str:
    if comparison.margin is None:
        return "none"
    return (
        f"±{100 * comparison.margin:g}%" if comparison.scale == "log" else f"±{comparison.margin:g}"
    )


def format_mechanism(report: Report) -> str:
    if report.mechanism_ok is None:
        return "undecided" if report.bench_report.mechanism_signature.claims else "no claims"
    return "holds" if report.mechanism_ok else "refuted"


def format_claim_status(claim: CheckedClaim) -> str:
    return {True: "holds", False: "fails", None: "undecided"}[claim.holds]


def format_claim_value(claim: CheckedClaim) -> str:
    """Format the measured value of `claim`, with its interval if it has one."""
    if claim.ci is None:
        return format_number(claim.value)
    bounds_text = "unbounded" if None in claim.ci else " to ".join(map(format_number, claim.ci))
    return f"{format_number(claim.value)}, 90% CI {bounds_text}"


def format_title(study: Notes | Plan) -> str:
    """Return the idea's name with the baseline and settings that differ from the defaults."""
    idea_name, baseline_name = (
        (study.idea, study.baseline)
        if isinstance(study, Notes)
        else (study.idea.name, study.baseline.name)
    )
    baseline_suffix = ""
    if baseline_name not in ("baseline", "matched baseline", study.on):
        baseline_suffix = f" vs {baseline_name}"
    settings = re.sub(r"--(space|preset \w+) ?|--|'", "", study.changed_settings).strip()
    qualifiers = [study.preset] if study.preset not in ("default", "versus") else []
    qualifiers += [textwrap.shorten(settings, 60, placeholder="…")] if settings else []
    base_suffix = f" on {study.on}" if study.on else ""
    return f"{idea_name}{baseline_suffix}{base_suffix}" + (
        f" ({', '.join(qualifiers)})" if qualifiers else ""
    )


def format_headline(report: Report) -> str:
    imputed_suffix = " (imputed)" if report.comparison.imputed else ""
    outcome = f"{report.practical_verdict} {format_effect(report.comparison)}{imputed_suffix}"
    return f"{format_title(report.notes)}: {outcome}"


def format_look(comparison: Comparison) -> str:
    """Format the outcome of one look."""
    return (
        f"{comparison.n_pairs} pairs: {format_effect(comparison)} "
        f"({format_ci_label(comparison)} {format_interval(comparison)}), "
        f"{comparison.practical_verdict}"
    )


def format_baseline_clause(bench_report: BenchReport) -> str:
    """Return the opening clause of the verdict sentence, which names the baseline."""
    notes = bench_report.protocol_notes
    config_count = len(bench_report.baseline.sweep)
    is_tuned = not notes.imported and config_count > 1
    if notes.listed_only and is_tuned:
        listed_suffix = f" (best of {config_count} listed configs)"
        return _format_baseline_name(notes, tuned_prefix="") + listed_suffix
    return _format_baseline_name(notes, "tuned " if is_tuned else "")


def _format_baseline_name(notes: Notes, tuned_prefix: str) -> str:
    if notes.head_to_head:
        suffix = f", both on top of {notes.on}" if notes.on else ""
        suffix += ", which is not given the idea's matched baseline" if notes.unmatched else ""
        return (
            f"Head to head with {notes.baseline}{suffix} (to add it to {notes.baseline} instead, "
            "use --on)"
        )
    if notes.on and notes.on == notes.baseline:
        return f"On top of {tuned_prefix}{notes.on}"
    if notes.baseline.endswith("baseline"):
        return f"Against the {tuned_prefix}{notes.baseline}"
    return f"Against {notes.baseline}"


def describe_unequal_cost(bench_report: BenchReport) -> str | None:
    """Describe the idea-to-baseline ratios of parameters and FLOPs that are far from 1."""
    if not bench_report.compute:
        return None
    idea_compute, baseline_compute = bench_report.compute["idea"], bench_report.compute["baseline"]
    ratio_phrases = []
    for cost_name, idea_cost, baseline_cost in (
        ("parameters", idea_compute.parameters, baseline_compute.parameters),
        ("training FLOPs", idea_compute.flops, baseline_compute.flops),
    ):
        if (
            idea_cost
            and baseline_cost
            and max(idea_cost / baseline_cost, baseline_cost / idea_cost) > MAX_EQUAL_COST_RATIO
        ):
            ratio_phrases.append(
                f"{idea_cost / baseline_cost:,.0f}x the {cost_name}"
                if idea_cost > 10 * baseline_cost
                else f"{idea_cost / baseline_cost:.2g}x the {cost_name}"
            )
    return " and ".join(ratio_phrases) or None


def format_count(count: float) -> str:
    """Format `count` with an SI suffix, such as 3.4M."""
    prefix_index = min(6, int(math.log10(max(1, count))) // 3)
    return f"{count / 1000**prefix_index:.3g}{' kMGTPE'[prefix_index]}".strip()


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def format_verdict_sentence(
    comparison: Comparison,
    *,
    idea: str,
    opening: str,
    metric: str,
    units: str = "paired seeds",
    has_earlier_looks: bool = False,
    family_size: int = 1,
    cost: str | None = None,
    scope: str = "",
) -> str:
    """Return the verdict as one sentence for a paper.

    `has_earlier_looks` means that the same hypothesis was tested before. `scope` qualifies the
    conclusion.
    """
    last_look = comparison.looks[-1]
    sample_text = f"{comparison.n_idea} and {comparison.n_baseline} runs"
    if comparison.tasks:
        sample_text = "{} tasks: {} won, {} lost".format(
            len(comparison.tasks), *count_wins_and_losses(comparison)
        )
    elif comparison.paired:
        sample_text = f"{comparison.n_pairs} {units}"
    test_name = comparison.method or f"{'exact' if comparison.exact else 'sampled'} sign-flip test"
    if last_look.rows:
        test_name += " and a jackknife over test rows"
    p_value_text = (
        f"{'one-sided ' if last_look.one_sided else ''}p = {format_p_value(comparison.p_value)}"
    )
    adjustments = [f"a family of {family_size}"] if family_size > 1 else []
    if has_earlier_looks:
        adjustments.insert(0, "earlier looks at the same question")
    elif not (last_look.one_sided or math.isclose(last_look.alpha * family_size, 0.05)):
        adjustments.insert(0, "sequential looks")
    p_value_text += f" adjusted for {' and '.join(adjustments)}" if adjustments else ""
    detail_phrases = [
        f"{format_ci_label(comparison)} {format_interval(comparison)}",
        sample_text,
        f"{test_name}, {p_value_text}",
        *(["covers seeds only"] if comparison.seeds_only else []),
    ]
    return (
        f"{opening}, {idea} changed {metric} by {format_effect(comparison)} "
        f"({'; '.join(detail_phrases)}): {_format_conclusion(comparison)}{scope}"
        f"{f', with {cost}' if cost else ''}."
    )


def count_wins_and_losses(comparison: Comparison) -> tuple[int, int]:
    """Return the number of tasks that the idea won and the number that it lost."""
    win_flags = [
        task_comparison.looks[-1].idea_ahead
        for task_comparison in comparison.tasks.values()
        if task_comparison.effect
    ]
    return sum(win_flags), len(win_flags) - sum(win_flags)


def explain_undecided(bench_report: BenchReport, study_id: str) -> str | None:
    """Return the stop reason of an undecided study, and the options that resume the study."""
    stop = bench_report.stop
    if stop and stop.reason == "rows":
        return (
            "It stopped because the test rows, not the seeds, leave it undecided: "
            "only more data would narrow the interval."
        )
    if stop and stop.reason == "identical":
        return "It stopped because the arms score identically, which more seeds would not change."
    if stop and stop.reason == "repeats":
        return (
            "It stopped because the scores repeat across seeds, so more seeds would add nothing. "
            "Use the whole seed to initialize the training's random state."
        )
    if stop and stop.reason == "edge":
        return (
            f"It stopped because tuning needs more values. {describe_improving_edges(bench_report)}"
        )
    if stop is None or not stop.is_resumable:
        return None
    if stop.reason == "budget":
        return (
            f"It stopped because --budget does not allow the next round, of {stop.next_pairs:,} "
            f"pairs: {format_resume_hint(['a larger --budget'])}"
        )
    limit_name = "the time limit" if stop.reason == "time" else "--max-seeds"
    notes = bench_report.protocol_notes
    required_options = (
        [f"--resume {study_id}"]
        if requires_resume_id(notes.preset, notes.git, notes.family_size)
        else []
    )
    if stop.reason == "max seeds":
        required_options.append("a larger --max-seeds")
    return (
        f"It stopped at {limit_name}. The next round, of {stop.next_pairs:,} pairs, "
        f"would take about {format_duration(stop.next_seconds or 0)}: "
        f"{format_resume_hint(required_options)}"
    )


def describe_improving_edges(bench_report: BenchReport) -> str:
    """Name each list at whose end an arm is still improving, and the values to add to it."""
    return " ".join(
        f"The {arm} is still improving at {edge.name}={edge.value}, the end of its list: add "
        f"{' and '.join(map(str, edge.next_values))}."
        for arm, regret in bench_report.comparison.looks[-1].regrets.items()
        for edge in regret.edges
    )


def format_requirement(requirement: Requirement) -> str:
    condition = "that it helps" if requirement.name == "helps" else "that it does no harm"
    if requirement.met:
        return f"Passed --require {requirement.name}: it is shown {condition}."
    failure_text = f"Failed --require {requirement.name}: it is not shown {condition}."
    if not requirement.min_pairs:
        return failure_text
    return (
        f"{failure_text} That needs {requirement.min_pairs} pairs, to see rare failures; "
        "--min-seeds accepts fewer."
    )


def format_revisions(notes: Notes) -> str | None:
    if notes.git is None:
        return None
    working_tree_state = "with uncommitted changes (dirty)" if notes.git.dirty else "clean"
    return (
        f"{notes.baseline} is commit {notes.git.baseline_commit}. The working tree was at "
        f"{notes.git.idea_commit}, {working_tree_state}."
    )


def describe_eager_arms(plan: Plan) -> list[str]:
    """Return one line with the reason for each arm that does not use the JIT."""
    eager_arm_plans = (
        arm_plan
        for arm_plan in (plan.baseline, plan.idea)
        if arm_plan.engine and arm_plan.engine.path == "plain"
    )
    return [f"{arm_plan.name} trains by {arm_plan.engine}" for arm_plan in eager_arm_plans]


def format_resume_hint(required_options: Sequence[str]) -> str:
    preposition = " with " if required_options else ""
    return f"run the same command{preposition}{' and '.join(required_options)} to resume."


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with Markdown and HTML syntax escaped."""
    escaped_line = re.sub(r"[\\`*_\[\]|~]", r"\\\g<0>", " ".join(text.split()))
    return html.escape(escaped_line, quote=False).replace("$", "&#36;")


def _format_conclusion(comparison: Comparison) -> str:
    last_look = comparison.looks[-1]
    if last_look.practical_verdict == "inconclusive" and last_look.one_sided:
        return "no significant improvement"
    if last_look.practical_verdict == "inconclusive" and last_look.p_value <= last_look.alpha:
        if last_look.regrets:
            return "no significant difference, as better tuning could close the gap"
        if last_look.rivals:
            return "no significant difference, as a rival config is not beaten"
        return "but not at equal hyperparameters"  # `p_value_guard` in storage format 1
    return {
        "helps": "a significant improvement",
        "harms": "significantly worse",
        "negligible": f"a negligible difference, within {format_margin(comparison)}",
        "inconclusive": "no significant difference",
    }[last_look.practical_verdict]
