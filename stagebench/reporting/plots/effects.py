"""Forest plots of effects and their confidence intervals."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from stagebench.records import formatting
from stagebench.records.comparison import Comparison, LookTest
from stagebench.records.family import FamilyReport
from stagebench.records.report import Report
from stagebench.reporting.plots.canvas import (
    BAND_COLOR,
    LINE_HEIGHT,
    VERDICT_COLORS,
    measure_text_width,
    open_canvas,
    render_figure,
)

MAX_LABEL_WIDTH = 38
MAX_LABEL_LINES = 4
TARGET_TICK_COUNT = 6
_TICK_RATIOS = (0.5, 2, 0.25, 10, 0.1, 0.01, 100, 4, 0.75, 1.5, 0.05, 0.03, 30)
"""Candidate tick ratios, in descending order of priority."""


def render_forest_plots(
    reports: Sequence[Report], file_format: str, labels: Sequence[str] = ()
) -> list[bytes]:
    """Return one forest plot per metric and scale, since each requires a separate axis."""
    row_labels = labels or [
        f"{formatting.format_title(report.notes)} · {report.bench_report.track}"
        for report in reports
    ]
    rows_by_axis: dict[tuple[str, ...], list[tuple[str, Comparison]]] = defaultdict(list)
    for label, report in zip(row_labels, reports, strict=True):
        metric = report.notes.metric
        comparison = report.comparison
        ci_level_label = formatting.format_ci_level(comparison) + (
            ", imputed" if comparison.imputed else ""
        )
        axis_title = f"change in {formatting.format_metric_name(metric.name)}"
        rows_by_axis[axis_title, metric.scale, metric.better, report.unit_digest].append(
            (f"{label} · {ci_level_label}", comparison)
        )
    return [
        render_forest_plot(
            [label for label, _ in plot_rows],
            [comparison for _, comparison in plot_rows],
            axis_title,
            file_format,
        )
        for (axis_title, *_), plot_rows in rows_by_axis.items()
    ]


def render_family_plots(family: FamilyReport, file_format: str) -> list[bytes]:
    is_ladder = family.kind == "ladder"
    labels = [f"{family.varies} {label}" if is_ladder else label for label in family.labels]
    return render_forest_plots(family.studies, file_format, labels)


def render_forest_plot(
    labels: Sequence[str], comparisons: Sequence[Comparison], title: str, file_format: str
) -> bytes:
    """Return a forest plot of `comparisons`, which must share a scale."""
    wrapped_labels = [
        textwrap.fill(label, MAX_LABEL_WIDTH, max_lines=MAX_LABEL_LINES) for label in labels
    ]
    row_height = 0.1 + LINE_HEIGHT * max(label.count("\n") + 1 for label in wrapped_labels)
    with open_canvas(
        3.9 + max(map(measure_text_width, wrapped_labels)), 1.0 + row_height * len(labels)
    ) as axes:
        draw_intervals(
            axes,
            wrapped_labels,
            [comparison.looks[-1] for comparison in comparisons],
            comparisons,
            title,
        )
        return render_figure(axes, file_format)


def draw_intervals(
    axes: Axes,
    labels: Sequence[str],
    look_tests: Sequence[LookTest],
    comparisons: Sequence[Comparison],
    title: str,
) -> None:
    """Draw one interval per test. An unbounded interval is dashed, with an arrow at each edge."""
    first_comparison = comparisons[0]
    x_values = [0.0]
    if first_comparison.margin is not None and all(
        comparison.margin == first_comparison.margin for comparison in comparisons
    ):
        margin = (
            math.log1p(first_comparison.margin)
            if first_comparison.scale == "log"
            else first_comparison.margin
        )
        axes.axvspan(-margin, margin, color=BAND_COLOR, zorder=0)
        x_values += [-margin, margin]
    x_values += [
        x_value
        for look_test in look_tests
        for x_value in (look_test.effect, *look_test.ci)
        if x_value is not None
    ]
    padding = 0.1 * ((max(x_values) - min(x_values)) or 1)
    x_min, x_max = min(x_values) - padding, max(x_values) + padding
    for row_index, look_test in enumerate(look_tests):
        (ci_low, ci_high) = look_test.ci
        color = VERDICT_COLORS[look_test.practical_verdict]
        if ci_low is None or ci_high is None:
            axes.plot([x_min, x_max], [row_index, row_index], "--", color=color, linewidth=1.2)
            for x_limit, arrow_marker in ((x_min, "<"), (x_max, ">")):
                axes.plot(
                    x_limit, row_index, arrow_marker, color=color, clip_on=False, gid="unbounded"
                )
        else:
            axes.plot([ci_low, ci_high], [row_index, row_index], color=color, linewidth=2)
        axes.plot(look_test.effect, row_index, "o", markersize=5, color=color)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlim=(x_min, x_max), ylim=(len(labels) - 0.4, -0.6))
    axes.set_xlabel(
        textwrap.fill(f"{title} ({first_comparison.better} is better)", 40, max_lines=2)
    )
    if first_comparison.scale == "raw":
        axes.xaxis.set_major_locator(ticker.MaxNLocator(4))
    else:
        axes.set_xticks(*_compute_percent_ticks(x_min, x_max))


def _compute_percent_ticks(x_min: float, x_max: float) -> tuple[list[float], list[str]]:
    """Return non-overlapping tick positions and percentage labels for a log-ratio axis."""
    tick_ratios = [
        1.0,
        *_TICK_RATIOS,
        *(10.0**exponent for decade in range(3, 300) for exponent in (decade, -decade)),
    ]
    if x_max - x_min < 1.2:
        relative_changes = ticker.MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(
            math.expm1(x_min), math.expm1(x_max)
        )
        tick_ratios = [
            1 + float(relative_change)
            for relative_change in sorted(relative_changes, key=abs)
            if relative_change > -1
        ]
    tick_positions: list[float] = []
    for position in (
        position for position in np.log(tick_ratios).tolist() if x_min <= position <= x_max
    ):
        if all(
            abs(position - other_position) >= (x_max - x_min) / (TARGET_TICK_COUNT + 1)
            for other_position in tick_positions
        ):
            tick_positions.append(position)
    return sorted(tick_positions), [
        _format_percent(position) for position in sorted(tick_positions)
    ]


def _format_percent(log_ratio: float) -> str:
    if abs(log_ratio) < 1e-9:
        return "0"
    return (
        f"{100 * math.expm1(log_ratio):+.4g}%"
        if -7 < log_ratio < 2.4
        else f"×{math.exp(log_ratio):.3g}"
    )
