"""The fork server's process: `fork_server_main.py IMPORT_PATH MODULE SOCKET`.

The script is run by path, because stagebench is importable only once `sys.path` is set. The server
never runs a job, so it remains fork-safe: if torch has an accelerator, one backward pass starts
autograd's device threads, and backward then fails in every process that is forked afterwards.
"""

import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

START = b"+"
"""Fork a worker. The request carries the descriptor of the worker's socket."""
STOP = b"-"
"""Kill every worker, and then send an acknowledgement."""
REOPEN = b">"
"""Serve another executor. The request carries that executor's stderr and working directory."""


def main(import_path: str, module_name: str, socket_descriptor: str) -> None:
    sys.path[:] = import_path.split(os.pathsep)
    gc.disable()  # imports allocate many objects and no garbage
    if module_name:
        importlib.import_module(module_name)
    gc.freeze()
    gc.enable()
    with suppress(OSError):
        _serve_requests(socket.socket(fileno=int(socket_descriptor)))
    os.killpg(os.getpid(), signal.SIGKILL)


def _serve_requests(request_socket: socket.socket) -> None:
    """Serve requests until `request_socket` closes, which happens when the parent exits."""
    change_times = _get_code_change_times()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that a dead worker leaves no zombie
    while True:
        request, descriptors, _, _ = socket.recv_fds(request_socket, 1, 2)
        if not request:
            return
        if request == START and os.fork() == 0:
            request_socket.close()
            _run_worker(*descriptors)
        if request == STOP:
            _kill_workers()
            request_socket.send(STOP)
        if request == REOPEN:
            _attach_to_executor(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        if request == REOPEN and _get_code_change_times() != change_times:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.execv(sys.executable, sys.orig_argv)  # the next request stays in the socket


def _get_code_change_times() -> dict[str, int]:
    """Return the ctime of each imported file, and of each directory of installed packages."""
    module_files = [vars(module).get("__file__") for module in list(sys.modules.values()) if module]
    package_directories = (path for path in sys.path if path.endswith("-packages"))
    change_times = {}
    for path in (*filter(None, module_files), *package_directories):
        with suppress(OSError):
            change_times[path] = Path(path).stat().st_ctime_ns
    return change_times


def _kill_workers() -> None:
    """Kill the workers and their children. The server temporarily exits their process group."""
    os.setpgid(0, os.getpgid(os.getppid()))
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(os.getpid(), signal.SIGKILL)
    os.setpgid(0, 0)


def _attach_to_executor(stderr_descriptor: int, directory_descriptor: int) -> None:
    os.dup2(stderr_descriptor, 1)
    os.dup2(stderr_descriptor, 2)
    os.fchdir(directory_descriptor)
    importlib.invalidate_caches()


def _run_worker(socket_descriptor: int) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.set_inheritable(socket_descriptor, False)
        os.nice(3)  # lower the priority, so that the driver's writer thread is not starved
        _serve_jobs(Connection(socket_descriptor))
    finally:
        os._exit(1)


def _serve_jobs(connection: Connection) -> None:
    """Reply to each job with its result, its error, and whether this process may be reused."""
    # Otherwise a child would keep the socket open after this worker exits.
    os.register_at_fork(after_in_child=connection.close)
    while True:
        request = connection.recv_bytes()
        try:
            job, output_directory = pickle.loads(request)
            reply = pickle.dumps((job.run(output_directory), None, not job.has_leaked_state()))
        except Exception as error:
            error.add_note(f"In the worker:\n{traceback.format_exc()}")
            reply = pickle.dumps((None, error, False))
        sys.stdout.flush()
        connection.send_bytes(reply)


if __name__ == "__main__":
    main(*sys.argv[1:])
