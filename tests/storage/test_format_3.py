"""Tests that format 3 stores and archives (d37d083) are readable. See tests/fixtures/README.md."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import stagebench as sb
from support import ROOT, get_report_numbers, parse_strict_json, run_cli_in_process


@pytest.fixture(params=["store", "archive"])
def expected_snapshot(request):
    """Create ./mlflow.db from the fixture, and return the values that d37d083 read."""
    directory = Path() if request.param == "store" else Path("unpacked")
    shutil.unpack_archive(ROOT / "tests/fixtures/store-format-3.tar.xz", directory, filter="data")
    if request.param == "archive":
        run_cli_in_process("import", shutil.make_archive("exported", "zip", directory / "archive"))
    return parse_strict_json((directory / "expected.json").read_text())


def assert_contains(actual, expected, key_path="root"):
    """Assert that `actual` contains `expected`. A later version may add keys to a dict."""
    if isinstance(expected, dict):
        for key, expected_item in expected.items():
            assert_contains(actual[key], expected_item, f"{key_path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), key_path
        for index, expected_item in enumerate(expected):
            assert_contains(actual[index], expected_item, f"{key_path}[{index}]")
    else:
        assert actual == expected, key_path


def test_reports_trainings_and_curves_are_unchanged(expected_snapshot):
    registry = sb.Registry()
    assert_contains(
        parse_strict_json(run_cli_in_process("list", "--json", "--reruns")),
        expected_snapshot["reports"],
    )
    assert_contains(
        [family.report for family in registry.families()], expected_snapshot["families"]
    )
    assert len(registry.trainings()) == expected_snapshot["training_count"]
    for study_id, expected_rows in expected_snapshot["trainings"].items():
        trainings = registry.trainings(study_id).sort_values(["key", "arm"])
        actual_rows = json.loads(trainings.to_json(orient="records", double_precision=15))
        assert_contains(actual_rows, expected_rows)
        assert len(registry.curves(study_id)) == expected_snapshot["curve_point_counts"][study_id]
    run_cli_in_process("report", "-o", "board.md")
    assert "placebo" in Path("board.md").read_text()


def test_judge_reproduces_stored_verdicts(expected_snapshot):
    for report in expected_snapshot["reports"]:
        rejudged_report = sb.judge(report["study_id"]).report
        assert rejudged_report["practical_verdict"] == report["practical_verdict"]
        assert_contains(get_report_numbers(rejudged_report)[:2], get_report_numbers(report)[:2])
        assert rejudged_report["bench_report"]["stop"] == report["bench_report"]["stop"]
        for key in ("effect", "p_value", "ci", "n_pairs"):
            assert get_report_numbers(rejudged_report)[2][key] == pytest.approx(
                get_report_numbers(report)[2][key]
            ), key
    for family in expected_snapshot["families"]:
        assert sb.judge(family["family_id"]).practical_verdict == family["practical_verdict"]


def test_models_load_from_stored_sources(expected_snapshot):
    registry = sb.Registry()
    predictions = registry.model("Features")(torch.linspace(0, 1, 5)[:, None]).flatten()
    assert predictions.tolist() == pytest.approx(
        expected_snapshot["notebook_predictions"], abs=1e-5
    )
    for report in expected_snapshot["reports"]:
        for arm in ("baseline", "idea") if report["bench_report"]["model"] != "own" else ():
            assert isinstance(registry.model(report["study_id"], arm), torch.nn.Module)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*was trained again")
def test_stored_sources_reproduce_study(expected_snapshot):
    assert sb.Registry().model("placebo", seed=63)
    reproduction = sb.reproduce("Features", quiet=True)
    assert (reproduction.trainings, reproduction.same_verdict) == (32, True)
    assert reproduction.largest_gap < 1e-3  # another processor may round differently
