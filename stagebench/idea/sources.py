"""Find and snapshot a user's source files, without executing them or importing torch."""

import ast
import os
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from stagebench.errors import BadInput, make_unknown_name_error
from stagebench.records.source_code import Source
from stagebench.user_code import PACKAGE

NATIVE_IO_SUFFIXES = (
    *(".h5", ".hdf5", ".nc", ".mat", ".parquet", ".feather", ".arrow", ".db", ".sqlite"),
    *(".safetensors", ".onnx", ".ubj"),
)
"""Suffixes of files that libraries open in native code, which raises no audit event."""


def get_bundled_ideas_directory() -> Path:
    is_source_checkout = (PACKAGE.parent / "MLproject").is_file()
    return PACKAGE.parent / "ideas" if is_source_checkout else PACKAGE / "bundled_ideas"


def find_known_ideas() -> dict[str, Path]:
    """Return the paths of bundled ideas and of those in ./ideas, which take precedence.

    A file name with a leading underscore marks a helper module.
    """
    directories = get_bundled_ideas_directory(), Path("ideas")
    return {
        path.stem: path for directory in directories for path in sorted(directory.glob("[!_.]*.py"))
    }


def split_components(idea: Any) -> list[Any]:
    """Split `a+b`, or a list of ideas, into components. A file path may itself contain `+`."""
    if isinstance(idea, list | tuple):
        return [component for nested_idea in idea for component in split_components(nested_idea)]
    if not isinstance(idea, str) or Path(idea).is_file():
        return [idea]
    components = []
    start_index = 0
    segments = idea.split("+")
    while start_index < len(segments):
        candidate_paths = (
            "+".join(segments[start_index:end_index])
            for end_index in range(start_index + 1, len(segments) + 1)
        )
        components.append(
            next(
                (
                    candidate_path
                    for candidate_path in candidate_paths
                    if Path(candidate_path).is_file()
                ),
                segments[start_index],
            )
        )
        start_index += components[-1].count("+") + 1
    return [component.strip() for component in components]


def find_idea(idea: str | Path) -> Source:
    path = Path(idea)
    if path.suffix == ".py" or len(path.parts) > 1:
        return snapshot_source_file(path)
    idea_paths = find_known_ideas()
    if path.name not in idea_paths:
        raise make_unknown_name_error("idea", str(idea), idea_paths)
    return snapshot_source_file(idea_paths[path.name])


def snapshot_source_file(path: Path, generated_files: Mapping[str, str] = {}) -> Source:
    """Return a snapshot of `path` and the local files that it imports.

    Workers execute the snapshot, so editing a file during a study does not affect the results.
    `generated_files` maps the names of in-memory files to their contents.
    """
    if not (path.is_file() or path.name in generated_files) or path.suffix != ".py":
        raise BadInput(f"{path}: no such Python file")
    directory = path.absolute().parent
    text_by_relative_path: dict[str, str] = {}
    pending_paths = [
        *(directory / relative_path for relative_path in generated_files),
        directory / path.name,
    ]
    while pending_paths:
        file_path = pending_paths.pop()
        if (relative_path := file_path.relative_to(directory).as_posix()) in text_by_relative_path:
            continue
        try:
            text_by_relative_path[relative_path] = (
                generated_files[relative_path]
                if relative_path in generated_files
                else _read_source(file_path)
            )
            tree = ast.parse(text_by_relative_path[relative_path], str(file_path))
        except SyntaxError as error:
            raise BadInput(f"{file_path}, line {error.lineno}: SyntaxError: {error.msg}") from None
        except (OSError, ValueError) as error:
            raise BadInput(f"{file_path} cannot be read: {error}") from None
        pending_paths += _iterate_imported_files(tree, file_path, directory)
    return Source(name=path.stem, folder=str(directory), files=text_by_relative_path)


def find_referenced_data_files(source_texts: Iterable[str], source_directory: str) -> list[Path]:
    """Return the `NATIVE_IO_SUFFIXES` files named by string literals in `source_texts`.

    A literal may be a partial path, so each is resolved in every directory that another literal
    names, relative to the working directory and to `source_directory`. For a literal that matches
    no file, all files with the same suffix in those directories are included.
    """
    nodes = (node for source_text in source_texts for node in ast.walk(ast.parse(source_text)))
    constants = {node.value for node in nodes if isinstance(node, ast.Constant)}
    string_literals = {
        constant for constant in constants if isinstance(constant, str) and len(constant) < 1000
    }
    data_file_names = [
        name for name in string_literals if name.lower().endswith(NATIVE_IO_SUFFIXES)
    ]
    if not data_file_names:
        return []
    directory_names = {
        "",
        *string_literals,
        *(literal.rpartition("/")[0] for literal in string_literals),
    } - {"/"}
    directory_names = set(map(os.path.expanduser, directory_names))
    directories = [Path(root, name) for root in ("", source_directory) for name in directory_names]
    directories = list(filter(os.path.isdir, directories))
    data_file_paths: set[Path] = set()
    for name in data_file_names:
        matching_paths = set(
            filter(os.path.isfile, (directory / name for directory in directories))
        )
        suffix = name[name.rindex(".") :]
        data_file_paths |= matching_paths or {
            file for directory in directories for file in directory.glob(f"*{suffix}")
        }
    return sorted(file for file in data_file_paths if file.is_file() and file.name != "mlflow.db")


def _read_source(file_path: Path) -> str:
    with tokenize.open(file_path) as stream:
        return stream.read()


def _iterate_imported_files(tree: ast.AST, importing_file: Path, directory: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            base_directory = directory
            module_names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base_directory = importing_file.parents[node.level - 1] if node.level else directory
            module_names = [f"{node.module or ''}.{alias.name}".strip(".") for alias in node.names]
        else:
            continue
        for module_name in module_names:
            module_path = base_directory
            for component in module_name.split("."):
                module_path = module_path / component
                for candidate_path in (
                    module_path / "__init__.py",
                    module_path.with_name(f"{component}.py"),
                ):
                    is_internal = candidate_path.is_relative_to(
                        PACKAGE
                    ) and not directory.is_relative_to(PACKAGE)
                    if (
                        candidate_path.is_file()
                        and candidate_path.is_relative_to(directory)
                        and not is_internal
                    ):
                        yield candidate_path
