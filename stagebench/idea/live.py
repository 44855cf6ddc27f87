"""Introspect in-memory classes, functions and values in order to generate their source."""

import ast
import base64
import dis
import inspect
import io
import linecache
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from stagebench.errors import BadInput


def make_unserializable_error(description: str) -> BadInput:
    return BadInput(
        f"{description} cannot be sent to the workers from an in-memory definition: "
        "put it in a .py file, and import it"
    )


def is_importable(value: Any) -> bool:
    """Return whether another process can import this class or function by name."""
    if not (inspect.isclass(value) or callable(value)):
        return False
    module_name = getattr(value, "__module__", None)
    attribute_name = getattr(value, "__name__", "")
    if (
        module_name is None
        or getattr(sys.modules.get(module_name), attribute_name, None) is not value
    ):
        return False
    return _is_module_importable(str(module_name))


def is_definition(value: Any) -> bool:
    """Return whether `value` is a class or function whose source must be generated."""
    is_function = callable(value) and isinstance(_unwrap_function(value), FunctionType)
    if not (isinstance(value, type) or (is_function and not inspect.ismethod(value))):
        return False
    with suppress(Exception):
        pickle.dumps(value)  # picklable by name, e.g. a library method or a nested class
        return not _is_module_importable(value.__module__)
    return True


def is_generated(member_name: str, member: Any) -> bool:
    """Return whether the interpreter or `dataclass` added `member` to its class."""
    if isinstance(function := _unwrap_function(member), FunctionType):
        return function.__code__.co_filename == "<string>" and member_name.startswith("__")
    return member_name.startswith(("__", "_abc_"))


def parse_function(function: FunctionType) -> ast.AST:
    code = function.__code__
    tree = None
    with suppress(SyntaxError):
        tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    matching_nodes = [node for node in ast.walk(tree) if _matches_code(node, code)] if tree else []
    if len(matching_nodes) != 1 or any(
        isinstance(node, ast.Nonlocal) for node in ast.walk(matching_nodes[0])
    ):
        raise make_unserializable_error(function.__qualname__)
    return matching_nodes[0]


def get_wrapping_decorators(node: ast.FunctionDef) -> list[ast.expr]:
    """Return the decorators of `node` that return a function, excluding descriptors."""
    descriptor_decorators = ("staticmethod", "classmethod", "property", f"{node.name}.setter")
    decorators = [
        decorator
        for decorator in node.decorator_list
        if ast.unparse(decorator) not in descriptor_decorators
    ]
    if not decorators:  # the function was wrapped by a call, not with decorator syntax
        raise make_unserializable_error(node.name)
    return decorators


def get_referenced_variables(function: FunctionType) -> dict[str, Any]:
    """Return the globals and closure variables that `function` references, by name."""
    module_globals = function.__globals__
    variables = {
        variable_name: module_globals[variable_name]
        for variable_name in _iterate_global_names(function.__code__)
        if variable_name in module_globals
    }
    for variable_name, cell in zip(
        function.__code__.co_freevars, function.__closure__ or (), strict=True
    ):
        if variable_name != "__class__":
            variables[variable_name] = cell.cell_contents
    return variables


def serialize_value(value: Any, get_reference: Callable[[Any], str]) -> str:
    """Return a deterministic base64 pickle of `value`.

    `get_reference` returns the expression for each class or function definition in `value`.
    """

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: Any) -> str | None:
            return get_reference(obj) if is_definition(obj) else None

        def reducer_override(self, obj: Any) -> Any:
            torch: Any = sys.modules.get("torch")
            if torch and type(obj) is torch.Tensor and not obj.requires_grad:
                with suppress(TypeError):  # a pickled tensor contains a memory address
                    return torch.from_numpy, (obj.numpy().copy(),)
            return NotImplemented

    buffer = io.BytesIO()
    try:
        Pickler(buffer, protocol=4).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        raise make_unserializable_error(f"a {type(value).__name__}") from None
    return base64.b64encode(buffer.getbuffer()).decode()


def restored(text: str, names: Mapping[str, Any]) -> Any:
    """Deserialize the output of `serialize_value`, resolving definitions in `names`.

    Stored source files import this function by name.
    """

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, expression: str) -> Any:
            return eval(expression, names)  # type: ignore[arg-type]

    return Unpickler(io.BytesIO(base64.b64decode(text))).load()


def _is_module_importable(module_name: str) -> bool:
    package_name = module_name.partition(".")[0]
    return package_name != "__main__" and any(
        finder.find_spec(package_name, None) for finder in sys.meta_path
    )


def _unwrap_function(value: Any) -> Any:
    """Unwrap a function or `functools.cache` wrapper; other types' `__wrapped__` is unreliable."""
    is_wrapper = isinstance(value, FunctionType) or type(value).__name__ == "_lru_cache_wrapper"
    return inspect.unwrap(value) if is_wrapper else value


def _matches_code(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.Lambda):
        return code.co_name == "<lambda>" and node.lineno == code.co_firstlineno
    if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
        return False
    return (
        min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        == code.co_firstlineno
    )


def _iterate_global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_global_names(constant)
