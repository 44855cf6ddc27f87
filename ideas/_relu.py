"""Measure whether a ReLU layer is affine (all pre-activations positive) and observable."""

import torch
from torch import Tensor

from stagebench import Batch, Claim
from stagebench.models.rollout import RolloutGRU

UNIT_COUNT, OBSERVED_UNIT_COUNT = 8, 2
CLAIMS = (
    Claim("negative_preactivation_fraction", at_most=0.1),
    Claim("mean_relu_affine_gap", at_most=0.5, against="ratio"),
)


def compute_positivity_loss(preactivation: Tensor) -> Tensor:
    return (-preactivation).relu().square().mean()


def measure_affine_regime(
    model: RolloutGRU, batch: Batch, preactivation: Tensor
) -> dict[str, Tensor]:
    perturbed_output = model(batch.inputs + 1e-3 * torch.randn_like(batch.inputs))
    return {
        "negative_preactivation_fraction": (preactivation < 0).float().mean(),
        "mean_relu_affine_gap": (-preactivation).relu().mean(),
        "finite_difference_output_change": (perturbed_output - model(batch.inputs)).square().mean(),
    }


def compute_observability_matrix(recurrence_matrix: Tensor, preactivations: list[Tensor]) -> Tensor:
    """Return the observability matrix O = [C; C J₁; C J₂J₁; …] of each example.

    Jₖ = diag(aₖ > 0) A, where A is `recurrence_matrix`.
    C selects the first `OBSERVED_UNIT_COUNT` units.
    """
    identity = torch.eye(UNIT_COUNT, device=recurrence_matrix.device)
    jacobian_products = [identity.expand(len(preactivations[0]), -1, -1)]
    for preactivation in preactivations:
        jacobian_products.append(
            (preactivation > 0).unsqueeze(-1) * (recurrence_matrix @ jacobian_products[-1])
        )
    return torch.cat([product[:, :OBSERVED_UNIT_COUNT] for product in jacobian_products], dim=1)


def check_shift() -> dict[str, Tensor]:
    """Check that a cyclic shift by 2 makes all 8 units observable in 4 steps, given aₖ > 0."""
    shift_matrix = torch.eye(UNIT_COUNT).roll(OBSERVED_UNIT_COUNT, dims=1)
    input_terms = 1 + torch.rand(3, 16, UNIT_COUNT)
    initial_state = 1 + torch.rand(16, UNIT_COUNT)
    perturbation = 0.01 * torch.randn(16, UNIT_COUNT)

    def run_rnn(state: Tensor, is_affine: bool = False) -> tuple[Tensor, list[Tensor]]:
        states = [state]
        preactivations = []
        for input_term in input_terms:
            preactivations.append(states[-1] @ shift_matrix.T + input_term)
            states.append(preactivations[-1] if is_affine else preactivations[-1].relu())
        return torch.cat(
            [state[:, :OBSERVED_UNIT_COUNT] for state in states], dim=1
        ), preactivations

    outputs, preactivations = run_rnn(initial_state)
    observability_matrix = compute_observability_matrix(shift_matrix, preactivations)
    expected_change = (observability_matrix @ perturbation.unsqueeze(-1)).squeeze(-1)
    unshifted_matrix = compute_observability_matrix(torch.eye(UNIT_COUNT), preactivations)
    return {
        "max_affine_difference": (outputs - run_rnn(initial_state, is_affine=True)[0]).abs().max(),
        "negative_fraction": (torch.stack(preactivations) < 0).double().mean(),
        "max_perturbation_residual": (
            run_rnn(initial_state + perturbation)[0] - outputs - expected_change
        )
        .abs()
        .max(),
        "determinant": (torch.linalg.det(observability_matrix).abs() - 1).abs().max(),
        "rank_without_shift": (torch.linalg.matrix_rank(unshifted_matrix) - OBSERVED_UNIT_COUNT)
        .abs()
        .max(),
    }
