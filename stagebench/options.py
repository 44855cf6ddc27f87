"""A study's options, validated before execution starts."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from pathlib import Path
from typing import Any, get_args

from stagebench import limits
from stagebench.errors import BadInput, make_unknown_name_error
from stagebench.records.plan import EARLY_LOOKS, SEQUENTIAL_LOOKS, Look, RequirementName
from stagebench.records.source_code import TableOptions
from stagebench.records.space import format_dimension

PRESETS = ("quick", "reference", "default")
ENGINES = ("auto", "plain")
IdeaName = str | Path | type
"""A name, a file's path or a class. A string may join several with +."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `stagebench.run`. docs/reference.md describes each."""

    track: IdeaName | Sequence[IdeaName] | None = None
    target: str | None = None
    task: str | None = None
    group: str | None = None
    time: str | None = None
    drop: str | Sequence[str] = ()
    keep: str | Sequence[str] = ()
    baseline: IdeaName | Sequence[IdeaName] | None = None
    on: IdeaName | Sequence[IdeaName] | None = None
    across: str | Mapping[str, Sequence[Any]] | None = None
    match: str | None = None
    require: RequirementName | None = None
    preset: str = "default"
    space: Mapping[str, Any] = field(default_factory=dict)
    seeds: int | None = None
    min_seeds: int | None = None
    max_seeds: int | None = None
    budget: int | None = None
    no_refine: bool = False
    epochs: int | None = None
    steps: int | None = None
    engine: str = "auto"
    device: str = "auto"
    workers: int | None = None
    cluster: str | None = None
    inputs: str | Path | Sequence[str | Path] = ()
    fresh: bool = False
    replicate: bool = False
    resume: str | None = None
    time_limit: float | str | None = None
    tracking_uri: str | Path | None = field(default=None, repr=False)
    quiet: bool = False
    launcher_run: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "space", self.space or {})
        if self.preset not in PRESETS:
            raise make_unknown_name_error("preset", self.preset, PRESETS)
        _validate_count("seeds", self.seeds, 2, limits.MAX_SEED_COUNT)
        _validate_count("budget", self.budget, 1, limits.MAX_BUDGET)
        max_min_seeds = SEQUENTIAL_LOOKS[-1].pairs
        _validate_count("min_seeds", self.min_seeds, 2, max_min_seeds)
        if self.seeds and self.seeds < (self.min_seeds or 0):
            raise BadInput(f"seeds must be >= min_seeds={self.min_seeds}, got {self.seeds}")
        _validate_count("max_seeds", self.max_seeds, self.looks[0].pairs, limits.MAX_SEED_COUNT)
        _validate_count("epochs", self.epochs, 1, limits.MAX_EPOCH_COUNT)
        _validate_count("steps", self.steps, 1, limits.MAX_STEP_COUNT)
        _validate_count("workers", self.workers, 1, limits.MAX_WORKER_COUNT)
        if self.engine not in ENGINES:
            raise make_unknown_name_error("engine", self.engine, ENGINES)
        if self.match not in (None, "flops"):
            raise make_unknown_name_error("match criterion", str(self.match), ["flops"])
        if self.require not in (None, *get_args(RequirementName)):
            raise make_unknown_name_error(
                "requirement", str(self.require), get_args(RequirementName)
            )
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise BadInput(f"device must be auto, cpu, cuda or cuda:N, got {self.device!r}")
        if self.time_limit_seconds is not None and not 0 < self.time_limit_seconds < 1e9:
            raise BadInput(
                f"time_limit must be a positive number below 1e9 s, got {self.time_limit}"
            )
        length_options = [name for name in ("epochs", "steps") if getattr(self, name) is not None]
        if len(length_options) > 1 or (
            length_options and {"epochs", *length_options} & self.space.keys()
        ):
            raise BadInput(
                f"the training length is set twice: got epochs={self.epochs}, steps={self.steps} "
                f"and a space of {sorted(self.space)}"
            )

    @property
    def time_limit_seconds(self) -> float | None:
        """The time limit in seconds."""
        if not isinstance(self.time_limit, str):
            return self.time_limit
        number_text, unit = re.split(r"\s*([smh]?)$", self.time_limit.strip().lower(), maxsplit=1)[
            :2
        ]
        try:
            return float(number_text) * {"m": 60, "h": 3600}.get(unit, 1)
        except ValueError:
            raise BadInput(
                f"time_limit must have the form 90, 15m or 2h, got {self.time_limit!r}"
            ) from None

    @property
    def provided_table_options(self) -> dict[str, Any]:
        """The table options that were provided."""
        table_options = {
            option_name: getattr(self, option_name) for option_name in TableOptions.model_fields
        }
        for option_name in ("drop", "keep"):
            table_options[option_name] = tuple(_to_list(table_options[option_name] or ()))
        return {
            option_name: option_value
            for option_name, option_value in table_options.items()
            if option_value
        }

    @property
    def input_paths(self) -> list[str]:
        return [str(path) for path in _to_list(self.inputs or ())]

    @property
    def looks(self) -> tuple[Look, ...]:
        min_pair_count = self.min_seeds or 0
        if self.seeds is None and self.preset == "default":
            looks = (*(EARLY_LOOKS if self.budget else ()), *SEQUENTIAL_LOOKS)
            return tuple(look for look in looks if look.pairs >= min_pair_count)
        pair_count = self.seeds or max(8, min_pair_count)
        # Under six pairs, the sign-flip test's interval is unbounded.
        return (Look(pairs=pair_count, alpha=0.05, t_test=bool(self.budget) and pair_count < 6),)

    @property
    def has_limit(self) -> bool:
        """Whether the user has limited the study's time or size."""
        return any((self.budget, self.time_limit, self.seeds, self.max_seeds))

    @property
    def tracks(self) -> list[IdeaName]:
        if isinstance(self.track, str) and not Path(self.track).is_file():
            return [
                track_name.strip() for track_name in self.track.split(",") if track_name.strip()
            ]
        if isinstance(self.track, str | Path | type):
            return [self.track]
        return list(self.track or ())

    @property
    def ladder_axis(self) -> tuple[str, list[Any]]:
        """A ladder's hyperparameter and its values."""
        across = self.across or {}
        if isinstance(across, str):
            param_name, _, values_text = across.partition("=")
            across = {
                param_name.strip(): [
                    value_text.strip()
                    for value_text in values_text.split(",")
                    if value_text.strip()
                ]
            }
        ladder_axes = [
            (param_name, _to_list(param_values)) for param_name, param_values in across.items()
        ]
        if len(ladder_axes) != 1 or len(ladder_axes[0][1]) < 2:
            raise BadInput(
                f"--across takes one NAME=V,V with two or more values, got {self.across!r}"
            )
        return ladder_axes[0]

    def with_ladder_value(self, param_name: str, param_value: Any) -> "Options":
        """Return the options for the ladder step that sets `param_name` to `param_value`."""
        is_training_length = param_name in ("epochs", "steps")
        if param_name in self.space or (is_training_length and (self.epochs or self.steps)):
            raise BadInput(f"--across varies {param_name}, which another option fixes")
        if not is_training_length:
            return replace(self, space={**self.space, param_name: [param_value]})
        training_length: Any = int(param_value) if str(param_value).isdecimal() else param_value
        return (
            replace(self, epochs=training_length)
            if param_name == "epochs"
            else replace(self, steps=training_length)
        )

    def drop_table_options(self) -> "Options":
        return replace(
            self,
            **{
                option_name: getattr(Options, option_name)
                for option_name in self.provided_table_options
            },
        )

    @property
    def changed_settings(self) -> str:
        """The options that override the training settings of the track and the idea."""
        return " ".join(
            sorted(map(shlex.join, self._get_flag_pairs("preset", "epochs", "steps", "match")))
        )

    def format_command(self, idea: IdeaName, subcommand: str = "run") -> str:
        """Return the command line for this study.

        `tracking_uri` is omitted because the URI may contain a password.
        """
        arguments = ["stagebench", subcommand, get_idea_name(idea)]
        if self.tracks:
            arguments += ["--track", ",".join(map(get_idea_name, self.tracks))]
        for option_name in (
            option_name for option_name in ("on", "baseline") if getattr(self, option_name)
        ):
            arguments += [
                f"--{option_name}",
                "+".join(map(get_idea_name, _to_list(getattr(self, option_name)))),
            ]
        if self.across:
            arguments += [
                "--across",
                f"{self.ladder_axis[0]}={','.join(map(str, self.ladder_axis[1]))}",
            ]
        for option_name, option_value in self.provided_table_options.items():
            arguments += [
                argument
                for column_name in _to_list(option_value)
                for argument in (f"--{option_name}", column_name)
            ]
        scalar_options = "preset", "seeds", "min_seeds", "max_seeds", "budget", "epochs", "steps"
        arguments += [
            argument
            for flag_pair in self._get_flag_pairs(
                *scalar_options, "match", "require", "engine", "device"
            )
            for argument in flag_pair
        ]
        arguments += [argument for path in self.input_paths for argument in ("--inputs", path)]
        flag_names = (name for name in ("no_refine", "fresh", "replicate") if getattr(self, name))
        return shlex.join(arguments + [f"--{name.replace('_', '-')}" for name in flag_names])

    def _get_flag_pairs(self, *option_names: str) -> list[tuple[str, str]]:
        """Return (flag, value) pairs for `space` and the non-default options in `option_names`."""
        changed_names = (
            name for name in option_names if getattr(self, name) != getattr(Options, name)
        )
        flag_pairs = [
            (f"--{name.replace('_', '-')}", str(getattr(self, name))) for name in changed_names
        ]
        for name, param_values in self.space.items():
            flag_pairs.append(("--space", f"{name}={format_dimension(param_values)}"))
        return flag_pairs


def select_fields(
    options_class: Any, option_values: Mapping[str, Any], excluded_class: Any = None
) -> dict[str, Any]:
    """Return the `option_values` that are fields of `options_class` but not `excluded_class`."""
    field_names = {field.name for field in fields(options_class)}
    field_names -= {field.name for field in fields(excluded_class)} if excluded_class else set()
    return {name: value for name, value in option_values.items() if name in field_names}


def get_idea_name(idea: IdeaName) -> str:
    return idea.__name__ if isinstance(idea, type) else str(idea)


def _to_list(values: Any) -> list[Any]:
    is_scalar = isinstance(values, str) or not isinstance(values, Iterable)
    return [values] if is_scalar else list(values)


def _validate_count(option_name: str, value: object, minimum: int, maximum: int) -> None:
    if value is None:
        return
    if not isinstance(value, Integral) or int(value) < minimum:
        raise BadInput(f"{option_name} must be an integer >= {minimum}, got {value!r}")
    limits.check_limit(option_name, int(value), maximum)
