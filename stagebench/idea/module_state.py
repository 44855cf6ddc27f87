"""Send the in-memory values of a user's modules to the workers, which import the files.

After `config.LR = 0.1` in a notebook, a worker would otherwise train with the file's value. Every
value in those modules is compared with a fresh import's, and each that differs is sent. Values are
not classified as settings: a timestamp or a cache that differs is also sent.
"""

import ast
import importlib
import importlib.util
import io
import pickle
import sys
import uuid
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from stagebench.errors import BadInput, WorkerDiedError
from stagebench.execution.base import Job, WorkerEnvironment
from stagebench.execution.local import LocalExecutor
from stagebench.execution.serialization import JobPickler
from stagebench.idea.value_digests import ValueDigester, find_library_objects
from stagebench.records.base import compute_json_digest
from stagebench.user_code import get_module_file, get_user_modules

ValuePath = tuple[str, ...]
"""A module's name and the attribute path to a value: ("config", "Defaults", "rate")."""

_applied_overrides: set["ModuleOverrides"] = set()


@dataclass(frozen=True)
class ChangedValues:
    """The values that differ between this process's modules and their files."""

    module_names: Sequence[str] = ()
    digests: dict[ValuePath, str] = field(default_factory=dict)
    file_digests: dict[ValuePath, str] = field(default_factory=dict)
    """The digests of all values after a fresh import."""
    deleted_paths: tuple[ValuePath, ...] = ()
    """The values that a fresh import has and this process lacks."""


@dataclass(frozen=True)
class ModuleOverrides:
    """The serialized form of `ChangedValues` that is sent with a job."""

    payload: bytes = b""
    identity: str = ""
    """A digest of the values, except those that differ between imports, such as timestamps."""
    deleted_paths: tuple[ValuePath, ...] = ()

    def apply_once(self) -> None:
        """Import the modules and set or delete the values, once per process."""
        if self.payload and self not in _applied_overrides:
            for (*owner_path, attribute_name), attribute_value in pickle.loads(self.payload):
                setattr(resolve_path(*owner_path), attribute_name, attribute_value)
            for *owner_path, attribute_name in self.deleted_paths:
                delattr(resolve_path(*owner_path), attribute_name)
            _applied_overrides.add(self)


def find_changed_values(root_objects: Sequence[object]) -> ChangedValues:
    """Return the values that differ from a fresh import in the modules `root_objects` may use."""
    module_names = _find_used_modules(root_objects)
    if not module_names:
        return ChangedValues()
    file_digests = _digest_fresh_import(module_names)
    imported_names = sorted({path[0] for path in file_digests} & get_user_modules().keys())
    current_digests = _digest_modules(imported_names)
    changed_digests = {
        path: digest for path, digest in current_digests.items() if file_digests.get(path) != digest
    }
    # Importing a submodule sets a package attribute, so an unimported submodule is not deleted.
    unchanged_owner_paths = {
        (module_name,) for module_name in imported_names
    } | current_digests.keys() - changed_digests.keys()
    fresh_module_names = {path[0] for path in file_digests}
    deleted_paths = tuple(
        path
        for path in sorted(file_digests.keys() - current_digests.keys())
        if path[:-1] in unchanged_owner_paths and ".".join(path) not in fresh_module_names
    )
    return ChangedValues(module_names, changed_digests, file_digests, deleted_paths)


def build_overrides(functions: Sequence[object]) -> ModuleOverrides:
    """Return the values that a worker must set. Raise `BadInput` if one cannot be serialized."""
    changed_values = find_changed_values(functions)
    if not (changed_values.digests or changed_values.deleted_paths):
        return ModuleOverrides()
    path_value_pairs = [(path, resolve_path(*path)) for path in changed_values.digests]
    for path, value in path_value_pairs:
        if is_defined_at(path, value) and not isinstance(value, FunctionType):
            raise make_unsendable_error(path, "the class or function definition differs")
    reimport_digests = _digest_fresh_import(changed_values.module_names)
    stable_digests = [
        (path, value_digest)
        for path, value_digest in changed_values.digests.items()
        if reimport_digests.get(path) == changed_values.file_digests.get(path)
    ]
    stable_digests += [(path, "deleted") for path in changed_values.deleted_paths]
    return ModuleOverrides(
        _pickle_values(path_value_pairs),
        compute_json_digest(sorted(stable_digests)) if stable_digests else "",
        changed_values.deleted_paths,
    )


def resolve_path(module_name: str, *attribute_names: str) -> Any:
    """Return the value at a `ValuePath`, without invoking a descriptor."""
    module: Any = importlib.import_module(module_name)
    return reduce(
        lambda owner, attribute_name: vars(owner)[attribute_name], attribute_names, module
    )


def is_defined_at(path: ValuePath, value: Any) -> bool:
    """Return whether `value` is the class or function that is defined at `path`.

    pickle and `import` refer to such a value by that path, which a worker resolves in the file.
    """
    if not (callable(value) or isinstance(value, type)):
        return False
    module_name, qualified_name = (
        getattr(value, attribute, None) for attribute in ("__module__", "__qualname__")
    )
    return isinstance(qualified_name, str) and (module_name, *qualified_name.split(".")) == path


def make_unsendable_error(path: ValuePath, reason: str) -> BadInput:
    return BadInput(
        f"{'.'.join(path)} differs from the value in its module's file, and cannot be "
        f"sent to the workers: {reason}. Set the value in that file or in the function that "
        "uses it, or reload the module"
    )


@dataclass(frozen=True)
class _DigestModulesJob(Job[dict[ValuePath, str]]):
    module_names: Sequence[str]

    @property
    def isolation_key(self) -> Hashable:
        return uuid.uuid4()

    def run(self, output_directory: Path | None) -> dict[ValuePath, str]:
        for module_name in self.module_names:
            with suppress(Exception, SystemExit):  # the training reports an import error
                importlib.import_module(module_name)
        return _digest_modules(list(get_user_modules()))


def _digest_fresh_import(module_names: Sequence[str]) -> dict[ValuePath, str]:
    environment = WorkerEnvironment(single_threaded=False, gpus_visible=True)
    with closing(LocalExecutor(1, environment)) as executor, suppress(WorkerDiedError):
        return executor.submit(_DigestModulesJob(module_names)).result()
    return {}


def _digest_modules(module_names: Sequence[str]) -> dict[ValuePath, str]:
    digester = ValueDigester()
    return {
        path: digester.compute_digest(value)
        for module_name in module_names
        for path, value in _iterate_values((module_name,), sys.modules[module_name])
    }


def _iterate_values(path: ValuePath, owner: object) -> Iterator[tuple[ValuePath, object]]:
    """Yield a module's attributes, and those of the classes that it defines."""
    for attribute_name, attribute_value in list(vars(owner).items()):
        is_dunder = attribute_name.startswith("__") and attribute_name.endswith("__")
        if attribute_name == "_abc_impl" or (
            is_dunder and not isinstance(attribute_value, FunctionType)
        ):
            continue  # interpreter-internal attribute
        yield (*path, attribute_name), attribute_value
        if isinstance(attribute_value, type) and is_defined_at(
            (*path, attribute_name), attribute_value
        ):
            yield from _iterate_values((*path, attribute_name), attribute_value)


def _pickle_values(path_value_pairs: Sequence[tuple[ValuePath, object]]) -> bytes:
    """Pickle `path_value_pairs` in one call, to preserve object identity across the values."""
    try:
        return _OverridePickler.dump_values(path_value_pairs)
    except Exception as error:
        for path, value in path_value_pairs:
            try:
                _OverridePickler.dump_values([(path, value)])
            except Exception as value_error:
                raise make_unsendable_error(path, str(value_error)) from None
        raise make_unsendable_error(path_value_pairs[0][0], str(error)) from None


class _OverridePickler(JobPickler):
    """A pickler that serializes changed functions by value and library objects by reference."""

    @classmethod
    def dump_values(cls, path_value_pairs: Sequence[tuple[ValuePath, object]]) -> bytes:
        buffer = io.BytesIO()
        pickler = cls(buffer)
        pickler.library_objects = find_library_objects()
        pickler.changed_functions = {
            id(value) for path, value in path_value_pairs if is_defined_at(path, value)
        }
        # A function that is sent by value must share its globals with the worker's module.
        for module_name, module in get_user_modules().items():
            pickler.globals_ref[id(vars(module))] = _ModuleGlobals(module_name)
        pickler.dump(path_value_pairs)
        return buffer.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.changed_functions:
            return self._dynamic_function_reduce(value)
        if id(value) in self.library_objects and not (
            callable(value) or isinstance(value, ModuleType)
        ):
            return resolve_path, self.library_objects[id(value)]
        return super().reducer_override(value)


@dataclass
class _ModuleGlobals:
    module_name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return vars, (sys.modules[self.module_name],)


def _find_used_modules(root_objects: Sequence[object]) -> list[str]:
    """Return the user's imported modules that `root_objects` refer to or import, transitively."""
    user_modules = get_user_modules() if root_objects else {}
    if not user_modules:
        return []
    referenced_names: set[str] = set()

    class NameCollector(JobPickler):
        def persistent_id(self, value: Any) -> None:
            if isinstance(value, ModuleType):
                referenced_names.add(value.__name__)
            elif isinstance(value, CodeType):  # code is pickled by value and may import modules
                referenced_names.update(
                    value.co_names,
                    (f"{parent}.{child}" for parent in value.co_names for child in value.co_names),
                )
            elif isinstance(value, type | FunctionType) and "<" not in value.__qualname__:
                referenced_names.add(value.__module__)

    with suppress(Exception):  # the study reports serialization errors later
        NameCollector(io.BytesIO()).dump(root_objects)
    used_names = set[str]()
    pending_names = sorted(referenced_names & user_modules.keys())
    while pending_names:
        if (module_name := pending_names.pop()) not in used_names:
            used_names.add(module_name)
            pending_names += _find_imported_names(user_modules[module_name]) & user_modules.keys()
    return sorted(used_names)


def _find_imported_names(module: ModuleType) -> set[str]:
    imported_names = set()
    with suppress(OSError, SyntaxError, ValueError, ImportError):  # `module` has no source
        for node in ast.walk(ast.parse(Path(get_module_file(module)).read_bytes())):
            if isinstance(node, ast.Import):
                imported_names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                relative_name = "." * node.level + (node.module or "")
                parent_module_name = importlib.util.resolve_name(relative_name, module.__package__)
                imported_names |= {
                    parent_module_name,
                    *(f"{parent_module_name}.{alias.name}" for alias in node.names),
                }
    return imported_names
