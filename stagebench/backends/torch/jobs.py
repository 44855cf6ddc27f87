"""The torch backend's jobs. Only `run` may import torch, as the driver imports this module."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from stagebench.backends.artifacts import save_artifacts
from stagebench.backends.torch.setup import (
    ArmCode,
    Check,
    CostlyMetricNames,
    Declaration,
    Request,
    Setup,
)
from stagebench.execution.base import Job, ResourceRequest, WorkerEnvironment
from stagebench.records.base import Arm, Params
from stagebench.records.log import Compute
from stagebench.records.plan import Space
from stagebench.records.source_code import SourceCode
from stagebench.records.training import Dependencies, Dependency, Result, Spec

T = TypeVar("T")
WORKER_ENVIRONMENT = WorkerEnvironment(preload="stagebench.backends.torch.operations")


class _TorchJob(Job[T]):
    """A job that shares a process only with jobs that import the same user files."""

    @abstractmethod
    def get_source_code(self) -> SourceCode: ...

    @property
    def isolation_key(self) -> Hashable:
        return tuple(source.folder + source.digest for source in self.get_source_code().sources)

    def has_leaked_state(self) -> bool:
        from stagebench.backends.torch import state_leaks

        return state_leaks.has_leaks()


@dataclass(frozen=True)
class _StudyJob(_TorchJob[T]):
    """A job on the code of both arms."""

    source_code: SourceCode

    def get_source_code(self) -> SourceCode:
        return self.source_code


@dataclass(frozen=True)
class _ArmJob(_TorchJob[T]):
    """A job on the code of one arm."""

    code: ArmCode

    def get_source_code(self) -> SourceCode:
        return self.code.source_code


@dataclass(frozen=True)
class _SetupJob(_TorchJob[T]):
    """A job on an arm's device."""

    setup: Setup

    def get_source_code(self) -> SourceCode:
        return self.setup.code.source_code

    @property
    def resources(self) -> ResourceRequest:
        return ResourceRequest(gpu_count=int(self.setup.gpu_candidate is not None))


@dataclass(frozen=True)
class DeclareJob(_StudyJob[Declaration]):
    def run(self, output_directory: Path | None) -> Declaration:
        from stagebench.backends.torch import operations

        return operations.build_declaration(self.source_code)


@dataclass(frozen=True)
class CheckJob(_StudyJob[list[Check]]):
    declaration: Declaration
    spaces: Mapping[Arm, Space]

    def run(self, output_directory: Path | None) -> list[Check]:
        from stagebench.backends.torch import conformance

        return conformance.run_checks(self.source_code, self.declaration, self.spaces)


@dataclass(frozen=True)
class MechanismPreflightJob(_StudyJob[tuple[list[Arm], dict[str, float]]]):
    configs: Mapping[Arm, Params]

    def run(self, output_directory: Path | None) -> tuple[list[Arm], dict[str, float]]:
        from stagebench.backends.torch import operations

        return operations.run_mechanism_preflight(self.source_code, self.configs)


@dataclass(frozen=True)
class MeasureJob(_StudyJob[list[dict[str, float] | str]]):
    idea_config: Params
    models: Sequence[tuple[Spec, bytes | None]]

    def run(self, output_directory: Path | None) -> list[dict[str, float] | str]:
        from stagebench.backends.torch import operations

        return operations.measure_stored_models(self.source_code, self.idea_config, self.models)


@dataclass(frozen=True)
class PreflightJob(_ArmJob[Setup]):
    space: Space
    costly_metric_names: CostlyMetricNames
    request: Request

    def run(self, output_directory: Path | None) -> Setup:
        from stagebench.backends.torch import operations

        return operations.set_up_arm(self.code, self.space, self.costly_metric_names, self.request)


@dataclass(frozen=True)
class CountFlopsJob(_ArmJob[Compute]):
    config: Params

    def run(self, output_directory: Path | None) -> Compute:
        from stagebench.backends.torch import operations

        return operations.count_flops(self.code, self.config)


@dataclass(frozen=True)
class ConstantScoreJob(_ArmJob[float | None]):
    config: Params
    seeds: Sequence[int]
    metric_name: str

    def run(self, output_directory: Path | None) -> float | None:
        from stagebench.backends.torch import operations

        return operations.score_constant_prediction(
            self.code, self.config, self.seeds, self.metric_name
        )


@dataclass(frozen=True)
class FindChangesJob(_ArmJob[list[list[Dependency]]]):
    dependency_records: Sequence[Dependencies]

    def run(self, output_directory: Path | None) -> list[list[Dependency]]:
        from stagebench.backends.torch import operations

        return operations.find_changed_dependencies(self.code, self.dependency_records)


@dataclass(frozen=True)
class GpuPreflightJob(_SetupJob[Setup]):
    request: Request

    def run(self, output_directory: Path | None) -> Setup:
        from stagebench.backends.torch import operations

        return operations.set_up_arm_on_gpu(self.setup, self.request)


@dataclass(frozen=True)
class ReferenceJob(_SetupJob[Dependencies]):
    config: Params

    def run(self, output_directory: Path | None) -> Dependencies:
        from stagebench.backends.torch import operations

        return operations.verify_against_reference(self.setup, self.config)


@dataclass(frozen=True)
class TrainJob(_SetupJob[list[Result]]):
    specs: Sequence[Spec]

    def run(self, output_directory: Path | None) -> list[Result]:
        from stagebench.backends.torch import operations

        spec_result_pairs = zip(
            self.specs, operations.train_specs(self.setup, self.specs), strict=True
        )
        return [
            save_artifacts(spec, result, output_directory) for spec, result in spec_result_pairs
        ]
