"""The rules that aggregate the results of a family of studies."""

from collections import Counter
from collections.abc import Mapping, Sequence

from stagebench.records.comparison import LookTest, PracticalVerdict
from stagebench.records.family import Direction, FamilyVerdict, PartVerdict, Trend
from stagebench.records.plan import Metric, Plan
from stagebench.stats.samples import get_scaled_margin

COMPONENT_STATUS_BY_VERDICT: Mapping[PracticalVerdict, PartVerdict] = {
    "helps": "needed",
    "negligible": "idle",
    "harms": "harmful",
    "inconclusive": "undecided",
}


def apply_bonferroni_correction(plan: Plan, family_size: int) -> Plan:
    """Return `plan` with each look's alpha divided by `family_size`.

    All verdicts and intervals of the family then hold simultaneously at the 5% level.
    """
    looks = [look.model_copy(update={"alpha": look.alpha / family_size}) for look in plan.looks]
    return plan.model_copy(update={"looks": tuple(looks), "family_size": family_size})


def compute_overall_verdict(verdicts: Sequence[PracticalVerdict]) -> FamilyVerdict:
    verdict_counts = Counter(verdicts)
    if verdict_counts["helps"] and verdict_counts["harms"]:
        return "mixed"
    for verdict in ("helps", "harms"):
        if 2 * verdict_counts[verdict] > len(verdicts):
            return verdict
    return "negligible" if verdict_counts["negligible"] == len(verdicts) else "inconclusive"


def compute_trend(first_test: LookTest, last_test: LookTest, metric: Metric) -> Trend:
    """Return the change in effect from `first_test` to `last_test`, with interval and direction.

    The interval covers every difference that the two intervals allow. They hold simultaneously, so
    it spends no alpha. An effect "grows" if it changes in the direction of its sign, whether it is
    a gain or a loss.
    """
    change = last_test.effect - first_test.effect
    (first_low, first_high), (last_low, last_high) = first_test.ci, last_test.ci
    if first_low is None or first_high is None or last_low is None or last_high is None:
        return Trend(change=change, ci=(None, None), direction="undecided")
    lower_bound, upper_bound = last_low - first_high, last_high - first_low
    margin = get_scaled_margin(metric)
    direction: Direction = "undecided"
    if margin is not None and -margin < lower_bound and upper_bound < margin:
        direction = "holds"
    elif lower_bound > 0 or upper_bound < 0:
        reference_effect = first_test.effect if first_test.significant else last_test.effect
        direction = "grows" if change * reference_effect > 0 else "shrinks"
    return Trend(change=change, ci=(lower_bound, upper_bound), direction=direction)
