"""Count a training's parameters, and the FLOPs of its matrix products and convolutions."""

import itertools
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import flop_registry

from stagebench.backends.torch.jit.internals import DispatchMode
from stagebench.backends.torch.job_context import open_job_context, translate_errors
from stagebench.backends.torch.preflight import run_sampled_steps, sample_step_indices
from stagebench.backends.torch.setup import ArmCode
from stagebench.errors import BadInput
from stagebench.idea.loader import TrainingInstance, count_epoch_batches
from stagebench.records.base import Params
from stagebench.records.log import Compute
from stagebench.records.plan import PREFLIGHT_SEED

STEP_COUNT, STEP_COUNT_IF_COST_VARIES = 4, 96


class _FlopCounter(DispatchMode):
    """A dispatch mode that accumulates the FLOP count of each operation.

    torch's `FlopCounterMode` hooks every module, which breaks `autograd.grad` inside a loss.
    """

    flop_count = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.convolution_backward.default:  # torch's formula ignores groups
            gradient, inputs, weight, is_transposed, output_mask = *args[:3], args[7], args[10]
            forward_flops = (
                2 * (inputs if is_transposed else gradient).numel() * weight.shape[1:].numel()
            )
            self.flop_count += forward_flops * sum(output_mask[:2])
        elif flop_formula := flop_registry.get(func.overloadpacket):
            self.flop_count += flop_formula(*args, **(kwargs or {}), out_val=output)
        return output


def count_flops(code: ArmCode, config: Params) -> Compute:
    """Estimate a training's FLOPs from a few steps, with `config.step` sampled over its range.

    A loss term that starts late is thus counted, unless the idea depends on the skipped steps.
    """
    with suppress(Exception):
        compute_estimate, has_variable_cost = _estimate_compute(code, config, sample_step_indices)
        return (
            _estimate_compute(code, config, _sample_random_step_indices)[0]
            if has_variable_cost
            else compute_estimate
        )
    with translate_errors(BadInput):
        return _estimate_compute(
            code, config, lambda step_count: range(min(step_count, STEP_COUNT))
        )[0]


def _sample_random_step_indices(step_count: int) -> list[int]:
    return sorted(
        random.Random(0).sample(range(step_count), min(step_count, STEP_COUNT_IF_COST_VARIES))
    )


def _estimate_compute(
    arm_code: ArmCode, config: Params, select_step_indices: Callable[[int], Sequence[int]]
) -> tuple[Compute, bool]:
    """Return the estimate from the selected steps, and whether same-size batches varied in cost."""
    with open_job_context(arm_code) as loaded_idea:
        loaded_idea.get_splits(config, PREFLIGHT_SEED)
        with _record_flops() as build_counter:
            replica = loaded_idea.create_instance(arm_code.arm, config, PREFLIGHT_SEED)
        sampled_flops, batch_sizes = (
            _count_step_flops(replica, select_step_indices(replica.steps)),
            _get_batch_sizes(replica),
        )
        sampled_batch_sizes = list(
            itertools.islice(itertools.cycle(batch_sizes), len(sampled_flops))
        )
        training_flops = (
            sum(sampled_flops)
            / sum(sampled_batch_sizes)
            * statistics.fmean(batch_sizes)
            * replica.steps
        )
        placeholder_scores = {metric.name: 1.0 for metric in loaded_idea.track.metrics}
        # `after_epoch` and `finish` may raise if the training is incomplete.
        with suppress(Exception), _record_flops() as epoch_counter:
            replica.idea.after_epoch(replica.model.eval(), placeholder_scores, replica.config)
        with suppress(Exception), _record_flops() as finish_counter:
            replica.idea.finish(replica.model.eval(), replica.task, replica.config)
        training_flops += epoch_counter.flop_count * replica.epochs
        weights = [
            weight
            for weight in replica.model.parameters()
            if not torch.nn.parameter.is_lazy(weight)
        ]
        compute_estimate = Compute(
            parameters=sum(weight.numel() for weight in weights),
            flops=round(build_counter.flop_count + training_flops + finish_counter.flop_count),
            flops_per_step=round(training_flops / replica.steps),
            steps=replica.steps,
            epochs=replica.epochs,
        )
        return compute_estimate, len(
            set(zip(sampled_flops, sampled_batch_sizes, strict=True))
        ) > len(set(sampled_batch_sizes))


def _count_step_flops(replica: TrainingInstance, step_indices: Sequence[int]) -> list[int]:
    flop_counts: list[int] = []
    with closing(run_sampled_steps(replica, step_indices)) as step_losses:
        while True:
            with _record_flops() as flop_counter:
                loss = next(step_losses, StopIteration)
            if loss is StopIteration:
                return flop_counts
            flop_counts += [flop_counter.flop_count] * (loss is not None)


@contextmanager
def _record_flops() -> Iterator[_FlopCounter]:
    """Yield a FLOP counter, with fused attention and recurrent kernels disabled.

    torch has no FLOP formula for those kernels.
    """
    was_mkldnn_enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
    try:
        with sdpa_kernel(SDPBackend.MATH), _FlopCounter() as flop_counter:
            yield flop_counter
    finally:
        torch.backends.mkldnn.enabled = was_mkldnn_enabled


def _get_batch_sizes(replica: TrainingInstance) -> list[int]:
    example_count, batch_size = replica.task.train.size, int(replica.values["batch_size"])
    return [
        min(batch_size, example_count - batch_size * batch_index)
        for batch_index in range(count_epoch_batches(example_count, batch_size))
    ]
