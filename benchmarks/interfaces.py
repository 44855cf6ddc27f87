"""Time each feature through each interface at scales 1 and 10, end to end on an empty store.

python benchmarks/interfaces.py [--only INTERFACE] [FEATURE_SUBSTRING…]
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from timing import STAGEBENCH, print_header, print_row, run_timed

BENCHMARKS_DIRECTORY = Path(__file__).absolute().parent
INTERFACES = ("cli", "python", "mlflow")
TRAINING_SCRIPT = """
import random, sys
lr, seed = float(sys.argv[1]), int(sys.argv[2])
print(f"val={(lr - 0.1) ** 2 + random.Random(seed).random()} test={random.Random(~seed).random()}")
"""
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
Command = Sequence[str | Path]


@dataclass(frozen=True)
class Case:
    """A stagebench command. `options` become keywords in Python, and -P values in MLflow."""

    subcommand: str
    operands: Sequence[str]
    options: Mapping[str, Any] = field(default_factory=dict)
    python_code: str | None = None
    """The Python code, if not `stagebench.SUBCOMMAND(…)`. Empty if there is no Python API."""

    def build_command(self, interface: str) -> Command | None:
        if interface == "cli":
            flags = (
                f"--{name.replace('_', '-')}={value}"
                for name, value in self._format_options().items()
            )
            arguments = [flag.removesuffix("=True") for flag in flags]
            return [*STAGEBENCH, self.subcommand, *self.operands, *arguments]
        if interface == "python":
            first_argument = (
                list(self.operands) if len(self.operands) > 1 else next(iter(self.operands), None)
            )
            default_code = f"sb.{self.subcommand}({first_argument!r}, **{dict(self.options)!r})"
            python_code = default_code if self.python_code is None else self.python_code
            return (
                [sys.executable, "-c", f"import stagebench as sb; {python_code}"]
                if python_code
                else None
            )
        if self.subcommand not in ("run", "ablate", "judge") or len(self.operands) > 1:
            return None
        mlflow_parameters = {
            "study" if self.subcommand == "judge" else "idea": self.operands[0],
            **self._format_options(),
        }
        entry_point = "main" if self.subcommand == "run" else self.subcommand
        mlflow_command: Command = [
            "mlflow",
            "run",
            BENCHMARKS_DIRECTORY.parent,
            "--env-manager=local",
            f"--entry-point={entry_point}",
        ]
        return [
            *mlflow_command,
            *(f"-P{name}={value}" for name, value in mlflow_parameters.items()),
        ]

    def _format_options(self) -> dict[str, Any]:
        """Return the options with `space` as text. No case has more than one hyperparameter."""
        options = dict(self.options)
        for hyperparameter_name, hyperparameter_values in options.pop("space", {}).items():
            options["space"] = f"{hyperparameter_name}={','.join(map(str, hyperparameter_values))}"
        return options


def make_study_factory(
    idea_names: str, subcommand: str = "run", **options: Any
) -> Callable[[Path, int], Case]:
    """Return a case factory for a small CNN, whose step count is proportional to the scale."""
    track_path = str(BENCHMARKS_DIRECTORY / "user_models.py")
    base_options = {"track": track_path, "space": {"kind": ["image"]}, "preset": "quick"}
    return lambda _, scale: Case(
        subcommand, idea_names.split(), base_options | {"steps": 15 * scale} | options
    )


def prepare_table_case(directory: Path, scale: int) -> Case:
    table_values = np.random.default_rng(0).normal(size=(10_000 * scale, 50))
    table_values[:, 0] += table_values[:, 1] * table_values[:, 2]
    header_line = ",".join(f"c{index}" for index in range(50))
    np.savetxt(
        path := directory / "table.csv", table_values, "%.6g", ",", header=header_line, comments=""
    )
    return Case("run", ["weight_ema"], {"track": str(path), "target": "c0", "preset": "quick"})


def prepare_text_case(directory: Path, scale: int) -> Case:
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(500)]
    lines = (" ".join(rng.choices(words, k=10)) for _ in range(16_000 * scale))
    (path := directory / "text.txt").write_text("\n".join(lines))
    return Case("run", ["swiglu"], {"track": str(path), "preset": "quick"})


def prepare_script_case(directory: Path, scale: int, **options: Any) -> Case:
    (directory / "train.py").write_text(TRAINING_SCRIPT)
    score_options = {
        "validation": "val",
        "test": "test",
        "better": "lower",
        "space": {"lr": [0.1, 1.0]},
    }
    command_options = {"command": "python train.py {lr} {seed}", "seeds": 8 * scale}
    return Case("versus", [], command_options | score_options | options)


def prepare_revision_case(directory: Path, scale: int) -> Case:
    case = prepare_script_case(directory, scale, git="HEAD")
    (directory / ".gitignore").write_text("mlflow.db*\nmlruns/\n")
    git_command = ["git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git_command, *arguments], cwd=directory, check=True, capture_output=True)
    (directory / "train.py").write_text(TRAINING_SCRIPT.replace("~seed", "~seed * 2"))
    return case


def prepare_scores_case(directory: Path, scale: int) -> Case:
    pair_count = 1000 * scale
    score_table = np.c_[
        np.arange(pair_count), np.random.default_rng(0).normal(size=(pair_count, 2))
    ]
    np.savetxt(directory / "scores.csv", score_table, "%g", ",", header="seed,a,b", comments="")
    python_code = (
        "import pandas; t = pandas.read_csv('scores.csv'); sb.compare(t.a, t.b, better='lower')"
    )
    return Case(
        "compare", ["scores.csv"], {"baseline": "a", "idea": "b", "better": "lower"}, python_code
    )


def make_post_study_factory(case: Case) -> Callable[[Path, int], Case]:
    """Return a factory that first runs a study, with a pair count proportional to the scale."""

    def prepare_case(directory: Path, scale: int) -> Case:
        if not (directory / "mlflow.db").exists():
            study_case = make_study_factory("weight_ema", seeds=8 * scale)(directory, 1)
            run_timed(study_case.build_command("cli") or (), directory)
        return case

    return prepare_case


CASE_FACTORY_BY_FEATURE: dict[str, Callable[[Path, int], Case]] = {
    "One idea": make_study_factory("weight_ema"),
    "`--engine plain`": make_study_factory("weight_ema", engine="plain"),
    "Three ideas": make_study_factory("weight_ema lr_decay placebo"),
    "`--on`": make_study_factory("weight_ema", on="lr_decay"),
    "`ablate a+b`": make_study_factory("weight_ema+lr_decay", "ablate"),
    "A ladder of two": make_study_factory("weight_ema", across="hidden=8,16"),
    "A suite of two": make_study_factory("weight_ema", track="digits,diabetes", space={}),
    "`--match flops`": make_study_factory("conv_net", track="mnist1d", space={}, match="flops"),
    "A table of 10,000 rows": prepare_table_case,
    "A text of 1 MB": prepare_text_case,
    "`versus`, 8 pairs": prepare_script_case,
    "`versus --git`, 8 pairs": prepare_revision_case,
    "`compare`, 1,000 pairs": prepare_scores_case,
    "`judge`, 8 pairs": make_post_study_factory(Case("judge", ["weight_ema"])),
    "`reproduce`": make_post_study_factory(Case("reproduce", ["weight_ema"])),
    "`report --paper`": make_post_study_factory(
        Case("report", [], {"paper": True, "output": "p.tex"}, "")
    ),
    "`export`": make_post_study_factory(Case("export", [], {}, "")),
}


def time_feature(case_factory: Callable[[Path, int], Case], interface: str, scale: int) -> str:
    with tempfile.TemporaryDirectory() as parent_directory:
        (directory := Path(parent_directory, "work")).mkdir()
        command = case_factory(directory, scale).build_command(interface)
        return f"{run_timed(command, directory).seconds:.1f}" if command else "–"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("substrings", nargs="*")
    parser.add_argument("--only", choices=INTERFACES)
    arguments = parser.parse_args()
    interfaces = [arguments.only] if arguments.only else INTERFACES
    print_header("Feature", *interfaces)
    for feature_name, case_factory in CASE_FACTORY_BY_FEATURE.items():
        if not arguments.substrings or any(
            substring in feature_name for substring in arguments.substrings
        ):
            cells = (
                "; ".join(time_feature(case_factory, interface, scale) for scale in (1, 10))
                for interface in interfaces
            )
            print_row(feature_name, *cells)


if __name__ == "__main__":
    main()
