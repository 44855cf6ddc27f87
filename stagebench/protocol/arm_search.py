"""One arm's tuning as an Optuna study. A trial is a config, evaluated on one or more seeds."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState
from threadpoolctl import ThreadpoolController

from stagebench.protocol.posterior import Posterior
from stagebench.protocol.search_space import SearchSpace
from stagebench.records.base import Arm, Params
from stagebench.records.log import EvaluatedConfig
from stagebench.records.plan import Plan
from stagebench.records.space import is_listed_config
from stagebench.records.training import Result, Spec
from stagebench.stats.permutation import FloatArray
from stagebench.stats.samples import scale_scores

optuna.logging.set_verbosity(optuna.logging.WARNING)
MAX_ABSOLUTE_LOSS = 1e50
"""A larger validation loss counts as diverged, since the fit would overflow."""
_THREAD_POOLS = ThreadpoolController().select(user_api="blas")
"""Fits use one thread: more would compete with the workers, and could change the rounding."""


class RegretSampler(optuna.samplers.BaseSampler):
    """Samples the configs that most reduce the uncertainty of the best config's regret.

    Trials that are asked for before any is told form a batch, in which each accounts for those
    before it. The proposals depend only on the finished trials, so a study can be replayed.
    """

    def __init__(self, space: SearchSpace) -> None:
        self._space = space
        self._observations: list[tuple[Any, int, float]] = []
        """The point, seed and loss of each training."""
        self._posterior: Posterior | None = None
        self._proposals: Iterator[Params] | None = None
        self.seed_count = 1
        """The number of seeds that each of the next trials is evaluated on."""

    @property
    def posterior(self) -> Posterior | None:
        """The posterior of the finished trials, or None until two losses are finite."""
        if self._posterior is None and self._observations:
            points, seeds, losses = map(np.array, zip(*self._observations, strict=True))
            if np.isfinite(losses).sum() >= 2:
                with _THREAD_POOLS.limit(limits=1):
                    self._posterior = Posterior(self._space, points, seeds, losses)
        return self._posterior

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self._space.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if self._proposals is None:
            self._proposals = (
                self.posterior.propose_configs(self.seed_count)
                if self.posterior
                else self._propose_without_posterior()
            )
        with _THREAD_POOLS.limit(limits=1):
            config = next(self._proposals)
        return {name: config[name] for name in search_space}

    def sample_independent(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("every hyperparameter is in the relative search space")

    def after_trial(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        state: TrialState,
        values: Sequence[float] | None,
    ) -> None:
        self._proposals = None
        if state == TrialState.PRUNED:  # cancelled before it was trained
            return
        point = self._space.encode_config(trial.params)
        seeds, losses = trial.user_attrs["seeds"], trial.user_attrs["losses"]
        self._observations += [(point, *pair) for pair in zip(seeds, losses, strict=True)]
        self._posterior = None

    def _propose_without_posterior(self) -> Iterator[Params]:
        """Yield any config with a finite loss, then random ones, including smaller rates."""
        for point, _, loss in self._observations:
            if math.isfinite(loss):
                yield self._space.decode_point(point)
        rng = np.random.default_rng(len(self._observations))
        tried_points = np.array([point for point, _, _ in self._observations])
        while True:
            indices = [
                rng.choice(axis.list_candidates(int(tried_indices.min()), tried_indices))
                for axis, tried_indices in zip(self._space.axes, tried_points.T, strict=True)
            ]
            yield self._space.decode_point(np.array(indices))


class ArmSearch:
    """The trials of one arm. Call `ask` for each trial of a batch, then `tell` once."""

    def __init__(self, plan: Plan, arm: Arm) -> None:
        self._plan, self._arm = plan, arm
        self.space = SearchSpace(plan.get_arm_plan(arm))
        self.sampler = RegretSampler(self.space)
        self.study = optuna.create_study(sampler=self.sampler, study_name=arm)
        self.trials: list[EvaluatedConfig] = []
        """The finished trials."""
        self.losses: list[list[float]] = []
        """Each finished trial's losses by seed. Lower is better, and NaN marks a divergence."""
        self._running_trials: list[tuple[optuna.Trial, EvaluatedConfig]] = []

    def ask(self, first_seed: int, seed_count: int, fixed_params: Params | None = None) -> Params:
        """Start a trial with `fixed_params` and the other values sampled, and return its config.

        A config that is already in the batch continues with the following seeds.
        """
        distributions = self.space.distributions
        if fixed_params:
            self.study.enqueue_trial(
                {name: value for name, value in fixed_params.items() if name in distributions}
            )
        self.sampler.seed_count = seed_count
        trial = self.study.ask(distributions)
        config = self.space.complete_config(trial.params)
        used_seed_ends = (
            entry.seed_range.stop for _, entry in self._running_trials if entry.config == config
        )
        first_seed = max(first_seed, *used_seed_ends, 0)
        self._running_trials.append(
            (trial, EvaluatedConfig(config=config, seeds=seed_count, first_seed=first_seed))
        )
        return config

    def list_running_specs(self) -> list[Spec]:
        return [
            spec
            for _, entry in self._running_trials
            for spec in build_tuning_specs(self._plan, self._arm, entry)
        ]

    def cancel_running_trials(self) -> None:
        for trial, _ in self._running_trials:
            self.study.tell(trial, state=TrialState.PRUNED)
        self._running_trials = []

    def tell(self, results: Sequence[Result]) -> None:
        """Finish the running trials with `results`, in the order of `list_running_specs`."""
        remaining_losses = iter(self._convert_to_losses(results).tolist())
        for trial, entry in self._running_trials:
            losses = [next(remaining_losses) for _ in entry.seed_range]
            trial.set_user_attr("seeds", entry.seed_range)
            trial.set_user_attr("losses", losses)
            if math.isnan(mean_loss := statistics.fmean(losses)):
                self.study.tell(trial, state=TrialState.FAIL)
            else:
                self.study.tell(trial, mean_loss)
            self.trials.append(entry)
            self.losses.append(losses)
        self._running_trials = []

    def _convert_to_losses(self, results: Sequence[Result]) -> FloatArray:
        """Return the loss of each running training. Lower is better, and NaN is a divergence."""
        metric = self._plan.tuning_objective
        scores = np.array([result.scores[metric.name] for result in results], float)
        if self._plan.tuning == "grid":  # the reference protocol compares unscaled means
            metric = metric.model_copy(update={"scale": "raw"})
        elif metric.scale == "raw":
            scores[np.abs(scores) > MAX_ABSOLUTE_LOSS] = math.nan
        elif metric.better == "higher":  # a proposed value may score 0, which has no logarithm
            is_proposed = np.array([spec.may_fail for spec in self.list_running_specs()], bool)
            scores[is_proposed & (scores <= 0)] = math.nan
        return (1 if metric.better == "lower" else -1) * scale_scores(scores, metric, self._arm)


def build_tuning_specs(plan: Plan, arm: Arm, trial: EvaluatedConfig) -> list[Spec]:
    may_fail = plan.tuning == "adaptive" and not is_listed_config(
        plan.get_arm_plan(arm).space, trial.config
    )
    return [
        plan.create_spec(arm, "tune", trial.config, seed, may_fail=may_fail)
        for seed in trial.seed_range
    ]
