"""Validate stored trainings before reuse, by repeating one training per arm.

The trainings that one command writes for an arm form a generation. If that command has validated
an earlier generation, the new trainings extend that generation. One repeated training validates or
invalidates a whole generation.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from enum import Enum

from stagebench.records.plan import Plan
from stagebench.records.training import Result, Spec
from stagebench.storage.trainings import Training

MAX_RESUME_REVALIDATION_SECONDS = 60
"""The training duration at or above which a resumed study skips revalidating its trainings."""


class Validity(Enum):
    """The result of revalidation."""

    VALID = "valid"
    STALE = "stale"
    NONDETERMINISTIC = "nondeterministic"


async def revalidate_training(
    stored_result: Result, retrain: Callable[[], Awaitable[Result]]
) -> Validity:
    """Return the validity of `stored_result`, determined by calling `retrain`.

    If the result differs, a second call distinguishes a stale result from nondeterminism.
    """
    repeated_result = await retrain()
    if stored_result.is_reproduced_by(repeated_result):
        return Validity.VALID
    is_repeatable = repeated_result.is_reproduced_by(await retrain())
    return Validity.STALE if is_repeatable else Validity.NONDETERMINISTIC


def select_training_to_repeat(
    plan: Plan, candidates: Sequence[tuple[Spec, Training]]
) -> tuple[Spec, Training]:
    """Return the candidate with the best score, since an untrained model could mask a change."""

    def get_sort_key(candidate: tuple[Spec, Training]) -> float:
        spec, training = candidate
        metric = plan.tuning_objective if spec.phase == "tune" else plan.metric
        score = training.result.scores.get(metric.name, math.nan)
        return (score if metric.better == "lower" else -score) if math.isfinite(score) else math.inf

    return min(candidates, key=get_sort_key)


def needs_revalidation(training: Training, study_id: str | None) -> bool:
    is_slow = training.result.seconds >= MAX_RESUME_REVALIDATION_SECONDS
    return not (study_id in training.roles and is_slow)


def may_reuse_nondeterministic_result(training: Training, plan: Plan, study_id: str | None) -> bool:
    """Return whether the study owns `training`, or the user has declared what the code reads."""
    return study_id in training.roles or bool(plan.inputs_digest)
