"""The code and data of a study, serializable for workers and for the store."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pydantic import Field

from stagebench.records.base import Record, compute_json_digest


class Source(Record):
    """A snapshot of a Python file and the sibling modules that it imports."""

    name: str
    folder: str
    files: dict[str, str] = Field(description="text, by path relative to the directory")
    defines: str | None = Field(default=None, description="the class name, if the file has several")

    @property
    def digest(self) -> str:
        return compute_json_digest(self.files)

    @property
    def normalized_digest(self) -> str:
        """A digest of the code that ignores comments, formatting and class names."""
        return _compute_normalized_digest(*self.files.values())


@lru_cache
def _compute_normalized_digest(*source_texts: str) -> str:
    trees = [ast.parse(source_text) for source_text in source_texts]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    class_names = [node.name for node in nodes if isinstance(node, ast.ClassDef)]
    placeholders = {class_name: f"class {index}" for index, class_name in enumerate(class_names)}
    for node in nodes:
        if isinstance(node, ast.ClassDef):
            node.name = placeholders[node.name]
        elif isinstance(node, ast.Name):
            node.id = placeholders.get(node.id, node.id)
        if (
            isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
            and ast.get_docstring(node) is not None
        ):
            node.body = node.body[1:]
    return compute_json_digest([ast.dump(tree) for tree in trees])


def join_source_names(sources: Iterable[Source]) -> str:
    return "+".join(source.name for source in sources)


@dataclass(frozen=True)
class Columns:
    """A table as arrays, one row per example.

    Missing values are NaN in `numbers` and −1 in `categories`.
    """

    numbers: Any
    categories: Any
    target: Any
    classes: int
    """The class count, or 0 for a regression target."""
    units: Any
    """Group ids, increasing with the row index. A group is never divided by a split."""


class TableOptions(Record):
    """The user's options for reading a table."""

    target: str
    task: str | None = None
    group: str | None = None
    time: str | None = None
    drop: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()


class Table(TableOptions):
    """A user's table as a track. The store keeps a reference to it, not its content."""

    path: str
    digest: str = Field(description="digest of the values, independent of the file format")
    notes: tuple[str, ...] = Field(default=(), description="the data used, converted and excluded")
    columns: Columns | None = Field(default=None, exclude=True, repr=False)


class Corpus(Record):
    """A user's text file. The store keeps a reference to it, not its content."""

    path: str
    digest: str = Field(description="digest of the text, independent of the encoding")
    notes: tuple[str, ...] = ()
    content: bytes = Field(default=b"", exclude=True, repr=False)


class SourceCode(Record):
    """The sources of each arm's ideas, in composition order."""

    idea: tuple[Source, ...]
    baseline: tuple[Source, ...] = ()
    head_to_head: bool = False
    """If false, the baseline is the idea without some components, plus their matched baselines."""
    track: str | Source | Table | Corpus | None = None
    """Overrides the track that the ideas declare."""

    @property
    def studied_sources(self) -> tuple[Source, ...]:
        """The components under test. Arms with identical code differ in their settings."""
        return (
            tuple(source for source in self.idea if source not in self.baseline) or self.idea[-1:]
        )

    @property
    def base(self) -> tuple[Source, ...]:
        """The components that both arms are built on."""
        return tuple(source for source in self.idea if source not in self.studied_sources)

    @property
    def sources(self) -> list[Source]:
        track_sources = [self.track] if isinstance(self.track, Source) else []
        return [
            *self.idea,
            *(source for source in self.baseline if source not in self.idea),
            *track_sources,
        ]

    @property
    def arms_digest(self) -> str:
        """A digest that is equal for studies of the same change, on any track."""
        digests_per_arm = (
            [source.normalized_digest for source in arm_sources]
            for arm_sources in (self.baseline, self.idea)
        )
        return compute_json_digest(*digests_per_arm, self.head_to_head)
