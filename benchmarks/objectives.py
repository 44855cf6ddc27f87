"""Synthetic objectives for simulation.py. In each, both arms have the same loss at their best.

A hyperparameter's offset is the natural logarithm of its value over its best value.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stagebench.records.base import ARMS, Arm
from stagebench.records.plan import Range
from stagebench.records.training import Spec
from stagebench.stats.permutation import FloatArray

LossSampler = Callable[[Spec], float]
Shape = Callable[[FloatArray], float]
"""Maps the offsets of a config to a number."""
CENTER = 0.01
RANGE = Range(low=CENTER * math.exp(-3), high=CENTER * math.exp(3), log=True)
LEARNING_RATES = (0.001, 0.003, 0.01, 0.03, 0.1)
DEFAULT_MARGIN = math.log1p(0.05)


def make_quadratic(curvature: float) -> Shape:
    return lambda offsets: curvature * float(offsets @ offsets)


def make_ranges(dimension_count: int) -> dict[str, Any]:
    return dict.fromkeys(("lr", "a", "b", "c")[:dimension_count], RANGE)


@dataclass(frozen=True)
class Objective:
    """A loss that is `shape` of the offsets plus noise. Each arm's optimum is drawn separately."""

    shape: Shape = lambda offsets: 0.0
    sd: float | Shape = 0.02
    margin: float = DEFAULT_MARGIN
    space: Mapping[str, Any] = field(default_factory=lambda: make_ranges(1))
    idea_space: Mapping[str, Any] = field(default_factory=dict)
    """The hyperparameters that only the idea has."""
    max_offset: float = 0.8
    """The largest distance of an optimum from `CENTER`."""
    sample_noise: Callable[[np.random.Generator, Arm], float] = lambda rng, arm: rng.normal()

    def get_space(self, arm: Arm) -> dict[str, Any]:
        return {**self.space, **(self.idea_space if arm == "idea" else {})}

    def create_sampler(self, rng: np.random.Generator) -> LossSampler:
        """Draw the optima of one study, and return a function that samples a training's loss."""
        optima = {arm: self._draw_optimum(rng, arm) for arm in ARMS}

        def sample_loss(spec: Spec) -> float:
            offsets = _compute_offsets(spec, optima[spec.arm])
            sd = self.sd(offsets) if callable(self.sd) else self.sd
            return self.shape(offsets) + sd * self.sample_noise(rng, spec.arm)

        return sample_loss

    def _draw_optimum(self, rng: np.random.Generator, arm: Arm) -> FloatArray:
        return rng.uniform(-self.max_offset, self.max_offset, len(self.get_space(arm)))


@dataclass(frozen=True)
class Categorical(Objective):
    """Three optimizers, each with its own best learning rate and its own loss there."""

    def create_sampler(self, rng: np.random.Generator) -> LossSampler:
        choices = self.space["optimizer"]
        levels = {
            arm: dict(zip(choices, rng.permutation([0, 0.03, 0.2]), strict=True)) for arm in ARMS
        }
        optima: dict[object, float] = defaultdict(lambda: rng.uniform(-1.5, 1.5))

        def sample_loss(spec: Spec) -> float:
            choice = spec.config["optimizer"]
            offset = math.log(float(spec.config["lr"]) / CENTER) - optima[spec.arm, choice]
            return levels[spec.arm][choice] + 0.1 * offset**2 + 0.02 * rng.normal()

        return sample_loss


@dataclass(frozen=True)
class UnequalNoise(Objective):
    """Choices of which the best is the noisiest, as in reinforcement learning.

    The best choice has a loss of 0 on most seeds and fails on the others. Half of the rest never
    learn, and so have almost no noise.
    """

    def create_sampler(self, rng: np.random.Generator) -> LossSampler:
        choices = self.space["agent"]
        ranks = {
            arm: dict(zip(choices, rng.permutation(len(choices)), strict=True)) for arm in ARMS
        }

        def sample_loss(spec: Spec) -> float:
            rank = ranks[spec.arm][spec.config["agent"]]
            if rank == 0:
                return 1.2 * (rng.random() < 0.35) + 0.2 * rng.normal()
            return 1 + 0.03 * rng.normal() + (rank % 2) * rng.exponential(0.5)

        return sample_loss


@dataclass(frozen=True)
class Diverging(Objective):
    """A loss that diverges above the best learning rate, with a probability that `ramp` spreads."""

    ramp: float = 0

    def create_sampler(self, rng: np.random.Generator) -> LossSampler:
        optima = {arm: self._draw_optimum(rng, arm) for arm in ARMS}

        def sample_loss(spec: Spec) -> float:
            (offset,) = offsets = _compute_offsets(spec, optima[spec.arm])
            if offset > self.ramp * rng.random():
                return math.nan
            return self.shape(offsets) + 0.02 * rng.normal()

        return sample_loss


@dataclass(frozen=True)
class SeedDependent(Objective):
    """An objective whose noise is partly a function of the seed, and is shared by both arms."""

    offset_sd: float = 0
    """The SD of a term that all configs share."""
    config_sd: float = 0
    """The SD of a term that the arms share only at equal learning rates."""
    optimum_sd: float = 0
    """The SD of the best log learning rate from seed to seed."""
    optimum_shift: float | None = None
    """The distance between the arms' optima. If None, they are drawn separately."""
    seed_period: int | None = None
    """If set, all noise depends only on the seed modulo this number."""

    def create_sampler(self, rng: np.random.Generator) -> LossSampler:
        optima = {arm: self._draw_optimum(rng, arm) for arm in ARMS}
        if self.optimum_shift is not None:
            optima["idea"] = optima["baseline"] + self.optimum_shift
        noises: dict[object, float] = defaultdict(rng.normal)

        def sample_loss(spec: Spec) -> float:
            assert not callable(self.sd)
            seed = spec.seed % self.seed_period if self.seed_period else spec.seed
            learning_rate = spec.config["lr"]
            offsets = _compute_offsets(spec, optima[spec.arm])
            return (
                self.shape(offsets + self.optimum_sd * noises["optimum", seed])
                + self.offset_sd * noises["offset", seed]
                + self.config_sd * noises[learning_rate, seed]
                + self.sd * noises[spec.arm, spec.phase, learning_rate, seed]
            )

        return sample_loss


def _compute_offsets(spec: Spec, optimum: FloatArray) -> FloatArray:
    return np.log(np.maximum(list(spec.config.values()), 1e-9) / CENTER) - optimum


def _make_failure_noise(
    rate: float, failure_size: float, other_shift: float = 0
) -> Callable[[np.random.Generator, Arm], float]:
    """Return noise in which the idea's trainings fail at `rate`. Sizes are in units of the SD."""

    def sample_noise(rng: np.random.Generator, arm: Arm) -> float:
        shift = failure_size if rng.random() < rate else other_shift
        return rng.normal() + shift * (arm == "idea")

    return sample_noise


def _compute_kink(offsets: FloatArray) -> float:
    return max(0.3 * offsets[0], -0.1 * offsets[0])


def _compute_cliff(offsets: FloatArray) -> float:
    return 0.1 * (min(math.exp(2.5 * offsets[0]), 40) / 2.5 - offsets[0] - 0.4)


def _compute_valley(offsets: FloatArray) -> float:
    return 0.05 * (offsets[0] + offsets[1]) ** 2 + 0.01 * (offsets[0] - offsets[1]) ** 2


def _compute_blow_up(offsets: FloatArray) -> float:
    return 0.2 * offsets[0] ** 2 + 100 * max(0, offsets[0] - 1.2)


QUIET_SHAPE = make_quadratic(0.1)
LISTED_RATES, SINGLE_CONFIG = {"lr": LEARNING_RATES}, {"lr": (CENTER,)}
OBJECTIVES: dict[str, Objective] = {
    "quiet": Objective(QUIET_SHAPE),
    "language_model": Objective(
        lambda offsets: (0.1 if offsets[0] > 0 else 0.035) * offsets[0] ** 2, 0.0013, 0.005
    ),
    "cliff": Objective(_compute_cliff, margin=0.01),
    "kink": Objective(_compute_kink, margin=0.01),
    "valley_2d": Objective(_compute_valley, 0.005, 0.01, make_ranges(2)),
    "bowl_2d": Objective(QUIET_SHAPE, space=make_ranges(2)),
    "bowl_3d": Objective(QUIET_SHAPE, space=make_ranges(3)),
    "bowl_4d": Objective(QUIET_SHAPE, space=make_ranges(4)),
    "steep": Objective(make_quadratic(0.9), 0.15),
    "noisy": Objective(make_quadratic(0.4), 0.25),
    "five_rates": Objective(QUIET_SHAPE, margin=0.02, space=LISTED_RATES),
    "rates_by_decades": Objective(
        _compute_blow_up, margin=0.02, space={"lr": (1e-4, 1e-3, 1e-2, 1e-1)}, max_offset=1.15
    ),
    "optimum_outside_list": Objective(
        make_quadratic(0.02), 0.003, 0.005, {"lr": (3e-3, 1e-2, 3e-2)}, max_offset=4.5
    ),
    "weight_decay_by_decades": Objective(
        lambda offsets: 0.1 * offsets[0] ** 2 + 0.03 * offsets[1] ** 2,
        0.01,
        0.02,
        LISTED_RATES | {"weight_decay": (1e-4, 1e-3, 1e-2, 1e-1)},
        max_offset=1.15,
    ),
    "range_from_zero": Objective(
        make_quadratic(0.02), 0.005, 0.01, {"a": Range(low=0, high=10 * CENTER)}, max_offset=2.3
    ),
    "idea_has_two_more": Objective(QUIET_SHAPE, idea_space={"a": RANGE, "b": RANGE}),
    "idle_dimensions": Objective(
        _compute_cliff, space=LISTED_RATES | {"a": (0.1, 0.3), "layers": (2, 4, 8)}
    ),
    "categorical": Categorical(space=LISTED_RATES | {"optimizer": ("adam", "lion", "sgd")}),
    "unequal_noise": UnequalNoise(margin=0.25, space={"agent": tuple("abcdefgh")}),
    "diverges_at_optimum": Diverging(lambda offsets: -0.1 * offsets[0], space=LISTED_RATES),
    "diverges_at_random": Diverging(QUIET_SHAPE, space=LISTED_RATES, ramp=2),
    "seed_offset": SeedDependent(QUIET_SHAPE, 0.005, 0.01, LISTED_RATES, offset_sd=0.3),
    "seed_optimum": SeedDependent(QUIET_SHAPE, 0.005, 0.02, LISTED_RATES, optimum_sd=0.4),
    "shared_noise": SeedDependent(
        make_quadratic(0.4), space=LISTED_RATES, config_sd=0.25, optimum_shift=0
    ),
    "shared_noise_scaled_rate": SeedDependent(
        make_quadratic(0.4), 0.005, 0.02, LISTED_RATES, config_sd=0.1, optimum_shift=0.02
    ),
    "seed_modulo_3": SeedDependent(margin=0.001, space=SINGLE_CONFIG, seed_period=3),
    "normal_noise": Objective(sd=0.2, space=SINGLE_CONFIG),
    "log_normal_noise": Objective(
        sd=0.1, space=SINGLE_CONFIG, sample_noise=lambda rng, arm: rng.lognormal()
    ),
    "t3_noise": Objective(
        sd=0.1, space=SINGLE_CONFIG, sample_noise=lambda rng, arm: rng.standard_t(3)
    ),
}
"""The objectives on which the arms have equal mean losses at their best configs."""
FAILS_1_IN_10 = Objective(space=SINGLE_CONFIG, sample_noise=_make_failure_noise(0.1, 45, -5))
"""The idea fails on 1 seed in 10 and is better on the rest, so that the means are equal."""
FAILS_1_IN_20 = Objective(
    space=SINGLE_CONFIG, sample_noise=_make_failure_noise(0.05, math.log(10) / 0.02)
)
"""The idea's loss is 10 times as large on 1 seed in 20, in logarithms."""
WORST_SEEDS_DIVERGE = Objective(
    sd=0.2,
    space=SINGLE_CONFIG,
    sample_noise=lambda rng, arm: (
        math.nan if (noise := rng.normal()) > 1 and arm == "idea" else noise
    ),
)
