"""Optima that the declared space makes hard to see. In each case, the true effect is zero."""

import math
import random

import numpy as np
import pytest
from optuna.distributions import FloatDistribution

from stagebench.protocol.axes import build_axis
from stagebench.protocol.budget import TrainingBudget
from stagebench.protocol.sequential_test import run_looks
from stagebench.records.plan import EARLY_LOOKS, SEQUENTIAL_LOOKS, Range
from synthetic import build_plan, get_verdict, make_trainer

RATES = [1e-4, 1e-3, 1e-2]


@pytest.fixture(params=range(3))
def run_study(request):
    """Return a function that runs a study under a budget, and returns its verdict and outcome."""

    def run_budgeted_study(space, compute_mean_loss):
        def compute_loss(spec, _):
            noise = random.Random(f"{request.param}{spec.key}").gauss(0, 0.005)
            return compute_mean_loss(spec) + noise

        plan = build_plan(space, looks=(*EARLY_LOOKS, *SEQUENTIAL_LOOKS))
        *_, outcome = run_looks(plan, make_trainer(compute_loss), TrainingBudget(150))
        return get_verdict(outcome), outcome

    return run_budgeted_study


def compute_bowl(value, best_value, curvature):
    """Return a loss that is quadratic in log(value) near `best_value`, and saturates at 1."""
    return -math.expm1(-curvature * math.log((value + 1e-9) / best_value) ** 2)


@pytest.mark.parametrize("name", ["wd", "penalty"])
def test_small_optimum_in_range_from_zero_is_found(name, run_study):
    def compute_mean_loss(spec):
        best_value = 1e-3 if spec.arm == "baseline" else 0.05
        return 0.3 * compute_bowl(spec.config[name], best_value, 0.05)

    verdict, outcome = run_study({name: FloatDistribution(0, 0.1)}, compute_mean_loss)
    assert verdict == "negligible"
    assert outcome.comparison_set.leaders["baseline"][name] < 0.005


@pytest.mark.parametrize("high", [1e-6, 0.5, 1, 3000.0])
def test_axis_of_range_from_zero_is_increasing_and_keeps_its_ends(high):
    axis = build_axis("penalty", Range(low=0, high=high), is_refined=False)
    assert (axis.values[0], axis.values[-1]) == (0, high)
    assert (np.diff(axis.coordinates) > 0).all()
    assert 0 < axis.values[1] < high / 1000


@pytest.mark.parametrize("codes", [[0, 1], [1, 2, 3]])
def test_each_integer_code_has_its_own_best_rate(codes, run_study):
    def compute_mean_loss(spec):
        if spec.config["optimizer"] == codes[-1]:
            return 1.3 * compute_bowl(spec.config["lr"], 0.3, 0.1)
        return 0.1 * (spec.arm == "baseline") + 1.2 * compute_bowl(spec.config["lr"], 1e-3, 0.1)

    verdict, _ = run_study({"lr": RATES, "optimizer": codes}, compute_mean_loss)
    assert verdict not in ("helps", "harms")


def test_steepening_slope_at_end_of_list_blocks_verdict(run_study):
    def compute_mean_loss(spec):
        best_rate = 0.3 if spec.arm == "baseline" else 1e-3
        return 1.3 * compute_bowl(spec.config["lr_max"], best_rate, 0.19)

    verdict, outcome = run_study({"lr_max": RATES}, compute_mean_loss)
    assert (verdict, outcome.stop_reason) == ("inconclusive", "edge")
