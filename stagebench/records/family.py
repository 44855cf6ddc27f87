"""Records of a family: several studies that test one hypothesis together."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from stagebench.records.base import Record, omit_if_default
from stagebench.records.comparison import Interval, PracticalVerdict
from stagebench.records.report import Report, Requirement
from stagebench.records.secrets import mask_secrets

FamilyKind = Literal["suite", "ladder", "ablation"]
FamilyVerdict = PracticalVerdict | Literal["mixed"]
Direction = Literal["grows", "shrinks", "holds", "undecided"]
PartVerdict = Literal["needed", "idle", "harmful", "undecided"]


class FamilyPlan(Record):
    """The specification of a family, fixed before any of its studies runs."""

    kind: FamilyKind
    idea: str
    varies: str = Field(description="track, a hyperparameter's name, or part")
    labels: tuple[str, ...] = Field(description="the value of `varies` in each study")
    how_to_run: Annotated[str, AfterValidator(mask_secrets)]


class Trend(Record):
    """The last study's effect minus the first study's, on the test's scale."""

    change: float
    ci: Interval
    direction: Direction


class FamilyReport(FamilyPlan):
    """A family's verdict, with its studies' reports."""

    family_id: str
    practical_verdict: FamilyVerdict
    verdict: str
    trend: Trend | None = omit_if_default(None)
    parts: dict[str, PartVerdict] = omit_if_default({})
    requirement: Requirement | None = omit_if_default(None)
    studies: list[Report]

    @property
    def headline(self) -> str:
        return f"{self.idea}, {self.kind}: {self.practical_verdict}"
