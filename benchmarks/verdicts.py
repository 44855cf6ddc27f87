"""Time each bundled idea's study with default options, end to end on an empty store.

python benchmarks/verdicts.py [--keep DIRECTORY] [IDEA…]
"""

import argparse
import json
import tempfile
from pathlib import Path

from stagebench.idea.sources import find_known_ideas
from timing import STAGEBENCH, print_header, print_row, run_timed


def time_idea(idea_name: str, directory: Path) -> None:
    directory.mkdir(parents=True)
    timed_run = run_timed([*STAGEBENCH, "run", idea_name, "--json"], directory)
    report = json.loads(timed_run.output)
    pair_and_training_counts = report["metrics"]["n_pairs"], report["cost"]["trained"]
    verdict = report["practical_verdict"]
    print_row(
        f"`{idea_name}`",
        verdict,
        *(f"{count:,}" for count in pair_and_training_counts),
        f"{timed_run.seconds:.0f} s",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ideas", nargs="*")
    parser.add_argument("--keep", type=Path, help="directory in which to keep the stores")
    arguments = parser.parse_args()
    print_header("Idea", "Verdict", "Pairs", "Trainings", "Time")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for idea_name in arguments.ideas or find_known_ideas():
            time_idea(idea_name, Path(arguments.keep or temporary_directory, idea_name))


if __name__ == "__main__":
    main()
