"""Report each file, directory, environment variable and subprocess that this process uses.

A user's command loads this file by its path, in any Python from 3.8, so the module imports only
the standard library. Accesses from C extensions are not traced; revalidation detects their effects.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, update_wrapper
from types import FrameType
from typing import Any, NamedTuple

WRITE_FLAGS = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_CREAT
"""The `os.open` flags of a write. Excludes `O_RDWR`, which `numpy.memmap` uses for its input."""
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep  # noqa: PTH120


class Event(NamedTuple):
    """One access, reported before it executes."""

    kind: str
    """read, write, create, stat, list, variable, variables, subprocess or a custom event kind."""
    target: str
    """The path, the variable's name or the program."""
    frame: FrameType | None
    """The innermost frame outside this module."""
    environment: Any = None
    """The environment passed to a subprocess, or None if the environment is inherited."""


_listeners: list[Callable[[Event], None]] = []
_thread_state = threading.local()


class _TracedEnvironment(type(os.environ)):  # type: ignore[misc]
    def __getitem__(self, variable_name: Any) -> Any:
        emit_event("variable", variable_name)
        return super().__getitem__(variable_name)

    def __iter__(self) -> Any:
        emit_event("variables", "")
        return super().__iter__()


class _TracedStat:
    """Wraps `os.stat`, which has no audit event. A function would bind as a method in `pathlib`."""

    def __init__(self) -> None:
        self._stat = os.stat
        update_wrapper(self, os.stat)
        # `shutil` tests for membership in the `os.supports_*` sets.
        for capability_set in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if os.stat in capability_set:
                capability_set.add(self)

    def __call__(self, path: Any, **kwargs: Any) -> os.stat_result:
        emit_event("stat", path)
        return self._stat(path, **kwargs)


_traced_stat = _TracedStat()


def start_tracing(listener: Callable[[Event], None]) -> None:
    """Send every thread's events to `listener`, instead of any earlier listener."""
    _install_audit_hook()
    _listeners.append(listener)
    os.environ.__class__ = os.environb.__class__ = _TracedEnvironment
    os.stat = _traced_stat


@contextmanager
def trace_events(listener: Callable[[Event], None]) -> Iterator[None]:
    """Send every thread's events to `listener` until the block ends."""
    environment_class, original_stat = os.environ.__class__, os.stat
    start_tracing(listener)
    try:
        yield
    finally:
        _listeners.pop()
        os.stat = original_stat
        os.environ.__class__ = os.environb.__class__ = environment_class  # type: ignore[assignment]


@contextmanager
def pause_tracing() -> Iterator[None]:
    """Suppress this thread's events until the block ends."""
    was_paused = getattr(_thread_state, "is_paused", False)
    _thread_state.is_paused = True
    try:
        yield
    finally:
        _thread_state.is_paused = was_paused


def emit_event(kind: str, target: Any, environment: Any = None) -> None:
    """Report an event. A `target` that is not a path or name, such as a descriptor, is ignored."""
    if not _listeners or getattr(_thread_state, "is_paused", False):
        return
    if isinstance(target, (str, bytes, os.PathLike)):
        # Frame 1 is a wrapper or the audit hook, and frame 2 made the access.
        event = Event(kind, os.fsdecode(target), sys._getframe(1).f_back, environment)
        with pause_tracing():
            _listeners[-1](event)


def is_called_by_user_code(frame: Any) -> bool:
    """Return whether the first caller outside the standard library is not an installed package."""
    while frame and frame.f_back and _is_standard_library(frame.f_code.co_filename):
        frame = frame.f_back
    return bool(frame) and "-packages" not in str(frame.f_globals.get("__file__"))


def _is_standard_library(file_name: str) -> bool:
    return file_name.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in file_name


@lru_cache(maxsize=1)
def _install_audit_hook() -> None:
    """Install the audit hook once, since Python cannot remove an audit hook."""

    def handle_audit_event(event_name: str, arguments: tuple[Any, ...]) -> None:
        if event_name == "open":
            emit_event("write" if arguments[2] & WRITE_FLAGS else "read", arguments[0])
        elif event_name in ("os.listdir", "os.scandir"):
            emit_event("list", "." if arguments[0] is None else arguments[0])
        elif event_name in ("subprocess.Popen", "os.exec"):
            emit_event("subprocess", arguments[0], arguments[-1])
        elif event_name == "os.system":
            emit_event("subprocess", "sh")
        elif event_name in ("os.mkdir", "os.rename"):
            emit_event("create", arguments[1] if event_name == "os.rename" else arguments[0])

    sys.addaudithook(handle_audit_event)
