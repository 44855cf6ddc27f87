"""The peer's training loop: standard eager PyTorch, without the engine.

The data, initial weights and random streams come from stagebench, so that the peer and the
engine run identical computations.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from stagebench import Batch, Idea
from stagebench.idea.base import as_list
from stagebench.idea.loader import TrainingInstance
from stagebench.idea.weights import serialize_weights
from stagebench.records.training import WEIGHTS_FILE_NAME, Phase, Result
from stagebench.tracks.streams import Stream, create_generator


def run_training(
    replica: TrainingInstance, phase: Phase, costly_metric_names: Sequence[str] = ()
) -> Result:
    idea, model, train_data, config = (
        replica.idea,
        replica.model,
        replica.task.train,
        replica.config,
    )
    steps_per_epoch = len(range(0, len(train_data.inputs) - 1, config.batch_size))
    optimizers = as_list(idea.optimizer(model, config))
    schedulers = [
        scheduler
        for optimizer in optimizers
        for scheduler in as_list(idea.schedule(optimizer, replica.steps, config))
    ]
    evaluated_model = model if type(idea).averaging is Idea.averaging else copy.deepcopy(model)
    order_generator = create_generator(replica.seed, "batch order" + idea.streams)
    curve_metric = idea.track.metrics[0].name
    loss_curve, validation_curve = [], []
    step = 0
    with Stream(replica.seed, "noise" + idea.streams):
        for epoch in range(1, replica.epochs + 1):
            model.train()
            index_batches = torch.randperm(len(train_data.inputs), generator=order_generator).split(
                config.batch_size
            )
            batch_losses = []
            for row_indices in index_batches[: min(steps_per_epoch, replica.steps - step)]:
                for optimizer in optimizers:
                    optimizer.zero_grad()
                loss = idea.loss(model, train_data.rows(row_indices), config)
                loss.backward()
                idea.after_backward(model, config)
                for optimizer_or_scheduler in (*optimizers, *schedulers):
                    optimizer_or_scheduler.step()
                step += 1
                batch_losses.append(loss.item())
                if evaluated_model is not model:
                    for averaged_parameter, parameter in zip(
                        evaluated_model.parameters(), model.parameters(), strict=True
                    ):
                        averaged_parameter.data.lerp_(parameter.data, idea.averaging(step, config))
            loss_curve.append((epoch, sum(batch_losses) / len(batch_losses)))
            validation_curve.append(
                (
                    epoch,
                    _score_model(replica, evaluated_model, replica.splits.validation)[curve_metric],
                )
            )
    if evaluated_model is not model:
        model.load_state_dict(evaluated_model.state_dict())
    with Stream(replica.seed, "finish"):
        idea.finish(model.eval(), replica.task, config)
    evaluation_batch = replica.splits.validation if phase == "tune" else replica.splits.test
    scores = _score_model(replica, model, evaluation_batch)
    if costly_metric_names:
        with torch.no_grad(), Stream(replica.seed, "evaluation"):
            costly_scores = idea.track.evaluate(model, evaluation_batch, costly_metric_names)
        scores |= {
            metric_name: float(costly_scores[metric_name]) for metric_name in costly_metric_names
        }
    curves = {"train_loss": loss_curve, f"validation_{curve_metric}": validation_curve}
    return Result(scores, curves, {WEIGHTS_FILE_NAME: serialize_weights(model)})


@torch.no_grad()
def _score_model(replica: TrainingInstance, model: Any, batch: Batch) -> dict[str, float]:
    with Stream(replica.seed, "prediction"):
        scores = replica.idea.track.score(model.eval()(batch.inputs), batch.targets)
    return {metric_name: float(score) for metric_name, score in scores.items()}
