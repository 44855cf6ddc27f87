"""Tests that the reference run detects JIT faults, and that a study then falls back."""

from pathlib import Path

import pytest
import torch

import stagebench as sb
from bench import Bench
from stagebench.backends.torch.jit import adam
from stagebench.backends.torch.jit.agreement import compute_discrepancy
from stagebench.backends.torch.jit.compiler.formulas import FORMULAS
from stagebench.backends.torch.jit.rules import cells
from stagebench.records.space import enumerate_grid
from support import assert_store_consistent, get_report_numbers, search_mlflow_runs

SMALL_OPTIONS = {"epochs": 2, "space": {"n_train": 200}}


@pytest.mark.parametrize(
    ("formula_name", "faulty_formula"),
    [
        ("relu", lambda x: x.replace_where(x < 0, x * 0.01)),
        ("tanh_backward", lambda gradient, y: gradient * (1.001 - y * y)),
    ],
)
def test_reference_run_detects_faulty_kernel(formula_name, faulty_formula, monkeypatch):
    assert Bench("realnvp", **SMALL_OPTIONS).get_fallback_reason() is None
    monkeypatch.setitem(FORMULAS, formula_name, faulty_formula)
    assert (
        "differed from the eager loop in the"
        in Bench("realnvp", **SMALL_OPTIONS).get_fallback_reason()
    )


def test_reference_run_detects_faulty_optimizer(monkeypatch):
    monkeypatch.setitem(adam.DEFAULTS, "betas", (0.9, 0.99))
    assert Bench("placebo", **SMALL_OPTIONS).get_fallback_reason().endswith("in the update")


def test_reference_run_detects_prediction_only_fault(monkeypatch):
    original_forward = cells.Gru.forward

    def run_faulty_forward(self, gates, previous_state, next_state):
        original_forward(self, gates, previous_state, next_state)
        # Only the validation split has 300 rows.
        next_state[0].mul_(1.001 if gates.shape[-1] == 300 else 1)

    monkeypatch.setattr(cells.Gru, "forward", run_faulty_forward)
    assert Bench("placebo", **SMALL_OPTIONS).get_fallback_reason().endswith("in the prediction")


def test_diverged_reference_run_does_not_verify_jit():
    options = {"epochs": 2, "track": "digits"}
    assert "diverged" in Bench("placebo", space={"lr": 1e30}, **options).get_fallback_reason()
    assert (
        Bench("placebo", space={"lr": [0.01, 1e30, 1e31]}, **options).get_fallback_reason() is None
    )


def test_tolerance_scales_with_each_tensor_norm():
    large_tensor, small_tensor = torch.ones(1000), torch.full((3,), 1e-3)
    assert compute_discrepancy(
        [large_tensor * (1 + 1e-6), small_tensor], [large_tensor, small_tensor]
    ).is_within_tolerance
    assert not compute_discrepancy(
        [large_tensor, small_tensor * 1.01], [large_tensor, small_tensor]
    ).is_within_tolerance
    assert not compute_discrepancy(
        [large_tensor, small_tensor * torch.nan], [large_tensor, small_tensor]
    ).is_within_tolerance


def test_tolerance_widens_only_for_tensor_dominated_by_rounding_error():
    large_tensor, expected_tensor = torch.ones(1000), torch.full((3,), 2e-5)

    def is_accepted(actual_value, perturbed_value):
        actual_tensors, perturbed_tensors = (
            [large_tensor, torch.full((3,), fill_value)]
            for fill_value in (actual_value, perturbed_value)
        )
        return (
            compute_discrepancy(actual_tensors, [large_tensor, expected_tensor])
            .widen_tolerances(compute_discrepancy(perturbed_tensors, actual_tensors))
            .is_within_tolerance
        )

    assert is_accepted(1e-8, perturbed_value=-1e-8)
    assert not is_accepted(1e-8, perturbed_value=1.001e-8)
    assert not is_accepted(0.0, perturbed_value=0.0)


BATCH_NORM_IDEA = """
    from torch import nn
    from stagebench import Idea

    class Normed(Idea):
        track = "digits"

        def build(self, task, config):
            convolution = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 32, 3, padding=1)
            rest = nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 10, 3), nn.AdaptiveAvgPool2d(1)
            return nn.Sequential(*convolution, nn.BatchNorm2d(32), *rest, nn.Flatten())
"""


def test_bias_before_batch_norm_does_not_disable_jit(write_file):
    assert Bench(write_file("normed.py", BATCH_NORM_IDEA), epochs=3).get_fallback_reason() is None


LATE_FAILURE_IDEA = """
    import random
    from stagebench import Idea

    class Late(Idea):
        space = {{"kind": ["a", "b", "c"]}}

        def build(self, task, config):
            model = super().build(task, config)
            model.gain = 2 if {in_build} else 1
            return model

        def loss(self, model, batch, config):
            last = config.kind == "b" and config.step == config.steps - 1
            factor = 1 + random.random() if last and {in_loss} else model.gain
            return super().loss(model, batch, config) ** factor
"""
OPTIONS = {"steps": 10, "seeds": 4, "space": {"lr": 0.01}, "quiet": True}


def test_failed_verification_stores_no_jit_result_and_arm_falls_back(write_file):
    """Test an idea for which one of three programs fails verification, at the last step."""
    idea_path = write_file("late.py", LATE_FAILURE_IDEA.format(in_build=False, in_loss=True))
    study = sb.run(idea_path, **OPTIONS)
    engines = study.report["bench_report"]["engine"]
    assert engines["idea"]["reason"].startswith("at step 10, a stack differed")
    assert (engines["idea"]["path"], engines["baseline"]["path"]) == ("plain", "compiled")
    stored_engines = {
        (run.data.tags["arm"], run.data.tags["engine"])
        for run in search_mlflow_runs("stagebench-trainings")
    }
    assert stored_engines == {("baseline", "compiled"), ("idea", "plain")}
    assert "late trained by the eager loop on cpu: at step 10" in study.html
    assert sb.judge(study.id).report == study.report
    assert sb.run(idea_path, dry_run=True, **OPTIONS).to_train == (0, 0)
    eager_study = sb.run(idea_path, engine="plain", **OPTIONS)
    assert eager_study.record.cost.reused == len(
        sb.Registry().trainings(eager_study.id, arm="idea")
    )
    assert get_report_numbers(eager_study.report)[1] == get_report_numbers(study.report)[1]
    assert_store_consistent()


def test_fallback_after_tuning_leaves_no_jit_training_in_study(write_file):
    study = sb.run(
        write_file("late.py", LATE_FAILURE_IDEA.format(in_build="self._seed == 3", in_loss=False)),
        **OPTIONS,
    )
    registry = sb.Registry()
    assert set(registry.trainings(arm="idea").engine) == {"compiled", "plain"}
    assert set(registry.trainings(study.id, arm="idea").engine) == {"plain"}
    assert study.record.cost.trained == len(registry.trainings(study.id))


def test_fingerprint_distinguishes_seed_dependent_lambdas_on_same_line(write_file):
    source = """
        from stagebench import Idea

        class Coin(Idea):
            def loss(self, model, batch, config):
                return model.squash(super().loss(model, batch, config))

            def build(self, task, config):
                model = super().build(task, config)
                model.squash = [lambda x: x.tanh(), lambda x: x.relu()][self._seed % 2]
                return model
    """
    assert (
        "state that differs between trainings"
        in Bench(write_file("coin.py", source)).get_fallback_reason()
    )


def test_each_hyperparameter_value_has_separate_program_key():
    ideas_directory = Path(__file__).with_name("ideas")
    for idea_name, program_count in (("value_lookup", 2), ("rate_in_loss", 5)):
        bench = Bench(ideas_directory / f"{idea_name}.py")
        specs = [bench.make_spec(0, **config) for config in enumerate_grid(bench.space)]
        program_keys = {bench.setup.get_program_key(spec.config) for spec in specs}
        assert len(program_keys) == program_count


@pytest.mark.parametrize(
    ("optimizer_source", "uses_stacked_adam"),
    [
        ("AdamW([{'params': w[:1], 'weight_decay': 0.5}, {'params': w[1:]}], config.lr)", True),
        ("Adam(w, config.lr, weight_decay=0.1)", True),
        ("Adam([{'params': w[:1], 'lr': 1e-4}, {'params': w[1:]}], config.lr)", False),
        ("Adam(w, config.lr, amsgrad=True)", False),
    ],
)
def test_builtin_adam_with_schedule_uses_stacked_adam(
    optimizer_source, uses_stacked_adam, write_file, monkeypatch
):
    idea_source = f"""
        import torch
        from stagebench import Idea
        class Custom(Idea):
            track = "digits"
            def build(self, task, config):
                model = super().build(task, config)
                model.register_parameter("unused", torch.nn.Parameter(torch.ones(3)))
                return model
            def optimizer(self, model, config):
                w = list(model.parameters())
                return torch.optim.{optimizer_source}
            def schedule(self, optimizer, steps, config):
                rates = [group["lr"] for group in optimizer.param_groups]
                return torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, steps)
    """
    step_calls, original_step = [], adam.StackedAdam.step
    monkeypatch.setattr(
        adam.StackedAdam, "step", lambda self: step_calls.append(original_step(self))
    )
    assert Bench(write_file("custom.py", idea_source), steps=10).get_fallback_reason() is None
    assert bool(step_calls) == uses_stacked_adam
