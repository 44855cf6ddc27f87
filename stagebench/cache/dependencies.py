"""Digest the current value of a dependency, and detect changes to dependencies."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stagebench.cache import files
from stagebench.errors import Failure, FatalStudyError
from stagebench.records.base import compute_content_digest, compute_json_digest
from stagebench.records.training import Dependencies, Dependency
from stagebench.user_code import is_user_file

IGNORED_VARIABLES = {
    *(
        "PWD",
        "OLDPWD",
        "STAGEBENCH_TRACE",
        "STAGEBENCH_TRACER",
        "SHLVL",
        "_",
        "COLUMNS",
        "LINES",
        "TERM",
    ),
    "CUDA_VISIBLE_DEVICES",  # differs between an arm's CPU and GPU jobs, and between machines
}
MISSING_DIGEST = "missing"


def _copy_environment() -> dict[str, str]:
    return {
        variable_name: variable_value
        for variable_name, variable_value in os.environ.items()
        if variable_name not in IGNORED_VARIABLES
    }


@dataclass(frozen=True)
class DependencyDigester:
    """Computes digests in a worker, from a snapshot of the environment taken on construction."""

    source_directories: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=_copy_environment)

    def compute_digest(self, dependency: Dependency) -> str:
        try:
            return compute_json_digest(dependency.kind, self._read_value(dependency))
        except (OSError, ValueError):
            return MISSING_DIGEST

    def find_changed_dependencies(self, recorded_digests: Dependencies) -> list[Dependency]:
        """Return the dependencies in `recorded_digests` whose value has or may have changed."""
        return [
            dependency
            for dependency, recorded_digest in recorded_digests.items()
            if dependency.kind in ("untraceable", "scratch file")
            or self.compute_digest(dependency) != recorded_digest
        ]

    def _read_value(self, dependency: Dependency) -> object:
        path = Path(dependency.target)
        match dependency.kind:
            case "variable":
                return dependency.target, self.environment.get(dependency.target)
            case "variables":
                return sorted(self.environment)
            case "environment":
                return self.environment
            case "file":  # modifying this file during a study aborts the study
                return compute_content_digest(path) if path.is_file() else None
            case "data":
                return files.compute_file_digest(path)
            case "path":
                return path.stat().st_size if path.is_file() else path.exists()
            case "directory":
                return sorted(
                    child_path.name
                    for child_path in path.iterdir()
                    if not files.is_ignored_name(child_path.name)
                )
            case "contents":
                return _digest_files(path, recursive=False, is_included=lambda _: True)
            case "sources":
                return _digest_files(path, recursive=True, is_included=_is_source_or_settings)
            case "working directories":
                return [str(Path.cwd()), *self.source_directories]
            case "package":
                return _digest_package(dependency.target)
            case "packages":
                return sorted(metadata.name for metadata in path.glob("*-info"))
        return None


class DependencyMonitor:
    """Stops a study in which an arm's trainings find different values of one dependency."""

    def __init__(self) -> None:
        self._first_digests: dict[str, Dependencies] = defaultdict(dict)
        self._rewrite_counts: Counter[Dependency] = Counter()

    def check_dependencies(
        self, cache_key: str, dependencies: Dependencies, worker_count: int
    ) -> None:
        """Compare `dependencies` with those seen so far under the cache key `cache_key`."""
        for dependency, digest in dependencies.items():
            if dependency.kind == "scratch file":
                self._count_rewrite(dependency, worker_count)
            has_changed = self._first_digests[cache_key].setdefault(dependency, digest) != digest
            # Other dependency kinds may change: a training may write to a listed directory.
            if has_changed and dependency.kind in ("file", "variable", "variables"):
                raise Failure(f"the {dependency} changed while the study ran.")

    def _count_rewrite(self, dependency: Dependency, worker_count: int) -> None:
        """Count a rewrite of `dependency`, and raise if the count exceeds `worker_count`.

        Each worker's first training may write a cache file; further writes indicate mutable state.
        """
        self._rewrite_counts[dependency] += 1
        if self._rewrite_counts[dependency] > worker_count:
            raise FatalStudyError(
                f"every training writes the {dependency} and reads it back, so concurrent "
                "trainings would overwrite each other's results. Include {seed} and each "
                "hyperparameter in the file name, or pass --workers 1"
            )


def _is_source_or_settings(file: Path) -> bool:
    return file.suffix.lower() in files.SOURCE_SUFFIXES | files.SETTINGS_SUFFIXES


def _digest_files(
    directory: Path, *, recursive: bool, is_included: Callable[[Path], bool]
) -> object:
    paths = filter(is_included, files.walk_files(directory, recursive=recursive))
    return [(str(path), files.compute_file_digest(path)) for path in paths]


def _digest_package(package_name: str) -> object:
    """Digest the code of `package_name`, since a reinstalled package may have the same version."""
    module_spec = next(
        filter(None, (finder.find_spec(package_name, None) for finder in sys.meta_path)), None
    )
    if module_spec is None:
        return package_name
    paths = [Path(module_spec.origin)] if module_spec.origin and module_spec.has_location else []
    # For a package in a user's directory, each imported file is a separate dependency.
    for directory in module_spec.submodule_search_locations or ():
        if not is_user_file(directory):
            paths += sorted(Path(directory).rglob("*.py")) + sorted(Path(directory).rglob("*.so"))
    return package_name, [compute_content_digest(path) for path in paths if path.is_file()]
