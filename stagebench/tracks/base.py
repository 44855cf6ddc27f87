"""The base classes of tracks."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stagebench.errors import BadInput
from stagebench.models.mlp import mlp
from stagebench.records.config import Config
from stagebench.records.plan import Metric
from stagebench.tracks.data import Batch, Splits, Task

MSE = Metric("mse", better="lower", scale="log", margin=0.05)
ACCURACY = Metric("accuracy", better="higher", margin=0.005)
CROSS_ENTROPY = Metric("cross_entropy", better="lower", margin=0.01)


class Track:
    """A benchmark task. Subclasses implement `data`; the default is regression with a small MLP."""

    name = ""
    model_name = "mlp"
    metrics: tuple[Metric, ...] = (MSE,)
    """The metrics that `score` returns. The first is primary, unless the idea sets `metric`."""
    costly_metrics: tuple[Metric, ...] = ()
    """The metrics that `evaluate` returns. Each is computed only on an idea's request."""
    row_means: tuple[str, ...] = ()
    """The names of the `metrics` that are means over rows, which allows a faster jackknife."""
    space: Mapping[str, Any] = {
        "lr": [0.001, 0.003, 0.01, 0.03, 0.1],
        "epochs": 20,
        "batch_size": 64,
        "hidden": 64,
    }
    """Hyperparameters that both arms share. A subclass's `space` extends this mapping.

    `{"epochs": None, "steps": 500}` sets the training length in steps.
    """
    simulated = False
    """Whether `data` draws new data for each seed."""

    def data(self, config: Config) -> Splits:
        """Return the data splits. Random draws in this method are seeded."""
        raise NotImplementedError(f"{type(self).__name__} needs a data() method")

    def model(self, task: Task, config: Config) -> nn.Module:
        return mlp(_count_features(task), config.hidden, task.train.targets[0].numel())

    def optimizer(self, model: Any, config: Config) -> Any:
        """Return the baseline's optimizer, or a list of optimizers."""
        return torch.optim.Adam(model.parameters(), lr=config.lr)

    def schedule(self, optimizer: Any, steps: int, config: Config) -> Any:
        """Return the baseline's scheduler for `optimizer`, stepped after each of `steps` steps."""
        return None

    def loss(self, prediction: Tensor, targets: Tensor) -> Tensor:
        return (prediction.reshape(targets.shape) - targets).square().mean()

    def score(self, prediction: Tensor, targets: Tensor) -> Mapping[str, Tensor | float]:
        return {"mse": Track.loss(self, prediction, targets)}

    def evaluate(self, model: Any, batch: Batch, names: Collection[str]) -> Mapping[str, Tensor]:
        """Compute the `costly_metrics` listed in `names` for one trained model."""
        raise NotImplementedError(f"{type(self).__name__} needs an evaluate() method")


class Classification(Track):
    """A track whose targets are zero-based class indices."""

    metrics = (ACCURACY, CROSS_ENTROPY)

    def model(self, task: Task, config: Config) -> nn.Module:
        class_count = task.facts.get("classes", int(task.train.targets.max()) + 1)
        return mlp(_count_features(task), config.hidden, class_count)

    def loss(self, prediction: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(prediction, targets)

    def score(self, prediction: Tensor, targets: Tensor) -> Mapping[str, Tensor | float]:
        return {
            "accuracy": (prediction.argmax(-1) == targets).double().mean(),
            "cross_entropy": functional.cross_entropy(prediction, targets),
        }


def _count_features(task: Task) -> int:
    if not isinstance(task.train.inputs, Tensor):
        raise BadInput("the default MLP takes one input tensor: define model() for multiple inputs")
    return task.train.inputs.shape[1]
