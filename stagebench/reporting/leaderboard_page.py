"""Render the leaderboard as HTML: a standalone file, or the live page of `stagebench ui`."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stagebench.records import formatting
from stagebench.records.family import FamilyReport
from stagebench.records.report import Report
from stagebench.reporting.leaderboard import (
    FOOTNOTE,
    Leaderboard,
    get_signed_effect,
    get_track_sort_key,
)
from stagebench.reporting.page import get_template_environment
from stagebench.stats.samples import get_scaled_margin

VERDICTS = ("helps", "negligible", "inconclusive", "harms")
SORT_KEYS: Mapping[str, Callable[[Report, float], Any]] = {
    "idea": lambda report, q_value: formatting.format_title(report.notes).casefold(),
    "verdict": lambda report, q_value: (
        VERDICTS.index(report.practical_verdict),
        get_signed_effect(report),
    ),
    "effect": lambda report, q_value: report.comparison.effect_pct or 0,
    "track": lambda report, q_value: get_track_sort_key(report),
    "q": lambda report, q_value: q_value,
    "pairs": lambda report, q_value: report.comparison.n_pairs,
}


@dataclass(frozen=True)
class LivePageState:
    """The state of a served page. Sorting and filters are in the URL, so they persist on reload."""

    mlflow_url: str
    """The URL of MLflow's studies table."""
    links: Mapping[str, str]
    """The URL of each MLflow run, by study id or family id."""
    sort: str = "track"
    """A key of `SORT_KEYS`. A leading minus sign reverses the order."""
    find: str = ""
    verdict: str = ""


@dataclass
class ReportGroup:
    """The report of a standalone study, or the reports of one family."""

    reports: Sequence[Report]
    family: FamilyReport | None = None
    labels: Sequence[str] = field(default=("",))


def render_leaderboard_page(
    leaderboard: Leaderboard, live_state: LivePageState | None = None
) -> str:
    family_study_ids = {
        report.study_id for family in leaderboard.families for report in family.studies
    }
    report_groups = [
        ReportGroup(family.studies, family, family.labels) for family in leaderboard.families
    ]
    report_groups += [
        ReportGroup([report])
        for report in leaderboard.reports
        if report.study_id not in family_study_ids
    ]
    bar_layout = IntervalBarLayout([report for group in report_groups for report in group.reports])
    sort_order = live_state.sort if live_state else "track"
    unfinished_studies = leaderboard.unfinished
    sort_key = SORT_KEYS.get(sort_order.removeprefix("-"), SORT_KEYS["track"])
    report_groups.sort(
        key=lambda group: min(
            sort_key(report, leaderboard.q_values.get(report.study_id, 1))
            for report in group.reports
        ),
        reverse=sort_order.startswith("-"),
    )
    if live_state:
        report_groups = [group for group in report_groups if _matches_filters(group, live_state)]
        unfinished_studies = [
            study
            for study in unfinished_studies
            if not live_state.verdict
            and _contains_terms(f"{study.title} {study.track} {study.state}", live_state.find)
        ]
    return (
        get_template_environment()
        .get_template("leaderboard.html")
        .render(
            groups=report_groups,
            unfinished=unfinished_studies,
            q_values=leaderboard.q_values,
            compute_bar_positions=bar_layout.compute_positions,
            live=live_state,
            verdicts=(*VERDICTS, "mixed"),
            footnote=FOOTNOTE,
        )
    )


class IntervalBarLayout:
    """The positions of interval bars, from 0 to 100. Studies of one metric share an axis.

    The axis is linear near zero and logarithmic beyond, so both 2% and 10,000% are visible.
    """

    def __init__(self, reports: Sequence[Report]) -> None:
        self._extent_by_axis: dict[object, float] = defaultdict(float)
        for report in reports:
            magnitudes = [
                abs(effect_value)
                for effect_value in (*report.comparison.ci, report.comparison.effect)
                if effect_value
            ]
            margin = get_scaled_margin(report.notes.metric) or 0
            axis_key = _get_axis_key(report)
            self._extent_by_axis[axis_key] = max(
                self._extent_by_axis[axis_key], 2 * margin, *magnitudes
            )

    def compute_positions(self, report: Report) -> dict[str, float]:
        (ci_low, ci_high) = report.comparison.ci
        margin = get_scaled_margin(report.notes.metric)
        axis_extent = self._extent_by_axis[_get_axis_key(report)] or 1
        linear_threshold = margin or axis_extent / 30

        def to_position(effect_value: float) -> float:
            return round(
                50
                + 45
                * math.asinh(effect_value / linear_threshold)
                / math.asinh(axis_extent / linear_threshold),
                1,
            )

        return {
            "low": 0 if ci_low is None else to_position(ci_low),
            "high": 100 if ci_high is None else to_position(ci_high),
            "effect": to_position(report.comparison.effect),
            "margin": to_position(margin or 0) - 50,
        }


def _get_axis_key(report: Report) -> object:
    return report.unit_digest, report.notes.metric.margin


def _matches_filters(group: ReportGroup, live_state: LivePageState) -> bool:
    verdicts: list[str] = [report.practical_verdict for report in group.reports]
    searchable_texts = [f"{group.family.headline} {group.family.family_id}"] if group.family else []
    for report in group.reports:
        searchable_texts += [
            formatting.format_headline(report),
            report.bench_report.track,
            report.notes.metric.name,
        ]
        searchable_texts.append(report.study_id)
    if group.family:
        verdicts.append(group.family.practical_verdict)
    return live_state.verdict in ("", *verdicts) and _contains_terms(
        " ".join(searchable_texts), live_state.find
    )


def _contains_terms(searchable_text: str, query: str) -> bool:
    return all(
        search_term in searchable_text.casefold() for search_term in query.casefold().split()
    )
