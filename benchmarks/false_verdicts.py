"""Count the verdicts of end-to-end studies of null-effect ideas.

python benchmarks/false_verdicts.py rates|decays|tables|placebo [COUNT]
"""

import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import stagebench as sb
from stagebench.records import formatting
from timing import print_header, print_row

MAX_SEEDS = 32
"""On simulated data, a null effect needs about 1,000 pairs for a verdict of negligible."""
SCALED_DECAY_IDEA = """
import torch
from stagebench import Idea, Splits, Track

class Overfitting(Track):
    simulated = True
    space = {"lr": 0.02, "weight_decay": [0.03, 0.3, 3.0, 30.0], "hidden": 32, "epochs": 60}

    def data(self, config):
        weights = torch.randn(10)
        inputs = [torch.randn(row_count, 10) for row_count in (64, 1000, 1000)]
        return Splits(*((x, x @ weights + 2 * torch.randn(len(x))) for x in inputs))

    def optimizer(self, model, config):
        return torch.optim.AdamW(model.parameters(), config.lr, weight_decay=config.weight_decay)

class ScaledDecay(Idea):
    track, space = Overfitting, {"factor": 1.0}

    def optimizer(self, model, config):
        weight_decay = config.factor * config.weight_decay
        return torch.optim.AdamW(model.parameters(), config.lr, weight_decay=weight_decay)
"""
COLUMNS_IDEA_TEMPLATE = """
import torch
from stagebench import Idea, Splits, Track

class Table(Track):
    def data(self, config):
        x = torch.randn(800, 7, generator=torch.Generator().manual_seed({table}))
        return Splits.at_random((x[:, :6], x[:, :6].sum(1) + x[:, 6]))

class FirstColumns(Idea):
    columns = [1.0, 1, 1, 0, 0, 0]

    def build(self, task, config):
        model, column_mask = super().build(task, config), torch.tensor(self.columns)
        model.register_forward_pre_hook(lambda _, inputs: inputs[0] * column_mask)
        return model

class LastColumns(FirstColumns):
    track, baseline, columns = Table, FirstColumns, [0.0, 0, 0, 1, 1, 1]
"""


def run_learning_rate_studies(
    directory: Path, study_count: int = 20
) -> Iterator[tuple[object, sb.Study]]:
    """Yield studies of ideas that only scale the learning rate."""
    for factor in np.geomspace(0.5, 2, study_count).round(3).tolist():
        space = {"factor": factor}
        yield factor, _run_study("scaled_rate", directory, space=space, max_seeds=MAX_SEEDS)


def run_weight_decay_studies(
    directory: Path, study_count: int = 20
) -> Iterator[tuple[object, sb.Study]]:
    """Yield studies of ideas that only scale the weight decay, which is listed by decades."""
    idea_path = directory / "scaled_decay.py"
    idea_path.write_text(SCALED_DECAY_IDEA)
    for factor in np.geomspace(0.3, 3.3, study_count).round(3).tolist():
        space = {"factor": factor}
        yield factor, _run_study(idea_path, directory, space=space, max_seeds=MAX_SEEDS)


def run_table_studies(directory: Path, study_count: int = 40) -> Iterator[tuple[object, sb.Study]]:
    """Yield a study per fixed table, whose arms read different, equally informative columns."""
    for table_seed in range(study_count):
        idea_path = directory / f"table_{table_seed}.py"
        idea_path.write_text(COLUMNS_IDEA_TEMPLATE.format(table=table_seed))
        yield table_seed, _run_study(idea_path, directory)


def run_placebo_studies(
    directory: Path, study_count: int = 40
) -> Iterator[tuple[object, sb.Study]]:
    """Yield studies of the baseline against itself, each on new seeds."""
    for replicate in range(study_count):
        yield replicate, _run_study("placebo", directory, replicate=True, max_seeds=MAX_SEEDS)


def _run_study(idea: str | Path, directory: Path, **options: Any) -> sb.Study:
    return sb.run(idea, tracking_uri=directory / "mlflow.db", quiet=True, **options)


def main(experiment_name: str, *count_arguments: str) -> None:
    run_studies = {
        "rates": run_learning_rate_studies,
        "decays": run_weight_decay_studies,
        "tables": run_table_studies,
        "placebo": run_placebo_studies,
    }[experiment_name]
    verdict_counts: Counter[str] = Counter()
    print_header("Case", "Verdict", "Effect", "Interval", "Pairs")
    with tempfile.TemporaryDirectory() as directory:
        for case_label, study in run_studies(Path(directory), *map(int, count_arguments)):
            comparison = study.comparison
            verdict_counts[comparison.practical_verdict] += 1
            effect_text, interval_text = (
                formatting.format_effect(comparison),
                formatting.format_interval(comparison),
            )
            print_row(
                case_label,
                comparison.practical_verdict,
                effect_text,
                interval_text,
                comparison.n_pairs,
            )
    print(dict(verdict_counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
