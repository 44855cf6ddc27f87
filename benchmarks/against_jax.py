"""Time studies against `jax_peer.py`, end to end on an empty store. Requires the `jax` extra.

python benchmarks/against_jax.py [REPEATS] [SEEDS…]
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from timing import STAGEBENCH, print_header, print_row, run_timed

PEER_SCRIPT = Path(__file__).absolute().with_name("jax_peer.py")


def main(repeat_count: str = "3", *seed_counts: str) -> None:
    print_header("Seeds", "Trainings", "stagebench", "JAX", "Ratio", "Memory")
    for seed_count in seed_counts or ("8", "512"):
        stagebench_runs, peer_runs = [], []
        for _ in range(int(repeat_count)):
            with tempfile.TemporaryDirectory() as directory:
                arguments = (
                    "run",
                    "realnvp",
                    "--preset=reference",
                    f"--seeds={seed_count}",
                    "--json",
                )
                stagebench_runs.append(run_timed([*STAGEBENCH, *arguments], directory))
                peer_runs.append(run_timed([sys.executable, PEER_SCRIPT, seed_count], directory))
        training_count = json.loads(stagebench_runs[0].output)["cost"]["trained"]
        peer_training_count = int(peer_runs[0].output)
        stagebench_seconds, peer_seconds = (
            statistics.median(timed_run.seconds for timed_run in timed_runs)
            for timed_runs in (stagebench_runs, peer_runs)
        )
        timing_cells = (
            f"{stagebench_seconds:.1f} s",
            f"{peer_seconds:.1f} s",
            f"{peer_seconds / stagebench_seconds:.2f}x",
        )
        print_row(
            seed_count,
            f"{training_count:,}, the peer {peer_training_count:,}",
            *timing_cells,
            f"{stagebench_runs[0].megabytes:,.0f} MB",
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
