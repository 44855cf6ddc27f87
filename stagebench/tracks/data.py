"""Batches of examples and data splits."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from stagebench.errors import BadInput
from stagebench.tracks.splitting import split_rows
from stagebench.tracks.streams import compute_rng_digest

Nested = Any
"""A tensor, or an arbitrarily nested dict or tuple of tensors."""


def map_tensors(
    function: Callable[..., Any], first_structure: Nested, *other_structures: Nested
) -> Nested:
    """Apply `function` to the corresponding tensors of identically nested structures."""
    if isinstance(first_structure, Tensor):
        return function(first_structure, *other_structures)
    if isinstance(first_structure, Mapping):
        return {
            key: map_tensors(function, child, *(structure[key] for structure in other_structures))
            for key, child in first_structure.items()
        }
    if isinstance(first_structure, tuple | list):
        mapped_children = [
            map_tensors(function, *children)
            for children in zip(first_structure, *other_structures, strict=True)
        ]
        # A named tuple is constructed with `_make`.
        return getattr(first_structure, "_make", type(first_structure))(mapped_children)
    return first_structure


def list_tensors(nested: Nested) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, nested)
    return tensors


def concatenate_examples(chunks: list[Nested]) -> Nested:
    """Concatenate `chunks` of examples along the first dimension."""
    return map_tensors(lambda *tensors: torch.cat(tensors), *chunks) if chunks[1:] else chunks[0]


class Batch(NamedTuple):
    """A batch of examples, indexed by the first dimension of every tensor."""

    inputs: Nested
    """A tensor, or a dict or tuple of tensors."""
    targets: Nested

    @property
    def size(self) -> int:
        return len(list_tensors(self.targets)[0])

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in list_tensors(self))

    def rows(self, index: Tensor | slice) -> "Batch":
        return map_tensors(lambda tensor: tensor[index], self)

    def to(self, device: str | torch.device) -> "Batch":
        return map_tensors(lambda tensor: tensor.to(device), self)

    def clone(self) -> "Batch":
        return map_tensors(Tensor.clone, self)

    def replace_tensors(self, tensors: Iterable[Tensor]) -> "Batch":
        """Return a batch with the same nested structure that contains `tensors`."""
        tensor_iterator = iter(tensors)
        return map_tensors(lambda _: next(tensor_iterator), self)


@dataclass(frozen=True)
class Task:
    """The data for building and fitting a model, excluding the validation and test splits."""

    train: Batch
    calibration: Batch | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)

    def to(self, device: torch.device) -> "Task":
        calibration = None if self.calibration is None else self.calibration.to(device)
        return replace(self, train=self.train.to(device), calibration=calibration)


class Splits:
    """A track's data. A split is `(inputs, targets)`, or a `Dataset` of such pairs."""

    def __init__(
        self, train: Any, validation: Any, test: Any, calibration: Any = None, **facts: Any
    ) -> None:
        train_batch, resample_examples = _load_examples("train", train)
        self.redraw = resample_examples
        """A function that resamples the training examples of a stochastic `Dataset`, or None."""
        calibration_batch = None if calibration is None else to_batch("calibration", calibration)
        self.task = Task(train_batch, calibration_batch, facts)
        self.validation = to_batch("validation", validation)
        self.test = to_batch("test", test)
        self.test_units = torch.arange(self.test.size)
        """The group index of each test row. Rows of a group, such as a patient, are dependent."""

    @property
    def tensors(self) -> list[Tensor]:
        return list_tensors([self.task.train, self.validation, self.test, self.task.calibration])

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @classmethod
    def at_random(cls, data: Any, *, validation: float = 0.2, test: float = 0.2) -> "Splits":
        """Shuffle `data` and hold out the given fractions. The test rows rotate with the seed."""
        all_examples, resample_examples = _load_examples("data", data)
        split_indices = split_rows(all_examples.size, validation=validation, test=test)
        splits = cls(*(all_examples.rows(row_indices) for row_indices in split_indices))
        if resample_examples:
            splits.redraw = lambda: resample_examples().rows(split_indices[0])
        return splits


def standardize_values(values: Tensor, train: Tensor) -> Tensor:
    """Return `values` as z-scores, using the mean and std of the non-NaN values in `train`."""
    mean = train.nanmean(0)
    std = (train - mean).square().nanmean(0).sqrt()
    return (values - mean) / torch.where(std > 1e-12 * mean.abs(), std, 1)


def to_batch(split_name: str, split_data: Any) -> Batch:
    """Convert a split to a `Batch` of tensors, with floating-point values in float32."""
    if isinstance(split_data, Dataset):
        # Without an explicit generator, DataLoader would advance the global RNG.
        split_data = concatenate_examples(
            list(DataLoader(split_data, batch_size=4096, generator=torch.Generator()))
        )
        split_data = [
            tuple(column) if isinstance(column, list) else column
            for column in _require_pair(split_name, split_data)
        ]
    inputs, targets = _require_pair(split_name, split_data)
    targets = _to_tensors(targets, example_count=None)
    batch = Batch(_to_tensors(inputs, len(list_tensors(targets)[0])), targets)
    for tensor in list_tensors(batch):
        if not len(tensor) or len(tensor) != batch.size:
            raise BadInput(
                f"the {split_name} split has {len(tensor)} inputs and {batch.size} targets"
            )
    return batch


def _require_pair(split_name: str, split_data: Any) -> Any:
    if isinstance(split_data, Mapping) or len(split_data) != 2:
        data_description = (
            "a dict" if isinstance(split_data, Mapping) else f"{len(split_data)} items"
        )
        raise BadInput(
            f"the {split_name} split must be (inputs, targets), got {data_description}; "
            "pass multiple inputs as a nested dict or tuple"
        )
    return split_data


def _to_tensors(nested_data: Any, example_count: int | None) -> Nested:
    if isinstance(nested_data, Mapping):
        return {key: _to_tensors(child, example_count) for key, child in nested_data.items()}
    # A tuple with one item per example, as produced by `zip`, is a single column.
    if (
        isinstance(nested_data, tuple)
        and len(nested_data) != example_count
        and all(map(_is_column, nested_data))
    ):
        return tuple(_to_tensors(child, example_count) for child in nested_data)
    tensor = torch.as_tensor(nested_data)
    return tensor.float() if tensor.is_floating_point() else tensor


def _is_column(element: Any) -> bool:
    return isinstance(element, Mapping | tuple | list) or getattr(element, "ndim", 0) > 0


def _load_examples(split_name: str, split_data: Any) -> tuple[Batch, Callable[[], Batch] | None]:
    """Return the examples and, if `split_data` is stochastic, a resampling function."""
    read_batch = partial(to_batch, split_name, split_data)
    initial_rng_digest = compute_rng_digest()
    examples = read_batch()
    if not isinstance(split_data, Dataset):
        return examples, None
    # A Dataset may use a private generator, which only a second read can detect.
    is_stochastic = compute_rng_digest() != initial_rng_digest or not all(
        map(torch.equal, list_tensors(examples), list_tensors(read_batch()))
    )
    return examples, read_batch if is_stochastic else None
