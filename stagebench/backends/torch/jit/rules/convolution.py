"""Convolution rules for the compiler. On a GPU, convolutions fall back to `vmap`.

A small convolution is a matrix product with its input's patches (im2col). The example dimension is
innermost, so that gathering patches copies long contiguous blocks. Any other convolution calls
torch's kernel.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stagebench.backends.torch.jit.compiler.tape import is_recording
from stagebench.backends.torch.jit.rules.batching import Batching, Rule, run_unbatched

MAX_PATCH_BYTES = 4 * 2**20
"""The patch matrix size above which im2col is memory-bound and torch's convolution is faster."""


@dataclass(frozen=True)
class Axis:
    """The sliding-window geometry along one spatial dimension."""

    length: int
    kernel_size: int
    stride: int
    padding: int
    dilation: int

    @property
    def output_length(self) -> int:
        receptive_field = self.dilation * (self.kernel_size - 1) + 1
        return (self.length + 2 * self.padding - receptive_field) // self.stride + 1

    def iter_taps(self) -> Iterator[slice]:
        """Yield, for each kernel position, the slice of the padded input that it reads."""
        for start in range(0, self.kernel_size * self.dilation, self.dilation):
            yield slice(start, start + (self.output_length - 1) * self.stride + 1, self.stride)


def build_axes(input: Tensor, *window_parameters: int | Sequence[int]) -> list[Axis]:
    """Return an `Axis` per spatial dimension of `input`, [examples, channels, *positions].

    Each of `window_parameters` has either one value per axis or one value for all axes.
    """
    spatial_shape = input.shape[2:]
    parameter_sequences = (
        window_parameter if isinstance(window_parameter, Sequence) else [window_parameter]
        for window_parameter in window_parameters
    )
    per_axis_parameters = (
        [*window_parameter] * (len(spatial_shape) // len(window_parameter))
        for window_parameter in parameter_sequences
    )
    return [
        Axis(*axis_fields) for axis_fields in zip(spatial_shape, *per_axis_parameters, strict=True)
    ]


class _Patches(torch.autograd.Function):
    """Patch extraction (im2col).

    Maps [replicas, channels, *positions, examples] to [replicas, channels, taps, *outputs,
    examples].
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, axes: Sequence[Axis]) -> Tensor:
        ctx.axes = axes
        padded_tensor, interior_index, window_indices = _allocate_padded_tensor(inputs, axes)
        padded_tensor[interior_index] = inputs
        return torch.stack([padded_tensor[window_index] for window_index in window_indices], dim=2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        padded_tensor, interior_index, window_indices = _allocate_padded_tensor(gradient, ctx.axes)
        for tap_index, window_index in enumerate(window_indices):
            padded_tensor[window_index].add_(gradient[:, :, tap_index])
        return padded_tensor[interior_index], None


def _allocate_padded_tensor(
    template_tensor: Tensor, axes: Sequence[Axis]
) -> tuple[Tensor, Any, list[Any]]:
    """Return a zero tensor of the padded shape, the interior's index, and each tap's index."""
    padded_lengths = (axis.length + 2 * axis.padding for axis in axes)
    interior_index = (slice(axis.padding, axis.padding + axis.length) for axis in axes)
    window_indices = itertools.product(*(axis.iter_taps() for axis in axes))
    return (
        template_tensor.new_zeros(
            *template_tensor.shape[:2], *padded_lengths, template_tensor.shape[-1]
        ),
        (..., *interior_index, slice(None)),
        [(..., *window_index, slice(None)) for window_index in window_indices],
    )


def _convolve_as_matmul(
    batching: Batching,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if groups != 1 or isinstance(padding, str) or input.dim() != weight.dim():
        return NotImplemented
    axes = build_axes(input, weight.shape[2:], stride, padding, dilation)
    output_shape = [axis.output_length for axis in axes]
    patch_size = math.prod(weight.shape[1:])
    if (
        not 0
        < input.itemsize * patch_size * math.prod(output_shape) * len(input)
        <= MAX_PATCH_BYTES
    ):
        return NotImplemented
    patches = batching.call_outside_vmap(
        _Patches.apply, batching.to_raw(input).movedim(1, -1), axes
    )
    weight_matrix = batching.to_raw(weight).flatten(2)
    patch_matrix = patches.view(batching.replica_count, patch_size, -1)
    output = (
        weight_matrix @ patch_matrix
        if bias is None
        else batching.to_raw(bias).unsqueeze(2).baddbmm(weight_matrix, patch_matrix)
    )
    return batching.wrap_tensor(output.unflatten(2, (*output_shape, -1)).movedim(-1, 1))


def _apply_convolution(
    function: Callable[..., Tensor], batching: Batching, *args: Any, **kwargs: Any
) -> Any:
    matmul_output = (
        _convolve_as_matmul(batching, *args, **kwargs) if is_recording() else NotImplemented
    )
    return (
        run_unbatched(function, batching, *args, **kwargs)
        if matmul_output is NotImplemented
        else matmul_output
    )


RULES: dict[Callable[..., Any], Rule] = {
    **{
        function: partial(_apply_convolution, function)
        for function in (torch.conv1d, torch.conv2d, torch.conv3d)
    },
    **{
        function: partial(run_unbatched, function)
        for function in (torch.conv_transpose1d, torch.conv_transpose2d)
    },
}
