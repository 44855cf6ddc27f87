"""The ask-and-tell interface: the protocol requests trainings and receives their results."""

from collections.abc import Generator, Sequence
from typing import Generic, TypeVar

from stagebench.records.training import Result, Spec, Train

T = TypeVar("T")
Procedure = Generator[Sequence[Spec], Sequence[Result], T]
"""A part of the protocol. It yields specs, receives a result for each, and returns a `T`."""


class AskTell(Generic[T]):
    """Steps through a procedure: call `ask` and `tell` alternately until `ask` returns None."""

    outcome: T
    """The procedure's return value, which is set once `ask` returns None."""

    def __init__(self, procedure: Procedure[T]) -> None:
        self._procedure = procedure
        self._advance_procedure(None)

    def ask(self) -> Sequence[Spec] | None:
        """Return the trainings that the procedure needs next. They may run in any order."""
        return self._specs

    def tell(self, results: Sequence[Result]) -> None:
        """Send `results` to the procedure, in the order of the specs from `ask`."""
        self._advance_procedure(results)

    def _advance_procedure(self, results: Sequence[Result] | None) -> None:
        self._specs: Sequence[Spec] | None = None
        try:
            procedure = self._procedure
            self._specs = next(procedure) if results is None else procedure.send(results)
        except StopIteration as stop:
            self.outcome = stop.value


def run_procedure(procedure: Procedure[T], train: Train) -> T:
    """Run `procedure` with results from `train`, such as a store or a simulation."""
    stepper = AskTell(procedure)
    while (specs := stepper.ask()) is not None:
        stepper.tell(train(specs))
    return stepper.outcome
