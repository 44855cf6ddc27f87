"""The functions that jobs call. Arguments and results are serializable, for remote workers."""

import importlib
import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from stagebench.backends.torch import devices, jit, mechanism, preflight
from stagebench.backends.torch.cache_keys import compute_data_digest, compute_engine_digest
from stagebench.backends.torch.composition_checks import require_no_overridden_components
from stagebench.backends.torch.constant_prediction import (
    score_constant_prediction as score_constant_prediction,
)
from stagebench.backends.torch.flops import count_flops as count_flops
from stagebench.backends.torch.job_context import (
    get_job_dependencies,
    open_job_context,
    translate_errors,
)
from stagebench.backends.torch.loop import Training
from stagebench.backends.torch.preflight import set_up_arm_on_gpu as set_up_arm_on_gpu
from stagebench.backends.torch.sensitivity import require_sensitivity
from stagebench.backends.torch.setup import ArmCode, CostlyMetricNames, Declaration, Request, Setup
from stagebench.errors import (
    BadInput,
    FatalStudyError,
    JitUnsupportedError,
    make_unknown_name_error,
)
from stagebench.idea.base import Idea
from stagebench.idea.composition import (
    declares_track,
    expand_matched_baselines,
    require_distinct_component_names,
)
from stagebench.idea.data import is_bundled_track
from stagebench.idea.dependency_recorder import get_active_recorder
from stagebench.idea.loader import LoadedIdea
from stagebench.records.base import ARMS, Arm, Params
from stagebench.records.plan import Claim, Space
from stagebench.records.source_code import Source, SourceCode
from stagebench.records.space import as_space, count_configs, get_median_config
from stagebench.records.training import Dependencies, Dependency, Result, Spec

# Otherwise MKL's rounding depends on operand alignment, and so on a replica's index in the stack.
os.environ.setdefault("MKL_CBWR", "AUTO,STRICT")
# torch.optim imports torch._dynamo lazily, which takes 1 s, so preload the module for workers.
importlib.import_module("torch._dynamo")
with suppress(JitUnsupportedError):
    jit.load_jit_modules()


def build_declaration(source_code: SourceCode) -> Declaration:
    with translate_errors(BadInput), open_job_context(source_code) as loaded_idea:
        track, idea_class = loaded_idea.track, loaded_idea.arms["idea"]
        metrics_by_name = {
            metric.name: metric for metric in (*track.metrics, *track.costly_metrics)
        }
        cheap_metric_names = [metric.name for metric in track.metrics]
        metric_names = list(
            dict.fromkeys(
                [
                    idea_class.metric or cheap_metric_names[0],
                    *cheap_metric_names,
                    *idea_class.secondary,
                ]
            )
        )
        tuning_metric_name = idea_class.tuning_metric or metric_names[0]
        for metric_name in (*metric_names, tuning_metric_name):
            if metric_name not in metrics_by_name:
                raise make_unknown_name_error(
                    f"metric of {track.name}", metric_name, metrics_by_name
                )
        if isinstance(idea_class.claims, Claim) or not all(
            isinstance(claim, Claim) for claim in idea_class.claims
        ):
            raise BadInput(f"claims must be a tuple of Claim objects, got {idea_class.claims!r}")
        for arm in (arm for arm in ARMS if len(loaded_idea.components[arm]) > 1):
            require_distinct_component_names(loaded_idea.components[arm], loaded_idea.shared_space)
            config = get_median_config(loaded_idea.shared_space | loaded_idea.get_space(arm))
            require_no_overridden_components(loaded_idea, loaded_idea.components[arm], config)
        return Declaration(
            code=_get_code_by_arm(loaded_idea),
            track=track.name,
            model=track.model_name,
            data=compute_data_digest(loaded_idea),
            simulated=track.simulated,
            shared=loaded_idea.shared_space,
            arm_spaces={arm: loaded_idea.get_space(arm) for arm in ARMS},
            learning_rates={arm: _get_learning_rate_space(loaded_idea.arms[arm]) for arm in ARMS},
            reference=as_space(idea_class.reference),
            neutral=dict(idea_class.neutral),
            matched=any(
                loaded_idea.get_idea_class(source).baseline
                for source in source_code.studied_sources
            ),
            metric=metrics_by_name[metric_names[0]],
            tuning_metric=None
            if tuning_metric_name == metric_names[0]
            else metrics_by_name[tuning_metric_name],
            secondary=tuple(metrics_by_name[metric_name] for metric_name in metric_names[1:]),
            costly_metric_names={
                "tune": () if tuning_metric_name in cheap_metric_names else (tuning_metric_name,),
                "confirm": tuple(
                    metric_name
                    for metric_name in metric_names
                    if metric_name not in cheap_metric_names
                ),
            },
            claims=tuple(idea_class.claims),
        )


def set_up_arm(
    code: ArmCode, space: Space, costly_metric_names: CostlyMetricNames, request: Request
) -> Setup:
    """Run the arm's preflight, and a combination's checks at the study's training length."""
    setup = preflight.set_up_arm(code, space, costly_metric_names, request)
    if code.source_code.sources:
        with translate_errors(BadInput), open_job_context(code) as loaded_idea:
            require_sensitivity(
                loaded_idea, loaded_idea.components[code.arm], get_median_config(space)
            )
    return setup


def train_specs(setup: Setup, specs: Sequence[Spec]) -> list[Result]:
    """Train `specs` and return their results. The JIT may raise `JitUnsupportedError`.

    A stack's results are not valid until `verify_against_reference` has passed.
    """
    _require_same_engine(setup)
    start_time = time.monotonic()
    if setup.stacking:
        from stagebench.backends.torch.jit import training

        results = list(
            map(partial(_verify_divergence, setup), specs, training.train_stack(setup, specs))
        )
    else:
        results = [_train_eagerly(setup, spec) for spec in specs]
    seconds_per_training = (time.monotonic() - start_time) / len(specs)
    return [replace(result, seconds=seconds_per_training) for result in results]


def verify_against_reference(setup: Setup, config: Params) -> Dependencies:
    """Return the reference run's dependencies.

    Raise `JitUnsupportedError` unless the program for `config` agrees with the eager loop.
    """
    from stagebench.backends.torch.jit import reference

    _require_same_engine(setup)
    return reference.verify_against_reference(setup, config)


def find_changed_dependencies(
    code: ArmCode, dependency_records: Sequence[Dependencies]
) -> list[list[Dependency]]:
    """Return the changed dependencies of each stored training in `dependency_records`."""
    with translate_errors(BadInput), open_job_context(code):
        recorder = get_active_recorder()
        assert recorder
        return [
            recorder.find_changed_dependencies(dependencies) for dependencies in dependency_records
        ]


def run_mechanism_preflight(
    source_code: SourceCode, configs: Mapping[Arm, Params]
) -> tuple[list[Arm], dict[str, float]]:
    """Return the arms whose models the idea can measure, and the errors of its math check."""
    with translate_errors(BadInput), open_job_context(source_code) as loaded_idea:
        return mechanism.find_measurable_arms(loaded_idea, configs), mechanism.run_math_check(
            loaded_idea
        )


def measure_stored_models(
    source_code: SourceCode, idea_config: Params, models: Sequence[tuple[Spec, bytes | None]]
) -> list[dict[str, float] | str]:
    """Return each model's measurements or error message. Weights of None mean untrained."""
    with translate_errors(FatalStudyError), open_job_context(source_code) as loaded_idea:
        return [
            mechanism.measure_stored_model(loaded_idea, idea_config, *model) for model in models
        ]


def _train_eagerly(setup: Setup, spec: Spec) -> Result:
    with (
        translate_errors(FatalStudyError, spec),
        devices.use_device(setup.device) as device,
        open_job_context(setup.code) as loaded_idea,
    ):
        replica = loaded_idea.create_instance(spec.arm, spec.config, spec.seed)
        training = Training(
            replica, device, setup.scoring_chunk_size, metrics_only=spec.metrics_only
        )
        result = training.run(spec.phase, setup.costly_metric_names[spec.phase])
        return replace(result, dependencies=get_job_dependencies(loaded_idea))


def _verify_divergence(setup: Setup, spec: Spec, jit_result: Result) -> Result:
    """Return `jit_result` if its scores are finite, and otherwise the eager loop's result.

    Raise `JitUnsupportedError` if a score is finite in the eager loop but not in the JIT.
    """
    non_finite_names = [
        metric_name for metric_name, score in jit_result.scores.items() if not math.isfinite(score)
    ]
    if not non_finite_names:
        return jit_result
    eager_result = _train_eagerly(setup, spec)
    if any(math.isfinite(eager_result.scores[metric_name]) for metric_name in non_finite_names):
        raise JitUnsupportedError(f"the {spec} diverged in a stack, but not in the eager loop")
    return eager_result


def _get_code_by_arm(loaded_idea: LoadedIdea) -> dict[Arm, ArmCode]:
    """Return each arm's code, excluding the files and dependencies that the arm does not use."""
    source_code = loaded_idea.source_code
    if source_code.track is None and is_bundled_track(loaded_idea.track):
        source_code = source_code.model_copy(update={"track": loaded_idea.track.name})

    def is_needed_by_baseline(source: Source) -> bool:
        idea_class = loaded_idea.get_idea_class(source)
        defines_track = source_code.track is None and any(
            map(declares_track, expand_matched_baselines(idea_class))
        )
        has_matched_baseline = idea_class.baseline is not None and not source_code.head_to_head
        return source in source_code.baseline or has_matched_baseline or defines_track

    baseline_code = source_code.model_copy(
        update={"idea": tuple(filter(is_needed_by_baseline, source_code.idea))}
    )
    return {
        "baseline": ArmCode(baseline_code, "baseline"),
        "idea": ArmCode(
            source_code.model_copy(update={"baseline": (), "head_to_head": False}), "idea"
        ),
    }


def _get_learning_rate_space(idea_class: type[Idea]) -> Space:
    learning_rates = idea_class.learning_rates
    space = {} if learning_rates is Idea.learning_rates else as_space({"lr": learning_rates})
    if space and count_configs(space) < 2:
        raise BadInput(f"learning_rates must have >= 2 values, got {idea_class.learning_rates!r}")
    return space


def _require_same_engine(setup: Setup) -> None:
    if setup.engine_digest != compute_engine_digest():
        raise FatalStudyError(
            "the workers differ in their versions of stagebench or its libraries: "
            f"expected engine_digest {setup.engine_digest}, got {compute_engine_digest()}"
        )
