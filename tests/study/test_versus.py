import math
import random
import re
import shlex
import sys
import time

import pytest

import stagebench as sb
from support import (
    assert_store_consistent,
    parse_strict_json,
    run_cli,
    run_cli_in_process,
    search_mlflow_runs,
)

TRAIN_SCRIPT = """
    import json, os, random, sys, time
    lr, seed, gain, *extra_arguments = sys.argv[1:]
    # A transient fault, not an input: `os.access` is not traced, unlike `Path.exists`.
    if os.access("crash", os.F_OK) and seed == "5":
        time.sleep(1)
        sys.exit("out of memory")
    score = random.Random(int(seed)).random() + float(gain) - abs(float(lr) - 0.1)
    print("epoch 1", extra_arguments)
    print(json.dumps({"validation": score, "test": score + 100}))
"""


def make_arm(gain):
    def train_arm(config, seed):
        score = random.Random(seed).random() - abs(config.lr - 0.1) + gain * config.get("boost", 1)
        return {"validation": score, "test": score + 100}

    return train_arm


def test_closures_run_full_protocol_and_only_unchanged_arm_is_reused():
    options = {"space": {"lr": [0.01, 0.1, 1]}, "idea_space": {"boost": [1, 2]}, "quiet": True}
    study = sb.versus(make_arm(0), make_arm(1), better="higher", name="boost", **options)
    bench_report = study.record.bench_report
    assert len(bench_report.baseline.sweep) > 3
    assert bench_report.idea.best_cfg == {"lr": 0.1, "boost": 2}
    assert max(point.mean for point in bench_report.idea.sweep) < 100 < bench_report.idea.mean
    assert (study.comparison.practical_verdict, study.comparison.effect) == (
        "helps",
        pytest.approx(2),
    )
    assert sb.judge(study.id).report == study.report
    rerun_study = sb.versus(make_arm(0), make_arm(-1), better="higher", name="boost", **options)
    baseline_training_count = len(sb.Registry().trainings(rerun_study.id, arm="baseline"))
    assert rerun_study.comparison.practical_verdict == "harms"
    assert 0 < rerun_study.record.cost.reused <= baseline_training_count


def test_command_crash_is_reported_and_study_resumes_by_id(write_file):
    command_prefix = (
        f"{shlex.quote(sys.executable)} {write_file('train.py', TRAIN_SCRIPT)} {{lr}} {{seed}}"
    )
    arguments = [
        "versus",
        f"--baseline={command_prefix} 0",
        f"--idea={command_prefix} 1 {{note}} $HOME",
        "--better=higher",
    ]
    arguments += ["--space=lr=0.1,0.3", "--space=note=a; touch hacked", "--min-seeds=8", "--json"]
    crash_flag = write_file("crash", "")
    stderr = run_cli(*arguments, code=1).stderr
    assert "at seed 5" in stderr
    assert "out of memory" in stderr
    assert [run.info.status for run in search_mlflow_runs("stagebench")] == ["FAILED"]

    crash_flag.unlink()
    study_id = re.search(r"--resume (\w+)", stderr)[1]
    assert (
        "other arms or options"
        in run_cli(*arguments, "--seeds=9", "--resume", study_id, code=2).stderr
    )
    report = parse_strict_json(run_cli(*arguments, "--resume", study_id).stdout)
    assert (report["study_id"], report["practical_verdict"]) == (study_id, "helps")
    assert report["cost"]["reused"] >= len(sb.Registry().trainings(phase="tune")) + 4
    run = search_mlflow_runs("stagebench-trainings", where="tags.arm = 'idea'")[0]
    assert b"['a; touch hacked', '$HOME']" in sb.Registry().store.files.read_file(run, "stdout.txt")
    assert_store_consistent()


@pytest.mark.parametrize(
    ("idea", "error_type", "message"),
    [
        (lambda config, seed: (1, 1), sb.BadInput, "neither arm's score varies with the seed"),
        (lambda config, seed: 1 / 0, sb.Failure, r"(?s)test_versus.py.*ZeroDivisionError"),
        (lambda config, seed: 0.5, sb.Failure, "must output two scores"),
        (lambda config, seed: time.sleep(60), sb.Failure, "timeout of 0.5 s"),
        ("sh -c 'sleep 60' {seed}", sb.Failure, "timeout of 0.5 s"),
        ("echo {seed}", sb.Failure, "must output two scores"),
    ],
)
def test_invalid_arm_raises_and_stores_no_verdict(idea, error_type, message):
    with pytest.raises(error_type, match=message):
        sb.versus(lambda config, seed: (2, 2), idea, better="lower", timeout=0.5, quiet=True)
    assert sb.Registry().studies().empty
    assert_store_consistent()


def test_nan_score_counts_as_diverged_seed():
    def train_idea(config, seed):
        return 0, math.nan if seed == 3 else seed

    study = sb.versus(
        lambda config, seed: (0, seed), train_idea, better="lower", seeds=8, quiet=True
    )
    assert study.comparison.diverged_idea == 1


@pytest.mark.parametrize(
    ("idea_command", "message"),
    [
        ("echo {lr}", "needs a {seed}"),
        ("echo {seed} {rate}", "has {rate}, but the space"),
        ("no-such-program {seed}", "is not an executable"),
        ("echo {seed}", "neither command has a {lr}"),
    ],
)
def test_invalid_command_is_rejected(idea_command, message):
    with pytest.raises(sb.BadInput, match=message):
        run_cli_in_process(
            "versus",
            "--baseline=echo {seed}",
            f"--idea={idea_command}",
            "--better=lower",
            "--space=lr=1",
        )
