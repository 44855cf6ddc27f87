"""Reject a combination of ideas in which one would silently override another.

Each component is trained for a few steps in isolation, and then in the combination. Every effect
that a component has in isolation must also occur in the combination. `idea.hook_checks` covers
later steps and other configs.
"""

import copy
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations
from types import CodeType, FrameType
from typing import Any

from torch import nn

from stagebench.backends.torch.preflight import create_truncated_training, run_truncated_training
from stagebench.errors import BadInput
from stagebench.idea.base import Idea, overrides_hook
from stagebench.idea.composition import Component, combine_components, make_name_collision_error
from stagebench.idea.hook_checks import CHAINED_HOOKS, STEP_HOOKS, describe_overridden_hook
from stagebench.idea.loader import LoadedIdea, TrainingInstance
from stagebench.idea.weights import serialize_weights
from stagebench.records.base import Params
from stagebench.records.config import Config
from stagebench.records.plan import PREFLIGHT_SEED
from stagebench.records.training import WEIGHTS_FILE_NAME
from stagebench.tracks.data import Task
from stagebench.tracks.streams import Stream

STEP_COUNT, STEP_COUNT_WITHOUT_UPDATE = 3, 128
_ALWAYS_EFFECTIVE_HOOKS = ("prepare", "build", "optimizer", "schedule", "averaging")
_EXTEND_MODEL_HINT = (
    "Call `model = super().build(task, config)` and modify `model` in place, as "
    "`stagebench.extend(model, YourClass)` does"
)


@dataclass
class _Trace:
    """The observed effects of a short training."""

    called_methods: set[CodeType] = field(default_factory=set)
    """The methods of user classes that were called."""
    model_repr: str | None = None
    attribute_names: set[str] = field(default_factory=set)
    """The instance attributes that the idea set."""
    is_complete: bool = False
    serialized_weights: bytes | None = None
    """The trained weights, or None if unchanged, as under gradient accumulation."""


def require_no_overridden_components(
    loaded_idea: LoadedIdea, components: Sequence[Component], config: Params
) -> None:
    """Raise `BadInput` if one of `components` overrides another, or if two set the same attribute.

    Exceptions from training the combination are suppressed, since the preflight reports them.
    """
    baseline_trace, combined_trace = (
        _trace_training(loaded_idea, [], config),
        _trace_training(loaded_idea, components, config),
    )
    trace_by_component = {
        component: _trace_training(loaded_idea, [component], config) for component in components
    }
    for first_component, second_component in combinations(components, 2):
        common_bases = [cls for cls in first_component.__mro__ if cls in second_component.__mro__][
            :1
        ]
        shared_attribute_names = (
            trace_by_component[first_component].attribute_names
            & trace_by_component[second_component].attribute_names
        )
        if shared_attribute_names and (
            conflicting_names := shared_attribute_names
            - _trace_training(loaded_idea, common_bases, config).attribute_names
        ):
            raise make_name_collision_error(
                first_component, second_component, "attribute", min(conflicting_names)
            )
    if not combined_trace.is_complete:
        return
    if combined_trace.serialized_weights is None:  # some hooks run only in an update step
        combined_trace.called_methods |= _trace_training(
            loaded_idea, components, config, STEP_COUNT_WITHOUT_UPDATE
        ).called_methods
    for component in components:
        other_components = [
            other_component for other_component in components if other_component is not component
        ]
        uncalled_methods = (
            trace_by_component[component].called_methods
            - baseline_trace.called_methods
            - combined_trace.called_methods
        )
        if uncalled_methods:
            sorted_methods = sorted(
                uncalled_methods,
                key=lambda method: (not hasattr(Idea, method.co_name), method.co_name),
            )
            raise _make_overridden_method_error(
                component, sorted_methods[0], other_components, combined_trace
            )
        # Other hooks, such as gradient clipping, may have no effect in a few steps.
        if any(overrides_hook(component, hook_name) for hook_name in _ALWAYS_EFFECTIVE_HOOKS):
            ablated_trace = _trace_training(loaded_idea, other_components, config)
            if (
                trace_by_component[component].model_repr not in (baseline_trace.model_repr, None)
                and ablated_trace.model_repr == combined_trace.model_repr
            ):
                raise _make_dropped_layers_error(component, other_components)
            if (
                trace_by_component[component].serialized_weights
                not in (baseline_trace.serialized_weights, None)
                and combined_trace.serialized_weights
                and ablated_trace.serialized_weights == combined_trace.serialized_weights
            ):
                raise BadInput(
                    f"{' or '.join(cls.__name__ for cls in other_components)} "
                    "would undo what "
                    f"{component.__name__} does: the combination trains to the same weights "
                    "without it. Scale the result of `super()` instead of overwriting it, or use "
                    "--baseline to compare them"
                )


def _trace_training(
    loaded_idea: LoadedIdea,
    components: Sequence[Component],
    config: Params,
    step_count: int = STEP_COUNT,
) -> _Trace:
    """Train the combination of `components` for `step_count` steps, and return its trace."""
    source_paths, trace = {module.__file__ for module in loaded_idea.sandbox.modules}, _Trace()

    def record_call(frame: FrameType, event: str, _: object) -> None:
        method_code = frame.f_code
        if event == "call" and method_code.co_filename in source_paths:
            class_name = method_code.co_qualname.rpartition(".")[0]
            if (
                class_name
                and not class_name.endswith(">")
                and not method_code.co_name.startswith("<")
            ):
                trace.called_methods.add(method_code)

    loaded_idea = copy.copy(loaded_idea)
    component_classes = [
        cls
        for component in components
        for cls in (component, _create_rng_isolation_mixin(component))
    ]
    loaded_idea.arms = {"idea": combine_components(component_classes, checked=False)}
    previous_profiler = sys.getprofile()
    with suppress(Exception):  # a component may fail without the other components
        loaded_idea.get_splits(config, PREFLIGHT_SEED)
        sys.setprofile(record_call)
        try:
            replica = loaded_idea.create_instance("idea", config, PREFLIGHT_SEED)
            trace.model_repr = repr(replica.model)
            initial_weights = (
                None if _has_lazy_parameters(replica) else serialize_weights(replica.model)
            )
            training_result = run_truncated_training(
                create_truncated_training(replica, step_count), ()
            )[1]
            if training_result and training_result.files[WEIGHTS_FILE_NAME] != initial_weights:
                trace.serialized_weights = training_result.files[WEIGHTS_FILE_NAME]
        finally:
            sys.setprofile(previous_profiler)
        trace.attribute_names, trace.is_complete = (
            vars(replica.idea).keys() - {"track", "_seed"},
            True,
        )
    return trace


def _has_lazy_parameters(replica: TrainingInstance) -> bool:
    return any(map(nn.parameter.is_lazy, replica.model.parameters()))


def _create_rng_isolation_mixin(component: Component) -> Component:
    """Return a mixin that gives `component.build` an independent random stream."""

    class IsolatedRng(Idea):
        def build(self, task: Task, config: Config) -> Any:
            with Stream(PREFLIGHT_SEED, component.__qualname__):
                return super().build(task, config)

    return IsolatedRng


def _make_overridden_method_error(
    component: Component,
    method: CodeType,
    other_components: Sequence[Component],
    combined_trace: _Trace,
) -> BadInput:
    method_name, override_message = method.co_name, f"would override {method.co_qualname}"
    is_hook = any(
        cls.__qualname__ + "." + method_name == method.co_qualname for cls in component.__mro__
    )
    if is_hook:
        for overriding_hook in (
            ("train_step", method_name) if method_name in STEP_HOOKS else (method_name,)
        ):
            for other_component in reversed(other_components):
                if method_name in CHAINED_HOOKS and overrides_hook(
                    other_component, overriding_hook
                ):
                    return BadInput(
                        describe_overridden_hook(
                            other_component, overriding_hook, component, method_name
                        )
                    )
    for called_method in combined_trace.called_methods:
        if called_method.co_name == method_name and method_name != "forward":
            argument_names = called_method.co_varnames[1 : called_method.co_argcount]
            super_call_text = f"super().{method_name}({', '.join(argument_names)})"
            return BadInput(
                f"{called_method.co_qualname} {override_message}: "
                f"call `{super_call_text}` and use its result. {_EXTEND_MODEL_HINT}"
            )
    return _make_dropped_layers_error(component, other_components)


def _make_dropped_layers_error(
    component: Component, other_components: Sequence[Component]
) -> BadInput:
    build_components = [
        other_component
        for other_component in other_components
        if overrides_hook(other_component, "build")
    ] or other_components
    component_names = " or ".join(other_component.__name__ for other_component in build_components)
    return BadInput(
        f"{component_names} would override {component.__name__}'s change to the model. "
        f"{_EXTEND_MODEL_HINT}"
    )
