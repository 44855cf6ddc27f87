import os
import shutil
import sqlite3
import textwrap
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from filelock import FileLock
from hypothesis import settings

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# Match the workers' MKL_CBWR, since a test may use torch before the engine sets the variable.
os.environ["MKL_CBWR"] = "AUTO,STRICT"
for variable_name in ("MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_NAME"):
    os.environ.pop(variable_name, None)
if os.environ.get("PYTEST_XDIST_WORKER") and hasattr(os, "sched_setaffinity"):
    # With affinity to one core, each study starts one worker, which avoids duplicate compilation.
    core_ids = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [core_ids[int(os.environ["PYTEST_XDIST_WORKER"][2:]) % len(core_ids)]])
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    """Unset `PYTEST_CURRENT_TEST`, which would make each test's studies import torch again."""
    del os.environ["PYTEST_CURRENT_TEST"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Report a skip as a failure in CI, so that a missing program cannot disable a test."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"CI runs every test: {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def migrated_store_template(tmp_path_factory):
    """Run MLflow's migrations (1 s) once, and copy the migrated database into each new store."""
    if not find_spec("mlflow"):  # the engine's tests do not need MLflow
        return
    from mlflow import MlflowClient
    from sqlalchemy import Engine, event

    template_path = tmp_path_factory.mktemp("tables") / "empty.db"
    MlflowClient(f"sqlite:///{template_path}").search_experiments()
    with closing(sqlite3.connect(template_path, isolation_level=None)) as connection:
        connection.execute("DELETE FROM experiments")

    @event.listens_for(Engine, "do_connect")
    def copy_tables(dialect, connection_record, connect_arguments, connect_options):
        database_path = Path(connect_arguments[0]) if dialect.name == "sqlite" else Path()
        if ".building-" in database_path.name and not database_path.exists():
            shutil.copy(template_path, database_path)


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes a file in the test's directory and returns its path."""

    def write_dedented_text(relative_path, content):
        path = tmp_path / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(content).lstrip("\n"))
        return path

    return write_dedented_text


@pytest.fixture(scope="session")
def five_studies(tmp_path_factory):
    """Run `FIVE_IDEAS` once per session, and return the path of the shared database."""
    import stagebench as sb
    from support import FIVE_IDEAS

    base_directory = tmp_path_factory.getbasetemp()
    database_path = (
        base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
    ) / "populated_store/mlflow.db"
    with FileLock(database_path.parent.with_suffix(".lock")):
        if not database_path.exists():
            sb.run(FIVE_IDEAS, preset="quick", tracking_uri=database_path, workers=2, quiet=True)
    return database_path


@pytest.fixture
def populated_store(five_studies, tmp_path):
    """Copy the store of five quick studies to `tmp_path`, and return the database path."""
    shutil.copytree(five_studies.parent, tmp_path, dirs_exist_ok=True)
    return tmp_path / "mlflow.db"


@pytest.fixture
def launch_process():
    """Return a function that starts a program, whose process tree is killed after the test."""
    from servers import kill_process_tree

    processes = []

    def start_process(*command, **options):
        processes.append(psutil.Popen([*map(str, command)], text=True, **options))
        return processes[-1]

    yield start_process
    for process in processes:
        kill_process_tree(process)
