"""The state of a running study: the plan and the trainings used so far."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from stagebench.backends.base import Backend
from stagebench.records.base import ARMS, Arm
from stagebench.records.plan import Plan
from stagebench.records.training import Spec
from stagebench.storage.studies import Study
from stagebench.study.budget_tracker import BudgetTracker


@dataclass
class StudyState:
    """The mutable state of one study, including its use of the training cache."""

    plan: Plan
    backend: Backend
    label: str
    study: Future[Study]
    """The study's MLflow run: a future, since store creation overlaps with the first jobs."""
    resumed_id: str | None = None
    budget_tracker: BudgetTracker = field(default_factory=lambda: BudgetTracker(None))
    has_stored_verdict: bool = False
    probe_keys: dict[tuple[str, str], str] = field(default_factory=dict)
    """The key of the training that revalidates each generation for this study."""
    unaffordable_generations: set[tuple[str, str]] = field(default_factory=set)
    """The generations that are not reused, because the budget does not allow revalidation."""
    worker_share: int = 1
    priority: int = 1
    """The priority of the study's training jobs. Other jobs have priority 0, and so run first."""
    trained_keys: set[str] = field(default_factory=set)
    revalidation_count: int = 0
    nondeterministic_arms: set[Arm] = field(default_factory=set)
    used_specs: dict[Arm, dict[str, Spec]] = field(
        default_factory=lambda: {arm: {} for arm in ARMS}
    )
    """The specs whose results the study has received, by arm and key."""

    @property
    def used_keys(self) -> set[str]:
        return set().union(*self.used_specs.values())
