"""Analyses of the per-study results that `Registry.studies()` returns."""

import pandas as pd

from stagebench.meta.comparable import COMPARABILITY_COLUMNS, require_equal_columns
from stagebench.stats.discoveries import q_values


def with_q_values(studies: pd.DataFrame) -> pd.DataFrame:
    """Return `studies` with a `q_value` column. Pass all studies, and filter the result."""
    unique_studies = studies.drop_duplicates("evidence")
    q_value_by_evidence = dict(
        zip(unique_studies.evidence, q_values(unique_studies.p_value), strict=True)
    )
    return studies.assign(q_value=studies.evidence.map(q_value_by_evidence))


def rank(studies: pd.DataFrame) -> pd.DataFrame:
    """Sort comparable `studies` from best to worst by the pessimistic bound of the interval."""
    require_equal_columns(studies, *COMPARABILITY_COLUMNS, "baseline", "on")
    studies = studies.drop_duplicates("evidence")
    lower_is_better = studies.better.iloc[0] == "lower"
    ranked_studies = studies.sort_values(
        ["ci_high" if lower_is_better else "ci_low", "effect"], ascending=lower_is_better
    )
    return ranked_studies.assign(rank=range(1, len(ranked_studies) + 1))


def mechanism_table(studies: pd.DataFrame) -> pd.DataFrame:
    """Return a contingency table of study counts by mechanism result and verdict."""
    unique_studies = studies.drop_duplicates("evidence")
    return pd.crosstab(unique_studies.mechanism, unique_studies.verdict)
