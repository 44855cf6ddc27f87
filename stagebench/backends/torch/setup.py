"""The dataclasses that describe how each arm is trained. The module does not import torch."""

import uuid
from dataclasses import dataclass, field, replace

from stagebench.records.base import Arm, Params, compute_json_digest
from stagebench.records.plan import Claim, Metric, Space
from stagebench.records.source_code import SourceCode
from stagebench.records.training import Dependencies, Engine, Phase

CostlyMetricNames = dict[Phase, tuple[str, ...]]
"""The costly metrics that each phase scores. Tuning computes only the tuning metric."""
JIT_REASON = "it agrees with an eager training at every step"
STEP_OVERHEAD_SECONDS = 1e-4
GPU_CONCURRENT_REPLICAS = 16
"""An estimate of how many replicas a GPU trains in the time that a CPU core trains one."""


@dataclass(frozen=True)
class ArmCode:
    """The code that one arm runs."""

    source_code: SourceCode
    """Excludes the files that only the other arm needs."""
    arm: Arm


@dataclass(frozen=True)
class Declaration:
    """The attributes that the idea's and the track's classes declare."""

    code: dict[Arm, ArmCode]
    track: str
    model: str
    data: str
    simulated: bool
    shared: Space
    arm_spaces: dict[Arm, Space]
    """The hyperparameters that each arm declares itself."""
    learning_rates: dict[Arm, Space]
    """Empty for an arm that uses the track's learning rates."""
    reference: Space
    neutral: Params
    matched: bool
    metric: Metric
    tuning_metric: Metric | None
    secondary: tuple[Metric, ...]
    costly_metric_names: CostlyMetricNames
    claims: tuple[Claim, ...]


@dataclass(frozen=True)
class Check:
    """The result of one check of `stagebench check`."""

    name: str
    passed: bool | None
    """None for an informational line, or a check that does not apply."""
    detail: str


@dataclass(frozen=True)
class Request:
    """The engine and device that the user requests."""

    engine: str = "auto"
    device: str = "auto"
    require_gpu: bool = True
    """Whether a missing GPU `device` is an error. If False, the CPU is the fallback."""
    eager_reason: str = "it was requested"
    session: str = field(default_factory=lambda: uuid.uuid4().hex)
    """A unique ID per command, so that compiled programs are never shared between commands."""


@dataclass(frozen=True)
class ModelSize:
    """The size and step time of the largest model in the preflight."""

    parameter_count: int
    weight_bytes: int
    activation_bytes: int
    """The bytes that autograd saves for one batch."""
    data_bytes: int
    """The bytes of data that a replica does not share with the rest of its stack."""
    steps_per_epoch: int
    step_seconds: float
    """The duration of an eager step on a CPU."""


@dataclass(frozen=True)
class Stacking:
    """The JIT's settings for stacking an arm's trainings."""

    mixes_learning_rates: bool
    """Whether a stack's replicas may differ in `lr`. True if only the optimizer reads `lr`."""
    width: int
    replica_seconds: float
    """The time that each replica adds to a step on a CPU."""

    def get_program_params(self, config: Params) -> Params:
        """Return the values of `config` that a compiled program is specialized on."""
        return {
            parameter_name: parameter_value
            for parameter_name, parameter_value in config.items()
            if parameter_name != "lr" or not self.mixes_learning_rates
        }


@dataclass(frozen=True)
class Setup:
    """The code, engine and device for training one arm."""

    code: ArmCode
    space: Space
    costly_metric_names: CostlyMetricNames
    identity: str
    """A digest of the arm's code and data."""
    engine_digest: str
    dependencies: Dependencies
    size: ModelSize
    scoring_chunk_size: int | None
    """The number of rows per prediction chunk, or None if no split needs chunking."""
    device: str
    stacking: Stacking | None
    """None for the eager loop."""
    reason: str
    """The reason for using the eager loop. Unused if `stacking` is set."""
    session: str
    gpu_candidate: str | None
    """The GPU that `set_up_arm_on_gpu` will test or has selected. None for a CPU-only arm."""

    @property
    def engine(self) -> Engine:
        if self.stacking is None:
            return Engine(path="plain", device=self.device, reason=self.reason)
        is_compiled = self.device == "cpu"
        return Engine(
            path="compiled" if is_compiled else "stacked", device=self.device, reason=JIT_REASON
        )

    @property
    def key(self) -> str:
        """The cache key: a digest of a result's inputs except config, seed and dependencies."""
        jit_mode = self.stacking and self.stacking.mixes_learning_rates
        execution_settings = (
            self.device.partition(":")[0],
            self.costly_metric_names,
            self.scoring_chunk_size,
            jit_mode,
        )
        return compute_json_digest(self.engine_digest, self.identity, execution_settings)

    def get_program_key(self, config: Params) -> str:
        """Return a digest that is equal for the configs that one reference run verifies."""
        assert self.stacking
        return compute_json_digest(
            self.key, self.stacking.get_program_params(config), repr(self.space)
        )

    def to_eager(self, reason: str) -> "Setup":
        return replace(self, stacking=None, reason=reason)

    def estimate_seconds(self, replica_count: int, config: Params) -> float:
        """Estimate one job's duration, for load balancing. Results never depend on the estimate."""
        seconds_per_replica = (
            self.stacking.replica_seconds if self.stacking else self.size.step_seconds
        )
        serial_factor = (
            replica_count if self.device == "cpu" else 1 + replica_count / GPU_CONCURRENT_REPLICAS
        )
        if "epochs" in config:
            step_count = self.size.steps_per_epoch * int(config["epochs"])
        else:
            step_count = int(config["steps"])
        return (STEP_OVERHEAD_SECONDS + serial_factor * seconds_per_replica) * step_count
