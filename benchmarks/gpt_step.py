"""Time one training step of `gpt_small` on one core: in a stack, in stock PyTorch and in JAX.

python benchmarks/gpt_step.py
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from stagebench.backends.torch import devices, operations
from stagebench.backends.torch.jit.training import StackedTraining
from stagebench.backends.torch.job_context import open_job_context
from stagebench.backends.torch.loop import Training
from stagebench.backends.torch.setup import Request
from stagebench.idea.sources import find_idea
from stagebench.records.source_code import SourceCode
from stagebench.records.space import get_median_config
from step import time_step
from timing import print_header, print_row

REPLICA_COUNT = 8
SCAN_STEPS = 10


def build_jax_steps(model: Any, inputs: Any, targets: Any) -> Callable[[], object]:
    """Return a function that runs `SCAN_STEPS` steps of `model` in JAX, from the same weights."""
    import jax
    import jax.numpy as jnp
    import optax

    weights = {
        name: jnp.asarray(parameter.detach().numpy())
        for name, parameter in model.named_parameters()
    }
    head_count = model.blocks[0].attention.heads
    optimizer = optax.adamw(0.01, b2=0.95, weight_decay=0.1)

    def apply_layer_norm(params: Any, layer_name: str, x: Any) -> Any:
        return jax.nn.standardize(x) * params[f"{layer_name}.weight"] + params[f"{layer_name}.bias"]

    def compute_loss(params: Any, tokens: Any, next_tokens: Any) -> Any:
        x = params["tokens.weight"][tokens] + params["positions"]
        causal_mask = jnp.tril(jnp.ones((tokens.shape[1],) * 2, bool))
        for block_name in (f"blocks.{index}" for index in range(len(model.blocks))):
            qkv = (
                apply_layer_norm(params, f"{block_name}.attention_norm", x)
                @ params[f"{block_name}.attention.qkv.weight"].T
            )
            q, k, v = qkv.reshape(*tokens.shape, 3, head_count, -1).transpose(2, 0, 3, 1, 4)
            attention = jax.nn.softmax(
                jnp.where(causal_mask, q @ k.mT * q.shape[-1] ** -0.5, -jnp.inf)
            )
            x += (attention @ v).swapaxes(1, 2).reshape(x.shape) @ params[
                f"{block_name}.attention.out.weight"
            ].T
            hidden_activations = (
                apply_layer_norm(params, f"{block_name}.feed_forward_norm", x)
                @ params[f"{block_name}.feed_forward.0.weight"].T
            )
            x += (
                jax.nn.gelu(hidden_activations, approximate=False)
                @ params[f"{block_name}.feed_forward.2.weight"].T
            )
        logits = apply_layer_norm(params, "norm", x) @ params["head.weight"].T + params["head.bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, next_tokens).mean()

    def run_step(carry: Any, batch: Any) -> Any:
        loss, gradients = jax.value_and_grad(compute_loss)(carry[0], *batch)
        updates, optimizer_state = optimizer.update(gradients, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), optimizer_state), loss

    run_scan = jax.jit(
        lambda params, *batches: jax.lax.scan(run_step, (params, optimizer.init(params)), batches)
    )
    batches = [
        jnp.asarray(tensor.expand(SCAN_STEPS, -1, -1).numpy()) for tensor in (inputs, targets)
    ]
    torch_loss = torch.nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
    assert abs(float(run_scan(weights, *batches)[1][0]) - torch_loss.item()) < 1e-4
    return lambda: jax.block_until_ready(run_scan(weights, *batches))


def main() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    declaration = operations.build_declaration(
        SourceCode(idea=(find_idea("placebo"),), track="text")
    )
    setup = operations.set_up_arm(
        declaration.code["baseline"], declaration.shared, declaration.costly_metric_names, Request()
    )
    with open_job_context(setup.code) as loaded_idea:
        config = get_median_config(loaded_idea.shared_space)
        eager_training = Training(loaded_idea.create_instance("baseline", config, 0))
        eager_training.make_optimizer()
        row_indices = torch.arange(eager_training.batch_size)
        batch = eager_training.replica.task.train.rows(row_indices)
        run_jax_steps = build_jax_steps(eager_training.model, *batch)
        run_stock_step = partial(
            eager_training.idea.train_step,
            eager_training.model,
            batch,
            eager_training.optimizer,
            eager_training.config,
        )
        stacked_training = StackedTraining(
            loaded_idea, setup, [(config, seed) for seed in range(REPLICA_COUNT)]
        )
        seconds_by_peer = {"Stock PyTorch": time_step(run_stock_step, devices.CPU)}
        seconds_by_peer["JAX"] = time_step(run_jax_steps, devices.CPU) / SCAN_STEPS
        stacked_seconds = (
            time_step(
                partial(stacked_training.run_step, row_indices.repeat(REPLICA_COUNT, 1)),
                devices.CPU,
            )
            / REPLICA_COUNT
        )
    print_header("Peer", "Peer step", "stagebench step", "Ratio")
    for peer_name, peer_seconds in seconds_by_peer.items():
        print_row(
            peer_name,
            f"{1e3 * peer_seconds:.2f} ms",
            f"{1e3 * stacked_seconds:.2f} ms",
            f"{peer_seconds / stacked_seconds:.2f}x",
        )


if __name__ == "__main__":
    main()
