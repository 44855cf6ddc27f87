import csv
import io
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import stagebench as sb
from published import build_report_text
from support import FIVE_IDEAS, parse_strict_json, run_cli, run_cli_in_process

SPECIAL_CHARACTERS = "=1+1 <script>alert('x')<|script> \"q\" 5% a_b $x^$ [link](x) \\"


def test_report_writes_every_format_without_importing_torch(populated_store):
    process = run_cli("report", "-o", "board.html", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "mlflow" in process.stderr
    assert "torch.nn" not in process.stderr
    for file_name in ("board.md", "board.tex", "board.csv"):
        run_cli_in_process("report", "-o", file_name)
    for file_name in ("board.html", "board.md", "board.tex", "board.csv"):
        assert all(idea in Path(file_name).read_text().replace("\\", "") for idea in FIVE_IDEAS)
    assert "board-forest-1.svg" in Path("board.md").read_text()
    assert Path("board-forest-1.pdf").read_bytes().startswith(b"%PDF")


def test_filter_does_not_change_q_values(populated_store):
    (row,) = csv.DictReader(
        io.StringIO(run_cli_in_process("report", "--format=csv", "--idea=delta_prediction"))
    )
    all_studies = sb.meta.with_q_values(sb.Registry().studies())
    assert float(row["q"]) == pytest.approx(all_studies.q_value[row["study"]])
    assert float(row["q"]) > float(row["p"])


def test_special_characters_are_escaped_in_every_format(write_file):
    report_text = (
        build_report_text("realnvp")
        .replace('"dynamics"', json.dumps(SPECIAL_CHARACTERS))
        .replace('"K"', json.dumps(SPECIAL_CHARACTERS))
    )
    run_cli_in_process(
        "import",
        write_file(f"{SPECIAL_CHARACTERS}.txt", report_text),
        write_file("aXb.txt", build_report_text("koopman_hjb")),
    )
    study = sb.Registry().study(SPECIAL_CHARACTERS)
    assert [
        report["study_id"]
        for report in parse_strict_json(
            run_cli_in_process("list", "--idea", SPECIAL_CHARACTERS, "--json")
        )
    ] == [study.id]
    for pattern in ("%", "a_b", "' OR '1'='1"):
        assert sb.Registry().studies(idea=pattern).empty
        with pytest.raises(sb.BadInput, match="no study"):
            sb.Registry().study(pattern)

    assert SPECIAL_CHARACTERS in run_cli_in_process("show", study.id)
    assert SPECIAL_CHARACTERS in run_cli_in_process("list")
    for page in (study.html, run_cli_in_process("report", "--format=html")):
        assert "<script" not in page
        assert "&lt;script&gt;" in page
    for markdown in (
        run_cli_in_process("report", "--idea", SPECIAL_CHARACTERS),
        study.run.data.tags["mlflow.note.content"],
    ):
        assert r"&lt;script&gt;alert('x')&lt;\|script&gt;" in markdown
        assert r"\[link\](x)" in markdown
    assert r"5\% a\_b \$x\textasciicircum{}\$" in run_cli_in_process("report", "--format=latex")
    (row,) = csv.DictReader(
        io.StringIO(run_cli_in_process("report", "--format=csv", "--idea", SPECIAL_CHARACTERS))
    )
    assert row["idea"] == row["track"] == "'" + SPECIAL_CHARACTERS
    run_cli_in_process("report", "-o", "board.md")
    labels = [
        element.text or ""
        for path in Path().glob("board-*.svg")
        for element in ElementTree.parse(path).iter()
    ]
    assert any(label.startswith(SPECIAL_CHARACTERS[:30]) for label in labels)
