import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import stagebench as sb
from published import PUBLISHED_SCORES
from stagebench.stats.power import NoiseModel

# Darwin (1876): crossed minus self-fertilised Zea mays, in eighths of an inch.
MAIZE_DIFFERENCES = np.array([49, -67, 8, 16, 6, 23, 28, 41, 14, 29, 56, 24, 75, 60, -48]) / 8
# Cushny and Peebles, as cited in Student (1908): extra hours of sleep, one drug minus another.
SLEEP_DIFFERENCES = [1.2, 2.4, 1.3, 1.3, 0, 1.0, 1.8, 0.8, 4.6, 1.4]
# AdaStop's Walker example: SAC's return minus PPO's.
WALKER_DIFFERENCES = [607.54, 2974.55, 761.63, 3245.45, -1102.51]


def compare_differences(differences, **options):
    baseline_scores = np.arange(len(differences), dtype=float)
    return sb.compare(baseline_scores, baseline_scores + differences, better="higher", **options)


@pytest.mark.parametrize(
    (
        "idea_name",
        "raw_tail_count",
        "log_tail_count",
        "change_percent",
        "lower_bound",
        "upper_bound",
        "expected_verdict",
    ),
    [
        ("bellman_variance", 240, 194, 9.65, -46.6, 109.9, "inconclusive"),
        ("positive_relu", 178, 218, 1.36, -12.4, 18.3, "inconclusive"),
        ("realnvp", 4, 6, 129.7, 20.3, 313.7, "harms"),
        ("koopman_hjb", 2, 2, 1.37, 0.62, 2.28, "negligible"),
        ("residual_shield", 2, 2, 13604, 9598, 19251, "harms"),
    ],
)
def test_compare_matches_known_values_for_reported_studies(
    idea_name,
    raw_tail_count,
    log_tail_count,
    change_percent,
    lower_bound,
    upper_bound,
    expected_verdict,
):
    comparison = sb.compare(*PUBLISHED_SCORES[idea_name], better="lower", scale="log", margin=0.05)
    assert (comparison.p_value_raw, comparison.p_value) == (
        raw_tail_count / 256,
        log_tail_count / 256,
    )
    assert (comparison.effect_pct, *comparison.effect_pct_ci) == pytest.approx(
        (change_percent, lower_bound, upper_bound), rel=4e-3
    )
    assert comparison.practical_verdict == expected_verdict


@pytest.mark.parametrize(
    ("differences", "expected_p_value", "expected_interval"),
    [
        (MAIZE_DIFFERENCES, 1726 / 32768, (-0.020833, 5.125)),
        (SLEEP_DIFFERENCES, 4 / 1024, (0.833333, 2.466667)),
        (WALKER_DIFFERENCES, 8 / 32, (None, None)),
        ([-1] * 8, 2 / 256, (-1, -1)),
        ([0] * 8, 1, (0, 0)),
        ([-1] * 20, 2 / 2**20, (-1, -1)),
    ],
)
def test_p_value_and_interval_match_known_values(differences, expected_p_value, expected_interval):
    comparison = compare_differences(differences)
    assert comparison.p_value == expected_p_value
    assert comparison.ci == pytest.approx(expected_interval, abs=1e-6)
    assert any("fewer than six pairs" in note for note in comparison.notes) == (
        expected_interval[0] is None
    )


def test_p_value_is_exact_up_to_32_pairs_and_nonzero_when_sampled():
    assert compare_differences(range(1, 33)).p_value == 2 / 2**32
    sampled_comparison = compare_differences(range(1, 34))
    assert (sampled_comparison.exact, sampled_comparison.p_value) == (False, 2 / 100_000)


def test_ties_are_preserved_despite_rounding_error():
    baseline_scores, idea_scores = [0.9, 0.8, 0.7, 0.6, 0.5, 0.4], [0.8, 0.7, 0.6, 0.5, 0.4, 0.5]
    assert sb.compare(baseline_scores, idea_scores, better="higher").p_value == 14 / 64
    tied_differences = np.array([1, 1, 1, 1, 1, -1, 2, 3])
    assert (
        compare_differences(tied_differences).p_value
        == compare_differences(-tied_differences).p_value
        == 14 / 256
    )


def test_mde_equals_t_half_width_and_mde_80_is_larger():
    comparison = sb.compare(*PUBLISHED_SCORES["realnvp"], better="lower")
    assert (comparison.delta_mean, comparison.mde) == pytest.approx((307.872, 200.018), rel=2e-4)
    assert comparison.mde_rel_pct == pytest.approx(97.160, rel=2e-4)  # the report rounds t to 2.365
    assert (
        1 + stats.t.ppf(0.8, 7) / stats.t.ppf(0.975, 7) <= comparison.mde_80 / comparison.mde < 1.5
    )
    assert compare_differences(SLEEP_DIFFERENCES).delta_mean == pytest.approx(1.58)


def test_required_seeds_matches_noncentral_t_power():
    from statsmodels.stats.power import TTestPower

    for dz in (0.1, 0.3, 0.5, 0.8):
        assert NoiseModel(1).compute_required_seeds(dz) == pytest.approx(
            TTestPower().solve_power(dz, None, 0.05, 0.8), abs=1.1
        )
    assert (NoiseModel(1).compute_required_seeds(100), NoiseModel(1).compute_required_seeds(0)) == (
        6,
        None,
    )


@pytest.mark.parametrize("non_finite_score", [math.nan, math.inf, -math.inf])
def test_diverged_seed_is_imputed_as_largest_loss(non_finite_score):
    comparison = compare_differences([1, 2, 3, 1, 1, 2, 1, non_finite_score])
    assert comparison.p_value == compare_differences([1, 2, 3, 1, 1, 2, 1, -3]).p_value
    assert (
        comparison.diverged_idea,
        comparison.imputed,
        comparison.n_pairs,
        comparison.idea_wins,
    ) == (1, True, 8, 7)


def test_divergence_in_both_arms_is_tie_and_prevents_negligible_verdict():
    small_differences = [0.001, -0.001] * 8
    assert compare_differences([*small_differences, 0], margin=1).practical_verdict == "negligible"
    comparison = sb.compare(
        [0] * 16 + [math.nan], [*small_differences, math.nan], better="higher", margin=1
    )
    assert (comparison.effect, comparison.practical_verdict) == (0, "inconclusive")
    assert compare_differences([*small_differences, math.nan], margin=1).effect == pytest.approx(
        -1 / 17
    )


def test_verdict_is_harms_when_idea_always_diverges():
    assert compare_differences([math.nan] * 8).practical_verdict == "harms"
    unpaired_comparison = sb.compare(range(8), [math.nan] * 6, better="lower", paired=False)
    assert unpaired_comparison.practical_verdict == "harms"


def test_margin_defaults_to_none():
    assert compare_differences([0.001] * 8).practical_verdict == "helps"


def test_series_scores_are_paired_by_index_label():
    baseline_scores = pd.Series(range(8), dtype=float)
    assert sb.compare(baseline_scores, (baseline_scores + 1)[::-1], better="higher").ci == (1, 1)


@pytest.mark.parametrize(
    ("baseline_scores", "idea_scores", "options", "message"),
    [
        ([1, 2], [1, 2, 3], {}, "2 scores and the idea 3"),
        ([1, 2], [1, 0], {"scale": "log"}, "positive scores; the idea has 0"),
        ([1, 2], ["a", "b"], {}, "must be numbers"),
        ([1, 2], [1, None], {}, "None"),
        ([1], [1], {}, "two or more"),
        ([1, 2], [1, 2], {"better": "up"}, "better.*'lower' or 'higher'"),
        ([1, 2], [1, 2], {"margin": -1}, "margin"),
        ({1: 1, 2: 2}, {1: 1, 3: 2}, {}, "only the baseline has seed 2"),
        ([math.nan] * 2, [math.nan] * 2, {}, "every training"),
        (np.ones(100_001), np.ones(100_001), {}, "over the limit"),
    ],
)
def test_compare_rejects_invalid_scores(baseline_scores, idea_scores, options, message):
    with pytest.raises(sb.BadInput, match=message):
        sb.compare(baseline_scores, idea_scores, **{"better": "lower"} | options)
