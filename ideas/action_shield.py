"""Shield a planner with a barrier that is tightened by a conformal bound on model error."""

import copy
import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from _shield import check_integrator, compute_slack, select_nearest_safe_action
from stagebench import Batch, Claim, Config, Idea, Task, extend
from stagebench.models.rollout import RolloutGRU
from stagebench.tracks import closed_loop, pendulum


class Shielded(RolloutGRU):
    rho: Tensor
    kappa: Tensor

    def shield(self, hidden_state: Tensor, state: Tensor, torque: Tensor) -> tuple[Tensor, Tensor]:
        # A grid search replaces the quadratic program, since a GRU is not affine in the torque.
        torque_grid = pendulum.MAX_TORQUE * torch.linspace(-1, 1, 41, device=torque.device)
        candidate_torques = torch.cat(
            [torque.unsqueeze(-1), torque_grid.expand(len(torque), -1)], dim=-1
        )
        candidate_count = candidate_torques.shape[1]
        candidate_inputs = torch.cat(
            [state.repeat_interleave(candidate_count, dim=0), candidate_torques.reshape(-1, 1)],
            dim=-1,
        )
        x, control = self.scaler.normalise(candidate_inputs).split(2, dim=-1)
        next_hidden_state = self.advance(
            hidden_state.repeat_interleave(candidate_count, dim=0), x, control
        )
        next_state = self.scaler.denormalise(self.predict(next_hidden_state, x)).unflatten(
            0, (-1, candidate_count)
        )
        slack = compute_slack(
            pendulum.barrier(state), pendulum.barrier(next_state), self.kappa * self.rho
        )
        return select_nearest_safe_action(candidate_torques, slack)


class UntightenedShield(Idea):
    def build(self, task: Task, config: Config) -> nn.Module:
        rho, kappa = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))
        return extend(super().build(task, config), Shielded, rho=rho, kappa=kappa)

    @torch.no_grad()
    def finish(self, model: Shielded, task: Task, config: Config) -> None:
        super().finish(model, task, config)
        assert task.calibration is not None
        predicted_and_actual_states = (
            model(task.calibration.inputs)[:, 0],
            task.calibration.targets[:, 0],
        )
        predicted_barrier, actual_barrier = (
            pendulum.barrier(model.scaler.denormalise(state))[:, 0]
            for state in predicted_and_actual_states
        )
        model.rho.copy_(
            (predicted_barrier - actual_barrier)
            .abs()
            .kthvalue(math.ceil(0.95 * (len(actual_barrier) + 1)))
            .values
        )


class ActionShield(UntightenedShield):
    baseline = UntightenedShield
    track = "dynamics_noisy"
    fits = ("dynamics_noisy",)
    metric = "violation_rate"
    tuning_metric = "mse"  # violation_rate would favor an inaccurate, conservative model
    secondary = ("return", "action_deviation", "infeasible_rate")
    space = {"kappa": 1.0}  # margin = the full conformal bound
    neutral = {"kappa": 0.0}
    claims = (
        Claim("full_violation_rate", at_most=0.05),
        Claim("violation_ratio", at_most=0.5),
        Claim("full_infeasible_rate", at_most=0.05),
        Claim("full_return", at_least=-20),  # zero torque is also safe, with a return of −74
    )

    def finish(self, model: Shielded, task: Task, config: Config) -> None:
        super().finish(model, task, config)
        model.kappa.fill_(config.kappa)

    @torch.no_grad()
    def measure(
        self, model: Shielded, batch: Batch, config: Config
    ) -> Mapping[str, Tensor | float]:
        """Run the same episodes at kappa = 1 ("full") and kappa = 0, ignoring `config.kappa`."""
        model = copy.deepcopy(model)
        episode_metrics = []
        for kappa in (1.0, 0.0):
            model.kappa.fill_(kappa)
            with torch.random.fork_rng(devices=()):
                episode_metrics.append(closed_loop.episodes(model, noisy=True))
        tightened_metrics, untightened_metrics = episode_metrics
        return {
            **{
                f"full_{metric_name}": metric_value
                for metric_name, metric_value in tightened_metrics.items()
            },
            "violation_ratio": tightened_metrics["violation_rate"]
            / untightened_metrics["violation_rate"],
            "rho": model.rho,
            **closed_loop.latency(model),
        }

    def check(self) -> Mapping[str, Tensor]:
        return check_integrator()
