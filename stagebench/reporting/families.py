"""Aggregate a family's studies into one verdict, one sentence and one page."""

import math
from collections import Counter
from collections.abc import Sequence

from stagebench.protocol import families as rules
from stagebench.records import formatting
from stagebench.records.comparison import PracticalVerdict
from stagebench.records.family import FamilyPlan, FamilyReport, Trend
from stagebench.records.plan import Plan
from stagebench.records.report import Report, Requirement
from stagebench.reporting.judge import judge_study
from stagebench.reporting.page import render_family_files
from stagebench.storage import families, studies
from stagebench.storage.families import Family
from stagebench.storage.studies import Study

_VERDICT_PHRASES: dict[PracticalVerdict, str] = {
    "helps": "helps",
    "harms": "harms",
    "negligible": "is negligible",
    "inconclusive": "is undecided",
}


def publish_family(plan: FamilyPlan, member_studies: Sequence[Study]) -> Family:
    study_plans = [study.read_record(studies.PLAN, Plan) for study in member_studies]
    family = families.begin_family(
        plan,
        member_studies,
        [(study_plan.first_seed, study_plan.salt) for study_plan in study_plans],
    )
    return _publish_report(family, plan, member_studies)


def judge_family(family: Family) -> Family:
    return _publish_report(family, family.record, [judge_study(study) for study in family.studies])


def build_family_report(
    family_id: str, plan: FamilyPlan, reports: Sequence[Report]
) -> FamilyReport:
    verdicts = [report.practical_verdict for report in reports]
    overall_verdict = rules.compute_overall_verdict(verdicts)
    first_report = reports[0]
    last_report = reports[-1]
    trend = None
    status_by_component = {}
    requirement = first_report.requirement
    if plan.kind == "ladder":
        trend = rules.compute_trend(
            first_report.comparison.looks[-1],
            last_report.comparison.looks[-1],
            first_report.notes.metric,
        )
    elif plan.kind == "ablation":
        status_by_component = {
            label: rules.COMPONENT_STATUS_BY_VERDICT[verdict]
            for label, verdict in zip(plan.labels, verdicts, strict=True)
        }
    if requirement:
        is_met_by_all = all(report.requirement and report.requirement.met for report in reports)
        is_met = overall_verdict == "helps" if requirement.name == "helps" else is_met_by_all
        requirement = Requirement(name=requirement.name, met=is_met)
    return FamilyReport(
        **plan.model_dump(include={*FamilyPlan.model_fields}),
        family_id=family_id,
        practical_verdict=overall_verdict,
        verdict=_format_verdict(plan, reports, overall_verdict, trend),
        trend=trend,
        parts=status_by_component,
        requirement=requirement,
        studies=list(reports),
    )


def _publish_report(family: Family, plan: FamilyPlan, member_studies: Sequence[Study]) -> Family:
    report = build_family_report(family.id, plan, [study.record for study in member_studies])
    return families.finish_family(family, report, render_family_files(report))


def _format_verdict(
    plan: FamilyPlan, reports: Sequence[Report], overall_verdict: str, trend: Trend | None
) -> str:
    notes = reports[0].notes
    study_count = len(reports)
    metric_and_track = f"test {notes.metric.name} on {reports[0].bench_report.track}"
    if plan.kind == "ablation":
        component_verdicts_text = "; ".join(
            f"{label} is {rules.COMPONENT_STATUS_BY_VERDICT[report.practical_verdict]} "
            f"({_format_effect(report)})"
            for label, report in zip(plan.labels, reports, strict=True)
        )
        opening_clause = (
            f"In {plan.idea}, by what each part adds to the rest in {metric_and_track}, "
            f"{component_verdicts_text}"
        )
    else:
        baseline_phrase = formatting.format_baseline_clause(reports[0].bench_report)
        scope_phrase = (
            f"on {study_count} tracks"
            if plan.kind == "suite"
            else f"in {metric_and_track} across {plan.varies}"
        )
        opening_clause = (
            f"{baseline_phrase}, {scope_phrase}, {plan.idea} {_describe_by_verdict(plan, reports)}"
        )
    closing_clause = (
        f"{overall_verdict} overall, with all {study_count} intervals holding together at 95%"
    )
    if study_count == 1:
        return f"{opening_clause}."
    if trend is None:
        return f"{opening_clause}: {closing_clause}."
    return (
        f"{opening_clause}: {closing_clause}; "
        f"{_describe_trend(plan, trend, notes.metric.scale == 'log')}."
    )


def _describe_by_verdict(plan: FamilyPlan, reports: Sequence[Report]) -> str:
    verdict_counts = Counter(report.practical_verdict for report in reports)
    clauses = []
    for verdict, phrase in _VERDICT_PHRASES.items():
        labeled_effects = [
            f"{label}: {_format_effect(report, with_metric=plan.kind == 'suite')}"
            for label, report in zip(plan.labels, reports, strict=True)
            if report.practical_verdict == verdict
        ]
        if labeled_effects:
            preposition = "on" if plan.kind == "suite" else "at"
            clauses.append(
                f"{phrase} {preposition} {verdict_counts[verdict]} of {len(reports)} "
                f"({'; '.join(labeled_effects)})"
            )
    return " and ".join(clauses)


def _format_effect(report: Report, *, with_metric: bool = False) -> str:
    metric_suffix = f" {report.notes.metric.name}" if with_metric else ""
    cost_description = formatting.describe_unequal_cost(report.bench_report)
    return f"{formatting.format_effect(report.comparison)}{metric_suffix}" + (
        f", with {cost_description}" if cost_description else ""
    )


def _describe_trend(plan: FamilyPlan, trend: Trend, is_ratio: bool) -> str:
    def format_change(change: float) -> str:
        return f"{math.exp(min(change, 700)):.3g}" if is_ratio else f"{change:+.3g}"

    ci_low, ci_high = trend.ci
    interval_text = (
        "unbounded"
        if ci_low is None or ci_high is None
        else f"{format_change(ci_low)} to {format_change(ci_high)}"
    )
    change_phrase = "the ratio to the baseline is multiplied by" if is_ratio else "it changes by"
    direction_phrase = f"the effect {trend.direction}"
    if trend.direction == "undecided":
        direction_phrase = "whether the effect changes is undecided"
    range_phrase = f"from {plan.labels[0]} to {plan.labels[-1]}"
    return (
        f"{range_phrase} {direction_phrase} "
        f"({change_phrase} {format_change(trend.change)}, CI {interval_text})"
    )
