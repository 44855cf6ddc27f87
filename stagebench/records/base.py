"""The base class, type aliases and helper functions for all records."""

import hashlib
import json
import math
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

Arm = Literal["baseline", "idea"]
ARMS: tuple[Arm, Arm] = ("baseline", "idea")
Better = Literal["lower", "higher"]
Scale = Literal["raw", "log"]
Value = bool | int | float | str
Params = dict[str, Value]
"""Hyperparameter values by name."""


class Record(BaseModel):
    """An immutable model that is validated on construction."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


def get_other_arm(arm: Arm) -> Arm:
    return "idea" if arm == "baseline" else "baseline"


def omit_if_default(default: object) -> Any:
    """Return a field that is omitted from serialization when it equals `default`."""
    return Field(default=default, exclude_if=lambda value: value == default)


def compute_content_digest(file_path: Path) -> str:
    """Return the SHA-256 digest of a regular file, cached until its metadata changes."""
    stat_result = file_path.stat()
    file_metadata = (
        stat_result.st_ino,
        stat_result.st_size,
        stat_result.st_mtime_ns,
        stat_result.st_ctime_ns,
    )
    return _read_digest(file_path, file_metadata)


@lru_cache(maxsize=2**17)
def _read_digest(file_path: Path, _file_metadata: object) -> str:
    with file_path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def compute_json_digest(*parts: object) -> str:
    """Return a hash of JSON-serializable values as 32 hex digits, safe in an MLflow filter."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def format_params(params: Params) -> str:
    return ", ".join(f"{name}={value}" for name, value in params.items())


def format_validation_error(error: ValidationError) -> str:
    error_details = error.errors()[0]
    field_path = ".".join(map(str, error_details["loc"]))
    if error_details["type"] == "missing":
        return f"{field_path} is missing"
    reason = error_details["msg"].removeprefix("Input ")
    return f"{field_path}: {reason}, not {error_details['input']!r:.60}"


def to_finite_or_none(value: float) -> float | None:
    """Return `value` as a float, or None if it is not finite, since JSON has no NaN."""
    return float(value) if math.isfinite(value) else None
