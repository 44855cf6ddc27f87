"""Rebuild an arm's Optuna study from its stored trials."""

import math
import statistics

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.trial import TrialState, create_trial

from stagebench.protocol.arm_search import build_tuning_specs
from stagebench.protocol.search_space import SearchSpace
from stagebench.records.base import Arm
from stagebench.records.log import StudyLog
from stagebench.records.plan import Plan
from stagebench.records.training import Train


def build_optuna_study(plan: Plan, log: StudyLog, arm: Arm, train: Train) -> optuna.Study:
    """Return the study of `arm`. A trial's value is its mean validation score, from `train`."""
    metric = plan.tuning_objective
    trials = [trial for trial in log.tried[arm] if trial.seeds]
    distributions: dict[str, BaseDistribution] = SearchSpace(plan.get_arm_plan(arm)).distributions
    space = plan.get_arm_plan(arm).space
    for name in distributions:
        values = [trial.config[name] for trial in trials]
        # A refined list's bounds are those that the search has reached.
        if isinstance(space[name], tuple) and not set(values) <= set(space[name]):
            low, high = float(min(values)), float(max(values))
            distributions[name] = FloatDistribution(low, high, log=low > 0)
    study = optuna.create_study(
        study_name=plan.get_arm_plan(arm).name,
        direction="minimize" if metric.better == "lower" else "maximize",
    )
    for trial in trials:
        scores = [
            result.scores[metric.name] for result in train(build_tuning_specs(plan, arm, trial))
        ]
        is_finite = all(map(math.isfinite, scores))
        study.add_trial(
            create_trial(
                state=TrialState.COMPLETE if is_finite else TrialState.FAIL,
                value=statistics.fmean(scores) if is_finite else None,
                params={name: trial.config[name] for name in distributions},
                distributions=distributions,
                user_attrs={"seeds": list(trial.seed_range), "scores": scores},
            )
        )
    return study
