"""The decision rule that studies in storage format 1 declared, and are judged by.

Tuning ran once. After a significant result, the worse arm was also tested at the better arm's
shared hyperparameters, which affected the p-value but not the interval. The p-value was the minimum
over the looks.
"""

from collections.abc import Mapping

from stagebench.protocol.ask_tell import Procedure
from stagebench.protocol.confirmation import Confirmation, evaluate_challenger, run_confirmation
from stagebench.records.base import ARMS, Arm, Params, get_other_arm
from stagebench.records.comparison import Comparison, LookTest
from stagebench.records.log import ComparisonSet, ConfigPair
from stagebench.records.plan import Plan
from stagebench.records.report import SweepPoint
from stagebench.stats.compare import compute_adjusted_p_value, summarize_comparison


def repeat_tests(
    plan: Plan, sweeps: Mapping[Arm, list[SweepPoint]]
) -> Procedure[tuple[Confirmation, Comparison]]:
    """Return the last look's confirmation and the comparison under the format 1 rule."""
    incumbents = ComparisonSet(
        leaders={arm: _select_best_config(plan, sweeps[arm]) for arm in ARMS}
    )
    confirmations, look_tests = zip(*(yield from _run_looks(plan, incumbents)), strict=True)
    comparison = summarize_comparison(confirmations[-1].interim_test.samples, look_tests)
    p_value = min(map(compute_adjusted_p_value, look_tests))
    return confirmations[-1], comparison.model_copy(update={"p_value": p_value})


def _select_best_config(plan: Plan, sweep: list[SweepPoint]) -> Params:
    sign = 1 if plan.metric.better == "lower" else -1
    return min(sweep, key=lambda point: (point.mean is None, sign * (point.mean or 0))).cfg


def _run_looks(
    plan: Plan, incumbents: ComparisonSet
) -> Procedure[list[tuple[Confirmation, LookTest]]]:
    look_outcomes = []
    for look in plan.looks:
        confirmation = yield from run_confirmation(plan, look, incumbents)
        look_test = confirmation.interim_test.test
        trailing_arm = confirmation.interim_test.trailing_arm
        leading_arm_config = confirmation.incumbents[get_other_arm(trailing_arm)]
        guard_config = confirmation.incumbents[trailing_arm] | {
            name: leading_arm_config[name] for name in plan.shared_param_names
        }
        if look_test.significant and guard_config != confirmation.incumbents[trailing_arm]:
            config_pair = ConfigPair(
                arm=trailing_arm, config=guard_config, against=leading_arm_config
            )
            guarded_test = confirmation.interim_test.copy_with_challenger(
                (yield from evaluate_challenger(plan, confirmation, config_pair))
            )
            look_test = look_test.model_copy(
                update={"p_value_guard": guarded_test.decision.p_value_guard}
            )
        look_outcomes.append((confirmation, look_test))
        if look_test.practical_verdict != "inconclusive":
            break
    return look_outcomes
