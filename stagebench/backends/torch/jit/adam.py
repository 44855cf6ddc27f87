"""Adam and AdamW, batched over the replicas of a stack."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from stagebench.backends.torch.jit import internals
from stagebench.backends.torch.jit.compiler import vectors
from stagebench.backends.torch.jit.compiler.program import BoundProgram, Program
from stagebench.backends.torch.jit.compiler.tape import Tape
from stagebench.backends.torch.jit.stack import Stack
from stagebench.errors import JitUnsupportedError

DEFAULTS: dict[str, Any] = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
SCALAR_COUNT = 7
"""The number of scalars that an update needs per replica, in addition to its tensors."""
SMALLEST_MOMENT = 1e-36
"""The threshold below which moments are flushed to zero, as subnormals are slow on many CPUs."""
MIN_FLUSH_EPS = 1e-9
"""At or above this `eps`, flushing changes the denominator by less than float32 rounding error."""
ParamGroups = Sequence[dict[str, Any]]
DecaySpans = tuple[tuple[int, float], ...]
"""Each parameter's padded size and weight decay. Empty if there is no weight decay."""


def is_standard_adam(optimizer: Any, parameter_count: int) -> bool:
    """Return whether `optimizer` is a standard Adam or AdamW over `parameter_count` tensors.

    Its parameter groups may differ only in weight decay.
    """
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    distinct_settings = {
        (_get_group_settings(group), float(group["lr"])) for group in optimizer.param_groups
    }
    uses_default_variant = not any(
        group["amsgrad"] or group["maximize"] for group in optimizer.param_groups
    )
    covers_all_parameters = (
        sum(len(group["params"]) for group in optimizer.param_groups) == parameter_count
    )
    return (
        uses_default_variant
        and covers_all_parameters
        and len(distinct_settings) == 1
        and not internals.has_step_hooks(optimizer)
    )


class StackedAdam:
    """One Adam optimizer for all replicas of a stack.

    A per-replica optimizer, if any, only stores the hyperparameters that the scheduler sets.
    """

    def __init__(self, stack: Stack, optimizers: Sequence[Any]) -> None:
        self._stack, weights = stack, stack.weights
        self._param_groups: list[ParamGroups] = [
            optimizer.param_groups
            if optimizer
            else [DEFAULTS | {"lr": replica.values["lr"], "params": parameters}]
            for optimizer, replica, parameters in zip(
                optimizers, stack.replicas, stack.parameters, strict=True
            )
        ]
        self._has_schedule = any(optimizers)
        self._moments = torch.zeros_like(weights), torch.zeros_like(weights)
        self._update_scalars, self._step_count = weights.new_zeros(len(weights), SCALAR_COUNT), 0
        self._update_by_key: dict[tuple[Any, ...], Callable[[], object]] = {}
        self._learning_rates = self._get_learning_rates()
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")

    def step(self) -> None:
        self._step_count += 1
        if self._has_schedule:
            self._learning_rates = self._get_learning_rates()
        (beta1, beta2), eps, is_decoupled = _get_group_settings(self._param_groups[0][0])
        bias_correction1, bias_correction2 = (
            1 / (1 - beta1**self._step_count),
            1 / math.sqrt(1 - beta2**self._step_count),
        )
        shared_scalars = [1 - beta1, beta2, 1 - beta2, bias_correction1, bias_correction2, eps]
        update_scalars = torch.tensor(
            [[learning_rate, *shared_scalars] for learning_rate in self._learning_rates],
            dtype=self._update_scalars.dtype,
        )
        self._update_scalars.copy_(update_scalars, non_blocking=True)

        weight_decays = [group["weight_decay"] for group in self._param_groups[0]]
        should_flush = self._stack.weights.is_cpu and eps >= MIN_FLUSH_EPS
        cache_key = (
            (should_flush, is_decoupled, *weight_decays, *self._stack.has_gradient)
            if any(weight_decays)
            else (should_flush,)
        )
        if cache_key not in self._update_by_key:
            decay_spans = self._get_decay_spans(weight_decays) if any(weight_decays) else ()
            self._update_by_key = {
                cache_key: self._build_update(decay_spans, is_decoupled, should_flush)
            }
        self._update_by_key[cache_key]()

    def _build_update(
        self, decay_spans: DecaySpans, is_decoupled: bool, should_flush: bool
    ) -> Callable[[], object]:
        stack, weights = self._stack, self._stack.weights
        tensors = [weights, stack.gradients, *self._moments, self._update_scalars]
        if not weights.is_cpu:
            return partial(
                _apply_update,
                _to_decay_row(decay_spans, weights),
                is_decoupled,
                should_flush,
                *tensors,
            )
        program = _compile_update(
            weights.shape[1], weights.dtype, decay_spans, is_decoupled, should_flush
        )
        return partial(BoundProgram(program, tensors).run_replicas, stack.generators)

    def _get_learning_rates(self) -> list[float]:
        learning_rates = [float(groups[0]["lr"]) for groups in self._param_groups]
        distinct_settings = {
            tuple(
                (_get_group_settings(group), group["weight_decay"], group["lr"] == learning_rate)
                for group in groups
            )
            for groups, learning_rate in zip(self._param_groups, learning_rates, strict=True)
        }
        if len(distinct_settings) > 1 or not all(
            has_same_learning_rate for *_, has_same_learning_rate in distinct_settings.pop()
        ):
            raise JitUnsupportedError(
                "the optimizer settings differ between parameter groups or between trainings"
            )
        return learning_rates

    def _get_decay_spans(self, group_decays: Sequence[float]) -> DecaySpans:
        """Return each parameter's padded size and weight decay, which is 0 without a gradient."""
        stack, groups_with_decays = (
            self._stack,
            zip(self._param_groups[0], group_decays, strict=True),
        )
        decay_by_id = {
            id(weight): weight_decay
            for group, weight_decay in groups_with_decays
            for weight in group["params"]
        }
        parameter_entries = zip(
            stack.padded_sizes, stack.parameters[0], stack.has_gradient, strict=True
        )
        return tuple(
            (padded_size, decay_by_id[id(weight)] * has_gradient)
            for padded_size, weight, has_gradient in parameter_entries
        )


@lru_cache(maxsize=8)
def _compile_update(
    row_length: int,
    dtype: torch.dtype,
    decay_spans: DecaySpans,
    is_decoupled: bool,
    should_flush: bool,
) -> Program:
    """Compile the update into a single-pass kernel per replica, cached for later stacks."""
    placeholder_rows = [
        torch.zeros(1, column_count, dtype=dtype)
        for column_count in (*[row_length] * 4, SCALAR_COUNT)
    ]
    apply_update = partial(
        _apply_update,
        _to_decay_row(decay_spans, placeholder_rows[0]),
        is_decoupled,
        should_flush,
        *placeholder_rows,
    )
    return Program(Tape(apply_update, placeholder_rows), vectors.get_host_processor())


def _to_decay_row(decay_spans: DecaySpans, template_tensor: Tensor) -> Tensor | None:
    return (
        torch.cat(
            [
                template_tensor.new_full((1, padded_size), weight_decay)
                for padded_size, weight_decay in decay_spans
            ],
            1,
        )
        if decay_spans
        else None
    )


def _apply_update(
    decay_row: Tensor | None,
    is_decoupled: bool,
    should_flush: bool,
    weights: Tensor,
    gradients: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    update_scalars: Tensor,
) -> Tensor:
    """Apply one in-place Adam step to each replica's row, and return the learning rates."""
    (
        learning_rate,
        one_minus_beta1,
        beta2,
        one_minus_beta2,
        bias_correction1,
        bias_correction2,
        eps,
    ) = update_scalars.split(1, dim=1)
    if decay_row is not None and not is_decoupled:
        gradients = gradients.addcmul(weights, decay_row)
    exp_avg.lerp_(gradients, one_minus_beta1)
    exp_avg_sq.mul_(beta2).addcmul_(gradients * one_minus_beta2, gradients)
    for moment in (exp_avg, exp_avg_sq) if should_flush else ():
        moment.copy_(moment.hardshrink(SMALLEST_MOMENT))
    update_direction = exp_avg * bias_correction1 / eps.addcmul(exp_avg_sq.sqrt(), bias_correction2)
    if decay_row is not None and is_decoupled:
        update_direction.addcmul_(weights, decay_row)
    weights.addcmul_(update_direction, learning_rate, value=-1)
    return learning_rate


def _get_group_settings(group: dict[str, Any]) -> tuple[tuple[float, ...], float, bool]:
    return tuple(group["betas"]), group["eps"], group.get("decoupled_weight_decay", False)
