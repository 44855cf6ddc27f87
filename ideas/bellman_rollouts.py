"""Learn the mean and variance of the unforced return by branching a learned Gaussian transition."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from _bellman import (
    CLAIMS,
    GAMMA,
    check_tree,
    compute_variance_terms,
    measure_calibration,
    sum_variance_terms,
)
from stagebench import Batch, Config, Idea, Task, extend, outputs_of
from stagebench.models.mlp import mlp
from stagebench.models.rollout import HISTORY, RolloutGRU
from stagebench.tracks import pendulum

MAX_HORIZON = 4


class CriticGRU(RolloutGRU):
    log_std: nn.Linear
    critic: nn.Module

    def predict_gaussian(self, hidden_state: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        # The constant offsets of log_std and log_q only set each output's initial scale.
        return self.predict(hidden_state, state), self.log_std(hidden_state) - 2

    def predict_moments(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return V and log q for horizons of 1 to `MAX_HORIZON` steps."""
        state_value, log_q = self.critic(state).chunk(2, dim=-1)
        reward = -pendulum.cost(self.scaler.denormalise(state), 0.0).unsqueeze(-1)
        return state_value + reward * torch.arange(
            1, MAX_HORIZON + 1, device=state.device
        ), log_q - 4

    @torch.no_grad()
    def compute_critic_targets(
        self, inputs: Tensor, branch_count: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        state = inputs[:, HISTORY - 1, :2]
        zero_torque = -self.scaler.mean[2] / self.scaler.std[2]
        previous_hidden_state = self.observe(inputs[:, : HISTORY - 1])
        hidden_state = self.advance(previous_hidden_state, state, zero_torque.expand(len(state), 1))
        mean, log_std = self.predict_gaussian(hidden_state, state)
        noise = torch.randn(branch_count, *mean.shape, device=mean.device)
        child_states = (mean + log_std.exp() * noise).flatten(0, 1)
        reward = -pendulum.cost(self.scaler.denormalise(child_states), 0.0).unsqueeze(-1)
        state_value, log_q = self.predict_moments(child_states)
        # A child's horizon is one step shorter, and V = q = 0 at horizon 0.
        child_moments = [nn.functional.pad(x[:, :-1], (1, 0)) for x in (state_value, log_q.exp())]
        r, v, q = (
            x.unflatten(0, (branch_count, -1)).movedim(0, -1)
            for x in (reward.expand_as(state_value), *child_moments)
        )
        return (r + GAMMA * v).mean(-1), compute_variance_terms(r, v, q)


class BellmanRollouts(Idea):
    track: Any = "dynamics_noisy"
    fits = ("dynamics_noisy",)
    space = {"branches": 4, "lambda_var": [0.001, 0.01]}
    neutral = {"lambda_var": 0.0}
    claims = CLAIMS

    def build(self, task: Task, config: Config) -> nn.Module:
        model = super().build(task, config)
        log_std = nn.Linear(model.width, 2)
        critic = mlp(2, 32, 2 * MAX_HORIZON)
        return extend(model, CriticGRU, log_std=log_std, critic=critic)

    def loss(self, model: CriticGRU, batch: Batch, config: Config) -> Tensor:
        with outputs_of(model, "rollout") as rollouts:
            loss = super().loss(model, batch, config)
        mean, log_std = model.predict_gaussian(
            rollouts[0].memories[0], batch.inputs[:, HISTORY - 1, :2]
        )
        negative_log_likelihood = (
            ((batch.targets[:, 0] - mean) * (-log_std).exp()).square() / 2 + log_std
        ).mean()
        state_value, log_q = model.predict_moments(batch.inputs[:, HISTORY - 1, :2])
        target_value, variance_terms = model.compute_critic_targets(batch.inputs, config.branches)
        critic_loss = (
            (state_value - target_value).square()
            + sum_variance_terms(variance_terms) * (-log_q).exp()
            + log_q
        ).mean()
        return loss + config.lambda_var * (negative_log_likelihood + critic_loss)

    @torch.no_grad()
    def measure(
        self, model: CriticGRU, batch: Batch, config: Config
    ) -> Mapping[str, Tensor | float]:
        state = batch.inputs[:, HISTORY - 1, :2]
        q = model.predict_moments(state)[1][:, -1].exp()
        initial_state = model.scaler.denormalise(state)
        sampled_returns = sample_returns(initial_state.repeat(64, 1)).reshape(64, -1)
        variance_terms = model.compute_critic_targets(batch.inputs, config.branches)[1]
        measurements: dict[str, Tensor | float] = {
            term_name: variance_term[:, -1].mean()
            for term_name, variance_term in variance_terms.items()
        }
        for strategy, allocation_weights in (
            ("allocated", q.sqrt()),
            ("uniform", torch.ones_like(q)),
        ):
            start_time = time.perf_counter()
            rollout_counts = allocate_rollouts(allocation_weights, budget=4 * len(q))
            state_indices = torch.arange(len(q)).repeat_interleave(rollout_counts)
            return_estimate = (
                torch.zeros_like(q).index_add(
                    0, state_indices, sample_returns(initial_state[state_indices])
                )
                / rollout_counts
            )
            measurements[f"{strategy}_ms"] = 1000 * (time.perf_counter() - start_time)
            measurements[f"{strategy}_return_error"] = (
                (return_estimate - sampled_returns.mean(0)).square().mean()
            )
        return measurements | measure_calibration(q, sampled_returns.var(0))

    def check(self) -> Mapping[str, Tensor]:
        return check_tree()


def sample_returns(state: Tensor) -> Tensor:
    """Sample one discounted return from the simulator for each physical state."""
    discounted_return = torch.zeros(len(state))
    for k in range(MAX_HORIZON):
        state = pendulum.step(state, 0.0, torch.randn(len(state), 3))
        discounted_return -= GAMMA**k * pendulum.cost(state, 0.0)
    return discounted_return


def allocate_rollouts(allocation_weights: Tensor, budget: int) -> Tensor:
    """Return a rollout count for each state.

    Each state gets 1, and the remainder of `budget` is proportional to `allocation_weights`.
    """
    cumulative_counts = (
        allocation_weights.double().cumsum(0)
        / allocation_weights.double().sum()
        * (budget - len(allocation_weights))
    ).round()
    return 1 + cumulative_counts.diff(prepend=cumulative_counts.new_zeros(1)).long()
