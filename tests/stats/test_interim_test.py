import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stagebench as sb
from stagebench.records.comparison import RowNoise
from stagebench.records.plan import SEQUENTIAL_LOOKS, Look
from stagebench.stats.compare import summarize_comparison
from stagebench.stats.interim_test import Challenger, InterimTest
from stagebench.stats.power import NoiseModel
from stagebench.stats.samples import Samples
from stagebench.stats.t_tests import estimate_jackknife_variance


@st.composite
def generate_interim_tests(draw):
    """Draw scores from a coarse grid, so that ties with zero and with the margin are common."""
    pair_count = draw(st.sampled_from([3, 6, 8, 9, 16, 20, 33]))
    metric = sb.Metric(
        "score",
        better=draw(st.sampled_from(["lower", "higher"])),
        scale=draw(st.sampled_from(["raw", "log"])),
        margin=draw(st.sampled_from([None, 0.025, 0.05, 0.1])),
    )
    row_noise = draw(st.none() | st.sampled_from([0, 1e-5, 1e-3]))
    row_noise = None if row_noise is None else RowNoise(variance=row_noise, blocks=40)

    def draw_scores():
        grid_step_strategy = st.lists(
            st.integers(0, draw(st.integers(0, 3))), min_size=pair_count, max_size=pair_count
        )
        return 1 + (np.array(draw(grid_step_strategy)) + draw(st.integers(0, 3))) / 40

    incumbent_scores = {"baseline": draw_scores(), "idea": draw_scores()}
    look = Look(
        pairs=pair_count,
        alpha=draw(
            st.sampled_from([0.05, *(planned_look.alpha for planned_look in SEQUENTIAL_LOOKS[:4])])
        ),
    )
    interim_test = InterimTest(look, Samples(**incumbent_scores, metric=metric, rows=row_noise))
    for arm in draw(st.lists(st.sampled_from(["baseline", "idea"]), max_size=3)):
        samples = Samples(**incumbent_scores | {arm: draw_scores()}, metric=metric, rows=row_noise)
        interim_test = interim_test.copy_with_challenger(Challenger(arm, {}, samples))
    return interim_test


@settings(max_examples=200)
@given(generate_interim_tests())
def test_p_value_interval_and_verdict_are_consistent(interim_test):
    comparison = summarize_comparison(interim_test.samples, [interim_test.test])
    lower_bound, upper_bound = (-np.inf, np.inf) if comparison.ci == (None, None) else comparison.ci
    assert lower_bound - 1e-12 <= comparison.effect <= upper_bound + 1e-12
    assert (comparison.p_value <= 0.05) == (lower_bound > 0 or upper_bound < 0)
    margin = comparison.margin and (
        np.log1p(comparison.margin) if comparison.scale == "log" else comparison.margin
    )
    if margin and -margin < lower_bound and upper_bound < margin:
        expected_verdict = "negligible"
    elif lower_bound <= 0 <= upper_bound:
        expected_verdict = "inconclusive"
    else:
        expected_verdict = (
            "helps" if (upper_bound < 0) == (comparison.better == "lower") else "harms"
        )
    assert comparison.practical_verdict == expected_verdict


def test_jackknife_variance_of_mean_equals_squared_standard_error():
    row_scores = np.random.default_rng(0).normal(size=40)
    leave_one_out_means = (row_scores.sum() - row_scores) / 39
    assert estimate_jackknife_variance(
        np.stack([leave_one_out_means + 1, leave_one_out_means - 1])
    ).variance == pytest.approx(row_scores.var(ddof=1) / 40)


@pytest.mark.parametrize(("dz", "alpha"), [(1.5, 0.05), (1.2, 0.05), (0.9, 0.05), (1.5, 0.012)])
def test_required_seeds_is_minimum_count_that_reaches_target_power(dz, alpha):
    def estimate_power(pair_count):
        simulated_differences = np.random.default_rng(1).normal(dz, 1, (2000, pair_count))
        metric = sb.Metric("score", better="higher")
        return np.mean(
            [
                Samples(0 * differences, differences, metric).compute_p_value() <= alpha
                for differences in simulated_differences
            ]
        )

    required_seed_count = NoiseModel(1).compute_required_seeds(dz, alpha=alpha)
    assert (
        estimate_power(required_seed_count - 1) - 0.02
        < 0.8
        < estimate_power(required_seed_count) + 0.02
    )


def test_required_seeds_is_none_when_row_variance_dominates():
    assert NoiseModel(1, rows_variance=0.01).compute_required_seeds(0.2) is None
    assert NoiseModel(1, rows_variance=0.01).compute_required_seeds(0.5) > NoiseModel(
        1
    ).compute_required_seeds(0.5)
