"""Format results for a paper: a booktabs table, vector figures and a methods paragraph."""

import math
import re
from collections.abc import Sequence

from stagebench.records import formatting
from stagebench.records.base import ARMS
from stagebench.records.family import FamilyReport
from stagebench.records.report import Report, Scores
from stagebench.reporting import latex, methods_text
from stagebench.reporting.plots import render_forest_plots, render_study_plots

_PREAMBLE = r"""% It compiles as it is. To \input it into a paper, load booktabs and graphicx there.
\makeatletter
\ifx\@nodocument\relax
  \def\stagebenchbegin{}\def\stagebenchend{}
\else
  \def\stagebenchbegin{\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}}
  \def\stagebenchend{\end{document}}
\fi
\makeatother
\providecommand\CurrentFilePath{}
\edef\stagebenchfolder{\ifx\CurrentFilePath\empty\else\CurrentFilePath/\fi}
\stagebenchbegin"""
_TABLE_CAPTION = (
    "Test scores, as mean ± sample standard deviation over paired seeds. The effect is the idea's "
    "against the arm above it: a geometric mean of the seeds' ratios where it is in percent, and "
    "otherwise a mean difference. It is imputed where seeds diverged. Each interval's level allows "
    "for every look that its study could take."
)
_EFFECTS_CAPTION = (
    "Effects, with their intervals at the levels given. Green helps, red harms, grey is negligible "
    "and orange is inconclusive. The band, if any, is the margin."
)
_CLI_ADVICE_PATTERN = re.compile(
    r" \(to add it to .*? instead, use --on\)| --match flops gives .*?\."
)
MAX_NAME_LENGTH = 44
_FIGURE_CAPTIONS = {
    "looks": "the effect round by round",
    "sweeps": "the configurations that were tried",
}


def render_paper(
    stored_reports: Sequence[Report | FamilyReport], file_stem: str
) -> tuple[str, dict[str, bytes]]:
    """Return the LaTeX document and its figures by file name, prefixed with `file_stem`."""
    reports = [
        report
        for study_or_family in stored_reports
        for report in (
            study_or_family.studies
            if isinstance(study_or_family, FamilyReport)
            else [study_or_family]
        )
    ]
    file_stem = re.sub(r"[^\w-]+", "-", file_stem, flags=re.ASCII)
    labels = _build_labels(reports)
    numbered_figures = enumerate(render_forest_plots(reports, "pdf", labels), 1)
    figure_by_file_name = {
        f"{file_stem}-effects-{figure_number}.pdf": figure_pdf
        for figure_number, figure_pdf in numbered_figures
    }
    figure_blocks = [
        _format_figure([file_name], _EFFECTS_CAPTION, 1) for file_name in figure_by_file_name
    ]
    for figure_number, (label, report) in enumerate(zip(labels, reports, strict=True), 1):
        plots = render_study_plots(report, {}, "pdf", plot_names=_FIGURE_CAPTIONS)
        study_figures = {
            f"{file_stem}-{figure_number}-{plot_name}.pdf": figure_pdf
            for plot_name, figure_pdf in plots.items()
        }
        caption = f"{label}: {' and '.join(_FIGURE_CAPTIONS[plot_name] for plot_name in plots)}."
        figure_by_file_name |= study_figures
        figure_blocks.append(_format_figure(list(study_figures), caption, 0.49))
    methods_latex = "\n\n".join(
        latex.escape_text(methods_text.describe_methods(report)) for report in reports
    )
    verdict_texts = [
        report.verdict for report in stored_reports if isinstance(report, FamilyReport)
    ]
    verdict_texts += [
        f"{label}. {report.verdict} {methods_text.describe_caveats(report)}"
        for label, report in zip(labels, reports, strict=True)
    ]
    verdicts_latex = "\n\n".join(
        latex.escape_text(_CLI_ADVICE_PATTERN.sub("", verdict_text))
        for verdict_text in verdict_texts
    )
    text_blocks = [
        _PREAMBLE,
        rf"\paragraph{{Methods.}} {methods_latex}",
        rf"\paragraph{{Results.}} {verdicts_latex}",
    ]
    return "\n\n".join(
        [*text_blocks, _format_table(reports, labels), *figure_blocks, r"\stagebenchend"]
    ) + "\n", figure_by_file_name


def _format_table(reports: Sequence[Report], labels: Sequence[str]) -> str:
    header = "Arm", "Mean ± sd", "Effect", "Interval (level)", "Seeds", "Verdict"
    table_lines = [r"\toprule", latex.format_row(header)]
    for report, label in zip(reports, labels, strict=True):
        bench_report = report.bench_report
        notes = report.notes
        comparison = report.comparison
        baseline_cell, idea_cell = (
            _format_mean_and_sd(bench_report.get_arm_scores(arm)) for arm in ARMS
        )
        metric_label = (
            f"{formatting.format_metric_name(notes.metric.name)}, {comparison.better} is better"
        )
        interval_text = (
            f"{formatting.format_interval(comparison)} ({formatting.format_ci_level(comparison)})"
        )
        effect_cells = (
            re.sub(r"(?<!e)-", "−", cell)
            for cell in (formatting.format_effect(comparison), interval_text)
        )
        outcome_cells = *effect_cells, f"{comparison.n_pairs:,}", report.practical_verdict
        task_label = latex.escape_text(f"{_truncate_name(bench_report.track)}: test {metric_label}")
        table_lines += [
            r"\midrule",
            rf"\multicolumn{{6}}{{l}}{{\emph{{{task_label}}}}} \\",
            latex.format_row([_truncate_name(notes.baseline), baseline_cell, "", "", "", ""]),
            latex.format_row(
                [
                    _truncate_name(label.removesuffix(f", {bench_report.track}")),
                    idea_cell,
                    *outcome_cells,
                ]
            ),
        ]
    tabular_latex = latex.format_tabular("llrrrl", [*table_lines, r"\bottomrule"])
    resize_command = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    caption = rf"\caption{{{latex.escape_text(_TABLE_CAPTION)}}}"
    return "\n".join(
        [
            r"\begin{table}[htbp]",
            r"\centering",
            caption + r"\smallskip",
            resize_command,
            f"{tabular_latex}}}",
            r"\end{table}",
        ]
    )


def _format_mean_and_sd(scores: Scores) -> str:
    """Format the mean and the sample standard deviation, to the deviation's precision."""
    finite_count = sum(score is not None for score in scores.per_seed)
    if scores.mean is None or scores.std is None:
        return "diverged"
    sample_std = scores.std * math.sqrt(finite_count / max(1, finite_count - 1))
    diverged_suffix = f" ({scores.n - finite_count} diverged)" if finite_count < scores.n else ""
    decimal_count = 1 - math.floor(math.log10(sample_std or abs(scores.mean) or 1))
    if not -3 <= decimal_count <= 7:
        return f"{scores.mean:.3g} ± {sample_std:.2g}{diverged_suffix}"
    return (
        f"{scores.mean:.{max(0, decimal_count)}f} ± "
        f"{sample_std:.{max(0, decimal_count)}f}{diverged_suffix}"
    )


def _format_figure(file_names: Sequence[str], caption: str, width_fraction: float) -> str:
    image_commands = [
        rf"\includegraphics[width={width_fraction}\linewidth]{{\stagebenchfolder {file_name}}}"
        for file_name in file_names
    ]
    caption = rf"\caption{{{latex.escape_text(caption)}}}"
    label_command = rf"\label{{fig:{file_names[0][:-4]}}}"
    return "\n".join(
        [
            r"\begin{figure}[htbp]",
            r"\centering",
            *image_commands,
            caption + label_command,
            r"\end{figure}",
        ]
    )


def _build_labels(reports: Sequence[Report]) -> list[str]:
    """Return a label for each report, with a study id prefix if title and track are not unique."""
    title_track_pairs = [
        (formatting.format_title(report.notes), report.bench_report.track) for report in reports
    ]
    labels = []
    for (title, track), report in zip(title_track_pairs, reports, strict=True):
        id_suffix = (
            f" [{report.study_id[:4]}]" if title_track_pairs.count((title, track)) > 1 else ""
        )
        labels.append(f"{title}{id_suffix}, {track}")
    return labels


def _truncate_name(name: str) -> str:
    return name if len(name) <= MAX_NAME_LENGTH else f"{name[: MAX_NAME_LENGTH - 16]}…{name[-15:]}"
