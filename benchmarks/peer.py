"""An optimized script without the engine: Optuna, a process per core, an MLflow run per training.

    python benchmarks/peer.py WORK.json PROCESSES

`study.py` writes WORK.json, which lists the trainings that stagebench ran. The peer uses the usual
optimizations: workers are forked after the imports, and results are logged in concurrent batches.
The peer computes no verdict, mechanism measurement or report.
"""

import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import optuna
import torch
import torch._dynamo  # preload, or torch.optim would import torch._dynamo in each worker
from mlflow import MlflowClient
from mlflow.entities import Metric, Param

import plain
from stagebench.idea.loader import LoadedIdea
from stagebench.records.source_code import SourceCode
from stagebench.records.training import WEIGHTS_FILE_NAME, Result

torch.set_num_threads(1)
WORKLOAD = json.loads(Path(sys.argv[1]).read_text())
LOADED_IDEA = LoadedIdea(SourceCode.model_validate(WORKLOAD["source_code"]))
with LOADED_IDEA.sandbox.activate_imports():
    LOADED_IDEA.load()


def run_training(spec: dict[str, Any]) -> Result:
    with LOADED_IDEA.sandbox.activate_imports():
        replica = LOADED_IDEA.create_instance(spec["arm"], spec["config"], spec["seed"])
        return plain.run_training(replica, spec["phase"], WORKLOAD["costly"][spec["phase"]])


def log_result(
    client: MlflowClient, experiment_id: str, spec: dict[str, Any], training_result: Result
) -> None:
    tags = {"arm": spec["arm"], "phase": spec["phase"]}
    run_id = client.create_run(experiment_id, tags=tags).info.run_id
    timestamp = int(time.time() * 1000)
    metrics = [Metric(name, value, timestamp, 0) for name, value in training_result.scores.items()]
    for name, curve in training_result.curves.items():
        metrics += [Metric(name, value, timestamp, step) for step, value in curve]
    params = {**spec["config"], "seed": spec["seed"]}
    client.log_batch(run_id, metrics, [Param(name, str(value)) for name, value in params.items()])
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, WEIGHTS_FILE_NAME).write_bytes(training_result.files[WEIGHTS_FILE_NAME])
        client.log_artifact(run_id, Path(directory, WEIGHTS_FILE_NAME))
    client.set_terminated(run_id)


def main(process_count: int) -> None:
    pool = multiprocessing.get_context("fork").Pool(process_count) if process_count > 1 else None
    client = MlflowClient("sqlite:///peer.db")
    experiment_id = client.create_experiment("peer")

    def run_trainings(specs: list[dict[str, Any]]) -> list[float]:
        training_results: Iterable[Result] = (
            pool.imap(run_training, specs) if pool else map(run_training, specs)
        )
        scores = []
        for spec, training_result in zip(specs, training_results, strict=True):
            log_result(client, experiment_id, spec, training_result)
            scores.append(training_result.scores[WORKLOAD["metric"][spec["phase"]]])
        return scores

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    tuning_specs = [spec for spec in WORKLOAD["specs"] if spec["phase"] == "tune"]
    scores_by_config: dict[tuple[str, str], list[float]] = {}
    for spec, score in zip(tuning_specs, run_trainings(tuning_specs), strict=True):
        scores_by_config.setdefault((spec["arm"], json.dumps(spec["config"])), []).append(score)
    optuna_studies = {arm: optuna.create_study() for arm in ("baseline", "idea")}
    for (arm, config), scores in scores_by_config.items():
        optuna_studies[arm].enqueue_trial(json.loads(config))
        optuna_studies[arm].tell(optuna_studies[arm].ask(), statistics.fmean(scores))
    print(
        json.dumps(
            run_trainings([spec for spec in WORKLOAD["specs"] if spec["phase"] == "confirm"])
        )
    )


if __name__ == "__main__":
    main(int(sys.argv[2]))
