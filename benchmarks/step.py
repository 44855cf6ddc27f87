"""Time a stacked training step of `rnn_small` against stock `nn.GRU` with Adam, without MLflow.

python benchmarks/step.py [DEVICE] [REPLICAS…]
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import torch

from stagebench.backends.torch import devices, operations
from stagebench.backends.torch.jit.compiler.program import BoundProgram, Program
from stagebench.backends.torch.jit.compiler.tape import Tape
from stagebench.backends.torch.jit.compiler.vectors import get_host_processor
from stagebench.backends.torch.jit.training import StackedTraining
from stagebench.backends.torch.job_context import open_job_context
from stagebench.backends.torch.setup import Request
from stagebench.idea.sources import find_idea
from stagebench.records.source_code import SourceCode
from stagebench.records.space import get_median_config
from timing import print_header, print_row

RECURRENT_STEPS = 11
BATCH_SIZE = 64


def time_step(run_step: Callable[[], object], device: torch.device) -> float:
    """Return the median seconds per `run_step` over five repeats.

    An additional first repeat serves as a warm-up and captures any CUDA graph.
    """
    durations = []
    for _ in range(6):
        start_time = time.perf_counter()
        for _ in range(20):
            run_step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        durations.append((time.perf_counter() - start_time) / 20)
    return sorted(durations[1:])[2]


def time_matrix_products(replica_count: int, device: torch.device) -> float:
    """Return the seconds of the GRU's matrix products only: three per recurrent step."""
    matrix_count = 1 if device.type == "cpu" else replica_count  # a CPU runs replicas sequentially
    left_matrix, right_matrix, product_matrix = (
        torch.randn(matrix_count, *shape, device=device)
        for shape in ((96, 35), (35, BATCH_SIZE), (96, BATCH_SIZE))
    )

    def compute_products() -> torch.Tensor:
        for _ in range(3 * RECURRENT_STEPS):
            torch.bmm(left_matrix, right_matrix, out=product_matrix)
        return product_matrix[:, 0, 0]

    if device.type != "cpu":
        return time_step(compute_products, device)
    bound_program = BoundProgram(
        Program(
            Tape(compute_products, [left_matrix, right_matrix, product_matrix]),
            get_host_processor(),
        ),
        [left_matrix, right_matrix, product_matrix],
    )
    return replica_count * time_step(
        partial(bound_program.run_replicas, [torch.Generator()]), device
    )


def main(device_name: str = "cpu", *stack_sizes: str) -> None:
    declaration = operations.build_declaration(SourceCode(idea=(find_idea("placebo"),)))
    request = Request(device=device_name)
    setup = operations.set_up_arm(
        declaration.code["baseline"], declaration.shared, declaration.costly_metric_names, request
    )
    setup = operations.set_up_arm_on_gpu(setup, request) if setup.gpu_candidate else setup
    with devices.use_device(device_name) as device, open_job_context(setup.code) as loaded_idea:
        config = get_median_config(loaded_idea.shared_space)
        replica = loaded_idea.create_instance("baseline", config, 0)
        model, train_data = replica.model.to(device), replica.task.train.to(device)
        optimizer = replica.idea.optimizer(model, replica.config)
        row_indices = torch.arange(BATCH_SIZE, device=device)

        def run_stock_step() -> None:
            optimizer.zero_grad()
            replica.idea.loss(model, train_data.rows(row_indices), replica.config).backward()
            optimizer.step()

        stock_seconds = time_step(run_stock_step, device)
        print(f"Stock: {1e6 * stock_seconds:,.0f} µs a step\n")
        print_header("Replicas", "Step per replica", "Ratio", "Matrix products alone")
        for stack_size in map(
            int, stack_sizes or ((4, 8, 16) if device_name == "cpu" else (64, 1024))
        ):
            stacked_training = StackedTraining(
                loaded_idea, setup, [(config, seed) for seed in range(stack_size)]
            )
            replica_seconds = (
                time_step(
                    partial(stacked_training.run_step, row_indices.repeat(stack_size, 1)), device
                )
                / stack_size
            )
            max_speedup = stock_seconds / (time_matrix_products(stack_size, device) / stack_size)
            print_row(
                stack_size,
                f"{1e6 * replica_seconds:,.1f} µs",
                f"{stock_seconds / replica_seconds:.1f}x",
                f"{max_speedup:.1f}x",
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
