"""Tests of `--require`, and of the error rates of screens and families."""

import math
import statistics

import pytest

import many_studies
from objectives import SINGLE_CONFIG, Objective
from scenario import Scenario, use_fewer_flips
from stagebench.records.plan import SEQUENTIAL_LOOKS
from synthetic import build_plan, run_to_last_look

UNTUNED_OBJECTIVE = Objective(sd=0.5**0.5, space=SINGLE_CONFIG)


def run_with_requirement(require, effect, sd, **fields):
    plan = build_plan(fields.pop("space", {"lr": 0.01}), require=require, **fields)
    outcome = run_to_last_look(plan, lambda spec, noise: sd * noise + effect * (spec.arm == "idea"))
    return outcome.confirmation.interim_test.decision


@pytest.mark.parametrize(
    ("require", "effect", "expected_met"),
    [
        ("no-harm", -1, True),
        ("no-harm", 0, True),
        ("no-harm", 0.03, True),
        ("no-harm", 0.08, False),
        ("helps", -0.2, True),
        ("helps", 0, False),
        ("helps", 0.2, False),
    ],
)
def test_requirement_is_decided_by_effect(require, effect, expected_met):
    assert run_with_requirement(require, effect, sd=0.05).met is expected_met


@pytest.mark.parametrize(("require", "effect"), [("no-harm", -0.04), ("helps", 0.04)])
def test_requirement_stops_study_before_verdict(require, effect):
    decision = run_with_requirement(require, effect, sd=0.2)
    assert decision.practical_verdict == "inconclusive"
    assert decision.pairs < run_with_requirement(None, effect, sd=0.2).pairs


def test_no_harm_must_hold_against_baseline_challengers():
    def compute_loss(spec, noise):
        return 1e-3 * noise - (spec.phase == "confirm" and spec.rival and spec.arm == "baseline")

    plan = build_plan(
        {"lr": [0.003, 0.01]}, require="no-harm", looks=SEQUENTIAL_LOOKS[:2], tuning="grid"
    )
    assert not run_to_last_look(plan, compute_loss).confirmation.interim_test.decision.met


@pytest.mark.parametrize(
    ("effect", "sd", "pair_count"), [(-1, 0.01, 64), (0, 0.001, 64), (1, 0.01, 8), (0, 0, 8)]
)
def test_no_harm_passes_below_gate_pairs_only_if_identical(effect, sd, pair_count):
    def compute_loss(spec, noise):
        return math.sin(spec.seed) + sd * noise + effect * (spec.arm == "idea")

    plan = build_plan({"lr": 0.01}, require="no-harm", min_gate_pairs=64)
    decision = run_to_last_look(plan, compute_loss).confirmation.interim_test.decision
    assert (decision.met, decision.pairs) == (effect <= 0, pair_count)


@pytest.fixture
def reduced_flip_count():
    with use_fewer_flips():
        yield


def test_screen_detects_true_effects_and_controls_fdr(reduced_flip_count):
    """Run 6 simulated screens. benchmarks/many_studies.py runs more screens and families."""
    screens = [
        many_studies.run_screen(replicate, Scenario(UNTUNED_OBJECTIVE)) for replicate in range(6)
    ]
    true_discovery_counts, false_discovery_rates = zip(*screens, strict=True)
    assert statistics.fmean(true_discovery_counts) >= 9
    assert (
        statistics.fmean(false_discovery_rates)
        <= 0.05 + 2 * statistics.stdev(false_discovery_rates) / 6**0.5
    )


def test_null_family_error_rate_is_at_most_five_percent(reduced_flip_count):
    scenario = Scenario(UNTUNED_OBJECTIVE, max_seeds=16)
    assert (
        statistics.fmean(
            many_studies.has_false_verdict(replicate, scenario) for replicate in range(100)
        )
        <= 0.05
    )
