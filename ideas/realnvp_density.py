"""Model the next state's density with a conditional flow, against a Gaussian."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from _flow import CLAIMS, Flow, check_flow, measure_flow_errors
from stagebench import Batch, Claim, Config, Idea, Task, extend
from stagebench.models.rollout import HISTORY, RolloutGRU
from stagebench.tracks.closed_loop import latency

SAMPLE_COUNT = 16
CHI2_QUANTILE_90 = 4.605  # the 0.9 quantile of ‖z‖², for a standard normal z in two dimensions


class Density(RolloutGRU):
    """x' = μ(e) + exp(ℓ(e)) · F(z; e). A planner follows z = 0; `forward` averages rollouts."""

    log_scale: nn.Linear
    flow: Flow

    def predict_location(self, hidden_state: Tensor, state: Tensor) -> Tensor:
        return super().predict(hidden_state, state)

    def predict(self, hidden_state: Tensor, state: Tensor, z: Tensor | None = None) -> Tensor:
        flow_output = self.flow(torch.zeros_like(state) if z is None else z, hidden_state)[0]
        return (
            self.predict_location(hidden_state, state)
            + self.log_scale(hidden_state).exp() * flow_output
        )

    def infer_latent(
        self, hidden_state: Tensor, state: Tensor, next_state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the latent z of an observed `next_state`, and the log density of that state."""
        log_scale = self.log_scale(hidden_state)
        residual = next_state - self.predict_location(hidden_state, state)
        z, log_det = self.flow.inverse(residual * (-log_scale).exp(), hidden_state)
        return z, -(z.square() / 2 + log_scale).sum(-1) - log_det - math.log(2 * math.pi)

    def log_density(self, history: Tensor, next_state: Tensor) -> Tensor:
        return self.infer_latent(self.observe(history), history[:, -1, :2], next_state)[1]

    def forward(self, inputs: Tensor) -> Tensor:
        hidden_state = self.observe(inputs[:, :HISTORY]).repeat(SAMPLE_COUNT, 1)
        state = inputs[:, HISTORY - 1, :2].repeat(SAMPLE_COUNT, 1)
        states = [self.predict(hidden_state, state, torch.randn_like(state))]
        for control in inputs[:, HISTORY:, 2:].repeat(SAMPLE_COUNT, 1, 1).unbind(1):
            hidden_state = self.advance(hidden_state, states[-1], control)
            states.append(self.predict(hidden_state, states[-1], torch.randn_like(state)))
        return torch.stack(states, dim=1).unflatten(0, (SAMPLE_COUNT, -1)).mean(0)


class Gaussian(Idea):
    space = {"n_train": [800, 3200]}

    def build(self, task: Task, config: Config) -> Density:
        model = super().build(task, config)
        log_scale = nn.Linear(model.width, 2)
        return extend(model, Density, log_scale=log_scale, flow=Flow(0, model.width))

    def loss(self, model: Density, batch: Batch, config: Config) -> Tensor:
        """Return the mean one-step negative log-likelihood, given the true preceding states."""
        future_inputs = torch.cat([batch.targets[:, :-1], batch.inputs[:, HISTORY:, 2:]], dim=-1)
        teacher_forced_inputs = torch.cat([batch.inputs[:, :HISTORY], future_inputs], dim=1)
        hidden_states = model.gru(teacher_forced_inputs)[0][:, HISTORY - 1 :]
        states = teacher_forced_inputs[:, HISTORY - 1 :, :2]
        flattened_transitions = (
            tensor.flatten(0, 1) for tensor in (hidden_states, states, batch.targets)
        )
        return -model.infer_latent(*flattened_transitions)[1].mean()


class RealNVPDensity(Gaussian):
    baseline = Gaussian
    track = "dynamics_noisy"
    fits = ("dynamics_noisy",)
    metric = "nll"
    secondary = ("mse_16_steps", "return", "violation_rate")
    space = {"K": [2, 4, 8], "width": [16, 32]}
    neutral = {"K": 0}
    claims = (
        Claim("nll", at_most=-0.05, against="difference"),
        Claim("coverage", at_least=0.85, at_most=0.95),
        *CLAIMS,
    )

    def build(self, task: Task, config: Config) -> Density:
        model = super().build(task, config)
        model.flow = Flow(config.K, model.width, config.width)
        return model

    def measure(self, model: Density, batch: Batch, config: Config) -> Mapping[str, Tensor | float]:
        hidden_state = model.observe(batch.inputs[:, :HISTORY])
        z, log_density = model.infer_latent(
            hidden_state, batch.inputs[:, HISTORY - 1, :2], batch.targets[:, 0]
        )
        fit_measurements = {
            "nll": -log_density.mean(),
            "coverage": (z.square().sum(-1) <= CHI2_QUANTILE_90).float().mean(),
        }
        return {
            **fit_measurements,
            **measure_flow_errors(model.flow, z, hidden_state),
            **latency(model),
        }

    def check(self) -> Mapping[str, Tensor]:
        return check_flow()
