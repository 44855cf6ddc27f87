"""Digest Python values so that equal values have equal digests in different processes."""

import copyreg
import hashlib
import pickle
import sys
import uuid
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from stagebench.idea.content_pickler import ContentPickler
from stagebench.user_code import get_module_file, is_user_file

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_LIBRARY_OBJECT = "library object"
"""The placeholder for a per-process object, such as `sys.stdout` or the global random generator."""


def find_library_objects() -> dict[int, tuple[str, str]]:
    """Return, by `id`, the module and name of each standard or third-party library global."""
    return {
        id(global_value): (module_name, global_name)
        for module_name, module in list(sys.modules.items())
        if module_name != "__main__" and not is_user_file(get_module_file(module))
        for global_name, global_value in list(getattr(module, "__dict__", {}).items())
        if type(global_value) not in (*_SCALARS, tuple)
    }


class ValueDigester:
    """A digester of pickled contents: array values, object state and function code."""

    def __init__(self) -> None:
        self._library_objects = find_library_objects()

    def compute_digest(self, value: object) -> str:
        """Return the digest of `value`, or a unique string if pickling fails, as for a cycle."""
        writer = _HashWriter()
        try:
            _DigestPickler(writer, self).dump(value)
        except Exception:
            return uuid.uuid4().hex
        return writer.hasher.hexdigest()

    def is_library_object(self, value: object) -> bool:
        return id(value) in self._library_objects


class _HashWriter:
    def __init__(self) -> None:
        self.hasher = hashlib.sha256()

    def write(self, data: Any) -> None:
        self.hasher.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


class _DigestPickler(ContentPickler):
    """A pickler whose output for equal values is equal across processes."""

    def __init__(self, writer: Any, digester: ValueDigester) -> None:
        super().__init__(writer, protocol=5)
        self._digester = digester

    def persistent_id(self, value: Any) -> Any:
        """Replace the built-in containers that `reducer_override` is not called for."""
        if type(value) in (set, frozenset):  # a set's iteration order differs between processes
            return " ".join(sorted(map(self._digester.compute_digest, value)))
        if type(value) in (list, dict) and self._digester.is_library_object(value):
            return type(value).__name__  # a library global, such as `sys.argv`
        return None

    def _get_contents(self, value: Any) -> Any:
        torch: Any = sys.modules.get("torch")
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type):
            return value.__module__, value.__qualname__
        if isinstance(value, FunctionType):
            return _get_function_contents(value)
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if isinstance(value, BuiltinFunctionType):
            return value.__qualname__, value.__self__
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, MappingProxyType):
            return dict(value)
        if callable(value) or isinstance(value, classmethod):
            with suppress(AttributeError, KeyError):
                if not hasattr(type(value), "__getattr__"):
                    return type(value), value.__wrapped__
        if torch and isinstance(value, torch.Tensor):  # a pickled tensor contains an address
            tensor_bytes = (
                value.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8)
            )
            return str(value.dtype), str(value.device), tuple(value.shape), tensor_bytes.numpy()
        return self._reduce_value(value)

    def _reduce_value(self, value: Any) -> Any:
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduce_result = reducer(value) if reducer else value.__reduce_ex__(5)
        except Exception:  # `value` is unpicklable, such as a lock or an open file
            return _LIBRARY_OBJECT if self._digester.is_library_object(value) else type(value)
        if isinstance(reduce_result, str):
            return reduce_result
        constructor, constructor_args, state, list_items, dict_items = (
            *reduce_result,
            None,
            None,
            None,
        )[:5]
        if state is not None and self._digester.is_library_object(value):
            return _LIBRARY_OBJECT
        return constructor, constructor_args, state, list(list_items or ()), list(dict_items or ())


def _get_function_contents(function: FunctionType) -> tuple[Any, ...]:
    qualified_name = function.__module__, function.__qualname__
    if not is_user_file(function.__code__.co_filename) and not hasattr(function, "__wrapped__"):
        return (
            *qualified_name,
            function.__defaults__,
            _get_closure_values(function) if "<" in qualified_name[1] else (),
        )
    defaults = function.__defaults__, function.__kwdefaults__
    return (
        *qualified_name,
        function.__code__,
        defaults,
        _get_closure_values(function),
        vars(function),
    )


def _get_closure_values(function: FunctionType) -> list[object]:
    closure_values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the cell is empty
            closure_values.append(cell.cell_contents)
    return closure_values
