"""Run one study: train the specs that the protocol requests, and pass it the results."""

import asyncio
import logging
import statistics
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from stagebench.cache.stored import StoredTrainings
from stagebench.errors import CacheKeyChangedError, Error, Failure, FatalStudyError
from stagebench.protocol.ask_tell import AskTell, Procedure
from stagebench.protocol.sequential_test import LookOutcome, iterate_looks
from stagebench.records import formatting
from stagebench.records.base import ARMS
from stagebench.records.log import BudgetLedger, Cost, Stop, StudyLog
from stagebench.records.plan import FIRST_PAIRS
from stagebench.stats.compare import summarize_comparison
from stagebench.storage import studies
from stagebench.storage.studies import Study
from stagebench.study import first_look, resume
from stagebench.study.budget_tracker import BudgetTracker
from stagebench.study.context import RunContext
from stagebench.study.look_limits import LookLimits
from stagebench.study.planner import PlannedStudy
from stagebench.study.provenance import collect_provenance
from stagebench.study.resume import StartingPoint
from stagebench.study.reuse import ResumedStudyStaleError
from stagebench.study.state import StudyState

logger = logging.getLogger(__name__)
TIMEOUT_MESSAGE = "the time limit was reached."


class StudyController:
    """One study's controller. It runs on the event loop; store access uses the writer thread."""

    def __init__(
        self, context: RunContext, study_index: int, planned_study: PlannedStudy, label: str
    ) -> None:
        self._context = context
        self._study_index = study_index
        self._planned_study = planned_study
        self._label = label
        self._study_future: Future[Study] | None = None

    async def run(self) -> Study | Error:
        """Return the judged study or its error. An error does not affect other studies."""
        try:
            try:
                starting_point, state = await self._open_study()
                starting_point, state, look_outcomes, stop = await self._run_looks_with_restarts(
                    starting_point, state
                )
            finally:
                self._context.scheduler.unregister_study()
            return await self._finalize_study(starting_point, state, look_outcomes, stop)
        except TimeoutError:
            self._record_failure(TIMEOUT_MESSAGE, "KILLED")
            return self.make_timeout_error()
        except Error as error:
            logger.debug("%s failed", self._label, exc_info=True)
            self._record_failure(str(error), "FAILED")
            return self.add_resume_advice(error)

    def add_resume_advice(self, error: Error) -> Error:
        """Return `error` with a resume hint, if rerunning the command could make progress."""
        if isinstance(error, FatalStudyError) or not isinstance(error, Failure):
            return error
        return FatalStudyError(f"{error}\n{self.describe_resume()}")

    def make_timeout_error(self) -> Error:
        requirements = [] if self._context.cache.trained_count else ["a longer --time-limit"]
        return FatalStudyError(f"{TIMEOUT_MESSAGE} {self.describe_resume(*requirements)}")

    def describe_resume(self, *requirements: str) -> str:
        study = self._get_study()
        resume_options = (
            [f"--resume {study.id}"]
            if study and self._planned_study.plan.requires_resume_id
            else []
        )
        resume_hint = formatting.format_resume_hint([*resume_options, *requirements])
        return f"Finished trainings are kept: {resume_hint}"

    def end_if_running(self, run_status: str, reason: str = "") -> None:
        """End the study's run. Call this method in the writer's thread."""
        if run_status != "FINISHED" and (study := self._get_study()):
            study.end_if_running(run_status, reason)

    async def _run_looks_with_restarts(
        self, starting_point: StartingPoint, state: StudyState
    ) -> tuple[StartingPoint, StudyState, list[LookOutcome], Stop]:
        """Run the looks, restarting on invalidation so that no decision uses a stale result."""
        while True:
            try:
                await self._select_first_look(state)
                return starting_point, state, *await self._run_looks(state, starting_point)
            except CacheKeyChangedError as key_change:
                for arm in [
                    arm for arm in ARMS if state.plan.get_cache_key(arm) == key_change.code
                ]:
                    state.plan = state.backend.replace_cache_key(state.plan, arm, key_change.reason)
                starting_point = replace(starting_point, resumed_log=None)
                await self._register_with_cache(state, None)
            except ResumedStudyStaleError:
                starting_point, reopened_state = await self._open_study()
                state = replace(reopened_state, revalidation_count=state.revalidation_count)
            state.used_specs = {arm: {} for arm in ARMS}

    async def _select_first_look(self, state: StudyState) -> None:
        """Time the first trainings, and store the choice of first look before a score is read."""
        context, plan = self._context, state.plan
        if not first_look.is_first_look_open(plan, context.options):
            return
        state.worker_share = context.scheduler.worker_share
        async with asyncio.timeout_at(context.deadline.strict_end_time):
            results = await context.cache.get_results(state, first_look.list_timing_specs(plan))
        seconds_per_training = first_look.compute_wall_seconds(
            statistics.fmean(result.seconds for result in results), state.backend
        )
        state.plan = first_look.select_first_look(
            plan, context.options, seconds_per_training, context.study_count
        )
        await context.writer.submit_and_wait(
            state.study.result().save_records, {studies.PLAN: state.plan}
        )

    async def _run_looks(
        self, state: StudyState, starting_point: StartingPoint
    ) -> tuple[list[LookOutcome], Stop]:
        """Return the finished looks, and the reason for stopping."""
        context, look_outcomes = self._context, list[LookOutcome]()
        look_limits = LookLimits(
            state,
            context.cache,
            context.deadline,
            context.scheduler,
            self._study_index,
            context.options.max_seeds,
            starting_point.resumed_pair_count,
        )
        budget = state.budget_tracker.budget
        for procedure in iterate_looks(state.plan, budget, starting_point.resumed_log):
            try:
                async with asyncio.timeout_at(look_limits.look_deadline):
                    look_outcomes.append(await self._run_look(state, procedure))
            except TimeoutError:
                if look_limits.stop_on_timeout is None:
                    raise
                return look_outcomes, look_limits.stop_on_timeout
            await self._report_look(state, look_outcomes[-1])
            if stop := await look_limits.decide_stop(look_outcomes[-1]):
                return look_outcomes, stop
        raise AssertionError("the last look ends the study")

    async def _run_look(self, state: StudyState, procedure: Procedure[LookOutcome]) -> LookOutcome:
        protocol = AskTell(procedure)
        while (specs := protocol.ask()) is not None:
            state.worker_share = self._context.scheduler.worker_share
            protocol.tell(await self._context.cache.get_results(state, specs))
        return protocol.outcome

    async def _report_look(self, state: StudyState, look_outcome: LookOutcome) -> None:
        context, interim_test = self._context, look_outcome.confirmation.interim_test
        if len(state.plan.looks) > 1:
            look_summary = formatting.format_look(
                summarize_comparison(interim_test.samples, [interim_test.test])
            )
            context.writer.submit_write(state.study.result().record_look_progress, look_summary)
            context.progress.print_message(f"{self._label}: {look_summary}")
        if interim_test.look.pairs >= FIRST_PAIRS and not look_outcome.stop_reason:
            # Flush the writes, so that the measured throughput includes the write time.
            await context.writer.submit_and_wait(lambda: None)

    async def _open_study(self) -> tuple[StartingPoint, StudyState]:
        """Find the study to resume, or else create one."""
        context, planned_study = self._context, self._planned_study
        starting_point, stored_trainings = StartingPoint(planned_study.plan), None
        if context.has_history or planned_study.backend.may_write_to_store:
            if undecided_match := await resume.find_undecided_study(
                context.writer.read, planned_study, context.options
            ):
                starting_point, stored_trainings = undecided_match
            # An undecided study's run keeps status FINISHED until a new verdict is stored.
            study = starting_point.resumed_study
            if study is None:
                starting_point, study = await context.writer.submit_and_wait(
                    self._acquire_unjudged_study
                )
            self._study_future = _make_finished_future(study)
        else:  # create the study asynchronously, so that store creation does not block jobs
            self._study_future = context.writer.submit(self._create_study, starting_point)
        context.opened_studies.append(self._study_future)
        resumed_study_id = starting_point.resumed_study.id if starting_point.resumed_study else None
        state = StudyState(
            starting_point.plan,
            planned_study.backend,
            self._label,
            self._study_future,
            resumed_study_id,
            BudgetTracker(planned_study.budget, starting_point.ledger, self._save_ledger),
        )
        state.has_stored_verdict = starting_point.resumed_pair_count > 0
        await self._register_with_cache(state, stored_trainings)
        return starting_point, state

    def _save_ledger(self, ledger: BudgetLedger) -> None:
        if study_future := self._study_future:
            self._context.writer.submit_write(
                lambda: study_future.result().save_records({studies.LEDGER: ledger})
            )

    def _acquire_unjudged_study(self) -> tuple[StartingPoint, Study]:
        store = self._context.writer.store
        with store.lock_exclusively():
            starting_point = resume.find_starting_point(
                store, self._planned_study, self._context.options
            )
            study = self._create_study(starting_point)
        # Set `_study_future` now, so that the run is ended even if the caller is cancelled.
        self._study_future = _make_finished_future(study)
        return starting_point, study

    def _create_study(self, starting_point: StartingPoint) -> Study:
        context, planned_study = self._context, self._planned_study
        launcher_run = context.launcher.run_for_study if context.launcher else None
        study = studies.declare_study(
            context.writer.store,
            starting_point.plan,
            request=resume.compute_request_key(planned_study.plan, context.options),
            hypothesis_key=planned_study.hypothesis_key,
            command=planned_study.command,
            by_id=planned_study.plan.requires_resume_id,
            run=launcher_run
            or (starting_point.resumed_study.run if starting_point.resumed_study else None),
        )
        if planned_study.backend.source_code:
            study.save_records({studies.SOURCE_CODE: planned_study.backend.source_code})
        return study

    async def _register_with_cache(
        self, state: StudyState, stored_trainings: StoredTrainings | None
    ) -> None:
        context = self._context
        if stored_trainings is None and context.has_history:
            stored_trainings = await resume.find_stored_trainings(
                context.writer.read, state.plan, state.backend
            )
        context.cache.register_study(state, stored_trainings or StoredTrainings())
        for engine_notice in formatting.describe_eager_arms(state.plan):
            context.progress.print_message_once(engine_notice)

    async def _finalize_study(
        self,
        starting_point: StartingPoint,
        state: StudyState,
        look_outcomes: list[LookOutcome],
        stop: Stop,
    ) -> Study:
        context, planned_study, last_look = self._context, self._planned_study, look_outcomes[-1]
        study, plan, used_keys = state.study.result(), state.plan, state.used_keys
        (mechanism_results, compute_by_arm), constant_score = await asyncio.gather(
            state.backend.measure_incumbents(
                plan, last_look.confirmation, context.recorder.load_weights
            ),
            state.backend.score_constant_prediction(plan, last_look.confirmation),
        )
        cost = Cost(
            trained=len(used_keys & state.trained_keys),
            reused=len(used_keys - state.trained_keys),
            revalidated=state.revalidation_count,
            seconds=round(context.deadline.elapsed_seconds, 1),
        )

        def write_log_and_judge() -> Study:
            if context.writer.failure.done():
                context.writer.failure.result()
            has_new_keys = any(
                plan.get_cache_key(arm) != starting_point.plan.get_cache_key(arm) for arm in ARMS
            )
            if has_new_keys or starting_point.resumed_study:
                context.recorder.unlink_all_except(study, used_keys)
            context.recorder.set_roles(study, _assign_final_roles(state, last_look))
            sibling_study_ids = {
                study_future.result().id
                for study_future in context.opened_studies
                if study_future.done()
            }
            study_log = StudyLog(
                tried=last_look.tried_configs,
                lineups=[look.comparison_set for look in look_outcomes],
                stop=stop,
                mechanism=mechanism_results,
                compute=compute_by_arm,
                cost=cost,
                nondeterministic_arms=sorted(state.nondeterministic_arms),
                constant_score=constant_score,
                origin=collect_provenance(planned_study.command, planned_study.backend.source_code),
                earlier=resume.find_earlier_evidence(study, plan, sibling_study_ids),
            )
            study.save_records({studies.PLAN: plan, studies.LOG: study_log})
            return load_judge()(study)

        return await context.writer.submit_and_wait(write_log_and_judge)

    def _get_study(self) -> Study | None:
        return (
            self._study_future.result()
            if self._study_future and not self._study_future.exception()
            else None
        )

    def _record_failure(self, error_message: str, run_status: str) -> None:
        self._context.writer.submit(self.end_if_running, run_status, error_message)


def _make_finished_future(study: Study) -> Future[Study]:
    future: Future[Study] = Future()
    future.set_result(study)
    return future


def _assign_final_roles(state: StudyState, last_look: LookOutcome) -> dict[str, str]:
    """Return each training's roles by key. A former incumbent gets the challenger role."""
    roles_by_key: dict[str, list[str]] = {}
    for arm, config in last_look.comparison_set.leaders.items():
        incumbent_config = state.plan.get_arm_plan(arm).apply_matched_steps(config)
        for training_key, spec in state.used_specs[arm].items():
            is_challenger = spec.phase == "confirm" and spec.config != incumbent_config
            roles_by_key.setdefault(training_key, []).append(
                str(spec.role._replace(rival=is_challenger))
            )
    return {
        training_key: ", ".join(role_names) for training_key, role_names in roles_by_key.items()
    }


def load_judge() -> Callable[[Study], Study]:
    """Import and return `judge_study`, lazily so that Matplotlib does not delay the first jobs."""
    from stagebench.reporting.judge import judge_study

    return judge_study
