from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from objectives import OBJECTIVES
from scenario import Scenario
from stagebench.protocol.ask_tell import run_procedure
from stagebench.protocol.budget import TrainingBudget
from stagebench.protocol.sequential_test import compute_minimum_cost, iterate_looks, run_looks
from stagebench.records.plan import EARLY_LOOKS, SEQUENTIAL_LOOKS
from synthetic import LEARNING_RATES, build_plan, make_quadratic_loss, make_trainer

PLAN = build_plan({"lr": LEARNING_RATES}, looks=(*EARLY_LOOKS, *SEQUENTIAL_LOOKS))
NOISY_LOSS = make_quadratic_loss(0.007, sd=0.5)


def count_trainings(specs):
    return len({spec.key for spec in specs})


@settings(max_examples=30, deadline=None)
@given(
    st.sampled_from(["noisy", "categorical", "shared_noise", "diverges_at_optimum", "t3_noise"]),
    st.integers(0, 70),
    st.integers(0, 1000),
)
def test_budget_is_never_exceeded_and_ends_with_interval(objective_name, extra_count, replicate):
    objective = OBJECTIVES[objective_name]
    budget = compute_minimum_cost(Scenario(objective, budget=1).plan).training_count + extra_count
    outcome = Scenario(objective, budget=budget).run_study(replicate)
    assert outcome.training_count <= budget
    assert None not in outcome.interim_test.test.ci


@settings(max_examples=10, deadline=None)
@given(st.integers(16, 50), st.integers(0, 40))
def test_larger_budget_keeps_earlier_looks_and_counts_earlier_trainings(budget, extra_count):
    train = make_trainer(NOISY_LOSS, specs := [])
    outcomes = list(run_looks(PLAN, train, TrainingBudget(budget)))
    log = SimpleNamespace(
        tried=outcomes[-1].tried_configs, lineups=[outcome.comparison_set for outcome in outcomes]
    )
    resumed_outcomes = []
    for procedure in iterate_looks(PLAN, TrainingBudget(budget + extra_count), log):
        resumed_outcomes.append(run_procedure(procedure, train))
        if not resumed_outcomes[-1].is_next_look_affordable:
            break
    assert [outcome.comparison_set for outcome in resumed_outcomes][: len(outcomes)] == log.lineups
    assert count_trainings(specs) <= budget + extra_count


def test_free_trainings_are_not_charged():
    budget = TrainingBudget(30, is_free=lambda spec: spec.arm == "baseline")
    list(run_looks(PLAN, make_trainer(NOISY_LOSS, specs := []), budget))
    assert count_trainings(spec for spec in specs if spec.arm == "idea") == budget.spent_count <= 30
    assert count_trainings(specs) > 40
