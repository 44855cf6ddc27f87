"""Find the stored trainings of a plan's arms whose traced dependencies are unchanged."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from stagebench.records.base import ARMS, Arm
from stagebench.records.plan import Plan
from stagebench.records.training import FAILED_CHECKSUM, Dependencies, Dependency
from stagebench.storage import trainings
from stagebench.storage.store import Store
from stagebench.storage.trainings import Training

FindChanged = Callable[[Arm, Sequence[Dependencies]], Awaitable[list[list[Dependency]]]]
"""Returns the changed dependencies for each of an arm's dependency records."""
MISSING_RECORD = ["the record of what it read"]
FAILED_REVALIDATION = ["the scores of a repeated training"]


@dataclass
class StoredTrainings:
    """The store's trainings of a plan's arms."""

    candidates: dict[str, list[Training]] = field(default_factory=lambda: defaultdict(list))
    """The reusable trainings by key, oldest first, subject to revalidation."""
    changes: dict[str, list[str]] = field(default_factory=dict)
    """The changed dependencies of each outdated training, by key."""
    outdated_study_ids: set[str] = field(default_factory=set)
    """The IDs of the studies that used an outdated training."""
    nondeterministic_arms: set[Arm] = field(default_factory=set)

    def list_study_trainings(self, study_id: str | None) -> list[tuple[str, Training]]:
        """Return the candidates that the study `study_id` has used, each with its key."""
        return [
            (key, training)
            for key, trainings in self.candidates.items()
            for training in trainings
            if study_id in training.roles
        ]


@dataclass(frozen=True)
class ArmRecords:
    """The stored records under one arm's cache key."""

    trainings: list[Training]
    dependencies: dict[str, Dependencies]
    """The recorded dependencies, by `Training.inputs`."""


def read_arm_records(store: Store, plan: Plan) -> dict[Arm, ArmRecords]:
    trainings_by_arm = {
        arm: trainings.search_by_code(store, plan.get_cache_key(arm)) for arm in ARMS
    }
    return {
        arm: ArmRecords(arm_trainings, trainings.read_dependencies(store, arm_trainings))
        for arm, arm_trainings in trainings_by_arm.items()
    }


async def select_candidates(
    records_by_arm: dict[Arm, ArmRecords], find_changed_dependencies: FindChanged
) -> StoredTrainings:
    """Partition the stored trainings into reuse candidates and stale trainings."""
    stored_trainings = StoredTrainings()
    for arm, arm_records in records_by_arm.items():
        changes_by_record: dict[str, list[str]] = {trainings.NO_INPUTS: []}
        if arm_records.dependencies:
            changed_dependencies = await find_changed_dependencies(
                arm, list(arm_records.dependencies.values())
            )
            for record_digest, dependencies in zip(
                arm_records.dependencies, changed_dependencies, strict=True
            ):
                changes_by_record[record_digest] = list(map(str, dependencies))
        stale_generations = {
            training.generation for training in arm_records.trainings if training.marked_stale
        }
        for training in arm_records.trainings:
            if training.result.checksum == FAILED_CHECKSUM:
                continue
            changes = changes_by_record.get(training.inputs, MISSING_RECORD)
            if not changes and training.generation in stale_generations:
                changes = FAILED_REVALIDATION
            if changes:
                stored_trainings.changes[training.key] = changes
                stored_trainings.outdated_study_ids.update(training.roles)
                continue
            stored_trainings.candidates[training.key].append(training)
            if training.marked_nondeterministic:
                stored_trainings.nondeterministic_arms.add(arm)
    return stored_trainings
