"""Kill a study at random times, rerun it, and check that no training is lost or repeated.

python benchmarks/faults.py [KILLS]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from stagebench.storage import trainings
from stagebench.storage.address import Address
from stagebench.storage.store import Store
from timing import STAGEBENCH, print_header, print_row, run_timed

STUDY_COMMAND = [*STAGEBENCH, "run", "realnvp", "--preset", "quick", "--json"]


def kill_study_after(delay_seconds: float, directory: Path) -> int:
    """SIGKILL a study, wait for its workers to exit, and return its finished training count."""
    devnull = subprocess.DEVNULL
    with subprocess.Popen(
        STUDY_COMMAND, cwd=directory, stdout=devnull, stderr=devnull
    ) as study_process:
        time.sleep(delay_seconds)
        worker_processes = psutil.Process(study_process.pid).children(recursive=True)
        study_process.kill()
    deadline = time.monotonic() + 30
    while any(map(is_alive, worker_processes)):
        assert time.monotonic() < deadline, "a worker is still alive 30 s after SIGKILL"
        time.sleep(0.05)
    address = Address.from_location(directory / "mlflow.db")
    return len(list(trainings.search_finished_runs(Store(address)))) if address.exists else 0


def check_rerun(directory: Path, finished_count: int, expected_report: dict[str, Any]) -> None:
    report = json.loads(run_timed(STUDY_COMMAND, directory).output)
    for section_name in ("baseline", "idea", "comparison", "mechanism_signature"):
        assert report["bench_report"][section_name] == expected_report["bench_report"][section_name]
    assert report["cost"]["trained"] == expected_report["cost"]["trained"] - finished_count
    store = Store(Address.from_location(directory / "mlflow.db"))
    training_keys = [
        run.data.tags["key"]
        for run in store.search_runs(store.experiments.get_ids("trainings"), "")
    ]
    assert len(training_keys) == len(set(training_keys)) == expected_report["cost"]["trained"]
    experiment_ids = [experiment.experiment_id for experiment in store.experiments.all_experiments]
    assert {run.info.status for run in store.search_runs(experiment_ids, "")} == {"FINISHED"}


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def main(kill_count: int = 30) -> None:
    with tempfile.TemporaryDirectory() as directory:
        uninterrupted_run = run_timed(STUDY_COMMAND, directory)
    rng = random.Random(0)
    print_header("Killed after", "Store", "Trainings finished", "Rerun")
    for delay_seconds in sorted(
        rng.uniform(0.2, 1) * uninterrupted_run.seconds for _ in range(kill_count)
    ):
        with tempfile.TemporaryDirectory() as directory:
            finished_count = kill_study_after(delay_seconds, Path(directory))
            store_state = "built" if Path(directory, "mlflow.db").exists() else "none"
            store_state = "half built" if any(Path(directory).glob("*.building*")) else store_state
            check_rerun(Path(directory), finished_count, json.loads(uninterrupted_run.output))
        print_row(f"{delay_seconds:.2f} s", store_state, finished_count, "the same")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
