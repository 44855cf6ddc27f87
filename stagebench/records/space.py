"""Validate, override and enumerate search spaces."""

import itertools
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any

from stagebench import limits
from stagebench.errors import BadInput, make_unknown_name_error
from stagebench.records.base import Params, Value
from stagebench.records.plan import Dimension, Range, Space

_COUNT_LIMITS = {
    "epochs": limits.MAX_EPOCH_COUNT,
    "batch_size": limits.MAX_EXAMPLE_COUNT,
    "n_train": limits.MAX_EXAMPLE_COUNT,
    "n_test": limits.MAX_EXAMPLE_COUNT,
    "hidden": 2**16,
}
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_OPEN_ENDED_SUFFIXES = ("lr", "learning_rate", "wd", "weight_decay")


def is_open_ended(param_name: str) -> bool:
    """Return whether tuning searches beyond the listed values of `param_name`."""
    return param_name.lower().replace("-", "_").endswith(_OPEN_ENDED_SUFFIXES)


def find_refinable_names(space: Space) -> tuple[str, ...]:
    """Return the hyperparameters that are lists of non-negative numbers, not all integers."""
    return tuple(
        name
        for name, values in space.items()
        if isinstance(values, tuple)
        and all(type(value) is float and value >= 0 for value in values)
        and len(values) > 1
        and (is_open_ended(name) or sum(map(bool, values)) > 1)
    )


def is_listed_config(space: Space, config: Params) -> bool:
    """Return whether each value of `config` is in its list, or is the midpoint of its range."""
    return all(
        config[name] in dimension
        if isinstance(dimension, tuple)
        else math.isclose(float(config[name]), float(_get_midpoint(dimension)), rel_tol=0.01)
        for name, dimension in space.items()
    )


def parse_range(param_name: str, text: str) -> Range | None:
    """Return the range that `text` gives as LOW..HIGH, or None if it has another form.

    Two integers give a range of integers, except for 0..1 and for learning rates and the like.
    """
    if not (range_match := re.fullmatch(rf"({_NUMBER})\s*\.\.\s*({_NUMBER})", text)):
        return None
    low, high = map(float, range_match.groups())
    if not low < high:
        raise BadInput(f"the range of {param_name} must have LOW < HIGH, got {text}")
    has_integer_ends = all(end.lstrip("+-").isdecimal() for end in range_match.groups())
    is_integer = has_integer_ends and (low, high) != (0, 1) and not is_open_ended(param_name)
    return Range(low=low, high=high, log=low > 0, integer=is_integer)


def format_dimension(declared_values: Any) -> str:
    """Return a list of values, or a range, as `--space` takes it."""
    if _is_range(declared_values):
        is_integer = getattr(declared_values, "integer", isinstance(declared_values.low, int))
        number_type = int if is_integer else float
        return f"{number_type(declared_values.low)}..{number_type(declared_values.high)}"
    return ",".join(map(str, _to_list(declared_values)))


def as_space(declared_space: Mapping[str, Any]) -> Space:
    """Convert lists, scalars and Optuna distributions to validated dimensions."""
    space = {
        param_name: _to_dimension(param_name, param_values)
        for param_name, param_values in declared_space.items()
    }
    value_counts = [
        len(param_values) for param_values in space.values() if isinstance(param_values, tuple)
    ]
    limits.check_limit("configs in the grid", math.prod(value_counts), limits.MAX_CONFIG_COUNT)
    return space


def override_space(space: Space, overrides: Mapping[str, Any]) -> Space:
    """Return `space` with `overrides` applied, converted to the declared types."""
    dimensions: dict[str, Any] = dict(space)
    for param_name, override_values in overrides.items():
        if param_name not in space:
            raise make_unknown_name_error("hyperparameter", param_name, space)
        declared_value = get_median_config(space)[param_name]
        dimensions[param_name] = (
            _convert_range(param_name, declared_value, override_values)
            if _is_range(override_values)
            else [
                _convert_to_declared_type(param_name, declared_value, override_value)
                for override_value in _to_list(override_values)
            ]
        )
    return as_space(dimensions)


def count_configs(space: Space) -> float:
    return math.prod(_count_values(dimension) for dimension in space.values())


def enumerate_grid(space: Space) -> list[Params]:
    """Return every config of a finite space."""
    values_per_dimension = [_enumerate_values(dimension) for dimension in space.values()]
    return [
        dict(zip(space, config_values, strict=True))
        for config_values in itertools.product(*values_per_dimension)
    ]


def get_median_config(space: Space) -> Params:
    """Return the config with the median value of each dimension."""
    return {name: _get_midpoint(dimension) for name, dimension in space.items()}


def get_dimension_bounds(dimension: Dimension) -> tuple[Value, Value]:
    if isinstance(dimension, Range):
        number_type = int if dimension.integer else float
        return number_type(dimension.low), number_type(dimension.high)
    return dimension[0], dimension[-1]


def get_corner_configs(space: Space) -> list[Params]:
    """Return the all-minimum config, and the all-maximum config unless only `lr` differs."""
    min_config, max_config = (
        {name: get_dimension_bounds(dimension)[bound_index] for name, dimension in space.items()}
        for bound_index in (0, 1)
    )
    return (
        [min_config]
        if min_config | {"lr": 0} == max_config | {"lr": 0}
        else [min_config, max_config]
    )


def _get_midpoint(dimension: Dimension) -> Value:
    if isinstance(dimension, tuple):
        return dimension[(len(dimension) - 1) // 2]
    low, high = dimension.low, dimension.high
    midpoint = math.sqrt(low * high) if dimension.log else (low + high) / 2
    return round(midpoint) if dimension.integer else midpoint


def _count_values(dimension: Dimension) -> float:
    if isinstance(dimension, tuple):
        return len(dimension)
    if not (step := dimension.step or dimension.integer):
        return math.inf
    return round((dimension.high - dimension.low) / step) + 1


def _enumerate_values(dimension: Dimension) -> tuple[Value, ...]:
    if isinstance(dimension, tuple):
        return dimension
    step = dimension.step or 1
    grid_values = (dimension.low + i * step for i in range(int(_count_values(dimension))))
    return tuple(round(value) if dimension.integer else round(value, 12) for value in grid_values)


def _is_range(declared_values: Any) -> bool:
    return hasattr(declared_values, "low") and hasattr(declared_values, "high")


def _to_list(declared_values: Any) -> list[Any]:
    declared_values = getattr(declared_values, "choices", declared_values)
    if isinstance(declared_values, str) or not isinstance(declared_values, Iterable):
        return [declared_values]
    return list(itertools.islice(declared_values, limits.MAX_GRID_VALUE_COUNT + 1))


def _to_dimension(param_name: str, declared_values: Any) -> Dimension:
    if not re.fullmatch(r"[A-Za-z]\w{0,99}(\.\w{1,30}){0,5}", param_name, re.ASCII):
        raise BadInput(
            f"a hyperparameter's name must be letters, digits, _ and dots, got {param_name!r}"
        )
    if param_name == "seed":
        raise BadInput("seed cannot be a hyperparameter: the study chooses the seeds")
    if _is_range(declared_values):
        is_integer = getattr(declared_values, "integer", isinstance(declared_values.low, int))
        value_range = Range(
            low=declared_values.low,
            high=declared_values.high,
            log=declared_values.log,
            step=declared_values.step,
            integer=is_integer,
        )
        for bound in get_dimension_bounds(value_range):
            _validate_value(param_name, bound)
        return (
            value_range
            if value_range.low < value_range.high
            else get_dimension_bounds(value_range)[:1]
        )
    validated_values = [_validate_value(param_name, value) for value in _to_list(declared_values)]
    limits.check_limit(
        f"values of {param_name}", len(validated_values), limits.MAX_GRID_VALUE_COUNT
    )
    if not validated_values:
        raise BadInput(f"{param_name} has no values")
    if all(type(value) in (int, float) for value in validated_values):
        # Convert to one numeric type, so that 1 and 1.0 do not produce distinct cache keys.
        number_type = (
            int
            if all(type(value) is int for value in validated_values) and param_name != "lr"
            else float
        )
        return tuple(sorted({number_type(value) for value in validated_values}))
    return tuple(dict.fromkeys(validated_values))


def _validate_value(param_name: str, param_value: Any) -> Value:
    if isinstance(param_value, numbers.Real) and not isinstance(param_value, bool):
        param_value = (
            int(param_value) if isinstance(param_value, numbers.Integral) else float(param_value)
        )
        if not math.isfinite(param_value):
            raise BadInput(f"{param_name} must be finite, got {param_value}")
    if not isinstance(param_value, Value):
        raise BadInput(f"{param_name} must be a number, a string or a boolean, got {param_value!r}")
    if param_name == "lr" and (isinstance(param_value, str) or param_value <= 0):
        raise BadInput(f"lr must be a positive number, got {param_value!r}")
    if param_name in _COUNT_LIMITS:
        if not isinstance(param_value, int) or param_value < 1:
            raise BadInput(f"{param_name} must be an integer >= 1, got {param_value!r}")
        limits.check_limit(param_name, param_value, _COUNT_LIMITS[param_name])
    return param_value


def _convert_range(param_name: str, declared_value: Value, value_range: Any) -> Any:
    """Give a range from the command line the type of `declared_value`."""
    if not isinstance(value_range, Range):
        return value_range
    if isinstance(declared_value, str | bool):
        raise BadInput(f"{param_name} is not a number, so it takes a list of values and no range")
    for bound in (value_range.low, value_range.high):
        _convert_to_declared_type(param_name, declared_value, bound)
    return value_range.model_copy(update={"integer": isinstance(declared_value, int)})


def _convert_to_declared_type(param_name: str, declared_value: Value, override_value: Any) -> Any:
    """Convert `override_value`, which may be command-line text, to the type of `declared_value`."""
    if isinstance(declared_value, str):
        return str(override_value)
    if isinstance(declared_value, bool):
        if str(override_value).lower() not in ("true", "false"):
            raise BadInput(f"{param_name} must be true or false, got {override_value!r}")
        return str(override_value).lower() == "true"
    try:
        number = float(override_value)
    except (TypeError, ValueError):
        raise BadInput(f"{param_name} must be a number, got {override_value!r}") from None
    if isinstance(declared_value, float):
        return number
    if not number.is_integer():
        raise BadInput(f"{param_name} is declared as an integer, got {override_value!r}")
    return int(number)
