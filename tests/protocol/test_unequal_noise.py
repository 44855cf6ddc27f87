"""Tuning where the noise differs between configs, or the arms share it at only some configs."""

import math
import random
from collections import Counter

import numpy as np
import pytest

from stagebench.protocol.posterior import Posterior
from stagebench.protocol.search_space import SearchSpace
from stagebench.records.plan import SEQUENTIAL_LOOKS
from synthetic import LEARNING_RATES, build_arm_plan, build_plan, get_verdict, run_to_last_look


@pytest.mark.parametrize("noise_seed", range(4))
@pytest.mark.parametrize("baseline_loss_at_high_rate", [1, math.nan])
def test_idea_that_only_allows_higher_rates_helps(baseline_loss_at_high_rate, noise_seed):
    """Like gradient clipping, the idea equals the baseline, seed by seed, at all lower rates."""

    def compute_loss(spec, _):
        learning_rate = spec.config["lr"]
        noise = random.Random(f"{noise_seed} {spec.seed} {learning_rate}").gauss(0, 0.2)
        if spec.arm == "baseline" and learning_rate > 0.02:
            return baseline_loss_at_high_rate + noise
        return 0.15 * math.log(learning_rate / 0.08) ** 2 + noise

    plan = build_plan({"lr": LEARNING_RATES})
    assert get_verdict(run_to_last_look(plan, compute_loss)) == "helps"


def test_choice_with_bad_first_seed_is_trained_again():
    trained_counts = Counter()

    def compute_loss(spec, noise):
        choice = spec.config["agent"]
        trained_counts[spec.arm, choice] += 1
        is_first_training = trained_counts[spec.arm, choice] == 1
        if choice == "c" and not (spec.arm == "baseline" and is_first_training):
            return 0.01 * noise
        return 1 + (choice == "c") + 0.01 * noise

    plan = build_plan({"agent": list("abcdef")}, looks=SEQUENTIAL_LOOKS[:1])
    outcome = run_to_last_look(plan, compute_loss)
    assert outcome.comparison_set.leaders["baseline"] == {"agent": "c"}
    assert get_verdict(outcome) not in ("helps", "harms")


def test_warp_does_not_hide_bad_seeds_of_config():
    space = SearchSpace(build_arm_plan("idea", {"agent": list("abcde")}))
    losses = 1 + 0.01 * np.random.default_rng(0).standard_normal((5, 8))
    losses[0] = [0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 9, 9]
    config_indices, seeds = np.indices(losses.shape).reshape(2, -1)
    posterior = Posterior(space, config_indices[:, None], seeds, losses.ravel())
    assert list(posterior.iterate_ranked_configs())[-1] == {"agent": "a"}
