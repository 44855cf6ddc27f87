"""Serialize and restore a model's tensors."""

from collections.abc import Iterator
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn


def serialize_weights(model: nn.Module) -> bytes:
    tensors = {
        qualified_name: vars(module)[attribute_name]
        for qualified_name, module, attribute_name in iterate_unregistered_tensors(model)
    }
    tensors |= model.state_dict()
    return safetensors.torch.save(
        {
            qualified_name: _to_serializable(tensor)
            for qualified_name, tensor in tensors.items()
            if _has_values(tensor)
        }
    )


def restore_weights(model: nn.Module, serialized_weights: bytes) -> None:
    tensors = safetensors.torch.load(serialized_weights)
    for qualified_name, module, attribute_name in iterate_unregistered_tensors(model):
        vars(module)[attribute_name] = tensors.pop(qualified_name, vars(module)[attribute_name])
    state_dict = model.state_dict()
    # Training may have added unregistered tensors, which have no key in the state dict.
    for qualified_name in tensors.keys() - state_dict.keys():
        module_path, _, attribute_name = qualified_name.rpartition(".")
        vars(model.get_submodule(module_path))[attribute_name] = tensors.pop(qualified_name)
    model.load_state_dict(
        {
            qualified_name: state_entry
            for qualified_name, state_entry in state_dict.items()
            if not _has_values(state_entry)
        }
        | tensors
    )
    model.eval()


def iterate_unregistered_tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield (qualified name, module, attribute name) of each tensor set as `self.x = tensor`."""
    for module_path, module in model.named_modules():
        for attribute_name, attribute_value in vars(module).items():
            if isinstance(attribute_value, Tensor):
                yield f"{module_path}.{attribute_name}".lstrip("."), module, attribute_name


def _has_values(value: Any) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)


def _to_serializable(tensor: Tensor) -> Tensor:
    dense_tensor = tensor.detach().to_dense().cpu()
    # A view is copied to avoid saving its whole storage. safetensors does not support complex128.
    dtype = torch.complex64 if dense_tensor.is_complex() else dense_tensor.dtype
    return dense_tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
