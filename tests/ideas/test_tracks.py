"""Tests of the tracks against external reference values."""

import importlib
import statistics

import pytest
import torch

from bench import Bench
from stagebench.models.rollout import Scaler
from stagebench.tracks import closed_loop, pendulum
from stagebench.tracks.streams import Stream
from support import ROOT


@pytest.fixture
def oracle_model(monkeypatch):
    """Return the shielded model with the true mean dynamics instead of a network."""
    monkeypatch.syspath_prepend(ROOT / "ideas")

    class Oracle(importlib.import_module("action_shield").Shielded):
        def __init__(self):
            torch.nn.Module.__init__(self)
            self.scaler = Scaler(torch.zeros(3), torch.ones(3))

        def observe(self, steps, hidden_state=None):
            return steps[:, -1]

        def predict(self, hidden_state, state):
            return pendulum.step(hidden_state[:, :2], hidden_state[:, 2])

    model = Oracle()
    with Stream(0, "calibration"):
        states, torques = pendulum.sample_trajectories(3000, steps=8, noisy=True)
    expected_states = pendulum.step(states[:, -2], torques[:, -1])
    model.rho = (
        (pendulum.barrier(states[:, -1]) - pendulum.barrier(expected_states))[:, 0]
        .abs()
        .quantile(0.95)
    )
    return model


@pytest.mark.parametrize(
    ("kappa", "expected_return", "expected_violation_rate", "expected_deviation"),
    [
        (-1e9, -11.5, 0.69, 0),  # no shield
        (0, -11.8, 0.33, 0.20),
        (0.25, -12.0, 0.15, 0.25),
        (0.5, -12.3, 0.04, 0.30),
        (1, -13.2, 0, 0.42),
    ],
)
def test_closed_loop_with_true_dynamics_matches_reference_values(
    oracle_model, kappa, expected_return, expected_violation_rate, expected_deviation
):
    """Compare with values from one set of 16 episodes, which include sampling noise."""
    oracle_model.kappa = kappa
    metrics_by_seed = []
    for seed in range(4):
        with Stream(seed, "evaluation"):
            metrics_by_seed.append(closed_loop.episodes(oracle_model, noisy=True))
    metric_means = {
        metric_name: statistics.fmean(
            float(seed_metrics[metric_name]) for seed_metrics in metrics_by_seed
        )
        for metric_name in metrics_by_seed[0]
    }
    assert metric_means["return"] == pytest.approx(expected_return, abs=1.2)
    assert metric_means["violation_rate"] == pytest.approx(expected_violation_rate, abs=0.07)
    assert metric_means["action_deviation"] == pytest.approx(expected_deviation, abs=0.05)


def test_zero_torque_is_safe_with_low_return(oracle_model):
    oracle_model.shield = lambda hidden_state, state, torque: (0 * torque, torque > 9)
    with Stream(0, "evaluation"):
        metrics = closed_loop.episodes(oracle_model, noisy=True)
    assert (metrics["return"], metrics["violation_rate"]) == (pytest.approx(-74, abs=2), 0)


def test_pendulum_step_matches_manual_calculation():
    state = torch.tensor([torch.pi / 2, 1.0])
    velocity = 1 + 0.05 * (-5 - 0.2 + 4 * 2)
    assert pendulum.step(state, 2.0).tolist() == pytest.approx(
        [torch.pi / 2 + 0.05 * velocity, velocity]
    )


def test_inputs_do_not_leak_target_states():
    from stagebench.backends.torch.job_context import open_job_context

    bench = Bench("placebo")
    with open_job_context(bench.source_code) as loaded_idea:
        inputs, targets = loaded_idea.get_splits(bench.make_spec(0).config, 0).task.train
    assert (inputs.shape, targets.shape) == ((800, 11, 3), (800, 4, 2))
    assert not inputs[:, 8:, :2].any()


@pytest.mark.parametrize(
    ("idea", "arm", "track", "epochs", "min_accuracy", "max_accuracy"),
    [
        ("placebo", "baseline", "digits", 30, 0.93, 1),
        ("conv_net", "baseline", "mnist1d", 167, 0.65, 0.71),  # the published 6,000 steps
        ("conv_net", "idea", "mnist1d", 167, 0.91, 0.97),
    ],
)
@pytest.mark.slow
def test_accuracy_is_within_reference_range(idea, arm, track, epochs, min_accuracy, max_accuracy):
    bench = Bench(idea, arm, track=track, epochs=epochs)
    seeds = range(2 if arm == "idea" else 16)  # an MLP's accuracy varies by 0.015 with the seed
    training_results = bench.train(*(bench.make_spec(seed, "confirm", lr=0.01) for seed in seeds))
    assert (
        min_accuracy
        <= statistics.fmean(
            training_result.scores["accuracy"] for training_result in training_results
        )
        <= max_accuracy
    )
