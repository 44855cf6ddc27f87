"""`--match flops`: scale each config's step count to the FLOPs of the most expensive config."""

from stagebench import limits
from stagebench.backends.base import Backend
from stagebench.errors import BadInput
from stagebench.execution.event_loop import gather_in_order
from stagebench.records.base import ARMS, Arm, Params
from stagebench.records.plan import ArmPlan, Plan, Range, Space
from stagebench.records.space import (
    count_configs,
    enumerate_grid,
    get_dimension_bounds,
    get_median_config,
)


async def match_flops(plan: Plan, backend: Backend) -> Plan:
    """Return `plan` with step counts that equalize the training FLOPs of all configs.

    Tuning selects among configs of unequal cost, so a single ratio per arm is insufficient.
    """
    plan = await _stop_refining_costly_names(plan, backend)
    arm_configs = [
        (arm, config)
        for arm in ARMS
        for config in _list_model_configs(plan.get_arm_plan(arm).space)
    ]
    compute_costs = await gather_in_order(
        backend.count_flops(*arm_and_config) for arm_and_config in arm_configs
    )
    if not all(cost.flops_per_step for cost in compute_costs):
        raise BadInput("--match flops found no matrix products or convolutions to count")
    await _validate_ranges(plan, backend)
    flop_budget = max(cost.flops for cost in compute_costs)
    matched_steps: dict[Arm, dict[str, int]] = {arm: {} for arm in ARMS}
    for (arm, config), cost in zip(arm_configs, compute_costs, strict=True):
        if extra_step_count := round((flop_budget - cost.flops) / cost.flops_per_step):
            limits.check_limit(
                "steps at equal FLOPs", cost.steps + extra_step_count, limits.MAX_STEP_COUNT
            )
            matched_steps[arm][plan.get_arm_plan(arm).get_model_key(config)] = (
                cost.steps + extra_step_count
            )
    arm_plans: dict[str, ArmPlan] = {
        arm: plan.get_arm_plan(arm).model_copy(update={"steps": matched_steps[arm]}) for arm in ARMS
    }
    return plan.model_copy(update=arm_plans)


async def _stop_refining_costly_names(plan: Plan, backend: Backend) -> Plan:
    """Return `plan` in which the lists that affect the FLOPs keep their listed values."""
    for arm in ARMS:
        arm_plan = plan.get_arm_plan(arm)
        refined_names = [
            name for name in arm_plan.refined if not await _affects_flops(plan, backend, arm, name)
        ]
        arm_plan = arm_plan.model_copy(update={"refined": tuple(refined_names)})
        plan = plan.model_copy(update={arm: arm_plan})
    return plan


async def _affects_flops(plan: Plan, backend: Backend, arm: Arm, hyperparameter_name: str) -> bool:
    if hyperparameter_name == "lr":
        return False
    space = plan.get_arm_plan(arm).space
    low_cost, high_cost = [
        await backend.count_flops(arm, get_median_config(space) | {hyperparameter_name: bound})
        for bound in get_dimension_bounds(space[hyperparameter_name])
    ]
    return low_cost.flops != high_cost.flops


def _list_model_configs(space: Space) -> list[Params]:
    """Return one config per combination of the discrete hyperparameters other than lr."""
    if "steps" in space and "epochs" in space:
        raise BadInput("--match flops sets the step count: rename the hyperparameter 'steps'")
    discrete_space: Space = {
        hyperparameter_name: dimension
        for hyperparameter_name, dimension in space.items()
        if hyperparameter_name != "lr" and isinstance(dimension, tuple)
    }
    limits.check_limit(
        "configs to match, apart from lr",
        count_configs(discrete_space),
        limits.MAX_MATCHED_MODEL_COUNT,
    )
    return [get_median_config(space) | config for config in enumerate_grid(discrete_space)]


async def _validate_ranges(plan: Plan, backend: Backend) -> None:
    """Raise BadInput if a hyperparameter that is specified as a range affects the FLOPs."""
    for arm in ARMS:
        for name, dimension in plan.get_arm_plan(arm).space.items():
            if isinstance(dimension, Range) and await _affects_flops(plan, backend, arm, name):
                raise BadInput(
                    f"{name} changes the FLOPs, so --match flops requires "
                    f"a list of values, got {dimension!r}"
                )
