"""Verify, at every hook call, that no component of a combination discards another's hook.

`insert_checks` inserts a checker class before each component in the method resolution order. The
checker's methods record the call, delegate to the component, and compare the effects with those of
the inner components. A hook that only one component defines is not wrapped, and has no overhead.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from stagebench.errors import OverriddenHookError
from stagebench.idea.base import Idea, as_list, overrides_hook
from stagebench.idea.usage import LossProbe, StepProbe, is_referenced_by

Component = type[Idea]
CHAINED_HOOKS = (
    *("prepare", "build", "loss", "after_backward", "optimizer", "schedule", "train_step"),
    *("after_epoch", "averaging", "finish"),
)
STEP_HOOKS = ("loss", "after_backward")
"""The hooks that `train_step` is responsible for calling."""
_PARAMETER_NAMES = {
    hook_name: list(inspect.signature(method).parameters)[1:]
    for hook_name, method in inspect.getmembers(Idea, inspect.isfunction)
}


class CheckedComponent(Idea):
    """The base of the inserted classes."""


@dataclass
class _HookCall:
    """One call of a component's hook."""

    component: Component
    hook_name: str
    idea: Idea
    args: Sequence[Any]
    kwargs: dict[str, Any]
    nested_calls: list["_HookCall"] = field(default_factory=list)
    """The calls that ended during this call, at any depth."""
    result: Any = None
    loss_probe: LossProbe | None = None

    def get_argument(self, parameter_name: str) -> Any:
        index = _PARAMETER_NAMES[self.hook_name].index(parameter_name)
        return self.args[index] if index < len(self.args) else self.kwargs.get(parameter_name)

    def find_nested_calls(self, component: Component, hook_name: str) -> list["_HookCall"]:
        return [
            call
            for call in self.nested_calls
            if call.component is component and call.hook_name == hook_name
        ]


_call_stack: list[_HookCall] = []


def insert_checks(components: Sequence[Component]) -> list[Component]:
    """Return `components`, innermost first, each followed by its checking class if it needs one."""
    components_by_hook = {
        hook_name: [component for component in components if overrides_hook(component, hook_name)]
        for hook_name in CHAINED_HOOKS
    }
    checked_hooks = {
        hook_name for hook_name in CHAINED_HOOKS if len(components_by_hook[hook_name]) > 1
    }
    for hook_name in STEP_HOOKS:
        if any(
            hook_component is not step_component
            for hook_component in components_by_hook[hook_name]
            for step_component in components_by_hook["train_step"]
        ):
            checked_hooks |= {hook_name, "train_step"}
    base_classes = []
    for component in components:
        base_classes.append(component)
        if hook_names := [
            hook_name
            for hook_name in sorted(checked_hooks)
            if component in components_by_hook[hook_name]
        ]:
            checker_class: Component = type(f"Checked{component.__name__}", (CheckedComponent,), {})
            for hook_name in hook_names:
                setattr(
                    checker_class,
                    hook_name,
                    _make_checked_hook(checker_class, component, hook_name, components_by_hook),
                )
            base_classes.append(checker_class)
    return base_classes


def describe_overridden_hook(
    overriding_component: Component,
    overriding_hook: str,
    component: Component,
    hook_name: str,
    step_suffix: str = "",
) -> str:
    """Return the error message for `component`'s `hook_name`, which `overriding_hook` skips."""
    call_text = f"{hook_name}({', '.join(_PARAMETER_NAMES[hook_name])})"
    error_prefix = (
        f"{overriding_component.__name__}.{overriding_hook} "
        f"would override {component.__name__}.{hook_name}{step_suffix}"
    )
    if overriding_hook != hook_name:
        return f"{error_prefix}: call `self.{call_text}` in {overriding_hook}"
    suggestion = _suggest_reordering(overriding_component)
    return f"{error_prefix}: call `super().{call_text}` and use the result. {suggestion}"


def _make_checked_hook(
    checker_class: Component,
    component: Component,
    hook_name: str,
    components_by_hook: dict[str, list[Component]],
) -> Callable[..., Any]:
    component_index = components_by_hook[hook_name].index(component)
    inner_component = (
        components_by_hook[hook_name][component_index - 1] if component_index else None
    )

    def run_checked_hook(self: Idea, *args: Any, **kwargs: Any) -> Any:
        call = _HookCall(component, hook_name, self, args, kwargs)
        step_probe = StepProbe(call.get_argument("model")) if hook_name == "train_step" else None
        with _record_call(call), step_probe or nullcontext():
            call.result = getattr(super(checker_class, self), hook_name)(*args, **kwargs)
        if hook_name == "loss":
            call.loss_probe = LossProbe(call.result)
        if step_probe:
            _check_step(call, inner_component, components_by_hook, step_probe)
        elif inner_component:
            _check_delegation(call, inner_component)
        return call.result

    return run_checked_hook


@contextmanager
def _record_call(call: _HookCall) -> Iterator[None]:
    _call_stack.append(call)
    try:
        yield
    finally:
        _call_stack.pop()
    if _call_stack:
        _call_stack[-1].nested_calls += [*call.nested_calls, call]


def _check_delegation(call: _HookCall, inner_component: Component) -> None:
    """Raise `OverriddenHookError` unless `call` used the result of `inner_component`'s hook."""
    # With gradients disabled, a `loss` call is an evaluation and not a training step.
    if call.hook_name == "loss" and not torch.is_grad_enabled():
        return
    inner_calls = call.find_nested_calls(inner_component, call.hook_name)
    if not inner_calls:
        raise _make_not_called_error(call, inner_component, call.hook_name)
    if _is_result_discarded(call, inner_calls):
        raise _make_discarded_error(call, inner_component, call.hook_name)


def _is_result_discarded(call: _HookCall, inner_calls: Sequence[_HookCall]) -> bool:
    if call.loss_probe:
        model: nn.Module = call.get_argument("model")
        return call.loss_probe.has_independent_gradient(_get_loss_probes(inner_calls), model)
    if call.hook_name == "after_epoch":
        return not call.result and any(inner_call.result for inner_call in inner_calls)
    if call.hook_name == "schedule":
        schedulers = as_list([inner_call.result for inner_call in inner_calls])
        root_objects = [call.result, *vars(call.idea).values()]
        return bool(schedulers) and not any(
            is_referenced_by(scheduler, root_objects) for scheduler in schedulers
        )
    return False


def _check_step(
    call: _HookCall,
    inner_component: Component | None,
    components_by_hook: dict[str, list[Component]],
    step_probe: StepProbe,
) -> None:
    """Raise `OverriddenHookError` if `call` trained the model but skipped a component's hook."""
    if inner_component:
        if not call.find_nested_calls(inner_component, "train_step") and step_probe.has_trained():
            raise _make_not_called_error(call, inner_component, "train_step")
        return
    for hook_name in STEP_HOOKS:
        other_components = [
            component
            for component in components_by_hook[hook_name]
            if component is not call.component
        ]
        if not other_components:
            continue
        # The outermost component's check covers the inner components.
        hook_calls = call.find_nested_calls(other_components[-1], hook_name)
        # Gradient accumulation calls `after_backward` only in the steps that update the weights.
        is_call_required = (
            step_probe.has_trained if hook_name == "loss" else step_probe.has_changed_weights
        )
        if not hook_calls and is_call_required():
            raise _make_not_called_error(call, other_components[-1], hook_name)
        is_unused = not any(
            loss_probe.has_received_gradient() for loss_probe in _get_loss_probes(hook_calls)
        )
        if hook_name == "loss" and is_unused and step_probe.has_gradient():
            raise _make_discarded_error(call, other_components[-1], hook_name)


def _get_loss_probes(calls: Sequence[_HookCall]) -> list[LossProbe]:
    return [call.loss_probe for call in calls if call.loss_probe]


def _make_not_called_error(
    call: _HookCall, component: Component, hook_name: str
) -> OverriddenHookError:
    step_suffix = _describe_step(call)
    return OverriddenHookError(
        describe_overridden_hook(call.component, call.hook_name, component, hook_name, step_suffix)
    )


def _make_discarded_error(
    call: _HookCall, component: Component, hook_name: str
) -> OverriddenHookError:
    error_prefix = (
        f"{call.component.__name__}.{call.hook_name} would override "
        f"{component.__name__}.{hook_name}{_describe_step(call)}"
    )
    if call.hook_name != hook_name:
        return OverriddenHookError(
            f"{error_prefix}: no gradient passes through the result of `self.{hook_name}`"
        )
    return OverriddenHookError(
        f"{error_prefix}: the return value does not depend on the result of `super().{hook_name}`. "
        f"{_suggest_reordering(call.component)}"
    )


def _describe_step(call: _HookCall) -> str:
    step = getattr(call.get_argument("config"), "step", None)
    return f" at step {step}" if isinstance(step, int) and step else ""


def _suggest_reordering(overriding_component: Component) -> str:
    return f"To replace the baseline's hook, list {overriding_component.__name__} first"
