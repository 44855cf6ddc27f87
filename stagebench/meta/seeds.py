"""Analyses of the per-seed scores that `Registry.pairs()` returns."""

import math
from dataclasses import dataclass

import pandas as pd

from stagebench.errors import BadInput, make_unknown_name_error
from stagebench.meta.comparable import COMPARABILITY_COLUMNS, require_equal_columns
from stagebench.records.comparison import Comparison
from stagebench.records.plan import Metric
from stagebench.stats.compare import compare_samples
from stagebench.stats.pooling import Pooled, pool
from stagebench.stats.power import NoiseModel
from stagebench.stats.samples import Samples


@dataclass(frozen=True)
class AcrossTracks:
    """One idea's effect on each track, and pooled over them."""

    pooled: Pooled
    tracks: pd.DataFrame
    """Each track's `effect`, its `variance`, and the number of `seeds` used to estimate them."""
    notes: tuple[str, ...]


def across_tracks(pairs: pd.DataFrame) -> AcrossTracks:
    """Pool one idea's effect over tracks.

    Studies on one track share seeds and a baseline, so differences are first averaged per seed.
    """
    require_equal_columns(pairs, "idea", "baseline", "on", "scale", "better", "options", "code")
    if pairs.scale.iloc[0] == "raw":
        require_equal_columns(pairs, "metric")
    for _, track_pairs in pairs.groupby("track"):
        require_equal_columns(track_pairs, "metric", "data", "settings")
    differences_by_track = (
        _compute_differences(pairs).groupby(["track", "seed"]).difference.mean().groupby("track")
    )
    seed_counts = differences_by_track.size()
    track_effects = pd.DataFrame(
        {
            "effect": differences_by_track.mean(),
            "variance": differences_by_track.var() / seed_counts,
            "seeds": seed_counts,
        }
    )
    if len(track_effects) < 2:
        raise BadInput(
            f"{pairs.idea.iloc[0]} has been studied on 1 track; pooling requires at least 2"
        )
    notes = []
    if pairs.stopped_early.any():
        notes.append("Some studies stopped at an early look, which inflates an effect.")
    if pairs[["baseline_score", "idea_score"]].isna().any(axis=None):
        notes.append("Some seeds diverged, and their differences are imputed.")
    return AcrossTracks(
        pool(track_effects.effect, track_effects.variance), track_effects, tuple(notes)
    )


def head_to_head(pairs: pd.DataFrame, first: str, second: str) -> Comparison:
    """Compare `second` as the idea with `first` as the baseline, on their shared seeds.

    Each idea's score for a seed comes from its latest study. The tuning budgets may differ.
    """
    if missing_ideas := {first, second} - set(pairs.idea):
        raise make_unknown_name_error("idea", min(missing_ideas), set(pairs.idea))
    selected_pairs = pairs[pairs.idea.isin([first, second])]
    require_equal_columns(selected_pairs, *COMPARABILITY_COLUMNS, "on")
    for _, idea_pairs in selected_pairs.groupby("idea"):
        require_equal_columns(idea_pairs, "options", "code")
    latest_pairs = selected_pairs.drop_duplicates(["idea", "seed"], keep="last").set_index("seed")
    first_scores, second_scores = (
        latest_pairs[latest_pairs.idea == idea_name].idea_score for idea_name in (first, second)
    )
    shared_seeds = first_scores.index.intersection(second_scores.index).sort_values()
    if len(shared_seeds) < 2:
        raise BadInput(
            f"{first} and {second} share {len(shared_seeds)} seeds; at least 2 are required"
        )
    samples = Samples(
        first_scores[shared_seeds].to_numpy(),
        second_scores[shared_seeds].to_numpy(),
        _get_metric(selected_pairs),
    )
    return compare_samples(samples, seeds_only=True)


def plan_seeds(pairs: pd.DataFrame, effect: float, *, power: float = 0.8) -> int | None:
    """Return the pair count that a single look requires to detect `effect` with `power`.

    The variance is the pooled within-study variance of `pairs`. On the log scale `effect` is
    relative: 0.1 is 10%. Return None if no feasible count is sufficient.
    """
    require_equal_columns(pairs, *COMPARABILITY_COLUMNS)
    if not (effect > 0 and 0 < power < 1):
        raise BadInput(
            f"effect must be positive and power in (0, 1), got effect={effect} and power={power}"
        )
    differences_by_study = _compute_differences(pairs).groupby("study_id").difference
    pooled_sd = math.sqrt(
        (differences_by_study.var() * (differences_by_study.size() - 1)).sum()
        / (differences_by_study.size() - 1).sum()
    )
    scaled_effect = math.log1p(effect) if pairs.scale.iloc[0] == "log" else effect
    return NoiseModel(pooled_sd).compute_required_seeds(scaled_effect, power=power)


def _compute_differences(pairs: pd.DataFrame) -> pd.DataFrame:
    """Return `pairs` without reruns, with a `difference` column on the test scale."""
    unique_pairs = pairs.drop_duplicates(["evidence", "seed"])
    study_frames = []
    for _, study_pairs in unique_pairs.groupby("study_id"):
        scores = study_pairs.baseline_score.to_numpy(), study_pairs.idea_score.to_numpy()
        study_frames.append(
            study_pairs.assign(difference=Samples(*scores, _get_metric(study_pairs)).differences)
        )
    return pd.concat(study_frames)


def _get_metric(pairs: pd.DataFrame) -> Metric:
    first_row = pairs.iloc[0]
    margin = None if pd.isna(first_row.margin) else first_row.margin
    return Metric(first_row.metric, better=first_row.better, scale=first_row.scale, margin=margin)
