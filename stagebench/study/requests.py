"""The request for one idea: a single study, or a family of studies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stagebench import limits
from stagebench.backends.base import Backend
from stagebench.errors import BadInput, find_duplicate
from stagebench.options import Options
from stagebench.records.family import FamilyPlan


@dataclass(frozen=True)
class FamilyRequest:
    """The request for one idea: a backend per study, created before a worker loads any code."""

    command: str
    backends: Sequence[Backend]
    plan: FamilyPlan | None = None
    """The family's plan, or None for a single study."""


def request_study(
    make_backend: Callable[[Options], Backend], options: Options, idea_name: str, command: str
) -> FamilyRequest:
    """Return a request for one study or, with `options.across`, for a ladder."""
    if not options.across:
        return FamilyRequest(command, [make_backend(options)])
    if options.resume:
        raise BadInput(
            f"--resume takes one study, got {options.resume!r} with --across: "
            "to resume a ladder, rerun the same command"
        )
    axis_name, axis_values = options.ladder_axis
    labels = tuple(map(str, axis_values))
    family_plan = FamilyPlan(
        kind="ladder", idea=idea_name, varies=axis_name, labels=labels, how_to_run=command
    )
    limits.check_limit("studies in a ladder", len(axis_values), limits.MAX_FAMILY_SIZE)
    backends = [
        make_backend(options.with_ladder_value(axis_name, axis_value)) for axis_value in axis_values
    ]
    return request_family(family_plan, backends, command)


def request_family(plan: FamilyPlan, backends: Sequence[Backend], command: str) -> FamilyRequest:
    """Return a request with a backend for each of the plan's labels."""
    limits.check_limit(f"studies in a {plan.kind}", len(backends), limits.MAX_FAMILY_SIZE)
    if duplicate_label := find_duplicate(plan.labels):
        raise BadInput(f"the {plan.kind} has the {plan.varies} {duplicate_label} twice")
    return FamilyRequest(command, backends, plan)
