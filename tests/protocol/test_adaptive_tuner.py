import logging
import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.distributions import FloatDistribution, IntDistribution

from stagebench import Metric
from stagebench.protocol.axes import build_axis
from stagebench.protocol.budget import TrainingBudget
from stagebench.protocol.sequential_test import run_looks
from stagebench.records.base import ARMS
from stagebench.records.plan import SEQUENTIAL_LOOKS
from stagebench.records.training import Result
from synthetic import (
    LEARNING_RATES,
    build_plan,
    get_verdict,
    make_quadratic_loss,
    make_trainer,
    run_to_last_look,
)


def get_tried_values(outcome, arm, name):
    return {trial.config[name] for trial in outcome.tried_configs[arm]}


def assert_parity(outcome):
    baseline_count, idea_count = (
        sum(trial.seeds for trial in outcome.tried_configs[arm]) for arm in ARMS
    )
    assert baseline_count == idea_count


@pytest.mark.parametrize("best_learning_rate", [2e-6, 0.0021, 0.0062, 0.044, 0.25, 50])
@pytest.mark.parametrize("idea_space", [{}, {"K": [1, 2, 3]}, {"K": FloatDistribution(0, 1)}])
def test_best_rate_is_found_between_and_beyond_list(best_learning_rate, idea_space):
    def compute_loss(spec, noise):
        arm_best_rate = best_learning_rate if spec.arm == "idea" else 0.013
        return make_quadratic_loss(arm_best_rate, 1e-3)(spec, noise)

    metric = Metric("loss", better="lower", margin=0.01)
    plan = build_plan({"lr": LEARNING_RATES}, idea_space, metric=metric)
    outcome = run_to_last_look(plan, compute_loss)
    incumbents = outcome.comparison_set.leaders
    assert incumbents["idea"]["lr"] == pytest.approx(best_learning_rate, rel=0.11)
    assert incumbents["baseline"]["lr"] == pytest.approx(0.013, rel=0.11)
    assert get_verdict(outcome) == "negligible"
    assert_parity(outcome)


def test_clear_effect_takes_few_trainings():
    def compute_loss(spec, noise):
        return 0.1 * make_quadratic_loss(0.007, 0.2)(spec, noise) - 0.5 * (spec.arm == "idea")

    outcome = run_to_last_look(build_plan({"lr": LEARNING_RATES}), compute_loss, specs := [])
    assert (get_verdict(outcome), len(specs)) == ("helps", 2 * 5 + 2 * 8)
    assert [spec.arm for spec in specs if spec.phase == "tune"] == [*ARMS] * 5


def test_interval_covers_regret_of_badly_tuned_baseline():
    def compute_loss(spec, noise):
        return make_quadratic_loss(0.01 if spec.arm == "idea" else 0.0055, 0.05)(spec, noise)

    plan = build_plan({"lr": LEARNING_RATES}, looks=SEQUENTIAL_LOOKS[:1])
    # This budget allows no tuning beyond the listed rates.
    (outcome,) = run_looks(plan, make_trainer(compute_loss), TrainingBudget(26))
    test = outcome.confirmation.interim_test.test
    assert test.effect < -0.25
    assert test.p_value <= test.alpha < test.p_value_guard
    assert test.ci[0] < 0 < test.ci[1]


@pytest.mark.parametrize(
    ("name", "values", "is_refined"),
    [
        ("weight_decay", [0, 0.001, 0.1], True),
        ("dropout", [0.1, 0.4], True),
        ("dropout", [0, 0.4], False),
        ("layers", [1, 16], False),
        ("shift", [-0.5, 0.1, 0.9], False),
    ],
)
def test_only_lists_of_positive_non_integers_are_refined(name, values, is_refined):
    def compute_loss(spec, noise):
        return 20 * (spec.config[name] - 0.2) ** 2 + 0.001 * noise

    outcome = run_to_last_look(build_plan({name: values}), compute_loss)
    tried_values = get_tried_values(outcome, "idea", name)
    assert tried_values >= set(values)
    assert (tried_values != set(values)) == is_refined
    if is_refined:
        assert outcome.comparison_set.leaders["idea"][name] == pytest.approx(0.2, abs=0.05)


def test_no_refine_tries_every_listed_config_and_no_other():
    plan = build_plan({"lr": LEARNING_RATES}, {"K": [2, 4, 8]}, refine=False)
    outcome = run_to_last_look(plan, make_quadratic_loss(0.005))
    assert len({str(trial.config) for trial in outcome.tried_configs["idea"]}) == 15
    assert get_tried_values(outcome, "baseline", "lr") == set(LEARNING_RATES)
    assert_parity(outcome)


@pytest.mark.parametrize(
    ("values", "gain", "verdict"),
    [
        ([0.1, 0.2, 0.4], 0.1, "inconclusive"),
        ([0.1, 0.2, 0.4], 20, "helps"),
        (FloatDistribution(0.1, 0.4), 0.1, "helps"),
    ],
)
def test_improving_edge_of_list_blocks_verdict_that_it_could_overturn(values, gain, verdict):
    def compute_loss(spec, noise):
        return -spec.config["dropout"] + 0.002 * noise - gain * (spec.arm == "idea")

    outcome = run_to_last_look(build_plan({"dropout": values}), compute_loss)
    assert get_verdict(outcome) == verdict
    assert max(get_tried_values(outcome, "baseline", "dropout")) <= 0.4
    if verdict == "inconclusive":
        (edge,) = outcome.comparison_set.regrets["baseline"].edges
        assert (outcome.stop_reason, edge.name, edge.value) == ("edge", "dropout", 0.4)
        assert 0.4 < edge.next_values[0] < edge.next_values[1] < 1


def test_optimum_at_divergence_threshold_is_bracketed():
    def compute_loss(spec, noise):
        max_rate = 0.012 if spec.arm == "idea" else 0.027
        offset = math.log(spec.config["lr"] / max_rate)
        return math.nan if offset > 0 else -0.2 * offset + 0.005 * noise

    outcome = run_to_last_look(build_plan({"lr": LEARNING_RATES}), compute_loss)
    assert get_verdict(outcome) == "negligible"
    assert 0.021 < outcome.comparison_set.leaders["baseline"]["lr"] <= 0.027


def test_search_moves_below_list_on_which_every_rate_diverges():
    def compute_loss(spec, noise):
        return math.nan if spec.config["lr"] > 5e-4 else make_quadratic_loss(1e-4)(spec, noise)

    outcome = run_to_last_look(build_plan({"lr": LEARNING_RATES}), compute_loss)
    assert get_verdict(outcome) == "negligible"


def test_arm_that_always_diverges_is_harmful():
    def compute_loss(spec, noise):
        return math.nan if spec.arm == "idea" else make_quadratic_loss(0.01)(spec, noise)

    outcome = run_to_last_look(build_plan({"lr": LEARNING_RATES}), compute_loss)
    assert get_verdict(outcome) == "harms"


def test_only_proposed_configs_may_fail():
    run_to_last_look(build_plan({"lr": LEARNING_RATES}), make_quadratic_loss(0.005), specs := [])
    assert {(spec.may_fail, spec.phase, spec.config["lr"] in LEARNING_RATES) for spec in specs} == {
        (False, "tune", True),
        (True, "tune", False),
        (False, "confirm", False),
    }


def test_single_config_is_not_tuned():
    run_to_last_look(build_plan({"lr": 0.01}), make_quadratic_loss(0.01), specs := [])
    assert {spec.phase for spec in specs} == {"confirm"}


def test_configs_are_selected_by_tuning_metric():
    def train(specs):
        return [
            Result(
                {"loss": spec.config["lr"] + spec.seed, "fit": -make_quadratic_loss(0.03)(spec, 0)}
            )
            for spec in specs
        ]

    plan = build_plan({"lr": LEARNING_RATES}, tuning_metric=Metric("fit", better="higher"))
    incumbent = next(run_looks(plan, train)).comparison_set.leaders["idea"]
    assert incumbent["lr"] == pytest.approx(0.03, rel=0.05)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("shared_space", "idea_space"),
    [
        ({"lr": LEARNING_RATES}, {"a": [1, 2, 3, 4, 5]}),
        ({"lr": LEARNING_RATES}, {"a": FloatDistribution(-1, 5), "b": ["x", "y"]}),
        ({"lr": FloatDistribution(1e-4, 1, log=True)}, {"a": IntDistribution(1, 5)}),
        (
            {"lr": LEARNING_RATES, "c": FloatDistribution(0.1, 0.7, step=0.1)},
            {"a": [3], "b": [True, False]},
        ),
    ],
)
def test_mixed_spaces_are_searched_reproducibly_at_parity(
    shared_space, idea_space, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("optuna"), "propagate", True)

    def compute_loss(spec, noise):
        return make_quadratic_loss(0.01)(spec, noise) + abs(spec.config.get("a", 3) - 3)

    plan = build_plan(shared_space, idea_space, looks=SEQUENTIAL_LOOKS[:1])
    outcome = run_to_last_look(plan, compute_loss)
    assert_parity(outcome)
    assert run_to_last_look(plan, compute_loss).tried_configs == outcome.tried_configs
    incumbent = outcome.comparison_set.leaders["idea"]
    assert 0.005 < incumbent["lr"] < 0.02
    assert abs(incumbent["a"] - 3) < 0.7
    assert not caplog.records


@pytest.mark.parametrize(
    "values", [[0, 1e-5, 1e-4, 1e-3, 1e-2, 0.1], list(range(40)), list("abcdefghijklmno")]
)
def test_every_listed_value_is_tried(values):
    plan = build_plan({"lr": LEARNING_RATES}, {"a": values}, looks=SEQUENTIAL_LOOKS[:1])
    outcome = run_to_last_look(plan, make_quadratic_loss(0.01))
    assert get_tried_values(outcome, "idea", "a") >= set(values)
    assert get_tried_values(outcome, "idea", "lr") >= set(LEARNING_RATES)
    assert_parity(outcome)


@settings(max_examples=60, deadline=None)
@given(
    st.sampled_from(["lr", "beta"]),
    st.lists(
        st.floats(1e-9, 1e4).map(lambda value: float(f"{value:.3g}")),
        min_size=2,
        max_size=30,
        unique=True,
    ),
)
def test_refined_axis_is_strictly_increasing_and_keeps_listed_values(name, values):
    axis = build_axis(name, tuple(sorted(values)), is_refined=True)
    assert [axis.values[index] for index in axis.listed_indices] == sorted(values)
    assert (np.diff(axis.values) > 0).all()
    assert (np.diff(axis.coordinates) > 0).all()


def compute_rate_loss(spec, best_learning_rate, curvature=0.2):
    return curvature * math.log(spec.config["lr"] / best_learning_rate) ** 2


def compute_late_optimum_loss(spec):
    is_adam = spec.config["optimizer"] == "adam"
    return 0.2 + compute_rate_loss(spec, 1e-3) if is_adam else compute_rate_loss(spec, 0.3, 0.05)


def compute_diverging_choice_loss(spec):
    if spec.config["optimizer"] == "adam":
        return 0.2 + compute_rate_loss(spec, 1e-3)
    return math.nan if spec.config["lr"] > 5e-5 else compute_rate_loss(spec, 1e-5)


def compute_plateau_loss(spec):
    return 1.3 * -math.expm1(-compute_rate_loss(spec, 0.3, 0.5))


@pytest.mark.parametrize("noise_seed", [0, 100, 200])
@pytest.mark.parametrize(
    "compute_baseline_loss",
    [compute_late_optimum_loss, compute_diverging_choice_loss, compute_plateau_loss],
)
def test_baseline_optimum_that_listed_rates_do_not_show_is_found(compute_baseline_loss, noise_seed):
    def compute_loss(spec, _):
        noise = random.Random(f"{noise_seed}{spec.key}").gauss(0, 0.02)
        is_idea = spec.arm == "idea"
        return noise + (compute_rate_loss(spec, 1e-3) if is_idea else compute_baseline_loss(spec))

    plan = build_plan({"lr": [1e-4, 1e-3, 1e-2], "optimizer": ["adam", "other"]})
    assert get_verdict(run_to_last_look(plan, compute_loss)) == "negligible"


def test_optimum_between_zero_and_smallest_value_blocks_verdict():
    def compute_loss(spec, noise):
        best_dropout = 0.3 if spec.arm == "idea" else 0.12
        return 30 * (spec.config["dropout"] - best_dropout) ** 2 + 0.02 * noise

    outcome = run_to_last_look(build_plan({"dropout": [0, 0.3, 0.5]}), compute_loss)
    assert (get_verdict(outcome), outcome.stop_reason) == ("inconclusive", "edge")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("metric", "extreme_score"),
    [(Metric("loss", better="higher", scale="log"), 0), (Metric("loss", better="lower"), 1e200)],
)
def test_extreme_score_at_proposed_value_counts_as_diverged(metric, extreme_score):
    def compute_score(spec, noise):
        rate = spec.config["lr"]
        score = (rate if metric.better == "higher" else -rate) + 1e-4 * noise
        return extreme_score if rate > 0.2 else score

    plan = build_plan({"lr": [0.01, 0.1]}, metric=metric, looks=SEQUENTIAL_LOOKS[:1])
    assert 0.1 <= run_to_last_look(plan, compute_score).comparison_set.leaders["idea"]["lr"] <= 0.2


def test_finite_grid_is_tried_in_full_if_first_look_costs_as_much():
    def compute_loss(spec, noise):
        is_best_combination = spec.arm == "baseline" and {*spec.config.values()} == {"d"}
        return 0.01 * noise - is_best_combination - 0.3 * (spec.arm == "idea")

    looks = tuple(look for look in SEQUENTIAL_LOOKS if look.pairs >= 64)
    plan = build_plan({name: list("abcd") for name in "xyz"}, looks=looks)
    assert get_verdict(run_to_last_look(plan, compute_loss)) == "harms"
