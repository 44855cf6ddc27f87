"""Share one α among all tests of a hypothesis, regardless of the idea's name."""

from collections.abc import Sequence

from stagebench.errors import BadInput
from stagebench.protocol.families import apply_bonferroni_correction
from stagebench.records.base import compute_json_digest
from stagebench.records.plan import SEQUENTIAL_LOOKS, Plan
from stagebench.records.source_code import SourceCode
from stagebench.records.space import count_configs


def compute_hypothesis_key(plan: Plan, code_identity: SourceCode | Sequence[str]) -> str:
    """Return a digest of both arms' code, the track and the fixed settings, in any arm order."""
    data_key = plan.track
    if isinstance(code_identity, SourceCode):
        shared_digests = [
            component.normalized_digest
            for component in code_identity.idea
            if component in code_identity.baseline
        ]
        code_identity, data_key = (
            [*(source.normalized_digest for source in code_identity.sources), *shared_digests],
            plan.data,
        )
    fixed_setting_digests = [
        compute_json_digest(
            {
                hyperparameter_name: dimension
                for hyperparameter_name, dimension in space.items()
                if count_configs({hyperparameter_name: dimension}) == 1
            }
        )
        for space in (plan.baseline.space, plan.idea.space)
    ]
    step_counts = sorted(
        step_count for arm in (plan.baseline, plan.idea) for step_count in arm.steps.values()
    )
    return compute_json_digest(
        sorted(code_identity), data_key, sorted(fixed_setting_digests), *step_counts
    )


def plan_repeated_look(plan: Plan, seed_count: int, max_seeds: int | None = None) -> Plan:
    """Return `plan` with the first scheduled look of >= `seed_count` pairs as its only look.

    A repeated test of a hypothesis uses the selected look's α instead of the full 0.05.
    """
    allowed_looks = [look for look in SEQUENTIAL_LOOKS if look.pairs <= (max_seeds or look.pairs)]
    for look in allowed_looks:
        if look.pairs >= seed_count:
            repeated_plan = plan.model_copy(update={"looks": (look,), "looked_before": True})
            return apply_bonferroni_correction(repeated_plan, plan.family_size)
    raise BadInput(
        f"this hypothesis was tested before, so {seed_count:,} pairs must be rounded up to a "
        f"scheduled look, and none is within {max_seeds or SEQUENTIAL_LOOKS[-1].pairs:,} pairs; "
        "--replicate tests it again on new seeds"
    )
