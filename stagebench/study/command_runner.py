"""Run a command's studies concurrently, and keep the store consistent on errors and interrupts."""

import asyncio
import tempfile
import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, islice
from pathlib import Path

from stagebench.errors import Error
from stagebench.execution.job_queue import JobQueue
from stagebench.options import Options
from stagebench.protocol.priorities import ContinuationGoals
from stagebench.storage import owners
from stagebench.storage.address import Address
from stagebench.storage.families import Family
from stagebench.storage.launcher import Launcher
from stagebench.storage.recorder import TrainingRecorder
from stagebench.storage.store import preload_store_modules, translate_store_errors
from stagebench.storage.studies import Study
from stagebench.storage.writer import StoreWriter
from stagebench.study import resume
from stagebench.study.context import RunContext
from stagebench.study.controller import StudyController, load_judge
from stagebench.study.deadline import Deadline
from stagebench.study.planner import PlannedFamily, PlannedStudy
from stagebench.study.progress import Progress
from stagebench.study.reuse import ReusePolicy
from stagebench.study.scheduler import StudyScheduler
from stagebench.study.training_cache import TrainingCache

GRACE_SECONDS = 60
"""The seconds after the deadline in which a study may still be measured and judged."""
Outcome = Study | Family | Error


class CommandRunner:
    """The runner of one command: a controller per study, with a shared writer and cache."""

    def __init__(self, options: Options, job_queue: JobQueue, deadline: Deadline) -> None:
        self._options = options
        self._job_queue = job_queue
        self._deadline = deadline
        self._address = Address.from_location(options.tracking_uri)
        self._has_history = self._address.exists or bool(options.resume)
        self._progress = Progress(job_queue.executor.worker_count, options, deadline)
        self._writer = StoreWriter(self._address)
        self._recorder = TrainingRecorder(self._writer)
        self._launcher: Launcher | None = None
        self._controllers: list[StudyController] = []

    async def run(
        self, planning_task: asyncio.Future[list[PlannedFamily | Error]]
    ) -> list[Outcome]:
        """Return an outcome for each request. The store is opened only if a request has a plan."""
        self._writer.submit(preload_store_modules, self._address)
        self._writer.submit(lambda: planning_task.done() or load_judge())
        planned_families = await planning_task
        if all(isinstance(family, Error) for family in planned_families):
            return [error for error in planned_families if isinstance(error, Error)]
        self._writer.open_store()
        run_status = "FAILED"
        temporary_root = Path(tempfile.gettempdir())
        with owners.make_temporary_directory(temporary_root, "stagebench-output-") as output_root:
            try:
                with self._progress, translate_store_errors(self._address):
                    outcomes = await self._run_studies(planned_families, output_root)
                if not any(isinstance(outcome, Error) for outcome in outcomes):
                    run_status = "FINISHED"
                return outcomes
            except asyncio.CancelledError:
                run_status = "KILLED"
                raise
            except Error as error:
                raise (
                    self._controllers[0].add_resume_advice(error) if self._controllers else error
                ) from None
            finally:
                self._job_queue.executor.close()
                self._writer.submit(self._end_runs, run_status)
                self._recorder.close()
                self._writer.close()

    def describe_resume(self) -> str:
        return self._controllers[0].describe_resume() if self._controllers else ""

    async def _run_studies(
        self, planned_families: Sequence[PlannedFamily | Error], output_root: Path
    ) -> list[Outcome]:
        families = [family for family in planned_families if isinstance(family, PlannedFamily)]
        self._controllers = self._create_controllers(families, output_root)
        study_outcomes = iter(await self._await_controllers())
        outcomes: list[Outcome] = []
        for family in planned_families:
            if isinstance(family, Error):
                outcomes.append(family)
            else:
                member_outcomes = list(islice(study_outcomes, len(family.studies)))
                outcomes.append(await self._publish_family(family, member_outcomes))
        successful_outcomes = [outcome for outcome in outcomes if not isinstance(outcome, Error)]
        if self._launcher and successful_outcomes:
            await self._writer.submit_and_wait(
                self._launcher.publish_study_link, successful_outcomes[-1]
            )
        return outcomes

    def _create_controllers(
        self, families: Sequence[PlannedFamily], output_root: Path
    ) -> list[StudyController]:
        options, writer = self._options, self._writer
        cache_namespace = uuid.uuid4().hex if options.fresh else ""
        planned_studies = [
            _set_cache_namespace(planned_study, cache_namespace)
            for family in families
            for planned_study in family.studies
        ]
        if options.launcher_run:
            is_single_study = len(planned_studies) == 1 and not families[0].plan
            self._launcher = Launcher(
                writer.store, options.launcher_run, single_study=is_single_study
            )

        @cache
        def find_earlier_p_values() -> list[float]:
            request_keys = {
                resume.compute_request_key(planned_study.plan, options)
                for planned_study in planned_studies
            }
            return resume.find_other_p_values(writer.store, request_keys)

        is_screening = len(families) > 1 and not any(family.plan for family in families)
        continuation_goals = ContinuationGoals(
            find_earlier_p_values if is_screening else None, _find_ladder_ends(families)
        )
        reuse_policy = ReusePolicy(writer, self._progress, output_root)
        context = RunContext(
            options=options,
            deadline=self._deadline,
            writer=writer,
            recorder=self._recorder,
            cache=TrainingCache(self._recorder, reuse_policy, self._progress, output_root),
            progress=self._progress,
            scheduler=StudyScheduler(len(planned_studies), continuation_goals, self._job_queue),
            launcher=self._launcher,
            study_count=len(planned_studies),
            has_history=self._has_history,
        )
        labels = [label for family in families for label in family.labels]
        return [
            StudyController(context, i, planned_study, labels[i])
            for i, planned_study in enumerate(planned_studies)
        ]

    async def _await_controllers(self) -> list[Study | Error]:
        """Return each study's outcome.

        A failed write cancels all studies. A failed study does not affect the other studies.
        """
        tasks = [asyncio.create_task(controller.run()) for controller in self._controllers]
        studies_future = asyncio.gather(*tasks)
        write_failure_future = asyncio.shield(asyncio.wrap_future(self._writer.failure))
        end_time = self._deadline.strict_end_time
        timeout_seconds = end_time and end_time + GRACE_SECONDS - asyncio.get_running_loop().time()
        try:
            awaited_futures: list[asyncio.Future[object]] = [studies_future, write_failure_future]  # type: ignore[list-item]
            await asyncio.wait(
                awaited_futures, timeout=timeout_seconds, return_when=asyncio.FIRST_COMPLETED
            )
            if write_failure_future.done():
                write_failure_future.result()
            if not studies_future.done():
                raise self._controllers[0].make_timeout_error()
            return studies_future.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _publish_family(
        self, family: PlannedFamily, member_outcomes: Sequence[Study | Error]
    ) -> Outcome:
        from stagebench.reporting.families import publish_family

        studies = [outcome for outcome in member_outcomes if isinstance(outcome, Study)]
        if family.plan and len(studies) == len(member_outcomes):
            return await self._writer.submit_and_wait(publish_family, family.plan, studies)
        return next(
            (outcome for outcome in member_outcomes if isinstance(outcome, Error)),
            member_outcomes[0],
        )

    def _end_runs(self, run_status: str) -> None:
        for controller in self._controllers:
            controller.end_if_running(run_status)
        if self._launcher:
            self._launcher.terminate_run(run_status)


def _find_ladder_ends(families: Sequence[PlannedFamily]) -> list[tuple[int, int]]:
    """Return the indices of each ladder's first and last study."""
    start_indices = accumulate((len(family.studies) for family in families), initial=0)
    return [
        (start_index, start_index + len(family.studies) - 1)
        for family, start_index in zip(families, start_indices, strict=False)
        if family.plan and family.plan.kind == "ladder"
    ]


def _set_cache_namespace(planned_study: PlannedStudy, cache_namespace: str) -> PlannedStudy:
    return replace(
        planned_study, plan=planned_study.plan.model_copy(update={"salt": cache_namespace})
    )
