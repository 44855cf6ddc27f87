"""A combination is rejected if and only if a component discards another's hook at some step."""

import math
import textwrap

import pytest

import stagebench as sb
from bench import Bench, load_result_weights
from stagebench.idea import composition
from support import run_cli

OPTIONS = {"track": "diabetes", "steps": 40, "space": {"lr": 0.01}}
HELPERS = """
    import copy
    from torch.optim.lr_scheduler import ChainedScheduler, LambdaLR, SequentialLR

    def compute_mse(model, batch):
        return (model(batch.inputs).view(-1) - batch.targets.view(-1)).square().mean()

    def update_weights(loss, optimizer):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    class SchedulerWrapper:
        def __init__(self, scheduler):
            self.step = lambda: scheduler.step()
"""
SIGNATURES = {
    "loss": "model, batch, config",
    "after_backward": "model, config",
    "train_step": "model, batch, optimizer, config",
    "after_epoch": "model, scores, config",
    "averaging": "step, config",
    "schedule": "optimizer, steps, config",
    "prepare": "train, config",
}


def make_hook_source(hook_name, *body_lines):
    """Return the source of `hook_name`, with SUPER in `body_lines` expanded to a `super()` call."""
    hook_body = "\n".join(body_lines).replace(
        "SUPER", f"super().{hook_name}({SIGNATURES[hook_name]})"
    )
    return (
        f"def {hook_name}(self, {SIGNATURES[hook_name]}):\n{textwrap.indent(hook_body, '    ')}\n"
    )


MSE, SELF_LOSS = "compute_mse(model, batch)", "self.loss(model, batch, config)"
PENALTY = make_hook_source("loss", "return SUPER + 20 * (model(batch.inputs) - 2).square().mean()")
CLIPPING = make_hook_source("after_backward", "nn.utils.clip_grad_norm_(model.parameters(), 0.01)")
WRAPPED_STEP = make_hook_source("train_step", "return SUPER")
EARLY_STOP = make_hook_source("after_epoch", "return config.epoch == 2")
LATE_DECAY = make_hook_source("schedule", "return torch.optim.lr_scheduler.StepLR(optimizer, 20)")
AVERAGING = make_hook_source("averaging", "return 0.1")
SHIFTED_TARGETS = make_hook_source("prepare", "return train.inputs, train.targets + 1")

OVERRIDING_CASES = {
    "after a warm-up": (
        PENALTY,
        make_hook_source("loss", f"return SUPER if config.step < 5 else {MSE}"),
    ),
    "in one step": (
        PENALTY,
        make_hook_source("loss", f"return {MSE} if config.step == 13 else SUPER"),
    ),
    "in one epoch": (
        PENALTY,
        make_hook_source("loss", f"return {MSE} if config.epoch == 1 else SUPER"),
    ),
    "by an instance counter": (
        PENALTY,
        make_hook_source(
            "loss",
            "self.count = getattr(self, 'count', 0) + 1",
            f"return SUPER if self.count < 30 else {MSE}",
        ),
    ),
    "discarded": (PENALTY, make_hook_source("loss", "SUPER", f"return {MSE}")),
    "detached": (PENALTY, make_hook_source("loss", f"return SUPER.detach() + {MSE}")),
    "without gradient": (
        PENALTY,
        make_hook_source("loss", "with torch.no_grad(): logged = SUPER", f"return logged + {MSE}"),
    ),
    "times zero": (PENALTY, make_hook_source("loss", f"return 0 * SUPER + {MSE}")),
    "zeroed in place": (PENALTY, make_hook_source("loss", f"return SUPER.mul_(0).add_({MSE})")),
    "annealed to zero": (
        PENALTY,
        make_hook_source("loss", f"return max(0, 1 - config.step / 10) * SUPER + {MSE}"),
    ),
    "masked in one step": (
        PENALTY,
        make_hook_source(
            "loss", f"return torch.where(torch.tensor(config.step) == 13, {MSE}, SUPER)"
        ),
    ),
    "a step without the loss": (
        PENALTY,
        make_hook_source(
            "train_step",
            f"return update_weights({MSE}, optimizer) if config.step == 13 else SUPER",
        ),
    ),
    "a step that only logs the loss": (
        PENALTY,
        make_hook_source(
            "train_step",
            f"logged = {SELF_LOSS}",
            f"update_weights({MSE}, optimizer)",
            "return logged",
        ),
    ),
    "a step that writes through .data": (
        CLIPPING,
        make_hook_source(
            "train_step",
            "if config.step != 13: return SUPER",
            "for weight in model.parameters(): weight.data -= 0.01 * weight.grad",
            "return 0.0",
        ),
    ),
    "train_step": (
        WRAPPED_STEP,
        make_hook_source(
            "train_step",
            f"return update_weights({MSE}, optimizer) if config.step == 13 else SUPER",
        ),
    ),
    "after_backward": (CLIPPING, make_hook_source("after_backward", "if config.step != 13: SUPER")),
    "averaging": (AVERAGING, make_hook_source("averaging", "return SUPER if step < 9 else 1.0")),
    "discarded averaging": (AVERAGING, make_hook_source("averaging", "SUPER", "return 1.0")),
    "discarded stop": (EARLY_STOP, make_hook_source("after_epoch", "SUPER")),
    "discarded scheduler": (LATE_DECAY, make_hook_source("schedule", "SUPER")),
    "a loss that gives only the inputs' gradient": (
        PENALTY,
        make_hook_source(
            "train_step",
            "inputs = batch.inputs.clone().requires_grad_()",
            "loss = self.loss(model, batch._replace(inputs=inputs), config)",
            "inputs = inputs + 0.01 * torch.autograd.grad(loss, inputs)[0].sign()",
            "return update_weights(compute_mse(model, batch._replace(inputs=inputs)), optimizer)",
        ),
    ),
    "a loss that trains a copy": (
        PENALTY,
        make_hook_source(
            "loss", f"return super().loss(copy.deepcopy(model), batch, config) + {MSE}"
        ),
    ),
    "gradients that are cleared": (
        PENALTY,
        make_hook_source(
            "train_step",
            f"{SELF_LOSS}.backward()",
            "if config.step >= 9: optimizer.zero_grad()",
            f"return update_weights({MSE}, optimizer)",
        ),
    ),
    "gradients that are overwritten": (
        PENALTY,
        make_hook_source(
            "after_backward", "for weight in model.parameters(): weight.grad = weight.data + 0"
        ),
    ),
    "an overwritten learning rate": (
        LATE_DECAY,
        make_hook_source(
            "schedule",
            "warm_up = LambdaLR(optimizer, lambda step: min(1, (step + 1) / 3))",
            "return ChainedScheduler([SUPER, warm_up])",
        ),
    ),
    "discarded examples": (SHIFTED_TARGETS, make_hook_source("prepare", "SUPER", "return train")),
}
COMPOSING_CASES = {
    "unchanged": (PENALTY, make_hook_source("loss", "return SUPER")),
    "in place": (PENALTY, make_hook_source("loss", f"return SUPER.add_({MSE})")),
    "by keyword": (
        PENALTY,
        make_hook_source("loss", "return super().loss(model=model, batch=batch, config=config)"),
    ),
    "a late term": (PENALTY, make_hook_source("loss", f"return SUPER + (config.step > 5) * {MSE}")),
    "a ramp from zero": (
        PENALTY,
        make_hook_source("loss", "return min(1, config.step / 9) * SUPER"),
    ),
    "clamped": (PENALTY, make_hook_source("loss", "return SUPER.clamp(max=1)")),
    "one of two calls": (PENALTY, make_hook_source("loss", "return SUPER / SUPER.detach()")),
    "a gradient penalty": (
        PENALTY,
        make_hook_source(
            "loss",
            "loss = SUPER",
            "gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)",
            "return loss + 1e-3 * sum(gradient.square().sum() for gradient in gradients)",
        ),
    ),
    "a surrogate loss": (
        PENALTY,
        make_hook_source(
            "loss",
            "clone = copy.deepcopy(model)",
            "loss = super().loss(clone, batch, config)",
            "gradients = torch.autograd.grad(loss, list(clone.parameters()))",
            "return sum((p * g).sum() for p, g in zip(model.parameters(), gradients))",
        ),
    ),
    "normalised gradients": (PENALTY, CLIPPING),
    "a warm-up first": (
        LATE_DECAY,
        make_hook_source(
            "schedule",
            "warm_up = LambdaLR(optimizer, lambda step: (step + 1) / 3)",
            "return SequentialLR(optimizer, [warm_up, SUPER], [3])",
        ),
    ),
    "custom train_step": (
        PENALTY,
        make_hook_source("train_step", f"return update_weights({SELF_LOSS}, optimizer)"),
    ),
    "skipped batches": (
        PENALTY + CLIPPING + WRAPPED_STEP,
        make_hook_source("train_step", "return SUPER if config.step % 2 else 0.0"),
    ),
    "gradient accumulation": (
        PENALTY + CLIPPING + SHIFTED_TARGETS,
        make_hook_source(
            "train_step",
            f"loss = {SELF_LOSS}",
            "loss.backward()",
            "if config.step % 4 == 3:",
            "    self.after_backward(model, config)",
            "    optimizer.step()",
            "    optimizer.zero_grad()",
            "return loss",
        ),
    ),
    "a second stop rule": (
        EARLY_STOP,
        make_hook_source("after_epoch", "return SUPER or config.epoch > 2"),
    ),
    "a wrapped scheduler": (
        LATE_DECAY,
        make_hook_source("schedule", "return SchedulerWrapper(SUPER)"),
    ),
    "a second scheduler": (
        LATE_DECAY,
        make_hook_source(
            "schedule", "return [SUPER, torch.optim.lr_scheduler.LinearLR(optimizer)]"
        ),
    ),
}


@pytest.fixture
def combination_trainer(write_idea):
    """Return a function that trains `outer_body` on top of `inner_body` by the eager loop."""

    def train_combination(inner_body, outer_body):
        write_idea("inner", inner_body)
        write_idea("outer", outer_body, HELPERS)
        bench = Bench("inner+outer", engine="plain", **OPTIONS)
        return bench.train_eagerly(bench.make_spec(0))

    return train_combination


@pytest.mark.parametrize("case_name", OVERRIDING_CASES)
def test_overridden_hook_is_rejected(case_name, combination_trainer):
    with pytest.raises(
        sb.BadInput, match=r"^Outer(\.\w+ would override Inner\.| would undo what In)"
    ):
        combination_trainer(*OVERRIDING_CASES[case_name])


@pytest.mark.parametrize("case_name", COMPOSING_CASES)
def test_hook_checks_do_not_change_trained_weights(case_name, combination_trainer, monkeypatch):
    checked_weights = load_result_weights(combination_trainer(*COMPOSING_CASES[case_name]))
    monkeypatch.setattr(composition, "insert_checks", list)
    unchecked_weights = load_result_weights(combination_trainer(*COMPOSING_CASES[case_name]))
    assert all(
        checked_weights[weight_name].equal(unchecked_weights[weight_name])
        for weight_name in unchecked_weights
    )


def test_overriding_idea_is_accepted_as_first_component(combination_trainer):
    replacement_hook = make_hook_source(
        "loss", "SUPER", "return model(batch.inputs).square().mean()"
    )
    assert math.isfinite(combination_trainer(replacement_hook, PENALTY).scores["mse"])


def test_hook_discarded_at_single_config_is_rejected(write_idea):
    write_idea("inner", PENALTY)
    outer_body = make_hook_source("loss", f"return {MSE} if config.mode == 2 else SUPER")
    write_idea("outer", "space = {'mode': [1, 2, 3, 4, 5]}\n" + outer_body, HELPERS)
    with pytest.raises(sb.BadInput, match=r"Outer\.loss would override Inner\.loss"):
        sb.run("outer", on="inner", seeds=2, quiet=True, **OPTIONS)
    assert sb.Registry().studies().empty


def test_checked_combination_is_compiled(write_idea):
    write_idea("inner", PENALTY + CLIPPING)
    write_idea(
        "outer",
        COMPOSING_CASES["a late term"][1] + make_hook_source("after_backward", "SUPER"),
        HELPERS,
    )
    assert Bench("inner+outer", **OPTIONS).get_fallback_reason() is None


def test_late_and_discarding_ideas_are_rejected_before_training(write_idea, tmp_path):
    write_idea("base", PENALTY)
    write_idea("late", OVERRIDING_CASES["after a warm-up"][1], HELPERS)
    write_idea("discard", OVERRIDING_CASES["discarded"][1], HELPERS)
    options = "--on=base", "--track=diabetes", "--steps=40", "--preset=quick"
    stderr = run_cli("run", "late", "discard", *options, code=2).stderr
    assert "Late.loss would override Base.loss at step 20: call `super().loss(" in stderr
    assert "Discard.loss would override Base.loss: the return value does not depend on" in stderr
    assert not (tmp_path / "mlflow.db").exists()
