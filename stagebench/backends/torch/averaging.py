"""A running average of a model's weights."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn


class Average:
    """A running average of the tensors that `get_weights` returns.

    `get_weights` is called at each step, since a model may add parameters during training.
    """

    def __init__(self, get_weights: Callable[[], Iterable[Tensor]]) -> None:
        self._get_weights = get_weights
        self._weight_and_average_by_id: dict[int, tuple[Tensor, Tensor]] = {}
        self.update_average(1.0)

    @torch.no_grad()
    def update_average(self, fraction: float) -> None:
        """Interpolate the average linearly toward the weights by `fraction`.

        The average of a new parameter starts at its current value.
        """
        for weight in self._get_weights():
            if id(weight) in self._weight_and_average_by_id:
                self._weight_and_average_by_id[id(weight)][1].lerp_(weight, fraction)
            elif not nn.parameter.is_lazy(weight):
                self._weight_and_average_by_id[id(weight)] = weight, weight.clone()

    @torch.no_grad()
    def swap_weights(self) -> None:
        """Exchange the model's weights and their average."""
        # Clone all weights before overwriting any weight, since tied weights may share memory.
        trained_weights = [weight.clone() for weight, _ in self._weight_and_average_by_id.values()]
        for (weight, average), trained_weight in zip(
            self._weight_and_average_by_id.values(), trained_weights, strict=True
        ):
            weight.copy_(average)
            average.copy_(trained_weight)
