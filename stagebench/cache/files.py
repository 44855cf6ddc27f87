"""List and digest the files that a training may depend on."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from stagebench.errors import BadInput
from stagebench.records.base import compute_content_digest, compute_json_digest

SOURCE_SUFFIXES = {
    *(".py", ".sh", ".bash", ".r", ".jl", ".lua", ".m", ".js", ".ts", ".c", ".cc", ".cpp", ".h"),
    *(".cu", ".rs", ".go", ".java", ".scala", ".rb", ".pl", ".pyc"),
}
SETTINGS_SUFFIXES = {".yaml", ".yml", ".toml", ".cfg", ".ini", ".env"}
MAX_HASHED_BYTES = 2**28
"""A larger file, or a larger declared directory, is digested by sizes and modification times."""


def compute_file_digest(file: Path) -> str:
    """Return a digest of `file`. Raise `OSError` if `file` does not exist."""
    file_stat = file.stat()
    if file_stat.st_size > MAX_HASHED_BYTES or not file.is_file():
        return compute_json_digest(file_stat.st_size, file_stat.st_mtime_ns)
    return compute_content_digest(file)


def compute_inputs_digest(paths: Iterable[str | Path]) -> str:
    """Return one digest of the files and directories in `--inputs`, or "" if there are none."""
    digests = sorted((str(path), _compute_input_digest(Path(path))) for path in {*map(Path, paths)})
    return compute_json_digest(digests) if digests else ""


def walk_files(directory: Path, *, recursive: bool = True) -> Iterator[Path]:
    """Yield files in a fixed order, except hidden files, caches, stores and virtualenvs."""
    for parent_directory, subdirectories, file_names in os.walk(directory):
        visible_names = (
            entry_name
            for entry_name in sorted(subdirectories)
            if recursive and not is_ignored_name(entry_name)
        )
        subdirectories[:] = [
            entry_name
            for entry_name in visible_names
            if not is_virtual_environment(Path(parent_directory, entry_name))
        ]
        paths = (
            Path(parent_directory, entry_name)
            for entry_name in sorted(file_names)
            if not is_ignored_name(entry_name)
        )
        yield from filter(Path.is_file, paths)


def is_virtual_environment(directory: Path) -> bool:
    return (directory / "pyvenv.cfg").exists() or (directory / "conda-meta").exists()


def is_ignored_name(entry_name: str) -> bool:
    return entry_name.startswith((".", "mlflow.db")) or entry_name in (
        "__pycache__",
        "mlruns",
        "node_modules",
    )


def _compute_input_digest(path: Path) -> str:
    try:
        if not path.is_dir():
            # SQLite keeps committed changes in the write-ahead log until its next checkpoint.
            write_ahead_log = Path(f"{path.resolve()}-wal")
            has_log = write_ahead_log.is_file() and write_ahead_log.stat().st_size > 0
            return "".join(map(compute_file_digest, [path, write_ahead_log] if has_log else [path]))
        stats_by_file = {file: file.stat() for file in _walk_declared_files(path, set())}
        if sum(file_stat.st_size for file_stat in stats_by_file.values()) > MAX_HASHED_BYTES:
            return compute_json_digest(
                [
                    (str(file), file_stat.st_size, file_stat.st_mtime_ns)
                    for file, file_stat in stats_by_file.items()
                ]
            )
        return compute_json_digest(
            [(str(file), compute_content_digest(file)) for file in stats_by_file]
        )
    except OSError as error:
        raise BadInput(f"--inputs {path} cannot be read: {error.strerror}") from None


def _walk_declared_files(directory: Path, visited_directories: set[Path]) -> Iterator[Path]:
    """Yield the files under `directory`, including hidden files and symbolic links."""
    visited_directories.add(directory.resolve())
    for path in sorted(directory.iterdir()):
        if path.is_file() and not path.name.startswith("mlflow.db"):
            yield path
        elif (
            path.is_dir()
            and not is_ignored_name(path.name)
            and path.resolve() not in visited_directories
        ):
            yield from (
                ()
                if is_virtual_environment(path)
                else _walk_declared_files(path, visited_directories)
            )
