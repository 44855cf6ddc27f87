"""The `compare` command, which compares the arms in a table of scores."""

import contextlib
import math
import statistics
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from stagebench.cli import common
from stagebench.errors import BadInput

if TYPE_CHECKING:
    from stagebench.records.comparison import Comparison
    from stagebench.tables.scores import ScoreTable

commands = typer.Typer()
PLOT_SUFFIXES = (".svg", ".png", ".pdf")


@commands.command("compare")
def compare_score_files(
    files: Annotated[list[Path], Argument(metavar="FILE [FILE]", help="A table, or one per arm.")],
    better: common.Better,
    baseline: Annotated[str | None, Option(help="Baseline column, or label with --arm.")] = None,
    idea: Annotated[str | None, Option(help="Idea column, or label with --arm.")] = None,
    arm: Annotated[str | None, Option(help="A long table's column of arm labels.")] = None,
    value: Annotated[str | None, Option(help="The column of scores, if arms share it.")] = None,
    pair: Annotated[str | None, Option(help="The column to pair by. Default: seed.")] = None,
    where: Annotated[
        list[str] | None, Option(metavar="COL=V", help="Select the rows where COL is V.")
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="COL", help="Column whose variation is noise.")
    ] = None,
    unpaired: Annotated[bool, Option("--unpaired", help="The arms share no seeds.")] = False,
    folds: Annotated[int | None, Option(metavar="K", help="Cross-validation fold count.")] = None,
    task: Annotated[str | None, Option(metavar="COL", help="Column of task names.")] = None,
    plot: Annotated[Path | None, Option(help="Output path of the per-task plot.")] = None,
    target: Annotated[float | None, Option(help="A fixed score in place of a baseline.")] = None,
    scale: common.Scale = "raw",
    margin: common.Margin = None,
    test_method: Annotated[str, Option(metavar="permutation|t", help="The test.")] = "permutation",
    one_sided: Annotated[bool, Option("--one-sided", help="Test only for an improvement.")] = False,
    as_json: common.Json = False,
) -> None:
    """Judge scores that were computed externally."""
    from stagebench.reporting import terminal
    from stagebench.stats.external_scores import compare as compare_scores
    from stagebench.tables.layout import Layout
    from stagebench.tables.scores import read_scores

    if target is not None and baseline:
        raise BadInput(
            f"--target and --baseline are mutually exclusive, got {target} and {baseline!r}: "
            "select the scores with --idea"
        )
    if plot and not (task and plot.suffix.lower() in PLOT_SUFFIXES and plot.parent.is_dir()):
        raise BadInput(
            f"--plot needs --task, and a file in an existing directory "
            f"with a suffix in {PLOT_SUFFIXES}, got {plot}"
        )
    layout = Layout(
        baseline=baseline,
        idea=idea,
        arm=arm,
        value=value,
        pair=pair,
        task=task,
        where=common.parse_assignments("--where", where),
        ignore=ignore or (),
        folds=folds,
        paired=not unpaired,
        one_arm=target is not None,
    )
    score_table = read_scores(files, layout)
    arm_scores = [scores if task else scores[""] for scores in score_table.arms.values()]
    test_options: dict[str, Any] = {
        "better": better,
        "scale": scale,
        "margin": margin,
        "target": target,
        "test_method": test_method,
        "one_sided": one_sided,
    }
    comparison = compare_scores(
        *arm_scores, **test_options, paired=layout.paired, folds=score_table.folds, task=bool(task)
    )
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        for line in _describe_score_table(score_table, layout):
            terminal.print_line(line)
    if plot:
        _write_forest_plot(comparison, plot)
    if as_json:
        common.print_json(comparison.model_dump(mode="json"))
    else:
        arm_names = [f"the target {target}", *score_table.arms][-2:]
        is_paired_by_seed = (
            "seed" in score_table.paired_by.lower() or score_table.paired_by == "row"
        )
        unit_label = (
            "folds" if score_table.folds else "paired seeds" if is_paired_by_seed else "pairs"
        )
        terminal.print_comparison(
            comparison, arm_names[0], arm_names[1], units="runs" if layout.one_arm else unit_label
        )


def _describe_score_table(score_table: "ScoreTable", layout: Any) -> list[str]:
    lines = []
    for arm_name, scores_by_task in score_table.arms.items():
        scores = [
            score for task_scores in scores_by_task.values() for score in task_scores.values()
        ]
        finite_scores = [score for score in scores if abs(score) < 1e308]
        mean = statistics.fmean(finite_scores) if finite_scores else math.nan
        lines.append(f"{arm_name}: {len(scores)} scores, mean {mean:.6g}")
    if not layout.one_arm:
        lines.append(f"paired by {score_table.paired_by}" if layout.paired else "not paired")
    return [*lines, *(f"left out {exclusion}" for exclusion in score_table.exclusions), ""]


def _write_forest_plot(comparison: "Comparison", output_path: Path) -> None:
    from stagebench.reporting.plots import render_forest_plot

    labels, comparisons = [*comparison.tasks, "all tasks"], [*comparison.tasks.values(), comparison]
    output_path.write_bytes(
        render_forest_plot(
            labels, comparisons, "change in the score", output_path.suffix.lower()[1:]
        )
    )
