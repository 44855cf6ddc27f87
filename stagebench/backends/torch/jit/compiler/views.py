"""Tensor metadata: buffer, offset, shape, strides and dtype."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch


class View(NamedTuple):
    """A strided view of a buffer. As in torch, the offset and strides are in elements."""

    buffer_id: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype = torch.float32

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)

    @property
    def transposed(self) -> Self:
        *outer_dims, row_dim, column_dim = range(len(self.shape))
        return self.permute([*outer_dims, column_dim, row_dim])

    @property
    def memory_order(self) -> list[int]:
        """Return the dimensions, outermost first. Broadcast dimensions count as outermost."""
        return sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim] or -math.inf)

    @property
    def is_broadcast(self) -> bool:
        """Return whether any dimension longer than 1 has stride 0."""
        return any(
            length > 1 and not stride
            for length, stride in zip(self.shape, self.strides, strict=True)
        )

    def may_overlap(self, other_view: "View") -> bool:
        if self.buffer_id != other_view.buffer_id:
            return False
        return self.offset <= other_view.last_offset and other_view.offset <= self.last_offset

    @property
    def last_offset(self) -> int:
        lengths_and_strides = zip(self.shape, self.strides, strict=True)
        return self.offset + sum((length - 1) * stride for length, stride in lengths_and_strides)

    def is_contiguous_along(self, dim: int) -> bool:
        """Return whether consecutive elements along `dim` are adjacent in memory."""
        return self.strides[dim] == 1 or self.shape[dim] == 1

    def permute(self, dims: Sequence[int]) -> Self:
        shape, strides = (
            tuple([per_dim_values[dim] for dim in dims])
            for per_dim_values in (self.shape, self.strides)
        )
        return self._replace(shape=shape, strides=strides)

    def expand(self, shape: tuple[int, ...]) -> Self:
        if shape == self.shape:
            return self
        trailing_strides = [
            stride * (length != 1) for length, stride in zip(self.shape, self.strides, strict=True)
        ]
        return self._replace(
            shape=shape, strides=(*[0] * (len(shape) - len(trailing_strides)), *trailing_strides)
        )

    def narrow(self, dim: int, start: int, length: int) -> Self:
        shape = list(self.shape)
        shape[dim] = min(length, shape[dim] - start)
        return self._replace(offset=self.offset + start * self.strides[dim], shape=tuple(shape))

    def split_panels(self, panel_width: int) -> Self:
        """Split the columns into panels of `panel_width`, along a new dimension before the rows."""
        (*outer_shape, row_count, column_count), (*outer_strides, row_stride, column_stride) = (
            self.shape,
            self.strides,
        )
        shape = (*outer_shape, column_count // panel_width, row_count, panel_width)
        return self._replace(
            shape=shape,
            strides=(*outer_strides, panel_width * column_stride, row_stride, column_stride),
        )

    def reshape_row(self, shape: tuple[int, ...]) -> Self:
        """Reshape a single-row view to `shape`."""
        strides = (self.strides[-1] * math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return self._replace(shape=shape, strides=tuple(strides))

    def unsqueeze(self, dim: int) -> Self:
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(dim, 1)
        strides.insert(dim, 0)
        return self._replace(shape=tuple(shape), strides=tuple(strides))


def collect_views(arguments: Sequence[Any]) -> list[View]:
    """Return the views in `arguments`, including those in nested lists one level deep."""
    flattened_arguments = (
        element
        for argument in arguments
        for element in (argument if type(argument) is list else [argument])
    )
    return [element for element in flattened_arguments if type(element) is View]


def coalesce_dims(views: Sequence[View]) -> list[View]:
    """Merge the dimensions of same-shape `views` where possible, in `views[0].memory_order`."""
    first_view = views[0]
    merged_shape: list[int] = []
    strides_by_dim: list[list[int]] = []
    for dim in (dim for dim in first_view.memory_order if first_view.shape[dim] != 1):
        length, view_strides = first_view.shape[dim], [view.strides[dim] for view in views]
        if strides_by_dim and strides_by_dim[-1] == [length * stride for stride in view_strides]:
            merged_shape[-1], strides_by_dim[-1] = merged_shape[-1] * length, view_strides
        else:
            merged_shape.append(length)
            strides_by_dim.append(view_strides)
    strides_by_view = zip(*strides_by_dim or [[1] * len(views)], strict=True)
    return [
        View(view.buffer_id, view.offset, tuple(merged_shape or [1]), view_strides)
        for view, view_strides in zip(views, strides_by_view, strict=True)
    ]
