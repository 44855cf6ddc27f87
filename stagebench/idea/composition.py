"""Compose ideas into one class, in which `super()` resolves to the preceding component."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stagebench.errors import BadInput, join_truncated
from stagebench.idea.base import Idea, overrides_hook
from stagebench.idea.hook_checks import insert_checks

Component = type[Idea]


def expand_matched_baselines(idea: Component | None) -> list[Component]:
    """Return `idea` preceded by its matched baselines, whether or not they are its base classes."""
    if idea is None or idea is Idea:
        return []
    if not (isinstance(idea, type) and issubclass(idea, Idea)):
        raise BadInput(f"baseline must be an Idea class, got {idea!r}")
    return [*expand_matched_baselines(idea.baseline), idea]


def deduplicate_components(components: Sequence[Component]) -> list[Component]:
    """Return `components` without duplicates and their base classes, which would run twice."""
    unique_components = list(dict.fromkeys(components))
    return [
        component
        for component in unique_components
        if not any(
            other_component is not component and issubclass(other_component, component)
            for other_component in unique_components
        )
    ]


def combine_components(
    components: Sequence[Component],
    studied_components: Sequence[Component] = (),
    *,
    checked: bool = True,
) -> Component:
    """Return one class with all `components`, of which the last is outermost.

    Claims and measurements are those of `studied_components`. If `checked`, a hook raises
    `OverriddenHookError` on discarding another component's hook.
    """
    if len(components) < 2:
        return components[0] if components else Idea
    class_name = "+".join(component.__qualname__ for component in components)
    namespace = {
        "__module__": components[-1].__module__,
        "metric": _get_common_value(components, "metric"),
        "tuning_metric": _get_common_value(components, "tuning_metric"),
        "secondary": [
            metric_name for component in components for metric_name in component.secondary
        ],
        "streams": "".join(component.streams for component in components),
        "reference": {
            parameter_name: dimension
            for component in components
            for parameter_name, dimension in component.reference.items()
        },
        "neutral": {
            parameter_name: neutral_value
            for component in studied_components
            for parameter_name, neutral_value in component.neutral.items()
        },
        "claims": [claim for component in studied_components for claim in component.claims],
        "measure": _merge_hooks(studied_components, "measure"),
        "check": _merge_hooks(studied_components, "check"),
    }
    try:
        return type(
            class_name,
            tuple(reversed(insert_checks(components) if checked else components)),
            namespace,
        )
    except TypeError as error:
        raise BadInput(f"{class_name} cannot be combined: {error}") from None


def get_declared_track(components: Sequence[Component]) -> Any:
    """Return the track that `components` declare, or the default track if none declares one."""
    declared_tracks = list(
        dict.fromkeys(component.track for component in components if declares_track(component))
    )
    if len(declared_tracks) > 1:
        track_names = join_truncated(getattr(track, "__name__", track) for track in declared_tracks)
        raise BadInput(f"the ideas declare different tracks ({track_names}): pass --track")
    return declared_tracks[0] if declared_tracks else Idea.track


def declares_track(component: Component) -> bool:
    return any("track" in vars(cls) for cls in component.__mro__ if cls is not Idea)


def require_distinct_component_names(
    components: Sequence[Component], track_space: Mapping[str, Any]
) -> None:
    """Raise `BadInput` if two components would share a hyperparameter or attribute name."""
    for first_component, second_component in itertools.combinations(components, 2):
        first_definitions, second_definitions = (
            _collect_exclusive_definitions(first_component, second_component),
            _collect_exclusive_definitions(second_component, first_component),
        )
        for definition_key in first_definitions.keys() & second_definitions.keys():
            category, definition_name = definition_key
            if category == "hyperparameter" and definition_name in track_space:
                if definition_name == "lr" or repr(first_definitions[definition_key]) == repr(
                    second_definitions[definition_key]
                ):
                    continue
                raise BadInput(
                    f"{first_component.__name__} and {second_component.__name__} set "
                    f"{definition_name} to different values: remove one of the definitions"
                )
            raise make_name_collision_error(
                first_component, second_component, category, definition_name
            )


def make_name_collision_error(
    first_component: Component, second_component: Component, category: str, colliding_name: str
) -> BadInput:
    return BadInput(
        f"{first_component.__name__} and {second_component.__name__} both define the "
        f"{category} {colliding_name}, so the names collide when combined: rename one definition"
    )


def _collect_exclusive_definitions(
    component: Component, other_component: Component
) -> dict[tuple[str, str], Any]:
    """Return the names that `component` defines in classes that `other_component` lacks."""
    definitions: dict[tuple[str, str], Any] = {}
    for cls in (cls for cls in reversed(component.__mro__) if cls not in other_component.__mro__):
        for definition_name, definition in vars(cls).get("space", {}).items():
            definitions["hyperparameter", definition_name] = definition
        for definition_name, definition in vars(cls).items():
            if not (hasattr(Idea, definition_name) or definition_name.startswith(("__", "_abc"))):
                definitions["attribute", definition_name] = definition
    return definitions


def _get_common_value(components: Sequence[Component], attribute_name: str) -> str | None:
    """Return the `attribute_name` value of `components`. Raise `BadInput` on a conflict."""
    distinct_values = list(
        dict.fromkeys(
            filter(None, (getattr(component, attribute_name) for component in components))
        )
    )
    if len(distinct_values) > 1:
        raise BadInput(
            f"the ideas set conflicting values of {attribute_name}: "
            f"{join_truncated(distinct_values)}"
        )
    return distinct_values[0] if distinct_values else None


def _merge_hooks(components: Sequence[Component], hook_name: str) -> Callable[..., Any]:
    """Return a hook that merges the results of every component's `hook_name` into one dict."""
    overriding_components = [
        component for component in components if overrides_hook(component, hook_name)
    ]
    if len(overriding_components) < 2:
        return getattr(overriding_components[0] if overriding_components else Idea, hook_name)

    def call_hooks(idea: Idea, *args: Any) -> dict[str, Any]:
        merged_results: dict[str, Any] = {}
        claim_names = {claim.name for claim in idea.claims} if hook_name == "measure" else set()
        for component in overriding_components:
            for measurement_name, measurement in getattr(component, hook_name)(idea, *args).items():
                has_conflict = measurement_name in merged_results and repr(
                    merged_results[measurement_name]
                ) != repr(measurement)
                if has_conflict and measurement_name in claim_names:
                    raise make_name_collision_error(
                        overriding_components[0], component, "measurement", measurement_name
                    )
                merged_results[
                    f"{component.__name__}.{measurement_name}" if has_conflict else measurement_name
                ] = measurement
        return merged_results

    return call_hooks
