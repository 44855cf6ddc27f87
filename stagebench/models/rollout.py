"""`rnn_small`: a GRU that predicts a controlled system's next states."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

HISTORY = 8
"""The number of input rows that contain a state. Later rows contain only the control."""


class Rollout(NamedTuple):
    prediction: Tensor
    """The predicted states, of shape [examples, steps, 2]."""
    memories: list[Tensor]
    """The hidden state from which each step was predicted, of shape [examples, width]."""


class Scaler(nn.Module):
    """A converter of (θ, ω) or (θ, ω, u) between physical and standardised units."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean.clone())
        self.register_buffer("std", std.clone())

    def normalise(self, physical: Tensor) -> Tensor:
        width = physical.shape[-1]
        return (physical - self.mean[:width]) / self.std[:width]

    def denormalise(self, standard: Tensor) -> Tensor:
        width = standard.shape[-1]
        return standard * self.std[:width] + self.mean[:width]


class RolloutGRU(nn.Module):
    """An autoregressive GRU over inputs of shape [examples, rows, (θ, ω, u)].

    Each prediction is fed back with the next control. A subclass overrides `observe` or `predict`,
    and is applied with `stagebench.extend`.
    """

    def __init__(self, gru: nn.GRU, head: nn.Linear, scaler: Scaler) -> None:
        super().__init__()
        self.gru, self.head, self.scaler = gru, head, scaler

    @property
    def parts(self) -> tuple[nn.GRU, nn.Linear, Scaler]:
        return self.gru, self.head, self.scaler

    @property
    def width(self) -> int:
        return self.gru.hidden_size

    def observe(self, steps: Tensor, hidden_state: Tensor | None = None) -> Tensor:
        """Return the hidden state after `steps`, of shape [examples, rows, (θ, ω, u)]."""
        initial_state = None if hidden_state is None else hidden_state.unsqueeze(0)
        return self.gru(steps, initial_state)[1].squeeze(0)

    def predict(self, hidden_state: Tensor, state: Tensor) -> Tensor:
        """Predict the successor of `state`, the last observed state."""
        return self.head(hidden_state)

    def advance(self, hidden_state: Tensor, state: Tensor, control: Tensor) -> Tensor:
        """Return the hidden state after one more step. `control` has shape [examples, 1]."""
        return self.observe(torch.cat([state, control], dim=-1).unsqueeze(1), hidden_state)

    def shield(self, hidden_state: Tensor, state: Tensor, torque: Tensor) -> tuple[Tensor, Tensor]:
        """Return the torque that replaces the planned `torque`, and whether no torque was safe.

        `state` and `torque` are in physical units, and are not yet encoded in `hidden_state`.
        """
        return torque, torch.zeros_like(torque, dtype=torch.bool)

    def rollout(self, inputs: Tensor) -> Rollout:
        hidden_states = [self.observe(inputs[:, :HISTORY])]
        states = [self.predict(hidden_states[-1], inputs[:, HISTORY - 1, :2])]
        for control in inputs[:, HISTORY:, 2:].unbind(1):
            hidden_states.append(self.advance(hidden_states[-1], states[-1], control))
            states.append(self.predict(hidden_states[-1], states[-1]))
        return Rollout(torch.stack(states, dim=1), hidden_states)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.rollout(inputs).prediction
