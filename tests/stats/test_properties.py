import itertools

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import stats

import stagebench as sb
from stagebench.stats import permutation
from stagebench.stats.permutation import build_sign_flip_test, build_two_sample_test


def generate_integer_lists(min_length, max_length):
    """Return a strategy for integer lists, which have rounding-sensitive ties if divided by 10."""
    return st.lists(st.integers(-30, 30), min_size=min_length, max_size=max_length)


@given(generate_integer_lists(2, 10))
def test_p_value_matches_integer_enumeration(integers):
    flipped_sums = [
        np.dot(signs, integers) for signs in itertools.product((1, -1), repeat=len(integers))
    ]
    assert build_sign_flip_test(np.array(integers) / 10).compute_p_value() == np.mean(
        np.abs(flipped_sums) >= abs(sum(integers))
    )


@given(generate_integer_lists(2, 10))
def test_paired_p_value_matches_scipy(integers):
    expected_p_value = stats.permutation_test([integers], np.sum, permutation_type="samples").pvalue
    assert build_sign_flip_test(np.array(integers) / 10).compute_p_value() == pytest.approx(
        expected_p_value
    )


@given(generate_integer_lists(2, 6), generate_integer_lists(2, 6))
def test_unpaired_p_value_matches_scipy(baseline_scores, idea_scores):
    expected_p_value = stats.permutation_test(
        [idea_scores, baseline_scores], lambda x, y, axis: x.sum(axis)
    ).pvalue
    assert build_two_sample_test(
        np.array(baseline_scores) / 10, np.array(idea_scores) / 10
    ).compute_p_value() == pytest.approx(expected_p_value)


@given(generate_integer_lists(7, 14), st.sampled_from([0.016, 0.05]))
def test_meet_in_the_middle_matches_enumeration(integers, alpha):
    differences = np.array(integers) / 10
    enumerated_test, meet_in_the_middle_test = (
        build_sign_flip_test(differences),
        permutation._MeetInTheMiddleTest(differences),
    )
    assert meet_in_the_middle_test.compute_p_value() == enumerated_test.compute_p_value()
    assert meet_in_the_middle_test.compute_interval(alpha) == pytest.approx(
        enumerated_test.compute_interval(alpha), abs=1e-8
    )


@settings(max_examples=25)
@given(generate_integer_lists(6, 45), st.booleans())
def test_interval_contains_exactly_the_non_rejected_shifts(integers, is_paired):
    differences = np.array(integers) / 10
    permutation_test = (
        build_sign_flip_test(differences)
        if is_paired
        else build_two_sample_test(np.arange(5.0), differences)
    )
    lower_bound, upper_bound = permutation_test.compute_interval(0.05)
    assert (
        max(
            permutation_test.compute_p_value(lower_bound - 1e-6),
            permutation_test.compute_p_value(upper_bound + 1e-6),
        )
        <= 0.05
    )
    assert permutation_test.compute_p_value((lower_bound + upper_bound) / 2) > 0.05
    if upper_bound - lower_bound > 1e-5:
        assert (
            min(
                permutation_test.compute_p_value(lower_bound + 1e-6),
                permutation_test.compute_p_value(upper_bound - 1e-6),
            )
            > 0.05
        )


@given(generate_integer_lists(6, 12), st.randoms(use_true_random=False))
def test_comparison_is_invariant_to_order_direction_and_units(integers, rng):
    assume(len(set(integers)) > 2)
    zeros, shuffled_integers = [0] * len(integers), rng.sample(integers, len(integers))
    comparison = sb.compare(zeros, integers, better="higher")
    swapped_comparison = sb.compare(np.array(shuffled_integers) * 1e-9, zeros, better="lower")
    assert (comparison.p_value, comparison.verdict) == (
        swapped_comparison.p_value,
        swapped_comparison.verdict,
    )
    assert comparison.ci == pytest.approx(
        (-1e9 * swapped_comparison.ci[1], -1e9 * swapped_comparison.ci[0]), abs=1e-9
    )


@given(generate_integer_lists(8, 12), st.floats(0.11, 3))
def test_verdict_is_negligible_iff_interval_is_within_margin(integers, margin):
    assume(len(set(integers)) > 1)
    comparison = sb.compare(
        [0] * len(integers), np.array(integers) / 10, better="higher", margin=margin
    )
    max_abs_bound = max(map(abs, comparison.ci))
    if abs(max_abs_bound - margin) > 1e-9:
        assert (comparison.practical_verdict == "negligible") == (max_abs_bound < margin)


def test_monte_carlo_p_values_match_exact_tests():
    differences = np.random.default_rng(0).normal(0.3, 1, 33)
    exact_test = permutation._MeetInTheMiddleTest(differences)
    assert build_sign_flip_test(differences).compute_p_value() == pytest.approx(
        exact_test.compute_p_value(), abs=0.004
    )
    baseline_scores, idea_scores = np.random.default_rng(1).normal([[0], [0.3]], 1, (2, 60))
    assert build_two_sample_test(baseline_scores, idea_scores).compute_p_value() == pytest.approx(
        stats.ttest_ind(baseline_scores, idea_scores).pvalue, abs=0.01
    )
