"""The process state in which user code runs, which is the same for every job."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from stagebench.backends.torch import state_leaks
from stagebench.backends.torch.setup import ArmCode
from stagebench.errors import BadInput, Failure, JitUnsupportedError, OverriddenHookError
from stagebench.idea.data import is_bundled_track
from stagebench.idea.dependency_recorder import DependencyRecorder, get_active_recorder
from stagebench.idea.loader import LoadedIdea
from stagebench.records.source_code import SourceCode
from stagebench.records.training import Dependencies
from stagebench.user_code import describe_error

_job_lock = threading.RLock()  # random streams and imports are global to a process


@contextmanager
def open_job_context(code: SourceCode | ArmCode) -> Iterator[LoadedIdea]:
    """Reimport `code`, as a new process would, and record its dependencies."""
    loaded_idea = LoadedIdea(code.source_code if isinstance(code, ArmCode) else code)
    with (
        _job_lock,
        np.errstate(all="ignore"),
        warnings.catch_warnings(),
        _preserve_settings(),
        loaded_idea.sandbox.activate_imports(),
        DependencyRecorder(loaded_idea.sandbox).record_dependencies(),
    ):
        warnings.filterwarnings("ignore", "There is a performance drop")
        torch.set_num_threads(1)
        with state_leaks.load_and_track_leaks(loaded_idea):
            yield loaded_idea


@contextmanager
def translate_errors(
    error_class: type[Exception], task_description: object = None
) -> Iterator[None]:
    """Re-raise errors in user code as `error_class`, with the line and `task_description`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        is_stagebench_error = isinstance(error, BadInput | Failure | JitUnsupportedError)
        if isinstance(error, OverriddenHookError) or (
            is_stagebench_error and task_description is None
        ):
            raise
        message = str(error) if is_stagebench_error else describe_error(error)
        raise error_class(
            message if task_description is None else f"the {task_description} failed: {message}"
        ) from error


def get_job_dependencies(loaded_idea: LoadedIdea) -> Dependencies:
    """Return the dependencies that the job has recorded so far within `open_job_context`."""
    recorder = get_active_recorder()
    assert recorder
    return (
        {}
        if is_bundled_track(loaded_idea.track) and not loaded_idea.sandbox.modules
        else recorder.get_dependencies()
    )


@contextmanager
def _preserve_settings() -> Iterator[None]:
    """Enable gradients, and restore the default dtype and `os.environ` on exit."""
    original_environment, original_dtype = dict(os.environ), torch.get_default_dtype()
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(original_dtype)
        for variable_name in os.environ.keys() - original_environment.keys():
            del os.environ[variable_name]
        os.environ.update(
            {
                variable_name: original_value
                for variable_name, original_value in original_environment.items()
                if os.environ.get(variable_name) != original_value
            }
        )
