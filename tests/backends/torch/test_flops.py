"""Tests of the FLOP counter against analytic counts."""

import pytest

from stagebench.backends.torch import operations
from stagebench.options import Options
from stagebench.study.source_reader import read_source_code

IDEA = """
    import torch
    from torch import nn
    from stagebench import Idea, Splits, Track

    class Tiny(Track):
        def data(self, config):
            return Splits(*((torch.randn(20, 4, 6), torch.randn(20)) for _ in range(3)))

        def loss(self, prediction, targets):
            return (prediction[0] if isinstance(prediction, tuple) else prediction).mean()

        def score(self, prediction, targets):
            return {{"mse": 1.0}}

    class Custom(Idea):
        track = Tiny

        def build(self, task, config):
            return {model}

        {hook}
"""
LINEAR_FLOPS = 2 * 4 * 6 * 3
"""FLOPs of one example's forward pass in `nn.Linear(6, 3)`. The weight gradient costs the same."""
PERIODIC_LOSS_HOOK = """def loss(self, model, batch, config):
            passes = 5 if config.step % 4 == 0 else 1
            return sum(model(batch.inputs).mean() for _ in range(passes))"""
AFTER_EPOCH_HOOK = "def after_epoch(self, model, scores, config): model(torch.ones(20, 4, 6))"


@pytest.mark.parametrize(
    ("model_source", "hook_source", "flops_per_example"),
    [
        ("nn.Linear(6, 3)", "", 2 * LINEAR_FLOPS),
        ("nn.Conv1d(4, 4, 3, groups=4)", "", 2 * (2 * 4 * 4 * 3)),
        ("nn.LSTM(6, 2, batch_first=True)", "", 4 * 2 * (2 * 6 * 8) + (4 + 4 + 3) * (2 * 2 * 8)),
        ("nn.Linear(6, 3)", PERIODIC_LOSS_HOOK, 2 * 2 * LINEAR_FLOPS),
        ("nn.Linear(6, 3)", AFTER_EPOCH_HOOK, 3 * LINEAR_FLOPS),
    ],
    ids=["linear", "depthwise", "lstm", "every fourth step", "after each epoch"],
)
def test_flop_count_matches_analytic_count(
    model_source, hook_source, flops_per_example, write_file
):
    path = write_file("custom.py", IDEA.format(model=model_source, hook=hook_source))
    arm_code = operations.build_declaration(read_source_code(path, Options())).code["idea"]
    compute_cost = operations.count_flops(arm_code, {"lr": 0.01, "epochs": 8, "batch_size": 10})
    assert (compute_cost.steps, compute_cost.flops) == (16, 8 * 20 * flops_per_example)
