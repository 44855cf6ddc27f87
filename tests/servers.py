"""Helpers that start and stop test servers on 127.0.0.1."""

import contextlib
import sys

import psutil

from support import find_free_port, is_port_listening, wait_until

DASK = [sys.executable, "-m", "dask"]
DASK_LOCAL_OPTIONS = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]


def kill_process_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for tree_process in [process, *process.children(recursive=True)]:
            tree_process.kill()


def start_dask_cluster(launch_process, worker_count):
    """Start a Dask cluster, and return the scheduler address and the worker processes."""
    port = find_free_port()
    address = f"tcp://127.0.0.1:{port}"
    launch_process(*DASK, "scheduler", f"--port={port}", *DASK_LOCAL_OPTIONS)
    wait_until(lambda: is_port_listening(port))
    worker_command = *DASK, "worker", address, "--no-nanny", "--nthreads=1", *DASK_LOCAL_OPTIONS
    return address, [launch_process(*worker_command) for _ in range(worker_count)]
