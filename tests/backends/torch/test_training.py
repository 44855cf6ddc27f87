import math
from dataclasses import replace

import pytest
import torch

from bench import Bench, assert_close, load_result_weights
from stagebench.backends.torch.jit.training import StackedTraining
from stagebench.backends.torch.job_context import open_job_context
from stagebench.backends.torch.partitioning import partition_specs
from stagebench.records.training import WEIGHTS_FILE_NAME

SMALL_OPTIONS = {"epochs": 2, "space": {"n_train": [200]}}


@pytest.mark.parametrize("arm", ["baseline", "idea"])
def test_stacked_training_matches_eager_loop(arm):
    bench = Bench("realnvp", arm, **SMALL_OPTIONS)
    specs = [
        bench.make_spec(seed, "confirm", lr=lr) for seed, lr in enumerate([0.01, 0.001, 0.003])
    ]
    for spec, stacked_result in zip(specs, bench.train(*specs), strict=True):
        eager_result = bench.train_eagerly(spec)
        assert (stacked_result.path, eager_result.path) == ("compiled", "plain")
        assert_close(stacked_result, eager_result, 1e-4)
        torch.testing.assert_close(
            load_result_weights(stacked_result),
            load_result_weights(eager_result),
            rtol=0,
            atol=1e-4,
        )


def test_result_is_independent_of_other_replicas():
    bench = Bench("realnvp", **SMALL_OPTIONS)
    specs = [bench.make_spec(seed, lr=0.001 * (seed + 1)) for seed in range(9)]
    single_stack_results = bench.train(*specs)
    assert [
        *bench.train(*specs[:1]),
        *bench.train(*specs[1:4]),
        *bench.train(*specs[4:]),
    ] == single_stack_results


def test_nan_does_not_propagate_between_replicas():
    bench = Bench("realnvp", **SMALL_OPTIONS)
    stable_spec, diverging_spec = bench.make_spec(0), bench.make_spec(1, lr=1e30)
    replica_results = bench.train(diverging_spec, stable_spec, diverging_spec)
    assert not math.isfinite(replica_results[0].scores["mse"])
    assert replica_results[1] == bench.train(stable_spec)[0]


def test_diverged_classifier_has_nan_accuracy():
    bench = Bench("placebo", track="digits", epochs=1)
    assert math.isnan(bench.train(bench.make_spec(0, lr=1e30))[0].scores["accuracy"])


def test_pair_shares_data_backbone_and_batch_order():
    idea_bench, baseline_bench = (
        Bench("realnvp", arm, **SMALL_OPTIONS) for arm in ("idea", "baseline")
    )
    with open_job_context(idea_bench.source_code) as loaded_idea:
        idea_replica, baseline_replica, other_seed_replica = (
            loaded_idea.create_instance(bench.arm, bench.make_spec(seed).config, seed)
            for bench, seed in ((idea_bench, 3), (baseline_bench, 3), (baseline_bench, 4))
        )
    assert torch.equal(idea_replica.task.train.inputs, baseline_replica.task.train.inputs)
    assert not torch.equal(idea_replica.task.train.inputs, other_seed_replica.task.train.inputs)
    for weight_name, tensor in baseline_replica.model.state_dict().items():
        assert torch.equal(idea_replica.model.state_dict()[weight_name], tensor)
        assert not torch.equal(other_seed_replica.model.state_dict()[weight_name], tensor)
    # With no coupling layers, the arms could differ only through the batch order.
    assert_close(
        idea_bench.train(idea_bench.make_spec(3, K=0))[0],
        baseline_bench.train(baseline_bench.make_spec(3))[0],
        1e-5,
    )


def test_placebo_shares_only_data():
    idea_bench, baseline_bench = (
        Bench("placebo", arm, **SMALL_OPTIONS) for arm in ("idea", "baseline")
    )
    idea_weights, baseline_weights = (
        load_result_weights(bench.train(bench.make_spec(0))[0])
        for bench in (idea_bench, baseline_bench)
    )
    assert torch.equal(idea_weights["scaler.mean"], baseline_weights["scaler.mean"])
    assert not torch.allclose(
        idea_weights["head.weight"], baseline_weights["head.weight"], atol=0.05
    )


def test_tuning_is_scored_on_validation_data_and_confirmation_on_test_data():
    bench = Bench("placebo", **SMALL_OPTIONS)
    tuning_result, confirmation_result = (
        bench.train(bench.make_spec(0, phase))[0] for phase in ("tune", "confirm")
    )
    assert (
        tuning_result.scores["mse"]
        == tuning_result.curves["validation_mse"][-1][1]
        != confirmation_result.scores["mse"]
    )


def test_saved_weights_contain_only_one_replica():
    bench = Bench("placebo", **SMALL_OPTIONS)
    training_result = bench.train(*map(bench.make_spec, range(8)))[0]
    assert (
        len(training_result.files[WEIGHTS_FILE_NAME]) < 4 * bench.setup.size.parameter_count + 2000
    )


@pytest.mark.parametrize("worker_count", [1, 2, 7, 64])
def test_stacks_cover_every_spec_once_with_one_shape_each(worker_count):
    bench = Bench("realnvp", **SMALL_OPTIONS)
    specs = [
        bench.make_spec(seed, K=coupling_depth) for seed in range(150) for coupling_depth in (2, 8)
    ]
    stacks = partition_specs({"idea": bench.setup}, specs, worker_count)
    assert sorted(spec.key for stack in stacks for spec in stack) == sorted(
        spec.key for spec in specs
    )
    assert all(len({spec.config["K"] for spec in stack}) == 1 for stack in stacks)
    assert max(map(len, stacks)) <= bench.setup.stacking.width
    assert len({bench.setup.get_program_key(stack[0].config) for stack in stacks}) == 2
    assert len(stacks) >= 0.75 * worker_count


@pytest.mark.parametrize("idea_name", ["realnvp", "koopman_control", "weight_ema"])
def test_step_runs_entirely_on_configured_device(idea_name):
    """Run a step on torch's meta device, where reading a tensor's value would fail."""
    bench = Bench(idea_name, **SMALL_OPTIONS)
    setup = replace(bench.setup, device="meta")
    with open_job_context(setup.code) as loaded_idea:
        stacked_training = StackedTraining(
            loaded_idea, setup, [(bench.make_spec(0).config, seed) for seed in (0, 1)]
        )
        losses = stacked_training.run_step(stacked_training.start_epoch()[0])
    assert (losses.device.type, losses.shape) == ("meta", (2,))


def test_large_simulated_data_reduces_stack_width():
    assert Bench("placebo", space={"n_train": 200_000}).setup.stacking.width <= 8
