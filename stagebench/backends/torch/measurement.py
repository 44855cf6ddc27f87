"""Submit jobs that run an idea's `measure` on the incumbents' stored models."""

import math
from collections.abc import Awaitable, Mapping, Sequence

from stagebench.backends.base import LoadWeights
from stagebench.backends.torch.jobs import MeasureJob
from stagebench.errors import WorkerDiedError
from stagebench.execution.job_queue import JobQueue
from stagebench.protocol.confirmation import Confirmation, build_confirmation_specs
from stagebench.records.base import Arm, to_finite_or_none
from stagebench.records.log import Mechanism
from stagebench.records.plan import FIRST_PAIRS, Plan
from stagebench.records.source_code import SourceCode
from stagebench.records.training import Spec

UNTRAINED_MODEL_COUNT = 8
MAX_MODELS_PER_JOB = 8
Model = tuple[Spec, bytes | None]
"""A training's spec and its serialized weights, which are None for an untrained model."""


def select_models(
    plan: Plan, confirmation: Confirmation, arms: Sequence[Arm], load_weights: LoadWeights
) -> dict[str, list[Model]]:
    """Return the models whose weights are stored, grouped by arm or as "untrained"."""
    models_by_group: dict[str, list[Model]] = {arm: [] for arm in arms}
    for arm in arms:
        arm_specs = build_confirmation_specs(
            plan, arm, confirmation.incumbents[arm], confirmation.seeds[:FIRST_PAIRS]
        )
        for spec, result in zip(arm_specs, confirmation.results[arm], strict=False):
            if math.isfinite(result.scores[plan.metric.name]) and (weights := load_weights(spec)):
                models_by_group[arm].append((spec, weights))
    if plan.claims:
        models_by_group["untrained"] = [
            (spec, None) for spec, _ in models_by_group["idea"][:UNTRAINED_MODEL_COUNT]
        ]
    return models_by_group


async def measure_models(
    job_queue: JobQueue,
    source_code: SourceCode,
    confirmation: Confirmation,
    models_by_group: Mapping[str, Sequence[Model]],
    math_errors: Mapping[str, float],
) -> Mechanism:
    seed_count = min(len(confirmation.seeds), FIRST_PAIRS)
    models_per_job = min(
        MAX_MODELS_PER_JOB, math.ceil(seed_count / job_queue.executor.worker_count)
    )
    named_jobs = [
        (
            group_name,
            MeasureJob(
                source_code,
                confirmation.incumbents["idea"],
                group_models[start_index : start_index + models_per_job],
            ),
        )
        for group_name, group_models in models_by_group.items()
        for start_index in range(0, len(group_models), models_per_job)
    ]
    futures = [job_queue.submit(job) for _, job in named_jobs]
    measurements_by_group: dict[str, list[dict[str, float | None]]] = {
        group_name: [] for group_name in models_by_group
    }
    error_messages = []
    for (group_name, job), future in zip(named_jobs, futures, strict=True):
        for outcome in await _await_outcomes(job, future):
            measurements_by_group[group_name].append(
                {} if isinstance(outcome, str) else _replace_non_finite_values(outcome)
            )
            if isinstance(outcome, str) and group_name != "untrained":
                error_messages.append(outcome)
    return Mechanism(
        **measurements_by_group,
        checks=_replace_non_finite_values(math_errors),
        failures=error_messages,
    )


async def _await_outcomes(
    job: MeasureJob, future: Awaitable[list[dict[str, float] | str]]
) -> Sequence[dict[str, float] | str]:
    """Return each model's measurements, or else its error message."""
    try:
        return await future
    except WorkerDiedError:
        message = "the worker died while measuring this model or another in the same job"
        return [f"the {spec}: {message}" for spec, _ in job.models]


def _replace_non_finite_values(measurements: Mapping[str, float]) -> dict[str, float | None]:
    return {
        measurement_name: to_finite_or_none(measurement)
        for measurement_name, measurement in measurements.items()
    }
