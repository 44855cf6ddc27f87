"""Select the stored trainings that studies reuse. `cache.revalidation` defines the rules."""

import asyncio
import logging
import shutil
import uuid
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from stagebench.cache import revalidation
from stagebench.cache.revalidation import Validity
from stagebench.cache.stored import FAILED_REVALIDATION, StoredTrainings
from stagebench.errors import join_truncated
from stagebench.records.base import ARMS
from stagebench.records.training import Result, Spec
from stagebench.storage import trainings
from stagebench.storage.trainings import Training
from stagebench.storage.writer import StoreWriter
from stagebench.study.progress import Progress
from stagebench.study.state import StudyState

logger = logging.getLogger(__name__)
Generation = tuple[str, str]
"""An arm's cache key, and `Training.generation`."""


class ResumedStudyStaleError(Exception):
    """Raised when revalidation invalidates trainings that a resumed study's verdict depends on."""


class ReusePolicy:
    """The policy that selects reusable trainings for a command's studies.

    Each study revalidates a generation once, with a probe among its specs: a ladder's studies share
    generations but not configs. Studies that select the same probe share one revalidation task.
    """

    def __init__(self, writer: StoreWriter, progress: Progress, output_root: Path) -> None:
        self._writer = writer
        self._progress = progress
        self._output_root = output_root
        self._candidates_by_key: dict[str, list[Training]] = {}
        self._changed_names_by_key: dict[str, list[str]] = {}
        self._revalidation_tasks: dict[tuple[Generation, str], asyncio.Task[Validity]] = {}
        """The revalidation tasks, keyed by generation and probe key."""
        self._stale_generations: set[Generation] = set()
        self._nondeterministic_cache_keys: set[str] = set()
        self._current_generations: dict[str, str] = defaultdict(lambda: uuid.uuid4().hex)

    def add_stored_trainings(self, state: StudyState, stored_trainings: StoredTrainings) -> None:
        self._candidates_by_key = stored_trainings.candidates | self._candidates_by_key
        self._changed_names_by_key = stored_trainings.changes | self._changed_names_by_key
        self._nondeterministic_cache_keys.update(
            map(state.plan.get_cache_key, stored_trainings.nondeterministic_arms)
        )

    def get_generation(self, cache_key: str) -> str:
        """Return the generation in which to store new trainings under the cache key `cache_key`."""
        if (cache_key, self._current_generations[cache_key]) in self._stale_generations:
            del self._current_generations[cache_key]
        return self._current_generations[cache_key]

    def has_candidate(self, spec: Spec) -> bool:
        return bool(self._get_candidates(spec))

    def find_validated_training(self, state: StudyState, spec: Spec) -> Training | None:
        """Return the stored training that `select_trainings` would reuse with no more checks."""
        for generation, ((_, training),) in self._group_candidates(state, [spec]).items():
            if self._get_known_validity(state, generation, [training]) in (
                Validity.VALID,
                Validity.NONDETERMINISTIC,
            ):
                return training
        return None

    async def select_trainings(
        self, state: StudyState, specs: Sequence[Spec]
    ) -> list[tuple[Spec, Training]]:
        """Return the stored trainings that may be reused for `specs`, after any revalidation."""
        selected_pairs: list[tuple[Spec, Training]] = []
        while pairs_by_generation := self._group_candidates(state, specs):
            validities = await asyncio.gather(
                *(
                    self._get_validity(state, generation, candidate_pairs)
                    for generation, candidate_pairs in pairs_by_generation.items()
                )
            )
            for candidate_pairs, validity in zip(
                pairs_by_generation.values(), validities, strict=True
            ):
                selected_pairs += [
                    spec_and_training
                    for spec_and_training in candidate_pairs
                    if self._is_reusable(state, *spec_and_training, validity)
                ]
            selected_keys = {spec.key for spec, _ in selected_pairs}
            specs = [spec for spec in specs if spec.key not in selected_keys]
        return selected_pairs

    def explain_retraining(self, state: StudyState, missing_specs: Sequence[Spec]) -> None:
        for arm in ARMS:
            changed_name_lists = (
                self._changed_names_by_key.get(spec.key, ())
                for spec in missing_specs
                if spec.arm == arm
            )
            if changed_names := sorted(set().union(*changed_name_lists)):
                arm_name = state.plan.get_arm_plan(arm).name
                self._progress.print_message_once(
                    f"{arm_name} retrains. Changed: {join_truncated(changed_names)}"
                )

    def _get_candidates(self, spec: Spec) -> list[Training]:
        candidates, stale_generations = (
            self._candidates_by_key.get(spec.key, ()),
            self._stale_generations,
        )
        if any((spec.code, training.generation) in stale_generations for training in candidates):
            self._changed_names_by_key[spec.key] = FAILED_REVALIDATION
        return [
            training
            for training in candidates
            if (spec.code, training.generation) not in stale_generations
        ]

    def _group_candidates(
        self, state: StudyState, specs: Sequence[Spec]
    ) -> dict[Generation, list[tuple[Spec, Training]]]:
        """Return (spec, candidate) pairs, grouped by generation.

        A spec's candidate is the resumed study's training, or else the latest training.
        """
        pairs_by_generation: dict[Generation, list[tuple[Spec, Training]]] = defaultdict(list)
        for spec in specs:
            candidates = [
                candidate
                for candidate in self._get_candidates(spec)
                if state.resumed_id in candidate.roles
                or (spec.code, candidate.generation) not in state.unaffordable_generations
            ]
            if candidates and spec.code in self._nondeterministic_cache_keys:
                state.nondeterministic_arms.add(spec.arm)
                candidates = [
                    candidate
                    for candidate in candidates
                    if self._may_reuse_nondeterministic(state, candidate)
                ]
            if candidates:
                training = max(
                    reversed(candidates), key=lambda candidate: state.resumed_id in candidate.roles
                )
                pairs_by_generation[spec.code, training.generation].append((spec, training))
        return pairs_by_generation

    def _get_known_validity(
        self, state: StudyState, generation: Generation, candidates: Sequence[Training]
    ) -> Validity | None:
        """Return the validity of `candidates`, or None if that needs a training or a wait."""
        if generation in state.probe_keys:
            task = self._revalidation_tasks[generation, state.probe_keys[generation]]
            return task.result() if task.done() else None
        if generation[0] in self._nondeterministic_cache_keys:
            return Validity.NONDETERMINISTIC
        needs_revalidation = generation not in state.unaffordable_generations and any(
            revalidation.needs_revalidation(training, state.resumed_id)
            and not state.budget_tracker.is_trusted(training, state.resumed_id)
            for training in candidates
        )
        return None if needs_revalidation else Validity.VALID

    async def _get_validity(
        self,
        state: StudyState,
        generation: Generation,
        candidate_pairs: list[tuple[Spec, Training]],
    ) -> Validity | None:
        """Return the validity of a generation, or None if the budget does not allow testing it."""
        candidates = [training for _, training in candidate_pairs]
        if validity := self._get_known_validity(state, generation, candidates):
            return validity
        if generation not in state.probe_keys:
            spec, training = revalidation.select_training_to_repeat(state.plan, candidate_pairs)
            if (generation, spec.key) not in self._revalidation_tasks:
                if not state.budget_tracker.try_begin_revalidation():
                    state.unaffordable_generations.add(generation)
                    return None
                self._revalidation_tasks[generation, spec.key] = asyncio.create_task(
                    self._revalidate_generation(state, spec, training)
                )
            state.probe_keys[generation] = spec.key
        return await asyncio.shield(
            self._revalidation_tasks[generation, state.probe_keys[generation]]
        )

    async def _revalidate_generation(
        self, state: StudyState, spec: Spec, training: Training
    ) -> Validity:
        async def retrain_probe() -> Result:
            output_directory = self._output_root / uuid.uuid4().hex
            (result,) = await state.backend.train_or_diverge(state.plan, [spec], output_directory)
            shutil.rmtree(output_directory, ignore_errors=True)
            state.revalidation_count += 1
            return result

        validity = await revalidation.revalidate_training(training.result, retrain_probe)
        logger.debug("revalidated the %s: %s", spec, validity.value)
        if validity is Validity.VALID:
            self._current_generations[spec.code] = training.generation
            state.budget_tracker.record_valid_generation(training.generation)
        elif validity is Validity.STALE:
            self._stale_generations.add((spec.code, training.generation))
            self._writer.submit_write(trainings.mark_stale, self._writer.store, training)
        else:
            self._nondeterministic_cache_keys.add(spec.code)
            self._writer.submit_write(trainings.mark_nondeterministic, self._writer.store, training)
        return validity

    def _is_reusable(
        self, state: StudyState, spec: Spec, training: Training, validity: Validity | None
    ) -> bool:
        if validity is Validity.NONDETERMINISTIC:
            state.nondeterministic_arms.add(spec.arm)
            return self._may_reuse_nondeterministic(state, training)
        is_from_resumed_study = state.resumed_id in training.roles
        if validity is Validity.STALE and is_from_resumed_study and state.has_stored_verdict:
            raise ResumedStudyStaleError
        return validity is Validity.VALID

    def _may_reuse_nondeterministic(self, state: StudyState, training: Training) -> bool:
        return revalidation.may_reuse_nondeterministic_result(
            training, state.plan, state.resumed_id
        )
