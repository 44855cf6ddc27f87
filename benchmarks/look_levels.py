"""The joint level of the sequential looks: how often any of them is significant with no effect.

python benchmarks/look_levels.py [REPLICATES]

The differences are normal, and a t-test stands in for the sign-flip test, which is no less strict.
"""

import math
import sys
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from stagebench.records.plan import EARLY_LOOKS, SEQUENTIAL_LOOKS, Look
from timing import print_header, print_row


def estimate_joint_level(looks: Sequence[Look], replicate_count: int) -> float:
    """Return the share of replicates with a significant look, from sufficient statistics."""
    rng = np.random.default_rng(0)
    sums, square_sums = np.zeros((2, replicate_count))
    is_significant, previous_pair_count = np.zeros(replicate_count, bool), 0
    for look in looks:
        added_count = look.pairs - previous_pair_count
        added_sums = math.sqrt(added_count) * rng.standard_normal(replicate_count)
        sums += added_sums
        square_sums += added_sums**2 / added_count + rng.gamma((added_count - 1) / 2, 2, len(sums))
        variances = (square_sums - sums**2 / look.pairs) / (look.pairs - 1)
        t_statistics = np.abs(sums) / np.sqrt(look.pairs * variances)
        is_significant |= t_statistics > stdtrit(look.pairs - 1, 1 - look.alpha / 2)
        previous_pair_count = look.pairs
    return float(is_significant.mean())


def main(replicate_count: str = "1000000") -> None:
    print_header("First look", "Joint level")
    all_looks = (*EARLY_LOOKS, *SEQUENTIAL_LOOKS)
    for first_pair_count in (3, 8, 64):
        looks = [look for look in all_looks if look.pairs >= first_pair_count]
        print_row(first_pair_count, f"{estimate_joint_level(looks, int(replicate_count)):.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
