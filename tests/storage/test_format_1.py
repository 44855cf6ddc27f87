"""Tests that format 1 stores, written by a75bf43, are readable. See tests/fixtures/README.md."""

import shutil
from pathlib import Path

import pytest

import stagebench as sb
from support import (
    ROOT,
    get_report_numbers,
    parse_strict_json,
    run_cli_in_process,
    search_mlflow_runs,
)

FIXTURE_NAMES = ["store-format-1", "store-format-1-default-preset", "store-format-1-table"]


def unpack_fixture(fixture_name):
    """Unpack a fixture, and return the reports in the fixture's expected.json."""
    shutil.unpack_archive(ROOT / f"tests/fixtures/{fixture_name}.tar.xz", filter="data")
    return parse_strict_json(Path("expected.json").read_text())


def list_reports(uri="mlflow.db"):
    """Return the listed reports without `q_value`, which format 1 did not have."""
    reports = parse_strict_json(run_cli_in_process("list", "--json", "--tracking-uri", uri))
    assert all(report.pop("q_value") >= 0 for report in reports)
    return reports


def assert_fully_readable(expected_reports, uri):
    registry = sb.Registry(uri)
    assert list_reports(uri) == expected_reports
    assert len(registry.trainings()) == sum(
        report["cost"]["trained"] for report in expected_reports
    )
    assert len(registry.curves(expected_reports[0]["study_id"])) > 0
    for report in expected_reports:
        bench_report = report["bench_report"]
        for arm in ("baseline", "idea") if report["cost"]["trained"] else ():
            incumbent_trainings = registry.trainings(
                report["study_id"], arm=arm, phase="confirm", rival=False
            )
            assert len(incumbent_trainings) == bench_report["n_seeds"]
        if report["bench_report"]["model"] != "own" and report["cost"]["trained"]:
            assert registry.model(report["study_id"])
        rejudged_study = sb.judge(report["study_id"], tracking_uri=uri)
        assert rejudged_study.report["verdict"] == report["verdict"]
        assert get_report_numbers(rejudged_study.report)[:2] == get_report_numbers(report)[:2]
        assert rejudged_study.comparison.p_value == report["bench_report"]["comparison"]["p_value"]
        assert rejudged_study.comparison.ci == pytest.approx(
            report["bench_report"]["comparison"]["ci"]
        )


@pytest.mark.parametrize("fixture_name", FIXTURE_NAMES)
def test_store_is_fully_readable(fixture_name):
    assert_fully_readable(unpack_fixture(fixture_name), "mlflow.db")


def test_archive_is_fully_readable():
    # The fixture contains the archive unzipped, for a higher xz compression ratio.
    expected_reports = unpack_fixture(FIXTURE_NAMES[1])
    run_cli_in_process(
        "import", shutil.make_archive("old", "zip", "archive"), "--tracking-uri=new/mlflow.db"
    )
    assert {
        run.data.tags["stagebench.format"] for run in search_mlflow_runs(uri="new/mlflow.db")
    } == {"1"}
    assert_fully_readable(expected_reports, "new/mlflow.db")


def test_store_accepts_studies_in_current_format():
    expected_reports = unpack_fixture(FIXTURE_NAMES[0])
    new_study = sb.run("weight_ema", preset="quick", quiet=True)
    assert list_reports() == [*expected_reports, new_study.record.model_dump(mode="json")]
    assert {run.data.tags["stagebench.format"] for run in search_mlflow_runs("stagebench")} == {
        "1",
        "5",
    }
