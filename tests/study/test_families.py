"""End-to-end tests of combinations, suites, ladders, ablations and compute cost."""

import pytest

import stagebench as sb
from support import (
    assert_store_consistent,
    parse_strict_json,
    run_cli,
    run_cli_in_process,
    search_mlflow_runs,
)

TRACK_TEMPLATE = """
    import torch
    from torch import nn
    from stagebench import Splits, Track

    class {name}(Track):
        simulated = True
        space = {{"lr": 0.1, "epochs": 3, "batch_size": 20, "hidden": 4}}

        def data(self, config):
            x = torch.randn(120, 2)
            y = x.sum(1) + {offset} + 0.1 * torch.randn(120)
            return Splits((x[:40], y[:40]), (x[40:80], y[40:80]), (x[80:], y[80:]))

        def model(self, task, config):
            return nn.Sequential(nn.Linear(2, config.hidden), nn.Linear(config.hidden, 1))
"""
SHIFT_IDEA = """
    from stagebench import Idea

    class Shift(Idea):
        space = {"shift": 20.0, "unused": 1}
        neutral = {"shift": 0.0, "unused": 0}

        def build(self, task, config):
            model = super().build(task, config)
            model[-1].bias.data += config.shift
            return model
"""
WIDE_IDEA = """
    from torch import nn
    from stagebench import Idea

    class Wide(Idea):
        space = {"width": [40, 80]}

        def build(self, task, config):
            return nn.Sequential(nn.Linear(2, config.width), nn.Linear(config.width, 1))
"""
EAGER_OPTIONS = {"engine": "plain", "quiet": True}


@pytest.fixture(autouse=True)
def source_files(write_file):
    write_file("high.py", TRACK_TEMPLATE.format(name="High", offset=20))
    write_file("low.py", TRACK_TEMPLATE.format(name="Low", offset=0))
    write_file("ideas/shift.py", SHIFT_IDEA)
    write_file("ideas/wide.py", WIDE_IDEA)
    write_file("ideas/empty.py", "from stagebench import Idea\nclass Empty(Idea): pass")


def test_suite_is_one_record_that_resumes_and_exports():
    arguments = ["run", "shift", "--track=high.py,low.py", "--engine=plain", "--json"]
    first_family_report = parse_strict_json(run_cli_in_process(*arguments, "--max-seeds=8"))
    assert (first_family_report["kind"], first_family_report["practical_verdict"]) == (
        "suite",
        "inconclusive",
    )

    family_report = parse_strict_json(run_cli_in_process(*arguments))
    assert [report["practical_verdict"] for report in family_report["studies"]] == [
        "helps",
        "harms",
    ]
    assert (family_report["family_id"], family_report["practical_verdict"]) == (
        first_family_report["family_id"],
        "mixed",
    )
    assert "helps on 1 of 2 (high.py: " in family_report["verdict"]
    for report, previous_report in zip(
        family_report["studies"], first_family_report["studies"], strict=True
    ):
        assert (report["study_id"], report["cost"]["reused"]) == (previous_report["study_id"], 16)
        assert report["bench_report"]["comparison"]["looks"][-1]["alpha"] == 0.005 / 2
        assert "sequential looks and a family of 2" in report["verdict"]
    assert len(search_mlflow_runs("stagebench", where="tags.`stagebench.kind` = 'family'")) == 1
    assert sb.judge(family_report["family_id"][:8]).report == family_report
    assert_store_consistent()

    run_cli_in_process("export", "all.zip")
    run_cli_in_process("import", "all.zip", "--tracking-uri=other/mlflow.db")
    show_output = run_cli_in_process(
        "show", family_report["family_id"], "--json", "--tracking-uri=other/mlflow.db"
    )
    assert parse_strict_json(show_output) == family_report
    assert "data:image/svg+xml" in sb.Registry("other/mlflow.db").families()[0].html


def test_ladder_reports_trend_and_meta_analysis_rejects_mixed_options():
    family = sb.run("shift", track="high.py", across="epochs=1,20", **EAGER_OPTIONS)
    assert [study.record.notes.epochs for study in family.studies] == [1, 20]
    assert (family.record.trend.direction, family.record.kind) == ("shrinks", "ladder")
    assert "from 1 to 20 the effect shrinks" in family.record.verdict
    sb.run("shift", track="low.py", epochs=1, seeds=8, **EAGER_OPTIONS)
    with pytest.raises(sb.BadInput, match=r"different options \(--epochs 1, --epochs 20"):
        sb.meta.across_tracks(sb.Registry().pairs())
    assert sb.meta.across_tracks(sb.Registry().pairs(options="--epochs 1")).pooled.k == 2


def test_component_ablation_reuses_full_idea_trainings():
    family = sb.ablate("shift+empty", track="high.py", min_seeds=11, **EAGER_OPTIONS)
    assert family.record.parts == {"shift": "needed", "empty": "idle"}
    assert sum(study.record.cost.trained for study in family.studies) == 3 * 11
    idle_report = family.studies[1].record
    assert idle_report.verdict.startswith("On top of shift, empty changed")
    assert "identical_arms" in [finding.code for finding in idle_report.audit]


def test_ablation_sets_hyperparameters_to_neutral_values():
    family = sb.ablate("shift", track="low.py", **EAGER_OPTIONS)
    assert family.record.parts == {"shift": "harmful", "unused": "idle"}
    assert family.studies[0].record.verdict.startswith("Against shift with shift=0.0, shift ")


def test_empty_idea_on_tuned_baseline_is_negligible_at_first_look():
    study = sb.run(
        "empty", on="weight_ema", epochs=1, space={"n_train": 128}, min_seeds=8, quiet=True
    )
    assert (study.comparison.practical_verdict, study.comparison.n_pairs) == ("negligible", 8)
    assert study.comparison.looks[-1].rivals
    assert set(sb.Registry().trainings().idea) == {"weight_ema", "weight_ema+empty"}


def test_unequal_cost_is_reported_and_equalized_by_match_flops():
    study = sb.run("wide", track="low.py", seeds=8, space={"width": 80}, **EAGER_OPTIONS)
    compute_by_arm = study.record.bench_report.compute
    assert (compute_by_arm["baseline"].parameters, compute_by_arm["idea"].parameters) == (17, 321)
    # Each matmul is repeated for the weight gradient, and for the input gradient if needed.
    assert compute_by_arm["idea"].flops == 3 * 40 * 2 * (2 * 2 * 80 + 3 * 80)
    assert compute_by_arm["idea"].flops == 20 * compute_by_arm["baseline"].flops
    assert "with 19x the parameters and 20x the training FLOPs. " in study.record.verdict
    assert "unequal_cost" in [finding.code for finding in study.record.audit]

    matched_study = sb.run("wide", track="low.py", seeds=8, match="flops", **EAGER_OPTIONS)
    compute_by_arm = matched_study.record.bench_report.compute
    assert compute_by_arm["idea"].flops == compute_by_arm["baseline"].flops
    assert "FLOPs" not in matched_study.record.verdict
    trainings = sb.Registry().trainings(matched_study.id)
    assert set(trainings[trainings.arm == "baseline"].steps) == {120}
    assert set(trainings[trainings.width == 40].steps) == {12}
    assert sb.judge(matched_study.id).record == matched_study.record
    assert sb.Registry().model(matched_study.id, "baseline")


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("run shift --across hidden=4", "two or more"),
        ("run shift --across hidden=4,4", "has the hidden 4 twice"),
        ("run shift --across epochs=1,2 --steps 3", "another option fixes"),
        ("run shift --across epochs=1,x", "epochs must be an integer"),
        ("run shift --across hidden=4,8 --track co2,digits", "mutually exclusive"),
        ("run shift --track co2,nope", "unknown track 'nope'"),
        ("run shift --across hidden=" + ",".join(map(str, range(1, 40))), "over the limit of 32"),
        ("run shift --match time", "choose from: flops"),
        ("ablate shift wide", r"pass shift\+wide"),
        ("ablate empty", "no components to ablate"),
    ],
)
def test_invalid_family_arguments_are_rejected(command_line, message, tmp_path):
    with pytest.raises(sb.BadInput, match=message):
        run_cli_in_process(*command_line.split())
    assert not (tmp_path / "mlflow.db").exists()


def test_screening_isolates_failures_and_continues_best_idea(write_file):
    write_file("ideas/broken.py", "def (")
    late_source = (
        "from stagebench import Idea\nclass Late(Idea):\n    def after_backward(s, m, c):\n"
    )
    write_file("ideas/late.py", late_source + "        assert c.step < 5")
    arguments = "run", "broken", "shift", "late", "empty", "--track=high.py", "--engine=plain"
    process = run_cli(*arguments, "--json", "--require=helps", "--min-seeds=8", code=1)
    broken_entry, best_report, crashed_entry, empty_report = parse_strict_json(process.stdout)
    assert (broken_entry["idea"], set(crashed_entry)) == ("broken", {"idea", "error"})
    assert "SyntaxError" in broken_entry["error"]
    assert "late.py, line 4" in crashed_entry["error"] in process.stderr
    # At 8 pairs, `shift` has p = 0.049, or q = 0.098 after adjusting for the other idea.
    assert (best_report["bench_report"]["n_seeds"], best_report["q_value"] <= 0.05) == (11, True)
    assert (best_report["requirement"]["met"], empty_report["requirement"]["met"]) == (True, False)
    assert parse_strict_json(run_cli_in_process("list", "--json", "--idea=shift")) == [best_report]
    assert "failed: late on High" in run_cli_in_process("list")
