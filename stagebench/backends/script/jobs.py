"""The script backend's jobs."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stagebench.backends.artifacts import save_artifacts
from stagebench.backends.script.runner import Settings, run_training
from stagebench.cache.dependencies import DependencyDigester
from stagebench.execution.base import Job, WorkerEnvironment
from stagebench.idea.module_state import ModuleOverrides
from stagebench.records.training import Dependencies, Dependency, Result, Spec


def make_worker_environment(worker_count: int | None) -> WorkerEnvironment:
    """Return the environment of script workers.

    A script selects its own device, and with one worker it may use every core.
    """
    return WorkerEnvironment(__name__, single_threaded=worker_count != 1, gpus_visible=True)


@dataclass(frozen=True)
class ScriptJob(Job[Result]):
    pickled_script: bytes
    overrides: ModuleOverrides
    spec: Spec
    settings: Settings

    def run(self, output_directory: Path | None) -> Result:
        self.overrides.apply_once()
        script = pickle.loads(self.pickled_script)
        return save_artifacts(
            self.spec, run_training(script, self.spec, self.settings), output_directory
        )


@dataclass(frozen=True)
class FindChangesJob(Job[list[list[Dependency]]]):
    """A job that finds changed dependencies in a worker, whose environment a command inherits."""

    stored_dependencies: Sequence[Dependencies]
    code_dependencies: Dependencies
    """The current digests of the dependencies that only the driver can compute."""

    def run(self, output_directory: Path | None) -> list[list[Dependency]]:
        digester, current_digests = DependencyDigester(), self.code_dependencies
        return [
            [
                dependency
                for dependency in current_digests
                if stored_digests.get(dependency) != current_digests[dependency]
            ]
            + digester.find_changed_dependencies(
                {
                    dependency: stored_digest
                    for dependency, stored_digest in stored_digests.items()
                    if dependency not in current_digests
                }
            )
            for stored_digests in self.stored_dependencies
        ]
