"""Rank the ideas on the `dynamics` (pendulum) track, compare the best two, and estimate the seed
count required to detect a 10% improvement.
"""

from typing import Any

import stagebench as sb

registry = sb.Registry()
study_filters: dict[str, Any] = {"track": "dynamics", "baseline": "baseline", "imported": False}
modal_settings = registry.studies(**study_filters).settings.mode()[0]
ranking = sb.meta.rank(registry.studies(settings=modal_settings, **study_filters))
print(f"With {modal_settings}:")
print(ranking[["rank", "idea", "verdict", "effect_pct"]].to_string(index=False))

pairs = registry.pairs(settings=modal_settings, **study_filters)
best_idea, second_idea = ranking.idea.unique()[:2]
comparison = sb.meta.head_to_head(pairs, second_idea, best_idea)
print(
    f"\n{best_idea} against {second_idea}: "
    f"{comparison.effect_pct:+.0f}%, p = {comparison.p_value:.2g}"
)
print(f"Pairs required to detect a 10% change: {sb.meta.plan_seeds(pairs, 0.10)}")
