"""Reject a combination whose training is insensitive to one component's loss or schedule.

A component may call another component's hook and use the result, yet cancel the hook's effect by
overwriting the gradients or the learning rate. This module detects that by comparing outcomes.
"""

import copy
import statistics
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from stagebench.backends.torch.loop import Training
from stagebench.backends.torch.preflight import run_sampled_steps
from stagebench.errors import BadInput
from stagebench.idea.base import Idea, as_list, overrides_hook
from stagebench.idea.composition import Component, combine_components
from stagebench.idea.loader import LoadedIdea, TrainingInstance
from stagebench.idea.usage import StepProbe
from stagebench.records.base import Params
from stagebench.records.config import Config
from stagebench.records.plan import PREFLIGHT_SEED
from stagebench.tracks.data import Batch

MAX_SIMULATED_STEPS = 20_000


def require_sensitivity(
    loaded_idea: LoadedIdea, components: Sequence[Component], config: Params
) -> None:
    """Raise `BadInput` if a component's loss or schedule has an effect only in isolation."""
    for index, component in enumerate(components):
        other_components, outer_components = (
            [*components[:index], *components[index + 1 :]],
            components[index + 1 :],
        )
        overriding_components = [
            other_component
            for other_component in other_components
            if overrides_hook(other_component, "train_step")
            or overrides_hook(other_component, "after_backward")
            or (other_component in outer_components and overrides_hook(other_component, "loss"))
        ]
        if (
            overriding_components
            and overrides_hook(component, "loss")
            and _is_loss_ignored(loaded_idea, components, component, config)
        ):
            raise _make_insensitivity_error(
                overriding_components,
                component,
                "loss",
                "the weight update is independent of that loss",
            )
        overriding_components = [
            other_component
            for other_component in outer_components
            if overrides_hook(other_component, "schedule")
        ]
        has_schedule = overriding_components and overrides_hook(component, "schedule")
        if has_schedule and _is_schedule_ignored(loaded_idea, components, component, config):
            reason = (
                "removing that schedule leaves the learning rate unchanged. A scheduler such as "
                "LambdaLR computes lr from initial_lr, which overwrites another scheduler's lr"
            )
            raise _make_insensitivity_error(overriding_components, component, "schedule", reason)


class _PerturbedLoss(Idea):
    """Adds a random linear function of the parameters to the loss of the inner component."""

    def loss(self, model: Any, batch: Batch, config: Config) -> Tensor:
        loss, generator = super().loss(model, batch, config), torch.Generator().manual_seed(0)
        for parameter in model.parameters():
            direction = torch.randn(parameter.shape, generator=generator).to(parameter.device)
            loss = loss + (parameter * direction).sum().real
        return loss


class _NeutralSchedule(Idea):
    """A substitute for a component, with a no-op scheduler that outer components can wrap."""

    def schedule(self, optimizer: Any, steps: int, config: Config) -> Any:
        inner_scheduler = super().schedule(optimizer, steps, config)
        return inner_scheduler or torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1)


def _is_loss_ignored(
    loaded_idea: LoadedIdea, components: Sequence[Component], component: Component, config: Params
) -> bool:
    def is_step_insensitive(component_classes: Sequence[Component], progress: float) -> bool | None:
        """Return whether perturbing the loss of `component` leaves the step's weights unchanged.

        Return None if the step fails or updates no weights, as under gradient accumulation.
        """
        end_index = component_classes.index(component) + 1
        with suppress(Exception):  # a step may depend on state that earlier steps set
            expected_weights = _run_step(
                _create_replica(loaded_idea, component_classes, config), progress
            )
            perturbed_classes = [
                *component_classes[:end_index],
                _PerturbedLoss,
                *component_classes[end_index:],
            ]
            actual_weights = _run_step(
                _create_replica(loaded_idea, perturbed_classes, config), progress
            )
            if expected_weights is not None and actual_weights is not None:
                return all(map(torch.equal, expected_weights, actual_weights))
        return None

    return any(
        is_step_insensitive(components, progress)
        and is_step_insensitive([component], progress) is False
        for progress in (0, 0.5, 1)
    )


def _run_step(replica: TrainingInstance, progress: float) -> list[Tensor] | None:
    """Return the weights after one step, at `progress` from 0 to 1 in the training."""
    with StepProbe(replica.model) as probe:
        next(run_sampled_steps(replica, [round(progress * (replica.steps - 1))]))
    has_trained = probe.has_gradient() and probe.has_changed_weights()
    return list(replica.model.parameters()) if has_trained else None


def _is_schedule_ignored(
    loaded_idea: LoadedIdea, components: Sequence[Component], component: Component, config: Params
) -> bool:
    """Return whether the schedule of `component` changes `lr` in isolation but not in `components`.

    The first half of the affected steps is ignored, since a warm-up may override their `lr`.
    """
    with suppress(Exception):  # a component may depend on another component
        neutralized_components = [
            _NeutralSchedule if other_component is component else other_component
            for other_component in components
        ]
        baseline_lrs, component_lrs, ablated_lrs, combined_lrs = (
            _simulate_learning_rates(_create_replica(loaded_idea, component_classes, config))
            for component_classes in ([], [component], neutralized_components, components)
        )
        if effective_steps := [
            step
            for step, learning_rates in enumerate(component_lrs)
            if learning_rates != baseline_lrs[step]
        ]:
            start_step = min(statistics.median_high(effective_steps), len(combined_lrs) // 2)
            return combined_lrs[start_step:] == ablated_lrs[start_step:]
    return False


def _simulate_learning_rates(replica: TrainingInstance) -> list[list[float]]:
    """Return the learning rates at each step, without training."""
    training, learning_rates = Training(replica), []
    training.make_optimizer()
    parameter_groups = [
        parameter_group
        for optimizer in as_list(training.optimizer)
        for parameter_group in optimizer.param_groups
    ]
    training.average = None
    with warnings.catch_warnings(action="ignore"):  # schedulers expect the optimizer to step
        for _ in range(min(replica.steps, MAX_SIMULATED_STEPS)):
            learning_rates.append(
                [float(parameter_group["lr"]) for parameter_group in parameter_groups]
            )
            training.end_step()
    return learning_rates


def _create_replica(
    loaded_idea: LoadedIdea, component_classes: Sequence[Component], config: Params
) -> TrainingInstance:
    loaded_idea = copy.copy(loaded_idea)
    loaded_idea.arms = {"idea": combine_components(component_classes, checked=False)}
    return loaded_idea.create_instance("idea", config, PREFLIGHT_SEED)


def _make_insensitivity_error(
    overriding_components: Sequence[Component], component: Component, hook_name: str, reason: str
) -> BadInput:
    component_names = " or ".join(
        overriding_component.__name__ for overriding_component in overriding_components
    )
    return BadInput(
        f"{component_names} would undo what {component.__name__}.{hook_name} does: {reason}"
    )
