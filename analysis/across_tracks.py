"""Pool the effect of weight averaging across three tracks, and print its heterogeneity.

python analysis/across_tracks.py [PRESET]
"""

import math
import sys

import stagebench as sb

preset = sys.argv[1] if len(sys.argv) > 1 else "default"
for track in ("dynamics", "diabetes", "co2"):
    sb.run("weight_ema", track=track, preset=preset)

meta_analysis = sb.meta.across_tracks(
    sb.Registry().pairs(idea="weight_ema", preset=preset, metric="mse")
)
relative_change, lower_bound, upper_bound = (
    math.expm1(log_ratio) for log_ratio in (meta_analysis.pooled.estimate, *meta_analysis.pooled.ci)
)
print(meta_analysis.tracks)
print(
    f"Pooled change in MSE: {relative_change:+.0%} "
    f"(95% CI {lower_bound:+.0%} to {upper_bound:+.0%})"
)
print(f"Heterogeneity: I² = {meta_analysis.pooled.i2:.0%}", *meta_analysis.notes, sep="\n")
