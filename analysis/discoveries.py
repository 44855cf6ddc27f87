"""List the studies with q ≤ 0.05, and tabulate verdicts by whether the mechanism claims hold."""

import stagebench as sb

studies = sb.meta.with_q_values(sb.Registry().studies())
discoveries = studies[studies.q_value <= 0.05].sort_values("q_value")
print(f"{len(discoveries)} of {len(studies)} studies have q ≤ 0.05:")
print(discoveries[["idea", "track", "verdict", "effect_pct", "q_value"]].to_string(index=False))
print()
print(sb.meta.mechanism_table(studies))
