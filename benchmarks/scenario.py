"""Run the real protocol with sampled losses instead of trainings."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np

from objectives import Objective
from stagebench.protocol.budget import TrainingBudget
from stagebench.protocol.sequential_test import run_looks
from stagebench.records.base import ARMS
from stagebench.records.comparison import LookTest
from stagebench.records.plan import (
    EARLY_LOOKS,
    RARE_FAILURE_PAIRS,
    SEQUENTIAL_LOOKS,
    ArmPlan,
    Metric,
    Plan,
    RequirementName,
)
from stagebench.records.space import as_space, find_refinable_names
from stagebench.records.training import Result, Spec, Train
from stagebench.stats import permutation
from stagebench.stats.interim_test import InterimTest
from stagebench.study.hypothesis import plan_repeated_look


@contextmanager
def use_fewer_flips() -> Iterator[None]:
    """Sample 9,999 sign flips above 16 pairs. The power drops slightly, and the level holds."""
    with mock.patch.multiple(permutation, MONTE_CARLO_SAMPLES=9_999, MAX_EXACT_PAIRS=16):
        yield


@dataclass(frozen=True)
class Outcome:
    """The last look of a simulated study, and the number of its trainings."""

    interim_test: InterimTest
    training_count: int

    @property
    def test(self) -> LookTest:
        return self.interim_test.decision


@dataclass(frozen=True)
class Scenario:
    """An objective, the idea's effect on its loss, and a study's options."""

    objective: Objective
    effect: float = 0
    budget: int | None = None
    min_seeds: int = 0
    max_seeds: int = SEQUENTIAL_LOOKS[-1].pairs
    require: RequirementName | None = None
    rerun_seed_counts: tuple[int, ...] = ()
    """The `--seeds` values with which the study is rerun while it is inconclusive."""

    def run_study(self, replicate: int) -> Outcome:
        result_cache: dict[object, Result] = {}
        train = self.make_trainer(np.random.default_rng(replicate), result_cache)
        plan = self.plan
        rerun_plans = (plan_repeated_look(plan, count) for count in self.rerun_seed_counts)
        for requested_plan in (plan, *rerun_plans):
            *_, last_look = run_looks(
                requested_plan, train, TrainingBudget(self.budget or math.inf)
            )
            interim_test = last_look.confirmation.interim_test
            if interim_test.decision.practical_verdict != "inconclusive":
                break
        return Outcome(interim_test, len(result_cache))

    @property
    def plan(self) -> Plan:
        spaces = {arm: as_space(self.objective.get_space(arm)) for arm in ARMS}
        baseline_plan, idea_plan = (
            ArmPlan(name=arm, code=arm, space=space, refined=find_refinable_names(space))
            for arm, space in spaces.items()
        )
        looks = (*(EARLY_LOOKS if self.budget else ()), *SEQUENTIAL_LOOKS)
        return Plan(
            baseline=baseline_plan,
            idea=idea_plan,
            track="",
            model="",
            data="",
            preset="",
            metric=Metric("loss", better="lower", margin=self.objective.margin),
            looks=tuple(look for look in looks if self.min_seeds <= look.pairs <= self.max_seeds),
            require=self.require,
            min_gate_pairs=RARE_FAILURE_PAIRS if self.require == "no-harm" else 0,
        )

    def make_trainer(self, rng: np.random.Generator, result_cache: dict[object, Result]) -> Train:
        sample_loss = self.objective.create_sampler(rng)

        def get_result(spec: Spec) -> Result:
            key = spec.arm, spec.seed, *spec.config.values()
            if key not in result_cache:
                loss = sample_loss(spec) + self.effect * (spec.arm == "idea")
                result_cache[key] = Result({"loss": loss})
            return result_cache[key]

        def train(specs: Sequence[Spec]) -> list[Result]:
            return list(map(get_result, specs))

        return train
