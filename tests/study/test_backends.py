"""Tests that study features depend only on the `Backend` interface."""

import inspect
import re
import sys
import time
from dataclasses import fields
from functools import partial

import pytest

import stagebench as sb
from stagebench.execution.base import WorkerEnvironment
from stagebench.options import Options
from stagebench.study.launch import run_requests, start_workers
from stagebench.study.requests import request_study
from support import ROOT, assert_store_consistent, parse_strict_json, run_cli, run_cli_in_process


@pytest.fixture
def toy_namespace():
    """Execute the example in docs/architecture.md and return its namespace."""
    documentation_text = (ROOT / "docs/architecture.md").read_text()
    namespace = {"__name__": "toy_backend"}
    exec(re.search(r"```python\n(.*?)```", documentation_text, re.DOTALL)[1], namespace)
    return namespace


def test_toy_backend_supports_tuning_reuse_dry_runs_and_ladders(toy_namespace):
    first_study = toy_namespace["run_toy"](Options(quiet=True))
    assert first_study.comparison.practical_verdict == "helps"
    assert first_study.record.bench_report.idea.best_cfg["lr"] == 0.1
    assert toy_namespace["run_toy"](Options(quiet=True), dry_run=True).to_train == (0, 0)
    cost = toy_namespace["run_toy"](Options(quiet=True)).record.cost
    assert (cost.trained, cost.reused, cost.revalidated) == (0, first_study.record.cost.trained, 2)
    ladder_family = toy_namespace["run_toy"](
        Options(across={"lr": [0.01, 0.1]}, seeds=8, quiet=True)
    )
    assert (ladder_family.practical_verdict, len(ladder_family.studies)) == ("helps", 2)
    assert_store_consistent()


def test_blocked_training_does_not_block_other_study(toy_namespace, tmp_path):
    class BlockingBackend(toy_namespace["ToyBackend"]):
        """A backend whose training at seed 32 blocks until both studies reach that seed."""

        async def prepare(self):
            plan = await super().prepare()
            idea_name = str(self.options.space["lr"][0])
            idea_plan = plan.idea.model_copy(update={"name": idea_name})
            return plan.model_copy(update={"idea": idea_plan})

        async def train(self, specs, output_directory):
            (spec,) = specs

            def compute_noise():
                if spec.seed == 32 and spec.arm == "idea":
                    (tmp_path / f"started {spec.config['lr']}").touch()
                    while len(list(tmp_path.glob("started *"))) < 2:
                        time.sleep(0.01)
                return (spec.seed + (spec.arm == "idea")) % 2

            score = await self.jobs.submit(toy_namespace["FunctionJob"](compute_noise))
            return [toy_namespace["Result"]({"loss": score})]

    options = Options(workers=2, max_seeds=64, time_limit=120, quiet=True)
    with start_workers(options, WorkerEnvironment()) as job_runner:
        requests = [
            request_study(
                partial(BlockingBackend, job_runner),
                options.with_ladder_value("lr", learning_rate),
                "toy",
                "toy",
            )
            for learning_rate in (0.01, 0.1)
        ]
        studies = run_requests(requests, options, job_runner)
    assert [study.comparison.n_pairs for study in studies] == [64, 64]


def test_versus_supports_dry_runs_baseline_reuse_and_ladders(write_file):
    write_file("train.py", "import sys; print('loss=', eval(sys.argv[1]), sys.argv[1])")

    def run_versus(idea_term, *options):
        baseline_command = f"{sys.executable} -S train.py {{seed}}**0.5"
        arm_arguments = f"--baseline={baseline_command}", f"--idea={baseline_command}-{idea_term}"
        common_arguments = "--test=loss", "--better=lower", "--seeds=8", "--json"
        return parse_strict_json(
            run_cli_in_process("versus", *arm_arguments, *common_arguments, *options)
        )

    estimate = run_versus("1", "--dry-run")
    assert (estimate["to_train"], estimate["seconds"]) == ([16, 16], None)
    assert run_versus("1")["cost"]["trained"] == 16
    estimate = run_versus("2", "--dry-run")
    assert (estimate["to_train"], estimate["reused"], estimate["seconds"][0] > 0) == (
        [8, 8],
        8,
        True,
    )

    ladder_report = run_versus("{size}", "--across=size=1.10,3")
    assert (ladder_report["kind"], ladder_report["practical_verdict"]) == ("ladder", "helps")
    effects = [
        study_report["bench_report"]["comparison"]["effect"]
        for study_report in ladder_report["studies"]
    ]
    assert effects == pytest.approx([-1.1, -3])
    assert [study_report["cost"]["trained"] for study_report in ladder_report["studies"]] == [8, 8]
    assert_store_consistent()


def test_api_signatures_declare_every_option_and_default():
    for function in (sb.run, sb.ablate):
        parameters = inspect.signature(function).parameters
        for field in fields(Options):
            if field.name not in ("launcher_run", "space"):
                assert parameters[field.name].default == field.default, field.name


def test_library_error_reports_location_and_verbose_prints_traceback(write_file, monkeypatch):
    library_source = """
        from torch import nn

        class Encoder(nn.Module):
            def forward(self, x):
                return self.missing_layer(x)
    """
    monkeypatch.setenv(
        "PYTHONPATH", str(write_file("site-packages/zoo.py", library_source).parent), prepend=":"
    )
    idea_source = """
        import zoo
        from torch import nn
        from stagebench import Idea

        class Pretrained(Idea):
            def build(self, task, config):
                return nn.Sequential(zoo.Encoder(), super().build(task, config))
    """
    stderr = run_cli("run", write_file("pretrained.py", idea_source), "--verbose", code=2).stderr
    traceback, _, message = stderr.rpartition("\nerror: ")
    assert "AttributeError" in message
    assert "raised in zoo.py, line 5, in forward" in message
    assert "Traceback" not in message
    assert "submitting a DeclareJob" in traceback
    assert 'zoo.py", line 5, in forward' in traceback
