import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.stats.meta_analysis import combine_effects
from statsmodels.stats.multitest import multipletests

import stagebench as sb
from stagebench import meta


def test_pool_reports_no_heterogeneity_for_consistent_effects():
    pooled_effect = meta.pool([0.10, 0.11, 0.09], [0.01] * 3)
    assert (pooled_effect.estimate, pooled_effect.tau2, pooled_effect.i2) == (
        pytest.approx(0.1),
        0,
        0,
    )
    assert pooled_effect.se == pytest.approx(0.0577, abs=5e-5)


@pytest.mark.parametrize("seed", range(5))
def test_pool_matches_statsmodels_for_heterogeneous_effects(seed):
    rng = np.random.default_rng(seed)
    effects, variances = rng.normal(0, 1, 6), rng.uniform(0.01, 0.1, 6)
    actual_effect, expected_effect = (
        meta.pool(effects, variances),
        combine_effects(effects, variances, "pm", use_t=True),
    )
    assert (actual_effect.estimate, actual_effect.tau2, actual_effect.i2) == pytest.approx(
        (expected_effect.mean_effect_re, expected_effect.tau2, expected_effect.i2), rel=1e-3
    )
    assert actual_effect.ci == pytest.approx(tuple(expected_effect.conf_int()[3]), rel=1e-3)


@pytest.mark.parametrize(("track_count", "tau"), [(3, 0), (3, 0.5), (8, 0.5)])
def test_pool_controls_false_positive_rate(track_count, tau):
    rng = np.random.default_rng(0)
    false_positives = []
    for _ in range(2000):
        differences = rng.normal(
            rng.normal(0, tau, track_count), rng.uniform(0.5, 1.5, track_count), (16, track_count)
        )
        false_positives.append(
            meta.pool(differences.mean(0), differences.var(0, ddof=1) / 16).p_value <= 0.05
        )
    assert np.mean(false_positives) <= 0.05 + 2 * np.sqrt(0.05 * 0.95 / 2000)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=30))
def test_q_values_match_benjamini_hochberg(p_values):
    assert meta.q_values(p_values) == pytest.approx(multipletests(p_values, method="fdr_bh")[1])


def make_pairs(study_id, track, differences, **column_overrides):
    label_columns = {
        "study_id": study_id,
        "evidence": study_id,
        "idea": "x",
        "baseline": "baseline",
        "track": track,
    }
    test_settings = {
        "metric": "m",
        "better": "lower",
        "scale": "raw",
        "margin": None,
        "stopped_early": False,
    }
    score_columns = {
        "seed": range(len(differences)),
        "baseline_score": 0.0,
        "idea_score": differences,
    }
    return pd.DataFrame(
        label_columns
        | test_settings
        | score_columns
        | {"data": track, "settings": ""}
        | column_overrides
    )


def test_across_tracks_averages_shared_seeds_and_deduplicates_reruns():
    first_track_pairs, second_track_pairs = (
        make_pairs("a", "one", [1.0, 2, 3]),
        make_pairs("b", "two", [2.0, 4, 9]),
    )
    variant_pairs, rerun_pairs = (
        make_pairs("c", "one", [3.0, 4, 5]),
        first_track_pairs.assign(study_id="again"),
    )
    meta_analysis = meta.across_tracks(
        pd.concat([first_track_pairs, rerun_pairs, variant_pairs, second_track_pairs])
    )
    assert meta_analysis.tracks.loc["one"].tolist() == pytest.approx([3, 1 / 3, 3])
    assert meta_analysis.pooled.k == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"scale": "log"}, "a ratio and a difference"),
        ({"metric": "other"}, "different metrics"),
        ({"idea": "y"}, "different ideas"),
        ({"track": "one"}, "the same data"),
    ],
)
def test_across_tracks_rejects_incomparable_studies(overrides, message):
    with pytest.raises(sb.BadInput, match=message):
        meta.across_tracks(
            pd.concat(
                [
                    make_pairs("a", "one", [1.0, 2]),
                    make_pairs("b", "two", [1.0, 3]).assign(**overrides),
                ]
            )
        )


def test_plan_seeds_uses_within_study_variance():
    differences = np.array([-1.0, 1.0] * 50) * np.sqrt(0.99)
    recorded_pairs = pd.concat(
        [make_pairs("a", "one", differences), make_pairs("b", "one", differences + 100)]
    )
    assert meta.plan_seeds(recorded_pairs, 0.5) == 34  # the standard sample size for dz = 0.5


def test_meta_functions_analyze_registry_frames(populated_store):
    registry = sb.Registry()
    studies = registry.studies()
    assert list(meta.rank(studies).idea.iloc[[0, -1]]) == ["delta_prediction", "residual_shield"]
    assert meta.mechanism_table(studies).to_numpy().sum() == 5
    scores_by_idea = [
        registry.study(idea).record.bench_report.idea.per_seed for idea in ("placebo", "realnvp")
    ]
    expected_comparison = sb.compare(*scores_by_idea, better="lower", scale="log", margin=0.05)
    assert meta.head_to_head(registry.pairs(), "placebo", "realnvp") == expected_comparison
    sb.run("placebo", preset="quick", epochs=1, quiet=True)
    with pytest.raises(sb.BadInput, match="different settings"):
        meta.rank(registry.studies())
