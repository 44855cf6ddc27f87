"""The torch backend's driver side, which never imports torch."""

import asyncio
import logging
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from stagebench.backends.base import Backend, LoadWeights
from stagebench.backends.torch import jobs as torch_jobs
from stagebench.backends.torch.measurement import measure_models, select_models
from stagebench.backends.torch.partitioning import partition_specs
from stagebench.backends.torch.search_space import build_arm_spaces
from stagebench.backends.torch.setup import Declaration, Request, Setup
from stagebench.errors import (
    BadInput,
    CacheKeyChangedError,
    Failure,
    JitUnsupportedError,
    WorkerDiedError,
)
from stagebench.execution.base import Job
from stagebench.execution.event_loop import gather_in_order
from stagebench.execution.job_queue import JobQueue
from stagebench.options import Options
from stagebench.protocol.confirmation import Confirmation
from stagebench.records.base import ARMS, Arm, Params
from stagebench.records.log import Compute, Mechanism
from stagebench.records.plan import PREFLIGHT_SEED, TEST_ROTATION_COUNT, ArmPlan, Plan, Space
from stagebench.records.source_code import Corpus, SourceCode, Table, join_source_names
from stagebench.records.space import get_corner_configs, get_median_config
from stagebench.records.training import Dependencies, Dependency, Result, Spec, format_training_name

T = TypeVar("T")
logger = logging.getLogger(__name__)


class TorchBackend(Backend):
    """The backend that trains ideas, verifies the JIT and falls back to the eager loop."""

    source_code: SourceCode

    def __init__(
        self,
        jobs: JobQueue,
        options: Options,
        source_code: SourceCode,
        neutral_parameter: str | None = None,
    ) -> None:
        """Create the backend.

        In an ablation, the baseline sets `neutral_parameter` to its neutral value.
        """
        super().__init__(jobs, options)
        self.source_code, self._neutral_parameter = source_code, neutral_parameter
        self._declaration: Declaration | None = None
        self._setups: dict[Arm, Setup] = {}
        self._reference_jobs: dict[Arm, dict[str, torch_jobs.ReferenceJob]] = {
            arm: {} for arm in ARMS
        }

    async def get_declaration(self) -> Declaration:
        """Return the attributes that the idea's and the track's classes declare."""
        if self._declaration is None:
            description = f"loading {join_source_names(self.source_code.idea)}"
            self._declaration = await self._run_job(
                torch_jobs.DeclareJob(self.source_code), description
            )
        return self._declaration

    async def get_hyperparameter_names(self) -> set[str]:
        declaration = await self.get_declaration()
        return {
            name
            for space in (declaration.shared, *declaration.arm_spaces.values())
            for name in space
        }

    async def prepare(self) -> Plan:
        declaration = await self.get_declaration()
        spaces = build_arm_spaces(declaration, self.options)
        if parameter_name := self._neutral_parameter:
            if parameter_name not in await self.get_hyperparameter_names():
                raise BadInput(
                    f"{parameter_name} has a neutral value, but is not in the idea's space"
                )
            spaces["baseline"] |= {parameter_name: (declaration.neutral[parameter_name],)}
        request = Request(self.options.engine, self.options.device)
        await self.run_preflight(spaces, dict.fromkeys(ARMS, request))
        return self._build_plan(declaration)

    async def run_preflight(
        self, spaces: Mapping[Arm, Space], requests: Mapping[Arm, Request]
    ) -> None:
        """Train each arm for a few steps, to fail fast and select the engine and device."""
        await self.get_declaration()
        setups = await gather_in_order(
            self._set_up_arm(arm, spaces[arm], requests[arm]) for arm in ARMS
        )
        self._setups = dict(zip(ARMS, setups, strict=True))
        configs = {arm: get_median_config(spaces[arm]) for arm in ARMS}
        self._measurable_arms, self._math_errors = await self._run_job(
            torch_jobs.MechanismPreflightJob(self.source_code, configs),
            f"measure() or check() of {join_source_names(self.source_code.idea)}",
        )

    def partition(self, specs: Sequence[Spec], worker_count: int) -> list[Sequence[Spec]]:
        return partition_specs(self._setups, specs, worker_count)

    def estimate_seconds(self, specs: Sequence[Spec]) -> float:
        return self._setups[specs[0].arm].estimate_seconds(len(specs), specs[0].config)

    async def train(self, specs: Sequence[Spec], output_directory: Path | None) -> Sequence[Result]:
        job = torch_jobs.TrainJob(self._setups[specs[0].arm], specs)
        if not job.setup.stacking:
            return await self._run_job(job, f"the {specs[0]}", output_directory)
        try:
            return await self._train_and_verify_stack(job, output_directory)
        except JitUnsupportedError as error:
            raise CacheKeyChangedError(specs[0].code, str(error)) from None
        except WorkerDiedError:  # if the idea caused the crash, the eager loop reports the error
            raise CacheKeyChangedError(
                specs[0].code, "a worker died while running the JIT"
            ) from None

    def get_preflight_dependencies(self, arm: Arm) -> Dependencies:
        return self._setups[arm].dependencies

    async def find_changed_dependencies(
        self, arm: Arm, stored_dependencies: Sequence[Dependencies]
    ) -> list[list[Dependency]]:
        return await self.jobs.submit(
            torch_jobs.FindChangesJob(self._setups[arm].code, stored_dependencies)
        )

    def replace_cache_key(self, plan: Plan, arm: Arm, reason: str) -> Plan:
        """Switch `arm` to the eager loop, and return `plan` with the arm's new cache key."""
        logger.debug("the %s falls back to the eager loop: %s", arm, reason)
        self._setups[arm] = setup = self._setups[arm].to_eager(reason)
        arm_plan = plan.get_arm_plan(arm).model_copy(
            update={"code": setup.key, "engine": setup.engine}
        )
        return plan.model_copy(update={arm: arm_plan})

    def restore_cache_keys(self, plan: Plan, earlier_plan: Plan) -> Plan:
        for arm in ARMS:
            earlier_arm_plan = earlier_plan.get_arm_plan(arm)
            if earlier_arm_plan.engine and earlier_arm_plan.code != plan.get_arm_plan(arm).code:
                plan = self.replace_cache_key(plan, arm, earlier_arm_plan.engine.reason)
        return plan

    async def count_flops(self, arm: Arm, config: Params) -> Compute:
        return await self.jobs.submit(torch_jobs.CountFlopsJob(self._setups[arm].code, config))

    async def measure_incumbents(
        self, plan: Plan, confirmation: Confirmation, load_weights: LoadWeights
    ) -> tuple[Mechanism, dict[Arm, Compute]]:
        configs = {
            arm: plan.get_arm_plan(arm).apply_matched_steps(confirmation.incumbents[arm])
            for arm in ARMS
        }
        counts_future = asyncio.gather(
            *map(self.count_flops, ARMS, configs.values()), return_exceptions=True
        )
        models = select_models(plan, confirmation, self._measurable_arms, load_weights)
        mechanism = await measure_models(
            self.jobs, self.source_code, confirmation, models, self._math_errors
        )
        flop_counts = zip(ARMS, await counts_future, strict=True)
        compute_by_arm = {
            arm: flop_count for arm, flop_count in flop_counts if isinstance(flop_count, Compute)
        }
        # A failed FLOP count must not prevent the verdict.
        return mechanism, compute_by_arm if len(compute_by_arm) == len(ARMS) else {}

    async def score_constant_prediction(
        self, plan: Plan, confirmation: Confirmation
    ) -> float | None:
        job = torch_jobs.ConstantScoreJob(
            self._setups["baseline"].code,
            confirmation.incumbents["baseline"],
            confirmation.seeds[: TEST_ROTATION_COUNT * (1 if plan.fixed_data else 4)],
            plan.metric.name,
        )
        return await self.jobs.submit(job)

    async def _set_up_arm(self, arm: Arm, space: Space, request: Request) -> Setup:
        declaration = await self.get_declaration()
        training_names = (
            format_training_name(arm, config, PREFLIGHT_SEED)
            for config in get_corner_configs(space)
        )
        description = f"the {' or the '.join(training_names)}"
        try:
            job = torch_jobs.PreflightJob(
                declaration.code[arm], space, declaration.costly_metric_names, request
            )
            setup = await self._run_job(job, description)
            if setup.gpu_candidate:
                setup = await self._run_job(torch_jobs.GpuPreflightJob(setup, request), description)
        except WorkerDiedError:
            if request.engine == "plain":
                raise
            eager_request = replace(
                request, engine="plain", eager_reason="a worker died while running the JIT"
            )
            return await self._set_up_arm(arm, space, eager_request)
        return setup

    async def _train_and_verify_stack(
        self, job: torch_jobs.TrainJob, output_directory: Path | None
    ) -> list[Result]:
        """Run a stack concurrently with its reference run.

        Return once all of the arm's reference runs have passed.
        """
        setup, arm, config = job.setup, job.specs[0].arm, job.specs[0].config
        program_key = setup.get_program_key(config)
        self._reference_jobs[arm].setdefault(program_key, torch_jobs.ReferenceJob(setup, config))
        reference_future = self._submit_reference_run(arm, program_key)
        training_future = self.jobs.submit(job, output_directory)
        # A replayed step records no reads, so each result inherits the reference's dependencies.
        dependencies, training_results = await reference_future, await training_future
        for reference_key in list(self._reference_jobs[arm]):
            try:
                await self._submit_reference_run(arm, reference_key)
            except WorkerDiedError:
                raise
            except Failure:  # only the trainings of that config fail
                continue
        return [
            replace(training_result, dependencies=dependencies | training_result.dependencies)
            for training_result in training_results
        ]

    def _submit_reference_run(self, arm: Arm, program_key: str) -> Awaitable[Dependencies]:
        return self.jobs.submit_once(program_key, self._reference_jobs[arm][program_key])

    async def _run_job(
        self, job: Job[T], description: str, output_directory: Path | None = None
    ) -> T:
        try:
            return await self.jobs.submit(job, output_directory)
        except WorkerDiedError as error:
            raise WorkerDiedError(f"{description} failed: {error}") from None

    def _build_plan(self, declaration: Declaration) -> Plan:
        source_code, arm_names = self.source_code, self._build_arm_names(declaration)
        baseline_plan, idea_plan = (
            ArmPlan(name=arm_names[arm], code=setup.key, space=setup.space, engine=setup.engine)
            for arm, setup in self._setups.items()
        )
        return Plan(
            baseline=baseline_plan,
            idea=idea_plan,
            on=join_source_names(source_code.base),
            head_to_head=source_code.head_to_head,
            unmatched=source_code.head_to_head and declaration.matched,
            arms_digest=source_code.arms_digest,
            track=declaration.track,
            model=declaration.model,
            data=declaration.data,
            table=source_code.track.notes if isinstance(source_code.track, Table | Corpus) else (),
            preset=self.options.preset,
            metric=declaration.metric,
            tuning_metric=declaration.tuning_metric,
            secondary=declaration.secondary,
            claims=declaration.claims,
            fixed_data=not declaration.simulated,
        )

    def _build_arm_names(self, declaration: Declaration) -> dict[Arm, str]:
        source_code, idea_name = (
            self.source_code,
            join_source_names(self.source_code.studied_sources),
        )
        if parameter_name := self._neutral_parameter:
            baseline_name = (
                f"{idea_name} with {parameter_name}={declaration.neutral[parameter_name]}"
            )
        elif source_code.head_to_head:
            baseline_name = join_source_names(
                component for component in source_code.baseline if component not in source_code.base
            )
        else:
            default_name = "matched baseline" if declaration.matched else "baseline"
            baseline_name = join_source_names(source_code.base) or default_name
        return {"baseline": baseline_name, "idea": idea_name}
