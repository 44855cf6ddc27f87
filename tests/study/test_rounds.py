"""Tests of sequential looks on real stores: limits, resuming, roles and stored artifacts."""

import random
import re
import time
from pathlib import Path

import pytest
import torch

import stagebench as sb
from stagebench.study import look_limits
from stagebench.study.deadline import DEFAULT_SECONDS
from stagebench.tracks.streams import Stream
from support import (
    assert_store_consistent,
    create_mlflow_client,
    get_report_numbers,
    run_cli,
    search_mlflow_runs,
)

NOISE_IDEA = """
    # Never decided: each training scores at random, and there is no margin.

    import torch
    from stagebench import Idea, Metric, Splits, Track

    class Noise(Track):
        simulated = True
        metrics = (Metric("mse", better="lower"),)
        space = {"lr": [0.001, 0.00101], "epochs": 1, "hidden": 4}

        def data(self, config):
            return Splits(*((torch.randn(8, 2), torch.randn(8)) for _ in range(3)))

    class Other(Idea):
        track, streams = Noise, "other"
"""
COMMON_OPTIONS = {"space": {"lr": [0.001, 0.00101]}, "quiet": True}


def test_study_stopped_by_limit_resumes_with_same_id(write_file):
    idea_path = write_file("other.py", NOISE_IDEA)
    arguments = "run", idea_path, "--space=lr=0.001,0.00101"
    process = run_cli(*arguments, "--min-seeds=8", "--max-seeds=40")
    assert re.findall(r"other: (\d+) pairs: .* CI", process.stderr) == ["8", "11", "16", "23", "32"]
    assert "of 45 pairs, would take about" in process.stdout
    first_study = sb.Registry().study("other")
    assert (first_study.comparison.n_pairs, first_study.record.bench_report.stop.reason) == (
        32,
        "max seeds",
    )

    resumed_study = sb.run(idea_path, min_seeds=8, max_seeds=64, **COMMON_OPTIONS)
    assert (resumed_study.id, resumed_study.comparison.n_pairs) == (first_study.id, 64)
    assert resumed_study.record.cost.reused == first_study.record.cost.trained
    assert resumed_study.comparison.looks[:5] == first_study.comparison.looks
    assert list(sb.Registry().studies(reruns=True).n_pairs) == [64]
    assert sb.judge(resumed_study.id).report == resumed_study.report
    uninterrupted_study = sb.run(
        idea_path, min_seeds=8, max_seeds=64, tracking_uri="other.db", **COMMON_OPTIONS
    )
    assert get_report_numbers(uninterrupted_study.report) == get_report_numbers(
        resumed_study.report
    )
    assert_store_consistent()

    registry = sb.Registry()
    late_training = registry.trainings(resumed_study.id, arm="idea", rival=False, seed=50).iloc[0]
    assert [file.path for file in create_mlflow_client().list_artifacts(late_training.run_id)] == [
        "curves.json"
    ]
    assert create_mlflow_client().get_run(late_training.run_id).data.metrics == {
        "test_mse": late_training.test_mse
    }
    assert len(registry.curves(resumed_study.id, seed=50)) > 0
    with Stream(50, "data"):
        inputs, targets = [(torch.randn(8, 2), torch.randn(8)) for _ in range(3)][2]
    prediction = registry.model(resumed_study.id, seed=50)(inputs)[:, 0]
    assert (prediction - targets).square().mean().item() == pytest.approx(
        late_training.test_mse, rel=1e-5
    )


def make_noisy_arm(arm):
    def train_arm(config, seed):
        time.sleep(60 * (seed == 40 and Path("slow").exists()))
        return 0, random.Random(f"{arm}{seed}").random()

    return train_arm


def test_look_exceeding_time_limit_is_skipped_and_can_be_resumed(write_file, monkeypatch):
    def run_versus(**options):
        return sb.versus(
            make_noisy_arm("baseline"),
            make_noisy_arm("idea"),
            better="lower",
            min_seeds=8,
            quiet=True,
            **options,
        )

    slow_flag = write_file("slow", "")
    with monkeypatch.context() as patch:
        patch.setattr(
            look_limits, "REPORT_SECONDS", DEFAULT_SECONDS
        )  # later looks exceed the limit
        skipped_study = run_versus()
    assert len(sb.Registry().trainings()) == 64
    assert f"--resume {skipped_study.id} to resume" in skipped_study.record.limitations
    assert "covers seeds only" in skipped_study.record.verdict

    timed_out_study = run_versus(resume=skipped_study.id, time_limit=8)
    for study in (skipped_study, timed_out_study):
        stop_record = study.record.bench_report.stop
        assert (study.comparison.n_pairs, stop_record.reason, stop_record.next_pairs) == (
            32,
            "time",
            45,
        )
    assert sb.judge(timed_out_study.id).report == timed_out_study.report

    slow_flag.unlink()
    resumed_study = run_versus(resume=timed_out_study.id, max_seeds=64)
    assert (resumed_study.id, resumed_study.comparison.n_pairs) == (skipped_study.id, 64)
    assert resumed_study.record.cost.reused > 64
    assert_store_consistent()


def test_hypothesis_shares_alpha_across_idea_names(write_file):
    def get_alpha_levels(study):
        return [(look.pairs, look.alpha) for look in study.comparison.looks]

    idea_path = write_file("other.py", NOISE_IDEA)
    renamed_idea_path = write_file(
        "fresh.py", NOISE_IDEA.replace("Other", "Fresh").replace("Never", "Not")
    )
    assert get_alpha_levels(sb.run(idea_path, seeds=6, **COMMON_OPTIONS)) == [(6, 0.05)]
    rerun_study = sb.run(renamed_idea_path, seeds=12, **COMMON_OPTIONS)
    assert get_alpha_levels(rerun_study) == [(16, 0.005)]
    assert "adjusted for earlier looks at the same question" in rerun_study.record.verdict
    assert sb.run(idea_path, seeds=6, dry_run=True, **COMMON_OPTIONS).plan.looks[0].alpha == 0.05
    assert (
        sb.run(idea_path, seeds=12, epochs=2, dry_run=True, **COMMON_OPTIONS).plan.looks[0].alpha
        == 0.05
    )
    with pytest.raises(sb.BadInput, match="none is within 4,096 pairs"):
        sb.run(idea_path, seeds=5000, dry_run=True, **COMMON_OPTIONS)

    with pytest.raises(sb.BadInput, match="none is within 10 pairs"):
        sb.run(idea_path, seeds=10, max_seeds=10, dry_run=True, **COMMON_OPTIONS)

    first_study, second_study = (
        sb.run(idea_file, seeds=3, replicate=True, **COMMON_OPTIONS)
        for idea_file in (idea_path, renamed_idea_path)
    )
    assert get_alpha_levels(first_study) == [(3, 0.05)]
    assert first_study.record.notes.seeds + second_study.record.notes.seeds == list(
        range(10_000, 10_006)
    )


def test_function_hypothesis_key_ignores_name_and_arm_order():
    def train_original(config, seed):
        return 0, seed

    def train_renamed(config, seed):
        return 0, seed

    options = {"better": "lower", "quiet": True}
    sb.versus(make_noisy_arm("baseline"), train_original, seeds=3, **options)
    rerun_study = sb.versus(
        train_renamed, make_noisy_arm("baseline"), seeds=4, metric="error", **options
    )
    assert rerun_study.comparison.looks[0].alpha == 0.008


def test_training_role_is_specific_to_study(populated_store):
    study = sb.run("weight_ema", baseline="delta_prediction", preset="quick", quiet=True)
    registry = sb.Registry()
    baseline_trainings = registry.trainings(study.id, arm="baseline", phase="confirm", rival=False)
    idea_trainings = registry.trainings(
        "delta_prediction", arm="idea", phase="confirm", rival=False
    )
    assert set(baseline_trainings.run_id) == set(idea_trainings.run_id)
    assert list(baseline_trainings.sort_values("seed").test_mse) == (
        study.record.bench_report.baseline.full.per_seed
    )


def test_challenger_trainings_are_tagged():
    def make_arm(gain):
        return lambda config, seed: [random.Random(f"{config}{seed}").random() - gain] * 2

    space = {"width": [1, 2]}
    study = sb.versus(
        make_arm(0), make_arm(0.01), better="lower", space=space, min_seeds=8, quiet=True
    )
    (challenger,) = study.comparison.looks[-1].rivals
    assert f"<td>width={challenger.config['width']}</td>" * 2 in study.html
    challenger_trainings = sb.Registry().trainings(study.id, rival=True)
    assert (set(challenger_trainings.arm), list(challenger_trainings.config)) == (
        {"baseline", "idea"},
        [challenger.config] * 16,
    )
    assert len(search_mlflow_runs(where=f"tags.`study.{study.id}` = 'rival baseline'")) == 8
