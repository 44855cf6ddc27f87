"""The rule for arms that share their noise at equal hyperparameters.

Their difference there is far less noisy than either arm's loss, and so than either regret. An arm's
optimum is at least as good as any of its configs, so the difference between the optima is bounded
by the differences at the configs that bracket them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from stagebench.protocol.arm_search import ArmSearch
from stagebench.protocol.axes import Axis
from stagebench.protocol.posterior import Posterior
from stagebench.records.base import ARMS, Arm, Params, Value, get_other_arm
from stagebench.records.comparison import Regret
from stagebench.records.log import ComparisonSet, ConfigPair
from stagebench.stats.permutation import IntArray

MIN_SD_RATIO = 5
"""The arms share their noise if it is this many times smaller at equal hyperparameters."""
MIN_PAIR_COUNT = 3
PLAUSIBLE_QUANTILE = 0.025


def has_shared_noise(searches: Mapping[Arm, ArmSearch], shared_names: Sequence[str]) -> bool:
    """Return whether the arms share noise at equal values of `shared_names` that configs do not.

    Only the better half of the pairs counts, but each of those does: an idea that differs from the
    baseline at a few good configs, even by a divergence, may have another optimum.
    """
    posteriors = [
        posterior for search in searches.values() if (posterior := search.sampler.posterior)
    ]
    if len(posteriors) < len(ARMS):
        return False
    baseline_losses = dict(_iterate_losses(searches["baseline"], shared_names))
    paired_losses = np.array(
        [
            (baseline_losses[key], loss)
            for key, loss in _iterate_losses(searches["idea"], shared_names)
            if key in baseline_losses
        ]
    ).reshape(-1, 2)
    lower_losses = np.fmin(*paired_losses.T)
    best_count = max(MIN_PAIR_COUNT, math.ceil(np.isfinite(lower_losses).sum() / 2))
    differences = np.diff(paired_losses[lower_losses.argsort(kind="stable")[:best_count]])
    if len(differences) < MIN_PAIR_COUNT:
        return False
    independent_sd = min(posterior.independent_sd for posterior in posteriors)
    return bool(MIN_SD_RATIO * differences.std(ddof=1) < math.sqrt(2) * independent_sd)


def replace_regrets_with_challengers(
    comparison_set: ComparisonSet, posteriors: Mapping[Arm, Posterior], shared_names: Sequence[str]
) -> ComparisonSet | None:
    """Return `comparison_set` at equal shared values, with configs that bracket each optimum.

    Return None if the idea has not tried the shared values of the baseline's incumbent.
    """
    incumbents = comparison_set.leaders
    shared_params = {name: incumbents["baseline"][name] for name in shared_names}
    idea_configs = (incumbents["idea"], *posteriors["idea"].iterate_ranked_configs())
    idea_config = next(
        (config for config in idea_configs if config | shared_params == config), None
    )
    if idea_config is None:
        return None
    incumbents = incumbents | {"idea": idea_config}
    challengers = [
        challenger
        for arm in ARMS
        for challenger in _list_challengers(arm, incumbents, posteriors, shared_names)
    ]
    edge_regrets = {
        arm: Regret(mean=0, bound=0, edges=regret.edges)
        for arm, regret in comparison_set.regrets.items()
        if regret.edges
    }
    return comparison_set.model_copy(
        update={"leaders": incumbents, "rivals": challengers, "regrets": edge_regrets}
    )


def _list_challengers(
    arm: Arm,
    incumbents: Mapping[Arm, Params],
    posteriors: Mapping[Arm, Posterior],
    shared_names: Sequence[str],
) -> Iterator[ConfigPair]:
    for axis in posteriors[arm].axes:
        name, is_shared = axis.name, axis.name in shared_names
        # On a shared axis both arms use values that cover both optima, and so the same trainings.
        optimum_indices = [
            posteriors[optimum_arm].sample_optimum_indices(name)
            for optimum_arm in (ARMS if is_shared else (arm,))
        ]
        for value in _list_plausible_values(axis, optimum_indices, ends_only=is_shared):
            if value != incumbents[arm][name]:
                against = incumbents[get_other_arm(arm)] | ({name: value} if is_shared else {})
                yield ConfigPair(arm=arm, config=incumbents[arm] | {name: value}, against=against)


def _list_plausible_values(
    axis: Axis, optimum_indices: Sequence[IntArray], *, ends_only: bool
) -> list[Value]:
    """Return the values of `axis` that any of the sampled optima in `optimum_indices` may have.

    With `ends_only`, the ordered values are represented by the smallest and the largest.
    """
    selected_indices, ends = set[int](), list[int]()
    for indices in optimum_indices:
        is_frequent = np.bincount(indices) >= PLAUSIBLE_QUANTILE * len(indices)
        selected_indices |= {int(i) for i in np.flatnonzero(is_frequent) if i >= axis.ordered_count}
        if len(ordered_indices := indices[indices < axis.ordered_count]):
            levels = PLAUSIBLE_QUANTILE, 1 - PLAUSIBLE_QUANTILE
            ends += list(np.quantile(ordered_indices, levels, method="nearest"))
    if ends:
        low, high = min(ends), max(ends)
        selected_indices |= {low, high}
        selected_indices |= {i for i in axis.listed_indices if low < i < high and not ends_only}
    return [axis.values[index] for index in sorted(selected_indices)]


def _iterate_losses(
    search: ArmSearch, shared_names: Sequence[str]
) -> Iterator[tuple[tuple[object, ...], float]]:
    """Yield each training's seed and shared values, and its loss."""
    for trial, losses in zip(search.trials, search.losses, strict=True):
        shared_values = [trial.config[name] for name in shared_names]
        for seed, loss in zip(trial.seed_range, losses, strict=True):
            yield (seed, *shared_values), loss
