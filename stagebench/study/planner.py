"""Convert requests to plans, for any backend. Only worker processes execute the user's code."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from stagebench.backends.base import Backend
from stagebench.cache.files import compute_inputs_digest
from stagebench.errors import Error, make_unknown_name_error
from stagebench.execution.event_loop import gather_in_order
from stagebench.options import Options
from stagebench.records.family import FamilyPlan
from stagebench.records.plan import Plan
from stagebench.study.hypothesis import compute_hypothesis_key
from stagebench.study.matching import match_flops
from stagebench.study.requests import FamilyRequest
from stagebench.study.schedule import apply_protocol_options, divide_budget

T = TypeVar("T")


@dataclass(frozen=True)
class PlannedStudy:
    """A study's plan and training backend."""

    plan: Plan
    backend: Backend
    command: str
    hypothesis_key: str
    budget: int | None
    """The study's share of `Options.budget`."""


@dataclass(frozen=True)
class PlannedFamily:
    """The studies of one idea."""

    studies: Sequence[PlannedStudy]
    plan: FamilyPlan | None
    """The family's plan, or None for a single study."""

    @property
    def labels(self) -> list[str]:
        """The label of each study in progress messages."""
        if plan := self.plan:
            return [f"{plan.idea}, {plan.varies} {label}" for label in plan.labels]
        return [study.plan.idea.name for study in self.studies]


async def plan_requests(
    requests: Sequence[FamilyRequest | Error], options: Options
) -> list[PlannedFamily | Error]:
    """Return the planned family, or the planning error, for each of `requests`."""
    inputs_digest = compute_inputs_digest(options.input_paths)
    hyperparameter_name_sets = await asyncio.gather(
        *(_await_catching_error(_collect_hyperparameter_names(request)) for request in requests)
    )
    if valid_name_sets := [
        hyperparameter_names
        for hyperparameter_names in hyperparameter_name_sets
        if not isinstance(hyperparameter_names, Error)
    ]:
        known_names = set().union(*valid_name_sets)
        if unknown_names := options.space.keys() - known_names:
            raise make_unknown_name_error("hyperparameter", min(unknown_names), known_names)

    study_count = sum(
        len(request.backends) for request in requests if isinstance(request, FamilyRequest)
    )

    async def plan_family(
        request: FamilyRequest | Error, hyperparameter_names: set[str] | Error
    ) -> PlannedFamily:
        if isinstance(hyperparameter_names, Error):
            raise hyperparameter_names
        assert isinstance(request, FamilyRequest)
        study_coroutines = (
            _plan_study(request, backend, inputs_digest, study_count)
            for backend in request.backends
        )
        return PlannedFamily(await gather_in_order(study_coroutines), request.plan)

    return await asyncio.gather(
        *map(_await_catching_error, map(plan_family, requests, hyperparameter_name_sets))
    )


async def _await_catching_error(awaitable: Awaitable[T]) -> T | Error:
    try:
        return await awaitable
    except Error as error:
        return error


async def _collect_hyperparameter_names(request: FamilyRequest | Error) -> set[str]:
    if isinstance(request, Error):
        raise request
    hyperparameter_name_sets = await gather_in_order(
        backend.get_hyperparameter_names() for backend in request.backends
    )
    hyperparameter_names = set[str]().union(*hyperparameter_name_sets)
    family_plan = request.plan
    if (
        family_plan
        and family_plan.kind == "ladder"
        and family_plan.varies not in {*hyperparameter_names, "epochs", "steps"}
    ):
        raise make_unknown_name_error("hyperparameter", family_plan.varies, hyperparameter_names)
    return hyperparameter_names


async def _plan_study(
    request: FamilyRequest, backend: Backend, inputs_digest: str, study_count: int
) -> PlannedStudy:
    options = backend.options
    plan = (await backend.prepare()).model_copy(
        update={"changed_settings": options.changed_settings, "inputs_digest": inputs_digest}
    )
    plan = apply_protocol_options(plan, options, len(request.backends))
    if options.match:
        plan = await match_flops(plan, backend)
    hypothesis_key = compute_hypothesis_key(plan, backend.get_code_identity(plan))
    budget = divide_budget(plan, options.budget, study_count)
    return PlannedStudy(plan, backend, request.command, hypothesis_key, budget)
