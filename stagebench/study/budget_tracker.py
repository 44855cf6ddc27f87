"""Apply `--budget` to one study across the commands that resume it."""

import math
import time
from collections.abc import Callable

from stagebench.cache.stored import StoredTrainings
from stagebench.protocol.budget import TrainingBudget
from stagebench.records.log import BudgetLedger
from stagebench.storage.trainings import Training

MAX_REVALIDATION_COUNT = 2


class BudgetTracker:
    """A study's training budget, and the ledger from which a later command restores it.

    A command with an unchanged limit replays the study from its start and charges each training
    again, so it makes the same decisions. A changed limit may lead to other decisions, so the
    trainings that the study already has are then charged at once.
    """

    def __init__(
        self,
        limit: int | None,
        stored_ledger: BudgetLedger | None = None,
        save_ledger: Callable[[BudgetLedger], None] = lambda ledger: None,
    ) -> None:
        self._limit, self._save_ledger = limit, save_ledger
        self._ledger = stored_ledger or BudgetLedger(
            limit=limit or 0, start_time_ms=int(time.time() * 1000)
        )
        self._is_replay = bool(limit and stored_ledger and stored_ledger.limit == limit)
        self.budget = TrainingBudget(limit or math.inf)

    def reset_budget(self, stored_trainings: StoredTrainings, resumed_id: str | None) -> None:
        """Prepare `budget` for a run of the protocol from its first look."""
        if not self._limit:
            return
        if self._ledger.limit != self._limit:
            charged_keys = [
                key
                for key, training in stored_trainings.list_study_trainings(resumed_id)
                if not self.predates_study(training)
            ]
            self._update_ledger(limit=self._limit, charged_keys=charged_keys, valid_generations=[])
        else:
            self._save_ledger(self._ledger)
        self.budget.charged_keys = set(self._ledger.charged_keys)
        self.budget.revalidation_count = self._ledger.revalidation_count

    def predates_study(self, training: Training) -> bool:
        return (training.run.info.end_time or 0) < self._ledger.start_time_ms

    def is_trusted(self, training: Training, resumed_id: str | None) -> bool:
        """Return whether a replay uses `training` without revalidation, which would cost more."""
        is_validated = training.generation in self._ledger.valid_generations
        return self._is_replay and (resumed_id in training.roles or is_validated)

    def try_begin_revalidation(self) -> bool:
        """Charge the most that a revalidation needs, or return False if the look needs it."""
        if self.budget.unreserved_count < MAX_REVALIDATION_COUNT:
            return False
        self._charge_revalidations(MAX_REVALIDATION_COUNT)
        return True

    def record_valid_generation(self, generation: str) -> None:
        """Record that the first repeat validated `generation`, and refund the second."""
        valid_generations = [*self._ledger.valid_generations, generation]
        self._charge_revalidations(1 - MAX_REVALIDATION_COUNT, valid_generations=valid_generations)

    def _charge_revalidations(self, training_count: int, **ledger_fields: object) -> None:
        self.budget.revalidation_count += training_count
        self._update_ledger(revalidation_count=self.budget.revalidation_count, **ledger_fields)

    def _update_ledger(self, **fields: object) -> None:
        if self._limit:
            self._ledger = self._ledger.model_copy(update=fields)
            self._save_ledger(self._ledger)
