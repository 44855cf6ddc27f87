"""Time studies against the peer script on the same trainings, end to end on an empty store.

python benchmarks/study.py [--repeats N] [--serial] [--width] [CASE…]
"""

import argparse
import json
import shlex
import statistics
import sys
import tempfile
from pathlib import Path

from stagebench import Registry
from stagebench.backends.torch import operations
from stagebench.execution.local import count_usable_cores
from stagebench.idea.sources import find_known_ideas
from stagebench.records.plan import Plan
from stagebench.records.source_code import SourceCode
from stagebench.storage import studies
from timing import STAGEBENCH, print_header, print_row, run_timed

BENCHMARKS_DIRECTORY = Path(__file__).absolute().parent
LEARNING_RATES = "0.001,0.0015,0.002,0.003,0.004,0.006,0.008,0.01,0.015,0.02,0.025,0.03"
USER_MODEL_ARGUMENTS = (
    f"placebo --track {shlex.quote(str(BENCHMARKS_DIRECTORY / 'user_models.py'))}"
)
CASES = {
    "reference": "realnvp --preset reference",
    "wide": f"realnvp --preset reference --space lr={LEARNING_RATES} --seeds 32",
    "plain": "realnvp --preset reference --engine plain",
    "default": "realnvp --max-seeds 32",
    **{
        architecture: f"{USER_MODEL_ARGUMENTS} --space kind={architecture} "
        "--space hidden=32 --max-seeds 32"
        for architecture in ("mlp", "lstm")
    },
}
HIDDEN_SIZES = {
    "mlp": (32, 128, 512, 1650),
    "lstm": (32, 104),
    "cnn": (16, 52),
    "attention": (16, 52),
}
HIDDEN_SIZES |= {"image": (8, 26), "normed": (32, 128)}
"""Each model's second size has about ten times the parameters. The last two MLP sizes are wider."""
WIDTH_CASES = {
    **{idea_name: f"{idea_name} --preset quick --epochs 20" for idea_name in find_known_ideas()},
    # Omit --epochs, since an epoch of the text track has hundreds of steps.
    **{
        idea_name: f"{idea_name} --preset quick"
        for idea_name in ("muon", "qk_norm", "rope", "swiglu")
    },
    **{
        f"weight_ema on {track}": f"weight_ema --preset quick --epochs 20 --track {track}"
        for track in ("mnist1d", "mnist1d_shuffled", "diabetes")
    },
    **{
        f"{idea_name} {hidden_size}": f"{idea_name} --preset quick --epochs 20 "
        f"--space hidden={hidden_size}"
        for idea_name, hidden_size in (("realnvp", 104), ("label_noise", 256))
    },
    **{
        f"{architecture} {hidden_size}": f"{USER_MODEL_ARGUMENTS} --preset quick "
        f"--space kind={architecture} "
        f"--space hidden={hidden_size} --epochs {2 if hidden_size > 1000 else 20}"
        for architecture, hidden_sizes in HIDDEN_SIZES.items()
        for hidden_size in hidden_sizes
    },
}


def write_workload(directory: Path) -> list[float]:
    """Write stagebench's trainings to work.json, and return the expected confirmation scores."""
    registry = Registry(directory / "mlflow.db")
    study = registry.study(registry.studies().index[0])
    plan, source_code = (
        study.read_record(studies.PLAN, Plan),
        study.read_record(studies.SOURCE_CODE, SourceCode),
    )
    trainings = registry.trainings()
    specs = [
        {
            "arm": training.arm,
            "phase": training.phase,
            "seed": training.seed,
            "config": training.config,
        }
        for training in trainings.itertuples()
    ]
    workload = {
        "source_code": source_code.model_dump(),
        "specs": specs,
        "costly": operations.build_declaration(source_code).costly_metric_names,
        "metric": {"tune": plan.tuning_objective.name, "confirm": plan.metric.name},
    }
    (directory / "work.json").write_text(json.dumps(workload))
    return list(trainings[trainings.phase == "confirm"][f"test_{plan.metric.name}"])


def time_case(case_name: str, arguments: str, repeat_count: int, process_counts: list[int]) -> None:
    stagebench_seconds, peak_megabytes, relative_errors = [], [], []
    peer_seconds: dict[int, list[float]] = {process_count: [] for process_count in process_counts}
    for _ in range(repeat_count):
        with tempfile.TemporaryDirectory() as directory:
            stagebench_run = run_timed(
                [*STAGEBENCH, "run", *shlex.split(arguments), "--json"], directory
            )
            stagebench_seconds.append(stagebench_run.seconds)
            peak_megabytes.append(stagebench_run.megabytes)
            expected_scores = write_workload(Path(directory))
            for process_count in process_counts:
                peer_run = run_timed(
                    [
                        sys.executable,
                        BENCHMARKS_DIRECTORY / "peer.py",
                        "work.json",
                        str(process_count),
                    ],
                    directory,
                )
                Path(directory, "peer.db").unlink()
                peer_seconds[process_count].append(peer_run.seconds)
                score_pairs = zip(json.loads(peer_run.output), expected_scores, strict=True)
                relative_errors += [
                    abs(peer_score - expected_score) / max(abs(expected_score), 1e-9)
                    for peer_score, expected_score in score_pairs
                ]
    median_seconds = statistics.median(stagebench_seconds)
    peer_medians = [statistics.median(durations) for durations in peer_seconds.values()]
    print_row(
        case_name,
        json.loads(stagebench_run.output)["cost"]["trained"],
        f"{median_seconds:.1f} s",
        *(f"{peer_median:.1f} s" for peer_median in peer_medians),
        f"{peer_medians[0] / median_seconds:.1f}x",
        f"{max(peak_megabytes):,.0f} MB",
        f"{statistics.median(relative_errors):.0e}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"{', '.join(CASES)}, or arguments of `run`")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--serial", action="store_true", help="also run the peer in one process")
    parser.add_argument("--width", action="store_true", help="every idea, and users' models")
    arguments = parser.parse_args()
    process_counts = [count_usable_cores(), *[1] * arguments.serial]
    peer_titles = [f"Peer, {process_count} at a time" for process_count in process_counts]
    print_header(
        "Study", "Trainings", "stagebench", *peer_titles, "Ratio", "Memory", "Median score gap"
    )
    for case_name in WIDTH_CASES if arguments.width else arguments.cases or CASES:
        time_case(
            case_name,
            (CASES | WIDTH_CASES).get(case_name, case_name),
            arguments.repeats,
            process_counts,
        )


if __name__ == "__main__":
    main()
