"""Stored trainings are revalidated before reuse, since no tracer records every read."""

import os
import random
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import stagebench as sb
from stagebench.cache import revalidation
from stagebench.cache.files import compute_inputs_digest
from support import parse_strict_json, run_cli_in_process

OPTIONS = {"better": "lower", "seeds": 6, "workers": 1, "quiet": True}


def set_untraced_score_level(score_level, directory=Path()):
    """Write `score_level` to an SQLite file, which C code reads without being traced."""
    with closing(sqlite3.connect(directory / "level")) as database:
        database.execute(f"PRAGMA user_version = {score_level}")


def make_arm(score_offset, *, is_random=False, failing_seed=None):
    def train_arm(config, seed):
        if seed == failing_seed and not os.access("fixed", os.F_OK):
            raise RuntimeError(f"the training failed at seed {seed}")
        score_level = next(sqlite3.connect("level").execute("PRAGMA user_version"))[0]
        noise = random.Random(None if is_random else f"{score_offset} {seed}").random()
        return noise, score_level + score_offset + noise

    return train_arm


def get_training_counts(study):
    cost = study.record.cost
    return cost.trained, cost.reused, cost.revalidated


def get_audit_codes(study):
    return [finding.code for finding in study.record.audit]


@pytest.fixture(autouse=True)
def initial_score_level():
    set_untraced_score_level(100)


def test_baseline_is_reused_until_an_untraced_change():
    first_study = sb.versus(make_arm(0), make_arm(1), **OPTIONS)
    assert get_training_counts(first_study) == (12, 0, 0)
    assert get_training_counts(sb.versus(make_arm(0), make_arm(2), **OPTIONS)) == (6, 6, 1)

    set_untraced_score_level(0)
    changed_study = sb.versus(make_arm(0), make_arm(3), **OPTIONS)
    assert (changed_study.comparison.practical_verdict, get_training_counts(changed_study)) == (
        "harms",
        (12, 0, 2),
    )
    later_study = sb.versus(make_arm(0), make_arm(4), **OPTIONS)
    assert (later_study.comparison.practical_verdict, get_training_counts(later_study)) == (
        "harms",
        (6, 6, 1),
    )
    assert sb.judge(first_study.id).comparison == first_study.comparison


def test_revalidation_of_tuning_training_detects_test_score_change():
    options = OPTIONS | {"space": {"width": [1, 2]}}
    sb.versus(make_arm(0), make_arm(1), **options)
    set_untraced_score_level(0)
    changed_study = sb.versus(make_arm(0), make_arm(2), **options)
    assert (changed_study.comparison.practical_verdict, changed_study.record.cost.reused) == (
        "harms",
        0,
    )


def test_nondeterministic_code_is_reused_only_with_declared_inputs():
    def run_versus(score_offset, **options):
        return sb.versus(make_arm(0, is_random=True), make_arm(score_offset), **OPTIONS, **options)

    run_versus(1)
    revalidating_study = run_versus(2)
    assert get_training_counts(revalidating_study) == (12, 0, 2)
    assert "--inputs" in revalidating_study.record.audit[-1].message
    assert run_versus(3, dry_run=True).reused == 0
    subsequent_study = run_versus(3)
    assert (get_training_counts(subsequent_study), get_audit_codes(subsequent_study)[-1]) == (
        (12, 0, 0),
        "nondeterministic",
    )

    assert get_training_counts(run_versus(4, inputs="level")) == (12, 0, 0)
    declared_inputs_study = run_versus(5, inputs="level")
    assert get_training_counts(declared_inputs_study) == (6, 6, 2)
    assert "reused untested" in declared_inputs_study.record.audit[-1].message
    set_untraced_score_level(0)
    assert get_training_counts(run_versus(6, inputs="level")) == (12, 0, 0)


def create_failed_study(*arms):
    """Run `arms` until a training fails, disable the fault, and return the study ID."""
    with pytest.raises(sb.Failure) as exception_info:
        sb.versus(*arms, **OPTIONS)
    Path("fixed").touch()
    return re.search(r"--resume (\w+)", str(exception_info.value))[1]


def test_resumed_study_reuses_nondeterministic_trainings():
    arms = make_arm(0, is_random=True), make_arm(1, is_random=True, failing_seed=5)
    resumed_study = sb.versus(*arms, resume=create_failed_study(*arms), **OPTIONS)
    assert get_training_counts(resumed_study) == (1, 11, 4)


def test_resumed_study_retrains_after_an_untraced_change():
    arms = make_arm(0), make_arm(1, failing_seed=5)
    study_id = create_failed_study(*arms)
    set_untraced_score_level(0)
    resumed_study = sb.versus(*arms, resume=study_id, **OPTIONS)
    assert (resumed_study.id, get_training_counts(resumed_study)) == (study_id, (12, 0, 4))
    assert sb.judge(study_id).record.bench_report.idea.mean < 2


def test_resumed_study_skips_revalidation_of_slow_training(monkeypatch):
    monkeypatch.setattr(revalidation, "MAX_RESUME_REVALIDATION_SECONDS", 0)
    arms = make_arm(0), make_arm(1, failing_seed=5)
    resumed_study = sb.versus(*arms, resume=create_failed_study(*arms), **OPTIONS)
    assert get_training_counts(resumed_study) == (1, 11, 0)


def test_undecided_study_verdict_is_unchanged_by_stale_trainings():
    def run_ladder(max_seeds):
        options = OPTIONS | {"seeds": None, "max_seeds": max_seeds, "across": {"width": [1, 2]}}
        return sb.versus(make_arm(0), make_arm(1e-9), **options).studies[0]

    undecided_study = run_ladder(8)
    set_untraced_score_level(0)
    assert run_ladder(16).id != undecided_study.id
    assert sb.judge(undecided_study.id).comparison == undecided_study.comparison


def test_each_study_of_a_ladder_is_revalidated():
    def train_idea(config, seed):
        validation_score, test_score = make_arm(0)(config, seed)
        return validation_score, test_score if config["width"] == 2 else 50 + validation_score

    def run_ladder():
        def train_baseline(config, seed):
            return 0, 10 + random.Random(seed).random()

        ladder = sb.versus(train_baseline, train_idea, across={"width": [1, 2]}, **OPTIONS)
        return [study.record.bench_report.idea.mean // 10 for study in ladder.studies]

    assert run_ladder() == [5, 10]
    set_untraced_score_level(0)
    assert run_ladder() == [5, 0]


GATE_SCRIPTS = {
    "a database": (
        "import sqlite3\n"
        "level = next(sqlite3.connect('../level').execute('PRAGMA user_version'))[0]",
        "{python} train.py {{seed}}",
    ),
    "a shell wrapper": ("level = float(sys.argv[2])", "sh run.sh {{seed}}"),
}


@pytest.mark.parametrize("data_source", GATE_SCRIPTS)
def test_gate_detects_regression_despite_changed_data(data_source, write_file, monkeypatch):
    level_statement, command_template = GATE_SCRIPTS[data_source]
    score_statement = "print('loss=', 1.0 * level + random.Random(sys.argv[1]).random() / 10)"
    script_path = write_file(
        "repo/train.py", f"import random, sys\n{level_statement}\n{score_statement}"
    )
    write_file("repo/run.sh", f"{sys.executable} train.py $1 $(cat ../level.txt)")
    monkeypatch.chdir("repo")
    git_identity_options = "-c user.name=test -c user.email=test@example.invalid"
    subprocess.run(
        f"git init -q; git add .; git {git_identity_options} commit -qm a", shell=True, check=True
    )

    def run_gate(score_level):
        set_untraced_score_level(score_level, Path(".."))
        write_file("level.txt", str(score_level))
        return sb.versus(
            git="HEAD",
            command=command_template.format(python=sys.executable),
            test="loss",
            require="no-harm",
            tracking_uri="../mlflow.db",
            **OPTIONS,
        ).record

    assert run_gate(2).requirement.met
    script_path.write_text(script_path.read_text().replace("1.0 *", "1.5 *"))
    for _ in range(2):
        regression_report = run_gate(1)
        assert (regression_report.practical_verdict, regression_report.requirement.met) == (
            "harms",
            False,
        )


def test_idea_is_retrained_after_change_to_file_read_by_pyarrow(write_file):
    source = """
        import pyarrow.csv, torch
        from stagebench import Idea

        class TableSchedule(Idea):
            track = "diabetes"

            def schedule(self, optimizer, steps, config):
                factors = pyarrow.csv.read_csv("schedule.csv")["factor"].to_pylist()
                return torch.optim.lr_scheduler.LambdaLR(optimizer, factors.__getitem__)
    """
    arguments = (
        write_file("table.py", source),
        "--steps=20",
        "--seeds=2",
        "--space=lr=0.01",
        "--json",
    )

    def run_with_late_factor(lr_factor):
        write_file("schedule.csv", "\n".join(["factor", *["1.0"] * 5, *[str(lr_factor)] * 16]))
        return parse_strict_json(run_cli_in_process("run", *arguments, "--engine=plain"))

    assert run_with_late_factor(0.0)["bench_report"]["comparison"]["effect"] != 0
    report = run_with_late_factor(1.0)
    assert report["bench_report"]["comparison"]["effect"] == 0
    assert [report["cost"][count_name] for count_name in ("trained", "reused", "revalidated")] == [
        2,
        2,
        3,
    ]


def test_declared_directory_covers_hidden_and_linked_files(write_file):
    write_file("data/.hidden", "1")
    linked_file = write_file("elsewhere/rows.csv", "1")
    Path("data/link").symlink_to(linked_file.parent)
    Path("data/cycle").symlink_to(Path("data").resolve())
    digests = [compute_inputs_digest(["data"]), compute_inputs_digest(["data/"])]
    for path in ("data/.hidden", linked_file, "data/new"):
        write_file(path, "2")
        digests.append(compute_inputs_digest(["data"]))
    assert (digests[0] == digests[1], len(set(digests))) == (True, 4)


def test_declared_database_covers_its_write_ahead_log():
    with closing(sqlite3.connect("level")) as database:
        database.execute("PRAGMA journal_mode = WAL")
        digest_before = compute_inputs_digest(["level"])
        database.execute("PRAGMA user_version = 7")
        assert compute_inputs_digest(["level"]) != digest_before


def test_missing_input_is_rejected_before_store_is_created():
    with pytest.raises(sb.BadInput, match="--inputs nowhere cannot be read: No such file"):
        sb.versus(make_arm(0), make_arm(1), inputs=["nowhere"], **OPTIONS)
    assert not Path("mlflow.db").exists()
