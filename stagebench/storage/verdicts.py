"""Publish a study's verdict as the tags, metrics and params of its run."""

import re
from collections.abc import Mapping
from contextlib import suppress

from stagebench.errors import BadInput
from stagebench.records import formatting
from stagebench.records.base import ARMS, format_params
from stagebench.records.report import Report
from stagebench.storage import recent_views
from stagebench.storage.entries import REPORT
from stagebench.storage.store import MetricPoint
from stagebench.storage.studies import Study, search_studies


def publish_verdict(study: Study, report: Report, artifacts: Mapping[str, bytes]) -> Study:
    """Log the verdict and mark the study as finished."""
    store, comparison, evidence = study.store, report.comparison, report.bench_report.evidence
    study.save_records({REPORT: report})
    study = study.reload_entry()  # a user may have edited the run
    study.rename_run(study.headline)
    recent_views.add_view(study)
    store.files.write_files(study.run, artifacts)
    tags = {
        "evidence": evidence,
        "identity": report.bench_report.identity,
        "rerun": "yes" if _is_rerun(study, report) else "no",
        "metric": report.notes.metric.name,
        "verdict": report.practical_verdict,
        "system_verdict": report.system_verdict,
        "effect": formatting.format_effect(comparison),
        "interval": f"{formatting.format_interval(comparison)} "
        f"({formatting.format_ci_label(comparison)})",
        "p": formatting.format_p_value(comparison.p_value),
        "seeds": str(comparison.n_pairs),
        "mechanism": formatting.format_mechanism(report),
        "imported": "yes" if report.notes.imported else "no",
        **{
            f"{arm}_config": format_params(report.bench_report.get_tuning_result(arm).best_cfg)
            for arm in ARMS
        },
        **study.get_description_tags(),
    }
    # MLflow params are immutable, and `mlflow run` may have logged some to this run.
    params = {
        param_name: param_value
        for param_name, param_value in _build_params(report).items()
        if param_name not in study.run.data.params
    }
    store.log_batch(study.run, _build_metric_points(report), params, tags)
    study.terminate_run("FINISHED")
    return study.reload_entry()


def _is_rerun(study: Study, report: Report) -> bool:
    for other_study in search_studies(study.store, evidence=report.bench_report.evidence):
        if other_study.id != study.id and other_study.finished and not other_study.labels.rerun:
            with suppress(BadInput):  # `other_study` is corrupt
                if other_study.identity == report.bench_report.identity:
                    return True
    return False


def _build_metric_points(report: Report) -> list[MetricPoint]:
    """Return the metrics at one step each, since MLflow's tables show only the last step."""
    comparison, bench_report = report.comparison, report.bench_report
    effects = {"effect_pct": (comparison.effect_pct, *comparison.effect_pct_ci)}
    if comparison.scale == "raw":
        effects["difference"] = comparison.effect, *comparison.ci
    value_by_metric = {
        metric_name + suffix: metric_value
        for metric_name, estimate_and_bounds in effects.items()
        for suffix, metric_value in zip(("", "_low", "_high"), estimate_and_bounds, strict=True)
    }
    value_by_metric |= comparison.model_dump(include={"ci_level", "p_value", "n_pairs"})
    value_by_metric["diverged_trainings"] = comparison.diverged_baseline + comparison.diverged_idea
    value_by_metric |= {f"{arm}_mean": bench_report.get_arm_scores(arm).mean for arm in ARMS}
    return [
        (metric_name, metric_value, 0)
        for metric_name, metric_value in value_by_metric.items()
        if metric_value is not None
    ]


def _build_params(report: Report) -> dict[str, object]:
    notes = report.notes
    settings = {
        setting_name: setting_value
        for setting_name, setting_value in (notes.model_extra or {}).items()
        if re.fullmatch(r"\w+", setting_name, re.ASCII)
    }
    metadata = notes.model_dump(include={"idea", "baseline", "preset"})
    metadata |= {"track": report.bench_report.track, "metric": notes.metric.name}
    return {**dict(list(settings.items())[:50]), **metadata, "better": notes.metric.better}
