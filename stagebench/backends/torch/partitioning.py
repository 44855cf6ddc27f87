"""Partition trainings into jobs. The module runs in the driver, which never imports torch."""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from stagebench.backends.torch.setup import Setup
from stagebench.records.base import Arm, compute_json_digest
from stagebench.records.plan import TEST_ROTATION_COUNT
from stagebench.records.training import Spec

MAX_JOB_SECONDS = 120
"""Approximate limit on the work lost to an interruption, since a stack's results arrive at once."""


def partition_specs(
    setups: Mapping[Arm, Setup], specs: Sequence[Spec], worker_count: int
) -> list[Sequence[Spec]]:
    """Return the specs of each job, in descending order of estimated duration.

    Each eager training is a separate job, so that an error identifies its spec.
    """
    eager_jobs: list[Sequence[Spec]] = [[spec] for spec in specs if not setups[spec.arm].stacking]
    stacks = _partition_into_stacks(
        setups, [spec for spec in specs if setups[spec.arm].stacking], worker_count
    )
    return sorted(
        eager_jobs + stacks,
        key=lambda group: setups[group[0].arm].estimate_seconds(len(group), group[0].config),
        reverse=True,
    )


def _partition_into_stacks(
    setups: Mapping[Arm, Setup], specs: Sequence[Spec], worker_count: int
) -> list[Sequence[Spec]]:
    """Return the fewest stacks that fit the limits, or more if that reduces the makespan."""
    stackings = {arm: setup.stacking for arm, setup in setups.items() if setup.stacking}
    specs_by_shape: dict[str, list[Spec]] = defaultdict(list)
    for spec in specs:
        program_params = stackings[spec.arm].get_program_params(spec.config)
        specs_by_shape[
            compute_json_digest(spec.arm, spec.phase, spec.metrics_only, program_params)
        ].append(spec)
    spec_groups = [sorted(group, key=_get_data_sort_key) for group in specs_by_shape.values()]

    def estimate_seconds(stack: Sequence[Spec]) -> float:
        return setups[stack[0].arm].estimate_seconds(len(stack), stack[0].config)

    def get_min_stack_count(group: Sequence[Spec]) -> int:
        count_for_time_limit = min(
            math.ceil(estimate_seconds(group) / MAX_JOB_SECONDS), len(group) // 8
        )
        return max(count_for_time_limit, math.ceil(len(group) / stackings[group[0].arm].width))

    def split_groups(stack_counts: Sequence[int]) -> list[Sequence[Spec]]:
        stacks = (
            group[i * len(group) // stack_count : (i + 1) * len(group) // stack_count]
            for group, stack_count in zip(spec_groups, stack_counts, strict=True)
            for i in range(stack_count)
        )
        return sorted(stacks, key=estimate_seconds, reverse=True)

    def estimate_makespan(stack_counts: Sequence[int]) -> float:
        worker_loads = [0.0] * worker_count
        for stack in split_groups(stack_counts):
            heapq.heapreplace(worker_loads, worker_loads[0] + estimate_seconds(stack))
        # The driver shares the workers' cores, so the total load is also penalized.
        return max(worker_loads) + sum(worker_loads) / worker_count

    candidate_stack_counts = [[get_min_stack_count(group) for group in spec_groups]]
    is_cpu_only = all(setups[arm].device == "cpu" for arm in stackings)
    for _ in range(2 * worker_count if is_cpu_only else 0):
        stack_counts = candidate_stack_counts[-1]
        divisible_indices = [
            i for i, group in enumerate(spec_groups) if stack_counts[i] < len(group)
        ]
        if divisible_indices:
            slowest_index = max(
                divisible_indices,
                key=lambda i: estimate_seconds(spec_groups[i][:: stack_counts[i]]),
            )
            candidate_stack_counts.append(
                [stack_count + (i == slowest_index) for i, stack_count in enumerate(stack_counts)]
            )
    return split_groups(min(candidate_stack_counts, key=estimate_makespan))


def _get_data_sort_key(spec: Spec) -> tuple[int, int]:
    """Return a sort key that minimizes the copies of rotated or simulated data in a stack."""
    return spec.seed % TEST_ROTATION_COUNT, spec.seed
