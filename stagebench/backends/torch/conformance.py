"""The checks of `stagebench check`, which validate an idea in seconds."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stagebench.backends.torch import operations
from stagebench.backends.torch.job_context import open_job_context, translate_errors
from stagebench.backends.torch.preflight import create_truncated_training, run_truncated_training
from stagebench.backends.torch.setup import ArmCode, Check, Declaration, Request, Setup
from stagebench.errors import BadInput, JitUnsupportedError
from stagebench.records.base import ARMS, Arm, Params, Value, format_params
from stagebench.records.plan import MATH_CHECK_TOLERANCE, PREFLIGHT_SEED, Space
from stagebench.records.source_code import SourceCode
from stagebench.records.space import get_dimension_bounds, get_median_config
from stagebench.records.training import WEIGHTS_FILE_NAME, format_training_name
from stagebench.tracks.data import list_tensors

STEP_COUNT = 6
MAX_TRAINING_SECONDS = 10
"""The estimated duration above which a check skips its training. A study has no such limit."""


@dataclass(frozen=True)
class _TrainingOutcome:
    """The final loss, weights and validation prediction of one training."""

    loss: float
    serialized_weights: bytes
    output_shapes: str
    prediction: Tensor
    """All outputs, flattened and concatenated."""

    def is_equal_to(self, other_outcome: "_TrainingOutcome") -> bool:
        return self.serialized_weights == other_outcome.serialized_weights and torch.equal(
            self.prediction, other_outcome.prediction
        )

    def compute_relative_error(self, other_outcome: "_TrainingOutcome") -> float:
        difference = torch.where(
            self.prediction == other_outcome.prediction,
            0,
            self.prediction - other_outcome.prediction,
        )
        return float(difference.norm() / self.prediction.nan_to_num(neginf=0).norm().clamp(1e-12))


def run_checks(
    source_code: SourceCode, declaration: Declaration, spaces: Mapping[Arm, Space]
) -> list[Check]:
    request = Request(device="cpu")
    setups = {
        arm: operations.set_up_arm(
            declaration.code[arm], spaces[arm], declaration.costly_metric_names, request
        )
        for arm in ARMS
    }
    _, math_check_errors = operations.run_mechanism_preflight(
        source_code, {arm: get_median_config(spaces[arm]) for arm in ARMS}
    )
    max_error = max(
        (math.inf if math.isnan(error) else abs(error) for error in math_check_errors.values()),
        default=None,
    )
    math_check = Check("math check", None, "none is declared")
    if max_error is not None:
        math_check = Check(
            "math check", max_error <= MATH_CHECK_TOLERANCE, f"largest error {max_error:.2g}"
        )
    return [
        *_check_short_trainings(setups, declaration.neutral),
        math_check,
        _check_engine(setups["idea"]),
        *_describe_costs(setups),
    ]


def _check_short_trainings(setups: Mapping[Arm, Setup], neutral_config: Params) -> Iterator[Check]:
    idea_code, idea_space, baseline_space = (
        setups["idea"].code,
        setups["idea"].space,
        setups["baseline"].space,
    )
    # Use the smallest learning rate, at which rounding is not amplified.
    config = get_median_config(idea_space) | {"lr": get_dimension_bounds(idea_space["lr"])[0]}
    baseline_config = get_median_config(baseline_space) | {
        parameter_name: config[parameter_name]
        for parameter_name in baseline_space
        if parameter_name in config
    }
    baseline_outcome, idea_outcome = (
        _run_training(setups["baseline"].code, baseline_config),
        _run_training(idea_code, config),
    )
    shapes_match = idea_outcome.output_shapes == baseline_outcome.output_shapes
    yield Check(
        "shapes",
        shapes_match,
        f"predicts {idea_outcome.output_shapes}, the baseline {baseline_outcome.output_shapes}",
    )
    is_finite = math.isfinite(idea_outcome.loss) and bool(
        (idea_outcome.prediction < math.inf).all()
    )
    yield Check(
        "finite loss", is_finite, f"{idea_outcome.loss:.4g} in the first {STEP_COUNT} steps"
    )
    if not is_finite or not shapes_match:
        return
    yield Check(
        "repeatable",
        idea_outcome.is_equal_to(_run_training(idea_code, config)),
        "the same seed twice",
    )
    if neutral_config:
        relative_error = baseline_outcome.compute_relative_error(
            _run_training(idea_code, config | neutral_config)
        )
        yield Check(
            "neutral is the baseline",
            relative_error < 1e-5,
            f"{format_params(neutral_config)}: gap {relative_error:.2g}",
        )
    else:
        yield Check("neutral is the baseline", None, "no neutral setting is declared")
    for parameter_name in (
        parameter_name for parameter_name in config if parameter_name not in baseline_space
    ):
        yield _check_parameter_effect(setups["idea"], config, parameter_name, idea_outcome)


def _check_parameter_effect(
    setup: Setup, config: Params, parameter_name: str, short_outcome: _TrainingOutcome
) -> Check:
    check_name, alternative_value = (
        f"{parameter_name} has an effect",
        _get_alternative_value(
            config[parameter_name], get_dimension_bounds(setup.space[parameter_name])
        ),
    )
    check_detail = f"{config[parameter_name]} against {alternative_value}"
    if alternative_value is None:
        return Check(check_name, None, check_detail)
    if not short_outcome.is_equal_to(
        _run_training(setup.code, config | {parameter_name: alternative_value})
    ):
        return Check(check_name, True, check_detail)
    # The parameter may take effect later, like a warm-up length or an early-stopping threshold.
    if _is_long_training(setup, config):
        return Check(check_name, None, f"{check_detail}: none in the first {STEP_COUNT} steps")
    config = config | {"lr": get_median_config(setup.space)["lr"]}
    original_outcome, modified_outcome = (
        _run_training(setup.code, training_config, full_length=True)
        for training_config in (config, config | {parameter_name: alternative_value})
    )
    return Check(
        check_name,
        not original_outcome.is_equal_to(modified_outcome),
        f"{check_detail}, in a full training",
    )


def _check_engine(setup: Setup) -> Check:
    config = get_median_config(setup.space)
    if setup.stacking and _is_long_training(setup, config):
        return Check("engine", None, "the JIT, if the study's reference run verifies it")
    try:
        if setup.stacking:
            operations.verify_against_reference(setup, config)
    except JitUnsupportedError as error:
        setup = setup.to_eager(str(error))
    return Check("engine", None, str(setup.engine))


def _is_long_training(setup: Setup, config: Params) -> bool:
    return replace(setup, stacking=None).estimate_seconds(1, config) > MAX_TRAINING_SECONDS


def _describe_costs(setups: Mapping[Arm, Setup]) -> Iterator[Check]:
    idea_size, baseline_size = setups["idea"].size, setups["baseline"].size
    yield Check(
        "parameters",
        None,
        f"up to {idea_size.parameter_count:,}, the baseline {baseline_size.parameter_count:,}",
    )
    yield Check(
        "cost",
        None,
        f"{idea_size.step_seconds / baseline_size.step_seconds:.1f}x the baseline's step",
    )


def _run_training(
    arm_code: ArmCode, config: Params, *, full_length: bool = False
) -> _TrainingOutcome:
    with translate_errors(BadInput, format_training_name(arm_code.arm, config, PREFLIGHT_SEED)):
        with open_job_context(arm_code) as loaded_idea:
            replica = loaded_idea.create_instance(arm_code.arm, config, PREFLIGHT_SEED)
            training = create_truncated_training(
                replica, replica.steps if full_length else STEP_COUNT
            )
            training_result = run_truncated_training(training, ())[1]
            outputs = list_tensors(training.predict(training.replica.splits.validation))
        if training_result is None:
            return _run_training(arm_code, config, full_length=True)
    return _TrainingOutcome(
        loss=training_result.curves["train_loss"][-1][1],
        serialized_weights=training_result.files[WEIGHTS_FILE_NAME],
        output_shapes=" and ".join(str(tuple(output.shape)) for output in outputs),
        prediction=torch.cat([output.real.flatten().double() for output in outputs]),
    )


def _get_alternative_value(parameter_value: Value, bounds: tuple[Value, Value]) -> Value | None:
    """Return a bound that differs from `parameter_value`, else a perturbed value or None."""
    alternative_values = [bound for bound in bounds if bound != parameter_value]
    if alternative_values or isinstance(parameter_value, str):
        return alternative_values[-1] if alternative_values else None
    if isinstance(parameter_value, bool):
        return not parameter_value
    return parameter_value + 1 if isinstance(parameter_value, int) else parameter_value / 2 or 0.1
