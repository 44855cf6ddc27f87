"""Record a computation's kernel calls, below the level of modules, `vmap`, autograd and views."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from stagebench.backends.torch.jit import internals
from stagebench.backends.torch.jit.compiler.buffers import Buffers
from stagebench.backends.torch.jit.compiler.views import View, collect_views
from stagebench.errors import JitUnsupportedError

aten = torch.ops.aten
GENERATOR = object()
"""The placeholder argument for the running replica's random generator."""
_LITERAL_OPERATIONS = {"lift_fresh", "scalar_tensor", "arange", "linspace", "eye", "full"}
_active_tapes: list["Tape"] = []


@dataclass(frozen=True)
class Call:
    """A torch operation, with views in place of tensors."""

    operation: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: Sequence[View | None]

    @property
    def views(self) -> list[View]:
        return collect_views([*self.args, *self.kwargs.values(), *self.results])


def is_recording() -> bool:
    return bool(_active_tapes)


class Tape(internals.DispatchMode):
    """The recorded calls of one run of `function`.

    Of the tensors that `function` reads, only `arguments` may change between runs.
    """

    def __init__(self, function: Callable[[], Tensor], arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        output_buffer = torch.empty(0, dtype=torch.uint8)
        # A weak reference lets a storage's data be freed, but prevents reuse of its identity.
        storage_references = (
            StorageWeakRef(tensor.untyped_storage()) for tensor in (*arguments, output_buffer)
        )
        self._buffer_ids = {
            storage_reference: buffer_id
            for buffer_id, storage_reference in enumerate(storage_references)
        }
        self.buffers = Buffers(len(arguments) + 1)
        _active_tapes.append(self)
        try:
            with self:
                function_output = function()
                output_copy = (
                    output_buffer.resize_(function_output.nbytes)
                    .view(function_output.dtype)
                    .view(function_output.shape)
                )
                self.arguments = [*arguments, output_copy.copy_(function_output)]
                """The arguments, followed by the function's result."""
        finally:
            _active_tapes.pop()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        return_value = func(*args, **kwargs)
        if _is_literal(func):  # copy the literal to a scratch buffer, which later calls may mutate
            operand_views = [
                self._to_views(return_value, is_result=True),
                self._to_views(return_value.clone()),
            ]
            self.calls.append(Call(aten.copy_.default, operand_views, {}, operand_views[:1]))
        elif func is internals.READ_SCALAR and return_value is True:
            # Record a true condition, as in a distribution's argument validation, as an assertion.
            self.calls.append(Call(internals.ASSERT, self._to_views(args), {}, []))
        elif not _is_view_operation(func):
            self._record_call(
                func,
                args,
                kwargs,
                return_value if isinstance(return_value, tuple | list) else [return_value],
            )
        return return_value

    def _record_call(
        self, func: Any, args: Any, kwargs: dict[str, Any], results: Sequence[Any]
    ) -> None:
        args = self._to_views(args)
        kwargs = {
            argument_name: self._to_views(argument) for argument_name, argument in kwargs.items()
        }
        buffer_count = len(self.buffers)
        result_views = self._to_views(results, is_result=True)
        if not all(view is None or isinstance(view, View) for view in result_views):
            if not func.__name__.startswith(("is_same_size", "sym_")):
                raise JitUnsupportedError(f"{func.__name__} reads a tensor's value into Python")
        elif (schema := internals.get_schema(func)).is_mutable:
            if not all(return_spec.alias_info for return_spec in schema.returns):
                raise JitUnsupportedError(f"{func.__name__} cannot be compiled")
            written_views = collect_views(result_views if any(result_views) else args[:1])
            if any(view.buffer_id in self.buffers.constants for view in written_views):
                raise JitUnsupportedError(
                    f"{func.__name__} mutates a tensor that is not part of the replica's state"
                )
            self.calls.append(Call(func, args, kwargs, result_views))
        # Skip a call that only aliases a buffer. A call with no result is an assertion.
        elif (
            len(self.buffers) > buffer_count or not any(result_views)
        ) and "empty" not in func.__name__:
            self.calls.append(Call(func, args, kwargs, result_views))

    def _to_views(self, argument: Any, *, is_result: bool = False) -> Any:
        """Replace the tensors in `argument` with views, adding a buffer for each new storage."""
        if isinstance(argument, tuple | list):
            return [self._to_views(element, is_result=is_result) for element in argument]
        if not isinstance(argument, Tensor):
            return GENERATOR if isinstance(argument, torch.Generator) else argument
        is_supported = (
            argument.is_cpu and argument.layout == torch.strided and not argument.is_complex()
        )
        if not is_supported or internals.is_symbolic_zero(argument):
            raise JitUnsupportedError(
                "the code uses complex or sparse tensors, or forward-mode derivatives"
            )
        storage = argument.untyped_storage()
        buffers = self.buffers
        buffer_id = self._buffer_ids.get(storage_reference := StorageWeakRef(storage))
        if buffer_id is None:
            buffer_id = buffers.add_scratch(0) if is_result else buffers.add_constant(storage)
            self._buffer_ids[storage_reference] = buffer_id
        if buffer_id in buffers.scratch_sizes:
            buffers.scratch_sizes[buffer_id] = (
                storage.nbytes()
            )  # `out=` may have resized the storage
        storage_offset = int(argument.storage_offset())
        return View(
            buffer_id, storage_offset, (*argument.shape,), argument.stride(), argument.dtype
        )


@cache
def _is_literal(func: Any) -> bool:
    schema = internals.get_schema(func)
    takes_tensor = "Tensor" in schema.overload_name or schema.is_mutable
    return func.overloadpacket.__name__ in _LITERAL_OPERATIONS and not takes_tensor


@cache
def _is_view_operation(func: Any) -> bool:
    return func.is_view or torch.Tag.inplace_view in func.tags
