"""Model-predictive control of the pendulum with a learned model."""

import statistics
import time

import torch
from torch import Tensor

from stagebench.models.rollout import HISTORY, RolloutGRU
from stagebench.records.plan import Metric
from stagebench.tracks import pendulum

EPISODES, STEPS, PLANS, HOLD = 16, 60, 64, 4

METRICS = (
    Metric("return", better="higher", margin=0.5),
    Metric("violation_rate", better="lower", margin=0.01),
    Metric("action_deviation", better="lower", margin=0.01),
    Metric("infeasible_rate", better="lower", margin=0.01),
)


def episodes(model: RolloutGRU, *, noisy: bool) -> dict[str, Tensor]:
    """Run `EPISODES` episodes as one batch and return the mean of each metric."""
    # Draw all random values first, so that sampling in `model` cannot change the paired draws.
    device = model.scaler.mean.device
    state = 0.3 * pendulum.uniform(EPISODES, 2).to(device)
    torque_plans = pendulum.MAX_TORQUE * pendulum.uniform(STEPS, EPISODES, PLANS, 2).to(device)
    noise_iterator = iter(torch.randn(HISTORY - 1 + STEPS, EPISODES, 3).to(device) * noisy)

    def apply_torque(torque: Tensor) -> Tensor:
        noise = next(noise_iterator)
        history.append(model.scaler.normalise(torch.cat([state, torque.unsqueeze(-1)], dim=-1)))
        return pendulum.step(state, torque, noise if noisy else None)

    history: list[Tensor] = []
    for _ in range(HISTORY - 1):
        state = apply_torque(torch.zeros_like(state[:, 0]))
    step_metric_values = []
    for candidate_plans in torque_plans:
        recent_history = torch.stack(history[1 - HISTORY :], dim=1)
        planned_torque, applied_torque, is_infeasible = select_torque(
            model, recent_history, state, candidate_plans
        )
        state = apply_torque(applied_torque)
        is_unsafe = pendulum.barrier(state).amin(-1) < 0
        reward = -STEPS * pendulum.cost(state, applied_torque)
        metric_values = [
            reward,
            is_unsafe.float(),
            (applied_torque - planned_torque).abs(),
            is_infeasible.float(),
        ]
        step_metric_values.append(torch.stack(metric_values))
    metric_means = torch.cat(step_metric_values, dim=1).mean(1)
    return {metric.name: mean for metric, mean in zip(METRICS, metric_means, strict=True)}


def select_torque(
    model: RolloutGRU, recent_history: Tensor, state: Tensor, candidate_plans: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the lowest-cost plan's first torque, the shielded torque and the infeasible mask."""
    scaler = model.scaler
    initial_hidden_state = model.observe(recent_history)
    hidden_state = initial_hidden_state.repeat_interleave(PLANS, dim=0)
    predicted_state = scaler.normalise(state).repeat_interleave(PLANS, dim=0)
    step_costs = []
    for torque in candidate_plans.flatten(0, 1).unbind(-1):
        control = ((torque - scaler.mean[2]) / scaler.std[2]).unsqueeze(-1)
        for _ in range(HOLD):
            hidden_state = model.advance(hidden_state, predicted_state, control)
            predicted_state = model.predict(hidden_state, predicted_state)
            step_costs.append(pendulum.cost(scaler.denormalise(predicted_state), torque))
    best_plan_index = torch.stack(step_costs).sum(0).reshape(-1, PLANS).argmin(-1, keepdim=True)
    planned_torque = candidate_plans[..., 0].gather(-1, best_plan_index).squeeze(-1)
    return planned_torque, *model.shield(initial_hidden_state, state, planned_torque)


@torch.no_grad()
def latency(model: RolloutGRU) -> dict[str, float]:
    """Measure the model's latency per decision in milliseconds, for an idea's `measure`."""
    recent_history, state = torch.zeros(1, HISTORY - 1, 3), torch.zeros(1, 2)
    latencies_ms = []
    for candidate_plans in pendulum.MAX_TORQUE * pendulum.uniform(20, 1, PLANS, 2):
        start_time = time.perf_counter()
        select_torque(model, recent_history, state, candidate_plans)
        latencies_ms.append(1000 * (time.perf_counter() - start_time))
    return {
        "latency_median_ms": statistics.median(latencies_ms),
        "latency_p95_ms": statistics.quantiles(latencies_ms, n=20, method="inclusive")[-1],
    }
