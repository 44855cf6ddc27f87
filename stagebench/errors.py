"""Exception and warning classes, and helpers for error messages."""

import difflib
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class Error(Exception):
    """The base class of errors that stagebench reports in a short message."""

    outcomes: Sequence[Any] = ()
    """If several ideas were requested, the result or error of each."""


class BadInput(Error, ValueError):
    """The user's input is invalid. The command line exits with 2."""


class OverriddenHookError(BadInput):
    """One component of a combination overrides another's hook. May be raised at any step."""


class Failure(Error, RuntimeError):
    """The input was valid but execution failed. The command line exits with 1."""


class FatalStudyError(Failure):
    """A failure whose message is complete, so no hint to rerun the command is appended."""


class WorkerDiedError(FatalStudyError):
    """Every worker process that ran a job has terminated unexpectedly."""


class JitUnsupportedError(Exception):
    """The JIT does not support this arm. Never shown to users: the eager loop is the fallback."""


class CacheKeyChangedError(Exception):
    """A backend detected that its trainings under the cache key `code` must not be used."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code, self.reason = code, reason


class SkippedEntryWarning(UserWarning):
    """An unreadable entry in a store was skipped, and the other entries were read."""


def call_catching_error(function: Callable[..., T], *args: Any) -> T | Error:
    """Return the result of `function(*args)`, or the `Error` that it raised."""
    try:
        return function(*args)
    except Error as error:
        return error


def unwrap_outcomes(idea_names: Sequence[str], outcomes: Sequence[Any]) -> list[Any]:
    """Return `outcomes` if none is an error, or else raise one error that combines them."""
    failures = [
        (idea_name, outcome)
        for idea_name, outcome in zip(idea_names, outcomes, strict=True)
        if isinstance(outcome, Error)
    ]
    if not failures:
        return list(outcomes)
    if len(outcomes) == 1:
        raise outcomes[0]
    error_class = BadInput if all(isinstance(error, BadInput) for _, error in failures) else Failure
    combined_error = error_class(
        "\n".join(f"{idea_name}: {error}" for idea_name, error in failures)
    )
    combined_error.outcomes = outcomes
    raise combined_error


def warn_skipped_entry(reason: str) -> None:
    warnings.warn(f"skipped: {reason}", SkippedEntryWarning, stacklevel=3)


def make_unknown_name_error(
    category: str, unknown_name: str, valid_names: Iterable[str]
) -> BadInput:
    """Return the error for an `unknown_name` that is not in `valid_names`."""
    sorted_names = sorted(valid_names)
    if close_matches := difflib.get_close_matches(unknown_name, sorted_names, n=1):
        return BadInput(f"unknown {category} {unknown_name!r}; did you mean {close_matches[0]!r}?")
    return BadInput(
        f"unknown {category} {unknown_name!r}; "
        f"choose from: {join_truncated(sorted_names, 30) or '(none)'}"
    )


def find_duplicate(elements: Sequence[T]) -> T | None:
    return next((element for element in elements if elements.count(element) > 1), None)


def join_truncated(elements: Iterable[object], max_items: int = 5) -> str:
    """Join `elements` for an error message, truncated after `max_items`."""
    element_strings = [str(element) for element in elements]
    suffix = (
        f" and {len(element_strings) - max_items} more" if len(element_strings) > max_items else ""
    )
    return ", ".join(element_strings[:max_items]) + suffix
