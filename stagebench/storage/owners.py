"""Identify the process that writes a run, to distinguish abandoned runs from active runs."""

import contextlib
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil

from stagebench.records.base import compute_json_digest


def get_current_owner() -> str:
    return f"{get_machine_id()}-{os.getpid()}-{_get_start_time(psutil.Process())}"


def is_dead(owner: str) -> bool:
    """Return whether `owner` has exited. Return False for an `owner` on another machine."""
    machine_id, pid, start_time = owner.split("-")
    if machine_id != get_machine_id():
        return False
    try:
        process = psutil.Process(int(pid))
        is_pid_reused = abs(_get_start_time(process) - int(start_time)) > 2
        return is_pid_reused or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def make_temporary_directory(parent_directory: Path, prefix: str) -> Iterator[Path]:
    """Yield a temporary directory in `parent_directory`, deleting those of exited processes."""
    for existing_directory in parent_directory.glob(f"{prefix}*+*"):
        with contextlib.suppress(ValueError):
            if is_dead(existing_directory.name.removeprefix(prefix).partition("+")[0]):
                shutil.rmtree(existing_directory, ignore_errors=True)
    prefix = f"{prefix}{get_current_owner()}+"
    with tempfile.TemporaryDirectory(
        "", prefix, parent_directory, ignore_cleanup_errors=True
    ) as temporary_path:
        yield Path(temporary_path).resolve()


def _get_start_time(process: psutil.Process) -> int:
    """Return the start time in seconds after boot, which is unaffected by clock changes."""
    return round(process.create_time() - psutil.boot_time())


@cache
def get_machine_id() -> str:
    """Return a digest of the host name and PID namespace. Containers may share a host name."""
    pid_namespace_inode = 0
    with contextlib.suppress(OSError):
        pid_namespace_inode = os.stat("/proc/self/ns/pid").st_ino  # noqa: PTH116
    return compute_json_digest(socket.gethostname(), pid_namespace_inode)[:12]
