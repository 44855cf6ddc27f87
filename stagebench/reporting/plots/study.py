"""The figures of one study."""

import math
import textwrap
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from stagebench.records import formatting
from stagebench.records.base import ARMS, Arm
from stagebench.records.report import Curves, Report
from stagebench.reporting.plots.canvas import (
    ARM_COLORS,
    BAND_COLOR,
    VERDICT_COLORS,
    open_canvas,
    render_figure,
    to_float_array,
)
from stagebench.reporting.plots.effects import draw_intervals

MAX_PLOTTED_PAIRS = 64
_VERDICT_BY_CLAIM_STATUS = {True: "helps", False: "harms", None: "inconclusive"}
_MARKER_STYLES: Mapping[Arm, Any] = {
    "baseline": {"marker": "s", "markersize": 6.5, "fillstyle": "none"},
    "idea": {"marker": "o", "markersize": 3.5},
}
"""The idea's marker fits inside the baseline's, so neither occludes the other."""


def render_study_plots(
    report: Report,
    curves: Mapping[Arm, list[Curves]],
    file_format: str = "svg",
    plot_names: Container[str] | None = None,
) -> dict[str, bytes]:
    """Return the rendered plots by name, omitting those without data in `report`."""
    bench_report = report.bench_report
    plot_by_name = {}
    has_sweep = any(
        sweep_point.mean is not None
        for arm in ARMS
        for sweep_point in bench_report.get_tuning_result(arm).sweep
    )
    claim_count = len(bench_report.mechanism_signature.claims)
    for plot_name, has_data, draw_plot in (
        ("looks", True, _draw_looks),
        ("pairs", True, _draw_pairs),
        ("sweeps", has_sweep, _draw_sweeps),
        ("budget", has_sweep, _draw_budget),
        (
            "curves",
            any(any(seed_curves) for seed_curves in curves.values()),
            lambda axes, report: _draw_curves(axes, report, curves),
        ),
        ("claims", claim_count, _draw_claims),
    ):
        if has_data and (plot_names is None or plot_name in plot_names):
            with open_canvas(
                4.6, 0.3 + 0.5 * claim_count if plot_name == "claims" else 3.0
            ) as axes:
                draw_plot(axes, report)
                plot_by_name[plot_name] = render_figure(axes, file_format)
    return plot_by_name


def _draw_pairs(axes: Axes, report: Report) -> None:
    scores_per_arm = [
        to_float_array(report.bench_report.get_arm_scores(arm).per_seed[:MAX_PLOTTED_PAIRS])
        for arm in ARMS
    ]
    seeds = report.notes.seeds[:MAX_PLOTTED_PAIRS]
    axes.vlines(seeds, *scores_per_arm, color=BAND_COLOR, linewidth=2)
    for arm, arm_scores in zip(ARMS, scores_per_arm, strict=True):
        axes.plot(
            seeds, arm_scores, linestyle="", color=ARM_COLORS[arm], label=arm, **_MARKER_STYLES[arm]
        )
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
    is_truncated = len(report.notes.seeds) > MAX_PLOTTED_PAIRS
    _configure_score_axis(
        axes, report, f"seed (the first {MAX_PLOTTED_PAIRS})" if is_truncated else "seed", "test"
    )


def _draw_looks(axes: Axes, report: Report) -> None:
    looks = report.comparison.looks
    metric_name = formatting.format_metric_name(report.notes.metric.name)
    labels = [f"{look.pairs} pairs" for look in looks]
    draw_intervals(axes, labels, looks, [report.comparison], f"change in {metric_name}")


def _draw_sweeps(axes: Axes, report: Report) -> None:
    sweep_by_arm = {arm: report.bench_report.get_tuning_result(arm).sweep for arm in ARMS}
    learning_rates = [
        sweep_point.cfg.get("lr") for sweep in sweep_by_arm.values() for sweep_point in sweep
    ]
    use_learning_rate_axis = all(
        isinstance(learning_rate, int | float) and learning_rate > 0
        for learning_rate in learning_rates
    )
    for arm, sweep in sweep_by_arm.items():
        x_values = [
            sweep_point.cfg["lr"] if use_learning_rate_axis else i + 1
            for i, sweep_point in enumerate(sweep)
        ]
        mean_scores = to_float_array([sweep_point.mean for sweep_point in sweep])
        axes.plot(
            x_values,
            mean_scores,
            linestyle="",
            color=ARM_COLORS[arm],
            label=arm,
            **_MARKER_STYLES[arm],
        )
        is_best = [
            sweep_point.cfg == report.bench_report.get_tuning_result(arm).best_cfg
            for sweep_point in sweep
        ]
        best_points = np.array(x_values)[is_best], mean_scores[is_best]
        axes.plot(
            *best_points,
            "o",
            markersize=16 if arm == "baseline" else 12,
            fillstyle="none",
            color=ARM_COLORS[arm],
        )
    if use_learning_rate_axis:
        axes.set_xscale("log")
        _set_decimal_ticks(axes.xaxis)
    _configure_score_axis(
        axes, report, "learning rate" if use_learning_rate_axis else "config", "tuning"
    )


def _draw_budget(axes: Axes, report: Report) -> None:
    """Plot the expected best score of k configs, averaged over all evaluation orders."""
    worse_sign = 1 if report.notes.tuning_objective.better == "lower" else -1
    for arm in ARMS:
        mean_scores = to_float_array(
            [sweep_point.mean for sweep_point in report.bench_report.get_tuning_result(arm).sweep]
        )
        sorted_mean_scores = worse_sign * np.sort(
            worse_sign * mean_scores[np.isfinite(mean_scores)]
        )
        config_count = len(sorted_mean_scores)
        budgets = range(1, len(sorted_mean_scores) + 1)
        probabilities = [
            [
                math.comb(config_count - 1 - i, k - 1) / math.comb(config_count, k)
                for i in range(config_count)
            ]
            for k in budgets
        ]
        expected_best_scores = (
            np.reshape(probabilities, (config_count, config_count)) @ sorted_mean_scores
        )
        axes.plot(
            budgets, expected_best_scores, color=ARM_COLORS[arm], label=arm, **_MARKER_STYLES[arm]
        )
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    _configure_score_axis(axes, report, "configs tried", "best tuning")


def _draw_curves(axes: Axes, report: Report, curves: Mapping[Arm, list[Curves]]) -> None:
    metric_name = ""
    for arm in ARMS:
        named_curves = [
            (curve_name, curve_points)
            for seed_curves in curves[arm]
            for curve_name, curve_points in seed_curves.items()
            if curve_name != "train_loss"
        ]
        complete_curves = [
            curve for _, curve in named_curves if all(score is not None for _, score in curve)
        ]
        if complete_curves:
            metric_name = named_curves[0][0].removeprefix("validation_")
            # Trainings that stop early differ in length.
            scores_by_epoch = [dict(curve) for curve in complete_curves]
            epochs = sorted(set().union(*scores_by_epoch))
            aligned_scores = [
                to_float_array([curve.get(epoch) for epoch in epochs]) for curve in scores_by_epoch
            ]
            lower_quartile, median, upper_quartile = np.nanpercentile(
                aligned_scores, [25, 50, 75], axis=0
            )
            axes.fill_between(
                epochs,
                lower_quartile,
                upper_quartile,
                color=ARM_COLORS[arm],
                alpha=0.2,
                linewidth=0,
            )
            axes.plot(epochs, median, color=ARM_COLORS[arm], label=arm, **_MARKER_STYLES[arm])
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    _configure_score_axis(axes, report, "epoch", "validation", metric_name)


def _draw_claims(axes: Axes, report: Report) -> None:
    """Plot each claim on a separate scale that spans 0 and the claim's value and thresholds."""
    claims = report.bench_report.mechanism_signature.claims
    for row_index, claim in enumerate(claims):
        x_values = [
            0.0,
            *(
                x_value
                for x_value in (claim.value, claim.at_least, claim.at_most)
                if x_value is not None
            ),
        ]
        min_value = min(x_values)
        value_range = (max(x_values) - min(x_values)) or 1.0
        start_position, end_position, value_position = (
            default_position if x_value is None else 0.1 + 0.8 * (x_value - min_value) / value_range
            for x_value, default_position in (
                (claim.at_least, 0),
                (claim.at_most, 1),
                (claim.value, math.nan),
            )
        )
        color = VERDICT_COLORS[_VERDICT_BY_CLAIM_STATUS[claim.holds]]
        axes.plot([0, 1], [row_index, row_index], color=BAND_COLOR, linewidth=1)
        axes.plot(
            [start_position, end_position],
            [row_index, row_index],
            color="#b7dfc1",
            linewidth=6,
            solid_capstyle="butt",
        )
        axes.plot(value_position, row_index, "o", color=color)
        claim_label = f"{claim.claim}: {formatting.format_number(claim.value)}"
        axes.text(0, row_index - 0.2, textwrap.fill(claim_label, 62, max_lines=2), size=8.5)
    axes.set(xlim=(0, 1), ylim=(len(claims) - 0.7, -0.85))
    axes.set_axis_off()


def _configure_score_axis(
    axes: Axes, report: Report, x_label: str, split_name: str, metric_name: str = ""
) -> None:
    metric = report.notes.tuning_objective if split_name.endswith("tuning") else report.notes.metric
    if metric.scale == "log" and metric_name in ("", metric.name) and axes.dataLim.y0 > 0:
        axes.set_yscale("log")
        _set_decimal_ticks(axes.yaxis)
    else:
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5))
        axes.yaxis.set_major_formatter(lambda tick_value, _: f"{tick_value:.6g}")
    y_label = f"{split_name} {formatting.format_metric_name(metric_name or metric.name)}"
    axes.set(xlabel=x_label, ylabel=textwrap.fill(y_label, 30, max_lines=2))
    if axes.get_lines():
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)


def _set_decimal_ticks(axis: Any) -> None:
    """Set sparse decimal ticks on `axis`. Typeset exponents would dominate rendering time."""
    lower_limit, upper_limit = axis.get_view_interval()
    tick_multiples = (1.0,) if upper_limit > 100 * lower_limit else (1.0, 2.0, 5.0)
    is_narrow = upper_limit < 10 * lower_limit
    axis.set_major_locator(
        ticker.MaxNLocator(4, steps=[1, 2, 5, 10])
        if is_narrow
        else ticker.LogLocator(subs=tick_multiples, numticks=7)
    )
    axis.set_major_formatter(lambda tick_value, _: f"{tick_value:.4g}")
    axis.set_minor_locator(ticker.NullLocator())
