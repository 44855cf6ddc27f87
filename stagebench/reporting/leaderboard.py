"""A table of studies with q-values, formatted as text, Markdown, LaTeX or CSV."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import quote

from stagebench.records import formatting
from stagebench.records.family import FamilyReport
from stagebench.records.log import UnfinishedStudy
from stagebench.records.report import Report
from stagebench.reporting import latex, summary
from stagebench.storage.listing import Listing

HEADER = (
    *("study", "idea", "track", "metric", "verdict", "effect", "interval", "level"),
    *("p", "q", "seeds", "mechanism"),
)
FOOTNOTE = (
    "q is the Benjamini-Hochberg q-value over all distinct studies in the registry. An interval's "
    "level is higher where a study took rounds or is one of a family, so that it holds at 95% in "
    "all. A study that stopped at an early look tends to overstate its effect."
)


@dataclass(frozen=True)
class Leaderboard:
    """The studies and families to display, with their q-values."""

    reports: Sequence[Report] = ()
    families: Sequence[FamilyReport] = ()
    unfinished: Sequence[UnfinishedStudy] = ()
    q_values: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_listing(
        cls,
        listing: Listing,
        idea: str | None = None,
        track: str | None = None,
        include_reruns: bool = False,
    ) -> "Leaderboard":
        """Return the filtered leaderboard. The q-values are computed before filtering."""

        def matches_filters(study_idea: str, study_track: str) -> bool:
            return idea in (None, study_idea) and track in (None, study_track)

        study_reports = (
            study.record
            for study in listing.studies
            if include_reruns or study.id not in listing.rerun_ids
        )
        reports = [
            report
            for report in study_reports
            if matches_filters(report.notes.idea, report.bench_report.track)
        ]
        families = [
            family.record
            for family in listing.families
            if any(
                matches_filters(family.record.idea, report.bench_report.track)
                for report in family.record.studies
            )
        ]
        unfinished_studies = (study.unfinished for study in listing.unfinished)
        matching_unfinished_studies = [
            study for study in unfinished_studies if matches_filters(study.idea, study.track)
        ]
        return cls(reports, families, matching_unfinished_studies, listing.q_values)

    def get_sorted_reports(self) -> list[Report]:
        """Return the reports sorted by track and metric, with the largest improvement first."""
        return sorted(self.reports, key=get_track_sort_key)

    def format_rows(self) -> list[tuple[str, ...]]:
        return [
            (
                report.study_id[:8],
                formatting.format_title(report.notes),
                report.bench_report.track,
                report.notes.metric.name,
                report.practical_verdict,
                formatting.format_effect(report.comparison),
                formatting.format_interval(report.comparison),
                formatting.format_ci_level(report.comparison),
                formatting.format_p_value(report.comparison.p_value),
                formatting.format_p_value(self.q_values[report.study_id]),
                str(report.comparison.n_pairs),
                formatting.format_mechanism(report),
            )
            for report in self.get_sorted_reports()
        ]

    def to_markdown(self, plot_paths: Sequence[str]) -> str:
        image_links = (f"![Forest plot]({quote(path)})" for path in plot_paths)
        return (
            "\n\n".join([summary.format_table(HEADER, self.format_rows()), FOOTNOTE, *image_links])
            + "\n"
        )

    def to_latex(self, plot_paths: Sequence[str]) -> str:
        lines = [
            r"\hline",
            latex.format_row(HEADER),
            r"\hline",
            *map(latex.format_row, self.format_rows()),
            r"\hline",
        ]
        figure_commands = (f"\\includegraphics[width=\\linewidth]{{{path}}}" for path in plot_paths)
        return (
            "\n\n".join(
                [
                    latex.format_tabular("lllllrrrrrrl", lines),
                    latex.escape_text(FOOTNOTE),
                    *figure_commands,
                ]
            )
            + "\n"
        )

    def to_csv(self) -> str:
        """Return the table as CSV, with unrounded numbers on the scale of the test."""
        buffer = io.StringIO()
        writer = csv.writer(buffer, lineterminator="\n")
        numeric_columns = "effect", "ci_low", "ci_high", "effect_pct", "p", "q", "seeds"
        writer.writerow(
            [*HEADER[:5], "scale", *numeric_columns, "mechanism", "ci_level", "baseline", "title"]
        )
        for report in self.get_sorted_reports():
            comparison = report.comparison
            notes = report.notes
            q_value = self.q_values[report.study_id]
            name_cells = map(
                _escape_formula, (notes.idea, report.bench_report.track, notes.metric.name)
            )
            numeric_cells = (
                comparison.effect,
                *comparison.ci,
                comparison.effect_pct,
                comparison.p_value,
                q_value,
                comparison.n_pairs,
            )
            writer.writerow(
                [
                    *(
                        report.study_id,
                        *name_cells,
                        report.practical_verdict,
                        comparison.scale,
                        *numeric_cells,
                    ),
                    *(formatting.format_mechanism(report), comparison.ci_level),
                    *map(_escape_formula, (notes.baseline, formatting.format_title(notes))),
                ]
            )
        return buffer.getvalue()


def get_track_sort_key(report: Report) -> tuple[str, str, float]:
    return report.bench_report.track, report.notes.metric.name, get_signed_effect(report)


def get_signed_effect(report: Report) -> float:
    """Return the effect, signed so that lower is better."""
    return report.comparison.effect * (1 if report.comparison.better == "lower" else -1)


def _escape_formula(cell_text: str) -> str:
    return f"'{cell_text}" if cell_text.lstrip().startswith(tuple("=+-@")) else cell_text
