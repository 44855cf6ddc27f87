"""Detect reads of working tree files with inotify, for any access path and any language."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

IN_ACCESS = 0x1
"""The inotify event mask for a read."""


@contextmanager
def monitor_reads(watched_files: Sequence[str]) -> Iterator[list[str]]:
    """Yield a list that, on exit, holds the first of `watched_files` that any process read.

    The list is always empty on platforms other than Linux.
    """
    read_files: list[str] = []
    libc = ctypes.CDLL(None)
    should_watch = watched_files and sys.platform == "linux"
    inotify_fd = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if should_watch else -1
    if inotify_fd < 0:
        yield read_files
        return
    try:
        file_by_watch = {
            libc.inotify_add_watch(inotify_fd, os.fsencode(file), IN_ACCESS): file
            for file in watched_files
        }
        yield read_files
        with suppress(BlockingIOError):  # no event is queued
            watch_descriptor, event_mask = struct.unpack_from("iI", os.read(inotify_fd, 4096))
            read_files += [file_by_watch[watch_descriptor]] if event_mask & IN_ACCESS else []
    finally:
        os.close(inotify_fd)
