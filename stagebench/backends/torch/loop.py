"""The eager loop, which defines an idea's semantics: eager PyTorch, one training at a time."""

import math
from collections.abc import Generator, Sequence
from typing import Any

import torch
from torch import Tensor

from stagebench.backends.torch import evaluation
from stagebench.backends.torch.averaging import Average
from stagebench.backends.torch.devices import CPU, move_model
from stagebench.errors import BadInput
from stagebench.idea import weights
from stagebench.idea.base import as_list, overrides_hook
from stagebench.idea.loader import TrainingInstance, count_epoch_batches
from stagebench.records.config import set_progress
from stagebench.records.training import WEIGHTS_FILE_NAME, Phase, Result
from stagebench.tracks.data import Batch, Nested
from stagebench.tracks.streams import Stream, create_generator

CURVE_POINT_COUNT = 50


class Training:
    """One model's training. The JIT replaces only the arithmetic in `run_steps`."""

    def __init__(
        self,
        replica: TrainingInstance,
        device: torch.device = CPU,
        scoring_chunk_size: int | None = None,
        *,
        metrics_only: bool = False,
    ) -> None:
        """Initialize the training. `metrics_only` omits the weights and intermediate scores."""
        self.metrics_only = metrics_only
        self.replica, self.device, self.scoring_chunk_size = replica, device, scoring_chunk_size
        self.idea, self.config, self.track = replica.idea, replica.config, replica.idea.track
        self.model = move_model(replica.model, device)
        self.batch_size = int(replica.values["batch_size"])
        self.step, self.epoch, self.last_step = 0, 0, replica.steps
        self.optimizer: Any = None
        self.schedulers: list[Any] = []
        self.average = (
            Average(self.model.parameters) if overrides_hook(self.idea, "averaging") else None
        )
        self._order_generator = create_generator(replica.seed, "batch order" + self.idea.streams)
        self._curves: dict[str, list[tuple[int, float]]] = {}

    def run(self, phase: Phase, costly_metric_names: Sequence[str] = ()) -> Result:
        for _ in self.run_steps():
            pass
        return self.compute_result(phase, costly_metric_names)

    def run_steps(self) -> Generator[Tensor | None, None, None]:
        """Train, yielding each step's loss and None after each epoch, for the reference run."""
        self.make_optimizer()
        with Stream(self.replica.seed, "noise" + self.idea.streams):
            while not self.is_finished:
                self.start_training()
                examples, example_indices = self.draw_epoch()
                losses = []
                for batch_indices in example_indices.split(self.batch_size):
                    batch = examples.rows(batch_indices).to(self.device)
                    loss = self.idea.train_step(self.model, batch, self.optimizer, self.config)
                    losses.append(_to_scalar_loss(loss))
                    self.end_step()
                    yield losses[-1]
                if self.end_epoch():
                    self.start_scoring()
                    prediction = self.predict(self.replica.splits.validation)
                    self.process_validation(float(torch.stack(losses).mean()), prediction)
                yield None

    @property
    def is_finished(self) -> bool:
        return self.step >= self.last_step

    def make_optimizer(self) -> None:
        with Stream(self.replica.seed, "optimizer"):
            self.optimizer = self.idea.optimizer(self.model, self.config)
            for optimizer in as_list(self.optimizer):
                self.schedulers += as_list(
                    self.idea.schedule(optimizer, self.replica.steps, self.config)
                )
        if not as_list(self.optimizer):
            raise BadInput(
                f"optimizer() must return an optimizer or a list of them, got {self.optimizer!r}"
            )

    def start_training(self) -> None:
        self.model.train()
        self._set_optimizer_mode("train")

    def draw_epoch(self) -> tuple[Batch, Tensor]:
        """Return the epoch's examples, and the indices to train on, in order."""
        examples = self.replica.get_examples(self.epoch)
        batch_count = min(
            count_epoch_batches(examples.size, self.batch_size), self.last_step - self.step
        )
        shuffled_indices = torch.randperm(examples.size, generator=self._order_generator)
        return examples, shuffled_indices[: batch_count * self.batch_size]

    def end_step(self) -> None:
        self.step += 1
        set_progress(self.config, step=self.step)
        for scheduler in self.schedulers:
            if not _is_metric_driven(scheduler):
                scheduler.step()
        if self.average:
            self.average.update_average(self.idea.averaging(self.step, self.config))

    def end_epoch(self) -> bool:
        """Advance the epoch counter, and return whether validation scores are needed."""
        self.epoch += 1
        set_progress(self.config, epoch=self.epoch)
        needs_scores = overrides_hook(self.idea, "after_epoch") or any(
            map(_is_metric_driven, self.schedulers)
        )
        return needs_scores or self._is_curve_epoch

    def start_scoring(self) -> None:
        """Switch to the evaluation weights, which may differ from the training weights."""
        self.model.eval()
        self._set_optimizer_mode("eval")
        if self.average:
            self.average.swap_weights()

    def predict(self, examples: Batch) -> Nested:
        with Stream(self.replica.seed, "prediction"):
            return evaluation.predict(self.model, examples, self.device, self.scoring_chunk_size)

    def process_validation(self, train_loss: float, prediction: Nested) -> None:
        """Pass an epoch's results to the schedulers, `after_epoch` and the learning curves.

        This method reverts the weight swap of `start_scoring`.
        """
        targets = self.replica.splits.validation.targets
        scores = evaluation.compute_scores(self.track, prediction, targets)
        for scheduler in filter(_is_metric_driven, self.schedulers):
            with torch.no_grad():
                scheduler.step(float(self.track.loss(prediction, targets)))
        if self.idea.after_epoch(self.model, dict(scores), self.config):
            self.last_step = self.step
        if self._is_curve_epoch:
            metric_name = self.track.metrics[0].name
            for curve_name, curve_value in (
                ("train_loss", train_loss),
                (f"validation_{metric_name}", scores[metric_name]),
            ):
                self._curves.setdefault(curve_name, []).append((self.epoch, curve_value))
        if self.average:
            self.average.swap_weights()

    def compute_result(self, phase: Phase, costly_metric_names: Sequence[str] = ()) -> Result:
        """Run the idea's `finish` and score the model. The tune phase never uses test data."""
        replica = self.replica
        self.start_scoring()
        if overrides_hook(self.idea, "finish"):
            with Stream(replica.seed, "finish"):
                self.idea.finish(self.model, replica.task.to(self.device), self.config)
            self.model.eval()
        examples = replica.splits.validation if phase == "tune" else replica.splits.test
        prediction = self.predict(examples)
        scores = evaluation.compute_scores(self.track, prediction, examples.targets)
        if costly_metric_names and evaluation.has_diverged(prediction):
            scores |= dict.fromkeys(costly_metric_names, math.nan)
        elif costly_metric_names:
            with Stream(replica.seed, "evaluation"):
                scores |= evaluation.compute_costly_scores(
                    self.track, self.model, examples.to(self.device), costly_metric_names
                )
        artifact_files, jackknife_scores = (
            {} if self.metrics_only else {WEIGHTS_FILE_NAME: weights.serialize_weights(self.model)},
            {},
        )
        if phase == "confirm" and not (self.track.simulated or evaluation.has_diverged(prediction)):
            jackknife_scores = evaluation.compute_jackknife_scores(
                self.track, prediction, replica.splits, self.predict
            )
        return Result(
            scores, self._curves, artifact_files, path="plain", without_blocks=jackknife_scores
        )

    @property
    def _is_curve_epoch(self) -> bool:
        epoch_count = self.replica.epochs
        # An optimizer's `eval` rounds the weights, so `metrics_only` must not skip those calls.
        if self.metrics_only and not any(
            hasattr(optimizer, "eval") for optimizer in as_list(self.optimizer)
        ):
            return self.is_finished
        return (
            self.is_finished
            or (epoch_count - self.epoch) % math.ceil(epoch_count / CURVE_POINT_COUNT) == 0
        )

    def _set_optimizer_mode(self, mode: str) -> None:
        """Call `train` or `eval` on each optimizer that defines it (e.g. schedule-free AdamW)."""
        for optimizer in as_list(self.optimizer):
            if callable(set_mode := getattr(optimizer, mode, None)):
                set_mode()


def _to_scalar_loss(loss: Any) -> Tensor:
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss.detach().reshape(()).clone()
    if isinstance(loss, int | float):
        return torch.tensor(float(loss))
    raise BadInput(f"train_step() must return the loss as a scalar, got {loss!r:.60}")


def _is_metric_driven(scheduler: Any) -> bool:
    return hasattr(scheduler, "patience")
