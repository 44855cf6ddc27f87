"""Measure the error rates of families and of screens, with synthetic scores.

python benchmarks/many_studies.py [FAMILIES] [SCREENS]
"""

import math
import multiprocessing
import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from objectives import OBJECTIVES
from scenario import Scenario, use_fewer_flips
from stagebench.protocol.families import apply_bonferroni_correction
from stagebench.protocol.priorities import ContinuationGoals, StudyProgress
from stagebench.protocol.sequential_test import LookOutcome, run_all_looks, run_looks
from stagebench.records.plan import FIRST_PAIRS
from stagebench.stats.compare import compute_adjusted_p_value
from stagebench.stats.discoveries import q_values
from timing import print_header, print_row

DYNAMICS_SCENARIO = Scenario(OBJECTIVES["noisy"])
SCENARIO_128_PAIRS = replace(DYNAMICS_SCENARIO, max_seeds=128)
IDEA_COUNT, TRUE_EFFECT_COUNT = 100, 10
TRAINING_BUDGET = 5000
"""The training count that simulates the time limit: about five minutes on two cores."""


def has_false_verdict(
    replicate: int, scenario: Scenario = SCENARIO_128_PAIRS, family_size: int = 8
) -> bool:
    """Return whether any of `family_size` null studies gets a verdict of helps or harms."""
    rng = np.random.default_rng(replicate)
    plan = apply_bonferroni_correction(scenario.plan, family_size)
    for _ in range(family_size):
        *_, last_outcome = run_looks(plan, scenario.make_trainer(rng, {}))
        if last_outcome.confirmation.interim_test.decision.practical_verdict in ("helps", "harms"):
            return True
    return False


def run_screen(replicate: int, scenario: Scenario = DYNAMICS_SCENARIO) -> tuple[int, float]:
    """Return the number of true discoveries (dz 1, q ≤ 0.05) and the false discovery proportion."""
    rng = np.random.default_rng(replicate)
    goals = ContinuationGoals(get_earlier_p_values=list)
    assert not callable(scenario.objective.sd)
    effect_scenario = replace(scenario, effect=-scenario.objective.sd * math.sqrt(2))
    scenarios = [effect_scenario] * TRUE_EFFECT_COUNT + [scenario] * (
        IDEA_COUNT - TRUE_EFFECT_COUNT
    )
    look_iterators = [
        run_all_looks(study_scenario.plan, study_scenario.make_trainer(rng, {}))
        for study_scenario in scenarios
    ]
    last_outcomes: dict[int, LookOutcome] = {}
    progress_by_study: dict[int, StudyProgress] = {}

    def run_next_look(study_index: int) -> None:
        outcome = last_outcomes[study_index] = next(look_iterators[study_index])
        if not outcome.stop_reason and outcome.next_look and outcome.next_look.pairs <= FIRST_PAIRS:
            return run_next_look(study_index)
        progress_by_study[study_index] = StudyProgress.from_look(
            outcome, outcome.confirmation.interim_test.decision
        )
        return None

    def can_continue(study_index: int, outcome: LookOutcome) -> bool:
        is_within_budget = bool(outcome.next_look) and len(outcome.next_specs) <= remaining_budget
        return is_within_budget and (
            not outcome.stop_reason or goals.may_need_next_look(study_index, outcome)
        )

    remaining_budget = TRAINING_BUDGET
    for study_index in range(IDEA_COUNT):
        run_next_look(study_index)
    while True:
        selected_index = goals.select_next_study(
            progress_by_study,
            [index for index, outcome in last_outcomes.items() if can_continue(index, outcome)],
        )
        if selected_index is None:
            break
        remaining_budget -= len(last_outcomes[selected_index].next_specs)
        run_next_look(selected_index)
    test_results = [progress_by_study[study_index].test for study_index in range(IDEA_COUNT)]
    study_q_values = q_values(
        [compute_adjusted_p_value(test_result) for test_result in test_results]
    )
    discovery_indices = [
        study_index for study_index in range(IDEA_COUNT) if study_q_values[study_index] <= 0.05
    ]
    true_discovery_count = sum(
        study_index < TRUE_EFFECT_COUNT and test_results[study_index].idea_ahead
        for study_index in discovery_indices
    )
    return true_discovery_count, (len(discovery_indices) - true_discovery_count) / max(
        1, len(discovery_indices)
    )


def _print_summary_row(label: str, replicate_values: Sequence[float], target_range: str) -> None:
    standard_error = statistics.pstdev(replicate_values) / math.sqrt(len(replicate_values))
    print_row(
        label,
        len(replicate_values),
        f"{statistics.fmean(replicate_values):.3g}",
        f"{standard_error:.2g}",
        target_range,
    )


def main(family_count: str = "200", screen_count: str = "20") -> None:
    print_header("Measure", "Replicates", "Result", "Standard error", "Target")
    with use_fewer_flips(), multiprocessing.get_context("fork").Pool() as pool:
        if int(family_count):
            false_verdicts = pool.map(has_false_verdict, range(int(family_count)))
            _print_summary_row(
                "Null families of eight with any false verdict", false_verdicts, "0 to 0.05"
            )
        if int(screen_count):
            true_counts, false_proportions = zip(
                *pool.map(run_screen, range(int(screen_count))), strict=True
            )
            _print_summary_row("True winners found, of 10 among 100", true_counts, "9 to 10")
            _print_summary_row("False discoveries, as a share", false_proportions, "0 to 0.05")


if __name__ == "__main__":
    main(*sys.argv[1:])
