"""The plan of a study, fixed before any training starts."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from stagebench.errors import BadInput
from stagebench.records.base import (
    ARMS,
    Arm,
    Better,
    Params,
    Record,
    Scale,
    Value,
    compute_json_digest,
    format_validation_error,
    omit_if_default,
)
from stagebench.records.training import Engine, Phase, Spec

NAME_PATTERN = r"^[A-Za-z][A-Za-z0-9_]{0,99}$"
MATH_CHECK_TOLERANCE = 1e-10
"""The maximum error of a passing math check."""
FIRST_TUNING_SEED = 1_000_000
TUNING_SEEDS = tuple(range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + 4))
"""The seeds on which the grid tuner evaluates every config."""
PREFLIGHT_SEED = TUNING_SEEDS[0]
TEST_ROTATION_COUNT = 4
"""When stagebench splits fixed data, this many consecutive seeds each use different test rows."""
FIRST_PAIRS = 32
"""The looks up to this pair count always run, and their models are stored and measured."""
RARE_FAILURE_PAIRS = 64
"""The pair count at which a failure of 1 seed in 20 is seen with a probability of 96%."""
PROTOCOL_VERSION = 2
RequirementName = Literal["helps", "no-harm"]


class Metric(Record):
    """A score's direction, scale and margin. On the log scale `margin` is relative: 0.05 is 5%."""

    name: str = Field(pattern=NAME_PATTERN)
    better: Better
    scale: Scale = "raw"
    margin: float | None = Field(default=None, gt=0, allow_inf_nan=False)

    def __init__(self, name: str = "", **fields: Any) -> None:
        super().__init__(**{"name": name, **fields})


def parse_declared_metric(name: str, **fields: Any) -> Metric:
    """Build a `Metric` from `name` and `fields`. Raise `BadInput` if validation fails."""
    try:
        return Metric(name, **fields)
    except ValidationError as error:
        raise BadInput(format_validation_error(error)) from None


class Claim(Record):
    """A bound on the median, over seeds, of one value that `Idea.measure` returns.

    `against="ratio"` bounds the idea's median divided by the baseline's, and `"difference"` the
    idea's minus the baseline's.
    """

    name: str
    at_least: float | None = None
    at_most: float | None = None
    against: str | None = Field(default=None, pattern="^(ratio|difference)$")

    def __init__(self, name: str = "", **fields: Any) -> None:
        super().__init__(**{"name": name, **fields})

    @model_validator(mode="after")
    def _validate_threshold(self) -> Self:
        if self.at_least is None and self.at_most is None:
            raise ValueError(f"the claim on {self.name!r} needs at_least or at_most, got neither")
        return self

    def compute_observed_value(
        self, idea_medians: Mapping[str, float], baseline_medians: Mapping[str, float]
    ) -> float:
        idea_value, baseline_value = (
            idea_medians.get(self.name, math.nan),
            baseline_medians.get(self.name, math.nan),
        )
        if self.against == "ratio":
            return idea_value / baseline_value if baseline_value else math.nan
        return idea_value - baseline_value if self.against else idea_value

    def is_within_bounds(self, observed_value: float) -> bool:
        lower_bound = -math.inf if self.at_least is None else self.at_least
        upper_bound = math.inf if self.at_most is None else self.at_most
        return lower_bound <= observed_value <= upper_bound

    def __str__(self) -> str:
        suffix = {"ratio": " / baseline's", "difference": " − baseline's", None: ""}[self.against]
        bounds = [("≥", self.at_least), ("≤", self.at_most)]
        bounds_text = " and ".join(
            f"{operator_symbol} {bound:g}" for operator_symbol, bound in bounds if bound is not None
        )
        return f"{self.name}{suffix} {bounds_text}"


class Range(Record):
    """A hyperparameter's numeric range, for values that are too many to enumerate."""

    low: float
    high: float
    log: bool = False
    step: float | None = None
    integer: bool = False


Dimension = tuple[Value, ...] | Range
Space = dict[str, Dimension]


class Look(Record):
    """An interim test at level `alpha` after `pairs` pairs."""

    pairs: int
    alpha: float
    t_test: bool = omit_if_default(False)
    """Whether a t-test replaces the permutation test."""
    one_sided: bool = omit_if_default(False)
    """Whether only an improvement is tested, at level `alpha` / 2."""


EARLY_LOOKS = tuple(Look(pairs=pair_count, alpha=0.006, t_test=True) for pair_count in (3, 4, 6))
"""The looks that precede `SEQUENTIAL_LOOKS` in a study with a training budget."""
_ALPHAS = (0.008, *[0.005] * 6, *[0.0025] * 6, *[0.001] * 6)
SEQUENTIAL_LOOKS = tuple(
    Look(pairs=round(8 * 2 ** (index / 2)), alpha=alpha) for index, alpha in enumerate(_ALPHAS)
)
"""A look at every factor of √2 from 8 to 4,096 pairs.

The looks are correlated, so with `EARLY_LOOKS` their joint level is 0.05 although their sum is
larger. benchmarks/look_levels.py measures it.
"""


class Revisions(Record):
    """The commits that `versus --git` compared."""

    baseline_commit: str
    idea_commit: str
    dirty: bool = Field(description="whether the working tree differed from the idea's commit")


def requires_resume_id(preset: str, revisions: Revisions | None, family_size: int) -> bool:
    """Return whether a study resumes only with `--resume`, and not by the same command alone.

    A script may have untraceable dependencies, so the user must identify the study by its id.
    """
    return preset == "versus" and revisions is None and family_size == 1


class ArmPlan(Record):
    """One arm's code digest, search space and training engine."""

    name: str
    code: str
    space: Space
    engine: Engine | None = Field(default=None, description="None if stagebench does not train it")
    steps: dict[str, int] = Field(default={}, description="FLOP-matched steps by model key")
    refined: tuple[str, ...] = omit_if_default(())
    """The listed hyperparameters whose values are only the starting points of the search."""

    def get_model_key(self, config: Params) -> str:
        """Return a key that is equal for configs with the same computational cost."""
        categorical_names = (
            name for name, dimension in self.space.items() if isinstance(dimension, tuple)
        )
        return compute_json_digest(
            {name: config[name] for name in categorical_names if name not in ("lr", *self.refined)}
        )

    def apply_matched_steps(self, config: Params) -> Params:
        """Return `config` with the FLOP-matched step count instead of `epochs`, if any."""
        if not self.steps or self.get_model_key(config) not in self.steps:
            return config
        other_params = {name: value for name, value in config.items() if name != "epochs"}
        return other_params | {"steps": self.steps[self.get_model_key(config)]}


class Plan(Record):
    """A study's hypothesis and decision rules."""

    baseline: ArmPlan
    idea: ArmPlan
    on: str = Field(default="", description="the ideas that both arms are built on")
    head_to_head: bool = Field(default=False, description="whether the baseline is another idea")
    unmatched: bool = Field(default=False, description="whether that idea lacks a matched baseline")
    arms_digest: str = Field(default="", description="track-independent digest of the code")
    changed_settings: str = Field(default="", description="the options that change a training")
    revisions: Revisions | None = None
    track: str
    model: str
    data: str = Field(description="digest of the data that the arms are scored on")
    table: tuple[str, ...] = Field(default=(), description="notes on how a table was parsed")
    preset: str
    metric: Metric
    tuning_metric: Metric | None = Field(default=None, description="None if same as `metric`")
    secondary: tuple[Metric, ...] = ()
    claims: tuple[Claim, ...] = ()
    looks: tuple[Look, ...] = SEQUENTIAL_LOOKS
    looked_before: bool = Field(
        default=False, description="whether earlier looks require a new look"
    )
    family_size: int = Field(default=1, description="number of studies that share alpha = 0.05")
    require: RequirementName | None = Field(default=None, description="stop once this is decided")
    first_seed: int = 0
    protocol_version: int = Field(default=PROTOCOL_VERSION, description="the rules of judging")
    tuning: Literal["adaptive", "grid", "race"] = "adaptive"
    """The tuner. Only studies of protocol version 1 have "race"."""
    refine: bool = Field(default=True, description="whether unlisted values may be tried")
    min_gate_pairs: int = Field(default=0, description="fewest pairs on which no-harm can pass")
    forecast_seconds: float | None = None
    """The forecast time for `RARE_FAILURE_PAIRS` pairs, if it has selected the first look."""
    fixed_data: bool = False
    salt: str = Field(
        default="", description="cache namespace; set to prevent reuse across studies"
    )
    inputs_digest: str = omit_if_default("")
    """The digest of the files that `--inputs` declares."""

    def get_arm_plan(self, arm: Arm) -> ArmPlan:
        return self.baseline if arm == "baseline" else self.idea

    @property
    def tuning_objective(self) -> Metric:
        return self.tuning_metric or self.metric

    @property
    def shared_param_names(self) -> list[str]:
        """The hyperparameters that both arms have, with the same values."""
        idea_space, baseline_space = self.idea.space, self.baseline.space
        return [
            name for name, dimension in baseline_space.items() if idea_space.get(name) == dimension
        ]

    @property
    def seeds(self) -> range:
        """All confirmation seeds that the study may use."""
        return range(self.first_seed, self.first_seed + self.looks[-1].pairs)

    @property
    def identity(self) -> str:
        """A digest that is equal for studies that test the same hypothesis on the same seeds."""
        excluded_fields: Any = dict.fromkeys(("salt", "preset", "table", "require"), True)
        excluded_fields |= dict.fromkeys(("min_gate_pairs", "forecast_seconds"), True)
        excluded_fields |= dict.fromkeys(("arms_digest", "changed_settings", "revisions"), True)
        excluded_fields |= {arm: {"engine"} for arm in ARMS}
        return compute_json_digest(self.model_dump(mode="json", exclude=excluded_fields))

    @property
    def requires_resume_id(self) -> bool:
        return requires_resume_id(self.preset, self.revisions, self.family_size)

    def get_full_arm_name(self, arm: Arm) -> str:
        """Return the name of the arm, prefixed by the ideas that it is built on."""
        arm_name = self.get_arm_plan(arm).name
        return f"{self.on}+{arm_name}" if self.on and arm_name != self.on else arm_name

    def get_cache_key(self, arm: Arm) -> str:
        """Return the arm's cache key, under which its trainings are stored."""
        qualifiers = [*filter(None, (self.salt, self.inputs_digest))]
        return (
            compute_json_digest(self.get_arm_plan(arm).code, *qualifiers)
            if qualifiers
            else self.get_arm_plan(arm).code
        )

    def create_spec(
        self,
        arm: Arm,
        phase: Phase,
        config: Params,
        seed: int,
        *,
        rival: bool = False,
        may_fail: bool = False,
    ) -> Spec:
        first_seed = FIRST_TUNING_SEED if phase == "tune" else self.first_seed
        return Spec(
            arm,
            self.get_cache_key(arm),
            phase,
            self.get_arm_plan(arm).apply_matched_steps(config),
            seed,
            rival,
            metrics_only=seed >= first_seed + FIRST_PAIRS,
            may_fail=may_fail,
        )


class DryRunEstimate(Record):
    """The estimated cost of a study, from a dry run.

    Each range spans from the least that a verdict needs to the budget or, without one, to the last
    guaranteed look with full tuning.
    """

    plan: Plan
    configs_per_arm: int
    reused: int
    to_train: tuple[int, int]
    seconds: tuple[float, float] | None = Field(description="None for a script that has never run")
    spent: int = Field(description="trainings that the study already has, if it is resumed")
    spent_seconds: float = Field(description="their total duration")
    limits: str
    remarks: tuple[str, ...]
