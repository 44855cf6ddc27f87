"""The study log. Judging needs only the log, the plan and the trainings' runs."""

from typing import Literal

from pydantic import Field

from stagebench.records.base import Arm, Params, Record, get_other_arm, omit_if_default
from stagebench.records.comparison import Regret
from stagebench.records.plan import FIRST_TUNING_SEED

StopReason = Literal[
    "decided",
    "settled",
    "identical",
    "rows",
    "repeats",
    "edge",
    "last look",
    "max seeds",
    "time",
    "budget",
]


class Stop(Record):
    """The reason that a study took no further look."""

    reason: StopReason
    next_pairs: int | None = Field(description="pair count of the next look, if there was one")
    next_seconds: float | None = Field(default=None, description="estimated time of that look")

    @property
    def is_resumable(self) -> bool:
        return self.reason in ("max seeds", "time", "budget")


class EvaluatedConfig(Record):
    """One tuning trial: a config, evaluated on consecutive seeds. Trials may repeat a config."""

    config: Params
    seeds: int = Field(description="number of tuning seeds evaluated")
    first_seed: int = omit_if_default(FIRST_TUNING_SEED)

    @property
    def seed_range(self) -> range:
        return range(self.first_seed, self.first_seed + self.seeds)


class TuningScale(Record):
    """The scale of the validation losses, which relates their units to those of the test scores."""

    noise_sd: float
    magnitude: float = Field(description="absolute loss of the incumbents")


class ConfigPair(Record):
    """A challenger config of one arm, and the other arm's config that it is compared with."""

    arm: Arm
    config: Params
    against: Params

    @property
    def configs(self) -> dict[Arm, Params]:
        return {self.arm: self.config, get_other_arm(self.arm): self.against}


class ComparisonSet(Record):
    """The configs that one look may test, and the incumbents' regrets in validation loss."""

    leaders: dict[Arm, Params]
    rivals: list[ConfigPair] = []
    regrets: dict[Arm, Regret] = omit_if_default({})
    tuning_scale: TuningScale | None = omit_if_default(None)


class BudgetLedger(Record):
    """The part of a study's use of `--budget` that its trainings' runs do not record."""

    limit: int
    start_time_ms: int = Field(description="trainings that ended earlier are free")
    revalidation_count: int = 0
    valid_generations: list[str] = Field(default=[], description="those revalidated at `limit`")
    charged_keys: list[str] = Field(default=[], description="trainings from before `limit` was set")


class Cost(Record):
    """The trainings and time that one command used for a study."""

    trained: int
    reused: int
    revalidated: int | None = omit_if_default(None)
    """The number of trainings repeated to verify stored results. None before format 4."""
    seconds: float


class Compute(Record):
    """The computational cost of one training."""

    parameters: int
    flops: int = Field(description="FLOPs of matrix products and convolutions, excluding scoring")
    flops_per_step: int
    steps: int
    epochs: int


class Mechanism(Record):
    """The results of `measure` for each seed's model, and the errors that `check` returned."""

    baseline: list[dict[str, float | None]] = []
    idea: list[dict[str, float | None]] = []
    untrained: list[dict[str, float | None]] = []
    checks: dict[str, float | None] = {}
    failures: list[str] = Field(default=[], description="one message per model with an error")


class Provenance(Record):
    """The provenance of a study: its command, package versions and commit."""

    command: str
    versions: dict[str, str]
    git_commit: str | None


class UnfinishedStudy(Record):
    """A study that has no verdict yet."""

    study_id: str
    idea: str
    title: str
    track: str
    state: Literal["running", "stopped", "failed"]
    progress: str = Field(description="the outcome of the last look, if any")
    error: str
    command: str = Field(description="the command that resumes the study")
    folder: str = Field(description="the working directory of the command")

    @property
    def error_summary(self) -> str:
        """The first and last lines of the error."""
        error_lines = self.error.splitlines()
        return " ".join(dict.fromkeys(line.strip() for line in error_lines[:1] + error_lines[-1:]))


class StudyLog(Record):
    """The log that is written when a study ends, before it is judged."""

    tried: dict[Arm, list[EvaluatedConfig]]
    lineups: list[ComparisonSet] = Field(description="one per look")
    stop: Stop | None = Field(description="format 1 recorded neither this nor the lineups")
    mechanism: Mechanism
    compute: dict[Arm, Compute] = Field(default={}, description="cost of each incumbent")
    cost: Cost
    nondeterministic_arms: list[Arm] = []
    constant_score: float | None = omit_if_default(None)
    """The mean test score of a constant prediction, if the backend can compute it."""
    origin: Provenance
    earlier: list[str] = Field(description="the evidence digests of the idea's earlier studies")
