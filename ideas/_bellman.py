"""The Bellman recursion for the variance of a return."""

import itertools

import torch
from torch import Tensor

from stagebench import Claim

GAMMA = 0.95
CLAIMS = (
    Claim("calibration_ratio_mean", at_least=0.5, at_most=2),
    Claim("q_error_correlation_mean", at_least=0.3),
)


def compute_variance_terms(
    reward: Tensor, child_value: Tensor, q: Tensor, probabilities: Tensor | None = None
) -> dict[str, Tensor]:
    """Return the four terms of a parent's variance from its children along the last dimension.

    Without `probabilities`, the children are a sample, and Bessel's correction is applied.
    """
    child_count = reward.shape[-1]
    weights, bessel_correction = (
        (1 / child_count, child_count / (child_count - 1))
        if probabilities is None
        else (probabilities, 1)
    )

    def compute_weighted_mean(x: Tensor) -> Tensor:
        return (weights * x).sum(-1)

    r, v = (x - compute_weighted_mean(x).unsqueeze(-1) for x in (reward, child_value))
    return {
        "reward_variance": bessel_correction * compute_weighted_mean(r * r),
        "value_variance": bessel_correction * GAMMA**2 * compute_weighted_mean(v * v),
        "covariance": bessel_correction * 2 * GAMMA * compute_weighted_mean(r * v),
        "child_variance": GAMMA**2 * compute_weighted_mean(q),
    }


def sum_variance_terms(variance_terms: dict[str, Tensor]) -> Tensor:
    return torch.stack(list(variance_terms.values())).sum(0)


def measure_calibration(q: Tensor, observed_squared_error: Tensor) -> dict[str, Tensor]:
    return {
        "mean_q_recursive": q.mean(),
        "mean_observed_squared_error": observed_squared_error.mean(),
        "calibration_ratio_mean": observed_squared_error.mean() / q.mean(),
        "q_error_correlation_mean": torch.corrcoef(torch.stack([q, observed_squared_error]))[0, 1],
    }


def check_tree(omitted_term: str = "") -> dict[str, Tensor]:
    """Check that the recursion gives the variance over all 8 paths of a binary tree of depth 3."""
    rewards = [torch.randn([2] * depth) for depth in (1, 2, 3)]
    probabilities = [torch.randn([2] * depth).softmax(-1) for depth in (1, 2, 3)]
    state_value = q = torch.zeros(2, 2, 2)
    for reward, probability in zip(rewards[::-1], probabilities[::-1], strict=True):
        variance_terms = compute_variance_terms(reward, state_value, q, probability)
        q = sum_variance_terms(
            {
                term_name: variance_term
                for term_name, variance_term in variance_terms.items()
                if term_name != omitted_term
            }
        )
        state_value = (probability * (reward + GAMMA * state_value)).sum(-1)
    paths = list(itertools.product(range(2), repeat=3))
    path_steps = [
        [(rewards[k][path[: k + 1]], probabilities[k][path[: k + 1]]) for k in range(3)]
        for path in paths
    ]
    path_rewards, path_probabilities = torch.tensor(path_steps).unbind(-1)
    returns = (path_rewards * GAMMA ** torch.arange(3.0)).sum(1)
    path_weights = path_probabilities.prod(1)
    exact_variance = (path_weights * returns**2).sum() - (path_weights * returns).sum() ** 2
    return {"tree_variance": (q - exact_variance).abs()}
