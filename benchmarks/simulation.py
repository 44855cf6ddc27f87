"""Error rates and costs of the real protocol, with synthetic scores instead of trainings.

python benchmarks/simulation.py [REPLICATES] [CASE_NAME_PATTERN] [MEASURED_DATA_DIRECTORY]

With the directory, it runs the cases of measured_objectives.py too.
"""

import math
import multiprocessing
import re
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import objectives
from measured_objectives import load_measured_objectives
from objectives import OBJECTIVES, Objective
from scenario import Outcome, Scenario, use_fewer_flips
from timing import print_header, print_row

MEASURES: dict[str, Callable[[Outcome], float]] = {
    "significant": lambda outcome: outcome.test.significant,
    "helps or harms": lambda outcome: outcome.test.practical_verdict in ("helps", "harms"),
    "helps": lambda outcome: outcome.test.practical_verdict == "helps",
    "negligible": lambda outcome: outcome.test.negligible,
    "passes": lambda outcome: bool(outcome.test.met),
    "decided": lambda outcome: outcome.test.practical_verdict != "inconclusive",
    "pairs": lambda outcome: outcome.test.pairs,
    "median trainings": lambda outcome: outcome.training_count,
}
Targets = dict[str, tuple[float, float]]
"""The minimum and maximum target of each measure."""
Cases = dict[str, tuple[Scenario, Targets]]
AMPLE_BUDGET, TIGHT_BUDGET = 20_000, 60
FALSE_VERDICT_TARGET: Targets = {"helps or harms": (0, 0.05)}
COST_TARGETS: Mapping[str, Mapping[float, float]] = {
    "quiet": {-0.5: 15, -0.1: 22, 0: 50},
    "language_model": {-0.05: 20, -0.01: 30, 0: 54},
    "text_baseline": {-0.17: 30},
    "cliff": {-0.1: 36},
    "kink": {-0.1: 36},
    "valley_2d": {-0.05: 30, 0: 100},
    "bowl_3d": {-0.1: 48, 0: 100},
    "steep": {-0.5: 28, -0.1: 240, 0: 1400},
    "noisy": {-0.5: 50, -0.1: 800, 0: 4000},
}
"""The median number of trainings to aim for, by objective and effect."""
UNDECIDABLE_MAX_SEEDS = {"diverges_at_random": 128}
"""An arm that diverges is never negligible, so these studies would take every look."""


def build_objective_cases(name: str, objective: Objective) -> Cases:
    """Return the null and margin cases of `objective`, and those that have a cost target."""
    scenario = Scenario(objective, max_seeds=UNDECIDABLE_MAX_SEEDS.get(name, Scenario.max_seeds))
    budgeted_scenario = replace(scenario, budget=AMPLE_BUDGET)
    cases: Cases = {
        f"{name}, no effect, no budget": (scenario, FALSE_VERDICT_TARGET),
        f"{name}, no effect, ample budget": (budgeted_scenario, FALSE_VERDICT_TARGET),
        f"{name}, no effect, tight budget": (
            replace(scenario, budget=TIGHT_BUDGET),
            FALSE_VERDICT_TARGET,
        ),
        f"{name}, at the margin": (
            replace(budgeted_scenario, effect=objective.margin),
            {"negligible": (0, 0.05)},
        ),
    }
    for effect, max_training_count in COST_TARGETS.get(name, {}).items():
        cost_targets = {"median trainings": (0, max_training_count), "decided": (0.95, 1)}
        if effect:
            cases[f"{name}, effect {effect}"] = (
                replace(budgeted_scenario, effect=effect),
                cost_targets,
            )
        else:
            null_targets = FALSE_VERDICT_TARGET | cost_targets
            cases[f"{name}, no effect, ample budget"] = budgeted_scenario, null_targets
    return cases


def _build_untuned_cases() -> Cases:
    unit_objective = Objective(sd=1 / math.sqrt(2), space=objectives.SINGLE_CONFIG)
    margin_objective = replace(unit_objective, sd=unit_objective.margin / math.sqrt(2))
    cases: Cases = {
        "No effect, 32 pairs, then 48, 64 and 96": (
            Scenario(OBJECTIVES["noisy"], max_seeds=32, rerun_seed_counts=(48, 64, 96)),
            FALSE_VERDICT_TARGET,
        ),
        "No effect, the idea's worst 16% diverge": (
            Scenario(objectives.WORST_SEEDS_DIVERGE),
            {"helps": (0, 0.025)},
        ),
        "dz 0.5": (Scenario(unit_objective, -0.5), {"helps": (0.64, 1)}),
        "dz 0.8": (Scenario(unit_objective, -0.8), {"helps": (0.96, 1)}),
        "dz 1.2": (Scenario(unit_objective, -1.2), {"helps": (0.96, 1), "pairs": (8, 16)}),
        "Effect at the margin, sd the margin": (
            Scenario(margin_objective, margin_objective.margin),
            {"negligible": (0, 0.025)},
        ),
        "No effect, sd the margin": (Scenario(margin_objective), {"negligible": (0.96, 1)}),
    }
    for budget_name, budget in (("no budget", None), ("ample budget", AMPLE_BUDGET)):
        cases[f"1 seed in 20 has 10 times the loss, {budget_name}"] = (
            Scenario(objectives.FAILS_1_IN_20, budget=budget, require="no-harm"),
            {"passes": (0, 0.07)},
        )
        cases[f"1 seed in 10 fails, equal means, from 64 pairs, {budget_name}"] = (
            Scenario(objectives.FAILS_1_IN_10, budget=budget, min_seeds=64),
            {"helps": (0, 0.07)},
        )
    return cases


CASES = _build_untuned_cases()
for objective_name, synthetic_objective in OBJECTIVES.items():
    CASES |= build_objective_cases(objective_name, synthetic_objective)


def measure_outcome(outcome: Outcome) -> dict[str, float]:
    return {measure: compute_measure(outcome) for measure, compute_measure in MEASURES.items()}


def estimate_measure(measure: str, outcomes: Sequence[Mapping[str, float]]) -> tuple[float, float]:
    """Return the estimate of `measure` over the measured `outcomes`, and its standard error."""
    values = [outcome[measure] for outcome in outcomes]
    if measure.startswith("median"):
        quartiles = statistics.quantiles(values)
        return quartiles[1], 0.93 * (quartiles[2] - quartiles[0]) / math.sqrt(len(values))
    return statistics.fmean(values), statistics.pstdev(values) / math.sqrt(len(values))


def _run_case(case_name: str, replicate: int) -> dict[str, float]:
    return measure_outcome(CASES[case_name][0].run_study(replicate))


def main(replicate_count: str = "500", name_pattern: str = "", data_directory: str = "") -> None:
    if data_directory:
        for name, objective in load_measured_objectives(Path(data_directory)).items():
            CASES.update(build_objective_cases(name, objective))
    print_header("Scenario", "Measure", "Result", "Standard error", "Target")
    with use_fewer_flips(), multiprocessing.get_context("fork").Pool() as pool:
        for name in filter(re.compile(name_pattern).search, CASES):
            replicates = range(int(replicate_count))
            outcomes = pool.starmap(_run_case, [(name, replicate) for replicate in replicates], 4)
            for measure, (minimum, maximum) in CASES[name][1].items():
                value, standard_error = estimate_measure(measure, outcomes)
                print_row(
                    name,
                    measure,
                    f"{value:.4g}",
                    f"{standard_error:.2g}",
                    f"{minimum} to {maximum}",
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
