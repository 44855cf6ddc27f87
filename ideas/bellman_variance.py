"""Train a variance head on a recursive target, from perturbed copies of the last state."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from _bellman import (
    CLAIMS,
    check_tree,
    compute_variance_terms,
    measure_calibration,
    sum_variance_terms,
)
from stagebench import Batch, Config, Idea, Task, extend, outputs_of
from stagebench.models.rollout import HISTORY, RolloutGRU


class VarianceGRU(RolloutGRU):
    spread: nn.Linear

    def predict_variance(self, hidden_state: Tensor) -> Tensor:
        return softplus(self.spread(hidden_state)).squeeze(-1)

    @torch.no_grad()
    def compute_q_target(self, inputs: Tensor, branch_count: int) -> Tensor:
        previous_hidden_state = self.observe(inputs[:, : HISTORY - 1]).repeat_interleave(
            branch_count, dim=0
        )
        state, control = (
            inputs[:, HISTORY - 1].repeat_interleave(branch_count, dim=0).split(2, dim=-1)
        )
        state = state + 0.05 * torch.randn_like(state)
        child_hidden_states = self.advance(previous_hidden_state, state, control)
        predictions = self.predict(child_hidden_states, state).T.reshape(2, -1, branch_count)
        q = (
            self.predict_variance(child_hidden_states)
            .reshape(-1, branch_count)
            .expand_as(predictions)
        )
        return sum_variance_terms(compute_variance_terms(torch.zeros_like(q), predictions, q)).mean(
            0
        )


class BellmanVariance(Idea):
    fits = ("dynamics", "dynamics_noisy")
    space = {"branches": 4, "lambda_var": 0.01}
    reference = {"epochs": 8, "n_train": 400, "n_test": 200}
    neutral = {"lambda_var": 0.0}
    claims = CLAIMS

    def build(self, task: Task, config: Config) -> nn.Module:
        model = super().build(task, config)
        return extend(model, VarianceGRU, spread=nn.Linear(model.width, 1))

    def loss(self, model: VarianceGRU, batch: Batch, config: Config) -> Tensor:
        with outputs_of(model, "rollout") as rollouts:
            loss = super().loss(model, batch, config)
        q_error = model.predict_variance(rollouts[0].memories[0]) - model.compute_q_target(
            batch.inputs, config.branches
        )
        return loss + config.lambda_var * q_error.square().mean()

    def measure(self, model: VarianceGRU, batch: Batch, config: Config) -> Mapping[str, Tensor]:
        prediction, hidden_states = model.rollout(batch.inputs)
        return measure_calibration(
            model.predict_variance(hidden_states[0]),
            (prediction - batch.targets).square().mean((1, 2)),
        )

    def check(self) -> Mapping[str, Tensor]:
        return check_tree()
