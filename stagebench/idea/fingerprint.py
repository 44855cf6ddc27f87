"""Compute a pickle-based digest of the state of Python objects.

A digest can prove that two states differ, but not that they are equal, because an object may have
state that pickle cannot access. The digest is thus used only to disable an optimization.
"""

import hashlib
import io
import math
import operator
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from stagebench.idea.base import Idea
from stagebench.idea.content_pickler import ContentPickler
from stagebench.records.config import Config

SAMPLE_SIZE = 2**16
"""The approximate number of values that are sampled from a larger array."""
_IGNORED_ATTRIBUTES = {
    *("_seed", "_abc_impl", "training"),
    *("_flat_weights", "_flat_weight_refs", "flatten_parameters"),  # set by recurrent layers
}


@dataclass(frozen=True)
class Fingerprint:
    """A digest of Python state at one point in time."""

    digest: object
    tensors: Sequence[tuple[Tensor, int]] = field(default=(), compare=False)
    """The tensors that are digested by value, each with its version counter."""

    def is_unmodified_since(self, old_fingerprint: "Fingerprint") -> bool:
        """Return whether the digests are equal and no tensor was written after `old_fingerprint`.

        A modified tensor may have held different values between the two fingerprints.
        """
        versions = (
            [(id(tensor), version) for tensor, version in fingerprint.tensors]
            for fingerprint in (self, old_fingerprint)
        )
        return self == old_fingerprint and operator.eq(*versions)


def compute_fingerprint(
    modules: Sequence[ModuleType], *objects: object, metadata_only: Iterable[Tensor] = ()
) -> Fingerprint:
    """Return the fingerprint of the user's `modules` and of `objects`.

    The values of the tensors in `metadata_only` are ignored. An unpicklable object, such as a
    generator, produces a fingerprint that equals no other.
    """
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, modules, metadata_only)
    try:
        pickler.dump([objects, *map(_get_attributes, modules)])
    except Exception:
        return Fingerprint(object())
    return Fingerprint(hashlib.sha256(buffer.getbuffer()).digest(), pickler.tensors)


class _Pickler(ContentPickler):
    """A pickler of the state that a training step may change."""

    def __init__(
        self, file: io.BytesIO, modules: Sequence[ModuleType], metadata_only: Iterable[Tensor]
    ) -> None:
        super().__init__(file, protocol=4)
        self._user_module_names = {module.__name__ for module in modules}
        self._metadata_only_indices = {
            id(tensor): index for index, tensor in enumerate(metadata_only)
        }
        self.tensors: list[tuple[Tensor, int]] = []

    def _get_contents(self, obj: Any) -> Any:
        if isinstance(obj, Tensor):
            metadata = tuple(obj.shape), str(obj.dtype), obj.requires_grad
            if id(obj) in self._metadata_only_indices:
                return metadata, self._metadata_only_indices[id(obj)]
            self.tensors.append((obj, obj._version))
            return metadata, _sample_tensor(obj)
        if isinstance(obj, np.ndarray) and obj.dtype != object:
            return obj.shape, obj.flat[:: math.ceil(obj.size / SAMPLE_SIZE) or 1].tobytes()
        if isinstance(obj, nn.Module):
            return type(obj), _get_module_contents(obj)
        if isinstance(obj, Config):
            return {
                attribute_name: attribute
                for attribute_name, attribute in vars(obj).items()
                if attribute_name[0] != "_"
            }
        if isinstance(obj, type):
            is_user_defined = obj.__module__ in self._user_module_names
            return obj.__qualname__, (
                obj.__bases__,
                _get_attributes(obj),
            ) if is_user_defined else obj.__module__
        if isinstance(obj, FunctionType):
            return _get_function_contents(
                obj, is_user_defined=obj.__module__ in self._user_module_names
            )
        if isinstance(obj, MethodType):
            return obj.__self__, obj.__func__
        if isinstance(obj, ModuleType | BuiltinFunctionType):
            return obj.__name__
        if isinstance(obj, RemovableHandle | weakref.ref) or hasattr(type(obj), "__get__"):
            return type(obj).__name__
        if isinstance(obj, Idea):
            return type(obj), _get_attributes(obj)
        return NotImplemented


def _get_attributes(owner: object) -> dict[str, Any]:
    return {
        attribute_name: attribute
        for attribute_name, attribute in vars(owner).items()
        if not attribute_name.startswith("__") and attribute_name not in _IGNORED_ATTRIBUTES
    }


def _get_module_contents(module: nn.Module) -> dict[str, Any]:
    # Hook keys come from a process-wide counter, so the keys are omitted.
    return {
        attribute_name: list(attribute.values())
        if "_hooks" in attribute_name and isinstance(attribute, Mapping)
        else attribute
        for attribute_name, attribute in _get_attributes(module).items()
        if not (isinstance(attribute, Mapping) and not attribute)
    }


def _get_function_contents(function: FunctionType, *, is_user_defined: bool) -> tuple[Any, ...]:
    code = function.__code__
    closure_values = []
    closure_cells = function.__closure__ if is_user_defined else None
    for cell in closure_cells or ():
        with suppress(ValueError):  # the cell is empty
            closure_values.append(cell.cell_contents)
    function_state = (
        (function.__defaults__, function.__kwdefaults__, vars(function)) if is_user_defined else ()
    )
    # Two lambdas may share a line and their bytecode, but not their columns.
    source_location = code.co_filename, code.co_firstlineno, code.co_linetable
    return source_location, code.co_code, closure_values, *function_state


def _sample_tensor(tensor: Tensor) -> bytes:
    flat_tensor = tensor.detach().to_dense().reshape(-1)
    sample = flat_tensor[:: math.ceil(len(flat_tensor) / SAMPLE_SIZE) or 1].cpu().clone()
    return sample.contiguous().view(torch.uint8).numpy().tobytes()
