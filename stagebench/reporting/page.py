"""Render a study's artifacts: a self-contained HTML page, its plots and the CSV of pairs."""

import base64
from collections.abc import Mapping
from functools import cache

import jinja2

from stagebench.records import formatting
from stagebench.records.base import ARMS, Arm, format_params
from stagebench.records.family import FamilyReport
from stagebench.records.report import Curves, Report
from stagebench.reporting import methods_text
from stagebench.reporting.plots import render_family_plots, render_study_plots
from stagebench.reporting.summary import format_markdown_summary


def render_study_files(report: Report, curves: Mapping[Arm, list[Curves]]) -> dict[str, bytes]:
    svg_by_name = render_study_plots(report, curves)
    page_html = (
        get_template_environment()
        .get_template("study.html")
        .render(report=report, plots=svg_by_name)
    )
    scores_per_arm = (report.bench_report.get_arm_scores(arm).per_seed for arm in ARMS)
    csv_rows = [("seed", *ARMS), *zip(report.notes.seeds, *scores_per_arm, strict=True)]
    pairs_csv = "".join(
        ",".join("nan" if cell is None else str(cell) for cell in row) + "\n" for row in csv_rows
    )
    return {
        "report.html": page_html.encode(),
        "summary.md": format_markdown_summary(report).encode(),
        "pairs.csv": pairs_csv.encode(),
        **{f"plots/{plot_name}.svg": svg for plot_name, svg in svg_by_name.items()},
    }


def render_family_files(family: FamilyReport) -> dict[str, bytes]:
    plots = render_family_plots(family, "svg")
    page_html = (
        get_template_environment().get_template("family.html").render(family=family, plots=plots)
    )
    plot_files = {
        f"plots/effects-{plot_number}.svg": svg for plot_number, svg in enumerate(plots, 1)
    }
    return {"report.html": page_html.encode(), **plot_files}


@cache
def get_template_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stagebench.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.globals.update(
        formatting=formatting,
        methods_text=methods_text,
        format_params=format_params,
        arms=ARMS,
        to_data_uri=_to_data_uri,
    )
    return environment


def _to_data_uri(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
