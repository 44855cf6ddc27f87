"""False discovery rate control."""

from collections.abc import Sequence

import numpy as np

from stagebench.errors import BadInput


def q_values(p_values: Sequence[float]) -> list[float]:
    """Return the Benjamini–Hochberg q-value for each of `p_values`.

    Among the studies with q ≤ 0.05, the expected fraction of false discoveries is at most 5%.
    """
    p_array = np.asarray(p_values, dtype=float)
    if not ((p_array >= 0) & (p_array <= 1)).all():
        raise BadInput(f"p_values must all be in the range [0, 1], got {p_array}")
    if len(p_array) < 2:
        return p_array.tolist()
    # Imported lazily: importing scipy.stats takes longer than building a small study's report.
    from scipy.stats import false_discovery_control

    return false_discovery_control(p_array).tolist()
