"""Helpers for tests that use stagebench through its external interfaces."""

import contextlib
import io
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

from mlflow import MlflowClient

from stagebench.cli import app
from stagebench.storage.address import Address

ROOT = Path(__file__).parents[1]
FIVE_IDEAS = ["realnvp", "delta_prediction", "placebo", "weight_ema", "residual_shield"]
STAGEBENCH = [sys.executable, "-m", "stagebench"]


def run_cli(*arguments, code=0, **options):
    """Run the command line in a subprocess, and assert that the exit status is `code`."""
    process = subprocess.run(
        [*STAGEBENCH, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert process.returncode == code, process.stderr
    return process


def run_cli_in_process(*arguments):
    """Run a CLI command without a subprocess and return stdout. Exceptions propagate."""
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        app([*map(str, arguments)], standalone_mode=False)
    return stdout.getvalue()


def parse_strict_json(json_text):
    def reject_constant(constant):
        raise ValueError(f"invalid JSON constant: {constant}")

    return json.loads(json_text, parse_constant=reject_constant)


def create_mlflow_client(uri="mlflow.db"):
    return MlflowClient(Address.from_location(uri).uri)


def search_mlflow_runs(experiment=None, uri="mlflow.db", where=""):
    """Return the runs that match the filter `where`, through the MLflow client."""
    experiment_ids = [
        candidate_experiment.experiment_id
        for candidate_experiment in create_mlflow_client(uri).search_experiments()
        if experiment in (None, candidate_experiment.name)
    ]
    return create_mlflow_client(uri).search_runs(experiment_ids, where, max_results=50_000)


def assert_store_consistent(uri="mlflow.db"):
    """Assert that no run is still running and that no training is stored twice."""
    assert not search_mlflow_runs(uri=uri, where="attributes.status = 'RUNNING'")
    training_keys = [
        run.data.tags["key"] for run in search_mlflow_runs("stagebench-trainings", uri)
    ]
    assert len(training_keys) == len(set(training_keys))


def get_report_numbers(report):
    """Return the report sections that must not depend on the host, time or execution mode."""
    bench_report = report["bench_report"]
    return [bench_report[key] for key in ("baseline", "idea", "comparison")]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (condition_value := condition()):
        assert time.monotonic() < deadline, f"condition is still false after timeout={timeout} s"
        time.sleep(0.05)
    return condition_value


def is_port_listening(port):
    with socket.socket() as client_socket:
        return client_socket.connect_ex(("127.0.0.1", port)) == 0
