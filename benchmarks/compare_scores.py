"""Compare the working tree's per-seed scores with another commit's, bit for bit.

python benchmarks/compare_scores.py COMMIT ["ARGUMENTS OF stagebench run"…]

Each study runs on an empty store, once with each version and in this Python environment. The
default studies are `realnvp`'s reference preset under both engines, and its default preset.
Exits with 1 if any training, score or verdict differs.
"""

import json
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from timing import STAGEBENCH, print_header, print_row, run_timed

ROOT = Path(__file__).absolute().parents[1]
DEFAULT_STUDIES = (
    "realnvp --preset reference",
    "realnvp --preset reference --engine plain",
    "realnvp",
)
# Each version reads its own store, using only the public API.
PRINT_SCORES_SCRIPT = """
import json, sys, stagebench
assert stagebench.__file__.startswith(sys.argv[1]), stagebench.__file__
scores = {}
for row in stagebench.Registry().trainings().to_dict("records"):
    name = json.dumps([row[key] for key in ("idea", "phase", "config", "seed")], sort_keys=True)
    prefix = "validation_" if row["phase"] == "tune" else "test_"
    scores[name] = {key: repr(value) for key, value in row.items() if key.startswith(prefix)}
print(json.dumps(scores))
"""


@dataclass(frozen=True)
class StudyOutcome:
    practical_verdict: str
    scores: dict[str, Any]
    """The scores, keyed by arm name, phase, config and seed."""
    seconds: float


def run_study(source_directory: Path, arguments: str) -> StudyOutcome:
    """Run `stagebench run ARGUMENTS` with the package in `source_directory`."""
    env_prefix = "env", f"PYTHONPATH={source_directory}"
    with tempfile.TemporaryDirectory() as directory:
        timed_run = run_timed(
            [*env_prefix, *STAGEBENCH, "run", *shlex.split(arguments), "--json"], directory
        )
        reader_command = [
            *env_prefix,
            sys.executable,
            "-c",
            PRINT_SCORES_SCRIPT,
            str(source_directory),
        ]
        scores = json.loads(run_timed(reader_command, directory).output)
    return StudyOutcome(
        json.loads(timed_run.output)["practical_verdict"], scores, timed_run.seconds
    )


def count_differences(expected_outcome: StudyOutcome, actual_outcome: StudyOutcome) -> int:
    """Return the number of trainings that only one study has, or whose scores differ."""
    training_keys = expected_outcome.scores.keys() | actual_outcome.scores.keys()
    return sum(
        expected_outcome.scores.get(key) != actual_outcome.scores.get(key) for key in training_keys
    )


def export_commit(commit: str, directory: Path) -> None:
    archive_process = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE)
    if archive_process.returncode:
        sys.exit(archive_process.returncode)
    subprocess.run(["tar", "-x", "-C", directory], input=archive_process.stdout, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", directory / "stagebench"], check=True)


def main(commit: str, *study_arguments: str) -> int:
    are_all_equal = True
    with tempfile.TemporaryDirectory() as directory:
        export_commit(commit, Path(directory))
        print_header(
            "Study", "Trainings", "Differing", "Verdicts", f"Seconds: {commit}; working tree"
        )
        for arguments in study_arguments or DEFAULT_STUDIES:
            expected_outcome, actual_outcome = (
                run_study(source_directory, arguments)
                for source_directory in (Path(directory), ROOT)
            )
            difference_count = count_differences(expected_outcome, actual_outcome)
            verdicts = dict.fromkeys(
                [expected_outcome.practical_verdict, actual_outcome.practical_verdict]
            )
            are_all_equal &= difference_count == 0 and len(verdicts) == 1
            seconds_text = f"{expected_outcome.seconds:.1f}; {actual_outcome.seconds:.1f}"
            print_row(
                arguments,
                len(expected_outcome.scores),
                difference_count,
                "; ".join(verdicts),
                seconds_text,
            )
    return int(not are_all_equal)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
