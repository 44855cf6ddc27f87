"""Every use of torch's private interfaces in the JIT.

Another torch version may change these interfaces. The reference run then fails, and the eager
loop runs.
"""

from collections.abc import Callable, Iterator
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.utils._python_dispatch import TorchDispatchMode

_vmap: Any = _functorch

# Convert between batched and underlying tensors. The public API has too much per-call overhead.
get_vmap_level = _vmap.current_level
is_batched = _vmap.is_batchedtensor
unwrap_batched = _vmap.get_unwrapped
get_batch_dimension = _vmap.maybe_get_bdim
add_batch_dimension = _vmap._add_batch_dim
pop_vmap_layer = _vmap.pop_dynamic_layer_stack
push_vmap_layer = _vmap.push_dynamic_layer_stack

READ_SCALAR = torch.ops.aten._local_scalar_dense.default
ASSERT = torch.ops.aten._assert_async.default


class DispatchMode(TorchDispatchMode):
    """A mode that intercepts calls to torch's kernels."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping Dynamo would add overhead to every call


def get_schema(operation: Any) -> Any:
    return operation._schema


def get_raw_operation(operation: Any) -> Any:
    """Return the operation without its Python wrapper."""
    return operation._op


@cache
def find_out_variant(operation: Any) -> tuple[Any, str] | None:
    """Return the single-result `out=` overload of `operation`, and the `out` parameter's name."""
    return_types = [str(return_spec.type) for return_spec in get_schema(operation).returns]
    if return_types != ["Tensor"] or torch.Tag.dynamic_output_shape in operation.tags:
        return None
    expected_parameters = [
        (argument.name, str(argument.type)) for argument in get_schema(operation).arguments
    ]
    for overload_name in operation.overloadpacket.overloads():
        overload = getattr(operation.overloadpacket, overload_name)
        input_parameters = [
            (argument.name, str(argument.type))
            for argument in get_schema(overload).arguments
            if not argument.is_out
        ]
        out_names = [
            argument.name for argument in get_schema(overload).arguments if argument.is_out
        ]
        # A generated overload only calls the operation and copies the result.
        if (
            len(out_names) == 1
            and input_parameters == expected_parameters
            and torch.Tag.generated not in overload.tags
        ):
            return overload, out_names[0]
    return None


@cache
def strip_mode_dispatch(function: Any) -> Callable[..., Any]:
    """Return a copy of a torch Python function that does not dispatch to a function mode."""
    dispatch_check_names = (
        global_name
        for global_name in function.__globals__
        if global_name.startswith("has_torch_function")
    )
    patched_globals = function.__globals__ | dict.fromkeys(dispatch_check_names, lambda *_: False)
    patched_function = FunctionType(
        function.__code__, patched_globals, argdefs=function.__defaults__
    )
    patched_function.__kwdefaults__ = function.__kwdefaults__
    return patched_function


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Return whether `tensor` is a zero without storage, as forward-mode autodiff creates."""
    return tensor._is_zerotensor()


def get_tensor_dicts(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Return the dicts in which `module` stores its direct tensors."""
    return module._parameters, module._buffers, vars(module)


def iter_backward_hooks(model: nn.Module) -> Iterator[object]:
    hook_dicts = [nn.modules.module._global_backward_hooks]
    for module in model.modules():
        hook_dicts += [module._backward_hooks, module._backward_pre_hooks]
    for weight in model.parameters():
        hook_dicts += [weight._backward_hooks or {}, weight._post_accumulate_grad_hooks or {}]
    return (hook for hook_dict in hook_dicts for hook in hook_dict.values())


def has_step_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
