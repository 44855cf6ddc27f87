"""A study's report. docs/reference.md describes it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field

from stagebench.records.base import ARMS, Arm, Record, compute_json_digest, omit_if_default
from stagebench.records.comparison import Comparison, Interval, PracticalVerdict
from stagebench.records.log import Compute, Cost, Stop
from stagebench.records.plan import FIRST_PAIRS, Metric, RequirementName, Revisions
from stagebench.records.secrets import mask_secrets
from stagebench.records.training import Engine

Curves = dict[str, list[tuple[int, float | None]]]


class Finding(Record):
    """A problem that the audit detected in a study."""

    code: str
    message: str


class SweepPoint(Record):
    """A config that was evaluated in tuning, and its mean validation score."""

    cfg: dict[str, Any]
    mean: float | None = Field(description="None if a seed diverged, or if no seed was run")
    seeds: int | None = omit_if_default(None)


class Scores(Record):
    """One arm's test scores.

    `mean` and `std` cover the seeds that did not diverge; `std` divides by their count.
    """

    mean: float | None
    std: float | None
    per_seed: list[float | None]
    n: int


class ArmTuningResult(Record):
    """One arm's sweep and its best config."""

    best_cfg: dict[str, Any]
    sweep: list[SweepPoint]


class BaselineBlock(ArmTuningResult):
    """The baseline's tuning and test scores."""

    full: Scores


class IdeaBlock(Scores, ArmTuningResult):
    """The idea's tuning and test scores."""


class CheckedClaim(Record):
    """A claim, and the value that was measured for it."""

    claim: str
    kind: Literal["evidence", "math check"]
    value: float | None
    at_least: float | None
    at_most: float | None
    holds: bool | None = Field(description="None if the interval spans a threshold")
    ci: Interval | None = omit_if_default(None)
    """The one-sided 95% bounds of `value`."""


class Signature(Record):
    """The mechanism results. Extra fields are the medians of the idea's measurements."""

    model_config = ConfigDict(extra="allow")

    confirmed: bool | None = None
    claims: list[CheckedClaim] = []
    baseline_observed: dict[str, float | None] = {}


class Notes(Record):
    """Protocol metadata. Extra fields are the hyperparameters not swept, such as `epochs`."""

    model_config = ConfigDict(extra="allow")

    idea: str
    baseline: str = "baseline"
    on: str = omit_if_default("")
    head_to_head: bool = omit_if_default(False)
    unmatched: bool = omit_if_default(False)
    arms_digest: str = omit_if_default("")
    changed_settings: str = omit_if_default("")
    family_size: int = omit_if_default(1)
    preset: str
    metric: Metric
    tuning_metric: Metric | None = omit_if_default(None)
    data: str
    table: tuple[str, ...] = omit_if_default(())
    seeds: list[int]
    tuning_seeds: list[int] = []
    protocol_version: int = omit_if_default(1)
    listed_only: bool = omit_if_default(False)
    """Whether tuning was confined to listed values that it would otherwise have refined."""
    constant_score: float | None = omit_if_default(None)
    earlier_attempts: int = 0
    looked_before: bool = omit_if_default(False)
    imported: bool = False
    versions: dict[str, str] = {}
    git_commit: str | None = None
    git: Revisions | None = omit_if_default(None)

    @property
    def tuning_objective(self) -> Metric:
        return self.tuning_metric or self.metric


class BenchReport(Record):
    """The evidence: both arms' sweeps and scores, and their comparison."""

    bench_version: int = 1
    track: str
    model: str
    metric_direction: str
    n_seeds: int
    baseline: BaselineBlock
    idea: IdeaBlock
    comparison: Comparison
    secondary: dict[str, Comparison] = {}
    mechanism_signature: Signature
    protocol_notes: Notes
    engine: dict[Arm, Engine] = omit_if_default({})
    compute: dict[Arm, Compute] = omit_if_default({})
    stop: Stop | None = omit_if_default(None)

    @property
    def stopped_early(self) -> bool:
        """Whether a decision skipped the remaining looks, which tends to inflate the effect."""
        if self.stop is None:  # in format 1, the last look was at FIRST_PAIRS
            last_look = self.comparison.looks[-1]
            return last_look.alpha < 0.05 and last_look.pairs < FIRST_PAIRS
        return self.stop.reason in ("decided", "settled") and self.stop.next_pairs is not None

    @property
    def evidence(self) -> str:
        """A digest that is equal for studies with identical scores."""
        notes, scores = self.protocol_notes, [self.get_arm_scores(arm).per_seed for arm in ARMS]
        return compute_json_digest(notes.idea, self.track, notes.seeds, scores)

    @property
    def identity(self) -> str:
        """A digest that is equal for a study and its reruns: same scores, arms and test."""
        notes, ci_level = self.protocol_notes, self.comparison.ci_level
        configs = [self.get_config(arm) for arm in ARMS]
        return compute_json_digest(
            self.evidence, notes.baseline, notes.metric.model_dump(), configs, ci_level
        )

    def get_tuning_result(self, arm: Arm) -> ArmTuningResult:
        return self.baseline if arm == "baseline" else self.idea

    def get_config(self, arm: Arm) -> dict[str, Any]:
        """Return the incumbent config of `arm`, including the hyperparameters not swept."""
        return {**(self.protocol_notes.model_extra or {}), **self.get_tuning_result(arm).best_cfg}

    def select_swept_params(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return `config` without the hyperparameters that were constant in the study."""
        return {
            name: value
            for name, value in config.items()
            if name not in (self.protocol_notes.model_extra or {})
        }

    def get_arm_scores(self, arm: Arm) -> Scores:
        return self.baseline.full if arm == "baseline" else self.idea


class Requirement(Record):
    """The `--require` condition, and whether it was met."""

    name: RequirementName
    met: bool
    min_pairs: int = omit_if_default(0)
    """The pair count that the requirement needs, if the study stopped short of it."""


class Report(Record):
    """A study's verdict and its supporting evidence."""

    study_id: str
    worked: bool
    confidence: None = None
    verdict: str
    metrics: dict[str, Any]
    how_to_run: Annotated[str, AfterValidator(mask_secrets)]
    files: list[str]
    limitations: str
    bench_report: BenchReport
    system_verdict: Literal["worked", "partial", "failed"]
    practical_verdict: PracticalVerdict
    mechanism_ok: Literal[0, 1] | None
    system_judged: bool = True
    audit: list[Finding]
    cost: Cost
    requirement: Requirement | None = omit_if_default(None)
    q_value: float | None = omit_if_default(None)
    """Set when the report is read, because it depends on the registry's other studies."""

    def with_q_value(self, q_values: Mapping[str, float]) -> Self:
        return self.model_copy(update={"q_value": q_values.get(self.study_id)})

    @property
    def notes(self) -> Notes:
        return self.bench_report.protocol_notes

    @property
    def unit_digest(self) -> str:
        """A digest that is equal for effects that can share a plot axis.

        The raw scores of two scripts may have different units.
        """
        metric = self.notes.metric
        is_unit_unknown = metric.scale == "raw" and self.notes.preset in ("versus", "imported")
        return compute_json_digest(metric.name, metric.scale, is_unit_unknown and self.notes.data)

    @property
    def comparison(self) -> Comparison:
        return self.bench_report.comparison
