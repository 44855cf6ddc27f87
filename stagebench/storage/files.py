"""Read and write run artifacts, whose recorded absolute paths are stale if a store is moved."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from stagebench.execution.directories import read_files, write_files

ROOT = "mlruns"
"""The artifact directory, next to a SQLite store's file."""


def resolve_artifact_path(artifact_uri: str, store_directory: Path) -> Path | None:
    """Return the artifact path for a database now in `store_directory`, or None if not local."""
    parsed_uri = urlparse(artifact_uri)
    if parsed_uri.scheme not in ("", "file"):
        return None
    recorded_path = Path(url2pathname(parsed_uri.path) if parsed_uri.scheme else artifact_uri)
    if ROOT not in recorded_path.parts:
        return recorded_path
    relative_parts = recorded_path.parts[
        len(recorded_path.parts) - recorded_path.parts[::-1].index(ROOT) :
    ]
    moved_path = store_directory.joinpath(ROOT, *relative_parts)
    return (
        moved_path
        if relative_parts[0].startswith("stagebench") or moved_path.exists()
        else recorded_path
    )


class ArtifactStoreError(Exception):
    """An artifact store failure, wrapping the exceptions of the store's client library."""


@contextmanager
def _wrap_artifact_errors(run: Run) -> Iterator[None]:
    try:
        yield
    except (MlflowException, OSError):
        raise
    except Exception as error:
        uri_scheme = urlparse(run.info.artifact_uri).scheme
        install_hint = (
            f"install what MLflow needs for {uri_scheme}://, "
            if isinstance(error, ImportError)
            else ""
        )
        raise ArtifactStoreError(
            f"the run's artifacts are unreachable ({install_hint}{error})"
        ) from None


class ArtifactStore:
    """Artifact I/O: directly on disk for a SQLite store, and otherwise through MLflow."""

    def __init__(self, client: MlflowClient, store_directory: Path | None) -> None:
        self._client, self._store_directory = client, store_directory

    def write_files(self, run: Run, files: Mapping[str, bytes]) -> None:
        if artifact_directory := self._get_local_directory(run):
            write_files(artifact_directory, files)
            return
        with _wrap_artifact_errors(run), tempfile.TemporaryDirectory() as temporary_directory:
            write_files(Path(temporary_directory), files)
            self._client.log_artifacts(run.info.run_id, temporary_directory)

    def read_file(self, run: Run, artifact_name: str) -> bytes | None:
        if artifact_directory := self._get_local_directory(run):
            return (
                (artifact_directory / artifact_name).read_bytes()
                if (artifact_directory / artifact_name).is_file()
                else None
            )
        with _wrap_artifact_errors(run), tempfile.TemporaryDirectory() as temporary_directory:
            # Check existence first: the client retries the server's error for a missing file.
            if artifact_name not in (
                file_info.path for file_info in self._client.list_artifacts(run.info.run_id)
            ):
                return None
            return Path(
                self._client.download_artifacts(run.info.run_id, artifact_name, temporary_directory)
            ).read_bytes()

    def read_all_files(self, run: Run) -> dict[str, bytes]:
        if artifact_directory := self._get_local_directory(run):
            return read_files(artifact_directory)
        with _wrap_artifact_errors(run), tempfile.TemporaryDirectory() as temporary_directory:
            return read_files(
                Path(self._client.download_artifacts(run.info.run_id, "", temporary_directory))
            )

    def _get_local_directory(self, run: Run) -> Path | None:
        return (
            None
            if self._store_directory is None
            else resolve_artifact_path(run.info.artifact_uri, self._store_directory)
        )
