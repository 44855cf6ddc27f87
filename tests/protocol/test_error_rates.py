"""The protocol's error rates, power and cost, in the scenarios of benchmarks/simulation.py."""

import itertools
import math
import re

import numpy as np
import pytest

import scenario
import simulation
from objectives import OBJECTIVES
from stagebench.protocol import posterior
from stagebench.records.comparison import Regret
from stagebench.records.plan import Look

FALSE_VERDICT_LIMITS = {
    (case, measure): maximum
    for case, (_, targets) in simulation.CASES.items()
    for measure, (minimum, maximum) in targets.items()
    if minimum == 0 and maximum < 1
}
TESTED_CASES = re.compile(
    r"no effect, ample budget|^(kink|optimum_outside_list|categorical).*tight"
    r"|^(No effect|Effect|1 seed.*no budget)"
    r"|^(quiet|five_rates|shared_noise|normal_noise), (at the margin|no effect)"
)
"""Every objective under a budget, whose looks include all others, and a few without one."""
FALSE_PASS_RATE, FALSE_FAILURE_RATE = 0.04, 0.025
COST_TOLERANCE = 1.3
"""docs/method.md lists the cost targets that are missed. The test guards against larger misses."""
OTHER_MEASURES = {
    case: measures
    for case, (_, targets) in simulation.CASES.items()
    if (measures := [name for name in targets if (case, name) not in FALSE_VERDICT_LIMITS])
}


@pytest.fixture(autouse=True)
def reduced_flip_count():
    with scenario.use_fewer_flips():
        yield


def is_rate_acceptable(errors, rate_limit):
    """Return the result of Wald's sequential test of `rate_limit` against twice that rate.

    `errors` is an endless iterable of booleans. The doubled rate passes with a probability of at
    most `FALSE_PASS_RATE`, and `rate_limit` fails with about `FALSE_FAILURE_RATE`.
    """
    error_weight, success_weight = math.log(2), math.log((1 - 2 * rate_limit) / (1 - rate_limit))
    log_ratios = itertools.accumulate(error_weight if error else success_weight for error in errors)
    low, high = math.log(FALSE_PASS_RATE), -math.log(FALSE_FAILURE_RATE)
    return next(log_ratio for log_ratio in log_ratios if not low < log_ratio < high) <= low


def generate_errors(study_scenario, measure):
    return map(simulation.MEASURES[measure], map(study_scenario.run_study, itertools.count()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "measure"), [key for key in FALSE_VERDICT_LIMITS if TESTED_CASES.search(key[0])]
)
def test_false_verdict_rate(case, measure):
    errors = generate_errors(simulation.CASES[case][0], measure)
    assert is_rate_acceptable(errors, FALSE_VERDICT_LIMITS[case, measure])


@pytest.mark.parametrize(
    ("true_rate", "min_pass_rate", "max_pass_rate"), [(0.05, 0.96, 1), (0.1, 0, 0.05)]
)
def test_sequential_test_separates_five_from_ten_percent(true_rate, min_pass_rate, max_pass_rate):
    rng = np.random.default_rng(0)
    errors = (rng.random() < true_rate for _ in itertools.count())
    pass_rate = np.mean([is_rate_acceptable(errors, 0.05) for _ in range(2000)])
    assert min_pass_rate <= pass_rate <= max_pass_rate


def test_uncalibrated_looks_would_fail(monkeypatch):
    # Four looks at 0.035 each give false verdicts at a rate of about 10%.
    looks = tuple(Look(pairs=pair_count, alpha=0.035) for pair_count in (8, 16, 64, 256))
    monkeypatch.setattr(scenario, "SEQUENTIAL_LOOKS", looks)
    errors = generate_errors(scenario.Scenario(OBJECTIVES["normal_noise"]), "significant")
    assert not is_rate_acceptable(errors, 0.05)


def test_ignoring_regret_would_fail(monkeypatch):
    monkeypatch.setattr(posterior.Posterior, "estimate_regret", lambda *_: Regret(mean=0, bound=0))
    errors = generate_errors(scenario.Scenario(OBJECTIVES["kink"]), "helps or harms")
    assert not is_rate_acceptable(errors, 0.05)


@pytest.mark.parametrize("case", OTHER_MEASURES)
def test_power_and_cost(case):
    """Assert that each measure is within two standard errors of the target range."""
    study_scenario, targets = simulation.CASES[case]
    outcomes = [
        simulation.measure_outcome(study_scenario.run_study(replicate)) for replicate in range(16)
    ]
    for measure in OTHER_MEASURES[case]:
        minimum, maximum = targets[measure]
        maximum *= COST_TOLERANCE if measure == "median trainings" else 1
        value, standard_error = simulation.estimate_measure(measure, outcomes)
        assert minimum - 2 * standard_error <= value <= maximum + 2 * standard_error, measure
