"""The training interface: a study submits specs to a backend and receives results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from stagebench.records.base import (
    ARMS,
    Arm,
    Params,
    Record,
    compute_json_digest,
    format_params,
    to_finite_or_none,
)

Phase = Literal["tune", "confirm"]
Path = Literal["compiled", "stacked", "plain"]
DependencyKind = Literal[
    "variable",
    "variables",
    "environment",
    "file",
    "data",
    "scratch file",
    "path",
    "directory",
    "contents",
    "sources",
    "working directories",
    "package",
    "packages",
    "function",
    "untraceable",
]
"""The dependency types. `cache.dependencies` defines what the digest of each type covers."""


class Dependency(NamedTuple):
    """An input that a training read besides its source, such as ("file", "settings.json")."""

    kind: DependencyKind
    target: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.target}".strip()


Dependencies = dict[Dependency, str]
"""The digest of each dependency's value at the time that the training read it."""


class Engine(Record):
    """The execution path and device of an arm, and the reason for the choice."""

    path: Path
    device: str
    reason: str

    def __str__(self) -> str:
        name = "the eager loop" if self.path == "plain" else f"the JIT ({self.path})"
        return f"{name} on {self.device}: {self.reason}"


@dataclass(frozen=True)
class Spec:
    """The specification of one training.

    `code` is the cache key: it covers everything besides config and seed that determines the
    result.
    """

    arm: Arm
    code: str
    phase: Phase
    config: Params
    seed: int
    rival: bool = False
    """Whether the config is a challenger, not its arm's incumbent."""
    metrics_only: bool = False
    """Whether only the final scores are stored."""
    may_fail: bool = False
    """Whether an error counts as divergence, because the tuner proposed the config."""

    @cached_property
    def key(self) -> str:
        return compute_json_digest(self.code, self.phase, self.config, self.seed)

    @property
    def role(self) -> "Role":
        """The role of this training in the study that requests it."""
        return Role(self.arm, self.phase, self.rival)

    def __str__(self) -> str:
        return format_training_name(self.arm, self.config, self.seed)


class Role(NamedTuple):
    """The role of a training in a study."""

    arm: Arm
    phase: Phase
    rival: bool = False

    def __str__(self) -> str:
        """Return the role's label. The incumbents ("chosen") sort first alphabetically."""
        label = "tuning" if self.phase == "tune" else "rival" if self.rival else "chosen"
        return f"{label} {self.arm}"

    @classmethod
    def parse_link(cls, link: str, phase: Phase) -> "list[Role]":
        """Parse the roles in `link`. A training shared by both arms has two roles."""
        tokens_per_role = (role_label.split() for role_label in link.split(", "))
        return [
            cls(arm, phase, "rival" in tokens)
            for tokens in tokens_per_role
            for arm in ARMS
            if arm in tokens
        ]


def format_training_name(arm: Arm, config: Params, seed: int) -> str:
    return f"{arm} at seed {seed} ({format_params(config)})".removesuffix(" ()")


@dataclass(frozen=True)
class Result:
    """A training's scores by metric: on validation data when tuning, else on test data.

    A non-finite score means that the training diverged.
    """

    scores: Mapping[str, float]
    curves: Mapping[str, Sequence[tuple[int, float]]] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """File contents by name. Empty between processes, which use the training's output directory."""
    path: Path | None = None
    dependencies: Dependencies = field(default_factory=dict, repr=False)
    checksum: str = ""
    """A digest of any outputs besides `scores` that a repeat of the training must reproduce."""
    without_blocks: Mapping[str, Sequence[float]] = field(default_factory=dict, repr=False)
    """The leave-one-block-out values of each score, on fixed test data."""
    extra_metrics: Mapping[str, float] = field(default_factory=dict, compare=False)
    """The additional metrics that a script reported."""
    remark: str = field(default="", compare=False)
    """A message that is shown to the user once per arm."""
    seconds: float = field(default=0, compare=False)
    """The training time. A stack's time is divided among its replicas."""

    def is_reproduced_by(self, repeat_result: "Result") -> bool:
        """Return whether `repeat_result` has the same scores and checksum.

        All non-finite scores compare equal.
        """
        return self.checksum == repeat_result.checksum and all(
            metric_name in self.scores
            and to_finite_or_none(self.scores[metric_name]) == to_finite_or_none(score)
            for metric_name, score in repeat_result.scores.items()
        )


Train = Callable[[Sequence[Spec]], Sequence[Result]]

FAILED_CHECKSUM = "failed"
"""Marks a training that raised an error. It is not reused, since the error may be transient."""
WEIGHTS_FILE_NAME = "weights.safetensors"
