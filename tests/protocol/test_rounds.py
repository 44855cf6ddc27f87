import math

import numpy as np
import pytest

from look_levels import estimate_joint_level
from stagebench import BadInput, Metric
from stagebench.protocol.sequential_test import run_looks
from stagebench.records.plan import EARLY_LOOKS, FIRST_TUNING_SEED, SEQUENTIAL_LOOKS
from stagebench.records.training import Result
from stagebench.reporting.builder import compute_system_verdict
from stagebench.stats.compare import summarize_comparison
from synthetic import LEARNING_RATES, build_plan, make_quadratic_loss, run_to_last_look


def summarize_outcome(outcome):
    interim_test = outcome.confirmation.interim_test
    return summarize_comparison(interim_test.samples, [interim_test.test])


def test_looks_have_joint_level_of_five_percent():
    replicate_count = 200_000
    joint_level = estimate_joint_level((*EARLY_LOOKS, *SEQUENTIAL_LOOKS), replicate_count)
    assert joint_level == pytest.approx(0.05, abs=3 * math.sqrt(0.05 / replicate_count))
    assert SEQUENTIAL_LOOKS[0].alpha >= 2 / 2 ** SEQUENTIAL_LOOKS[0].pairs


def test_confirmation_seeds_are_disjoint_from_tuning_seeds():
    trained_specs = []
    run_to_last_look(
        build_plan({"lr": LEARNING_RATES}, first_seed=64),
        make_quadratic_loss(0.01, 1e-3),
        trained_specs,
    )
    assert min(spec.seed for spec in trained_specs if spec.phase == "tune") == FIRST_TUNING_SEED
    assert {spec.seed for spec in trained_specs if spec.phase == "confirm"} == set(range(64, 72))


@pytest.mark.parametrize(
    ("gain", "sd", "pair_count", "verdict"),
    [(9, 1, 8, "helps"), (-9, 1, 8, "harms"), (0, 0.1, 128, "negligible"), (0, 9, 4096, None)],
)
def test_seed_count_grows_until_decision(gain, sd, pair_count, verdict):
    plan = build_plan({"lr": 0.01})
    outcome = run_to_last_look(plan, lambda spec, noise: sd * noise - gain * (spec.arm == "idea"))
    comparison = summarize_outcome(outcome)
    assert (comparison.practical_verdict, outcome.stop_reason) == (
        (verdict, "decided") if verdict else ("inconclusive", "last look")
    )
    assert pair_count / 2 <= comparison.n_pairs <= 2 * pair_count
    assert comparison.p_value == pytest.approx(
        min(1, comparison.p_value_nominal * 0.05 / (1 - comparison.ci_level))
    )


def make_misleading_loss(gain):
    """Return a loss whose learning rates tie in tuning, with a suboptimal baseline incumbent."""

    def compute_loss(spec, noise):
        if spec.phase == "tune":
            seed_noise = (
                (spec.seed % 2) * (1 if spec.config["lr"] == 0.01 else -1) * (spec.seed % 4 - 2)
            )
            return seed_noise + (spec.arm == "idea") * (spec.seed % 3)
        is_suboptimal = spec.arm == "baseline" and spec.config["lr"] == 0.003
        return 0.1 * noise + 9 * is_suboptimal - gain * (spec.arm == "idea")

    return compute_loss


@pytest.mark.parametrize(("gain", "verdict"), [(0, "inconclusive"), (5, "helps")])
def test_challenger_blocks_verdict_caused_by_tuning_noise(gain, verdict):
    trained_specs = []
    outcome = run_to_last_look(
        build_plan({"lr": [0.003, 0.01]}, looks=SEQUENTIAL_LOOKS[:1], tuning="grid"),
        make_misleading_loss(gain),
        trained_specs,
    )
    comparison = summarize_outcome(outcome)
    assert comparison.p_value_nominal <= 0.008
    assert (comparison.practical_verdict, comparison.p_value <= 0.05) == (verdict, bool(gain))
    assert comparison.ci[0] < -9 - gain
    assert comparison.ci[1] == pytest.approx(-gain, abs=0.5)
    assert {(spec.arm, spec.config["lr"]) for spec in trained_specs if spec.rival} == {
        ("baseline", 0.01)
    }


def test_challengers_are_not_trained_without_verdict():
    trained_specs = []
    plan = build_plan({"lr": [0.003, 0.01]}, looks=SEQUENTIAL_LOOKS[:1], tuning="grid")
    outcome = run_to_last_look(plan, lambda spec, noise: noise, trained_specs)
    assert "baseline" in {config_pair.arm for config_pair in outcome.comparison_set.rivals}
    assert not any(spec.rival for spec in trained_specs)


def test_negligible_must_hold_against_challengers_of_both_arms():
    def compute_loss(spec, noise):
        is_better_challenger = spec.phase == "confirm" and spec.rival and spec.arm == "idea"
        return 1e-3 * noise - is_better_challenger

    plan = build_plan({"lr": [0.003, 0.01]}, looks=SEQUENTIAL_LOOKS[:1], tuning="grid")
    comparison = summarize_outcome(run_to_last_look(plan, compute_loss))
    assert (comparison.practical_verdict, comparison.ci[0]) == (
        "inconclusive",
        pytest.approx(-1, abs=0.01),
    )


def make_correlated_loss(gain):
    """Return a loss whose noise the arms share only at equal learning rates."""

    def compute_loss(spec, noise):
        seed_noise = np.random.default_rng([spec.seed, round(1e6 * spec.config["lr"])]).normal()
        return seed_noise + 1e-3 * noise - gain * (spec.arm == "idea")

    return compute_loss


@pytest.mark.parametrize("tuning", ["grid", "adaptive"])
@pytest.mark.parametrize(("gain", "verdict"), [(0, "negligible"), (0.1, "helps")])
def test_correlated_arms_are_compared_at_challenger_rate(gain, verdict, tuning):
    comparison = summarize_outcome(
        run_to_last_look(
            build_plan({"lr": LEARNING_RATES}, tuning=tuning), make_correlated_loss(gain)
        )
    )
    assert (comparison.practical_verdict, comparison.n_pairs) == (verdict, 8)
    assert all(
        challenger.against == challenger.config for challenger in comparison.looks[-1].rivals
    )
    assert comparison.looks[-1].rivals


def test_gain_only_at_incumbent_rate_is_inconclusive():
    plan = build_plan({"lr": LEARNING_RATES}, looks=SEQUENTIAL_LOOKS[:1], tuning="grid")
    incumbent = run_to_last_look(plan, make_correlated_loss(0)).comparison_set.leaders["idea"]
    outcome = run_to_last_look(
        plan,
        lambda spec, noise: make_correlated_loss(0.1 * (spec.config == incumbent))(spec, noise),
    )
    assert summarize_outcome(outcome).p_value_nominal <= 0.008
    assert summarize_outcome(outcome).practical_verdict == "inconclusive"


def test_identical_arms_without_margin_stop_at_32_pairs():
    plan = build_plan({"lr": 0.01}, metric=Metric("loss", better="lower"))
    outcome = run_to_last_look(plan, lambda spec, _: spec.seed % 7)
    assert (outcome.stop_reason, len(outcome.confirmation.seeds)) == ("identical", 32)


def test_seed_independent_scores_raise_bad_input():
    with pytest.raises(BadInput, match="one measurement, not 8"):
        run_to_last_look(build_plan({"lr": 0.01}), lambda spec, _: float(spec.arm == "idea"))


def run_on_fixed_rows(table_seed, gain):
    """Run a study with a fixed loss per arm on each of 40 row blocks, and negligible seed noise."""
    rng = np.random.default_rng(table_seed)
    block_losses_by_arm = {"baseline": rng.normal(size=40), "idea": rng.normal(size=40) - gain}

    def train(specs):
        losses = [block_losses_by_arm[spec.arm] + 0.01 * rng.normal() for spec in specs]
        return [
            Result(
                {"loss": block_losses.mean()},
                without_blocks={"loss": (block_losses.sum() - block_losses) / 39},
            )
            for block_losses in losses
        ]

    plan = build_plan({"lr": 0.01}, metric=Metric("loss", better="lower"))
    return list(run_looks(plan, train))[-1]


def test_row_sampling_noise_stops_study_without_verdict():
    outcomes = [run_on_fixed_rows(table_seed, gain=0) for table_seed in range(100)]
    assert sum(outcome.stop_reason == "decided" for outcome in outcomes) <= 5
    assert {
        len(outcome.confirmation.seeds) for outcome in outcomes if outcome.stop_reason != "decided"
    } == {32}
    assert {outcome.stop_reason for outcome in outcomes} <= {"rows", "decided"}
    assert summarize_outcome(run_on_fixed_rows(0, gain=1.5)).practical_verdict == "helps"


def test_system_verdict_truth_table():
    table = [
        [compute_system_verdict(helps, mechanism_ok) for mechanism_ok in (1, None, 0)]
        for helps in (True, False)
    ]
    assert table == [["worked", "worked", "partial"], ["partial", "failed", "failed"]]


def test_scores_that_repeat_across_seeds_count_once_and_stop_study():
    def compute_loss(spec, _):
        return (spec.arm == "idea") * [0.1, 0.5, 0.9][spec.seed % 3] + spec.seed % 3

    outcome = run_to_last_look(build_plan({"lr": 0.01}), compute_loss)
    comparison = summarize_outcome(outcome)
    assert (comparison.practical_verdict, outcome.stop_reason) == ("inconclusive", "repeats")
    assert comparison.looks[-1].distinct_pairs == 3
    assert comparison.n_pairs <= 23


def test_discrete_scores_are_not_treated_as_repeats():
    def compute_loss(spec, noise):
        return round(noise + 0.3 * (spec.arm == "idea"))

    comparison = summarize_outcome(run_to_last_look(build_plan({"lr": 0.01}), compute_loss))
    assert (comparison.practical_verdict, comparison.looks[-1].distinct_pairs) == ("harms", None)


def test_differences_without_spread_decide_nothing_before_eight_pairs():
    plan = build_plan({"lr": 0.01}, looks=(*EARLY_LOOKS, *SEQUENTIAL_LOOKS))
    outcome = run_to_last_look(plan, lambda spec, _: math.sin(spec.seed) - (spec.arm == "idea"))
    comparison = summarize_outcome(outcome)
    assert (comparison.practical_verdict, comparison.n_pairs) == ("helps", 8)


def test_regret_is_converted_to_units_of_test_score():
    def get_regret_bound(test_unit):
        def compute_loss(spec, noise):
            loss = 1 + make_quadratic_loss(0.007, 0.1)(spec, noise)
            return loss * (test_unit if spec.phase == "confirm" else 1)

        outcome = run_to_last_look(
            build_plan({"lr": LEARNING_RATES}, looks=SEQUENTIAL_LOOKS[:1]), compute_loss
        )
        return outcome.confirmation.interim_test.regrets["baseline"].bound

    assert 50 < get_regret_bound(100) / get_regret_bound(1) < 110
