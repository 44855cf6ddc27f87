"""Run one training with a user's function or command, in a worker process."""

import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from stagebench.backends.script import metric_parser
from stagebench.backends.script.command import Command
from stagebench.backends.script.read_monitor import monitor_reads
from stagebench.backends.script.trace import (
    Trace,
    function_trace,
    get_command_dependencies,
    get_function_dependencies,
    make_working_tree_error,
)
from stagebench.cache import tracer
from stagebench.errors import Failure, make_unknown_name_error
from stagebench.records.base import compute_json_digest
from stagebench.records.secrets import is_secret_name, mask_secrets
from stagebench.records.training import Result, Spec
from stagebench.storage.address import build_sqlite_uri

MAX_STORED_BYTES, MAX_PARSED_BYTES = 2**20, 2**24
"""Limits on the tail of a command's output that is stored and parsed."""
MAX_EXTRA_METRICS = 100
MAX_ATTEMPTS = 3
_EXAMPLE_SCORES = '{"validation": 0.91, "test": 0.9}'
Function = Callable[[Any, int], Any]
Script = Function | Command


@dataclass(frozen=True)
class Settings:
    """The options for running a script and parsing its scores."""

    metric: str
    timeout: float | None
    validation: str | None = None
    test: str | None = None
    """The metric names of the two scores, if they differ from "validation" and "test"."""
    is_sequential: bool = False
    """Whether one training runs at a time."""


class AttributeDict(dict[str, Any]):
    """A config that supports both `config["lr"]` and `config.lr`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(str(make_unknown_name_error("hyperparameter", name, self)))
        return self[name]


def run_training(script: Script, spec: Spec, settings: Settings) -> Result:
    """Run `script` for `spec` and return its result.

    Secrets in the command or the environment are masked in the result and in any Failure.
    """
    command_texts = [script.text] if isinstance(script, Command) else []
    start_time = time.monotonic()
    try:
        if isinstance(script, Command):
            training_result = _run_isolated_command(script, spec, settings)
        else:
            with tracer.trace_events(function_trace.add_event):
                return_value = _call_function(script, spec, settings.timeout)
            training_result = replace(
                _parse_result(return_value, spec, settings),
                dependencies=get_function_dependencies(),
            )
    except Failure as error:
        raise Failure(mask_secrets(str(error), command_texts)) from None
    masked_files = {
        name: mask_secrets(content.decode(), command_texts).encode()
        for name, content in training_result.files.items()
    }
    duration_seconds = training_result.seconds or time.monotonic() - start_time
    # Omit the test score from a tuning run, to prevent leakage into config selection.
    excluded_name = (settings.test or "test") if spec.phase == "tune" else None
    extra_metrics = [
        (name, metric_value)
        for name, metric_value in training_result.extra_metrics.items()
        if name != excluded_name and not is_secret_name(name)
    ]
    stored_metrics = dict(extra_metrics[-MAX_EXTRA_METRICS:]) | {
        "duration_seconds": duration_seconds
    }
    return replace(
        training_result,
        files={} if spec.metrics_only else masked_files,
        remark=mask_secrets(training_result.remark, command_texts),
        extra_metrics=stored_metrics,
        seconds=duration_seconds,
    )


def _parse_result(scores: Any, spec: Spec, settings: Settings) -> Result:
    """Build a Result from a (validation, test) pair or a mapping of scores."""
    extra_metrics = {}
    is_tuning = spec.phase == "tune"
    try:
        if isinstance(scores, Mapping):
            validation_name = settings.validation or ("val" if "val" in scores else "validation")
            score = float(scores[validation_name if is_tuning else settings.test or "test"])
            unused_split_score = scores.get(
                settings.test or "test" if is_tuning else validation_name
            )
            extra_metrics = {
                str(metric_name): float(metric_value)
                for metric_name, metric_value in scores.items()
                if isinstance(metric_value, int | float)
            }
        else:
            validation_score, test_score = map(float, scores)
            score, unused_split_score = (
                (validation_score, test_score) if is_tuning else (test_score, validation_score)
            )
    except (KeyError, TypeError, ValueError):
        raise Failure(
            f"the {spec} must output two scores, as in {_EXAMPLE_SCORES}, or the metrics named by "
            f"--validation and --test, got {scores!r:.300}"
        ) from None
    return Result(
        {settings.metric: score},
        extra_metrics=extra_metrics,
        checksum=_compute_score_checksum(unused_split_score),
    )


def _compute_score_checksum(unused_split_score: Any) -> str:
    """Return a digest of `unused_split_score` for revalidation, or "" if not numeric."""
    with suppress(TypeError, ValueError):
        return compute_json_digest(repr(float(unused_split_score)))
    return ""


def _read_unused_split_score(
    spec: Spec, settings: Settings, output: str, trace: Trace
) -> float | None:
    if metric_name := settings.test if spec.phase == "tune" else settings.validation:
        with suppress(Failure):
            return metric_parser.parse_last_value(metric_name, output, trace.metrics)[0]
    return None


def _call_function(training_function: Function, spec: Spec, timeout: float | None) -> Any:
    def raise_timeout(*_: object) -> None:
        raise TimeoutError(f"the function exceeded the timeout of {timeout:g} s")

    uses_timer = timeout is not None and threading.current_thread() is threading.main_thread()
    if uses_timer and timeout:
        signal.signal(signal.SIGALRM, raise_timeout)
        signal.setitimer(signal.ITIMER_REAL, timeout)
    try:
        return training_function(AttributeDict(spec.config), spec.seed)
    except (Exception, SystemExit) as error:
        # Pickling removes the file name from a code object, but `f_globals` retains __file__.
        user_frames = [
            traceback.FrameSummary(
                frame.f_globals.get("__file__", "?"), line_number, frame.f_code.co_name
            )
            for frame, line_number in traceback.walk_tb(error.__traceback__)
        ][1:]
        traceback_lines = [
            *traceback.format_list(user_frames[:3]),
            *traceback.format_exception_only(error),
        ]
        raise Failure(f"the {spec} failed:\n{''.join(traceback_lines).rstrip()}") from error
    finally:
        if uses_timer:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _run_isolated_command(command: Command, spec: Spec, settings: Settings) -> Result:
    """Run `command`, and raise if `checkout.differing_files` are read during every attempt.

    An unrelated process, such as an editor, may read those files too, so up to MAX_ATTEMPTS
    attempts are made.
    """
    for _ in range(MAX_ATTEMPTS):
        with monitor_reads(
            command.checkout.differing_files if command.checkout else ()
        ) as read_files:
            training_result = _run_command(command, spec, settings)
        if not read_files:
            return training_result
    raise make_working_tree_error(read_files[0])


def _run_command(command: Command, spec: Spec, settings: Settings) -> Result:
    arguments = command.build_arguments(spec)
    with tempfile.TemporaryDirectory() as scratch_path:
        scratch_directory = Path(scratch_path)
        (scratch_directory / "trace").touch()
        start_mtime = (scratch_directory / "trace").stat().st_mtime
        start_time = time.monotonic()
        failure_reason = _run_subprocess(arguments, command, scratch_directory, settings)
        duration_seconds = time.monotonic() - start_time
        stdout, stderr = (
            _read_tail(scratch_directory / stream_name) for stream_name in ("stdout", "stderr")
        )
        trace = Trace.from_file(scratch_directory / "trace")
    if failure_reason:
        last_lines = (stderr or stdout).splitlines()[-15:]
        raise Failure(
            "\n".join([f"the {spec} {failure_reason}: {shlex.join(arguments)}", *last_lines])
        )
    if score_name := settings.validation if spec.phase == "tune" else settings.test:
        try:
            score, score_source = metric_parser.parse_last_value(score_name, stdout, trace.metrics)
            training_result = Result(
                {settings.metric: score},
                checksum=_compute_score_checksum(
                    _read_unused_split_score(spec, settings, stdout, trace)
                ),
                remark=f"its {score_name} is read from {score_source}",
            )
        except Failure as error:
            raise Failure(f"the {spec} output no score: {error}") from None
    else:
        training_result = _parse_result(
            metric_parser.parse_last_score_object(stdout), spec, settings
        )
    stdout, stderr = stdout[-MAX_STORED_BYTES:], stderr[-MAX_STORED_BYTES:]
    trace.targets["read"] = {
        path for path in trace.targets["read"] if not path.startswith(scratch_path)
    }
    return replace(
        training_result,
        files={"stdout.txt": stdout.encode(), "stderr.txt": stderr.encode()},
        dependencies=get_command_dependencies(
            arguments,
            trace,
            command.checkout,
            start_mtime,
            is_concurrent=not settings.is_sequential,
        ),
        extra_metrics=trace.metrics | metric_parser.parse_named_numbers(f"{stderr}\n{stdout}"),
        seconds=duration_seconds,
    )


def _run_subprocess(
    arguments: list[str], command: Command, scratch_directory: Path, settings: Settings
) -> str | None:
    """Run `arguments` as a subprocess. Return the reason for failure, or None on success."""
    environment = dict(os.environ)
    checkout = command.checkout
    if checkout:
        variable_names = (name for name in environment if name != "MLFLOW_TRACKING_URI")
        environment |= {name: checkout.redirect_paths(environment[name]) for name in variable_names}
    if settings.test:  # preserve the order of writes to stdout and stderr
        environment["PYTHONUNBUFFERED"] = "1"
    import_paths = [str(Path(__file__).with_name("site")), environment.get("PYTHONPATH", "")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, import_paths))
    environment["STAGEBENCH_TRACER"] = tracer.__file__
    environment["STAGEBENCH_TRACE"] = str(scratch_directory / "trace")
    if checkout:
        environment |= {"STAGEBENCH_TREE": checkout.tree, "STAGEBENCH_CHECKOUT": checkout.root}
        environment["PWD"] = checkout.working_directory
    if checkout or settings.test:  # avoid concurrent writes to MLflow's default database
        environment.setdefault(
            "MLFLOW_TRACKING_URI", build_sqlite_uri(scratch_directory / "mlflow.db")
        )
    with (
        (scratch_directory / "stdout").open("wb") as stdout,
        (scratch_directory / "stderr").open("wb") as stderr,
    ):
        try:
            process = subprocess.Popen(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stdout if settings.test else stderr,
                env=environment,
                cwd=checkout.working_directory if checkout else None,
            )
            exit_code = process.wait(settings.timeout)
            return f"exited with {exit_code}" if exit_code else None
        except OSError as error:
            return f"could not start: {error}"
        except subprocess.TimeoutExpired:
            root_process = psutil.Process(process.pid)
            for tree_process in (*root_process.children(recursive=True), root_process):
                with suppress(psutil.NoSuchProcess):
                    tree_process.kill()
            process.wait()
            return f"exceeded the timeout of {settings.timeout:g} s"


def _read_tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - MAX_PARSED_BYTES))
        return file.read().decode(errors="replace")
