"""Time reads of a store of 500 studies and 20,000 trainings, persisted in DIRECTORY if given.

python benchmarks/large_store.py [DIRECTORY]
"""

import shlex
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from subprocess import PIPE
from typing import Any
from urllib.request import urlopen

from stagebench import Registry
from stagebench.records.base import Params
from stagebench.records.plan import Plan
from stagebench.records.training import Result
from stagebench.storage import studies, trainings, verdicts
from stagebench.storage.address import Address
from stagebench.storage.store import Store
from timing import STAGEBENCH, TimedRun, print_header, print_row, run_timed


def run_command(arguments: str, directory: str, label: str | None = None) -> TimedRun:
    timed_run = run_timed([*STAGEBENCH, *shlex.split(arguments)], directory)
    if label:
        print_row(label, f"{timed_run.seconds:.2f} s", f"{timed_run.megabytes:,.0f} MB")
    return timed_run


def populate_store(directory: str) -> None:
    """Run one real study, then write 499 copies of the report, each with 40 stub trainings."""
    run_command("run realnvp --preset reference", directory)
    database_path = Path(directory, "mlflow.db")
    real_study = Registry(database_path).study("realnvp")
    store = Store(Address.from_location(database_path), writing=True)
    plan = real_study.read_record(studies.PLAN, Plan)
    stub_result = Result({"mse": 1.0}, {"train_loss": [(1, 1.0)], "validation_mse": [(1, 1.0)]})
    for i in range(499):
        copied_plan = plan.model_copy(update={"salt": uuid.uuid4().hex})
        study = studies.begin_study(store, f"idea_{i}", plan.track, {}, None)
        for seed in range(40):
            config: Params = {"lr": 0.01, "epochs": 12, "batch_size": 64, "hidden": 32, "K": 4}
            trainings.write_training(
                store,
                copied_plan,
                study.id,
                copied_plan.create_spec("idea", "confirm", config, seed),
                stub_result,
            )
        report: dict[str, Any] = real_study.report | {"study_id": study.id}
        report["bench_report"]["protocol_notes"]["idea"] = f"idea_{i}"
        verdicts.publish_verdict(study, real_study.record.model_validate(report), {})


def time_reads(directory: str) -> None:
    run_command("judge realnvp", directory, "`judge`")
    assert run_command("list", directory, "`list` there").output.count("dynamics") == 500
    run_command("report -o board.html", directory, "`report` there, as HTML")
    with subprocess.Popen(
        [*STAGEBENCH, "ui", "--port=0"], cwd=directory, stdout=PIPE, text=True
    ) as ui_process:
        assert ui_process.stdout
        url = ui_process.stdout.readline().strip()
        start_time = time.perf_counter()
        assert urlopen(url).read().count(b'class="study"') == 500
        print_row(
            "The live leaderboard's first page there",
            f"{time.perf_counter() - start_time:.2f} s",
            "",
        )
        ui_process.terminate()
    count_script = "import stagebench; assert len(stagebench.Registry().trainings()) == 20_000"
    dataframe_run = run_timed([sys.executable, "-c", count_script], directory)
    print_row(
        "`Registry().trainings()` there",
        f"{dataframe_run.seconds:.2f} s",
        f"{dataframe_run.megabytes:,.0f} MB",
    )
    run_command("run realnvp --preset reference", directory, "A study that is in that store")


def main(output_directory: str = "") -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = output_directory or temporary_directory
        if not Path(directory, "mlflow.db").exists():
            populate_store(directory)
        print_header("Operation", "Whole process", "Memory")
        time_reads(directory)


if __name__ == "__main__":
    main(*sys.argv[1:])
