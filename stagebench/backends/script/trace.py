"""Derive the dependencies of a script's training from the tracer's events."""

import importlib.util
import json
import math
import os
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from stagebench.backends.script.command import Checkout
from stagebench.cache import tracer
from stagebench.cache.dependencies import IGNORED_VARIABLES, DependencyDigester
from stagebench.cache.files import SOURCE_SUFFIXES, compute_file_digest
from stagebench.errors import Failure, FatalStudyError
from stagebench.records.training import Dependencies, Dependency, DependencyKind

MAX_TRACKED_FILES = 2000
"""The file count above which data dependencies are tracked per directory."""
UNTRACEABLE = Dependency("untraceable", "reads of another program")
_FILE_KINDS = ("data", "path")
_SYSTEM_PATHS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/")


@dataclass
class Trace:
    """The files, variables and subprocesses that a script accessed."""

    targets: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The accessed paths or variable names, by event kind."""
    interpreter_directories: set[str] = field(default_factory=set)
    has_untraceable_subprocess: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    """The last value that the script logged to MLflow under each name."""
    first_event_time: float = math.inf

    @classmethod
    def from_file(cls, trace_path: Path) -> "Trace":
        """Parse `trace_path`, which `site/sitecustomize.py` wrote in a command's processes."""
        trace = cls()
        for event_kind, *event_fields in map(json.loads, trace_path.read_text().splitlines()):
            if event_kind == "metric":
                trace.metrics[event_fields[0]] = event_fields[1]
            elif event_kind == "untraceable":
                trace.has_untraceable_subprocess = True
            elif event_kind == "python":
                trace.interpreter_directories |= {f"{prefix}/lib" for prefix in event_fields[1:]}
            else:
                trace.targets[event_kind].add(event_fields[0])
        return trace

    def add_event(self, event: tracer.Event) -> None:
        """Add an event of a function that runs in this process."""
        self.first_event_time = min(self.first_event_time, time.time())
        is_user_stat = event.kind == "stat" and tracer.is_called_by_user_code(event.frame)
        if event.kind in ("read", "write") or is_user_stat:
            self.targets[event.kind].add(os.path.abspath(event.target))  # noqa: PTH100
        elif event.kind == "variable" and tracer.is_called_by_user_code(event.frame):
            self.targets["variable"].add(event.target)
        elif event.kind == "subprocess" and tracer.is_called_by_user_code(event.frame):
            self.has_untraceable_subprocess = True


function_trace = Trace(interpreter_directories={f"{sys.prefix}/lib", f"{sys.base_prefix}/lib"})
"""The trace of all calls in this process, since a function may cache its reads across calls."""


def get_function_dependencies() -> Dependencies:
    trace = function_trace
    read_only_paths = trace.targets["read"] - trace.targets["write"]
    dependencies = {
        *_classify_paths("data", read_only_paths, trace, None),
        *_classify_paths("path", _get_inspected_paths(trace, trace.first_event_time), trace, None),
        *_get_variable_dependencies(trace),
    }
    return _compute_dependency_digests(
        dependencies | ({UNTRACEABLE} if trace.has_untraceable_subprocess else set())
    )


def get_command_dependencies(
    arguments: Sequence[str],
    trace: Trace,
    checkout: Checkout | None,
    start_time: float,
    *,
    is_concurrent: bool,
) -> Dependencies:
    """Return the command's dependencies. `start_time` is a file system timestamp."""
    working_directory = Path(checkout.working_directory if checkout else ".").absolute()
    executable, written_paths = arguments[0], trace.targets["write"]
    executable_path = shutil.which(
        str(working_directory / executable) if os.sep in executable else executable
    )
    short_arguments = (argument for argument in arguments[1:] if len(argument) < 1000)
    argument_paths = {
        str(working_directory / argument.rpartition("=")[2]) for argument in short_arguments
    }
    read_paths = {*filter(os.path.isfile, argument_paths - written_paths), *trace.targets["read"]}
    modified_paths = {
        path
        for path in read_paths
        if _is_modified_since(path, start_time) and not _is_source_file(path)
    }
    data_paths = {*read_paths, executable_path or ""} - modified_paths - written_paths
    dependencies = {
        *_get_variable_dependencies(trace),
        *_classify_paths("data", data_paths, trace, checkout),
        *_classify_paths("path", _get_inspected_paths(trace, start_time), trace, checkout),
        *_classify_paths("directory", trace.targets["list"] - written_paths, trace, checkout),
    }
    is_traced = bool(trace.interpreter_directories)
    is_python = is_traced and Path(executable).name.startswith("python")
    if not is_python:
        dependencies.add(Dependency("environment"))
    if not checkout and (trace.has_untraceable_subprocess or not is_python):
        dependencies.add(Dependency("sources", str(working_directory)))
    if checkout:
        _reject_working_tree_reads(read_paths, checkout)
        if not is_traced or trace.has_untraceable_subprocess:
            dependencies.add(UNTRACEABLE)
    for dependency in dependencies:
        if dependency.kind == "file" and _is_modified_since(dependency.target, start_time):
            raise Failure(f"the {dependency} changed while the study ran.")
    if is_concurrent:
        # Either this training or a concurrent training wrote each of `modified_paths`.
        scratch_paths = (path for path in modified_paths if not path.startswith(_SYSTEM_PATHS))
        dependencies |= {Dependency("scratch file", path) for path in scratch_paths}
    return _compute_dependency_digests(dependencies)


def make_working_tree_error(path: str) -> FatalStudyError:
    return FatalStudyError(
        f"the command read {path} from the working tree, and the checkout's copy differs. "
        "Specify that path relative to the repository"
    )


def _reject_working_tree_reads(read_paths: Iterable[str], checkout: Checkout) -> None:
    """Raise if one of `read_paths` is a working tree file that differs in `checkout`.

    Such a read, through an absolute path, would make both arms use the same file version.
    """
    for path in read_paths:
        checkout_path = Path(checkout.redirect_paths(path))
        if checkout_path != Path(path) and "site-packages" not in path and Path(path).is_file():
            is_tracked = checkout_path.is_file() and not path.endswith(".pyc")
            if is_tracked and compute_file_digest(checkout_path) != compute_file_digest(Path(path)):
                raise make_working_tree_error(path)


def _classify_paths(
    dependency_kind: DependencyKind, paths: Iterable[str], trace: Trace, checkout: Checkout | None
) -> Iterator[Dependency]:
    """Yield a dependency for each path that neither the interpreter nor the checkout covers."""
    covered_prefixes = (
        *_SYSTEM_PATHS,
        *trace.interpreter_directories,
        *([checkout.root] if checkout else []),
    )
    for path in filter(None, paths):
        with suppress(ValueError):
            path = importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
        prefix, site_packages, _ = path.replace("dist-pack", "site-pack").partition("site-packages")
        if site_packages:
            yield Dependency("packages", os.path.realpath(path[: len(prefix + site_packages)]))
        elif not path.startswith(covered_prefixes):
            yield Dependency(
                "file" if dependency_kind == "data" and _is_source_file(path) else dependency_kind,
                path,
            )


def _get_variable_dependencies(trace: Trace) -> set[Dependency]:
    return {Dependency("variable", name) for name in trace.targets["variable"] - IGNORED_VARIABLES}


def _compute_dependency_digests(dependencies: set[Dependency]) -> Dependencies:
    file_dependencies = {
        dependency for dependency in dependencies if dependency.kind in _FILE_KINDS
    }
    if len(file_dependencies) > MAX_TRACKED_FILES:
        directory_dependencies = {
            Dependency("contents", str(Path(dependency.target).parent))
            for dependency in file_dependencies
        }
        dependencies = dependencies - file_dependencies | directory_dependencies
    digester = DependencyDigester()
    return {dependency: digester.compute_digest(dependency) for dependency in dependencies}


def _get_inspected_paths(trace: Trace, start_time: float) -> set[str]:
    """Return the paths whose existence or size the script checked, except its possible outputs."""
    return {
        path
        for path in trace.targets["stat"] - trace.targets["write"] - trace.targets["read"]
        if not (os.path.isdir(path) or _is_modified_since(path, start_time))  # noqa: PTH112
    }


def _is_source_file(path: str) -> bool:
    return Path(path).suffix.lower() in SOURCE_SUFFIXES


def _is_modified_since(path: str, timestamp: float) -> bool:
    try:
        return Path(path).is_file() and Path(path).stat().st_mtime >= timestamp
    except OSError:
        return False
