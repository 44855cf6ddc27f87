"""End-to-end tests of studies on real stores."""

import shutil

import pytest
import torch

import stagebench as sb
from support import (
    FIVE_IDEAS,
    ROOT,
    assert_store_consistent,
    create_mlflow_client,
    get_report_numbers,
    parse_strict_json,
    run_cli,
    search_mlflow_runs,
)

QUICK_OPTIONS = {"preset": "quick", "quiet": True}
TOP_LEVEL_KEYS = (
    "worked confidence verdict metrics how_to_run files limitations bench_report system_verdict "
    "practical_verdict mechanism_ok system_judged study_id audit cost"
)


def test_reference_study_writes_expected_report_and_runs():
    report = parse_strict_json(run_cli("run", "realnvp", "--preset", "reference", "--json").stdout)
    bench_report = report["bench_report"]
    assert set(report) == set(TOP_LEVEL_KEYS.split()) | {"q_value"}
    assert set(bench_report["baseline"]) == {"best_cfg", "sweep", "full"}
    assert set(bench_report["idea"]) == {"best_cfg", "sweep", "mean", "std", "per_seed", "n"}
    assert [point["cfg"] for point in bench_report["idea"]["sweep"]] == [
        {"lr": lr, "K": 4} for lr in (0.001, 0.003, 0.01)
    ]
    assert (
        report["cost"]["trained"],
        report["confidence"],
        bench_report["protocol_notes"]["epochs"],
    ) == (
        40,
        None,
        12,
    )

    mechanism_signature = bench_report["mechanism_signature"]
    assert (
        mechanism_signature["observed_mean_abs_logdet"] > 0.01
    )  # confirms that the models were trained
    assert (
        max(
            mechanism_signature["reconstruction_max_abs"],
            mechanism_signature["observed_jacobian_logdet_abs_error"],
        )
        < 1e-5
    )
    assert {claim["kind"] for claim in mechanism_signature["claims"]} == {"math check"}

    training_runs = search_mlflow_runs("stagebench-trainings")
    assert [idea_run.info.status for idea_run in training_runs] == ["FINISHED"] * 40
    idea_run = next(
        training_run
        for training_run in training_runs
        if (training_run.data.tags["arm"], training_run.data.params["seed"]) == ("idea", "3")
    )
    assert idea_run.data.metrics["test_mse"] == bench_report["idea"]["per_seed"][3]
    assert (idea_run.data.params["K"], idea_run.data.tags["stagebench.format"]) == ("4", "5")
    assert (
        len(create_mlflow_client().get_metric_history(idea_run.info.run_id, "validation_mse")) == 12
    )
    assert "weights.safetensors" in [
        file.path for file in create_mlflow_client().list_artifacts(idea_run.info.run_id)
    ]
    (study_run,) = search_mlflow_runs("stagebench")
    assert study_run.info.run_name.startswith(
        f"realnvp (reference): {report['practical_verdict']} "
    )
    assert study_run.data.metrics["p_value"] == bench_report["comparison"]["p_value"]


@pytest.mark.slow
def test_delta_prediction_reduces_error():
    study = sb.run("delta_prediction", min_seeds=64, quiet=True)
    assert study.report["system_verdict"] == "worked"
    assert study.comparison.effect_pct_ci[1] < -50


@pytest.mark.slow
def test_result_is_independent_of_worker_count_and_other_studies(populated_store):
    expected_report = sb.Registry(populated_store).study("realnvp").report
    for worker_count in (1, 3):
        single_study = sb.run(
            "realnvp", workers=worker_count, tracking_uri=f"{worker_count}.db", **QUICK_OPTIONS
        )
        assert get_report_numbers(single_study.report) == get_report_numbers(expected_report)


def test_ideas_in_one_command_share_baseline_trainings(populated_store):
    assert sorted(sb.Registry(populated_store).studies().idea) == sorted(FIVE_IDEAS)
    assert len(sb.Registry(populated_store).trainings(arm="baseline", phase="tune")) == 8
    assert_store_consistent()


def test_judge_uses_only_stored_trainings(populated_store):
    study = sb.Registry(populated_store).study("realnvp")
    expected_report = study.report
    (populated_store.parent / "mlruns/stagebench" / study.id / "artifacts/report.json").unlink()
    process = run_cli("judge", study.id[:8], "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert parse_strict_json(process.stdout) == expected_report
    assert "mlflow" in process.stderr
    assert "torch.nn" not in process.stderr

    trainings_to_delete = sb.Registry(populated_store).trainings(
        study.id, arm="idea", phase="confirm", seed=5
    )
    for run_id in trainings_to_delete.run_id:
        create_mlflow_client().delete_run(run_id)
    failed_process = run_cli("judge", study.id, code=2)
    assert "missing pair: idea at seed 5" in failed_process.stderr
    assert not failed_process.stdout


def test_duplicate_pair_error_names_arm_and_seed(populated_store):
    study = sb.Registry(populated_store).study("placebo")
    training_run = create_mlflow_client().get_run(
        sb.Registry(populated_store).trainings(study.id, arm="idea", seed=2).run_id[0]
    )
    create_mlflow_client().set_terminated(
        create_mlflow_client()
        .create_run(training_run.info.experiment_id, tags=training_run.data.tags)
        .info.run_id
    )
    with pytest.raises(sb.BadInput, match="duplicate pair: idea at seed 2"):
        sb.judge(study.id)


def test_trainings_are_reused_unless_source_changes_or_fresh_is_set(populated_store):
    first_report = sb.Registry(populated_store).study("realnvp").record
    rerun_report = sb.run("realnvp", **QUICK_OPTIONS).record
    assert (rerun_report.cost.trained, rerun_report.cost.reused) == (
        0,
        first_report.cost.trained + first_report.cost.reused,
    )
    assert rerun_report.notes.earlier_attempts == 0
    assert len(sb.Registry(populated_store).studies(idea="realnvp")) == 1
    assert len(sb.Registry(populated_store).studies(idea="realnvp", reruns=True)) == 2

    shutil.copytree(ROOT / "ideas", "ideas")
    with (populated_store.parent / "ideas/_flow.py").open("a") as helper_file:
        helper_file.write("# edited\n")
    edited_study = sb.run("realnvp", **QUICK_OPTIONS)
    trainings = sb.Registry(populated_store).trainings(edited_study.id)
    assert edited_study.record.cost.trained == (trainings.arm == "idea").sum() > 0
    assert edited_study.record.cost.reused == (trainings.arm == "baseline").sum() > 0
    assert sb.run("realnvp", fresh=True, **QUICK_OPTIONS).record.cost.reused == 0


def test_training_with_corrupt_weights_is_retrained(populated_store):
    registry = sb.Registry(populated_store)
    run_id = registry.trainings("realnvp", arm="idea", seed=0).run_id[0]
    (
        populated_store.parent
        / "mlruns/stagebench-trainings"
        / run_id
        / "artifacts/weights.safetensors"
    ).write_text("x")
    assert sb.run("realnvp", **QUICK_OPTIONS).record.cost.trained == 1
    assert_store_consistent()


def test_replication_uses_new_seeds_and_counts_as_attempt(populated_store):
    notes = sb.run("placebo", replicate=True, **QUICK_OPTIONS).record.notes
    assert (notes.seeds, notes.earlier_attempts) == (list(range(10_000, 10_008)), 1)


def test_dry_run_estimates_cost_and_writes_nothing(populated_store):
    bytes_before = populated_store.read_bytes()
    stored_estimate, new_estimate = sb.run(
        ["realnvp", "koopman_hjb"], dry_run=True, **QUICK_OPTIONS
    )
    assert (stored_estimate.to_train, new_estimate.to_train, new_estimate.reused) == (
        (0, 0),
        (24, 24),
        8,
    )
    assert new_estimate.seconds[0] > 0
    assert populated_store.read_bytes() == bytes_before
    assert (
        "40 to train"
        in run_cli(
            "run", "realnvp", "--preset=reference", "--dry-run", "--tracking-uri=x.db"
        ).stdout
    )
    assert not (populated_store.parent / "x.db").exists()


def test_study_accepts_idea_as_baseline_and_custom_space():
    space = {"lr": [0.003, 0.01], "K": [1, 2]}
    study = sb.run(
        "realnvp", baseline="delta_prediction", space=space, seeds=6, epochs=1, quiet=True
    )
    bench_report = study.record.bench_report
    sweeps = bench_report.baseline.sweep, bench_report.idea.sweep
    assert [point.cfg["lr"] for point in sweeps[0][:2]] == [0.003, 0.01]
    assert {point.cfg["K"] for point in sweeps[1]} == {1, 2}
    assert len({sum(point.seeds for point in sweep) for sweep in sweeps}) == 1
    assert (bench_report.n_seeds, bench_report.protocol_notes.baseline) == (6, "delta_prediction")
    assert study.comparison.practical_verdict == "harms"


def test_diverged_seeds_are_recorded_and_count_as_losses(write_file):
    idea_source = """
        from stagebench import Idea
        class Unstable(Idea):
            def loss(self, model, batch, config):
                print("what an idea prints stays out of the JSON")
                return super().loss(model, batch, config) / 0
    """
    size_arguments = "--space=lr=0.01", "--steps=2", "--seeds=8"
    report = parse_strict_json(
        run_cli("run", write_file("unstable.py", idea_source), *size_arguments, "--json").stdout
    )
    assert (report["practical_verdict"], report["bench_report"]["idea"]["per_seed"]) == (
        "harms",
        [None] * 8,
    )
    assert "diverged" in [finding["code"] for finding in report["audit"]]
    assert sb.Registry().trainings(arm="idea").diverged.all()


def test_stored_model_reproduces_stored_score(populated_store):
    from stagebench.tracks.dynamics import Dynamics
    from stagebench.tracks.streams import Stream

    registry = sb.Registry(populated_store)
    with Stream(2, "data"):
        inputs, targets = Dynamics().data(sb.Config({"n_test": 300, "n_train": 800})).test
    for idea in ("realnvp", "weight_ema"):
        with torch.no_grad():
            mse = (registry.model(idea, seed=2)(inputs) - targets).square().mean().item()
        assert mse == pytest.approx(
            registry.study(idea).record.bench_report.idea.per_seed[2], rel=1e-4
        )


def test_custom_track_supports_dataset_and_custom_metric(write_file):
    track_source = """
        import torch
        from stagebench import Metric, Splits, Track

        class Line(Track):
            metrics = (Metric("mae", better="lower", scale="log", margin=0.05),)

            def data(self, config):
                x = torch.randn(200, 3) * float(open("scale.txt").read())
                return Splits.at_random(torch.utils.data.TensorDataset(x, x.sum(1)))

            def score(self, prediction, targets):
                return {"mae": abs(prediction[:, 0] - targets).mean().item()}
    """
    track_path, scale_file = write_file("line.py", track_source), write_file("scale.txt", "1")
    first_report = sb.run("weight_ema", track=track_path, **QUICK_OPTIONS).record
    assert (first_report.bench_report.track, first_report.notes.metric.name) == ("Line", "mae")
    assert first_report.bench_report.baseline.full.mean < 0.7  # predicting zero has an MAE of 1.4
    scale_file.write_text("2")
    assert sb.run("weight_ema", track=track_path, **QUICK_OPTIONS).record.cost.reused == 0
