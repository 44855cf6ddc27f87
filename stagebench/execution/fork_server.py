"""Start and stop workers through a fork server, and reuse the server in later studies.

A fork server takes seconds to import torch, which dominates the run time of a small study in a
notebook. Unlike `multiprocessing`, the server never reimports the user's main script, and can be
started from a process that has already used threads or a GPU.
"""

import os
import resource
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from stagebench.execution import fork_server_main


def get_cpu_affinity() -> set[int]:
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


def _get_import_path() -> str:
    """Return `sys.path`, from which the workers import this copy of stagebench."""
    paths = [os.path.abspath(path) for path in sys.path]  # noqa: PTH100
    package_parent = str(Path(__file__).parents[2])
    return os.pathsep.join(paths if package_parent in paths else [*paths, package_parent])


def _get_process_limits() -> list[object]:
    """Return the umask, the priority and the resource limits, which a child process inherits."""
    umask = os.umask(0o077)  # the umask can be read only by setting it
    os.umask(umask)
    resource_ids = (
        resource_id
        for constant_name, resource_id in vars(resource).items()
        if constant_name.startswith("RLIMIT_")
    )
    return [umask, os.nice(0), *map(resource.getrlimit, resource_ids)]


@dataclass(frozen=True)
class ForkServerConfig:
    """A fork server's startup settings. A server is reused only if all fields are equal."""

    preload: str
    environment: dict[str, str]
    import_path: str = field(default_factory=_get_import_path)
    cpu_affinity: set[int] = field(default_factory=get_cpu_affinity)
    limits: list[object] = field(default_factory=_get_process_limits)


class ForkServer:
    """A running `fork_server_main.py`, which serves one executor at a time."""

    def __init__(self, config: ForkServerConfig) -> None:
        self.config = config
        self.is_ready = False
        """Whether a worker has replied, which shows that the server has finished its imports."""
        self._request_socket, server_socket = socket.socketpair()
        # A forked copy of this process must neither use the server nor keep it alive.
        os.register_at_fork(after_in_child=self._request_socket.close)
        arguments = config.import_path, config.preload, str(server_socket.fileno())
        with server_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-P", fork_server_main.__file__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=2,  # an idea's output must not corrupt --json
                pass_fds=[server_socket.fileno()],
                env=config.environment,
                process_group=0,  # SIGINT does not reach the group; killpg terminates the group
            )

    @classmethod
    def acquire(cls, config: ForkServerConfig) -> "ForkServer":
        """Return an idle server with this `config`, or else a new one."""
        server = _idle_servers.pop(config.preload, None)
        if server and server.config == config and server.is_alive:
            working_directory = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
            server._send_request(fork_server_main.REOPEN, 2, working_directory)
            os.close(working_directory)
            return server
        if server:
            server.kill()
        return cls(config)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def start_worker(self) -> Connection:
        """Return a new worker's connection without blocking. Reads fail if the server is dead."""
        client_socket, worker_socket = socket.socketpair()
        with worker_socket:
            self._send_request(fork_server_main.START, worker_socket.fileno())
        return Connection(client_socket.detach())

    def release(self) -> None:
        """Kill the workers, and cache the server for `acquire` if its imports have finished."""
        if self.is_ready:
            self._send_request(fork_server_main.STOP)
            with suppress(ConnectionError):
                has_stopped = self._request_socket.recv(1) == fork_server_main.STOP
                if has_stopped and _idle_servers.setdefault(self.config.preload, self) is self:
                    return
        self.kill()

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._request_socket.close()
        self._process.wait()

    def _send_request(self, request: bytes, *descriptors: int) -> None:
        with suppress(ConnectionError):
            socket.send_fds(self._request_socket, [request], descriptors)


_idle_servers: dict[str, ForkServer] = {}
"""The idle servers, by the name of their preloaded module."""
os.register_at_fork(after_in_child=_idle_servers.clear)
