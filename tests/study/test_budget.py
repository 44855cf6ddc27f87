"""Tests of `--budget`, the first look, and refinement, on real stores."""

import math
import os
import random
import time
from pathlib import Path

import optuna
import pytest

import stagebench as sb
from stagebench.storage.studies import search_studies
from stagebench.study import first_look
from support import assert_store_consistent, get_report_numbers, run_cli_in_process

OPTIONS = {"better": "lower", "space": {"lr": [0.001, 0.01, 0.1]}, "margin": 0.01, "quiet": True}


def make_arm(name, gain=0.0, sd=0.3):
    """Return an arm that logs each call, and fails at seed 3 while a file named crash exists."""

    def train_arm(config, seed):
        # Neither `os.access` nor a file that is only appended to is a traced dependency.
        if seed == 3 and os.access("crash", os.F_OK):
            time.sleep(0.5)
            raise RuntimeError("out of memory")
        with Path("calls.log").open("a") as calls:
            calls.write(f"{name}\n")
        rng = random.Random(f"{name}{config}{seed}")
        loss = 0.1 * math.log(config.lr / 0.02) ** 2 - gain
        return loss + rng.gauss(0, sd), loss + rng.gauss(0, sd)

    return train_arm


def count_calls():
    return len(Path("calls.log").read_text().splitlines())


def run_null_study(**options):
    return sb.versus(make_arm("baseline"), make_arm("idea"), **OPTIONS | options)


def test_budget_holds_across_commands_and_larger_budget_continues_study():
    first_study = run_null_study(budget=30)
    assert count_calls() == first_study.record.cost.trained <= 30
    assert first_study.record.bench_report.stop.reason == "budget"
    assert None not in first_study.comparison.ci
    assert "t-test" in first_study.record.verdict
    assert "with a larger --budget" in first_study.record.limitations

    assert run_null_study(budget=30).comparison == first_study.comparison
    assert count_calls() <= 30
    estimate = run_null_study(budget=70, dry_run=True)
    assert (estimate.spent, estimate.limits) == (first_study.record.cost.trained, "70 trainings")
    assert 0 < estimate.to_train[0] <= estimate.to_train[1] == 70 - estimate.spent

    resumed_study = run_null_study(budget=70)
    assert (resumed_study.id, resumed_study.record.cost.revalidated) == (first_study.id, 2)
    assert 45 < count_calls() <= 70
    earlier_looks = first_study.comparison.looks
    assert resumed_study.comparison.looks[: len(earlier_looks)] == earlier_looks
    assert sb.judge(resumed_study.id).report == resumed_study.report
    assert_store_consistent()


def test_interrupted_study_ends_as_uninterrupted_one_at_any_worker_count():
    Path("crash").touch()
    with pytest.raises(sb.Failure, match="out of memory"):
        run_null_study(budget=60, workers=2)
    Path("crash").unlink()
    (failed_study,) = search_studies(sb.Registry().store)
    resumed_study = run_null_study(budget=60, workers=1, resume=failed_study.id)
    assert count_calls() <= 60
    uninterrupted_study = run_null_study(budget=60, workers=3, tracking_uri="other.db")
    assert get_report_numbers(resumed_study.report) == get_report_numbers(
        uninterrupted_study.report
    )


def test_reused_trainings_are_free_and_revalidation_is_charged():
    run_null_study(budget=60)
    earlier_call_count = count_calls()
    study = sb.versus(make_arm("baseline"), make_arm("other"), budget=24, **OPTIONS)
    cost = study.record.cost
    assert count_calls() - earlier_call_count == cost.trained + cost.revalidated <= 24
    assert cost.revalidated == 1
    assert cost.trained + cost.reused > 24


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 11}, "budget must be >= 12, got 11: an interval needs 6 tuning trainings"),
        ({"budget": 30, "min_seeds": 20}, "budget must be >= 52"),
        ({"budget": 20, "across": {"size": [1, 2]}}, ">= 24.*for each of 2 studies"),
        ({"budget": 0}, "budget must be an integer >= 1"),
        ({"seeds": 8, "min_seeds": 9}, "seeds must be >= min_seeds=9"),
    ],
)
def test_impossible_limits_are_rejected_before_training(options, message):
    with pytest.raises(sb.BadInput, match=message):
        run_null_study(**options)
    assert not Path("calls.log").exists()


@pytest.mark.parametrize(
    ("options", "max_seconds", "pair_count"),
    [({}, 120, 64), ({}, 0, 8), ({"min_seeds": 10}, 120, 11), ({"budget": 200}, 120, 3)],
)
def test_first_look_is_at_64_pairs_only_if_they_are_cheap(
    options, max_seconds, pair_count, monkeypatch
):
    monkeypatch.setattr(first_look, "MAX_FORECAST_SECONDS", max_seconds)
    study = sb.versus(make_arm("baseline", sd=0.01), make_arm("idea", 5, 0.01), **OPTIONS | options)
    assert [look.pairs for look in study.comparison.looks] == [pair_count]
    assert study.comparison.practical_verdict == "helps"
    assert ("cannot exclude a failure" in study.record.verdict) == (pair_count < 64)


def test_no_harm_below_64_pairs_needs_explicit_choice():
    arms = make_arm("baseline", sd=0.01), make_arm("idea", 5, 0.01)
    options = OPTIONS | {"require": "no-harm", "budget": 30}
    requirement = sb.versus(*arms, **options).record.requirement
    assert (requirement.met, requirement.min_pairs) == (False, 64)
    assert sb.versus(*arms, min_seeds=3, **options).record.requirement.met


def test_proposed_value_that_crashes_is_infeasible():
    def train_arm(config, seed):
        if config.lr > 0.2:
            raise ValueError("lr is too large")
        loss = -math.log(config.lr) + random.Random(seed).gauss(0, 0.01)
        return loss, loss

    study = sb.versus(train_arm, train_arm, seeds=8, **OPTIONS)
    sweep = study.record.bench_report.idea.sweep
    assert {point.mean is None for point in sweep if point.cfg["lr"] > 0.2} == {True}
    assert 0.1 < study.record.bench_report.idea.best_cfg["lr"] <= 0.2
    assert sb.judge(study.id).report == study.report
    with pytest.raises(sb.Failure, match="lr is too large"):
        sb.versus(train_arm, train_arm, **OPTIONS | {"space": {"lr": [0.1, 0.3]}})


def test_no_refine_and_optuna_study():
    study = run_null_study(seeds=8, no_refine=True)
    assert "Against the baseline (best of 3 listed configs)" in study.record.verdict
    optuna_study = sb.Registry().optuna_study(study.id, "baseline")
    assert isinstance(optuna_study, optuna.Study)
    assert {trial.params["lr"] for trial in optuna_study.trials} == {0.001, 0.01, 0.1}
    trainings = sb.Registry().trainings(study.id, arm="baseline", phase="tune")
    scores = [score for trial in optuna_study.trials for score in trial.user_attrs["scores"]]
    assert sorted(scores) == sorted(trainings.validation_score)


def test_range_syntax_and_dry_run_output():
    stdout = run_cli_in_process(
        "versus",
        "--command=echo {seed} {lr} {depth} {shift}",
        "--space=lr=1e-4..1e-1",
        "--space=depth=2..3",
        "--space=shift=-1.0..1",
        "--better=lower",
        "--budget=50",
        "--dry-run",
    )
    assert "idea: lr=0.0001..0.1 depth=2..3 shift=-1.0..1.0" in stdout
    assert "0 trainings reused, 18 to 50 to train" in stdout
    assert "limit: 50 trainings" in stdout


def test_interrupted_budget_is_not_silently_restarted():
    study = run_null_study(budget=12)
    study.terminate_run("KILLED")
    with pytest.raises(sb.BadInput, match=f"continue it with --resume {study.id}"):
        run_null_study(budget=12)
    assert count_calls() == 12


def test_budget_must_cover_look_to_which_repeated_test_is_rounded():
    run_null_study(budget=12)
    with pytest.raises(sb.BadInput, match="budget must be >= 22, got 14"):
        run_null_study(budget=14, seeds=4)
