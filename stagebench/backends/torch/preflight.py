"""Train an arm for a few steps before a study, to fail early and select its engine and device."""

import copy
import hashlib
import statistics
import time
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stagebench.backends.torch import devices, jit
from stagebench.backends.torch.cache_keys import compute_arm_digest, compute_engine_digest
from stagebench.backends.torch.job_context import (
    get_job_dependencies,
    open_job_context,
    translate_errors,
)
from stagebench.backends.torch.loop import Training
from stagebench.backends.torch.setup import ArmCode, CostlyMetricNames, ModelSize, Request, Setup
from stagebench.errors import BadInput, JitUnsupportedError, OverriddenHookError
from stagebench.idea.base import overrides_hook
from stagebench.idea.hook_checks import CheckedComponent
from stagebench.idea.loader import LoadedIdea, TrainingInstance, count_epoch_batches
from stagebench.records.base import Params, compute_json_digest
from stagebench.records.config import set_progress
from stagebench.records.plan import PREFLIGHT_SEED, Space
from stagebench.records.space import get_corner_configs, get_median_config
from stagebench.records.training import (
    WEIGHTS_FILE_NAME,
    Dependencies,
    Result,
    format_training_name,
)

STEP_COUNT = 2
VALIDATION_ROW_COUNT = 256
MB = 2**20
MAX_STACKED_BYTES = 32 * MB
"""Limit on weights or a batch's activations. A larger model is compute-bound in eager mode."""
GPU_ACTIVATION_BYTES = 8 * MB
"""`auto` selects a GPU if the activations exceed this limit or the model is too large to stack."""
MAX_SCORING_BYTES = 1024 * MB
"""Limit on a split's activations, above which the split is scored in chunks."""
TOO_LARGE_REASON = "the model is too large to benefit from the JIT"


@dataclass(frozen=True)
class _PreflightResult:
    model_size: ModelSize
    scoring_chunk_size: int | None
    dependencies: Dependencies


def set_up_arm(
    code: ArmCode, space: Space, costly_metric_names: CostlyMetricNames, request: Request
) -> Setup:
    """Run the arm's preflight on the CPU, and return its CPU setup. The worker has no GPU."""
    preflight_results = [
        _run_preflight(code, config, costly_metric_names["confirm"], "cpu")
        for config in get_corner_configs(space)
    ]
    largest_size = max(
        (result.model_size for result in preflight_results),
        key=lambda model_size: model_size.activation_bytes + model_size.weight_bytes,
    )
    step_seconds = statistics.fmean(result.model_size.step_seconds for result in preflight_results)
    setup = Setup(
        code=code,
        space=space,
        costly_metric_names=costly_metric_names,
        identity=_compute_identity(code),
        engine_digest=compute_engine_digest(),
        dependencies={
            dependency: digest
            for result in preflight_results
            for dependency, digest in result.dependencies.items()
        },
        size=replace(largest_size, step_seconds=step_seconds),
        scoring_chunk_size=min(
            filter(None, (result.scoring_chunk_size for result in preflight_results)), default=None
        ),
        device="cpu",
        stacking=None,
        reason=request.eager_reason,
        session=request.session,
        gpu_candidate=_select_gpu_candidate(largest_size, request),
    )
    if request.engine == "plain":
        return setup
    return (
        setup.to_eager(TOO_LARGE_REASON)
        if _is_too_large_to_stack(largest_size)
        else _try_enable_jit(setup)
    )


def set_up_arm_on_gpu(cpu_setup: Setup, request: Request) -> Setup:
    """Return the arm's setup on its `gpu_candidate`, or on the CPU if the request permits that.

    `auto` uses a GPU only with the eager loop, and only if the arm's preflight passes on that GPU.
    """
    device, is_automatic = cpu_setup.gpu_candidate, request.device == "auto"
    assert device
    fallback_setup = replace(cpu_setup, gpu_candidate=None)
    if not devices.has_gpu(device):
        if request.require_gpu and not is_automatic:
            raise BadInput(f"device {device!r} was requested, but torch finds no such GPU")
        return fallback_setup
    eager_reason = request.eager_reason if request.engine == "plain" else TOO_LARGE_REASON
    setup = replace(cpu_setup.to_eager(eager_reason), device=device)
    try:
        if gpu_error := devices.get_gpu_error(device):
            raise BadInput(f"device {device!r} cannot be used: {gpu_error}")
        for config in get_corner_configs(setup.space):
            _run_preflight(setup.code, config, setup.costly_metric_names["confirm"], device)
    except BadInput as error:
        if not is_automatic:
            raise
        first_line = str(error).splitlines()[0]
        return replace(fallback_setup, reason=f"{fallback_setup.reason}; on the GPU, {first_line}")
    return setup if is_automatic or request.engine == "plain" else _try_enable_jit(setup)


def _select_gpu_candidate(model_size: ModelSize, request: Request) -> str | None:
    if request.device != "auto":
        return None if request.device == "cpu" else request.device
    is_gpu_preferred = (
        _is_too_large_to_stack(model_size) or model_size.activation_bytes > GPU_ACTIVATION_BYTES
    )
    return "cuda" if is_gpu_preferred and devices.has_cuda_build() else None


def _is_too_large_to_stack(model_size: ModelSize) -> bool:
    return max(model_size.activation_bytes, model_size.weight_bytes) > MAX_STACKED_BYTES


def create_truncated_training(
    replica: TrainingInstance, step_count: int = STEP_COUNT, device: torch.device = devices.CPU
) -> Training:
    """Return a training that stops after `step_count` steps and validates on a subset of rows."""
    splits = copy.copy(replica.splits)
    splits.validation = splits.validation.rows(slice(VALIDATION_ROW_COUNT))
    training = Training(replace(replica, splits=splits), device)
    training.last_step = min(step_count, replica.steps)
    return training


def _try_enable_jit(setup: Setup) -> Setup:
    try:
        jit.load_jit_modules()
        from stagebench.backends.torch.jit.preflight import select_stacking

        return replace(setup, stacking=select_stacking(setup))
    except JitUnsupportedError as error:
        return setup.to_eager(str(error))


def _run_preflight(
    code: ArmCode, config: Params, costly_metric_names: Sequence[str], device: str
) -> _PreflightResult:
    """Train `config` for a few steps and measure its size. Errors are raised as `BadInput`."""
    with (
        translate_errors(BadInput, format_training_name(code.arm, config, PREFLIGHT_SEED)),
        devices.use_device(device) as torch_device,
    ):
        with open_job_context(code) as loaded_idea:
            replica = loaded_idea.create_instance(code.arm, config, PREFLIGHT_SEED)
            step_seconds, truncated_result = run_truncated_training(
                create_truncated_training(replica, device=torch_device), costly_metric_names
            )
            model_size, dependencies = (
                _measure_model_size(loaded_idea, replica, torch_device, step_seconds),
                get_job_dependencies(loaded_idea),
            )
        if isinstance(replica.idea, CheckedComponent):
            _check_hooks_at_sampled_steps(code, config, torch_device)
        if truncated_result is None:
            with open_job_context(code) as loaded_idea:
                full_replica = loaded_idea.create_instance(code.arm, config, PREFLIGHT_SEED)
                Training(
                    full_replica, torch_device, _get_scoring_chunk_size(full_replica, model_size)
                ).run("tune", costly_metric_names)
    return _PreflightResult(model_size, _get_scoring_chunk_size(replica, model_size), dependencies)


def _check_hooks_at_sampled_steps(code: ArmCode, config: Params, device: torch.device) -> None:
    """Raise `OverriddenHookError` during the preflight if a sampled step skips a hook call."""
    try:
        with open_job_context(code) as loaded_idea:
            replica = loaded_idea.create_instance(code.arm, config, PREFLIGHT_SEED)
            for _ in run_sampled_steps(replica, sample_step_indices(replica.steps), device):
                pass
    except OverriddenHookError:
        raise
    except Exception:  # the idea may depend on the steps that were skipped
        return


def sample_step_indices(step_count: int) -> list[int]:
    """Return the first two, middle and last step indices, to cover step-dependent code."""
    return sorted({0, min(1, step_count - 1), step_count // 2, step_count - 1})


def run_sampled_steps(
    replica: TrainingInstance, step_indices: Sequence[int], device: torch.device = devices.CPU
) -> Generator[Tensor | None, None, None]:
    """Yield from `Training.run_steps`, with `config.step` set to each of `step_indices`."""
    training = create_truncated_training(replica, len(step_indices), device)
    with closing(training.run_steps()) as step_iterator:
        while not training.is_finished:
            step_index = step_indices[training.step]
            set_progress(
                replica.config, step=step_index, epoch=step_index * replica.epochs // replica.steps
            )
            yield next(step_iterator)


def run_truncated_training(
    training: Training, costly_metric_names: Sequence[str]
) -> tuple[float, Result | None]:
    """Return the seconds per step and the result, which is None if stopping early failed.

    `finish` may depend on later steps, so only a full training shows whether its error is spurious.
    """
    step_durations = []
    with closing(training.run_steps()) as step_iterator:
        while not training.is_finished:
            start_time = time.thread_time()
            if next(step_iterator) is not None:
                step_durations.append(time.thread_time() - start_time)
        try:
            for _ in step_iterator:
                pass
            return min(step_durations), training.compute_result("tune", costly_metric_names)
        except BadInput:
            raise
        except Exception:
            if training.step == training.replica.steps:
                raise
            return min(step_durations), None


def _compute_identity(code: ArmCode) -> str:
    """Return a digest of the arm's code and data, and of the outcome of its first steps.

    The outcome reflects untraced reads, such as those that a library makes from C.
    """
    with translate_errors(BadInput), open_job_context(code) as loaded_idea:
        static_digest = compute_arm_digest(loaded_idea, code.arm)
        config = get_median_config(loaded_idea.shared_space | loaded_idea.get_space(code.arm))
    if not code.source_code.sources:
        return static_digest
    first_digest, second_digest = (
        _compute_start_digest(code, config),
        _compute_start_digest(code, config),
    )
    return compute_json_digest(
        static_digest,
        first_digest if first_digest == second_digest else "it differs from run to run",
    )


def _compute_start_digest(code: ArmCode, config: Params) -> str | None:
    with (
        suppress(Exception),
        open_job_context(code) as loaded_idea,
    ):  # the study may never use `config`
        result = run_truncated_training(
            create_truncated_training(loaded_idea.create_instance(code.arm, config, 0)), ()
        )[1]
        if result:
            weights_digest = hashlib.sha256(result.files[WEIGHTS_FILE_NAME]).hexdigest()
            return compute_json_digest(result.scores, result.curves, weights_digest)
    return None


def _measure_model_size(
    loaded_idea: LoadedIdea, replica: TrainingInstance, device: torch.device, step_seconds: float
) -> ModelSize:
    weights = [
        parameter
        for parameter in replica.model.parameters()
        if not torch.nn.parameter.is_lazy(parameter)
    ]
    has_private_data = (
        loaded_idea.data.varies_by_seed
        or overrides_hook(replica.idea, "prepare")
        or replica.splits.redraw
    )
    return ModelSize(
        parameter_count=sum(weight.numel() for weight in weights if weight.requires_grad),
        weight_bytes=sum(weight.nbytes for weight in weights),
        activation_bytes=_measure_activation_bytes(replica, weights, device),
        data_bytes=replica.splits.nbytes if has_private_data else replica.splits.validation.nbytes,
        steps_per_epoch=count_epoch_batches(
            replica.task.train.size, int(replica.values["batch_size"])
        ),
        step_seconds=step_seconds,
    )


def _measure_activation_bytes(
    replica: TrainingInstance, weights: Sequence[Tensor], device: torch.device
) -> int:
    bytes_by_address: dict[int, int] = {}

    def record_storage(tensor: Tensor) -> Tensor:
        bytes_by_address[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    batch = replica.task.train.rows(slice(int(replica.values["batch_size"]))).clone().to(device)
    try:
        with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
            replica.idea.loss(replica.model.train(), batch, replica.config)
    except Exception:  # torch.func rejects saved-tensor hooks; `train_step` may bypass `loss`
        return max(MB, sum(bytes_by_address.values()))
    activation_addresses = bytes_by_address.keys() - {
        weight.untyped_storage().data_ptr() for weight in weights
    }
    return max(1, sum(bytes_by_address[address] for address in activation_addresses))


def _get_scoring_chunk_size(replica: TrainingInstance, model_size: ModelSize) -> int | None:
    batch_size = min(int(replica.values["batch_size"]), replica.task.train.size)
    max_row_count = batch_size * max(1, MAX_SCORING_BYTES // model_size.activation_bytes)
    return (
        max_row_count
        if max_row_count < max(replica.splits.validation.size, replica.splits.test.size)
        else None
    )
