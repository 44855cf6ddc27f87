"""Measure the wall time of a process and the memory of its process tree."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

STAGEBENCH = (sys.executable, "-m", "stagebench")
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)


@dataclass(frozen=True)
class TimedRun:
    seconds: float
    megabytes: float
    """The peak of the summed resident sizes, which counts shared pages once per process."""
    output: str


def run_timed(command: Sequence[str | Path], directory: str | Path) -> TimedRun:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        peak_bytes = 0
        process = subprocess.Popen(command, cwd=directory, stdout=stdout, stderr=stderr)
        root_process = psutil.Process(process.pid)
        poll_count = 0
        while process.poll() is None:
            if poll_count % 25 == 0:
                with suppress(psutil.NoSuchProcess):
                    process_tree = [root_process, *root_process.children(recursive=True)]
                    peak_bytes = max(
                        peak_bytes,
                        sum(tree_process.memory_info().rss for tree_process in process_tree),
                    )
            poll_count += 1
            time.sleep(0.01)
        elapsed_seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            sys.exit(f"{command} failed with exit code {process.returncode}:\n{stderr.read()}")
        return TimedRun(elapsed_seconds, peak_bytes / 2**20, stdout.read())


def print_row(*cells: object) -> None:
    """Print `cells` as one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))
