"""Objectives from measured trainings, whose files are not part of this project.

Each file is looked for under a directory, at any depth, and skipped if it is not there:

- `measured_lr_curves.csv`: columns arm, lr, mean and sd.
- `stepback_cifar10_resnet20.csv.gz`: from fabian-sp/step-back (BSD-3-Clause).
- `speedrun_curves.csv.gz`: from KellerJordan/modded-nanogpt (MIT).
- `arlbench_lunar_lander_final.csv.gz`: from automl/arlbench (BSD).
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.interpolate import PchipInterpolator

from objectives import DEFAULT_MARGIN, OBJECTIVES, LossSampler, Objective
from stagebench.records.base import ARMS
from stagebench.stats.permutation import FloatArray

SWEEP_SIZE = 8


@dataclass(frozen=True)
class ResampledSweep(Objective):
    """Two random sweeps that share their best config. A training draws one of its config's runs."""

    losses: FloatArray = field(default_factory=lambda: np.zeros((0, 0)))
    """Shape [configs, seeds]."""

    def create_sampler(self, rng: np.random.Generator) -> LossSampler:
        sampled_losses = self.losses[
            rng.choice(len(self.losses), 2 * SWEEP_SIZE - 1, replace=False)
        ]
        best_index = sampled_losses.mean(axis=1).argmin()
        halves = np.split(np.delete(sampled_losses, best_index, axis=0), 2)
        sweeps = {
            arm: rng.permutation(np.vstack([sampled_losses[best_index], half]))
            for arm, half in zip(ARMS, halves, strict=True)
        }
        return lambda spec: rng.choice(sweeps[spec.arm][int(spec.config["config"])])


def load_measured_objectives(directory: Path) -> dict[str, Objective]:
    measured_objectives: dict[str, Objective] = {}
    for file_name, build_objectives in _BUILDERS.items():
        for path in directory.rglob(file_name):
            measured_objectives |= build_objectives(pd.read_csv(path))
    return measured_objectives


def _interpolate_curve(curve: pd.DataFrame, margin: float) -> Objective:
    """Return an objective that interpolates the columns mean and sd over lr."""
    learning_rates, means, sds = curve.sort_values("lr")[["lr", "mean", "sd"]].to_numpy(float).T
    measured_offsets = np.log(learning_rates / learning_rates[means.argmin()])
    get_height = PchipInterpolator(measured_offsets, means - means.min())
    low, high = measured_offsets[[0, -1]]
    return Objective(
        lambda offsets: float(get_height(offsets[0].clip(low, high))),
        lambda offsets: float(np.interp(offsets[0], measured_offsets, sds)),
        margin,
    )


def _build_curve_objectives(table: pd.DataFrame) -> dict[str, Objective]:
    return {
        str(arm): _interpolate_curve(curve, 0.01 if str(arm).startswith("text") else DEFAULT_MARGIN)
        for arm, curve in table.groupby("arm")
    }


def _build_stepback_objectives(table: pd.DataFrame) -> dict[str, Objective]:
    final_rows = table[table.epoch == table.epoch.max()]
    errors = (1 - final_rows.val_score).groupby([final_rows.opt, final_rows.lr])
    curves = errors.agg(mean="mean", sd="std").reset_index()
    return {
        f"stepback_{optimizer}": _interpolate_curve(curve, 0.005)
        for optimizer, curve in curves.groupby("opt")
    }


def _build_speedrun_objectives(table: pd.DataFrame) -> dict[str, Objective]:
    """Return `language_model`, with the records' standardized final losses as its noise."""
    final_rows = table.sort_values("step").groupby(["record", "run"]).last().reset_index()
    losses = final_rows.val_loss.groupby(final_rows.record)
    noises = ((final_rows.val_loss - losses.transform("mean")) / losses.transform("std")).dropna()
    noise_values = noises.to_numpy()
    return {
        "speedrun": replace(
            OBJECTIVES["language_model"], sample_noise=lambda rng, arm: rng.choice(noise_values)
        )
    }


def _build_arlbench_objectives(table: pd.DataFrame) -> dict[str, Objective]:
    returns = table.pivot_table("performance", "run_id", "seed").dropna().to_numpy()
    space = {"config": tuple(map(str, range(SWEEP_SIZE)))}
    return {"arlbench": ResampledSweep(margin=40, space=space, losses=-returns)}


_BUILDERS: dict[str, Callable[[pd.DataFrame], dict[str, Objective]]] = {
    "measured_lr_curves.csv": _build_curve_objectives,
    "stepback_cifar10_resnet20.csv.gz": _build_stepback_objectives,
    "speedrun_curves.csv.gz": _build_speedrun_objectives,
    "arlbench_lunar_lander_final.csv.gz": _build_arlbench_objectives,
}
