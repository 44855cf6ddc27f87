"""The interface between a study and the backend that trains its two arms."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

from stagebench.errors import BadInput, Failure
from stagebench.execution.job_queue import JobQueue
from stagebench.options import Options
from stagebench.protocol.confirmation import Confirmation
from stagebench.records.base import ARMS, Arm, Params
from stagebench.records.log import Compute, Mechanism
from stagebench.records.plan import Plan
from stagebench.records.source_code import SourceCode
from stagebench.records.training import FAILED_CHECKSUM, Dependencies, Dependency, Result, Spec

LoadWeights = Callable[[Spec], bytes | None]


class Backend(ABC):
    """The base class that trains the arms of one study. Only `prepare` and `train` are required.

    Methods run on the controller's event loop and must not block or run user code. A method
    submits such work to `self.jobs` and awaits the result.
    """

    source_code: SourceCode | None = None
    """The source code that is stored with the study for `reproduce`."""
    may_write_to_store = False
    """Whether a training may log to the store, which must then exist before training starts."""

    def __init__(self, jobs: JobQueue, options: Options) -> None:
        self.jobs, self.options = jobs, options

    @abstractmethod
    async def prepare(self) -> Plan:
        """Validate the arms, and return a plan with the arm names, spaces, cache keys and metric.

        `options.space` must be applied. The planner adds the protocol's fields.
        """

    @abstractmethod
    async def train(self, specs: Sequence[Spec], output_directory: Path | None) -> Sequence[Result]:
        """Train `specs`, which is one group from `partition`, and return the results.

        Artifacts go to `output_directory / spec.key`, unless `output_directory` is None.
        Raises `CacheKeyChangedError` if all results under the arm's current cache key are invalid.
        """

    async def train_or_diverge(
        self, plan: Plan, specs: Sequence[Spec], output_directory: Path | None
    ) -> Sequence[Result]:
        """Call `train`. If it fails for configs that may fail, return diverged results."""
        try:
            return await self.train(specs, output_directory)
        except Failure as error:
            if not all(spec.may_fail for spec in specs):
                raise
            error_lines = str(error).splitlines()
            error_summary = " ".join(dict.fromkeys([error_lines[0], error_lines[-1].strip()]))
        metrics = plan.tuning_objective, plan.metric, *plan.secondary
        result = Result(
            {metric.name: math.nan for metric in metrics},
            checksum=FAILED_CHECKSUM,
            remark=f"a value that tuning proposed is infeasible: {error_summary}",
        )
        return [result] * len(specs)

    async def get_hyperparameter_names(self) -> set[str]:
        """Return the hyperparameter names that `--space` and `--across` accept."""
        return set(self.options.space)

    def get_code_identity(self, plan: Plan) -> SourceCode | Sequence[str]:
        """Return the code that identifies the hypothesis, regardless of the arms' names."""
        return self.source_code or [plan.get_arm_plan(arm).code for arm in ARMS]

    def partition(self, specs: Sequence[Spec], worker_count: int) -> list[Sequence[Spec]]:
        """Divide `specs` into groups of one arm that each train as one job, in submission order."""
        return [[spec] for spec in specs]

    def estimate_seconds(self, specs: Sequence[Spec]) -> float | None:
        """Return the estimated seconds for one worker to train the group `specs`, or None."""
        return None

    def estimate_total_seconds(self, specs: Sequence[Spec]) -> float | None:
        """Return the estimated seconds for one worker to train unpartitioned `specs`, or None."""
        group_seconds = [self.estimate_seconds(group) for group in self.partition(specs, 1)]
        return None if None in group_seconds else sum(filter(None, group_seconds))

    def get_preflight_dependencies(self, arm: Arm) -> Dependencies:
        """Return the dependencies that the code of `arm` read in `prepare`."""
        return {}

    async def find_changed_dependencies(
        self, arm: Arm, stored_dependencies: Sequence[Dependencies]
    ) -> list[list[Dependency]]:
        """Return the changed dependencies of each training in `stored_dependencies`."""
        return [list(dependencies) for dependencies in stored_dependencies]

    def replace_cache_key(self, plan: Plan, arm: Arm, reason: str) -> Plan:
        """Return the plan with which to restart after `CacheKeyChangedError`."""
        raise NotImplementedError

    def restore_cache_keys(self, plan: Plan, earlier_plan: Plan) -> Plan:
        """Return `plan` with the replaced cache keys of `earlier_plan`, from the same study."""
        return plan

    async def count_flops(self, arm: Arm, config: Params) -> Compute:
        raise BadInput(f"--match flops cannot count the FLOPs of the {arm}'s trainings")

    async def measure_incumbents(
        self, plan: Plan, confirmation: Confirmation, load_weights: LoadWeights
    ) -> tuple[Mechanism, dict[Arm, Compute]]:
        """Return the measurements of the incumbents' models, and their computational cost."""
        return Mechanism(), {}

    async def score_constant_prediction(
        self, plan: Plan, confirmation: Confirmation
    ) -> float | None:
        """Return the test score of the best constant prediction, or None if it is unknown."""
        return None
