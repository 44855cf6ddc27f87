"""Run a stack for up to two steps, to select an arm's stacking and detect failures early."""

import statistics
import time
from dataclasses import replace

import torch

from stagebench.backends.torch import devices
from stagebench.backends.torch.jit.training import StackedTraining, convert_errors_to_unsupported
from stagebench.backends.torch.job_context import open_job_context
from stagebench.backends.torch.setup import Setup, Stacking
from stagebench.errors import JitUnsupportedError
from stagebench.records.base import Params
from stagebench.records.plan import PREFLIGHT_SEED
from stagebench.records.space import get_corner_configs

MB = 2**20
MAX_CPU_WEIGHT_BYTES = 3 * MB
"""The maximum size of a stack's weights, which every update reads and so must fit in cache."""
MAX_DATA_BYTES = 256 * MB
MAX_REPLICA_COUNT_BY_DEVICE_TYPE = {"cpu": 32, "cuda": 1024}
TIMED_STEP_COUNT = 2


def select_stacking(setup: Setup) -> Stacking:
    """Return the stacking for `setup`, or raise `JitUnsupportedError` with the reason."""
    with convert_errors_to_unsupported(), devices.use_device(setup.device):
        mixed_lr_stacking = Stacking(
            mixes_learning_rates=True, width=_compute_max_replica_count(setup), replica_seconds=0
        )
        try:
            return _benchmark_stacking(setup, mixed_lr_stacking)
        except JitUnsupportedError:
            # A model or loss that reads `lr` can still use one stack per learning rate.
            return _benchmark_stacking(
                setup, replace(mixed_lr_stacking, mixes_learning_rates=False)
            )


def _benchmark_stacking(setup: Setup, stacking: Stacking) -> Stacking:
    """Return a copy of `stacking` with the measured `replica_seconds`."""
    stacked_setup = replace(setup, stacking=stacking)
    step_seconds = [
        _measure_step_seconds(stacked_setup, config) for config in get_corner_configs(setup.space)
    ]
    return replace(stacking, replica_seconds=statistics.fmean(step_seconds))


def _measure_step_seconds(setup: Setup, config: Params) -> float:
    """Return the CPU time of one step per replica."""
    with open_job_context(setup.code) as loaded_idea:
        stacked_training = StackedTraining(
            loaded_idea, setup, [(config, PREFLIGHT_SEED), (config, PREFLIGHT_SEED + 1)]
        )
        row_indices, step_seconds = stacked_training.start_epoch()[0], []
        for _ in range(min(TIMED_STEP_COUNT, stacked_training.first_training.last_step)):
            start_time = time.thread_time()
            stacked_training.run_step(row_indices)
            step_seconds.append(time.thread_time() - start_time)
        return min(step_seconds) / 2


def _compute_max_replica_count(setup: Setup) -> int:
    """Return the maximum number of replicas in a stack."""
    training_size = setup.size
    if setup.device == "cpu":
        replica_capacity = min(
            MAX_CPU_WEIGHT_BYTES // training_size.weight_bytes,
            MAX_DATA_BYTES // training_size.data_bytes,
        )
        return max(1, min(MAX_REPLICA_COUNT_BY_DEVICE_TYPE["cpu"], replica_capacity))
    free_bytes = torch.cuda.mem_get_info(setup.device)[0]
    replica_capacity = (
        free_bytes
        // 16
        // (
            training_size.activation_bytes
            + 3 * training_size.weight_bytes
            + training_size.data_bytes
        )
    )
    if replica_capacity < 2:
        raise JitUnsupportedError(
            f"the model is too large to stack in the GPU's {free_bytes >> 20:,} MB of free memory"
        )
    return min(MAX_REPLICA_COUNT_BY_DEVICE_TYPE["cuda"], replica_capacity)
