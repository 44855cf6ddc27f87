"""Predict a driven pendulum four steps ahead, from eight steps of history."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stagebench.models.rollout import HISTORY, RolloutGRU, Scaler
from stagebench.records.config import Config
from stagebench.records.plan import Metric
from stagebench.tracks import closed_loop, pendulum
from stagebench.tracks.base import Track
from stagebench.tracks.data import Batch, Splits, Task

HORIZON, LONG_HORIZON, HELD_OUT = 4, 16, 300


class Dynamics(Track):
    """Four-step rollouts of a driven pendulum, simulated anew for each seed."""

    name = "dynamics"
    model_name = "rnn_small"
    space = {"hidden": 32, "n_train": 800, "n_test": HELD_OUT}
    costly_metrics = (
        Metric("nll", better="lower", margin=0.01),
        Metric("mse_16_steps", better="lower", scale="log", margin=0.05),
        *closed_loop.METRICS,
    )
    simulated = True
    noisy = False

    def data(self, config: Config) -> Splits:
        # Draw the training data last, so that `n_train` does not change the held-out splits.
        split_sizes = [config.n_test, HELD_OUT, HELD_OUT, config.n_train]
        step_count = HISTORY + HORIZON - 1
        states, torques = pendulum.sample_trajectories(
            *split_sizes, steps=step_count, noisy=self.noisy
        )
        train_tensors = (
            states[-config.n_train :].flatten(0, 1),
            torques[-config.n_train :].reshape(-1, 1),
        )
        mean = torch.cat([train_tensor.mean(0) for train_tensor in train_tensors])
        std = torch.cat([train_tensor.std(0) for train_tensor in train_tensors])
        inputs, targets = build_examples(states, torques, Scaler(mean, std))
        test, validation, calibration, train = (
            Batch(*split).clone()
            for split in zip(inputs.split(split_sizes), targets.split(split_sizes), strict=True)
        )
        return Splits(train, validation, test, calibration, mean=mean, std=std)

    def model(self, task: Task, config: Config) -> nn.Module:
        return RolloutGRU(
            nn.GRU(3, config.hidden, batch_first=True),
            nn.Linear(config.hidden, 2),
            Scaler(task.facts["mean"], task.facts["std"]),
        )

    def evaluate(self, model: Any, batch: Batch, names: Collection[str]) -> Mapping[str, Tensor]:
        scores: dict[str, Tensor] = {}
        if any(metric.name in names for metric in closed_loop.METRICS):
            scores |= closed_loop.episodes(model, noisy=self.noisy)
        if "nll" in names:
            scores["nll"] = -model.log_density(
                batch.inputs[:, :HISTORY], batch.targets[:, 0]
            ).mean()
        if "mse_16_steps" in names:
            step_count = HISTORY + LONG_HORIZON - 1
            trajectories = pendulum.sample_trajectories(
                HELD_OUT, steps=step_count, noisy=self.noisy
            )
            states, torques = (tensor.to(batch.inputs.device) for tensor in trajectories)
            inputs, targets = build_examples(states, torques, model.scaler)
            scores["mse_16_steps"] = self.loss(model(inputs), targets)
        return scores


class NoisyDynamics(Dynamics):
    """The pendulum with bimodal process noise that grows with the angle."""

    name = "dynamics_noisy"
    noisy = True


def build_examples(states: Tensor, torques: Tensor, scaler: Scaler) -> Batch:
    """Convert trajectories to a standardised batch whose targets are the states after `HISTORY`."""
    normalized_steps = scaler.normalise(torch.cat([states[:, :-1], torques.unsqueeze(-1)], dim=-1))
    future_controls = functional.pad(normalized_steps[:, HISTORY:, 2:], (2, 0))
    return Batch(
        torch.cat([normalized_steps[:, :HISTORY], future_controls], 1),
        scaler.normalise(states[:, HISTORY:]),
    )
