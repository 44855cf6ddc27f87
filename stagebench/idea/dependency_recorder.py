"""Record the dependencies of an idea's or a track's code in one job, from tracer events."""

import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from stagebench.cache import tracer
from stagebench.cache.dependencies import DependencyDigester
from stagebench.errors import FatalStudyError
from stagebench.idea.sandbox import Sandbox
from stagebench.records.base import compute_content_digest
from stagebench.records.training import Dependencies, Dependency, DependencyKind
from stagebench.user_code import is_user_file

PACKAGES_IN_KEY = {"stagebench", "torch", "numpy", "llvmlite"}
"""The packages whose versions are part of every training's cache key."""
_CODE_LOADER_MODULES = (
    "importlib._bootstrap",
    "importlib.metadata",
    "linecache",
    "zipimport",
    "_frozen_importlib",
)
_SYSTEM_PATHS = ("/proc/", "/sys/", "/dev/")
_PATH_KINDS: dict[str, DependencyKind] = {"read": "file", "stat": "path", "list": "directory"}
_SUBPROCESS_OUTPUT = Dependency("untraceable", "output of a command")

_process_dependencies: set[Dependency] = set()
"""Dependencies read by packages, which persist across jobs and may cache the values."""
_active_recorders: list["DependencyRecorder"] = []


class DependencyRecorder:
    """The dependencies of one job."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._digester = DependencyDigester(sandbox.directories)
        self._dependencies: Dependencies = {}
        self._written_paths: dict[str, str | None] = {}
        """Maps each written path to the digest of its contents, or None if unknown."""
        self.ignored_modules = set(sys.modules)

    @contextmanager
    def record_dependencies(self) -> Iterator[None]:
        with tracer.trace_events(self._handle_event), _trace_torch_save():
            _active_recorders.append(self)
            self.add_dependencies(_process_dependencies)
            try:
                yield
            finally:
                _active_recorders.pop()
                self._add_new_packages()

    def get_dependencies(self) -> Dependencies:
        """Return the recorded dependencies, excluding the files that the job wrote."""
        self._add_new_packages()
        self.add_dependencies(_get_package_dependencies(self._sandbox.imported_names))
        paths_by_dependency = {
            dependency: _make_absolute_path(dependency.target)
            for dependency in self._dependencies
            if dependency.kind in _PATH_KINDS.values()
        }
        output_dependencies = {
            dependency
            for dependency, path in paths_by_dependency.items()
            if path in self._written_paths
        }
        # Relative paths would resolve to different files in another directory.
        if any(
            is_user_file(paths_by_dependency[dependency])
            for dependency in paths_by_dependency.keys() - output_dependencies
        ):
            self.add_dependencies([Dependency("working directories")])
        return {
            dependency: digest
            for dependency, digest in self._dependencies.items()
            if dependency not in output_dependencies
        }

    def find_changed_dependencies(self, recorded_dependencies: Dependencies) -> list[Dependency]:
        with tracer.pause_tracing():
            return self._digester.find_changed_dependencies(recorded_dependencies)

    def add_dependencies(self, dependencies: Iterable[Dependency]) -> None:
        with tracer.pause_tracing():
            for dependency in set(dependencies) - self._dependencies.keys():
                # An imported package is unaffected by later changes to its files.
                is_loaded = dependency.kind == "package" and dependency.target in sys.modules
                compute_digest = (
                    _digest_loaded_package if is_loaded else self._digester.compute_digest
                )
                self._dependencies[dependency] = compute_digest(dependency)

    def _handle_event(self, event: tracer.Event) -> None:
        if event.kind in ("write", "create", "saved"):
            self._record_write(event.target, is_complete=event.kind == "saved")
        elif event.kind in _PATH_KINDS and _make_absolute_path(event.target) in self._written_paths:
            self._require_not_overwritten(event)
        elif event.kind == "subprocess":
            self._record_read(_SUBPROCESS_OUTPUT, event.frame)
        elif event.kind == "variable":
            self._record_read(Dependency("variable", event.target), event.frame)
        elif event.kind == "variables":
            self._record_read(Dependency("variables", "that are set"), event.frame)
        elif not event.target.startswith(_SYSTEM_PATHS):
            self._record_read(Dependency(_PATH_KINDS[event.kind], event.target), event.frame)

    def _record_read(self, dependency: Dependency, frame: FrameType | None) -> None:
        """Record `dependency` for this job, for the process or not at all, based on `frame`."""
        while frame and _get_package_name(frame) in sys.stdlib_module_names:
            if str(frame.f_globals.get("__name__")).startswith(_CODE_LOADER_MODULES):
                if dependency.kind == "file" and (
                    source_path := _find_user_source(dependency.target)
                ):
                    _process_dependencies.add(Dependency("file", source_path))
                    self.add_dependencies([Dependency("file", source_path)])
                return
            frame = frame.f_back
        if frame is None:
            return
        if dependency == _SUBPROCESS_OUTPUT and not is_user_file(frame.f_code.co_filename):
            return  # packages run programs to query the system
        if _get_package_name(frame) in PACKAGES_IN_KEY:
            # NumPy and torch open files for their callers. All their other reads are internal.
            if not (
                dependency.kind == "file" and is_user_file(_make_absolute_path(dependency.target))
            ):
                return
        elif not isinstance(frame.f_globals.get("__loader__"), Sandbox):
            _process_dependencies.add(dependency)
        self.add_dependencies([dependency])

    def _record_write(self, path: str, *, is_complete: bool) -> None:
        written_digest = _digest_if_file(path) if is_complete else None
        self._written_paths[_make_absolute_path(path)] = written_digest
        _process_dependencies.difference_update({("file", path), ("path", path)})

    def _require_not_overwritten(self, event: tracer.Event) -> None:
        written_digest = self._written_paths[_make_absolute_path(event.target)]
        if event.kind == "read" and written_digest not in (None, _digest_if_file(event.target)):
            raise FatalStudyError(
                f"{event.target} was overwritten by another training, which runs concurrently. "
                "Keep the weights in memory with copy.deepcopy, or in a directory from "
                "tempfile.mkdtemp"
            )

    def _add_new_packages(self) -> None:
        new_module_names = sys.modules.keys() - self.ignored_modules
        package_dependencies = _get_package_dependencies(new_module_names)
        package_dependencies -= _get_package_dependencies(self._sandbox.module_names)
        _process_dependencies.update(package_dependencies)
        self.add_dependencies(package_dependencies)


def get_active_recorder() -> DependencyRecorder | None:
    return _active_recorders[-1] if _active_recorders else None


@contextmanager
def suspend_dependency_recording() -> Iterator[None]:
    """Suspend recording of reads and imports, for stagebench's internal work within a job."""
    module_count = len(sys.modules)
    with tracer.pause_tracing():
        yield
    if recorder := get_active_recorder():
        recorder.ignored_modules.update(list(sys.modules)[module_count:])


@contextmanager
def _trace_torch_save() -> Iterator[None]:
    """Wrap `torch.save`, for which Python raises no audit event."""
    original_save = torch.save

    def trace_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        original_save(obj, f, *args, **kwargs)
        tracer.emit_event("saved", f)

    torch.save = trace_save
    try:
        yield
    finally:
        torch.save = original_save


@cache
def _digest_loaded_package(dependency: Dependency) -> str:
    return DependencyDigester().compute_digest(dependency)


def _get_package_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _get_package_dependencies(module_names: Iterable[str]) -> set[Dependency]:
    package_names = {module_name.partition(".")[0] for module_name in module_names}
    return {
        Dependency("package", package_name)
        for package_name in package_names - PACKAGES_IN_KEY - sys.stdlib_module_names
    }


def _make_absolute_path(path: str) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (`resolve` would access the disk)


def _find_user_source(path: str) -> str | None:
    if path.endswith(".pyc") and "__pycache__" in path:
        path = importlib.util.source_from_cache(path)
    return path if path.endswith(".py") and is_user_file(_make_absolute_path(path)) else None


def _digest_if_file(path: str) -> str | None:
    return compute_content_digest(Path(path)) if Path(path).is_file() else None
