"""Tests of figures, HTML pages, the paper export and the values logged to MLflow."""

import math
import re
import shutil
import subprocess
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

import stagebench as sb
from published import build_report_text
from stagebench.reporting.plots import effects, render_forest_plots, render_study_plots
from stagebench.reporting.plots.canvas import measure_text_width
from support import parse_strict_json, run_cli, run_cli_in_process, search_mlflow_runs

LONG_NAME = "ein_sehr_länger_Name_数据_" * 4


@pytest.fixture
def report_importer(write_file):
    def import_study(idea_name, file_stem=None):
        (report,) = parse_strict_json(
            run_cli_in_process(
                "import",
                write_file(f"{file_stem or idea_name}.txt", build_report_text(idea_name)),
                "--json",
            )
        )
        return sb.Registry().study(report["study_id"])

    return import_study


def find_text_elements(svg):
    return [
        element for element in ElementTree.fromstring(svg).iter() if element.tag.endswith("text")
    ]


def test_logged_metrics_match_report(populated_store):
    study = sb.Registry().study("realnvp")
    comparison, bench_report, run = study.comparison, study.record.bench_report, study.run
    assert run.data.metrics == pytest.approx(
        {
            "effect_pct": 100 * math.expm1(comparison.effect),
            "effect_pct_low": 100 * math.expm1(comparison.ci[0]),
            "effect_pct_high": 100 * math.expm1(comparison.ci[1]),
            "ci_level": 0.95,
            "p_value": comparison.p_value,
            "n_pairs": 8,
            "diverged_trainings": 0,
            "baseline_mean": sum(bench_report.baseline.full.per_seed) / 8,
            "idea_mean": sum(bench_report.idea.per_seed) / 8,
        }
    )
    assert run.data.params.items() >= {"idea": "realnvp", "preset": "quick", "epochs": "4"}.items()


def test_run_duration_covers_training_time():
    def train_slowly(config, seed):
        time.sleep(0.3)
        return 0, seed

    sb.versus(train_slowly, train_slowly, better="lower", seeds=2, quiet=True)
    assert all(
        run.info.end_time - run.info.start_time >= 300
        for run in search_mlflow_runs("stagebench-trainings")
    )


def test_head_to_head_title_names_baseline_in_every_output(populated_store):
    study = sb.run("weight_ema", baseline="delta_prediction", preset="quick", quiet=True)
    title = "weight_ema vs delta_prediction (quick)"
    assert study.run.info.run_name.startswith(title)
    for output_text in (
        study.html,
        run_cli_in_process("list"),
        run_cli_in_process("show", study.id),
        run_cli_in_process("report", "--format=csv"),
    ):
        assert title in output_text
    assert re.match("Head to head with delta_prediction .*--on", study.record.verdict)


def test_study_page_describes_methods(populated_store, report_importer):
    page = sb.Registry().study("delta_prediction").html
    for expected_text in (
        "Round by round",
        "Tuning",
        "Tuning error",
        "3.62k parameters",
        "does not cover",
    ):
        assert expected_text in page
    assert "diverged" not in page
    assert re.search(
        r"\+9.65% is the geometric mean.* differ by -", report_importer("bellman_variance").html
    )


def test_plots_do_not_clip_labels_or_occlude_markers(report_importer):
    report = report_importer("koopman_hjb", LONG_NAME).record
    with pytest.warns(UserWarning, match="Glyph"):
        figures = [*render_forest_plots([report], "svg"), *render_study_plots(report, {}).values()]
    for svg in figures:
        figure_width = float(ElementTree.fromstring(svg).get("width").removesuffix("pt"))
        for text_element in (
            element
            for element in find_text_elements(svg)
            if "rotate(-90" not in element.get("transform")
        ):
            label_width = (
                72 * measure_text_width(text_element.text) if text_element.text.isascii() else 0
            )
            x = float(
                text_element.get("x")
                or re.search(r"translate\(([-\d.]+)", text_element.get("transform"))[1]
            )
            anchor_match = re.search(r"text-anchor: (\w+)", text_element.get("style"))
            left_edge = x - label_width * {"end": 1, "middle": 0.5}.get(
                anchor_match and anchor_match[1], 0
            )
            assert 0 <= left_edge <= left_edge + label_width <= figure_width, text_element.text
    assert b"fill-opacity: 0" in render_study_plots(report, {})["pairs"]


@pytest.mark.parametrize(
    ("lower_limit", "upper_limit"), [(-3, 0.3), (-2.5, 5.5), (-0.1, 0.1), (-0.2, 30)]
)
def test_ratio_axis_has_ticks_on_both_sides_of_zero(lower_limit, upper_limit):
    positions, labels = effects._compute_percent_ticks(lower_limit, upper_limit)
    assert 3 <= len(positions) <= 8
    assert "0" in labels
    assert lower_limit > -2 or any(math.log(0.1) < position < 0 for position in positions)


def test_unbounded_interval_is_drawn_with_arrows():
    study = sb.versus(
        lambda config, seed: (0, seed),
        lambda config, seed: (0, -seed - 1),
        better="lower",
        seeds=4,
        quiet=True,
    )
    assert render_forest_plots([study.record], "svg")[0].count(b'id="unbounded"') == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--idea nope", "unknown idea 'nope'"),
        ("--track dynamic", "did you mean 'dynamics'"),
        ("nope", "no study 'nope'"),
        ("realnvp --paper", r"requires -o FILE\.tex"),
    ],
)
def test_report_rejects_invalid_selection(populated_store, arguments, message):
    with pytest.raises(sb.BadInput, match=message):
        run_cli_in_process("report", *arguments.split())


@pytest.mark.filterwarnings("ignore:Glyph")
def test_paper_export_has_results_and_compiles(populated_store, report_importer):
    special_name_study = report_importer("realnvp", r"[50%] a_b $x^$ \end{table} 数据")
    run_cli_in_process(
        "report", "delta_prediction", special_name_study.id, "--paper", "-o", "my results.tex"
    )
    latex_source, bench_report = (
        Path("my results.tex").read_text(),
        sb.Registry().study("delta_prediction").record.bench_report,
    )
    mean, sd = map(
        float,
        re.search(r"delta\\_prediction \(quick\) & (\S+) \$\\pm\$ (\S+)", latex_source).groups(),
    )
    assert (mean, sd) == pytest.approx(
        (bench_report.idea.mean, bench_report.idea.std * (8 / 7) ** 0.5), rel=0.05
    )
    for expected_text in (
        r"\toprule",
        r"(95\%)",
        "test MSE, lower is better",
        "2 configurations each",
    ):
        assert expected_text in latex_source
    figure_file_names = re.findall(
        r"includegraphics\[.*?\]\{\\stagebenchfolder (.*?)\}", latex_source
    )
    assert all(Path(file_name).read_bytes().startswith(b"%PDF") for file_name in figure_file_names)
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed; all checks except compilation passed")
    Path("results.tex").write_text(latex_source)
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    Path("paper.tex").write_text(preamble + r"\input{results} The end. \end{document}")
    for file_name in ("results", "paper"):
        subprocess.run(
            ["pdflatex", "-halt-on-error", "-interaction=batchmode", file_name], check=True
        )


def test_study_is_reproduced_from_imported_archive(write_file, tmp_path, monkeypatch):
    idea_source = """
        import os
        from stagebench import Idea
        class Custom(Idea):
            track = "digits"
            def loss(self, model, batch, config):
                return super().loss(model, batch, config) ** float(os.environ.get("POWER", 2))
    """
    write_file("ideas/custom.py", idea_source)
    study = sb.run("custom", steps=3, space={"lr": 0.01}, seeds=6, engine="plain", quiet=True)
    run_cli_in_process("export", "all.zip")
    shutil.rmtree("ideas")
    (tmp_path / "recipient").mkdir()
    monkeypatch.chdir("recipient")
    run_cli_in_process("import", "../all.zip")
    stdout = run_cli("reproduce", study.id[:8], stdin=subprocess.DEVNULL).stdout
    assert stdout.index("class Custom(Idea)") < stdout.index(
        "The numbers match, in all 12 trainings."
    )
    monkeypatch.setenv("POWER", "-1")
    reproduction = sb.reproduce("custom", quiet=True)
    assert (reproduction.matches, reproduction.differing, reproduction.trainings) == (False, 6, 12)
