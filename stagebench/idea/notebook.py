"""Generate a source file from an in-memory class, such as one defined in a notebook cell.

The file contains the current state of the class and every object that the class references. Like
any idea or track file, it is reimported for each training, keyed by its text, and stored.
"""

import abc
import ast
import dataclasses
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from stagebench import limits
from stagebench.errors import BadInput
from stagebench.idea import live
from stagebench.idea.module_state import (
    ValuePath,
    find_changed_values,
    is_defined_at,
    make_unsendable_error,
    resolve_path,
)
from stagebench.idea.sources import snapshot_source_file
from stagebench.records.base import Record
from stagebench.records.source_code import Source

MAX_LITERAL_ITEMS = 1000


class SourceWriter:
    """A source generator for one study's classes. Later files import earlier definitions."""

    def __init__(self) -> None:
        self._sources_by_definition: dict[Any, Source] = {}

    def generate_source(self, cls: type, base_class_name: str) -> Source:
        library_classes = (
            parent for parent in cls.__mro__ if parent.__module__.startswith("stagebench.")
        )
        if base_class_name not in (parent.__name__ for parent in library_classes):
            raise BadInput(f"{cls.__name__} must be a subclass of stagebench.{base_class_name}")
        class_name = cls.__name__
        source_file = _SourceFile(
            class_name,
            {
                definition: defining_source
                for definition, defining_source in self._sources_by_definition.items()
                if defining_source.name != class_name
            },
        )
        source_file.bind_name(class_name, cls)
        changed_values = find_changed_values([cls])
        if changed_values.deleted_paths:
            raise make_unsendable_error(
                changed_values.deleted_paths[0], "the attribute is missing in memory"
            )
        for path in changed_values.digests:
            source_file.add_assignment(path)
        source = snapshot_source_file(
            Path(f"{class_name}.py"), source_file.render_files()
        ).model_copy(update={"defines": class_name})
        self._sources_by_definition |= dict.fromkeys(source_file.definitions, source)
        return source


def generate_source_files(root_object: Any) -> dict[str, str]:
    """Return source files that define `root_object` and its non-importable references."""
    source_file = _SourceFile("script", {})
    source_file.bind_name("_script", root_object)
    return source_file.render_files()


class _SourceFile:
    def __init__(self, name: str, sources_by_definition: dict[Any, Source]) -> None:
        self._name = name
        self._sources_by_definition = sources_by_definition
        self._bindings: dict[str, Any] = {}
        self._imports: set[str] = set()
        self._statements: list[str] = []
        self._pending_bindings: list[tuple[str, Any]] = []
        self._serialized_values: list[str] = []
        self._dependency_files: dict[str, str] = {}
        self.definitions: list[Any] = []

    def render_files(self) -> dict[str, str]:
        while self._pending_bindings:
            self.bind_name(*self._pending_bindings.pop(0))
        text_by_file_name = self._dependency_files
        if self._serialized_values:
            self._imports.add(f"from {self._name}_data import DATA as _DATA")
            self._imports.add("from stagebench.idea.live import restored as _restored")
            text_by_file_name[f"{self._name}_data.py"] = f"DATA = {self._serialized_values!r}\n"
        header = "\n".join(["from __future__ import annotations\n", *sorted(self._imports)])
        return text_by_file_name | {
            f"{self._name}.py": "\n\n\n".join([header, *self._statements]) + "\n"
        }

    def bind_name(self, name: str, value: Any) -> None:
        """Bind `name` to `value` in this file."""
        if name in self._bindings:
            if self._bindings[name] is not value:
                raise BadInput(
                    f"{self._name} references two different objects named {name}. After "
                    f"redefining {name}, rerun the cells that reference it"
                )
            return
        self._bindings[name] = value
        if isinstance(value, ModuleType):
            self._add_import(f"import {value.__name__}", value.__name__, name)
        elif live.is_importable(value):
            self._add_import(
                f"from {value.__module__} import {value.__name__}", value.__name__, name
            )
        elif live.is_definition(value) and value.__name__ == name:
            self._add_definition(value)
        else:
            self._statements.append(f"{name} = {self._render_expression(value)}")

    def add_assignment(self, path: ValuePath) -> None:
        """Append a statement that sets the module attribute at `path` to its current value."""
        value = resolve_path(*path)
        if is_defined_at(path, value):
            raise make_unsendable_error(path, "the class or function definition differs")
        alias = f"_module_{path[0].replace('.', '_')}"
        self.bind_name(alias, sys.modules[path[0]])
        try:
            expression = self._render_expression(value)
        except BadInput as error:
            raise make_unsendable_error(path, str(error).partition(":")[0]) from None
        self._statements.append(f"{'.'.join([alias, *path[1:]])} = {expression}")

    def _add_import(self, statement: str, original_name: str, bound_name: str) -> None:
        self._imports.add(
            statement if bound_name == original_name else f"{statement} as {bound_name}"
        )

    def _add_definition(self, definition: Any) -> None:
        if defining_source := self._sources_by_definition.get(definition):
            self._dependency_files |= defining_source.files
            self._imports.add(f"from {defining_source.name} import {definition.__name__}")
            return
        self.definitions.append(definition)
        node = (
            self._build_class_node(definition)
            if isinstance(definition, type)
            else self._build_function_node(definition)
        )
        self._statements.append(ast.unparse(ast.fix_missing_locations(node)))

    def _render_expression(self, value: Any) -> str:
        value_type = type(value)
        if value_type in (type(None), bool, int, str) or (
            value_type is float and math.isfinite(value)
        ):
            return repr(value)
        if value_type is dict and len(value) <= MAX_LITERAL_ITEMS:
            pair_expressions = (
                f"{self._render_expression(key)}: {self._render_expression(item)}"
                for key, item in value.items()
            )
            return f"{{{', '.join(pair_expressions)}}}"
        if value_type in (list, tuple, set) and len(value) <= MAX_LITERAL_ITEMS:
            item_expressions = [self._render_expression(item) + "," for item in value]
            items_text = " ".join(
                sorted(item_expressions) if value_type is set else item_expressions
            )
            return {"list": f"[{items_text}]", "tuple": f"({items_text})"}.get(
                value_type.__name__, f"set([{items_text}])"
            )
        if isinstance(value, Record):
            return (
                f"{self._render_expression(value_type)}(**{self._render_expression(dict(value))})"
            )
        if live.is_importable(value) or live.is_definition(value):
            return self._render_reference(value)
        self._serialized_values.append(live.serialize_value(value, self._render_reference))
        limits.check_limit(
            f"bytes of data that {self._name} refers to (load it in `data` instead)",
            sum(map(len, self._serialized_values)) * 3 // 4,
            limits.MAX_NOTEBOOK_BYTES,
        )
        return f"_restored(_DATA[{len(self._serialized_values) - 1}], globals())"

    def _render_reference(self, definition: Any) -> str:
        if definition.__name__ == "<lambda>":
            return f"({ast.unparse(self._build_function_node(definition))})"
        self.bind_name(definition.__name__, definition)
        return definition.__name__

    def _build_class_node(self, cls: type) -> ast.stmt:
        if type(cls) not in (type, abc.ABCMeta) or issubclass(cls, tuple):
            raise live.make_unserializable_error(cls.__name__)
        bases_text = ", ".join(
            self._render_expression(base) for base in cls.__bases__ if base is not object
        )
        node: Any = ast.parse(f"class {cls.__name__}({bases_text}): pass").body[0]
        dataclass_fields = vars(cls).get("__dataclass_fields__", {})
        member_nodes = [self._build_field_node(field) for field in dataclass_fields.values()]
        for member_name, member in vars(cls).items():
            if member_name not in dataclass_fields and not live.is_generated(member_name, member):
                member_nodes += self._build_member_nodes(member_name, member)
        node.body = member_nodes or node.body
        if dataclass_fields:
            is_frozen = vars(cls)["__dataclass_params__"].frozen
            decorator = f"{self._render_reference(dataclasses.dataclass)}(frozen={is_frozen})"
            node.decorator_list = [_parse_expression(decorator)]
        return node

    def _build_field_node(self, field: dataclasses.Field[Any]) -> ast.stmt:
        field_options = {
            option_name: getattr(field, option_name)
            for option_name in ("default", "default_factory", "init")
        }
        field_args = {
            option_name: option_value
            for option_name, option_value in field_options.items()
            if option_value is not dataclasses.MISSING
        }
        expression = (
            f"{self._render_reference(dataclasses.field)}(**{self._render_expression(field_args)})"
        )
        return ast.parse(f"{field.name}: object = {expression}").body[0]

    def _build_member_nodes(self, member_name: str, member: Any) -> Iterator[ast.stmt]:
        decorator_function_pairs: list[tuple[str | None, Any]] = [(None, member)]
        if isinstance(member, staticmethod | classmethod):
            decorator_function_pairs = [(type(member).__name__, member.__func__)]
        elif isinstance(member, property):
            decorator_function_pairs = [
                ("property", member.fget),
                (f"{member_name}.setter", member.fset),
            ]
        for decorator, function in (
            pair for pair in decorator_function_pairs if pair[1] or pair[0] is None
        ):
            is_method = live.is_definition(function) and not isinstance(function, type)
            if is_method and function.__name__ != "<lambda>":
                node: Any = self._build_function_node(function)
                node.name = member_name
                node.decorator_list[:0] = [_parse_expression(decorator)] if decorator else []
                yield node
            else:
                expression = self._render_expression(function)
                yield ast.parse(f"{member_name} = {decorator or ''}({expression})").body[0]

    def _build_function_node(self, function: Callable[..., Any]) -> ast.AST:
        """Return the AST of `function`, with its current defaults, and queue its globals."""
        unwrapped_function: FunctionType = inspect.unwrap(function)
        node: Any = live.parse_function(unwrapped_function)
        if not isinstance(node, ast.Lambda):
            node.decorator_list = (
                live.get_wrapping_decorators(node) if unwrapped_function is not function else []
            )
            for decorator in node.decorator_list:
                for name_node in (
                    child for child in ast.walk(decorator) if isinstance(child, ast.Name)
                ):
                    if name_node.id in unwrapped_function.__globals__:
                        self.bind_name(name_node.id, unwrapped_function.__globals__[name_node.id])
        keyword_defaults = unwrapped_function.__kwdefaults__ or {}
        node.args.defaults = [
            _parse_expression(self._render_expression(default_value))
            for default_value in unwrapped_function.__defaults__ or ()
        ]
        node.args.kw_defaults = [
            _parse_expression(self._render_expression(keyword_defaults[argument.arg]))
            if argument.arg in keyword_defaults
            else None
            for argument in node.args.kwonlyargs
        ]
        for variable_name, variable_value in live.get_referenced_variables(
            unwrapped_function
        ).items():
            self._pending_bindings.append((variable_name, variable_value))
            if isinstance(variable_value, ModuleType):
                self._imports |= {
                    f"import {submodule}"
                    for submodule in _iterate_submodules(variable_value.__name__, node)
                }
        return node


def _parse_expression(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def _iterate_submodules(module_name: str, node: ast.AST) -> Iterator[str]:
    """Yield the submodules that `node` accesses as attributes, as after `import scipy.stats`."""
    for attribute_name in {
        child.attr for child in ast.walk(node) if isinstance(child, ast.Attribute)
    }:
        if (
            getattr(
                sys.modules.get(submodule_name := f"{module_name}.{attribute_name}"),
                "__name__",
                None,
            )
            == submodule_name
        ):
            yield submodule_name
            yield from _iterate_submodules(submodule_name, node)
