"""Trace a user's command. Any Python interpreter imports this module at process startup.

The module appends the tracer's events and the MLflow metrics to TRACE_PATH as JSON lines, and
redirects imports from the user's working tree (such as an editable install) to the checkout.
"""

from __future__ import annotations

import json
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

TRACE_PATH, TRACER_PATH, WORKING_TREE, CHECKOUT_ROOT = (
    os.environ.get(f"STAGEBENCH_{name}", "") for name in ("TRACE", "TRACER", "TREE", "CHECKOUT")
)
SITE_DIRECTORY = os.path.dirname(__file__)  # noqa: PTH120


class TraceWriter:
    """A tracer listener that appends each distinct event to the trace file."""

    def __init__(self, tracer: Any) -> None:
        self._tracer = tracer
        self._written_lines: set[str] = set()
        self._environment_copy_site: object = None

    def __call__(self, event: Any) -> None:
        if event.kind == "subprocess":
            if not is_traceable_subprocess(event):
                self.write_event_once("untraceable")
        elif event.kind == "variables":
            self._environment_copy_site = get_call_site(event.frame)
        elif event.kind == "variable":
            # Ignore variable reads that are part of copying os.environ, as for a child process.
            if get_call_site(event.frame) != self._environment_copy_site:
                self.write_event_once("variable", event.target)
        elif event.kind in ("read", "write") or is_user_listing(event) or self._is_user_stat(event):
            path = os.path.abspath(event.target)  # noqa: PTH100
            if path != TRACE_PATH:
                self.write_event_once(event.kind, path)

    def _is_user_stat(self, event: Any) -> bool:
        return bool(event.kind == "stat" and self._tracer.is_called_by_user_code(event.frame))

    def write_event_once(self, *event_fields: object) -> None:
        line = json.dumps(event_fields)
        if line not in self._written_lines:
            self._written_lines.add(line)
            append_to_trace(*event_fields)


def append_to_trace(*event_fields: object) -> None:
    file_descriptor = os.open(TRACE_PATH, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(file_descriptor, f"{json.dumps(event_fields)}\n".encode())
    os.close(file_descriptor)


def is_user_listing(event: Any) -> bool:
    return bool(event.kind == "list" and "importlib" not in event.frame.f_code.co_filename)


def is_traceable_subprocess(event: Any) -> bool:
    """Return whether `event` starts a traced Python process, or is a library's system query."""
    program_name = os.path.basename(event.target)  # noqa: PTH119
    if program_name.startswith("python"):
        environment = event.environment or os.environ
        has_site_directory = SITE_DIRECTORY in str(environment.get("PYTHONPATH"))
        return has_site_directory and bool(environment.get("STAGEBENCH_TRACE"))
    caller_filename = skip_frames(event.frame, ("os", "subprocess")).f_code.co_filename
    standard_library_prefixes = sys.base_prefix + os.sep + "lib", "<frozen"
    is_library = "-packages" in caller_filename or caller_filename.startswith(
        standard_library_prefixes
    )
    return is_library or program_name in ("git", "nvidia-smi")


def get_call_site(frame: Any) -> tuple[int, int]:
    frame = skip_frames(frame, ("os", "collections.abc"))
    return id(frame), frame.f_lasti


def skip_frames(frame: Any, module_names: tuple[str, ...]) -> Any:
    while frame.f_back and frame.f_globals.get("__name__") in module_names:
        frame = frame.f_back
    return frame


def redirect_to_checkout(path: str) -> str:
    is_installed = path.startswith((sys.prefix + os.sep, sys.base_prefix + os.sep))
    is_in_tree = (
        WORKING_TREE
        and (path + os.sep).startswith(WORKING_TREE + os.sep)
        and "site-packages" not in path
    )
    return CHECKOUT_ROOT + path[len(WORKING_TREE) :] if is_in_tree and not is_installed else path


class RedirectingFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not WORKING_TREE and name != "mlflow.tracking.client":
            return None
        finders = (
            finder
            for finder in sys.meta_path
            if finder is not self and hasattr(finder, "find_spec")
        )
        spec = next(
            filter(None, (finder.find_spec(name, path, target) for finder in finders)), None
        )
        if spec and name == "mlflow.tracking.client":
            trace_mlflow_metrics(spec.loader)
        if spec and spec.origin and (origin := redirect_to_checkout(spec.origin)) != spec.origin:
            if not os.path.exists(origin):  # noqa: PTH110
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            return spec_from_file_location(name, origin)
        return spec


def trace_mlflow_metrics(loader: Any) -> None:
    """Wrap `MlflowClient.log_metric` and `log_batch`, which receive every logged metric."""
    execute_module = loader.exec_module

    def execute_and_patch_module(module: Any) -> None:
        execute_module(module)
        client_class = module.MlflowClient
        log_metric, log_batch = client_class.log_metric, client_class.log_batch

        def trace_metric(
            self: Any, run_id: str, key: str, value: Any, *args: Any, **kwargs: Any
        ) -> Any:
            return_value = log_metric(self, run_id, key, value, *args, **kwargs)
            append_to_trace("metric", key, float(value))
            return return_value

        def trace_batch(
            self: Any, run_id: str, metrics: Any = (), *args: Any, **kwargs: Any
        ) -> Any:
            return_value = log_batch(self, run_id, metrics, *args, **kwargs)
            for metric in metrics:
                append_to_trace("metric", metric.key, float(metric.value))
            return return_value

        client_class.log_metric, client_class.log_batch = trace_metric, trace_batch

    loader.exec_module = execute_and_patch_module


def load_module_from_spec(spec: Any) -> Any:
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main() -> None:
    sys.path[:] = [redirect_to_checkout(path) for path in sys.path if path != SITE_DIRECTORY]
    if os.path.exists(TRACE_PATH):  # noqa: PTH110 (a process may outlive its training)
        append_to_trace("python", sys.version, sys.prefix, sys.base_prefix)
        tracer = load_module_from_spec(spec_from_file_location("stagebench_tracer", TRACER_PATH))
        sys.meta_path.insert(0, RedirectingFinder())
        tracer.start_tracing(TraceWriter(tracer))
    shadowed_spec = PathFinder.find_spec("sitecustomize")  # the module that this file shadows
    if shadowed_spec and shadowed_spec.loader:
        load_module_from_spec(shadowed_spec)


if __name__ == "sitecustomize":
    main()
