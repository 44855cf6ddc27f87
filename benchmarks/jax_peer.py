"""The fastest peer: an optimized JAX implementation of `realnvp --preset reference`.

    python benchmarks/jax_peer.py SEEDS

One `vmap` vectorizes four trainings, and a whole training is one compiled `scan`. Each arm starts
on its own core, and the first worker to finish steals seeds from the other arm. Every training is
one batched MLflow run. The peer computes no validation curve or verdict, and drops partial batches.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

HIDDEN_WIDTH = 32
BATCH_SIZE = 64
EPOCHS = 12
TRAIN_SIZE, HELD_OUT_SIZE = 800, 300
LEARNING_RATES = (0.001, 0.003, 0.01)
TUNING_SEEDS = range(100, 104)
STACK_SIZE = 4
FLOW_DEPTHS = 0, 4
"""The number of coupling layers in the baseline and in the idea."""
MIN_SEEDS_TO_STEAL = 96
"""The minimum number of the other arm's unclaimed seeds for a worker to steal work."""
VALIDATION_SLICE, TEST_SLICE = (
    slice(TRAIN_SIZE, TRAIN_SIZE + HELD_OUT_SIZE),
    slice(TRAIN_SIZE + HELD_OUT_SIZE, None),
)


def simulate_trajectories(seed: int) -> Any:
    rng = np.random.default_rng(seed)
    trajectory_count = TRAIN_SIZE + 2 * HELD_OUT_SIZE
    angle, velocity = rng.uniform(-1.5, 1.5, trajectory_count), rng.uniform(-2, 2, trajectory_count)
    torques = rng.uniform(-1.5, 1.5, (trajectory_count, 1)) + rng.uniform(
        -1, 1, (trajectory_count, 12)
    )
    time_steps = []
    for torque in torques.clip(-2, 2).T:
        time_steps.append(np.stack([angle, velocity, torque], -1))
        velocity = velocity + 0.05 * (-5 * np.sin(angle) - 0.2 * velocity + 4 * torque)
        angle = angle + 0.05 * velocity
    trajectories = np.stack(time_steps, 1)
    return ((trajectories - trajectories.mean((0, 1))) / trajectories.std((0, 1))).astype("float32")


def initialize_weights(seed: int, depth: int) -> dict[str, Any]:
    rng = np.random.default_rng(seed)

    def sample_uniform(*shape: int) -> Any:
        return rng.uniform(-(HIDDEN_WIDTH**-0.5), HIDDEN_WIDTH**-0.5, shape).astype("float32")

    zero_layer = np.zeros((32, 2), "float32"), np.zeros(2, "float32")
    return {
        "from_x": (sample_uniform(3, 3 * HIDDEN_WIDTH), sample_uniform(3 * HIDDEN_WIDTH)),
        "from_h": (
            sample_uniform(HIDDEN_WIDTH, 3 * HIDDEN_WIDTH),
            sample_uniform(3 * HIDDEN_WIDTH),
        ),
        "head": (sample_uniform(HIDDEN_WIDTH, 2), sample_uniform(2)),
        "flow": [
            ((sample_uniform(HIDDEN_WIDTH + 1, 32), sample_uniform(32)), zero_layer)
            for _ in range(depth)
        ],
    }


def sample_batch_indices(seed: int) -> Any:
    rng = np.random.default_rng(seed)
    used_row_count = TRAIN_SIZE // BATCH_SIZE * BATCH_SIZE
    return np.reshape(
        [rng.permutation(TRAIN_SIZE)[:used_row_count] for _ in range(EPOCHS)], (-1, BATCH_SIZE)
    )


def compile_trainer() -> Callable[..., Any]:
    import jax
    import jax.numpy as jnp
    import optax

    def apply_linear(layer: Any, x: Any) -> Any:
        return x @ layer[0] + layer[1]

    def apply_gru(weights: Any, h: Any, x: Any) -> Any:
        xr, xz, xn = jnp.split(apply_linear(weights["from_x"], x), 3, -1)
        hr, hz, hn = jnp.split(apply_linear(weights["from_h"], h), 3, -1)
        update_gate = jax.nn.sigmoid(xz + hz)
        return (1 - update_gate) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn) + update_gate * h

    def predict_state(weights: Any, h: Any) -> Any:
        x_fixed, x_transformed = jnp.split(apply_linear(weights["head"], h), 2, -1)
        for hidden_layer, output_layer in weights["flow"]:
            hidden_activations = jax.nn.relu(
                apply_linear(hidden_layer, jnp.concatenate([x_fixed, h], 1))
            )
            scale, shift = jnp.split(apply_linear(output_layer, hidden_activations), 2, -1)
            x_fixed, x_transformed = x_transformed * jnp.exp(jnp.tanh(scale)) + shift, x_fixed
        return jnp.concatenate([x_fixed, x_transformed], 1)

    def compute_loss(weights: Any, x: Any) -> Any:
        def run_rollout_step(carry: Any, torque: Any) -> Any:
            h = apply_gru(weights, carry[0], jnp.concatenate([carry[1], torque], 1))
            state = predict_state(weights, h)
            return (h, state), state

        time_steps, h = x.swapaxes(0, 1), jnp.zeros((len(x), HIDDEN_WIDTH))
        h = jax.lax.scan(
            lambda h, time_step: (apply_gru(weights, h, time_step), None), h, time_steps[:8]
        )[0]
        first_state = predict_state(weights, h)
        later_states = jax.lax.scan(run_rollout_step, (h, first_state), time_steps[8:11, :, 2:])[1]
        return (
            (jnp.concatenate([first_state[None], later_states]) - time_steps[8:, :, :2]) ** 2
        ).mean()

    def run_training(
        weights: Any, learning_rate: Any, train_data: Any, evaluation_data: Any, batch_indices: Any
    ) -> Any:
        adam = optax.scale_by_adam()

        def run_step(carry: Any, row_indices: Any) -> Any:
            loss, gradients = jax.value_and_grad(compute_loss)(carry[0], train_data[row_indices])
            updates, optimizer_state = adam.update(gradients, carry[1])
            return (
                jax.tree.map(lambda w, delta: w - learning_rate * delta, carry[0], updates),
                optimizer_state,
            ), loss

        (weights, _), losses = jax.lax.scan(run_step, (weights, adam.init(weights)), batch_indices)
        return (
            jax.tree.leaves(weights),
            losses.reshape(EPOCHS, -1).mean(1),
            compute_loss(weights, evaluation_data),
        )

    run_vectorized = jax.jit(jax.vmap(run_training))

    def run_trainings(depth: int, learning_rate: float, seeds: Sequence[int], split: slice) -> Any:
        weights = jax.tree.map(
            lambda *replica_weights: np.stack(replica_weights),
            *[initialize_weights(seed, depth) for seed in seeds],
        )
        trajectories, batch_indices = (
            np.stack([*map(simulate_trajectories, seeds)]),
            np.stack([*map(sample_batch_indices, seeds)]),
        )
        learning_rates = np.full(len(seeds), learning_rate, "float32")
        return jax.device_get(
            run_vectorized(
                weights,
                learning_rates,
                trajectories[:, :TRAIN_SIZE],
                trajectories[:, split],
                batch_indices,
            )
        )

    return run_trainings


def run_worker(
    assigned_arm: int,
    core_id: int,
    seed_count: int,
    best_learning_rates: Any,
    claimed_counts: Any,
    result_queue: Any,
) -> None:
    os.sched_setaffinity(0, {core_id})
    run_trainings = compile_trainer()

    def train_stack(
        arm: int, learning_rate: float, stack_seeds: Sequence[int], split: slice
    ) -> float:
        weights, curves, scores = run_trainings(FLOW_DEPTHS[arm], learning_rate, stack_seeds, split)
        for i, seed in enumerate(stack_seeds):
            params = {"K": FLOW_DEPTHS[arm], "lr": learning_rate, "seed": seed}
            result_queue.put((params, curves[i], float(scores[i]), [w[i] for w in weights]))
        return float(scores.mean())

    best_learning_rates[assigned_arm] = min(
        LEARNING_RATES,
        key=lambda learning_rate: train_stack(
            assigned_arm, learning_rate, TUNING_SEEDS, VALIDATION_SLICE
        ),
    )
    for arm in (assigned_arm, 1 - assigned_arm):
        should_train = arm == assigned_arm or (
            best_learning_rates[arm] and seed_count - claimed_counts[arm] >= MIN_SEEDS_TO_STEAL
        )
        while should_train:
            with claimed_counts.get_lock():
                first_seed, claimed_counts[arm] = (
                    claimed_counts[arm],
                    claimed_counts[arm] + STACK_SIZE,
                )
            if first_seed >= seed_count:
                break
            train_stack(
                arm,
                best_learning_rates[arm],
                range(first_seed, first_seed + STACK_SIZE),
                TEST_SLICE,
            )
    result_queue.put(None)


def main(seed_count: str = "8") -> None:
    core_ids = sorted(os.sched_getaffinity(0))
    result_queue: Any = multiprocessing.Queue()
    shared_state = multiprocessing.Array("d", 2), multiprocessing.Array("i", 2), result_queue
    for arm, core_id in enumerate((core_ids[0], core_ids[-1])):
        multiprocessing.Process(
            target=run_worker, args=(arm, core_id, int(seed_count), *shared_state)
        ).start()
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client = MlflowClient("sqlite:///peer.db")
    experiment_id = client.create_experiment("peer")
    training_count = 0
    for _ in FLOW_DEPTHS:
        for params, loss_curve, score, weights in iter(result_queue.get, None):
            run_id = client.create_run(experiment_id).info.run_id
            training_count = training_count + 1
            metrics = [
                Metric("train_loss", float(loss), 0, epoch) for epoch, loss in enumerate(loss_curve)
            ]
            mlflow_params = [Param(name, str(value)) for name, value in params.items()]
            client.log_batch(run_id, [Metric("mse", score, 0, 0), *metrics], mlflow_params)
            np.savez("weights.npz", *weights)
            client.log_artifact(run_id, "weights.npz")
            client.set_terminated(run_id)
    print(training_count)


if __name__ == "__main__":
    main(*sys.argv[1:])
