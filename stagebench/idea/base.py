"""The `Idea` base class and helpers for calling its hooks."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from stagebench.errors import BadInput
from stagebench.records.config import Config
from stagebench.records.plan import Claim
from stagebench.tracks.data import Batch, Task
from stagebench.tracks.streams import Stream

_needs_closure_cache: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


class Idea:
    """One change to the baseline, defined for a single training. Defaults equal the baseline."""

    track: Any = "dynamics"
    """A bundled track's name or a `Track` class. Inside a method, the active track instance."""
    fits: Sequence[str] | None = None
    """The names of the compatible tracks, or None if every track is compatible."""
    space: Mapping[str, Any] = {}
    """A value, list or Optuna distribution per hyperparameter. Both arms sweep the track's."""
    learning_rates: Sequence[float] = ()
    """Replaces the track's learning rates in the idea arm only, e.g. for a new optimizer."""
    reference: Mapping[str, Any] = {}
    """The overrides of `space` that the `reference` preset applies."""
    neutral: Mapping[str, Any] = {}
    """Hyperparameter values at which the idea is equivalent to its baseline."""
    claims: Sequence[Claim] = ()
    metric: str | None = None
    """The name of the primary metric. Defaults to the track's first metric."""
    tuning_metric: str | None = None
    """The track's metric for selecting configs, if a poor model could score well on `metric`."""
    secondary: Sequence[str] = ()
    """The names of the track's expensive metrics to report in addition to `metric`."""
    baseline: "type[Idea] | None" = None
    """A matched baseline: a change that is applied to both arms."""
    streams = ""
    """A non-empty string gives this arm independent initial weights, batch order and noise."""

    _seed: int

    def prepare(self, train: Batch, config: Config) -> Batch:
        """Return the training examples as new tensors. The tensors of `train` are shared."""
        return train

    def build(self, task: Task, config: Config) -> Any:
        """Return the model. `super().build` returns the baseline model, with paired weights."""
        with Stream(self._seed, "backbone" + self.streams):
            return self.track.model(task, config)

    def loss(self, model: Any, batch: Batch, config: Config) -> Tensor:
        return self.track.loss(model(batch.inputs), batch.targets)

    def after_backward(self, model: Any, config: Config) -> None:
        """Modify the gradients in place, for example to clip them."""

    def optimizer(self, model: Any, config: Config) -> Any:
        """Return an optimizer or a list of optimizers."""
        return self.track.optimizer(model, config)

    def schedule(self, optimizer: Any, steps: int, config: Config) -> Any:
        """Return a scheduler for `optimizer`, to be stepped after each of the `steps` batches."""
        return self.track.schedule(optimizer, steps, config)

    def train_step(self, model: Any, batch: Batch, optimizer: Any, config: Config) -> Any:
        """Train on `batch` and return the loss to record in the learning curve."""

        def compute_gradients() -> Tensor:
            for current_optimizer in as_list(optimizer):
                current_optimizer.zero_grad()
            loss = require_scalar_loss(self.loss(model, batch, config))
            loss.backward()
            self.after_backward(model, config)
            return loss

        if needs_closure(optimizer):
            return optimizer.step(compute_gradients)
        loss = compute_gradients()
        for current_optimizer in as_list(optimizer):
            current_optimizer.step()
        return loss

    def after_epoch(self, model: Any, scores: Mapping[str, float], config: Config) -> bool | None:
        """Return True to stop training. `scores` holds the track's validation metrics."""
        return None

    def averaging(self, step: int, config: Config) -> float:
        """Return the weight-averaging coefficient for `step`, which starts at 1.

        The coefficient interpolates from the evaluated weights (0) to the trained weights (1).
        """
        return 1.0

    def finish(self, model: Any, task: Task, config: Config) -> None:
        """Modify the trained model's weights or buffers in place, for example to calibrate it."""

    def measure(self, model: Any, batch: Batch, config: Config) -> Mapping[str, Tensor | float]:
        """Return measurements that show whether the mechanism is active in a trained model."""
        return {}

    def check(self) -> Mapping[str, Tensor | float]:
        """Return the errors of exact identities, computed in float64. Each must be <= 1e-10."""
        return {}


def overrides_hook(idea: Idea | type[Idea], hook_name: str) -> bool:
    method = getattr(idea, hook_name)
    return getattr(method, "__func__", method) is not getattr(Idea, hook_name)


def as_list(hook_result: Any) -> list[Any]:
    """Flatten a return value of `optimizer` or `schedule` into a list. None becomes `[]`."""
    if isinstance(hook_result, list | tuple):
        return [element for nested_result in hook_result for element in as_list(nested_result)]
    return [] if hook_result is None else [hook_result]


def require_scalar_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        description = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise BadInput(f"loss() must return a single-element tensor, got {description}")
    return loss


def needs_closure(optimizer: Any) -> bool:
    """Return whether `optimizer.step` requires a closure that computes the loss, as in L-BFGS."""
    optimizer_class = type(optimizer)
    if optimizer_class not in _needs_closure_cache:
        _needs_closure_cache[optimizer_class] = _has_required_closure_parameter(
            getattr(optimizer_class, "step", None)
        )
    return _needs_closure_cache[optimizer_class]


def _has_required_closure_parameter(step_method: Any) -> bool:
    closure_parameter = (
        inspect.signature(step_method).parameters.get("closure") if step_method else None
    )
    return closure_parameter is not None and closure_parameter.default is closure_parameter.empty
