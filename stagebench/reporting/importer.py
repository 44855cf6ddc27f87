"""Import external reports into the registry, and recompute their statistics."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from stagebench import limits
from stagebench.errors import BadInput
from stagebench.records.base import (
    ARMS,
    Arm,
    compute_json_digest,
    format_validation_error,
    to_finite_or_none,
)
from stagebench.records.log import Cost
from stagebench.records.plan import Look, Metric
from stagebench.records.report import (
    ArmTuningResult,
    BenchReport,
    Notes,
    Report,
    Signature,
    SweepPoint,
)
from stagebench.reporting.audit import audit_report
from stagebench.reporting.builder import build_bench_report, wrap_bench_report
from stagebench.reporting.judge import publish_report
from stagebench.stats.compare import compare_samples, summarize_comparison
from stagebench.stats.external_scores import validate_scores
from stagebench.stats.interim_test import InterimTest, widen_interval
from stagebench.stats.samples import Samples
from stagebench.storage import studies
from stagebench.storage.store import Store
from stagebench.tables.files import read_text
from stagebench.tables.sheet import normalize_text

MAX_JSON_START_OFFSETS = 200


@dataclass(frozen=True)
class ImportedReport:
    """A report that was read from a file and is not yet in the store."""

    report: Report
    """If stagebench wrote the report, its `study_id` is that of the original study."""
    source: str
    original_files: dict[str, bytes]


def read_reports(path: Path) -> list[ImportedReport]:
    limits.check_file_size(path, limits.MAX_REPORT_BYTES)
    original_files = {
        f"original{re.sub(r'[^.a-z]', '', path.suffix.lower()):.10}": path.read_bytes()
    }
    try:
        documents = _extract_documents(read_text(path))
        return [
            ImportedReport(
                _parse_report(document, path.stem), compute_json_digest(document), original_files
            )
            for document in documents
        ]
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply to be a report") from None
    except ValidationError as error:
        raise BadInput(f"{path}: {format_validation_error(error)}") from None
    except BadInput as error:
        raise BadInput(f"{path}: {str(error).removeprefix(f'{path} ')}") from None


def store_report(store: Store, imported_report: ImportedReport) -> studies.Study:
    """Store the report as a new study and return it, or return its existing study."""
    report = imported_report.report
    with store.lock_exclusively():
        existing_studies = studies.search_studies(store, source=imported_report.source)
        if re.fullmatch("[0-9a-f]{32}", report.study_id):
            existing_studies += studies.search_studies(store, study_id=report.study_id)
        if finished_studies := [study for study in existing_studies if study.finished]:
            return finished_studies[0]
        tags = {"preset": "imported", "source": imported_report.source}
        study = studies.begin_study(store, report.notes.idea, report.bench_report.track, tags, None)
        store.files.write_files(study.run, imported_report.original_files)
        file_names = [*report.files, *imported_report.original_files]
        return publish_report(
            study,
            report.model_copy(update={"study_id": study.id, "files": file_names}),
            {"baseline": [], "idea": []},
        )


def _extract_documents(text: str) -> list[dict[str, Any]]:
    """Return the JSON reports in `text`, ignoring any surrounding text."""
    failure_reason = "the file contains no JSON"
    start_matches = re.finditer(r"\[\s*\{|\{", text)
    for _, start_match in zip(range(MAX_JSON_START_OFFSETS), start_matches, strict=False):
        try:
            parsed_json = json.JSONDecoder().raw_decode(text, start_match.start())[0]
        except ValueError as error:
            if text[start_match.end() :][:200].lstrip().startswith('"'):
                raise BadInput(f"the report's JSON is invalid: {error}") from None
            continue
        documents = parsed_json if isinstance(parsed_json, list) else [parsed_json]
        if all(
            isinstance(document, dict) and document.keys() & {"bench_report", "baseline"}
            for document in documents
        ):
            return documents
        failure_reason = "the file's JSON has no bench_report"
    raise BadInput(f"not a valid report: {failure_reason}")


def _parse_report(document: Mapping[str, Any], idea_name: str) -> Report:
    bench_fields = _get_mapping(document, "bench_report") or document
    if "tuning_seeds" in _get_mapping(bench_fields, "protocol_notes"):
        bench_report = _recompute_native_report(BenchReport.model_validate(bench_fields))
    else:
        bench_report = _convert_external_report(document, bench_fields, idea_name)
    notes = bench_report.protocol_notes.model_copy(update={"imported": True})
    bench_report = bench_report.model_copy(update={"protocol_notes": notes})
    text_fields = {
        key: str(document.get(key) or "") for key in ("study_id", "how_to_run", "limitations")
    }
    limitations = (
        f"Imported: only the statistics were done again. {text_fields['limitations']}".strip()
    )
    zero_cost = Cost(trained=0, reused=0, revalidated=0, seconds=0)
    return wrap_bench_report(
        text_fields["study_id"],
        bench_report,
        audit_report(bench_report),
        text_fields["how_to_run"],
        limitations,
        zero_cost,
    )


def _recompute_native_report(bench_report: BenchReport) -> BenchReport:
    """Recompute the last look of a report that stagebench wrote.

    A report has scores only for the last look's incumbents, so other results are kept unchanged.
    """
    scores_by_arm = {arm: bench_report.get_arm_scores(arm).per_seed for arm in ARMS}
    samples = _build_samples(scores_by_arm, bench_report.protocol_notes.metric)
    looks = bench_report.comparison.looks
    are_looks_valid = all(
        2 <= look.pairs <= len(samples.idea) and 0 < look.alpha <= 0.05 for look in looks
    )
    if not (
        are_looks_valid
        and looks
        and looks[-1].pairs == len(samples.idea) == len(bench_report.protocol_notes.seeds)
    ):
        raise BadInput(
            "the looks and seeds are inconsistent with the per_seed scores"
            f", got {len(looks)} looks, {len(bench_report.protocol_notes.seeds)} seeds "
            f"and {len(samples.idea)} scores per arm"
        )
    last_look = looks[-1]
    samples = replace(
        samples,
        rows=last_look.rows,
        t_test=last_look.t_test,
        has_consecutive_seeds=bench_report.protocol_notes.protocol_version >= 2,
    )
    look = Look(pairs=last_look.pairs, alpha=last_look.alpha, t_test=last_look.t_test)
    recomputed_test = InterimTest(look, samples, regrets=last_look.regrets).test
    ci = recomputed_test.ci
    for challenger in last_look.rivals:
        ci = widen_interval(ci, challenger, samples)
    is_negligible = recomputed_test.negligible and (last_look.negligible or not last_look.rivals)
    guard_p_value = (
        recomputed_test if last_look.regrets and not last_look.rivals else last_look
    ).p_value_guard
    challenger_fields = {"rivals": last_look.rivals, "p_value_guard": guard_p_value}
    recomputed_test = recomputed_test.model_copy(
        update={**challenger_fields, "ci": ci, "negligible": is_negligible}
    )
    comparison = summarize_comparison(
        samples, [*looks[:-1], recomputed_test], seeds_only=bench_report.comparison.seeds_only
    )
    return bench_report.model_copy(update={"comparison": comparison})


def _convert_external_report(
    document: Mapping[str, Any], bench_fields: Mapping[str, Any], idea_name: str
) -> BenchReport:
    fields_by_arm = {arm: _get_mapping(bench_fields, arm) for arm in ARMS}
    scores_by_arm = {
        arm: (_get_mapping(fields_by_arm[arm], "full") or fields_by_arm[arm]).get("per_seed")
        for arm in ARMS
    }
    direction_tokens = str(bench_fields.get("metric_direction", "")).lower().split()[:1]
    if direction_tokens not in (["lower"], ["higher"]):
        raise BadInput(
            "metric_direction must be 'lower is better' or 'higher is better'"
            f", got {bench_fields.get('metric_direction')!r:.50}"
        )
    is_lower_better = direction_tokens == ["lower"]
    track = normalize_text(str(bench_fields.get("track", "unknown")))[:200].rstrip(".")
    metric = Metric("score", better=direction_tokens[0])
    samples = _build_samples(scores_by_arm, metric)
    mentions_mse = track == "dynamics" or re.search(r"\bMSE\b", json.dumps(document), re.IGNORECASE)
    if is_lower_better and mentions_mse and not (np.r_[samples.baseline, samples.idea] <= 0).any():
        metric = Metric("mse", better="lower", scale="log", margin=0.05)
        samples = _build_samples(scores_by_arm, metric)
    # The keys of the idea's sweep and best config vary between report layouts.
    idea_fields = fields_by_arm["idea"]
    sweeps = (
        fields_by_arm["baseline"].get("sweep"),
        idea_fields.get("sweep") or fields_by_arm["baseline"].get("idea_union_sweep"),
    )
    best_configs = (
        _get_mapping(fields_by_arm["baseline"], "best_cfg"),
        _get_mapping(idea_fields, "best_cfg")
        or _get_mapping(idea_fields, "selected_cfg")
        or _get_mapping(bench_fields, "idea_config"),
    )
    signature = _get_mapping(bench_fields, "mechanism_signature")
    is_confirmed = document.get("mechanism_ok", signature.get("confirmed"))
    settings = {
        key: value
        for key, value in _flatten_scalars(_get_mapping(bench_fields, "protocol_notes")).items()
        if key not in Notes.model_fields
    }
    measurements = {
        key: value
        for key, value in _flatten_scalars(signature).items()
        if key not in Signature.model_fields
    }
    return build_bench_report(
        samples,
        {
            arm: _parse_tuning_result(sweep, best_config, is_lower_better)
            for arm, sweep, best_config in zip(ARMS, sweeps, best_configs, strict=True)
        },
        track=track,
        model=f"{bench_fields.get('model', 'unknown')!s:.200}",
        comparison=compare_samples(samples),
        mechanism_signature=measurements | {"confirmed": is_confirmed},
        protocol_notes={
            **settings,
            "idea": idea_name,
            "preset": "imported",
            "metric": metric,
            "data": compute_json_digest(bench_fields),  # unique: the dataset is unknown
            "seeds": list(range(len(samples.idea))),
        },
    )


def _build_samples(scores_by_arm: Mapping[Arm, Any], metric: Metric) -> Samples:
    for arm, scores in scores_by_arm.items():
        if not isinstance(scores, list):
            raise BadInput(f"the {arm} has no per_seed scores, got {type(scores).__name__}")
    baseline_scores, idea_scores = (
        validate_scores(arm, [math.nan if score is None else score for score in scores_by_arm[arm]])
        for arm in ARMS
    )
    if len(baseline_scores) != len(idea_scores):
        raise BadInput(
            f"the baseline has {len(baseline_scores)} per_seed scores "
            f"and the idea {len(idea_scores)}"
        )
    return Samples(baseline_scores, idea_scores, metric)


def _parse_tuning_result(
    sweep: Any, best_config: Mapping[str, Any], is_lower_better: bool
) -> ArmTuningResult:
    if not isinstance(sweep or [], Sequence):
        raise BadInput(f"a sweep must be a list, got {type(sweep).__name__}")
    limits.check_limit("configs in a sweep", len(sweep or ()), limits.MAX_GRID_VALUE_COUNT)
    sweep_points = []
    for sweep_entry in sweep or ():
        point = SweepPoint.model_validate(
            {
                "cfg": _flatten_scalars(_get_mapping(sweep_entry, "cfg")),
                "mean": _flatten_scalars(sweep_entry).get("mean"),
            }
        )
        sweep_points.append(point)
    ranked_points = sorted(
        (sweep_point for sweep_point in sweep_points if sweep_point.mean is not None),
        key=lambda sweep_point: sweep_point.mean or 0,
        reverse=not is_lower_better,
    )
    return ArmTuningResult(
        best_cfg=_flatten_scalars(best_config) or (ranked_points[0].cfg if ranked_points else {}),
        sweep=sweep_points,
    )


def _get_mapping(json_node: Any, key: str) -> Mapping[str, Any]:
    """Return `json_node[key]` if both it and `json_node` are mappings, otherwise `{}`."""
    child_node = json_node.get(key) if isinstance(json_node, Mapping) else None
    return child_node if isinstance(child_node, Mapping) else {}


def _flatten_scalars(json_node: Any, max_depth: int = 2) -> dict[str, Any]:
    """Return the scalar values of `json_node`, with nested values under dotted keys."""
    if not isinstance(json_node, Mapping):
        return {}
    scalars: dict[str, Any] = {}
    for key, child_node in json_node.items():
        if isinstance(child_node, Mapping) and max_depth:
            scalars |= {
                f"{key}.{inner_key}": inner_value
                for inner_key, inner_value in _flatten_scalars(child_node, max_depth - 1).items()
            }
        elif isinstance(child_node, bool | int | float | str):
            is_quoted_number = isinstance(child_node, str) and re.fullmatch(
                r"-?\d+(\.\d+)?(e[-+]?\d+)?", child_node
            )
            scalars[key] = (
                to_finite_or_none(float(child_node))
                if is_quoted_number or isinstance(child_node, float)
                else child_node
            )
    return scalars
