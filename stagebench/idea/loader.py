"""Load a study's track, and the data and models of its arms, from its source code."""

import importlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, TypeVar

from torch import nn

from stagebench import tracks
from stagebench.errors import BadInput, join_truncated, make_unknown_name_error
from stagebench.idea.base import Idea, overrides_hook
from stagebench.idea.composition import (
    Component,
    combine_components,
    deduplicate_components,
    expand_matched_baselines,
    get_declared_track,
)
from stagebench.idea.data import TrackData, is_bundled_track
from stagebench.idea.sandbox import Sandbox
from stagebench.records.base import ARMS, Arm, Params, compute_json_digest
from stagebench.records.config import Config, set_progress
from stagebench.records.plan import Space
from stagebench.records.source_code import Corpus, Source, SourceCode, Table
from stagebench.records.space import as_space
from stagebench.tracks.base import Track
from stagebench.tracks.data import Batch, Splits, Task
from stagebench.tracks.streams import Stream
from stagebench.tracks.text import create_text_track

T = TypeVar("T")


@dataclass(frozen=True)
class TrainingInstance:
    """One arm at one config and seed, initialized for training."""

    idea: Idea
    model: nn.Module
    task: Task
    splits: Splits
    values: Params
    config: Config
    """`values` in the form that is passed to the idea's hooks."""
    seed: int
    steps: int
    epochs: int

    def get_examples(self, epoch: int) -> Batch:
        """Return the training examples for `epoch`."""
        if self.splits.redraw is None:
            return self.task.train
        with Stream(self.seed, f"transforms {epoch}{self.idea.streams}"):
            batch = self.splits.redraw()
        return _prepare_examples(self.idea, batch, self.config)


def count_epoch_batches(example_count: int, batch_size: int) -> int:
    """Return the steps per epoch, excluding a final batch of size 1, which BatchNorm rejects."""
    full_batch_count, remainder = divmod(example_count, batch_size)
    return max(1, full_batch_count + (remainder > 1))


class LoadedIdea:
    """A study's imported code. `load` and all later use require `sandbox.activate_imports()`."""

    components: dict[Arm, list[Component]]
    arms: dict[Arm, type[Idea]]
    """Each arm's components, combined into one class."""
    track: Track
    shared_space: Space
    """The track's hyperparameters."""

    def __init__(self, source_code: SourceCode) -> None:
        self.source_code = source_code
        self.sandbox = Sandbox(source_code.sources)
        self._classes: dict[tuple[str, str], Any] = {}

    def copy_unloaded(self) -> "LoadedIdea":
        """Return an unloaded copy, which imports the same source code again."""
        return LoadedIdea(self.source_code)

    def load(self) -> "LoadedIdea":
        source_code = self.source_code
        with Stream(0, "import"):
            self.components = {
                arm: deduplicate_components(self._collect_components(arm)) for arm in ARMS
            }
            studied_components = [
                self.get_idea_class(source) for source in source_code.studied_sources
            ]
            self.arms = {
                arm: combine_components(self.components[arm], studied_components) for arm in ARMS
            }
            self.track = self._create_track(
                source_code.track or get_declared_track(self.components["idea"])
            )
        for source in (*source_code.idea, *source_code.baseline):
            self._require_compatible_track(source)
        declared_space = merge_inherited_mappings(type(self.track), "space")
        if declared_space["epochs"] is None:
            del declared_space["epochs"]
            if "steps" not in declared_space:
                raise BadInput(f"the track {self.track.name!r} has neither epochs nor steps")
        self.shared_space = as_space(declared_space)
        self.data = TrackData(self.track, self._compute_data_key(), self.sandbox)
        return self

    def get_idea_class(self, source: Source) -> Component:
        return self._load_class(source, Idea)

    def get_space(self, arm: Arm) -> Space:
        """Return the search space that `arm` declares, with every component's learning rates."""
        component_spaces = [
            as_space(merge_inherited_mappings(component, "space"))
            for component in self.components[arm]
        ]
        space = as_space(merge_inherited_mappings(self.arms[arm], "space"))
        learning_rate_lists = [
            component_space["lr"]
            for component_space in component_spaces
            if isinstance(component_space.get("lr"), tuple)
        ]
        if len(learning_rate_lists) > 1:
            space |= as_space(
                {
                    "lr": [
                        learning_rate
                        for learning_rates in learning_rate_lists
                        for learning_rate in learning_rates
                    ]
                }
            )
        return space

    def get_splits(self, params: Params, seed: int) -> Splits:
        shared_params = {
            name: params[name] for name in self.shared_space if name != "lr" and name in params
        }
        return self.data.get_splits(shared_params, seed)

    def create_idea(self, arm: Arm, seed: int) -> Idea:
        with Stream(seed, "idea"):
            idea = self.arms[arm]()
        idea.track = self.track
        idea._seed = seed
        return idea

    def create_instance(self, arm: Arm, params: Params, seed: int) -> TrainingInstance:
        idea = self.create_idea(arm, seed)
        splits = self.get_splits(params, seed)
        config = Config(params)
        task = replace(splits.task, train=_prepare_examples(idea, splits.task.train, config))
        steps_per_epoch = count_epoch_batches(task.train.size, int(params["batch_size"]))
        step_count = (
            int(params["epochs"]) * steps_per_epoch if "epochs" in params else int(params["steps"])
        )
        epoch_count = math.ceil(step_count / steps_per_epoch)
        set_progress(config, step=0, steps=step_count, epoch=0, epochs=epoch_count)
        with Stream(seed, "extra weights" + idea.streams):
            model = idea.build(task, config)
        if not isinstance(model, nn.Module):
            raise BadInput(f"build() must return an nn.Module, got {type(model).__name__}")
        return TrainingInstance(
            idea, model, task, splits, params, config, seed, step_count, epoch_count
        )

    def _collect_components(self, arm: Arm) -> list[Component]:
        source_code = self.source_code
        if arm == "baseline" and source_code.head_to_head:
            return [
                component
                for source in source_code.baseline
                for component in expand_matched_baselines(self.get_idea_class(source))
            ]
        components = []
        for source in source_code.idea:
            idea_class = self.get_idea_class(source)
            includes_idea = arm == "idea" or source in source_code.baseline
            components += expand_matched_baselines(
                idea_class if includes_idea else idea_class.baseline
            )
        return components

    def _require_compatible_track(self, source: Source) -> None:
        """Raise `BadInput` if the idea in `source` is incompatible with the track.

        A user-defined track also matches the name of the bundled track that it inherits from.
        """
        compatible_tracks = self.get_idea_class(source).fits
        track_names = {self.track.name}
        if not is_bundled_track(self.track) or isinstance(self.source_code.track, Corpus):
            track_names |= {vars(cls).get("name", "") for cls in type(self.track).__mro__}
        if compatible_tracks is not None and track_names.isdisjoint(compatible_tracks):
            raise BadInput(
                f"{source.name} does not fit the track {self.track.name!r}; "
                f"it fits {join_truncated(compatible_tracks)}"
            )

    def _compute_data_key(self) -> str:
        track_source = self.source_code.track
        if isinstance(track_source, Table):
            return compute_json_digest(track_source.digest, track_source.target, track_source.task)
        if isinstance(track_source, Corpus):
            return track_source.digest
        if is_bundled_track(self.track):
            return self.track.name
        return compute_json_digest(
            [(source.folder, source.digest) for source in self.source_code.sources]
        )

    def _load_class(self, source: Source, base_class: type[T]) -> type[T]:
        cache_key = source.folder + source.name + source.digest, base_class.__name__
        if cache_key not in self._classes:
            module = self.sandbox.execute_source(source)
            named_class = source.defines and getattr(module, source.defines)
            self._classes[cache_key] = named_class or _find_unique_subclass(module, base_class)
        return self._classes[cache_key]

    def _create_track(self, track_spec: str | Source | Table | Corpus | type[Track]) -> Track:
        if isinstance(track_spec, Table):
            from stagebench.tracks.table import create_table_track

            return create_table_track(track_spec)
        if isinstance(track_spec, Corpus):
            return create_text_track(track_spec)
        if isinstance(track_spec, str):
            return create_bundled_track(track_spec)
        track_class = (
            self._load_class(track_spec, Track) if isinstance(track_spec, Source) else track_spec
        )
        track = track_class()
        track.name = vars(track_class).get("name") or track_class.__name__
        if "model" in vars(track_class) and "model_name" not in vars(track_class):
            track.model_name = "custom"
        return track


def create_bundled_track(track_name: str) -> Track:
    if track_name not in tracks.BUNDLED:
        raise make_unknown_name_error("track", track_name, tracks.BUNDLED)
    module_name, class_name = tracks.BUNDLED[track_name].split(".")
    return getattr(importlib.import_module(f"stagebench.tracks.{module_name}"), class_name)()


def merge_inherited_mappings(cls: type, attribute_name: str) -> dict[str, Any]:
    """Merge the mapping `attribute_name` over the MRO of `cls`. Subclasses take precedence."""
    merged_mapping: dict[str, Any] = {}
    for parent_class in reversed(cls.__mro__):
        mapping = vars(parent_class).get(attribute_name, {})
        if not isinstance(mapping, Mapping):
            raise BadInput(
                f"{parent_class.__name__}.{attribute_name} must be a dict, got {mapping!r}"
            )
        merged_mapping |= mapping
    return merged_mapping


def _find_unique_subclass(module: ModuleType, base_class: type[T]) -> type[T]:
    """Return the subclass of `base_class` in `module` that is no parent or matched baseline."""
    subclasses = {
        module_attribute
        for module_attribute in vars(module).values()
        if isinstance(module_attribute, type) and issubclass(module_attribute, base_class)
        if module_attribute.__module__ == module.__name__
    }
    helper_classes = {
        helper_class
        for cls in subclasses
        for helper_class in (*cls.__mro__[1:], vars(cls).get("baseline"))
    }
    candidate_classes = sorted(subclasses - helper_classes, key=lambda cls: cls.__name__)
    if len(candidate_classes) != 1:
        class_names = join_truncated(cls.__name__ for cls in candidate_classes) or "none"
        raise BadInput(
            f"{module.__file__} must define one {base_class.__name__} class, found {class_names}"
        )
    return candidate_classes[0]


def _prepare_examples(idea: Idea, train_examples: Batch, config: Config) -> Batch:
    if not overrides_hook(idea, "prepare"):
        return train_examples
    with Stream(idea._seed, "prepare"):
        return Batch(*idea.prepare(train_examples.clone(), config))
