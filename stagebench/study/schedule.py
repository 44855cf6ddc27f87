"""The protocol's fields of a plan: its tuner, its looks, and the smallest budget for them."""

from stagebench.errors import BadInput
from stagebench.options import Options
from stagebench.protocol.families import apply_bonferroni_correction
from stagebench.protocol.search_space import MAX_GRID_SIZE
from stagebench.protocol.sequential_test import compute_minimum_cost
from stagebench.records.base import ARMS
from stagebench.records.plan import RARE_FAILURE_PAIRS, Plan
from stagebench.records.space import count_configs, find_refinable_names


def apply_protocol_options(plan: Plan, options: Options, family_size: int) -> Plan:
    """Return `plan` with the tuner, looks and requirement that `options` select."""
    is_refined = options.preset == "default" and not options.no_refine
    arm_plans = {arm: plan.get_arm_plan(arm) for arm in ARMS}
    is_grid = options.preset != "default" and all(
        count_configs(arm_plan.space) <= MAX_GRID_SIZE for arm_plan in arm_plans.values()
    )
    has_chosen_pair_count = options.min_seeds or options.max_seeds or options.seeds
    is_gate = options.require == "no-harm" and len(options.looks) > 1
    protocol_fields: dict[str, object] = {
        "looks": options.looks,
        "require": options.require,
        "tuning": "grid" if is_grid else "adaptive",
        "refine": is_refined,
        "min_gate_pairs": RARE_FAILURE_PAIRS if is_gate and not has_chosen_pair_count else 0,
    }
    for arm, arm_plan in arm_plans.items():
        refined_names = find_refinable_names(arm_plan.space) if is_refined else ()
        protocol_fields[arm] = arm_plan.model_copy(update={"refined": refined_names})
    plan = apply_bonferroni_correction(plan.model_copy(update=protocol_fields), family_size)
    if options.budget:  # a budget may end the study at any look, so each needs a bounded interval
        looks = [
            look for look in plan.looks if look.t_test or look.alpha >= 2.0 ** (1 - look.pairs)
        ]
        plan = plan.model_copy(update={"looks": tuple(looks) or plan.looks})
    return plan


def divide_budget(plan: Plan, budget: int | None, study_count: int) -> int | None:
    """Return one study's equal share of `budget`. Raise `BadInput` if it allows no interval."""
    if budget is None:
        return None
    minimum_cost = compute_minimum_cost(plan)
    if budget // study_count >= minimum_cost.training_count:
        return budget // study_count
    studies_text = f", for each of {study_count} studies" if study_count > 1 else ""
    raise BadInput(
        f"budget must be >= {minimum_cost.training_count * study_count}, got {budget}: an interval "
        f"needs {len(minimum_cost.tuning_specs)} tuning trainings and "
        f"{minimum_cost.confirmation_count} on test data{studies_text}"
    )
