"""Lowering rules from torch operations to kernel launches."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from stagebench.backends.torch.jit import internals
from stagebench.backends.torch.jit.compiler import normalization
from stagebench.backends.torch.jit.compiler.formulas import FORMULAS, NoKernelError, emit_copy
from stagebench.backends.torch.jit.compiler.launches import Launch, LaunchBuilder, PointwiseOp
from stagebench.backends.torch.jit.compiler.tape import Call
from stagebench.backends.torch.jit.compiler.vectors import Value
from stagebench.backends.torch.jit.compiler.views import View

MIN_CONTIGUOUS_COPY_SIZE = 1024
"""The minimum element count at which a strided tensor is made contiguous before a torch call."""


def lower_call(
    call: Call, create_builder: Callable[[], LaunchBuilder]
) -> list[Launch | PointwiseOp | Call]:
    """Lower `call` to launches, or to a torch call if no kernel supports it."""
    operation_name, parameter_defaults = _get_signature(call.operation)
    if operation_name == "masked_fill" and (steps := _lower_masked_fill(create_builder(), call)):
        return steps
    if operation_name in _RULES and all(
        view.dtype == torch.float32 and view.element_count for view in call.views
    ):
        remaining_args = (
            call.kwargs.get(parameter_name, default_value)
            for parameter_name, default_value in parameter_defaults[len(call.args) :]
        )
        with contextlib.suppress(NoKernelError):
            _RULES[operation_name](
                builder := create_builder(), *call.results, *call.args, *remaining_args
            )
            return [*builder.steps]
    if (
        internals.get_schema(call.operation).is_mutable
        or torch.Tag.pointwise in call.operation.tags
    ):
        return [call]
    builder = create_builder()
    args = [_make_contiguous(builder, arg) if type(arg) is View else arg for arg in call.args]
    return [*builder.steps, replace(call, args=args)]


def _lower_masked_fill(
    builder: LaunchBuilder, call: Call
) -> list[Launch | PointwiseOp | Call] | None:
    """Lower `masked_fill`, or return None if its operands are unsupported.

    The kernels support only float32, so torch converts the mask, which is usually small.
    """
    output_view, (source_operand, mask_view, fill_value) = call.views[-1], call.args
    if (
        output_view.dtype != torch.float32
        or not (mask_view.shape and output_view.element_count)
        or isinstance(fill_value, View)
    ):
        return None
    float_mask = builder.allocate_scratch(mask_view.shape)
    builder.emit_pointwise(
        _select_masked, output_view, source_operand, float_mask, builder.to_operand(fill_value)
    )
    return [
        Call(torch.ops.aten.copy_.default, [float_mask, mask_view], {}, [float_mask]),
        *builder.steps,
    ]


def _select_masked(x: Value, mask: Value, fill_value: Value) -> Value:
    return x.replace_where(mask > 0, fill_value)


def _make_contiguous(builder: LaunchBuilder, view: View) -> View:
    if (
        view.dtype != torch.float32
        or view.element_count < MIN_CONTIGUOUS_COPY_SIZE
        or view.strides[-1] <= 1
    ):
        return view
    return (
        builder.emit_pointwise(emit_copy, builder.allocate_scratch(view.shape), view)
        if len(view.shape) > 1
        else view
    )


@cache
def _get_signature(operation: Any) -> tuple[str, list[tuple[str, Any]]]:
    """Return the operation's name without the in-place suffix, and its parameter defaults."""
    schema = internals.get_schema(operation)
    operation_name = schema.name.removeprefix("aten::").removesuffix("_")
    return operation_name, [
        (argument.name, argument.default_value)
        for argument in schema.arguments
        if not argument.is_out
    ]


def _lower_pointwise(
    formula_name: str, builder: LaunchBuilder, output_view: View, *arguments: Any
) -> None:
    operand_count = 2 if formula_name in ("add", "sub", "rsub", "mul", "div") else 0
    builder.emit_pointwise(
        FORMULAS[formula_name],
        output_view,
        *map(builder.to_operand, arguments[:operand_count]),
        *arguments[operand_count:],
    )


def _lower_copy(
    builder: LaunchBuilder, output_view: View, source_operand: View | float, *_: Any
) -> View:
    return builder.emit_pointwise(emit_copy, output_view, builder.to_operand(source_operand))


def _lower_fill(fill_value: float, builder: LaunchBuilder, output_view: View, *_: Any) -> None:
    _lower_copy(builder, output_view, fill_value)


def _lower_cat(
    builder: LaunchBuilder, output_view: View, input_views: Sequence[View], dim: int
) -> None:
    start_index = 0
    for input_view in input_views:
        builder.emit_pointwise(
            emit_copy, output_view.narrow(dim, start_index, input_view.shape[dim]), input_view
        )
        start_index += input_view.shape[dim]


def _lower_stack(
    builder: LaunchBuilder, output_view: View, input_views: Sequence[View], dim: int
) -> None:
    dim %= len(output_view.shape)
    _lower_cat(builder, output_view, [input_view.unsqueeze(dim) for input_view in input_views], dim)


def _lower_slice_backward(
    builder: LaunchBuilder,
    output_view: View,
    gradient: View,
    _: Any,
    dim: int,
    start: int,
    end: int,
    step: int,
) -> None:
    if step != 1:
        raise NoKernelError
    start = slice(start, end).indices(output_view.shape[dim])[0]
    _lower_copy(
        builder,
        _lower_copy(builder, output_view, 0).narrow(dim, start, gradient.shape[dim]),
        gradient,
    )


def _lower_select_backward(
    builder: LaunchBuilder, output_view: View, gradient: View, _: Any, dim: int, index: int
) -> None:
    dim, index = dim % len(output_view.shape), index % output_view.shape[dim]
    _lower_slice_backward(
        builder, output_view, gradient.unsqueeze(dim), _, dim, index, index + 1, 1
    )


def _lower_sum(
    builder: LaunchBuilder, output_view: View, source_operand: View, dims: Any = None, *_: Any
) -> None:
    builder.emit_pointwise(emit_copy, *_emit_sums(builder, output_view, source_operand, dims))


def _lower_mean(
    builder: LaunchBuilder, output_view: View, source_operand: View, dims: Any = None, *_: Any
) -> None:
    _lower_pointwise(
        "div",
        builder,
        *_emit_sums(builder, output_view, source_operand, dims),
        source_operand.element_count // output_view.element_count,
    )


def _emit_sums(
    builder: LaunchBuilder, output_view: View, source_operand: View, dims: Any
) -> tuple[View, View]:
    """Emit a sum along `dims`, and return `output_view` with `dims` restored, and `sum_view`."""
    rank = len(source_operand.shape)
    sum_view = builder.emit_reduction(FORMULAS["add"], 0, source_operand, dims or range(rank))
    if len(output_view.shape) < rank:
        for dim in sorted(reduced_dim % rank for reduced_dim in dims or range(rank)):
            output_view = output_view.unsqueeze(dim)
    return output_view, sum_view


def _lower_addmm(
    builder: LaunchBuilder,
    output_view: View,
    addend: View,
    left_matrix: View,
    right_matrix: View,
    beta: float,
    alpha: float,
) -> None:
    if not beta == alpha == 1:
        raise NoKernelError
    builder.emit_matmul(output_view, left_matrix, right_matrix, addend)


_RULES: dict[str, Callable[..., object]] = {
    **{formula_name: partial(_lower_pointwise, formula_name) for formula_name in FORMULAS},
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), partial(_lower_fill, 0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), partial(_lower_fill, 1)),
    **dict.fromkeys(("clone", "_to_copy"), _lower_copy),
    **dict.fromkeys(
        ("copy", "fill"),
        lambda builder, output_view, _, source_operand, *__: _lower_copy(
            builder, output_view, source_operand
        ),
    ),
    **dict.fromkeys(("mm", "bmm"), LaunchBuilder.emit_matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _lower_addmm),
    "_log_softmax": normalization.lower_log_softmax,
    "_log_softmax_backward_data": normalization.lower_log_softmax_backward,
    "_softmax": normalization.lower_softmax,
    "_softmax_backward_data": normalization.lower_softmax_backward,
    "native_layer_norm": normalization.lower_layer_norm,
    "native_layer_norm_backward": normalization.lower_layer_norm_backward,
    "cat": _lower_cat,
    "mean": _lower_mean,
    "select_backward": _lower_select_backward,
    "slice_backward": _lower_slice_backward,
    "stack": _lower_stack,
    "sum": _lower_sum,
}
