"""Process state that one training changes must not affect another."""

import sys
from contextlib import closing

import pytest

import stagebench as sb
from bench import Bench
from stagebench.backends.torch.jobs import WORKER_ENVIRONMENT, ReferenceJob, TrainJob
from stagebench.execution.base import FunctionJob
from stagebench.execution.local import LocalExecutor

SMALL_OPTIONS = {"track": "digits", "epochs": 1, "seeds": 3, "space": {"lr": 0.01}, "quiet": True}
DOUBLING_IDEA = """
    from torch import nn
    from stagebench import Idea

    forward = nn.ReLU.forward
    {patch}

    class Doubling(Idea):
        def build(self, task, config):
            model = super().build(task, config)
            for layer in model.modules():
                if isinstance(layer, nn.ReLU) and {use_hook}:
                    layer.register_forward_hook(lambda layer, inputs, output: 2 * output)
            return model
"""
EXTERNAL_IMPORT_IDEA = """
    import sys
    from stagebench import Idea

    sys.path.insert(0, "{directory}")
    import losses

    class Borrowed(Idea):
        def loss(self, model, batch, config):
            return super().loss(model, batch, config) ** losses.power()
"""
CALL_COUNTER_MODULE = """
    calls = 0

    def power():
        global calls
        calls += 1
        return {initial_power} if calls < 5 else 1
"""
STEP_BASED_IDEA = """
    from stagebench import Idea

    class ByTheStep(Idea):
        def loss(self, model, batch, config):
            return super().loss(model, batch, config) ** ({initial_power} if config.step < 4 else 1)
"""


def get_test_losses(study, arm):
    trainings = sb.Registry().trainings(study.id, arm=arm, phase="confirm")
    return list(trainings.sort_values("seed").test_cross_entropy)


def test_torch_patch_is_isolated_to_its_arm_and_applied_once(write_file):
    patch_statement = "nn.ReLU.forward = lambda self, x: 2 * forward(self, x)"
    idea_paths = [
        write_file("patched.py", DOUBLING_IDEA.format(patch=patch_statement, use_hook=False)),
        write_file("by_hand.py", DOUBLING_IDEA.format(patch="", use_hook=True)),
    ]
    patched_study, hooked_study = sb.run(idea_paths, workers=1, **SMALL_OPTIONS)
    assert get_test_losses(patched_study, "idea") == pytest.approx(
        get_test_losses(hooked_study, "idea"), rel=1e-4
    )
    assert get_test_losses(patched_study, "idea") != pytest.approx(
        get_test_losses(patched_study, "baseline"), rel=1e-2
    )


@pytest.mark.slow
def test_same_named_modules_on_separate_paths_have_fresh_state(write_file, tmp_path):
    idea_paths = []
    for initial_power in (2, 3):
        write_file(
            f"repository{initial_power}/losses.py",
            CALL_COUNTER_MODULE.format(initial_power=initial_power),
        )
        directory = tmp_path / f"repository{initial_power}"
        idea_paths.append(
            write_file(
                f"ideas/borrowed{initial_power}.py",
                EXTERNAL_IMPORT_IDEA.format(directory=directory),
            )
        )
        idea_paths.append(
            write_file(
                f"ideas/step{initial_power}.py", STEP_BASED_IDEA.format(initial_power=initial_power)
            )
        )
    studies = sb.run(idea_paths, workers=1, **SMALL_OPTIONS)
    for importing_study, step_based_study in (studies[:2], studies[2:]):
        assert get_test_losses(importing_study, "idea") == pytest.approx(
            get_test_losses(step_based_study, "idea"), rel=1e-4
        )
    assert sb.run(idea_paths[0], workers=1, **SMALL_OPTIONS).record.cost.trained == 0


def test_worker_is_reused_without_state_leaks():
    idea_names = ["realnvp", "bellman_rollouts", "koopman_control", "weight_ema"]
    with closing(LocalExecutor(1, WORKER_ENVIRONMENT)) as executor:
        for bench in (Bench(idea_name, steps=2) for idea_name in idea_names):
            executor.submit(ReferenceJob(bench.setup, bench.make_spec(0).config)).result()
            executor.submit(TrainJob(bench.setup, [bench.make_spec(0)])).result()
        assert len(executor._cpu_pool._idle_workers) == len(idea_names)


@pytest.mark.slow
def test_workers_train_with_preload_disabled(monkeypatch):
    bench = Bench("placebo", "baseline", steps=2)
    specs = [bench.make_spec(0)]
    monkeypatch.setenv("STAGEBENCH_PRELOAD", "0")
    with closing(LocalExecutor(1, WORKER_ENVIRONMENT)) as executor:
        assert executor.submit(TrainJob(bench.setup, specs)).result() == bench.train(*specs)
        assert not executor.submit(FunctionJob(lambda: "torch" in sys.modules)).result()
    assert sb.run("placebo", **SMALL_OPTIONS).record.bench_report.engine["idea"].path == "compiled"


def test_missing_llvmlite_falls_back_to_eager_loop(write_file, monkeypatch):
    monkeypatch.syspath_prepend(
        write_file("broken/llvmlite.py", "raise ImportError('gone')").parent
    )
    engine = sb.run("placebo", **SMALL_OPTIONS).record.bench_report.engine["idea"]
    assert (engine.path, engine.reason) == ("plain", "the JIT cannot be loaded (gone)")
