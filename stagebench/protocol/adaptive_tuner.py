"""Tune both arms until their regrets are small beside the interval of the next look."""

import math
import statistics

import numpy as np

from stagebench.protocol.ask_tell import Procedure
from stagebench.protocol.confirmation import Confirmation, list_look_specs
from stagebench.protocol.posterior import Posterior
from stagebench.protocol.shared_noise import (
    MIN_SD_RATIO,
    has_shared_noise,
    replace_regrets_with_challengers,
)
from stagebench.protocol.tuner import Tuner
from stagebench.records.base import ARMS, Arm, Params
from stagebench.records.comparison import Regret
from stagebench.records.log import ComparisonSet, TuningScale
from stagebench.records.plan import FIRST_TUNING_SEED, Look, Plan
from stagebench.records.space import count_configs
from stagebench.records.training import Spec
from stagebench.stats.samples import get_scaled_margin

REGRET_SHARE = 0.85
"""Tuning stops once a regret's bound is this share of the effect or the interval's half-width."""
HALF_WIDTH_Z_SCORE = 2.8
SWITCH_SHARE = 0.25
"""An incumbent is replaced if that gains this share of the tolerance, since it loses its pairs."""
WINNER_FACTOR = 3
"""A clear winner's regret cannot change the verdict, so it may be this many tolerances."""
PLATEAU_SHARE = 0.25
"""A loss is flat if it varies by less than this share of the tolerance."""
MIN_BATCH_SIZE, MAX_BATCH_TRIAL_COUNT, BATCH_GROWTH = 2, 8, 0.3
"""An arm's batch has this share of its trainings so far. It is independent of the worker count."""
TRAININGS_PER_AXIS, MAX_TRAINING_COUNT = 8, 6000
MAX_REQUIRED_TRAINING_COUNT = 32
"""Whatever its regret, an arm gets one training for every two pairs, up to this count."""


def count_max_tuning_trainings(plan: Plan, look: Look) -> int:
    """Return about the most trainings that tuning may add to its initial design before `look`."""
    if plan.tuning == "grid":
        return 0
    tuned_arm_count = sum(count_configs(plan.get_arm_plan(arm).space) > 1 for arm in ARMS)
    return tuned_arm_count * _get_max_count(plan, look.pairs)


def _get_max_count(plan: Plan, pair_count: int) -> int:
    """Return the number of trainings of an arm at which tuning stops, whatever the regret."""
    axis_count = max(
        sum(count_configs({name: dimension}) > 1 for name, dimension in arm_plan.space.items())
        for arm_plan in (plan.baseline, plan.idea)
    )
    return min(2 * pair_count + TRAININGS_PER_AXIS * axis_count, MAX_TRAINING_COUNT)


class AdaptiveTuner(Tuner):
    """Gives both arms equally many trainings, in batches, and bounds each incumbent's regret."""

    def start_initial_trials(self) -> list[Spec]:
        designs = {
            arm: search.space.build_initial_design(self._plan.looks[0].pairs)
            for arm, search in self._searches.items()
        }
        trial_count = max(map(len, designs.values()), default=0)
        for arm, design in designs.items():
            for index in range(trial_count):
                self._searches[arm].ask(FIRST_TUNING_SEED, 1, design[index % len(design)])
        return self._list_running_specs()

    def count_confirmation_trainings(self, look: Look) -> int:
        return 2 * look.pairs

    def select_configs(
        self, look: Look, previous_confirmation: Confirmation | None
    ) -> Procedure[ComparisonSet]:
        shared_names = self._plan.shared_param_names
        yield from self._finish_running_trials()
        while True:
            is_noise_shared = has_shared_noise(self._searches, shared_names)
            tolerance, is_effect_clear = self._compute_tolerance(
                look, previous_confirmation, is_noise_shared
            )
            incumbents = self._select_incumbents(previous_confirmation, tolerance)
            comparison_set = self._bound_regrets(incumbents)
            critical_arms = self._list_critical_arms(incumbents, is_effect_clear)
            probes = {arm: self._list_probes(arm, look, tolerance) for arm in critical_arms}
            is_tuned = len(self._posteriors) == len(self._searches) and not any(
                probes.get(arm)
                or (regret.bound or 0) > tolerance * (1 if arm in critical_arms else WINNER_FACTOR)
                for arm, regret in comparison_set.regrets.items()
            )
            needs_challengers = is_noise_shared and not is_tuned
            min_count, max_count = self._get_training_count_range(look, needs_challengers)
            if self._training_count >= (min_count if is_tuned else max_count):
                break
            if not self._start_batch(
                look, previous_confirmation, probes, is_mirrored=needs_challengers
            ):
                break
            yield from self._finish_running_trials()
        challenger_set = None
        if needs_challengers:
            challenger_set = replace_regrets_with_challengers(
                comparison_set, self._posteriors, shared_names
            )
        for alternative in filter(None, [challenger_set, comparison_set]):
            if self._try_reserve_look(look, alternative):
                return alternative
        if previous_confirmation is None:
            return comparison_set
        comparison_set = self._bound_regrets(dict(previous_confirmation.incumbents))
        self._try_reserve_look(look, comparison_set)
        return comparison_set

    @property
    def _training_count(self) -> int:
        """The number of trainings of each tuned arm."""
        trials = next((search.trials for search in self._searches.values()), [])
        return sum(trial.seeds for trial in trials)

    @property
    def _posteriors(self) -> dict[Arm, Posterior]:
        return {
            arm: posterior
            for arm, search in self._searches.items()
            if (posterior := search.sampler.posterior)
        }

    def _get_training_count_range(self, look: Look, needs_challengers: bool) -> tuple[int, int]:
        """Return the least and the most trainings of an arm before `look`.

        The minimum keeps a fit from resting on few seeds, and the regrets from dominating the
        interval of a large look. Arms that share their noise are tested with challengers, so they
        need no tight bound.
        """
        if not self._searches:
            return 0, 0
        max_count = _get_max_count(self._plan, look.pairs // 4 if needs_challengers else look.pairs)
        return min(look.pairs // 2, MAX_REQUIRED_TRAINING_COUNT), max_count

    def _compute_tolerance(
        self, look: Look, previous_confirmation: Confirmation | None, is_noise_shared: bool
    ) -> tuple[float, bool]:
        """Return the regret, in validation loss, that would hardly affect the decision at `look`.

        Also return whether the estimated effect is large enough to be significant at `look`.
        """
        posteriors = self._posteriors
        best_losses = [posterior.best_loss for posterior in posteriors.values()]
        effect_sizes = [abs(best_losses[0] - best_losses[1])] if len(best_losses) == 2 else []
        margin = get_scaled_margin(self._plan.tuning_objective) or 0
        difference_sd = math.sqrt(2) * max(
            (posterior.independent_sd for posterior in posteriors.values()), default=0
        )
        if previous_confirmation and (unit_ratio := previous_confirmation.unit_ratio):
            samples = previous_confirmation.interim_test.samples
            effect_sizes.append(abs(samples.effect) / unit_ratio)
            margin = (get_scaled_margin(samples.metric) or 0) / unit_ratio
            difference_sd = samples.standard_error * math.sqrt(len(samples.idea)) / unit_ratio
        half_width = HALF_WIDTH_Z_SCORE * difference_sd / math.sqrt(look.pairs)
        if is_noise_shared:  # at equal hyperparameters, the interval would be far narrower
            half_width /= MIN_SD_RATIO
        effect_size, resolution = min(effect_sizes, default=0), max(half_width, margin / 2)
        return REGRET_SHARE * max(effect_size, resolution), effect_size > resolution

    def _list_probes(self, arm: Arm, look: Look, tolerance: float) -> list[Params]:
        """Return the configs that `arm` must train before `look`, whatever its fit says."""
        posterior, min_count = self._posteriors[arm], math.sqrt(look.pairs)
        return [
            *posterior.list_bracketing_configs(PLATEAU_SHARE * tolerance),
            *posterior.list_edge_configs(tolerance, min_count),
            *posterior.list_undersampled_choices(min_count),
        ]

    def _list_critical_arms(
        self, incumbents: dict[Arm, Params], is_effect_clear: bool
    ) -> list[Arm]:
        """Return the arms whose regret can change the verdict: both, or else a clear loser."""
        losses = {
            arm: posterior.get_mean_loss(incumbents[arm])
            for arm, posterior in self._posteriors.items()
        }
        if is_effect_clear and len(losses) == len(ARMS):
            return [max(losses, key=losses.__getitem__)]
        return list(losses)

    def _select_incumbents(
        self, previous_confirmation: Confirmation | None, tolerance: float
    ) -> dict[Arm, Params]:
        incumbents = {}
        for arm, search in self._all_searches.items():
            if (posterior := self._posteriors.get(arm)) is None:
                ranked_trials = sorted(
                    zip(search.trials, search.losses, strict=True),
                    key=lambda trial: np.isnan(trial[1]).mean(),
                )
                configs = (trial.config for trial, _ in ranked_trials)
                incumbents[arm] = next(configs, search.space.complete_config({}))
                continue
            incumbents[arm] = next(posterior.iterate_ranked_configs())
            if previous_confirmation:
                previous_config = previous_confirmation.incumbents[arm]
                gain = posterior.get_mean_loss(previous_config) - posterior.get_mean_loss(
                    incumbents[arm]
                )
                if gain <= SWITCH_SHARE * tolerance:
                    incumbents[arm] = previous_config
        return incumbents

    def _bound_regrets(self, incumbents: dict[Arm, Params]) -> ComparisonSet:
        """Return `incumbents` with their regrets. An arm that always diverges has none."""
        posteriors = self._posteriors
        regrets = {
            arm: posteriors[arm].estimate_regret(incumbents[arm])
            if arm in posteriors
            else Regret(mean=0, bound=None)
            for arm, search in self._searches.items()
            if arm in posteriors or not np.isnan(np.concatenate(search.losses)).all()
        }
        tuning_scale = None
        if posteriors:
            tuning_scale = TuningScale(
                noise_sd=statistics.fmean(posterior.total_sd for posterior in posteriors.values()),
                magnitude=statistics.fmean(
                    abs(posterior.best_loss) for posterior in posteriors.values()
                ),
            )
        return ComparisonSet(leaders=incumbents, regrets=regrets, tuning_scale=tuning_scale)

    def _start_batch(
        self,
        look: Look,
        previous_confirmation: Confirmation | None,
        probes: dict[Arm, list[Params]],
        *,
        is_mirrored: bool,
    ) -> bool:
        """Start a batch of trials, or return False if `look` would then exceed the budget.

        An arm's `probes` come first. With `is_mirrored`, the idea's other trials take the
        baseline's values of the shared hyperparameters.
        """
        training_count = self._training_count
        batch_size = max(MIN_BATCH_SIZE, int(BATCH_GROWTH * training_count))
        seed_count = math.ceil(batch_size / MAX_BATCH_TRIAL_COUNT)
        trial_count = batch_size // seed_count
        mirrored_names = self._plan.shared_param_names if is_mirrored else []
        for trial_index in range(trial_count):
            fixed_params: Params = {}
            for arm, search in self._searches.items():
                if trial_index < len(probes.get(arm, ())):
                    fixed_params = probes[arm][trial_index]
                config = search.ask(FIRST_TUNING_SEED + training_count, seed_count, fixed_params)
                fixed_params = {name: config[name] for name in mirrored_names}
        if not self._budget.is_limited or self._try_reserve_batch(look, previous_confirmation):
            return True
        for search in self._searches.values():
            search.cancel_running_trials()
        return False

    def _try_reserve_batch(self, look: Look, previous_confirmation: Confirmation | None) -> bool:
        """Reserve the running trials, and the pairs of `look` for the previous incumbents."""
        specs = self._list_running_specs()
        if previous_confirmation is None:
            is_reserved = self._budget.try_reserve(specs, self.count_confirmation_trainings(look))
        else:
            comparison_set = ComparisonSet(leaders=dict(previous_confirmation.incumbents))
            paid_pair_count = len(previous_confirmation.seeds)
            look_specs = list_look_specs(self._plan, look, comparison_set, paid_pair_count)
            is_reserved = self._budget.try_reserve([*specs, *look_specs])
        return is_reserved or self._budget.are_paid_for(specs)

    def _try_reserve_look(self, look: Look, comparison_set: ComparisonSet) -> bool:
        return not self._budget.is_limited or self._budget.try_reserve(
            list_look_specs(self._plan, look, comparison_set)
        )
