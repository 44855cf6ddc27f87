"""Tests of interrupted studies, and of concurrent studies that share a store."""

import os
import re
import resource
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

import faults
import stagebench as sb
from support import (
    STAGEBENCH,
    assert_store_consistent,
    get_report_numbers,
    parse_strict_json,
    run_cli,
    search_mlflow_runs,
    wait_until,
)


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    return faults.run_timed(faults.STUDY_COMMAND, tmp_path_factory.mktemp("whole"))


@pytest.fixture
def study_launcher():
    processes = []

    def start_study(command=faults.STUDY_COMMAND):
        pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        # A background job ignores SIGINT, and the subprocess would inherit SIG_IGN.
        restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        processes.append(
            subprocess.Popen(command, text=True, preexec_fn=restore_sigint, **pipe_options)
        )
        return processes[-1]

    yield start_study
    for process in processes:
        process.kill()
        process.communicate()


def count_finished_trainings():
    return len(search_mlflow_runs("stagebench-trainings", where="attributes.status = 'FINISHED'"))


def count_weight_files():
    return len(list(Path().glob("mlruns/*/*/artifacts/weights.safetensors")))


@pytest.mark.parametrize(
    "kill_condition",
    [
        pytest.param(lambda: any(Path().glob("*.building*")), marks=pytest.mark.slow),
        pytest.param(lambda: count_weight_files() > 3, marks=pytest.mark.slow),
        lambda: count_weight_files() > 16,
    ],
    ids=["building the store", "tuning", "confirming"],
)
def test_study_resumes_after_sigkill(kill_condition, uninterrupted_run, study_launcher, tmp_path):
    study_process = study_launcher()
    wait_until(kill_condition)
    worker_processes = psutil.Process(study_process.pid).children(recursive=True)
    study_process.kill()
    study_process.wait()
    assert worker_processes
    wait_until(lambda: not any(map(faults.is_alive, worker_processes)))
    finished_count = count_finished_trainings() if Path("mlflow.db").exists() else 0
    faults.check_rerun(tmp_path, finished_count, parse_strict_json(uninterrupted_run.output))
    assert len(search_mlflow_runs("stagebench")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_study_cleanly(signal_number, uninterrupted_run, study_launcher, tmp_path):
    study_process = study_launcher()
    wait_until(count_weight_files)
    study_process.send_signal(signal_number)
    assert "run the same command to resume" in study_process.communicate()[1]
    assert_store_consistent()
    faults.check_rerun(
        tmp_path, count_finished_trainings(), parse_strict_json(uninterrupted_run.output)
    )


@pytest.mark.slow
def test_killed_worker_is_replaced(uninterrupted_run, study_launcher):
    study_process = study_launcher()
    assert "tuning" in study_process.stderr.readline()
    for worker_process in psutil.Process(study_process.pid).children()[0].children(recursive=True):
        worker_process.kill()
    assert get_report_numbers(
        parse_strict_json(study_process.communicate()[0])
    ) == get_report_numbers(parse_strict_json(uninterrupted_run.output))


@pytest.mark.slow
def test_study_resumes_after_disk_full_error(uninterrupted_run, tmp_path):
    sb.versus(*[lambda config, seed: (seed, seed)] * 2, better="lower", seeds=2, quiet=True)
    max_file_bytes = Path("mlflow.db").stat().st_size + 60_000

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    stderr = run_cli(*faults.STUDY_COMMAND[3:], code=1, preexec_fn=limit_file_size).stderr
    assert "cannot be used" in stderr
    assert "Traceback" not in stderr
    finished_count, report = (
        count_finished_trainings() - 4,
        parse_strict_json(run_cli(*faults.STUDY_COMMAND[3:]).stdout),
    )
    assert get_report_numbers(report) == get_report_numbers(
        parse_strict_json(uninterrupted_run.output)
    )
    assert report["cost"]["reused"] == finished_count > 0
    assert_store_consistent()


def test_time_limit_stops_study():
    stderr = run_cli("run", "placebo", "--epochs=5000", "--time-limit=3", code=1).stderr
    assert "time limit was reached" in stderr
    assert "Increase --time-limit" in stderr
    assert {run.info.status for run in search_mlflow_runs("stagebench")} <= {"KILLED"}


@pytest.mark.slow
def test_run_of_live_process_is_not_marked_stale(study_launcher):
    slow_study_process = study_launcher(
        [*STAGEBENCH, "run", "placebo", "--epochs=5000", "--workers=1"]
    )
    wait_until(lambda: any(Path().glob("mlruns/stagebench/*/artifacts/plan.json")))
    arms = [lambda config, seed: (seed, seed)] * 2
    sb.versus(*arms, better="lower", seeds=2, quiet=True)
    assert len(search_mlflow_runs(where="attributes.status = 'RUNNING'")) == 1
    slow_study_process.kill()
    sb.versus(*arms, better="lower", seeds=2, quiet=True)
    assert_store_consistent()


@pytest.mark.slow
def test_concurrent_studies_initialize_new_store(five_studies, study_launcher):
    ideas = ["realnvp", "placebo", "weight_ema", "delta_prediction"]
    study_processes = [
        study_launcher([*STAGEBENCH, "run", idea, "--preset=quick", "--json"]) for idea in ideas
    ]
    for idea, study_process in zip(ideas, study_processes, strict=True):
        stdout, stderr = study_process.communicate()
        assert study_process.returncode == 0, stderr
        assert get_report_numbers(parse_strict_json(stdout)) == get_report_numbers(
            sb.Registry(five_studies).study(idea).report
        )
    assert_store_consistent()


def test_worker_count_follows_cpu_affinity():
    script_source = (
        "from stagebench.execution.local import LocalExecutor, WorkerEnvironment; "
        "print(LocalExecutor(None, WorkerEnvironment()).worker_count)"
    )
    pin_to_one_core = partial(os.sched_setaffinity, 0, [min(os.sched_getaffinity(0))])
    assert (
        subprocess.check_output([sys.executable, "-c", script_source], preexec_fn=pin_to_one_core)
        == b"1\n"
    )


def test_idea_crash_reports_source_line_and_other_idea_finishes(write_file):
    idea_source = """
        from stagebench import Idea
        class Late(Idea):
            def averaging(self, step, config):
                return 1 / (20 - step)
    """
    stderr = run_cli(
        "run", write_file("late.py", idea_source), "placebo", "--preset=quick", code=1
    ).stderr
    assert "late.py, line 4: ZeroDivisionError" in stderr
    assert "return 1 / (20 - step)" in stderr
    assert re.search(r"the idea at seed \d+ \(lr=0.01, epochs=4, .*\) failed", stderr)
    assert "same command" not in stderr
    assert list(sb.Registry().studies().idea) == ["placebo"]
    assert_store_consistent()


def test_time_limit_applies_to_preparation(write_file):
    slow_idea_path = write_file("slow.py", "import time\ntime.sleep(600)")
    with pytest.raises(sb.Failure, match="while the study was being prepared"):
        sb.run(slow_idea_path, time_limit="0.02m", quiet=True)
    assert not Path("mlflow.db").exists()


def test_worker_crash_error_identifies_training(write_file):
    idea_source = """
        import os
        from stagebench import Idea
        class Deadly(Idea):
            def after_epoch(self, model, scores, config):
                if self._seed == 1:
                    os._exit(1)
    """
    with pytest.raises(
        sb.Failure, match=r"idea at seed 1 \(lr=0.01, .*worker died"
    ) as exception_info:
        sb.run(
            write_file("deadly.py", idea_source), space={"lr": 0.01}, steps=3, seeds=2, quiet=True
        )
    assert "same command" not in str(exception_info.value)


def test_failing_measure_does_not_prevent_verdict(write_file):
    idea_source = """
        from stagebench import Idea
        class Picky(Idea):
            streams = "own"
            def measure(self, model, batch, config):
                return {"inverse": 1 / (self._seed - 2)}
    """
    report = sb.run(write_file("picky.py", idea_source), preset="quick", quiet=True).report
    (message,) = (
        finding["message"] for finding in report["audit"] if finding["code"] == "measure_failed"
    )
    assert "2 of 16 models, first on the baseline at seed 2" in message
    assert "picky.py, line 5: ZeroDivisionError" in message
    assert report["bench_report"]["mechanism_signature"]["inverse"] == pytest.approx(0.25)


@pytest.mark.slow
def test_budget_holds_across_sigkill(study_launcher, write_file):
    write_file(
        "train.sh",
        """
        echo "$@" >> calls.log
        while [ "$3" = 2 ] && [ -p pause ]; do sleep 0.1; done
        echo "loss=$(echo "$@" | cksum | cut -c2-4) test=$(echo test "$@" | cksum | cut -c2-4)"
        """,
    )
    arguments = ["versus", "--budget=40", "--better=lower", "--space=lr=0.001,0.01,0.1", "--json"]
    arguments += ["--baseline=sh train.sh a {lr} {seed}", "--idea=sh train.sh b {lr} {seed}"]
    arguments += ["--validation=loss", "--test=test"]
    os.mkfifo("pause")
    study_process = study_launcher([*STAGEBENCH, *arguments])
    calls_path = Path("calls.log")
    wait_until(lambda: calls_path.exists() and " 2\n" in calls_path.read_text())
    study_process.kill()
    study_process.wait()
    Path("pause").unlink()
    (study_run,) = search_mlflow_runs("stagebench")
    resume_option = f"--resume={study_run.info.run_id}"
    resumed_report = parse_strict_json(run_cli(*arguments, resume_option).stdout)
    assert resumed_report["cost"]["reused"] > 0
    assert 30 < len(set(calls_path.read_text().splitlines())) <= 40
    expected_report = parse_strict_json(run_cli(*arguments, "--tracking-uri=other.db").stdout)
    assert get_report_numbers(resumed_report) == get_report_numbers(expected_report)
