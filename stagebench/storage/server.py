"""Run an MLflow server for one store, on the loopback interface only."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from stagebench.errors import BadInput, Failure
from stagebench.storage import files
from stagebench.storage.address import Address

HOST = "127.0.0.1"
STORE_VARIABLE = "MLFLOW_BACKEND_STORE_URI"


def get_public_url(address: Address) -> str:
    """Return the URL of an HTTP store without credentials, or "" for any other store."""
    if (url_parts := urlsplit(address.uri)).scheme not in ("http", "https"):
        return ""
    return f"{url_parts.scheme}://{url_parts.netloc.rpartition('@')[2]}{url_parts.path.rstrip('/')}"


def create_listening_socket(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        raise BadInput(
            f"port {port} cannot be used ({error.strerror}); choose one with --port"
        ) from None


def run_mlflow(address: Address, port: int, on_ready: Callable[[], None]) -> None:
    """Run the MLflow server until it is interrupted."""
    # Pass the URI by environment variable, so that other users cannot read the password.
    environment = os.environ | {
        STORE_VARIABLE: address.uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    server_options = [
        "--host",
        HOST,
        "--port",
        str(port),
        "--workers",
        "1",
        "--app-name",
        "stagebench",
    ]
    command = [sys.executable, "-m", "mlflow", "server", *server_options]
    command += ["--uvicorn-opts", "--log-level warning"]
    # Capture the log: MLflow logs a traceback for each UI request for missing data.
    with (
        tempfile.TemporaryFile() as log_file,
        subprocess.Popen(
            command, env=environment, stdout=log_file, stderr=log_file
        ) as server_process,
    ):
        try:
            while server_process.poll() is None and not _is_listening(port):
                time.sleep(0.1)
            if server_process.poll() is None:
                on_ready()
            exit_code = server_process.wait()
            log_file.seek(0)
            log_tail = address.redact_credentials(
                log_file.read().decode(errors="replace")
            ).splitlines()[-10:]
            raise Failure(
                "\n".join([f"the MLflow server stopped with status {exit_code}", *log_tail])
            )
        except KeyboardInterrupt:
            pass
        finally:
            server_process.terminate()


def load_mlflow_app() -> tuple[Any, Address]:
    """Return MLflow's app, configured to resolve relocated artifacts, and the store address.

    Call this function in the server process.
    """
    from mlflow.server.fastapi_app import app
    from mlflow.store.artifact.artifact_repository_registry import _artifact_repository_registry
    from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

    address = Address.from_location(os.environ[STORE_VARIABLE])

    def create_repository(artifact_uri: str, **options: Any) -> LocalArtifactRepository:
        artifact_directory = address.file and files.resolve_artifact_path(
            artifact_uri, address.file.parent
        )
        return LocalArtifactRepository(
            artifact_directory.as_uri() if artifact_directory else artifact_uri, **options
        )

    _artifact_repository_registry.register("file", create_repository)
    return app, address


def _is_listening(port: int) -> bool:
    with socket.socket() as client_socket:
        return client_socket.connect_ex((HOST, port)) == 0
