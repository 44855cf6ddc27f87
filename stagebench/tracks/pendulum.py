"""A damped, driven pendulum in physical units.

A state is [..., (θ, ω)], and θ = 0 is the stable equilibrium.
"""

import torch
from torch import Tensor

DT = 0.05
MAX_TORQUE = 2.0
GOAL = 1.1
"""The minimum-cost angle. GOAL is outside the safe set, so an optimal planner is unsafe."""


def step(state: Tensor, torque: Tensor | float, noise: Tensor | None = None) -> Tensor:
    """Return the state after one semi-implicit Euler step.

    `noise` contains standard normal samples of shape [..., 3].
    """
    angle, velocity = state.unbind(-1)
    velocity = velocity + DT * (-5 * angle.sin() - 0.2 * velocity + 4 * torque)
    next_state = torch.stack([angle + DT * velocity, velocity], dim=-1)
    if noise is None:
        return next_state
    # The velocity noise is bimodal with unit variance, so a Gaussian model is misspecified.
    angle_noise, mode_noise, velocity_noise = noise.unbind(-1)
    disturbance = torch.stack(
        [0.2 * angle_noise, 0.9 * mode_noise.sign() + 0.436 * velocity_noise], dim=-1
    )
    return next_state + (0.03 + 0.1 * angle.sin().abs()).unsqueeze(-1) * disturbance


def cost(state: Tensor, torque: Tensor | float) -> Tensor:
    """Return the quadratic cost of the angle's error from `GOAL`, the velocity and `torque`."""
    angle, velocity = state.unbind(-1)
    return (angle - GOAL).square() + 0.1 * velocity.square() + 0.01 * torque**2


def barrier(state: Tensor) -> Tensor:
    """Return the barrier values [..., (b₊, b₋)]. A state is safe if both are >= 0."""
    lookahead_angle = state[..., 0] + 0.25 * state[..., 1]
    return torch.stack([1 - lookahead_angle, 1 + lookahead_angle], dim=-1)


def sample_trajectories(*counts: int, steps: int, noisy: bool) -> tuple[Tensor, Tensor]:
    """Simulate random trajectories: return states [n, steps + 1, 2] and torques [n, steps].

    n is `sum(counts)`. The groups are sampled in order, so a later count does not affect the
    samples of an earlier group.
    """
    sampled_inputs = zip(
        *(_sample_trajectory_inputs(trajectory_count, steps, noisy) for trajectory_count in counts),
        strict=True,
    )
    initial_states, torques, noises = map(torch.cat, sampled_inputs)
    states = [initial_states]
    for step_index, torque in enumerate(torques.unbind(1)):
        states.append(step(states[-1], torque, noises[:, step_index] if noisy else None))
    return torch.stack(states, dim=1), torques


def _sample_trajectory_inputs(
    trajectory_count: int, step_count: int, is_noisy: bool
) -> tuple[Tensor, Tensor, Tensor]:
    initial_states = uniform(trajectory_count, 2) * torch.tensor([1.5, 2.0])
    torques = (1.5 * uniform(trajectory_count, 1) + uniform(trajectory_count, step_count)).clamp(
        -MAX_TORQUE, MAX_TORQUE
    )
    if not is_noisy:
        return initial_states, torques, torch.empty(trajectory_count, 0)
    return (
        initial_states,
        torques,
        torch.stack([torch.randn(trajectory_count, 3) for _ in range(step_count)], dim=1),
    )


def uniform(*shape: int) -> Tensor:
    """Sample a tensor of `shape` from U(−1, 1)."""
    return 2 * torch.rand(shape) - 1
