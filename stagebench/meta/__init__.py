"""Meta-analysis of studies, on the data frames that `Registry` returns."""

from stagebench.meta.seeds import AcrossTracks, across_tracks, head_to_head, plan_seeds
from stagebench.meta.verdicts import mechanism_table, rank, with_q_values
from stagebench.stats.discoveries import q_values
from stagebench.stats.pooling import Pooled, pool

__all__ = [
    "AcrossTracks",
    "Pooled",
    "across_tracks",
    "head_to_head",
    "mechanism_table",
    "plan_seeds",
    "pool",
    "q_values",
    "rank",
    "with_q_values",
]
