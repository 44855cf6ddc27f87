"""The fixed design of the `quick` and `reference` presets: every listed config on four seeds."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtr

from stagebench.protocol.ask_tell import Procedure
from stagebench.protocol.budget import TrainingBudget
from stagebench.protocol.confirmation import Confirmation
from stagebench.protocol.shared_noise import MIN_SD_RATIO
from stagebench.protocol.tuner import Tuner
from stagebench.records.base import ARMS, Arm, Params, get_other_arm
from stagebench.records.log import ComparisonSet, ConfigPair
from stagebench.records.plan import FIRST_TUNING_SEED, TUNING_SEEDS, Look, Plan
from stagebench.records.space import enumerate_grid
from stagebench.records.training import Spec
from stagebench.stats.permutation import FloatArray

CHALLENGER_COUNT = 2
"""The number of an arm's next best configs that a verdict must hold against."""
MAX_Z_SCORE = 2.0
"""A config is no challenger if its loss exceeds the best by more than this many standard errors."""


@dataclass(frozen=True)
class _Candidate:
    """A config and its validation losses by seed. NaN marks a diverged training."""

    config: Params
    losses: Sequence[float]

    @property
    def rank_key(self) -> tuple[int, float]:
        """The sort key (diverged count, mean finite loss). The best candidate sorts first."""
        finite_losses = [loss for loss in self.losses if not math.isnan(loss)]
        mean_loss = math.fsum(finite_losses) / max(1, len(finite_losses))
        return len(self.losses) - len(finite_losses), mean_loss


class GridTuner(Tuner):
    """Evaluates equally many configs of each arm. The next best configs are the challengers."""

    def __init__(self, plan: Plan, budget: TrainingBudget) -> None:
        grids = {arm: enumerate_grid(plan.get_arm_plan(arm).space) for arm in ARMS}
        config_count = max(map(len, grids.values()))
        self._configs = {arm: _extend_grid(grid, config_count) for arm, grid in grids.items()}
        self._shared_names = plan.shared_param_names
        for arm, configs in self._configs.items():
            if len(configs) > len(grids[arm]):
                arm_plan = plan.get_arm_plan(arm)
                space = arm_plan.space | {"lr": tuple(sorted({config["lr"] for config in configs}))}
                plan = plan.model_copy(update={arm: arm_plan.model_copy(update={"space": space})})
        super().__init__(plan, budget)

    def start_initial_trials(self) -> list[Spec]:
        for arm, search in self._searches.items():
            for config in self._configs[arm]:
                search.ask(FIRST_TUNING_SEED, len(TUNING_SEEDS), config)
        return self._list_running_specs()

    def count_confirmation_trainings(self, look: Look) -> int:
        challenger_count = sum(
            min(CHALLENGER_COUNT, len(configs) - 1) for configs in self._configs.values()
        )
        return 2 * look.pairs * (1 + challenger_count)

    def select_configs(
        self, look: Look, previous_confirmation: Confirmation | None
    ) -> Procedure[ComparisonSet]:
        yield from self._finish_running_trials()
        rankings = {arm: self._rank_candidates(arm) for arm in ARMS}
        incumbents = {arm: rankings[arm][0] for arm in ARMS}
        challengers = [
            self._pair_challenger(arm, rankings[arm][rank], incumbents)
            for rank in range(1, CHALLENGER_COUNT + 1)
            for arm in ARMS
            if rank < len(rankings[arm])
        ]
        leaders = {arm: incumbent.config for arm, incumbent in incumbents.items()}
        return ComparisonSet(leaders=leaders, rivals=challengers)

    def _rank_candidates(self, arm: Arm) -> list[_Candidate]:
        """Return the candidates that are not clearly worse than the best, best first."""
        candidates = map(_Candidate, self._configs[arm], self._all_searches[arm].losses or [[]])
        best_candidate, *other_candidates = sorted(candidates, key=lambda entry: entry.rank_key)
        return [best_candidate] + [
            candidate
            for candidate in other_candidates
            if _compute_z_score(candidate.losses, best_candidate.losses) <= MAX_Z_SCORE
        ]

    def _pair_challenger(
        self, arm: Arm, challenger: _Candidate, incumbents: Mapping[Arm, _Candidate]
    ) -> ConfigPair:
        """Pair `challenger` with the other arm's incumbent.

        If the arms share their noise at equal hyperparameters, that arm takes the challenger's
        shared values, since the test then needs far fewer pairs.
        """
        incumbent, opponent = incumbents[arm], incumbents[get_other_arm(arm)]
        against = opponent.config
        if all(
            incumbent.config[name] == against[name] for name in self._shared_names
        ) and MIN_SD_RATIO * _compute_difference_sd(incumbent, opponent) < _compute_difference_sd(
            challenger, opponent
        ):
            against = against | {name: challenger.config[name] for name in self._shared_names}
        return ConfigPair(arm=arm, config=challenger.config, against=against)


def _extend_grid(grid: list[Params], config_count: int) -> list[Params]:
    """Return `grid` with interpolated learning rates, up to `config_count` configs."""
    if "lr" not in grid[0]:
        return grid
    base_configs = {str(config | {"lr": 0}): config for config in grid}.values()
    extra_configs = (
        config | {"lr": learning_rate}
        for learning_rate in _generate_midpoints(float(config["lr"]) for config in grid)
        for config in base_configs
    )
    return [*grid, *itertools.islice(extra_configs, config_count - len(grid))]


def _generate_midpoints(learning_rates: Iterable[float]) -> Iterator[float]:
    """Yield new learning rates, each the log-scale midpoint of the widest gap.

    A shorter sequence is a prefix of a longer one, so ideas share the baseline's trainings.
    """
    known_rates = sorted(set(learning_rates))
    while len(known_rates) > 1:
        low_rate, high_rate = max(
            itertools.pairwise(known_rates), key=lambda gap: (round(gap[1] / gap[0], 1), gap[1])
        )
        rounded_rates = (
            float(f"{math.sqrt(low_rate * high_rate):.{digit_count}g}") for digit_count in (3, 6)
        )
        midpoint = next((rate for rate in rounded_rates if low_rate < rate < high_rate), None)
        if midpoint is None:
            return
        yield midpoint
        known_rates = sorted([*known_rates, midpoint])


def _subtract_losses(losses: Sequence[float], other_losses: Sequence[float]) -> FloatArray:
    """Return the finite differences by seed. An untuned arm has no losses, and so gives none."""
    differences = np.array(list(map(operator.sub, losses, other_losses)))
    return differences[~np.isnan(differences)]


def _compute_difference_sd(candidate: _Candidate, other_candidate: _Candidate) -> float:
    """Return the SD of the paired loss differences, or NaN if fewer than 3 are available."""
    differences = _subtract_losses(candidate.losses, other_candidate.losses)
    return float(differences.std()) if len(differences) > 2 else math.nan


def _compute_z_score(losses: Sequence[float], best_losses: Sequence[float]) -> float:
    """Return by how many standard errors of the paired difference `losses` exceed `best_losses`.

    The standard error is imprecise with few seeds, so Student's t is converted to the equivalent
    normal quantile. Otherwise too many challengers that would overturn a verdict are dropped.
    """
    if np.isnan(losses).sum() > np.isnan(best_losses).sum():
        return math.inf
    differences = _subtract_losses(losses, best_losses)
    if len(differences) < 2 or differences.mean() <= 0:
        return 0.0
    if not (standard_error := differences.std(ddof=1) / math.sqrt(len(differences))):
        return math.inf
    return float(-ndtri(stdtr(len(differences) - 1, -differences.mean() / standard_error)))
