"""Measure one study's write throughput and memory growth, with a zero-cost trainer.

python benchmarks/writer.py [PAIRS] [URI OF A SERVER]
"""

import random
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil

import stagebench as sb
from timing import print_header, print_row


def sample_random_score(config: Any, seed: int) -> tuple[float, float]:
    return 0, random.random()


def time_study(pair_count: int, tracking_uri: str | Path) -> tuple[float, float, float]:
    """Run a study, and return its wall seconds and this process's CPU seconds and peak MB."""
    stop_event = threading.Event()
    rss_samples = [0]

    def sample_memory() -> None:
        while not stop_event.wait(0.1):
            rss_samples.append(psutil.Process().memory_info().rss)

    threading.Thread(target=sample_memory).start()
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    try:
        sb.versus(
            sample_random_score,
            sample_random_score,
            better="lower",
            seeds=pair_count,
            replicate=True,
            tracking_uri=tracking_uri,
            quiet=True,
        )
    finally:
        stop_event.set()
    return (
        time.perf_counter() - wall_start,
        time.process_time() - cpu_start,
        max(rss_samples) / 2**20,
    )


def main(pair_count: str = "1024", server_uri: str = "") -> None:
    print_header(
        "Trainings", "Time", "Marginal time", "Marginal CPU time", "Memory", "Size per training"
    )
    with tempfile.TemporaryDirectory() as directory:
        tracking_uri = server_uri or Path(directory, "mlflow.db")
        training_count = 2 * int(pair_count)
        time_study(2, tracking_uri)
        *small_times, small_megabytes = time_study(32, tracking_uri)
        print_row(64, f"{small_times[0]:.1f} s", "", "", f"{small_megabytes:,.0f} MB", "")
        initial_bytes = _get_disk_usage(directory)
        *large_times, large_megabytes = time_study(training_count // 2, tracking_uri)
        marginal_times = [
            f"{1000 * (large_seconds - small_seconds) / (training_count - 64):.1f} ms"
            for small_seconds, large_seconds in zip(small_times, large_times, strict=True)
        ]
        size_text = (
            ""
            if server_uri
            else f"{(_get_disk_usage(directory) - initial_bytes) / training_count / 1000:.1f} KB"
        )
        print_row(
            f"{training_count:,}",
            f"{large_times[0]:.1f} s",
            *marginal_times,
            f"{large_megabytes:,.0f} MB",
            size_text,
        )


def _get_disk_usage(directory: str) -> int:
    return sum(512 * path.stat().st_blocks for path in Path(directory).rglob("*"))


if __name__ == "__main__":
    main(*sys.argv[1:])
