"""Load a study's trained models. This executes the idea's source code stored in the study."""

import math
import warnings
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from safetensors.torch import load

from stagebench.backends.torch.jobs import WORKER_ENVIRONMENT, DeclareJob, PreflightJob, TrainJob
from stagebench.backends.torch.setup import Request
from stagebench.errors import BadInput, JitUnsupportedError, make_unknown_name_error
from stagebench.execution.local import LocalExecutor
from stagebench.idea import weights
from stagebench.idea.loader import LoadedIdea
from stagebench.records.base import ARMS, Arm
from stagebench.records.plan import Plan
from stagebench.records.source_code import SourceCode, Table
from stagebench.records.training import WEIGHTS_FILE_NAME, Result, Spec
from stagebench.storage import migrations, studies, trainings
from stagebench.storage.studies import Study
from stagebench.tables.rereading import reload_track_data


def load_trained_model(study: Study, arm: Arm, seed: int | None) -> Any:
    if not study.has_artifact(studies.SOURCE_CODE):
        raise BadInput(f"study {study.id} has no models: the study was not trained by stagebench")
    if arm not in ARMS:
        raise make_unknown_name_error("arm", arm, ARMS)
    plan, report = study.read_record(studies.PLAN, Plan), study.record
    seed = report.notes.seeds[0] if seed is None else seed
    spec = plan.create_spec(arm, "confirm", report.bench_report.get_config(arm), seed)
    runs = trainings.search_finished_runs(
        study.store, trainings.build_study_filter(study.id), f"tags.key = '{spec.key}'"
    )
    training = next(map(trainings.Training.from_run, runs), None)
    if training is None:
        raise BadInput(f"study {study.id} has no training of the {arm} at seed {seed}")
    source_code = study.read_record(studies.SOURCE_CODE, SourceCode)
    weight_bytes = trainings.read_weights(study.store, training)
    if (
        weight_bytes
        and isinstance(source_code.track, Table)
        and migrations.is_format_1(study.run.data.tags)
    ):
        dimension_sizes = {
            dimension_size
            for tensor in load(weight_bytes).values()
            for dimension_size in tensor.shape
        }
        candidate_tables = migrations.generate_format_1_tables(
            source_code.track, plan, dimension_sizes
        )
        return _build_first_compatible_model(source_code, candidate_tables, spec, weight_bytes)
    source_code = reload_track_data(source_code)
    weight_bytes = weight_bytes or _retrain_weights(
        source_code, plan, spec, training.result.scores[plan.metric.name]
    )
    return _build_model(source_code, spec, weight_bytes)


def _build_model(source_code: SourceCode, spec: Spec, weight_bytes: bytes) -> Any:
    loaded_idea = LoadedIdea(source_code)
    with loaded_idea.sandbox.activate_imports():
        model = loaded_idea.load().create_instance(spec.arm, spec.config, spec.seed).model
    weights.restore_weights(model, weight_bytes)
    return model


def _build_first_compatible_model(
    source_code: SourceCode, tables: Iterable[Table], spec: Spec, weight_bytes: bytes
) -> Any:
    for table in tables:
        with suppress(RuntimeError):  # the weight shapes do not match this table's model
            return _build_model(source_code.model_copy(update={"track": table}), spec, weight_bytes)
    raise BadInput(f"the weights of the {spec} do not match the shapes of any candidate model")


def _retrain_weights(source_code: SourceCode, plan: Plan, spec: Spec, stored_score: float) -> bytes:
    training_result = _train_in_worker(source_code, plan, replace(spec, metrics_only=False))
    new_score = training_result.scores[plan.metric.name]
    if math.isfinite(stored_score) and not math.isclose(new_score, stored_score, rel_tol=1e-3):
        warnings.warn(
            f"the {spec} was trained again because its weights were not stored. The new score is "
            f"{new_score:.4g}, expected {stored_score:.4g}: the processor, a library or "
            "an input has changed",
            stacklevel=4,
        )
    return training_result.files[WEIGHTS_FILE_NAME]


def _train_in_worker(source_code: SourceCode, plan: Plan, spec: Spec) -> Result:
    """Train `spec` on the CPU in a worker process, as the caller may later fork or use a GPU."""
    arm_plan = plan.get_arm_plan(spec.arm)
    was_compiled = arm_plan.engine is not None and arm_plan.engine.path == "compiled"
    engine_request = Request("auto" if was_compiled else "plain", "cpu")
    with closing(LocalExecutor(1, WORKER_ENVIRONMENT)) as executor:
        declaration = executor.submit(DeclareJob(source_code)).result()
        preflight_job = PreflightJob(
            declaration.code[spec.arm],
            arm_plan.space,
            declaration.costly_metric_names,
            engine_request,
        )
        training_setup = executor.submit(preflight_job).result()
        try:
            return executor.submit(TrainJob(training_setup, [spec])).result()[0]
        except JitUnsupportedError as error:
            return executor.submit(TrainJob(training_setup.to_eager(str(error)), [spec])).result()[
                0
            ]
