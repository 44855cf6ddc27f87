"""Move a study's first look to `RARE_FAILURE_PAIRS` pairs, where that takes little time."""

from stagebench.backends.base import Backend
from stagebench.options import Options
from stagebench.protocol.confirmation import list_look_specs
from stagebench.protocol.sequential_test import compute_minimum_cost
from stagebench.records.base import ARMS
from stagebench.records.log import ComparisonSet
from stagebench.records.plan import RARE_FAILURE_PAIRS, Plan
from stagebench.records.space import get_median_config
from stagebench.records.training import Spec

MAX_FORECAST_SECONDS = 120.0
TIME_LIMIT_SHARE = 1 / 3
"""The most of an explicit time limit that the pairs may take. Tuning needs time too."""
WRITE_SECONDS = 0.015
"""The approximate seconds to write one training to the store."""


def is_first_look_open(plan: Plan, options: Options) -> bool:
    """Return whether neither the user nor an earlier command has chosen the first look."""
    has_user_choice = options.budget or options.min_seeds or len(plan.looks) == 1
    return plan.forecast_seconds is None and not has_user_choice


def list_timing_specs(plan: Plan) -> list[Spec]:
    """Return the study's first trainings, whose durations give the forecast."""
    configs = {arm: get_median_config(plan.get_arm_plan(arm).space) for arm in ARMS}
    return compute_minimum_cost(plan).tuning_specs or list_look_specs(
        plan, plan.looks[0], ComparisonSet(leaders=configs)
    )


def compute_wall_seconds(training_seconds: float, backend: Backend) -> float:
    """Return the wall-clock seconds per training when every worker is in use."""
    return training_seconds / backend.jobs.executor.worker_count + WRITE_SECONDS


def select_first_look(
    plan: Plan, options: Options, seconds_per_training: float, study_count: int
) -> Plan:
    """Return `plan` with its forecast, and without the early looks if the forecast allows.

    `seconds_per_training` is wall-clock time. `study_count` studies share the workers.
    """
    max_pair_count = min(RARE_FAILURE_PAIRS, options.max_seeds or RARE_FAILURE_PAIRS)
    pair_count = max(look.pairs for look in plan.looks if look.pairs <= max_pair_count)
    forecast_seconds = 2 * pair_count * seconds_per_training * study_count
    max_seconds = MAX_FORECAST_SECONDS
    if time_limit := options.time_limit_seconds:
        max_seconds = min(max_seconds, TIME_LIMIT_SHARE * time_limit)
    looks = plan.looks
    if forecast_seconds < max_seconds:
        looks = tuple(look for look in looks if look.pairs >= pair_count)
    return plan.model_copy(update={"looks": looks, "forecast_seconds": round(forecast_seconds, 1)})
