import pytest
from scipy import stats

import stagebench as sb
from support import parse_strict_json, run_cli_in_process

BASELINE_SCORES = [3.281, 3.279, 3.283, 3.280, 3.282]
IDEA_SCORES = [3.278, 3.279, 3.277, 3.280, 3.276]


@pytest.mark.parametrize("one_sided", [False, True])
@pytest.mark.parametrize("better", ["lower", "higher"])
@pytest.mark.parametrize("paired", [True, False])
def test_p_value_equals_scipy(paired, better, one_sided):
    alternative = {"lower": "less", "higher": "greater"}[better] if one_sided else "two-sided"
    expected = (
        stats.ttest_rel(IDEA_SCORES, BASELINE_SCORES, alternative=alternative)
        if paired
        else stats.ttest_ind(IDEA_SCORES, BASELINE_SCORES, equal_var=False, alternative=alternative)
    )
    comparison = sb.compare(
        BASELINE_SCORES,
        IDEA_SCORES,
        better=better,
        paired=paired,
        test_method="t",
        one_sided=one_sided,
    )
    assert comparison.p_value == pytest.approx(expected.pvalue)
    assert (comparison.practical_verdict != "inconclusive") == (expected.pvalue <= 0.05)


def test_command_tests_one_arm_against_target(write_file):
    rows = "".join(f"{seed},{score}\n" for seed, score in enumerate(IDEA_SCORES))
    arguments = ["compare", write_file("runs.csv", f"seed,loss\n{rows}"), "--idea=loss"]
    arguments += ["--target=3.28", "--better=lower", "--test-method=t", "--one-sided"]
    expected = stats.ttest_1samp(IDEA_SCORES, 3.28, alternative="less")
    comparison = parse_strict_json(run_cli_in_process(*arguments, "--json"))
    assert (comparison["p_value"], comparison["ci_level"]) == (pytest.approx(expected.pvalue), 0.9)
    assert "t-test, one-sided p = 0.024;" in run_cli_in_process(*arguments)
