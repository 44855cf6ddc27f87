"""A control-affine Koopman generator ż = Az + uBz, and a value function that should solve HJB."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from stagebench import Batch, Claim, Config, Idea, extend, outputs_of
from stagebench.models.rollout import HISTORY, RolloutGRU
from stagebench.tracks import pendulum

BETA = 1.0


def compute_hjb_terms(
    value_function: Callable[[Tensor], Tensor], z: Tensor, drift: Tensor, control_field: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the drift and control terms of δ = cost + (∇V·drift − βV) + u (∇V·control_field)."""
    with torch.enable_grad():
        z = z.clone().requires_grad_()
        v = value_function(z)
        value_gradient = torch.autograd.grad(v.sum(), z, create_graph=True)[0]
    return (value_gradient * drift).sum(-1) - BETA * v.squeeze(-1), (
        value_gradient * control_field
    ).sum(-1)


class Critic(RolloutGRU):
    lift: Callable[[Tensor], Tensor]
    drift: nn.Linear
    steer: nn.Linear
    value: nn.Sequential

    def to_physical_units(self, states: Tensor, controls: Tensor) -> tuple[Tensor, Tensor]:
        physical_rows = self.scaler.denormalise(torch.cat([states, controls], dim=-1)).flatten(0, 1)
        return physical_rows[:, :2], physical_rows[:, 2]

    def get_transitions(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return (state, torque, next_state) in physical units, one row per target."""
        states = torch.cat([batch.inputs[:, HISTORY - 1 : HISTORY, :2], batch.targets[:, :-1]], 1)
        next_state = self.scaler.denormalise(batch.targets).flatten(0, 1)
        return *self.to_physical_units(states, batch.inputs[:, HISTORY - 1 :, 2:]), next_state

    def compute_derivatives(
        self, state: Tensor, torque: Tensor, next_state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return ż from finite differences and ż from the generator."""
        z = self.lift(state)
        generator_derivative = self.drift(z) + torque.unsqueeze(-1) * self.steer(z)
        return (self.lift(next_state) - z) / pendulum.DT, generator_derivative

    def compute_residual(
        self, state: Tensor, torque: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return δ and the torque at which it is evaluated, by default the minimizer of δ."""
        z = self.lift(state)
        drift_term, control_term = compute_hjb_terms(self.value, z, self.drift(z), self.steer(z))
        if torque is None:
            torque = (-control_term / 0.02).clamp(-pendulum.MAX_TORQUE, pendulum.MAX_TORQUE)
        return pendulum.cost(state, torque) + drift_term + torque * control_term, torque


def add_critic(model: RolloutGRU, lift: Callable[[Tensor], Tensor], feature_count: int) -> Critic:
    """Extend `model` with a critic. `lift` maps a physical state to `feature_count` features."""
    drift, control_field = (nn.Linear(feature_count, feature_count, bias=False) for _ in range(2))
    value_network = nn.Sequential(
        nn.Linear(feature_count, 32), nn.Tanh(), nn.Linear(32, 1), nn.Softplus()
    )
    return extend(model, Critic, lift=lift, drift=drift, steer=control_field, value=value_network)


class KoopmanCritic(Idea):
    fits = ("dynamics", "dynamics_noisy")
    neutral = {"lambda_hjb": 0.0}
    claims = (Claim("generator_error_ratio", at_most=0.2), Claim("hjb_residual_ratio", at_most=0.2))
    optimal = False
    """Whether δ is evaluated at the optimal torque instead of the recorded torque."""

    def loss(self, model: Critic, batch: Batch, config: Config) -> Tensor:
        with outputs_of(model) as predictions:
            loss = super().loss(model, batch, config)
        observed_derivative, generator_derivative = model.compute_derivatives(
            *model.get_transitions(batch)
        )
        # Evaluate δ at the predicted states, so that the gradient of δ reaches the GRU.
        state, torque = model.to_physical_units(
            predictions[0][:, :-1], batch.inputs[:, HISTORY:, 2:]
        )
        delta = model.compute_residual(state, None if self.optimal else torque)[0]
        critic_loss = (observed_derivative - generator_derivative).square().sum(
            -1
        ).mean() + delta.square().mean()
        return loss + config.lambda_hjb * critic_loss

    def measure(self, model: Critic, batch: Batch, config: Config) -> dict[str, Tensor]:
        state, torque, next_state = model.get_transitions(batch)
        observed_derivative, generator_derivative = model.compute_derivatives(
            state, torque, next_state
        )
        # Evaluate the residual with the simulator's ż, not with the generator's estimate.
        torque = model.compute_residual(state)[1] if self.optimal else torque
        z_dot = model.compute_derivatives(state, torque, pendulum.step(state, torque))[0]
        cost = pendulum.cost(state, torque)
        delta = cost + compute_hjb_terms(model.value, model.lift(state), z_dot, z_dot)[0]
        return {
            "observed_derivative_rms": _compute_rms(observed_derivative),
            "observed_hjb_residual_rms": _compute_rms(delta),
            "generator_error_ratio": _compute_rms(observed_derivative - generator_derivative)
            / _compute_rms(observed_derivative),
            "hjb_residual_ratio": _compute_rms(delta) / _compute_rms(cost),
        }

    def check(self) -> dict[str, Tensor]:
        return check_scalar_system()


def check_scalar_system(weight: float = 1.0) -> dict[str, Tensor]:
    """Check that V = x² gives δ = (x + u)², minimal at u = −x, for ẋ = x/2 + u and c = x² + u²."""
    x, u = torch.randn(2, 64)
    z = torch.stack([torch.ones_like(x), x, x**2], dim=-1)
    drift = z @ torch.diag(torch.tensor([0, 0.5, 1]))
    control_field = z @ torch.diag(torch.tensor([1.0, 2.0]), diagonal=-1).T
    z_dot = torch.stack([0 * x, x / 2 + u, 2 * x * (x / 2 + u)], dim=-1)
    drift_term, control_term = compute_hjb_terms(
        lambda z: weight * z[:, 2:], z, drift, control_field
    )
    return {
        "generator": (drift + u.unsqueeze(-1) * control_field - z_dot).abs().max(),
        "residual": (x**2 + u**2 + drift_term + u * control_term - (x + u) ** 2).abs().max(),
        "minimiser": (-control_term / 2 + x).abs().max(),
    }


def _compute_rms(tensor: Tensor) -> Tensor:
    return tensor.square().mean().sqrt()
