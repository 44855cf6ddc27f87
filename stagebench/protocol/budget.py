"""A study's limit on its number of trainings."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from stagebench.protocol.ask_tell import AskTell, Procedure, T
from stagebench.records.training import Spec


@dataclass
class TrainingBudget:
    """Counts a study's trainings, each once. The protocol starts only work that it can finish."""

    limit: float = math.inf
    is_free: Callable[[Spec], bool] = lambda spec: False
    """Returns whether a spec's result is known to be reusable from before the study."""
    charged_keys: set[str] = field(default_factory=set)
    revalidation_count: int = 0
    reserved_count: int = 0
    """The most that the study may still need in order to finish its current look."""

    @property
    def spent_count(self) -> int:
        return len(self.charged_keys) + self.revalidation_count

    @property
    def unreserved_count(self) -> float:
        return self.limit - self.spent_count - self.reserved_count

    @property
    def is_limited(self) -> bool:
        return self.limit < math.inf

    def are_paid_for(self, specs: Iterable[Spec]) -> bool:
        return not self._find_chargeable_keys(specs)

    def reserve(self, specs: Iterable[Spec], extra_count: int = 0) -> None:
        """Reserve `specs` and `extra_count` more trainings, replacing the last reservation."""
        self.reserved_count = len(self._find_chargeable_keys(specs)) + extra_count

    def try_reserve(self, specs: Iterable[Spec], extra_count: int = 0) -> bool:
        """Reserve as `reserve` does, or else return False if that would exceed the limit."""
        if not self.is_limited:
            return True
        cost = len(self._find_chargeable_keys(specs)) + extra_count
        if cost and self.spent_count + cost > self.limit:
            return False
        self.reserved_count = cost
        return True

    def charge_procedure(self, procedure: Procedure[T]) -> Procedure[T]:
        """Run `procedure`, and charge each training once its result is known."""
        stepper = AskTell(procedure)
        while (specs := stepper.ask()) is not None:
            results = yield specs
            self._charge_specs(specs)
            stepper.tell(results)
        return stepper.outcome

    def _charge_specs(self, specs: Sequence[Spec]) -> None:
        if self.is_limited:
            new_keys = self._find_chargeable_keys(specs)
            self.charged_keys |= new_keys
            self.reserved_count = max(0, self.reserved_count - len(new_keys))

    def _find_chargeable_keys(self, specs: Iterable[Spec]) -> set[str]:
        return {
            spec.key for spec in specs if not (spec.key in self.charged_keys or self.is_free(spec))
        }
