import numpy as np
import pytest

from stagebench import Claim
from stagebench.records.log import Mechanism
from stagebench.reporting.claims import build_mechanism_signature


def check_claim(claim, idea_values, baseline_values=()):
    mechanism = Mechanism(
        idea=[{claim.name: value} for value in idea_values],
        baseline=[{claim.name: value} for value in baseline_values],
    )
    return build_mechanism_signature([claim], mechanism, with_intervals=True)


@pytest.mark.parametrize(
    ("claim", "idea_values", "baseline_values", "expected"),
    [
        (Claim("gap", at_least=2), range(1, 9), (), True),
        (Claim("gap", at_least=3), range(1, 9), (), None),
        (Claim("gap", at_least=7.5), range(1, 9), (), False),
        (Claim("gap", at_least=0), range(1, 5), (), None),
        (Claim("gap", at_most=0.5, against="ratio"), range(1, 9), range(20, 28), True),
        (Claim("gap", at_most=0.5, against="ratio"), range(1, 9), range(-3, 5), None),
        (Claim("gap", at_most=-1, against="difference"), range(20, 28), range(1, 9), False),
        (Claim("gap", at_most=-1, against="difference"), range(1, 4), range(20, 23), None),
    ],
)
def test_claim_is_decided_by_its_interval(claim, idea_values, baseline_values, expected):
    signature = check_claim(claim, idea_values, baseline_values)
    assert signature.claims[0].holds is signature.confirmed is expected


def test_claim_that_is_false_by_quarter_sd_rarely_holds():
    samples = np.random.default_rng(0).normal(size=(500, 8))
    signatures = [check_claim(Claim("gap", at_least=0.25), values) for values in samples]
    assert sum(signature.confirmed is True for signature in signatures) <= 0.05 * len(samples)
