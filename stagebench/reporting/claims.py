"""Check an idea's measurements against the thresholds that it declared."""

import math
import statistics
from collections.abc import Mapping, Sequence

from stagebench.records.base import to_finite_or_none
from stagebench.records.log import Mechanism
from stagebench.records.plan import MATH_CHECK_TOLERANCE, Claim
from stagebench.records.report import CheckedClaim, Signature
from stagebench.stats.medians import compute_median_bounds


def build_mechanism_signature(
    claims: Sequence[Claim], mechanism: Mechanism, *, with_intervals: bool
) -> Signature:
    """Check `claims`. Without `with_intervals`, as in protocol version 1, the median decides."""
    idea_medians = _compute_medians(mechanism.idea)
    baseline_medians = _compute_medians(mechanism.baseline)
    checked_claims = []
    for claim in claims:
        observed_value = claim.compute_observed_value(idea_medians, baseline_medians)
        # A claim that also holds for untrained weights is not evidence of learning.
        untrained_values = [
            seed_measurements.get(claim.name) for seed_measurements in mechanism.untrained
        ] or [None]
        holds_untrained = not claim.against and all(
            untrained_value is not None and claim.is_within_bounds(untrained_value)
            for untrained_value in untrained_values
        )
        is_math_check = holds_untrained and claim.is_within_bounds(observed_value)
        checked_claim = _check_claim(claim, to_finite_or_none(observed_value), is_math_check)
        if with_intervals and checked_claim.value is not None and not is_math_check:
            checked_claim = _apply_interval(checked_claim, claim, mechanism)
        checked_claims.append(checked_claim)
    for check_name, check_error in mechanism.checks.items():
        checked_claims.append(
            _check_claim(
                Claim(check_name, at_most=MATH_CHECK_TOLERANCE),
                check_error and abs(check_error),
                True,
            )
        )
    statuses = {checked_claim.holds for checked_claim in checked_claims}
    outcome_fields = {
        "confirmed": False if False in statuses else (statuses == {True} or None),
        "claims": checked_claims,
        "baseline_observed": baseline_medians,
    }
    return Signature.model_validate(idea_medians | outcome_fields)


def _check_claim(claim: Claim, observed_value: float | None, is_math_check: bool) -> CheckedClaim:
    return CheckedClaim(
        claim=str(claim),
        kind="math check" if is_math_check else "evidence",
        value=observed_value,
        at_least=claim.at_least,
        at_most=claim.at_most,
        holds=observed_value is not None and claim.is_within_bounds(observed_value),
    )


def _apply_interval(
    checked_claim: CheckedClaim, claim: Claim, mechanism: Mechanism
) -> CheckedClaim:
    """Return `checked_claim` decided by the interval of its value."""
    idea_bounds, baseline_bounds = (
        compute_median_bounds(
            [seed_measurements.get(claim.name) for seed_measurements in arm_measurements]
        )
        for arm_measurements in (mechanism.idea, mechanism.baseline)
    )
    corners = [
        claim.compute_observed_value({claim.name: idea_bound}, {claim.name: baseline_bound})
        for idea_bound in idea_bounds
        for baseline_bound in baseline_bounds
    ]
    low, high = min(corners), max(corners)
    may_divide_by_zero = claim.against == "ratio" and baseline_bounds[0] <= 0 <= baseline_bounds[1]
    if may_divide_by_zero or any(map(math.isnan, corners)):
        low, high = -math.inf, math.inf
    holds = None
    if claim.is_within_bounds(low) and claim.is_within_bounds(high):
        holds = True
    elif (claim.at_least is not None and high < claim.at_least) or (
        claim.at_most is not None and low > claim.at_most
    ):
        holds = False
    ci = to_finite_or_none(low), to_finite_or_none(high)
    return checked_claim.model_copy(update={"holds": holds, "ci": ci})


def _compute_medians(
    measurements_per_seed: Sequence[Mapping[str, float | None]],
) -> dict[str, float]:
    """Return the median over seeds of each measurement.

    A measurement that is missing for at least half of the seeds is omitted, so its claim fails.
    """
    medians = {}
    for measurement_name in dict.fromkeys(
        measurement_name
        for seed_measurements in measurements_per_seed
        for measurement_name in seed_measurements
    ):
        measured_values = [
            value
            for seed_measurements in measurements_per_seed
            if (value := seed_measurements.get(measurement_name)) is not None
        ]
        if 2 * len(measured_values) > len(measurements_per_seed):
            medians[measurement_name] = statistics.median(measured_values)
    return medians
