"""Tests of `versus --git` on a real repository, and of typical user scripts."""

import functools
import os
import re
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import stagebench as sb
from support import (
    STAGEBENCH,
    parse_strict_json,
    run_cli,
    run_cli_in_process,
    search_mlflow_runs,
    wait_until,
)

PYTHON_COMMAND = f"{shlex.quote(sys.executable)} -s"
TRAIN_SCRIPT = """
    import os, random, sys
    from pathlib import Path
    from model import penalty
    seed = int(sys.argv[1])
    offset = float(Path("../offset.txt").read_text()) + float(os.environ.get("EXTRA", 0))
    loss = offset + float(Path("data/base.txt").read_text()) + random.Random(seed).random()
    Path("last_run.log").write_text("done")
    print("epoch 1 val_loss=9 test_loss=9")
    print(f"epoch: 2, val_loss: {loss + penalty(seed)}, test_loss={loss + penalty(seed)}")
"""
MODEL_TEMPLATE = (
    "import random\ndef penalty(seed): return {} + 1e-3 * random.Random(seed + {}).random()\n"
)


def run_git(*arguments):
    identity_arguments = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    return subprocess.check_output(["git", *identity_arguments, *arguments], text=True).strip()


@pytest.fixture
def repository_model_path(write_file, monkeypatch):
    """Create a repository and return the path of model.py.

    model.py is imported by an absolute path into the working tree, as in an editable install.
    """
    write_file("offset.txt", "0")
    write_file("repo/train.py", TRAIN_SCRIPT)
    write_file("repo/data/base.txt", "1")
    write_file("repo/.gitignore", "data/\n__pycache__/\n")
    model_path = write_file("repo/src/model.py", MODEL_TEMPLATE.format(0, 1))
    monkeypatch.chdir("repo")
    monkeypatch.setenv("PYTHONPATH", str(model_path.parent), prepend=os.pathsep)
    run_git("init", "-q", "-b", "main")
    run_git("add", ".")
    run_git("commit", "-qm", "first")
    run_git("switch", "-qc", "change")
    return model_path


def run_gate(**options):
    command = f"{PYTHON_COMMAND} train.py {{seed}}"
    options = {
        "require": "no-harm",
        "margin": 0.05,
        "tracking_uri": "../store/db",
        "min_seeds": 8,
    } | options
    return sb.versus(
        git="main", command=command, test="test_loss", better="lower", quiet=True, **options
    ).record


def snapshot_files():
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns)
        for path in Path().rglob("*")
        if path.is_file()
    }


def test_regression_exits_with_3_and_leaves_repository_unchanged(repository_model_path, tmp_path):
    repository_model_path.write_text(MODEL_TEMPLATE.format(1, 2))
    files_before = snapshot_files()
    command_line = (
        "versus --git main --test test_loss --better lower --margin 0.05 --require no-harm"
    )
    extra_arguments = (
        f"--command={PYTHON_COMMAND} train.py {{seed}}",
        "--summary=../pr.md",
        "--tracking-uri=../db",
        "--min-seeds=8",
    )
    report = parse_strict_json(
        run_cli(*command_line.split(), *extra_arguments, "--json", code=3).stdout
    )
    assert snapshot_files() == files_before
    assert not list(tmp_path.glob(".stagebench*"))
    assert (report["practical_verdict"], report["cost"]["trained"]) == ("harms", 16)
    assert report["requirement"] == {"name": "no-harm", "met": False}
    main_commit = run_git("rev-parse", "main")
    notes = report["bench_report"]["protocol_notes"]
    assert notes["git"] == {
        "baseline_commit": main_commit,
        "idea_commit": main_commit,
        "dirty": True,
    }
    summary = Path("../pr.md").read_text()
    assert summary.startswith("### change vs main: harms +1\n\n**Failed --require no-harm")
    assert main_commit in summary
    trainings = sb.Registry("../db").trainings()
    assert (set(trainings.epoch), trainings.duration_seconds.min() > 0) == ({2}, True)


def test_refactor_passes_and_baseline_is_reused_until_dependency_changes(
    repository_model_path, monkeypatch
):
    repository_model_path.write_text(MODEL_TEMPLATE.format(0, 2))
    run_git("commit", "-qam", "refactor")
    first_report = run_gate()
    assert (
        first_report.requirement.met,
        first_report.notes.git.dirty,
        first_report.cost.trained,
    ) == (True, False, 16)
    assert (
        first_report.notes.git.idea_commit
        == run_git("rev-parse", "HEAD")
        != run_git("rev-parse", "main")
    )

    monkeypatch.setenv("UNREAD", "1")
    repository_model_path.write_text(MODEL_TEMPLATE.format(0, 3))
    second_report = run_gate()
    assert (second_report.cost.trained, second_report.cost.reused) == (8, 8)
    for change_dependency in (
        lambda: Path("data/base.txt").write_text("2"),
        lambda: Path("../offset.txt").write_text("3"),
        lambda: monkeypatch.setenv("EXTRA", "4"),
    ):
        change_dependency()
        report = run_gate()
        assert (report.cost.reused, report.requirement.met) == (0, True)


def test_baseline_cannot_access_working_tree(repository_model_path, write_file, monkeypatch):
    working_tree, options = Path.cwd(), {"git": "HEAD", "test": "t", "better": "lower", "seeds": 2}
    write_file(
        "repo/run.sh", 'echo x >> data/log; echo "t=$1$(cat data/link)$(cat $REPOSITORY_ROOT/size)"'
    )
    write_file("repo/fixed.py", f"print('t=', open('{working_tree}/size').read())")
    size_file, log_file = write_file("repo/size", "1"), write_file("repo/log", "")
    write_file(
        "repo/fixed.sh", f'cd {working_tree} && echo "t=$1$(cat size)$(cat "{working_tree}/size")"'
    )
    run_git("add", ".")
    run_git("commit", "-qm", "more")
    size_file.write_text("2")
    Path("data/link").symlink_to(size_file)
    Path("data/log").symlink_to(log_file)
    monkeypatch.setenv("REPOSITORY_ROOT", str(working_tree))
    for _ in range(2):  # a shell's reads are not traced, so no training is reused
        report = sb.versus(command="sh run.sh {seed}", quiet=True, **options).record
        assert (report.bench_report.baseline.full.per_seed, report.cost.reused) == ([11, 111], 0)
    assert log_file.read_text() == ""
    report = sb.versus(command="sh fixed.sh {seed}", quiet=True, **options).record
    assert report.bench_report.baseline.full.per_seed == [11, 111]
    indirect_script = write_file(
        "indirect.sh", f"cd {working_tree.parent}; cd repo; echo t=$1$(cat size)"
    )
    for command in (f"{PYTHON_COMMAND} fixed.py {{seed}}", f"sh {indirect_script} {{seed}}"):
        with pytest.raises(sb.Failure, match="size from the working tree"):
            sb.versus(command=command, quiet=True, **options)


def test_documented_ci_recipe_passes(repository_model_path):
    """Run the recipe from docs/pipelines.md in a shallow clone, as in CI."""
    from support import ROOT

    repository_model_path.write_text(MODEL_TEMPLATE.format(0, 2))
    run_git("commit", "-qam", "refactor")
    run_git("clone", "-q", "--depth=1", Path.cwd().as_uri(), "../clone")
    Path("data").rename("../clone/data")
    Path("../clone/model.py").symlink_to("src/model.py")
    recipe = (ROOT / "docs/pipelines.md").read_text().partition("run: |\n")[2].partition("\n```")[0]
    environment_overrides = {"GITHUB_BASE_REF": "main", "GITHUB_STEP_SUMMARY": "../summary.md"}
    environment_overrides |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment_overrides |= {
        "PYTHONPATH": str(Path("../clone/src").resolve()),
        "RUNNER_TEMP": "..",
    }
    script = recipe.replace("--seed {seed}", "{seed}")
    subprocess.run(
        ["bash", "-ec", script], cwd="../clone", env=os.environ | environment_overrides, check=True
    )
    assert "Passed --require no-harm" in Path("../summary.md").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"git": "nowhere"}, "no revision 'nowhere'"),
        ({"git": "--all"}, "no revision '--all'"),
        ({"command": None}, "or --command for both"),
        ({"command": "echo {seed} {a.b}", "space": {"a.b": [1, 2]}}, "specify another metric"),
        ({"test": None, "validation": "loss"}, "requires --test"),
        ({"require": "safe"}, "unknown requirement"),
    ],
)
def test_invalid_gate_options_are_rejected(repository_model_path, options, message):
    merged_options = {
        "git": "main",
        "command": "echo {seed}",
        "test": "loss",
        "better": "lower",
    } | options
    with pytest.raises(sb.BadInput, match=message):
        sb.versus(**merged_options)
    assert not run_git("status", "--porcelain")


def test_values_are_passed_verbatim_and_each_arm_has_separate_space(write_file):
    write_file("echo.py", "import sys\nprint(sys.argv[2:], 'v=1', f't={int(sys.argv[1]) % 3}')")
    command_prefix = f"{PYTHON_COMMAND} echo.py {{seed}} {{lr}} ${{hydra.job}}"
    arguments = [
        f"--baseline={command_prefix} {{model.tag}}",
        f"--idea={command_prefix} {{rate}}",
        "--better=lower",
    ]
    arguments += ["--baseline-space=model.tag=007,1.10", "--idea-space=rate=1e-3,1"]
    run_cli_in_process(
        "versus", *arguments, "--space=lr=0.10", "--validation=v", "--test=t", "--seeds=2"
    )
    artifact_store = sb.Registry().store.files
    outputs = {
        artifact_store.read_file(run, "stdout.txt").decode()
        for run in search_mlflow_runs("stagebench-trainings")
    }
    assert {line.partition("]")[0] for line in outputs} == {
        f"['0.10', '${{hydra.job}}', '{expected_value}'"
        for expected_value in ("007", "1.10", "1e-3", "1")
    }


def test_scores_are_read_from_script_mlflow_run(write_file):
    script_source = """
        import sys, mlflow
        with mlflow.start_run():
            mlflow.log_metric("test/acc", 0, step=0)
            mlflow.log_metrics({"test/acc": int(sys.argv[1]) + 5, "flops": 7}, step=1)
    """
    write_file("logs.py", script_source)
    command = f"{PYTHON_COMMAND} logs.py {{seed}}"
    study = sb.versus("echo test/acc={seed}", command, test="test/acc", better="higher", seeds=2)
    assert (study.record.bench_report.idea.per_seed, study.record.notes.metric.name) == (
        [5, 6],
        "acc",
    )
    assert set(sb.Registry().trainings(arm="idea").flops) == {7}


HANGING_SCRIPT = """
    import json, os, random, sys, time
    from helper import GAIN
    seed, gain = int(sys.argv[1]), GAIN * int(sys.argv[2])
    while seed == 7 and gain:
        open("waiting", "w").close()
        time.sleep(1)
    print(json.dumps({"validation": 0, "test": random.Random(seed).random() + gain}))
"""


def test_list_shows_resume_command_after_sigkill_and_changed_code_is_retrained(write_file):
    write_file("train.py", HANGING_SCRIPT)
    helper_path = write_file("helper.py", "GAIN = 5")
    arm_arguments = [
        f"--{arm}={PYTHON_COMMAND} train.py {{seed}} {index}"
        for index, arm in enumerate(("baseline", "idea"))
    ]
    with subprocess.Popen(
        [*STAGEBENCH, "versus", *arm_arguments, "--better=higher", "--seeds=8"]
    ) as study_process:
        wait_until(Path("waiting").exists)
        wait_until(lambda: len(search_mlflow_runs("stagebench-trainings")) == 15)
        assert "running: idea" in run_cli_in_process("list")
        study_process.kill()
    list_output = run_cli_in_process("list")
    assert "stopped: idea on versus" in list_output
    helper_path.write_text("GAIN = 0.0")
    report = parse_strict_json(
        run_cli_in_process(
            *shlex.split(re.search("to resume: stagebench (.*)", list_output)[1]), "--json"
        )
    )
    assert (report["bench_report"]["comparison"]["p_value"], report["cost"]["reused"]) == (1, 0)
    assert report["study_id"][:8] in list_output
    assert "stopped" not in run_cli_in_process("list")


def test_function_with_changed_helper_is_not_reused():
    def make_arm(gain):
        def compute_score(seed):
            return seed + gain + (seed == 5 and gain and 1 / 0)

        return lambda config, seed: (0, compute_score(seed))

    with pytest.raises(sb.Failure) as exception_info:
        sb.versus(make_arm(0), make_arm(3), better="lower", seeds=8, quiet=True)
    study_id = re.search(r"--resume (\w+)", str(exception_info.value))[1]
    study = sb.versus(
        make_arm(0), make_arm(0), better="lower", seeds=8, resume=study_id, quiet=True
    )
    assert (study.comparison.effect, study.record.cost.reused) == (0, 8)


@pytest.mark.parametrize("input_type", ["file", "mapped file", "variable", "program", "database"])
def test_function_with_changed_input_is_not_reused(input_type, write_file, monkeypatch):
    def set_gain(gain):
        write_file("gain.txt", str(gain))
        monkeypatch.setenv("GAIN", str(gain))
        with closing(sqlite3.connect("gain.sqlite")) as connection:
            connection.execute(f"PRAGMA user_version = {gain}")

    read_gain = {
        "file": lambda: Path("gain.txt").read_text(),
        "mapped file": lambda: bytes(np.memmap("gain.txt")),
        "variable": lambda: os.getenv("GAIN"),
        "program": lambda: subprocess.check_output(["/bin/cat", "gain.txt"]),
        "database": lambda: next(sqlite3.connect("gain.sqlite").execute("PRAGMA user_version"))[0],
    }[input_type]

    def train_idea(config, seed):
        return 0, seed + float(read_gain()) / (seed != 5 or Path("fixed").exists())

    set_gain(3)
    options = {"better": "lower", "seeds": 8, "workers": 1, "quiet": True}
    with pytest.raises(sb.Failure) as exception_info:
        sb.versus(lambda config, seed: (0, seed), train_idea, **options)
    study_id = re.search(r"--resume (\w+)", str(exception_info.value))[1]
    set_gain(1)
    write_file("fixed", "")
    study = sb.versus(lambda config, seed: (0, seed), train_idea, resume=study_id, **options)
    assert (study.comparison.effect, study.record.cost.reused) == (1, 8)


def test_function_can_call_cached_helper():
    @functools.cache
    def compute_triangular_number(term_count):
        return term_count and term_count + compute_triangular_number(term_count - 1)

    arms = (
        (lambda config, seed: (0, seed)),
        (lambda config, seed: (0, seed + compute_triangular_number(3))),
    )
    assert sb.versus(*arms, better="lower", seeds=2, quiet=True).comparison.effect == 6


def test_shared_checkpoint_file_is_rejected_with_concurrent_workers(write_file):
    write_file(
        "save.py",
        "import sys\nopen('best', 'w').write(sys.argv[1])\nprint('t=0' + open('best').read())",
    )
    options = {
        "command": f"{PYTHON_COMMAND} save.py {{seed}}",
        "test": "t",
        "better": "lower",
        "seeds": 4,
    }
    with pytest.raises(sb.Failure, match="best and reads it back"):
        sb.versus(**options, workers=2, quiet=True)
    assert sb.versus(**options, workers=1).record.bench_report.idea.per_seed == [0, 1, 2, 3]
