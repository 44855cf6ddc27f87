"""Tests against a real MLflow server, PostgreSQL database and Dask cluster on 127.0.0.1."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import stagebench as sb
from servers import kill_process_tree, start_dask_cluster
from stagebench.records import plan
from stagebench.storage import owners
from support import (
    ROOT,
    STAGEBENCH,
    assert_store_consistent,
    find_free_port,
    get_report_numbers,
    is_port_listening,
    parse_strict_json,
    run_cli,
    run_cli_in_process,
    search_mlflow_runs,
    wait_until,
)

POSTGRES_BIN_DIRECTORY = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
STUDY_COMMAND = [*STAGEBENCH, "run", "--preset=quick", "--json"]


@pytest.fixture
def postgres_uri(launch_process):
    if POSTGRES_BIN_DIRECTORY is None:
        pytest.skip("needs Debian's postgresql package")
    port = find_free_port()
    user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        if user:
            shutil.chown(directory, user)
        process_options = {"user": user, "cwd": directory, "stdout": subprocess.DEVNULL}
        subprocess.run(
            [POSTGRES_BIN_DIRECTORY / "initdb", "-N", "-A", "trust", "-U", "team", "data"],
            check=True,
            **process_options,
        )
        server_process = launch_process(
            POSTGRES_BIN_DIRECTORY / "postgres",
            "-F",
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            port,
            "-k",
            directory,
            **process_options,
        )
        readiness_command = [
            POSTGRES_BIN_DIRECTORY / "pg_isready",
            "-q",
            "-h",
            "127.0.0.1",
            "-p",
            str(port),
        ]
        wait_until(lambda: subprocess.run(readiness_command).returncode == 0)
        yield f"postgresql+psycopg2://team@127.0.0.1:{port}/postgres"
        server_process.terminate()


@pytest.mark.slow
def test_study_completes_after_tracking_server_restart(
    postgres_uri, launch_process, five_studies, tmp_path
):
    port = find_free_port()
    uri = f"http://someone:s3cret@127.0.0.1:{port}"

    def start_server():
        server_options = (
            f"--host 127.0.0.1 --port {port} --workers 1 --artifacts-destination served"
        )
        command = sys.executable, "-m", "mlflow", "server", "--backend-store-uri", postgres_uri
        return launch_process(
            *command,
            *server_options.split(),
            env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        )

    server_process = start_server()
    wait_until(lambda: is_port_listening(port))
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    study_process = launch_process(
        *STUDY_COMMAND, "realnvp", env=os.environ | {"MLFLOW_TRACKING_URI": uri}, **pipe_options
    )
    wait_until(lambda: len(list(Path("served").rglob("weights.safetensors"))) > 4)
    kill_process_tree(server_process)
    assert study_process.poll() is None
    start_server()
    stdout, stderr = study_process.communicate()
    assert study_process.returncode == 0, stderr
    report = parse_strict_json(stdout)
    assert get_report_numbers(report) == get_report_numbers(
        sb.Registry(five_studies).study("realnvp").report
    )
    assert_store_consistent(uri)
    assert len(search_mlflow_runs("stagebench-trainings", uri)) == report["cost"]["trained"]
    assert sb.judge(report["study_id"], tracking_uri=uri).report == report
    assert sb.Registry(uri).model("realnvp").flow

    run_cli_in_process("export", "team.zip", "--tracking-uri", uri)
    assert parse_strict_json(run_cli_in_process("import", "team.zip", "--json")) == [report]
    artifact_texts = [
        path.read_bytes().decode(errors="ignore") for path in Path("served").rglob("*.*")
    ]
    outputs = [
        stdout,
        stderr,
        str(search_mlflow_runs(uri=uri)),
        run_cli_in_process("list", "--tracking-uri", uri),
    ]
    assert not any("s3cret" in searched_text for searched_text in artifact_texts + outputs)


@pytest.mark.slow
def test_second_user_of_authenticated_server_needs_separate_experiment(
    launch_process, write_file, monkeypatch
):
    from mlflow.server.auth.client import AuthServiceClient

    def set_credentials(user):
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", user)
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", f"{user}-for-this-test")

    def run_study(seed_count=2):
        def train_arm(auth_config, seed):
            Path("trained").touch()
            return 0, seed

        return sb.versus(
            train_arm, train_arm, better="lower", seeds=seed_count, tracking_uri=uri, quiet=True
        )

    port = find_free_port()
    uri = f"http://127.0.0.1:{port}"
    server_options = f"--app-name basic-auth --host 127.0.0.1 --port {port} --workers 1"
    # Without a cache, the server would rehash the password for each request.
    auth_config = """
        [mlflow]
        default_permission = READ
        database_uri = sqlite:///users.db
        admin_username = admin
        auth_cache_ttl_seconds = 600
    """
    server_environment = {
        "MLFLOW_AUTH_CONFIG_PATH": str(write_file("auth.ini", auth_config)),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_FLASK_SERVER_SECRET_KEY": "for-this-test",
        "MLFLOW_AUTH_ADMIN_PASSWORD": "admin-for-this-test",
    }
    launch_process(
        sys.executable,
        "-m",
        "mlflow",
        "server",
        *server_options.split(),
        env=os.environ | server_environment,
    )
    wait_until(lambda: is_port_listening(port))
    set_credentials("admin")
    for user in ("first", "second"):
        AuthServiceClient(uri).create_user(user, f"{user}-for-this-test")
    set_credentials("first")
    first_user_study = run_study()
    Path("trained").unlink()
    set_credentials("second")
    with pytest.raises(sb.BadInput, match=r"does not permit.*MLFLOW_EXPERIMENT_NAME"):
        run_study()
    assert not Path("trained").exists()
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "second")
    monkeypatch.setattr(plan, "FIRST_PAIRS", 2)  # later seeds are written by other processes
    second_user_study = run_study(seed_count=8)
    assert list(sb.Registry(uri).studies(reruns=True).index) == [
        first_user_study.id,
        second_user_study.id,
    ]
    training_runs = search_mlflow_runs("second-trainings", uri)
    assert [run.info.status for run in training_runs] == ["FINISHED"] * 16
    assert {run.data.tags["stagebench.owner"] for run in training_runs} == {
        owners.get_current_owner()
    }


@pytest.mark.parametrize("scheme", ["http", "postgresql+psycopg2"])
def test_unreachable_tracking_uri_fails_before_training_and_masks_password(scheme):
    process = run_cli(
        "run",
        "realnvp",
        f"--tracking-uri={scheme}://me:s3cret@127.0.0.1:{find_free_port()}/x",
        code=2,
        timeout=60,
    )
    assert "cannot be used" in process.stderr
    assert not any(
        forbidden_text in process.stderr for forbidden_text in ("s3cret", "tuning", "Traceback")
    )


@pytest.mark.slow
def test_job_is_resubmitted_after_worker_loss(launch_process, five_studies, tmp_path):
    distributed = pytest.importorskip("distributed")
    address, worker_processes = start_dask_cluster(launch_process, worker_count=2)
    shutil.copytree(ROOT / "ideas", "custom")
    with distributed.Client(address, timeout=60, set_as_default=False) as dask_client:
        dask_client.wait_for_workers(2)
        study_process = launch_process(
            *STUDY_COMMAND,
            "custom/realnvp.py",
            "--cluster",
            address,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        wait_until(lambda: any(dask_client.processing().values()))
        shutil.rmtree("custom")  # workers must receive the idea's source from the driver
        assert "tuning" in study_process.stderr.readline()
        wait_until(lambda: all(dask_client.processing().values()))
        kill_process_tree(worker_processes[0])
        stdout, stderr = study_process.communicate()
    assert study_process.returncode == 0, stderr
    assert get_report_numbers(parse_strict_json(stdout)) == get_report_numbers(
        sb.Registry(five_studies).study("realnvp").report
    )

    def train_arm(config, seed):
        return 0, seed + os.getpid()

    function_study = sb.versus(
        train_arm, train_arm, better="lower", cluster=address, seeds=2, quiet=True
    )
    training_process = psutil.Process(int(function_study.record.bench_report.idea.per_seed[0]))
    assert worker_processes[1].pid in [parent.pid for parent in training_process.parents()]
    assert_store_consistent()


def test_unreachable_cluster_is_rejected():
    pytest.importorskip("distributed")
    with pytest.raises(sb.BadInput, match="no Dask scheduler answers"):
        sb.run("placebo", cluster=f"tcp://127.0.0.1:{find_free_port()}")


def test_cluster_without_workers_prints_waiting_message(launch_process):
    pytest.importorskip("distributed")
    address, _ = start_dask_cluster(launch_process, worker_count=0)
    process = run_cli("run", "placebo", f"--cluster={address}", "--time-limit=5", code=1)
    assert "waiting for a worker to join the cluster" in process.stderr
    assert "time limit was reached" in process.stderr
