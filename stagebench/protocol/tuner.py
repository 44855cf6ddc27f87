"""The base class of tuners, which tune both arms on validation scores and on the same seeds."""

import itertools
from abc import ABC, abstractmethod

from stagebench.protocol.arm_search import ArmSearch
from stagebench.protocol.ask_tell import Procedure
from stagebench.protocol.budget import TrainingBudget
from stagebench.protocol.confirmation import Confirmation
from stagebench.records.base import ARMS, Arm
from stagebench.records.log import ComparisonSet, EvaluatedConfig
from stagebench.records.plan import Look, Plan
from stagebench.records.training import Spec


class Tuner(ABC):
    """Selects the configs that each look tests. An arm with a single config is not tuned."""

    def __init__(self, plan: Plan, budget: TrainingBudget) -> None:
        self._plan, self._budget = plan, budget
        self._all_searches = {arm: ArmSearch(plan, arm) for arm in ARMS}
        self._searches = {
            arm: search for arm, search in self._all_searches.items() if search.space.axes
        }
        """The searches of the arms that have more than one config."""

    @property
    def tried_configs(self) -> dict[Arm, list[EvaluatedConfig]]:
        """Each arm's finished trials. An untuned arm has one entry, without seeds."""
        return {
            arm: list(search.trials)
            or [EvaluatedConfig(config=search.space.complete_config({}), seeds=0)]
            for arm, search in self._all_searches.items()
        }

    @abstractmethod
    def start_initial_trials(self) -> list[Spec]:
        """Start the trials that depend on no result, and return their trainings."""

    @abstractmethod
    def count_confirmation_trainings(self, look: Look) -> int:
        """Return the number of trainings that `look` needs to be certain of an interval."""

    @abstractmethod
    def select_configs(
        self, look: Look, previous_confirmation: Confirmation | None
    ) -> Procedure[ComparisonSet]:
        """Tune for `look`, and return the configs to test, which the budget must allow."""

    def restore_trials(self, trials: dict[Arm, list[EvaluatedConfig]]) -> Procedure[None]:
        """Load the `trials` of a study that is resumed."""
        for arm, search in self._searches.items():
            for trial in trials[arm]:
                search.ask(trial.first_seed, trial.seeds, trial.config)
        yield from self._finish_running_trials()

    def _list_running_specs(self) -> list[Spec]:
        """Return the running trials' trainings, alternating between the arms."""
        arm_specs = [search.list_running_specs() for search in self._searches.values()]
        return [spec for specs in itertools.zip_longest(*arm_specs) for spec in specs if spec]

    def _finish_running_trials(self) -> Procedure[None]:
        if specs := self._list_running_specs():
            results = yield specs
            for arm, search in self._searches.items():
                search.tell(
                    [result for spec, result in zip(specs, results, strict=True) if spec.arm == arm]
                )
