import json
import re

import pytest

import stagebench as sb
from published import PUBLISHED_SCORES, build_report_text
from support import parse_strict_json, run_cli_in_process, search_mlflow_runs

COMMON_AUDIT_CODES = {"tuned_on_evaluation_seeds", "best_at_edge"}
EXPECTED_RESULTS = {
    "bellman_variance": ("inconclusive", "failed", {"missing_sweep", "underpowered"}),
    "positive_relu": ("inconclusive", "partial", {"unequal_coverage", "underpowered"}),
    "realnvp": ("harms", "partial", {"unequal_budget", "unequal_coverage", "duplicate_config"}),
    "koopman_hjb": ("negligible", "partial", {"missing_sweep"}),
    "residual_shield": ("harms", "partial", {"unequal_budget"}),
}


def import_reports(*paths):
    return parse_strict_json(run_cli_in_process("import", *paths, "--json"))


def test_import_audits_preserves_and_deduplicates_every_layout(write_file):
    paths = [
        write_file(f"{idea_name}.txt", build_report_text(idea_name))
        for idea_name in PUBLISHED_SCORES
    ]
    reports = import_reports(*paths)
    for path, report in zip(paths, reports, strict=True):
        expected_verdict, expected_system_verdict, expected_audit_codes = EXPECTED_RESULTS[
            path.stem
        ]
        assert (report["practical_verdict"], report["system_verdict"]) == (
            expected_verdict,
            expected_system_verdict,
        )
        assert {
            finding["code"] for finding in report["audit"]
        } == COMMON_AUDIT_CODES | expected_audit_codes
        assert "lr" in report["bench_report"]["idea"]["best_cfg"]
        study = sb.Registry().study(path.stem)
        assert study.store.files.read_file(study.run, "original.txt") == path.read_bytes()
        assert sb.judge(study.id).report == report
    assert sb.Registry().studies().imported.all()
    assert (
        import_reports(*paths, write_file("copy.md", "Again:\n" + build_report_text("realnvp")))[:5]
        == reports
    )
    assert len(search_mlflow_runs("stagebench")) == 5


def test_import_accepts_bare_bench_report_with_accuracies(write_file):
    arm_reports = {"baseline": {"per_seed": [0.9] * 8}, "idea": {"per_seed": [0.91] * 7 + [0.92]}}
    (report,) = import_reports(
        write_file("bare.json", json.dumps(arm_reports | {"metric_direction": "higher is better"}))
    )
    assert (report["practical_verdict"], report["bench_report"]["comparison"]["scale"]) == (
        "helps",
        "raw",
    )


def test_import_round_trips_native_reports(populated_store, write_file):
    list_output = run_cli_in_process("list", "--json")
    path = write_file("native.json", list_output)
    assert import_reports(path) == parse_strict_json(list_output)
    for original_report, imported_report in zip(
        parse_strict_json(list_output), import_reports(path, "--tracking-uri=other.db"), strict=True
    ):
        assert (
            imported_report["bench_report"]["comparison"]
            == original_report["bench_report"]["comparison"]
        )
        assert (imported_report["audit"], imported_report["mechanism_ok"]) == (
            original_report["audit"],
            original_report["mechanism_ok"],
        )


@pytest.mark.parametrize(
    ("invalid_text", "message"),
    [
        ("just words", "contains no JSON"),
        ('{"a": 1}', "no bench_report"),
        (build_report_text("realnvp")[:-40], "JSON is invalid"),
        (build_report_text("realnvp").replace("per_seed", "scores"), "no per_seed"),
        (build_report_text("realnvp").replace("lower is better", "up"), "metric_direction"),
        ('{"baseline":' * 100_000, "nested too deeply"),
    ],
    ids=range(6),
)
def test_import_stores_nothing_if_one_file_is_invalid(invalid_text, message, write_file, tmp_path):
    with pytest.raises(sb.BadInput, match=f"bad.txt.*{message}"):
        import_reports(
            write_file("good.txt", build_report_text("realnvp")),
            write_file("bad.txt", invalid_text),
        )
    assert not (tmp_path / "mlflow.db").exists()


def test_import_rejects_oversized_report_before_reading(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(5 * 2**30)
    with pytest.raises(sb.BadInput, match="over the limit"):
        import_reports("huge.txt")


def test_import_normalizes_letter_case_and_quoted_numbers(write_file):
    report_text = build_report_text("realnvp")
    variant_text = re.sub(r'("lr": )([\d.]+)', r'\1"\2"', report_text).replace(
        '"dynamics"', '" Dynamics"'
    )
    original_report, variant_report = import_reports(
        write_file("a.txt", report_text), write_file("b.txt", variant_text)
    )
    assert variant_report["audit"] == original_report["audit"]
    assert (
        variant_report["bench_report"]["comparison"]
        == original_report["bench_report"]["comparison"]
    )
