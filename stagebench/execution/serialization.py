"""Pickle a job. Functions from a user's script or notebook are pickled by value."""

import functools
import io
from collections.abc import Callable
from typing import Any

import cloudpickle

_CACHE_WRAPPER = type(functools.cache(abs))


class JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        """Pickle a local cached function by value. cloudpickle would store only its name."""
        if type(obj) is _CACHE_WRAPPER and (
            obj.__module__ == "__main__" or "<" in obj.__qualname__
        ):
            return _wrap_in_cache, (obj.__wrapped__, obj.cache_parameters())
        return super().reducer_override(obj)


def serialize_object(obj: object) -> bytes:
    buffer = io.BytesIO()
    JobPickler(buffer).dump(obj)
    return buffer.getvalue()


def _wrap_in_cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
