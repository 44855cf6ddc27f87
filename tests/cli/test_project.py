"""Test `mlflow run` and the built wheel."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import stagebench as sb
from support import ROOT, assert_store_consistent, search_mlflow_runs, wait_until

BIN_DIRECTORY = Path(sys.executable).parent
ENVIRONMENT = os.environ | {"PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"}


@pytest.fixture
def project_copy(tmp_path):
    directory = tmp_path / "clone"
    for file_name in ("stagebench", "ideas"):
        shutil.copytree(
            ROOT / file_name, directory / file_name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file_name in ("MLproject", "python_env.yaml", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file_name, directory)
    return directory


def build_mlflow_command(project_uri, arguments):
    return [
        BIN_DIRECTORY / "mlflow",
        "run",
        project_uri,
        "--env-manager",
        "local",
        *arguments.split(),
    ]


def run_mlflow_project(project_uri, arguments):
    return subprocess.run(
        build_mlflow_command(project_uri, arguments),
        capture_output=True,
        text=True,
        env=ENVIRONMENT,
    )


def test_mlflow_run_uses_parameters_and_edited_files_and_updates_launcher_run(project_copy):
    idea_path = project_copy / "ideas/realnvp.py"
    idea_path.write_text(idea_path.read_text().replace('"K": [2, 4, 8]', '"K": [2], "edited": 1'))
    process = run_mlflow_project(
        project_copy, "-P idea=realnvp -P lr=0.003,0.01 -P K=1,2 -P seeds=6 -P epochs=1"
    )
    assert process.returncode == 0, process.stderr
    study = sb.Registry().study("realnvp")
    assert study.record.verdict in process.stdout
    assert study.record.bench_report.idea.sweep[3].cfg == {"lr": 0.01, "K": 2, "edited": 1}
    (launcher_run,) = search_mlflow_runs("Default")
    assert launcher_run.info.run_name == study.run.info.run_name
    assert study.id in launcher_run.data.tags["mlflow.note.content"]

    judge_process = run_mlflow_project(project_copy, f"-e judge -P study={study.id}")
    assert study.record.verdict in judge_process.stdout
    invalid_process = run_mlflow_project(project_copy, "-P seeds=abc")
    assert (
        invalid_process.returncode,
        "Invalid value for '--seeds'" in invalid_process.stderr,
    ) == (
        1,
        True,
    )
    assert_store_consistent()


@pytest.mark.slow
def test_mlflow_run_accepts_git_url_and_experiment_name(project_copy):
    for arguments in (
        "init",
        "add .",
        "-c user.name=test -c user.email=test@localhost commit -m test",
    ):
        subprocess.run(
            ["git", *arguments.split()], cwd=project_copy, check=True, capture_output=True
        )
    process = run_mlflow_project(
        project_copy.as_uri(), "-P idea=placebo -P preset=quick --experiment-name custom"
    )
    assert process.returncode == 0, process.stderr
    (run,) = search_mlflow_runs("custom")
    study = sb.Registry().study("placebo")
    assert (study.id, len(study.record.notes.git_commit)) == (run.info.run_id, 40)
    assert not search_mlflow_runs("stagebench")


@pytest.mark.slow
def test_relative_tracking_uri_resolves_against_launcher_directory(project_copy):
    arguments = build_mlflow_command(
        project_copy, "-P idea=placebo -P lr=0.01 -P steps=2 -P seeds=2 -P engine=plain"
    )
    subprocess.run(
        arguments, check=True, env=ENVIRONMENT | {"MLFLOW_TRACKING_URI": "sqlite:///my.db"}
    )
    assert set(sb.Registry("my.db").trainings().engine) == {"plain"}
    assert not list(project_copy.glob("*.db"))


def test_study_stops_when_launcher_is_terminated():
    arguments = "-P idea=placebo -P epochs=5000"
    with subprocess.Popen(
        build_mlflow_command(ROOT, arguments), stderr=subprocess.PIPE, text=True, env=ENVIRONMENT
    ) as launcher_process:
        assert any("tuning" in line for line in launcher_process.stderr)
        launcher_process.terminate()
        assert "run the same command" in launcher_process.stderr.read()
    wait_until(lambda: not search_mlflow_runs(where="attributes.status = 'RUNNING'"))


@pytest.mark.slow
def test_wheel_installs_and_runs_in_new_venv(project_copy, tmp_path):
    pip_command = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip_command, "wheel", "--no-deps", "--no-build-isolation", project_copy], check=True
    )
    (wheel_path,) = tmp_path.glob("*.whl")
    assert {
        file_name.split("/")[0].split("-")[0]
        for file_name in zipfile.ZipFile(wheel_path).namelist()
    } == {"stagebench"}
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    subprocess.run(
        [*pip_command, "--python", "env", "install", "--no-deps", wheel_path], check=True
    )
    # The venv reuses the dependencies but not the checkout: nested .pth files are not processed.
    (site_packages,) = tmp_path.glob("env/lib/*/site-packages")
    (site_packages / "parent_site_packages.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(project_copy)
    for arguments in (
        "run realnvp --preset quick",
        "new custom",
        "check custom",
        "run custom --preset quick",
    ):
        process = subprocess.run(
            ["env/bin/stagebench", *arguments.split()], capture_output=True, text=True
        )
        assert process.returncode == 0, process.stdout + process.stderr
    assert list(sb.Registry().studies().idea) == ["realnvp", "custom"]
    assert (
        str(site_packages)
        in sb.Registry()
        .study("realnvp")
        .store.files.read_file(sb.Registry().study("realnvp").run, "subject.json")
        .decode()
    )
