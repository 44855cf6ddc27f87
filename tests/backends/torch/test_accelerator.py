"""Tests that every command works when torch has an accelerator, real or fake."""

import os
import subprocess
import sys
from contextlib import closing

import pytest
import torch

import stagebench as sb
from servers import start_dask_cluster
from support import ROOT, parse_strict_json, run_cli
from workers import FunctionExecutor

SMALL_ARGUMENTS = ["--steps=3", "--seeds=2", "--space=lr=0.01", "--workers=1", "--json"]
FORK_AFTER_BACKWARD = """
import os, sys, torch

def run_backward():
    torch.ones(1, requires_grad=True).sum().backward()

{before_fork}
if os.fork() == 0:
    run_backward()
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
# Every job imports this idea, so one job with a visible GPU fails the study.
NO_GPU_IDEA = """
    import os
    import torch
    from stagebench import Idea

    assert os.environ["CUDA_VISIBLE_DEVICES"] == "" and not torch.cuda.is_available()

    class NoGpu(Idea):
        track = "diabetes"

        def loss(self, model, batch, config):
            return 2 * super().loss(model, batch, config)
"""
FUNCTION_ARMS = """
    import os
    import torch
    import stagebench as sb

    def make_arm(learning_rate):
        def train(config, seed):
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "0"
            torch.manual_seed(seed)
            weight = torch.randn(3, requires_grad=True)
            weight.square().sum().backward()
            loss = (weight - learning_rate * weight.grad).square().sum().item()
            return loss, loss
        return train

    make_arm(0.1)({}, 0)  # run a backward pass before the study, as in a notebook
    study = sb.versus(make_arm(0.1), make_arm(0.4), better="lower", scale="log", seeds=8)
    print(study.comparison.practical_verdict)
"""


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    """Expose an accelerator to every process that the test starts."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    if not torch.backends.cuda.is_built() or not torch.cuda.device_count():
        monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/fake_accelerator"), prepend=os.pathsep)
        monkeypatch.syspath_prepend(ROOT / "tests/fake_accelerator")


def run_python(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)


def assert_compiled_on_cpu(report):
    engines = report["bench_report"]["engine"].values()
    assert [(engine["path"], engine["device"]) for engine in engines] == [("compiled", "cpu")] * 2


def test_accelerator_fixture_triggers_autograd_fork_check():
    process = run_python(FORK_AFTER_BACKWARD.format(before_fork="run_backward()"))
    assert "Unable to handle autograd's threading" in process.stderr


@pytest.mark.parametrize("worker_count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_run_and_reproduce_succeed_with_accelerator(worker_count):
    workers_option = f"--workers={worker_count}"
    report = parse_strict_json(
        run_cli("run", "realnvp", "--preset=quick", workers_option, "--json").stdout
    )
    assert_compiled_on_cpu(report)
    assert parse_strict_json(
        run_cli("reproduce", "realnvp", "--yes", workers_option, "--json").stdout
    )["matches"]


def test_check_runs_without_visible_gpu(write_file):
    check_results = parse_strict_json(
        run_cli("check", write_file("no_gpu.py", NO_GPU_IDEA), "--json").stdout
    )
    (engine_detail,) = [
        check_result["detail"] for check_result in check_results if check_result["name"] == "engine"
    ]
    assert engine_detail.startswith("the JIT (compiled) on cpu")


def test_family_runs_without_visible_gpu(write_file):
    idea_path = write_file("no_gpu.py", NO_GPU_IDEA)
    family_report = parse_strict_json(
        run_cli("run", idea_path, "--across=hidden=4,8", *SMALL_ARGUMENTS).stdout
    )
    assert len(family_report["studies"]) == 2
    for report in family_report["studies"]:
        assert_compiled_on_cpu(report)


def test_function_arms_inherit_visible_gpus(write_file):
    script_path = write_file("arms.py", FUNCTION_ARMS)
    process = subprocess.run([sys.executable, script_path], capture_output=True, text=True)
    assert process.stdout.strip() == "helps", process.stderr


@pytest.mark.slow
def test_dask_worker_exposes_gpu_only_to_function_arms(launch_process, write_file):
    scheduler_address, _ = start_dask_cluster(launch_process, worker_count=1)
    idea_path, cli_options = write_file("no_gpu.py", NO_GPU_IDEA), [*SMALL_ARGUMENTS[:3], "--json"]
    assert_compiled_on_cpu(
        parse_strict_json(
            run_cli("run", idea_path, "--cluster", scheduler_address, *cli_options).stdout
        )
    )

    def get_visible_gpu_count(config, seed):
        return 0, seed + len(os.environ["CUDA_VISIBLE_DEVICES"])

    arms = [get_visible_gpu_count] * 2
    study = sb.versus(*arms, better="lower", cluster=scheduler_address, seeds=2, quiet=True)
    assert list(study.record.bench_report.idea.per_seed) == [1, 2]


@pytest.mark.slow
def test_model_retraining_preserves_fork_safety():
    run_cli("run", "weight_ema", "--track=diabetes", *SMALL_ARGUMENTS, "--seeds=33")
    retrain_statement = "import stagebench as sb; sb.Registry().model('weight_ema', seed=32)"
    process = run_python(FORK_AFTER_BACKWARD.format(before_fork=retrain_statement))
    assert process.returncode == 0, process.stderr


def test_gpus_are_visible_only_to_gpu_jobs():
    def get_visible_gpus():
        return os.environ["CUDA_VISIBLE_DEVICES"]

    with closing(FunctionExecutor(1, "json")) as pool:
        assert pool.submit_function(get_visible_gpus).result() == ""
        assert pool.submit_function(get_visible_gpus, on_gpu=True).result() == "0"
