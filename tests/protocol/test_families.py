import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagebench.protocol import families
from stagebench.records.plan import SEQUENTIAL_LOOKS
from stagebench.study.hypothesis import plan_repeated_look
from synthetic import (
    LEARNING_RATES,
    build_arm_plan,
    build_plan,
    make_quadratic_loss,
    run_to_last_look,
)


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        ("helps helps helps harms", "mixed"),
        ("helps helps inconclusive", "helps"),
        ("helps negligible", "inconclusive"),
        ("harms harms negligible", "harms"),
        ("negligible negligible", "negligible"),
        ("negligible inconclusive", "inconclusive"),
    ],
)
def test_overall_verdict_aggregates_study_verdicts(verdicts, expected):
    assert families.compute_overall_verdict(verdicts.split()) == expected


@given(st.integers(1, 32), st.integers(2, 4096))
def test_family_divides_each_look_alpha(family_size, seed_count):
    plan = families.apply_bonferroni_correction(build_plan({"lr": 0.01}), family_size)
    assert [family_size * look.alpha for look in plan.looks] == pytest.approx(
        [look.alpha for look in SEQUENTIAL_LOOKS]
    )
    assert plan_repeated_look(plan, seed_count).looks[0] in plan.looks


@pytest.mark.parametrize(
    ("first_effect", "last_effect", "sd", "direction"),
    [
        (-1, -3, 0.1, "grows"),
        (1, 3, 0.1, "grows"),
        (0, -3, 0.001, "grows"),
        (-3, -1, 0.1, "shrinks"),
        (-1, 3, 0.1, "shrinks"),
        (-1, -1.01, 0.001, "holds"),
        (-1, -1, 0.1, "undecided"),
    ],
)
def test_ladder_trend_has_expected_direction_and_interval(first_effect, last_effect, sd, direction):
    plan = build_plan({"lr": 0.01})

    def run_study(effect):
        outcome = run_to_last_look(
            plan, lambda spec, noise: sd * noise + effect * (spec.arm == "idea")
        )
        return outcome.confirmation.interim_test.test

    trend = families.compute_trend(run_study(first_effect), run_study(last_effect), plan.metric)
    assert trend.direction == direction
    assert trend.ci[0] <= last_effect - first_effect <= trend.ci[1]


def test_idea_specific_rate_range_gets_equal_budget_and_no_advantage():
    idea_plan = build_arm_plan("i", {"lr": (1e-6, 3e-6, 1e-5)})
    plan = build_plan({"lr": LEARNING_RATES}).model_copy(update={"idea": idea_plan})
    outcome = run_to_last_look(plan, make_quadratic_loss(3e-6))
    best_learning_rates = [config["lr"] for config in outcome.comparison_set.leaders.values()]
    assert best_learning_rates == pytest.approx([3e-6, 3e-6], rel=0.2)
    assert outcome.confirmation.interim_test.decision.practical_verdict == "negligible"
    assert (
        len({sum(trial.seeds for trial in trials) for trials in outcome.tried_configs.values()})
        == 1
    )
