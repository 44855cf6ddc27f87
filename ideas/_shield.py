"""Tighten a barrier constraint by the model's prediction error."""

import torch
from torch import Tensor


def compute_slack(barriers: Tensor, next_barriers: Tensor, margin: Tensor | float) -> Tensor:
    """Return the minimum slack of the constraints b(x') ≥ b(x)/2 + margin.

    `next_barriers` has shape [rows, candidates, barriers].
    """
    return (next_barriers - 0.5 * barriers.unsqueeze(1)).amin(-1) - margin


def select_nearest_safe_action(candidate_actions: Tensor, slack: Tensor) -> tuple[Tensor, Tensor]:
    """Return the safe candidate nearest to candidate 0, and a mask of the infeasible rows.

    A row with no safe candidate is infeasible, and gets the candidate with the largest slack.
    """
    distance = torch.where(
        slack >= 0, (candidate_actions - candidate_actions[:, :1]).abs(), torch.inf
    )
    is_infeasible = ~(slack >= 0).any(-1)
    selected_index = torch.where(is_infeasible, slack.argmax(-1), distance.argmin(-1))
    return candidate_actions.gather(-1, selected_index.unsqueeze(-1)).squeeze(-1), is_infeasible


def check_integrator(kappa: float = 1.0) -> dict[str, Tensor]:
    """Check that a feasible action is safe for all |w| ≤ ρ, given x' = x + u + w and b = 1 − x."""
    rho = 0.1
    x = torch.rand(256, 1)
    planned_action = 2 * torch.rand(256, 1) - 1
    candidate_actions = torch.cat(
        [planned_action, torch.linspace(-1, 1, 41).expand(256, -1)], dim=1
    )
    slack = compute_slack(1 - x, (1 - x - candidate_actions).unsqueeze(-1), kappa * rho)
    applied_action, is_infeasible = select_nearest_safe_action(candidate_actions, slack)
    return {
        "worst_case_crossing": (x[:, 0] + applied_action + rho - 1)[~is_infeasible].relu().max(),
        "change_to_safe_plans": (applied_action - planned_action[:, 0])[slack[:, 0] >= 0]
        .abs()
        .max(),
    }
