"""One MLflow run per training. Only runs with status `FINISHED` are ever read."""

import hashlib
import json
import math
import re
import time
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from mlflow.entities import Run, RunData

from stagebench.errors import warn_skipped_entry
from stagebench.records.base import compute_json_digest, to_finite_or_none
from stagebench.records.plan import Plan
from stagebench.records.report import Curves
from stagebench.records.training import WEIGHTS_FILE_NAME, Dependencies, Dependency, Result, Spec
from stagebench.storage import owners
from stagebench.storage.migrations import FORMAT_TAG
from stagebench.storage.store import OWNER_TAG, MetricPoint, Store

T = TypeVar("T")
CURVES = "curves.json"
"""A copy of the learning curves, because reading metric histories is slow in a large store."""
INPUTS, NO_INPUTS = "inputs.json", ""
SCORE_PREFIX = {"tune": "final_validation_", "confirm": "test_"}
STUDY_PREFIX, BLOCKS_PREFIX = "study.", "without_blocks."
STALE_PREFIX, NONDETERMINISTIC_TAG = "stale_on.", "nondeterministic"
"""The tags for revalidation results. Only the run that was repeated is tagged."""
_REQUIRED_TAGS = {FORMAT_TAG, "key", "code", "track", "idea", "arm", "phase", "diverged"}


@dataclass(frozen=True, slots=True)
class Training:
    """A finished run, reduced to the fields that a study needs, to limit memory use.

    A study may hold 10,000 instances.
    """

    run: Run
    """The run without its tags, params and metrics."""
    key: str
    result: Result
    """Only the scores, checksum and duration."""
    inputs: str
    """The digest of the training's dependencies."""
    weights_sha256: str | None
    roles: dict[str, str]
    """The training's role in each study that used it, by study id."""
    generation: str
    """An id shared by an arm's trainings that are known to have run under equal conditions."""
    marked_stale: bool
    marked_nondeterministic: bool

    @classmethod
    def from_run(cls, run: Run, result: Result | None = None) -> "Training":
        tags = run.data.tags
        jackknife_scores = {
            metric_name: array("d", json.loads(scores_json))
            for metric_name, scores_json in _select_by_prefix(tags, BLOCKS_PREFIX).items()
        }
        return cls(
            run=Run(run.info, RunData()),
            key=tags["key"],
            result=Result(
                result.scores if result else get_scores(run),
                without_blocks=jackknife_scores,
                checksum=tags.get("checksum", ""),
                seconds=((run.info.end_time or run.info.start_time) - run.info.start_time) / 1000,
            ),
            inputs=tags.get("inputs", NO_INPUTS),
            weights_sha256=tags.get("weights_sha256"),
            roles=get_roles(run),
            generation=tags.get("generation", ""),
            marked_stale=STALE_PREFIX + owners.get_machine_id() in tags,
            marked_nondeterministic=NONDETERMINISTIC_TAG in tags,
        )


def write_training(
    store: Store,
    plan: Plan,
    study_id: str,
    spec: Spec,
    result: Result,
    *,
    generation: str = "",
    with_inputs: bool = True,
) -> Training:
    """Store `result` as a finished run, and return its `Training`.

    `with_inputs=False` omits the dependency file, for use when another run has an identical file.
    """
    metric = plan.tuning_objective if spec.phase == "tune" else plan.metric
    tags = {
        "key": spec.key,
        "code": spec.code,
        "track": plan.track,
        "idea": plan.get_full_arm_name(spec.arm),
        "arm": spec.arm,
        "phase": spec.phase,
        "diverged": str(not math.isfinite(result.scores[metric.name])).lower(),
        STUDY_PREFIX + study_id: str(spec.role),
    }
    # Store `without_blocks` in tags, which a search returns. Artifacts need one download each.
    for metric_name, jackknife_scores in result.without_blocks.items():
        tags[BLOCKS_PREFIX + metric_name] = json.dumps(
            list(jackknife_scores), separators=(",", ":")
        )
    if WEIGHTS_FILE_NAME in result.files:
        tags["weights_sha256"] = hashlib.sha256(result.files[WEIGHTS_FILE_NAME]).hexdigest()
    artifacts = dict(result.files)
    if engine := plan.get_arm_plan(spec.arm).engine:
        engine_name = result.path or engine.path
        tags |= {"engine": engine_name, "engine_reason": engine.reason, "device": engine.device}
    tags |= {"generation": generation} | ({"checksum": result.checksum} if result.checksum else {})
    if result.dependencies:
        dependency_rows = serialize_dependencies(result.dependencies)
        tags["inputs"] = compute_json_digest(dependency_rows)
        if with_inputs:
            artifacts[INPUTS] = json.dumps(dependency_rows).encode()
    end_time_ms = int(time.time() * 1000)
    run = store.start_run(
        "trainings", format_run_name(plan, spec), tags, end_time_ms - round(1000 * result.seconds)
    )
    final_metrics = {
        re.sub(r"\W", "_", metric_name, flags=re.ASCII)[:200]: metric_value
        for metric_name, metric_value in result.extra_metrics.items()
    }
    final_metrics |= {
        SCORE_PREFIX[spec.phase] + metric_name: metric_value
        for metric_name, metric_value in result.scores.items()
    }
    metric_points: list[MetricPoint] = [
        (metric_name, metric_value, 0) for metric_name, metric_value in final_metrics.items()
    ]
    if not spec.metrics_only:
        for metric_name, curve in result.curves.items():
            metric_points += [(metric_name, metric_value, step) for step, metric_value in curve]
    # MLflow would store an infinity as the largest finite number.
    metric_points = [
        (metric_name, point_value if math.isfinite(point_value) else math.nan, step)
        for metric_name, point_value, step in metric_points
    ]
    store.log_batch(run, metric_points, {**spec.config, "seed": spec.seed})
    curves = {
        curve_name: [(step, to_finite_or_none(point_value)) for step, point_value in curve]
        for curve_name, curve in result.curves.items()
    }
    store.files.write_files(run, {**artifacts, CURVES: json.dumps(curves).encode()})
    store.client.set_terminated(run.info.run_id, end_time=end_time_ms)
    return Training.from_run(run, result)


def format_run_name(plan: Plan, spec: Spec) -> str:
    phase_label = "rival" if spec.rival else spec.phase
    lr_label = f" lr={spec.config['lr']}" if "lr" in spec.config else ""
    return (
        f"{plan.get_full_arm_name(spec.arm)}{lr_label} seed {spec.seed} "
        f"{phase_label} {spec.key[:6]}"
    )


def link_to_study(store: Store, training: Training, study_id: str, role: str) -> None:
    if training.roles.get(study_id) != role:
        run_id = training.run.info.run_id
        store.client.set_tag(run_id, STUDY_PREFIX + study_id, role, synchronous=True)
        training.roles[study_id] = role


def mark_stale(store: Store, training: Training) -> None:
    """Record that, on this machine, the generation of `training` no longer reproduces."""
    tag = STALE_PREFIX + owners.get_machine_id()
    store.client.set_tag(training.run.info.run_id, tag, "true", synchronous=True)


def mark_nondeterministic(store: Store, training: Training) -> None:
    store.client.set_tag(training.run.info.run_id, NONDETERMINISTIC_TAG, "true", synchronous=True)


def unlink_from_study(store: Store, training: Training, study_id: str) -> None:
    store.client.delete_tag(training.run.info.run_id, STUDY_PREFIX + study_id)


def get_roles(run: Run) -> dict[str, str]:
    return _select_by_prefix(run.data.tags, STUDY_PREFIX)


def format_role_column(study_id: str) -> str:
    return f"tags.`{STUDY_PREFIX}{study_id}`"


def build_study_filter(study_id: str) -> str:
    return f"{format_role_column(study_id)} LIKE '%'"


def search_by_study(store: Store, study_id: str) -> Iterator[Training]:
    return map(Training.from_run, search_finished_runs(store, build_study_filter(study_id)))


def search_finished_runs(store: Store, *conditions: str, writable: bool = False) -> Iterator[Run]:
    """Yield the finished training runs that match `conditions`.

    `writable` excludes other users' experiments, whose runs a study could not link to.
    """
    filter_string = " AND ".join(["attributes.status = 'FINISHED'", *conditions])
    for run in store.search_runs(
        store.experiments.get_ids("trainings", writable=writable), filter_string
    ):
        if run.data.tags.keys() >= _REQUIRED_TAGS:
            store.require_format(run.data.tags)
            yield run
        else:
            warn_skipped_entry(
                f"run {run.info.run_id} ({run.info.run_name}) is not a stagebench training"
            )


def search_by_code(store: Store, cache_key: str) -> list[Training]:
    """Return the finished trainings of `cache_key`. Keys may repeat if dependencies differ."""
    return [
        Training.from_run(run)
        for run in search_finished_runs(store, f"tags.code = '{cache_key}'", writable=True)
    ]


def search_by_other_owners(store: Store, since_ms: int) -> list[Training]:
    """Return the trainings that other processes have finished since `since_ms`.

    `OWNER_TAG` is filtered client-side, since a server-side tag filter slows with the run count.
    """
    current_owner = store.owner
    runs = search_finished_runs(store, f"attributes.end_time >= {since_ms}", writable=True)
    return [
        Training.from_run(run)
        for run in runs
        if run.data.tags.get(OWNER_TAG, current_owner) != current_owner
    ]


def serialize_dependencies(dependencies: Dependencies) -> list[tuple[str, str, str]]:
    return sorted(
        (dependency_kind, target, fingerprint)
        for (dependency_kind, target), fingerprint in dependencies.items()
    )


def read_dependencies(store: Store, trainings: Iterable[Training]) -> dict[str, Dependencies]:
    """Return the dependencies of `trainings` by digest, omitting missing or corrupt files."""
    dependencies_by_digest: dict[str, Dependencies] = {}
    for training in trainings:
        if training.inputs != NO_INPUTS and training.inputs not in dependencies_by_digest:
            with suppress(ValueError):
                dependency_rows = json.loads(store.files.read_file(training.run, INPUTS) or "")
                if compute_json_digest(dependency_rows) == training.inputs:
                    dependencies_by_digest[training.inputs] = {
                        Dependency(*row[:2]): row[2] for row in dependency_rows
                    }
    return dependencies_by_digest


def get_scores(run: Run) -> dict[str, float]:
    return _select_by_prefix(run.data.metrics, SCORE_PREFIX[run.data.tags["phase"]])


def read_curves(store: Store, run: Run) -> Curves:
    return json.loads(store.files.read_file(run, CURVES) or "{}")


def read_weights(store: Store, training: Training) -> bytes | None:
    """Return the weights, or None if none were stored or the file is missing or modified."""
    weights_bytes = (
        store.files.read_file(training.run, WEIGHTS_FILE_NAME) if training.weights_sha256 else None
    )
    is_intact = (
        weights_bytes and hashlib.sha256(weights_bytes).hexdigest() == training.weights_sha256
    )
    return weights_bytes if is_intact else None


def _select_by_prefix(mapping: dict[str, T], prefix: str) -> dict[str, T]:
    return {
        key.removeprefix(prefix): value for key, value in mapping.items() if key.startswith(prefix)
    }
