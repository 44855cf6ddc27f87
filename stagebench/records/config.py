"""Attribute access to hyperparameters for ideas and tracks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from stagebench.errors import make_unknown_name_error


class Config:
    """The hyperparameters of one training, each read as `config.NAME`.

    The same object is used for the whole training and also exposes its progress: `step` and `epoch`
    are the completed counts, out of `steps` and `epochs`. A hyperparameter with one of these names
    takes precedence over the counter.
    """

    def __init__(self, params: Mapping[str, Any]) -> None:
        self._values = params
        self._progress: dict[str, int] = {}
        self._overrides: Mapping[str, Callable[[], Any]] = {}
        self._accessed_names: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._overrides:
            return self._overrides[name]()
        for mapping in (self._values, self._progress):
            if name in mapping:
                self._accessed_names.add(name)
                return mapping[name]
        raise AttributeError(
            str(make_unknown_name_error("hyperparameter", name, [*self._values, *self._progress]))
        )

    def __repr__(self) -> str:
        return f"Config({dict(self._values)})"


def set_progress(config: Config, **progress_counters: int) -> None:
    config._progress.update(progress_counters)


def get_accessed_names(config: Config) -> frozenset[str]:
    """Return the names whose actual values, as opposed to overrides, have been read."""
    return frozenset(config._accessed_names)


@contextmanager
def override_config_values(
    config: Config, overrides: Mapping[str, Callable[[], Any]]
) -> Iterator[None]:
    """Resolve each name in `overrides` by calling its function, until the context exits."""
    previous_overrides = config._overrides
    config._overrides = {**config._overrides, **overrides}
    try:
        yield
    finally:
        config._overrides = previous_overrides
