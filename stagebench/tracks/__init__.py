"""Data, splits, metrics and baseline models. Scores are computed by the track, not the idea."""

BUNDLED = {
    "dynamics": "dynamics.Dynamics",
    "dynamics_noisy": "dynamics.NoisyDynamics",
    "mnist1d": "datasets.Mnist1d",
    "mnist1d_shuffled": "datasets.ShuffledMnist1d",
    "digits": "datasets.Digits",
    "diabetes": "datasets.Diabetes",
    "co2": "datasets.Co2",
    "text": "text.Text",
}
"""The class path of each bundled track. Paths are strings because the classes import torch."""
