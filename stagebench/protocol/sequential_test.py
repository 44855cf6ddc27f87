"""The group sequential test, independent of the trainer. docs/method.md describes it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from stagebench.protocol.adaptive_tuner import AdaptiveTuner
from stagebench.protocol.ask_tell import Procedure, run_procedure
from stagebench.protocol.budget import TrainingBudget
from stagebench.protocol.confirmation import Confirmation, list_look_specs, run_confirmation
from stagebench.protocol.grid_tuner import GridTuner
from stagebench.protocol.tuner import Tuner
from stagebench.records.base import Arm
from stagebench.records.log import ComparisonSet, EvaluatedConfig, StopReason, StudyLog
from stagebench.records.plan import FIRST_PAIRS, Look, Plan
from stagebench.records.training import Spec, Train
from stagebench.stats.interim_test import InterimTest
from stagebench.stats.samples import get_scaled_margin

MAX_ROW_VARIANCE_FRACTION = 0.8
"""At this fraction of variance from the rows, more seeds narrow the interval by 10% at best."""
MAX_REPEAT_P_VALUE = 1e-5
"""The p-value at which repeating scores end a study."""


@dataclass(frozen=True)
class LookOutcome:
    """The outcome of a completed look, and the requirements of the next."""

    tried_configs: dict[Arm, list[EvaluatedConfig]]
    comparison_set: ComparisonSet
    confirmation: Confirmation
    stop_reason: StopReason | None
    """The reason to stop regardless of the remaining time and budget, or None to continue."""
    next_look: Look | None
    next_specs: list[Spec]
    """The trainings that the next look adds, apart from tuning, if the incumbents stay."""
    is_next_look_affordable: bool

    @property
    def benefits_from_more_seeds(self) -> bool:
        """Whether more seeds would narrow the interval."""
        samples = self.confirmation.interim_test.samples
        return samples.row_variance_fraction < MAX_ROW_VARIANCE_FRACTION and not samples.identical


@dataclass(frozen=True)
class MinimumCost:
    """The least that a study needs for its first interval."""

    tuning_specs: list[Spec]
    confirmation_count: int

    @property
    def training_count(self) -> int:
        return len(self.tuning_specs) + self.confirmation_count


def compute_minimum_cost(plan: Plan) -> MinimumCost:
    return _start_tuner(plan, _create_tuner(plan, TrainingBudget()))


def run_looks(
    plan: Plan, train: Train, budget: TrainingBudget | None = None
) -> Iterator[LookOutcome]:
    """Yield the outcome of each look, up to and including the first that ends the study."""
    for outcome in run_all_looks(plan, train, budget):
        yield outcome
        if outcome.stop_reason or not outcome.is_next_look_affordable:
            return


def run_all_looks(
    plan: Plan, train: Train, budget: TrainingBudget | None = None
) -> Iterator[LookOutcome]:
    """Yield the outcome of each look, with results from `train`."""
    return (run_procedure(look, train) for look in iterate_looks(plan, budget))


def iterate_looks(
    plan: Plan, budget: TrainingBudget | None = None, resumed_log: StudyLog | None = None
) -> Iterator[Procedure[LookOutcome]]:
    """Yield a procedure for each look. Run each to its end before the next, and stop after any.

    The looks in `resumed_log` test the configs that they tested before, whatever the budget is now.
    """
    budget = budget or TrainingBudget()
    tuner = _create_tuner(plan, budget)
    stored_sets = resumed_log.lineups if resumed_log else []
    previous_confirmation: Confirmation | None = None

    def take_look(look_index: int) -> Procedure[LookOutcome]:
        nonlocal previous_confirmation
        look = plan.looks[look_index]
        if look_index == 0 and resumed_log:
            yield from tuner.restore_trials(resumed_log.tried)
        elif look_index == 0:
            minimum_cost = _start_tuner(plan, tuner)
            budget.reserve(minimum_cost.tuning_specs, minimum_cost.confirmation_count)
        if look_index < len(stored_sets):
            comparison_set = stored_sets[look_index]
        else:
            comparison_set = yield from tuner.select_configs(look, previous_confirmation)
        confirmation = previous_confirmation = yield from run_confirmation(
            plan, look, comparison_set
        )
        next_look = next(iter(plan.looks[look_index + 1 :]), None)
        next_specs = []
        if next_look:
            incumbent_set = ComparisonSet(leaders=comparison_set.leaders)
            next_specs = list_look_specs(plan, next_look, incumbent_set, look.pairs)
        return LookOutcome(
            tuner.tried_configs,
            comparison_set,
            confirmation,
            _get_stop_reason(confirmation.interim_test, next_look),
            next_look,
            next_specs,
            budget.try_reserve(next_specs),
        )

    return (budget.charge_procedure(take_look(index)) for index in range(len(plan.looks)))


def _create_tuner(plan: Plan, budget: TrainingBudget) -> Tuner:
    return GridTuner(plan, budget) if plan.tuning == "grid" else AdaptiveTuner(plan, budget)


def _start_tuner(plan: Plan, tuner: Tuner) -> MinimumCost:
    return MinimumCost(
        tuner.start_initial_trials(), tuner.count_confirmation_trainings(plan.looks[0])
    )


def _get_stop_reason(interim_test: InterimTest, next_look: Look | None) -> StopReason | None:
    test = interim_test.decision
    if test.practical_verdict != "inconclusive" and (
        test.met is not None or not interim_test.require
    ):
        return "decided"
    if test.met is not None:
        return "settled"
    if _is_blocked_by_edge(interim_test):
        return "edge"
    repeats = interim_test.samples.repeats
    if repeats and repeats.p_value <= MAX_REPEAT_P_VALUE and not interim_test.samples.identical:
        return "repeats"
    tested_samples = [
        interim_test.samples,
        *(challenger.samples for challenger in interim_test.challengers),
    ]
    may_stop = next_look is None or interim_test.look.pairs >= FIRST_PAIRS
    if may_stop and all(samples.identical for samples in tested_samples):
        return "identical"
    if (
        may_stop
        and test.pairs >= interim_test.min_gate_pairs
        and min(samples.row_variance_fraction for samples in tested_samples)
        >= MAX_ROW_VARIANCE_FRACTION
        and not _is_blocked_by_regret(interim_test)
    ):
        return "rows"
    return None if next_look else "last look"


def _is_blocked_by_regret(interim_test: InterimTest) -> bool:
    """Return whether more tuning could give a verdict, because the sampling error allows one."""
    untuned_test = replace(interim_test, regrets={})
    return untuned_test.decision.practical_verdict != "inconclusive" and any(
        allowance > interim_test.samples.standard_error
        for allowance in interim_test.allowances.values()
    )


def _is_blocked_by_edge(interim_test: InterimTest) -> bool:
    """Return whether only an improving edge prevents a verdict, and would with any pair count."""
    edge_gains = {arm: regret.edge_gain for arm, regret in interim_test.regrets.items()}
    if not any(edge_gains.values()) or interim_test.decision.practical_verdict != "inconclusive":
        return False
    verdict = interim_test.copy_without_edges().decision.practical_verdict
    effect_size = abs(interim_test.samples.effect)
    if verdict == "negligible":
        margin = get_scaled_margin(interim_test.samples.metric) or 0
        return max(edge_gains.values()) >= margin - effect_size
    return verdict != "inconclusive" and edge_gains.get(interim_test.trailing_arm, 0) >= effect_size
