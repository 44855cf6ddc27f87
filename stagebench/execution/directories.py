"""Read and write a directory's files as a mapping from relative paths to contents."""

from collections.abc import Mapping
from pathlib import Path


def write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write each file atomically, so that no partial file is visible, even after a crash."""
    for relative_path, content in files.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_path = path.with_name(f".{path.name}.partial")
        partial_path.write_bytes(content)
        partial_path.replace(path)


def read_files(directory: Path) -> dict[str, bytes]:
    """Return the files under `directory` that are not hidden. `directory` need not exist."""
    paths = (path for path in sorted(directory.rglob("[!.]*")) if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
