"""Assemble a report."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from stagebench.protocol.confirmation import Confirmation, build_paired_samples
from stagebench.records import formatting
from stagebench.records.base import ARMS, Arm, Params, format_params, to_finite_or_none
from stagebench.records.comparison import Comparison
from stagebench.records.log import Cost, StudyLog
from stagebench.records.plan import Metric, Plan, Range
from stagebench.records.report import (
    ArmTuningResult,
    BaselineBlock,
    BenchReport,
    Finding,
    IdeaBlock,
    Notes,
    Report,
    Requirement,
    Scores,
    Signature,
    SweepPoint,
)
from stagebench.records.space import count_configs
from stagebench.reporting.audit import audit_report, find_failed_measurements, find_nondeterminism
from stagebench.reporting.caveats import add_caveats
from stagebench.reporting.claims import build_mechanism_signature
from stagebench.stats.compare import compare_samples
from stagebench.stats.samples import Samples


def build_report(
    study_id: str,
    plan: Plan,
    log: StudyLog,
    sweeps: Mapping[Arm, Sequence[SweepPoint]],
    confirmation: Confirmation,
    comparison: Comparison,
) -> Report:
    combined_space = plan.baseline.space | plan.idea.space
    incumbents = confirmation.incumbents
    fixed_params = {
        name: incumbents["idea"][name]
        for name in plan.shared_param_names
        if name != "lr"
        and name not in Notes.model_fields
        and count_configs({name: combined_space[name]}) == 1
    }

    def drop_fixed_params(config: Params) -> dict[str, Any]:
        return {name: value for name, value in config.items() if name not in fixed_params}

    tuning_results = {
        arm: ArmTuningResult(
            best_cfg=drop_fixed_params(incumbents[arm]),
            sweep=[
                point.model_copy(update={"cfg": drop_fixed_params(point.cfg)})
                for point in sweeps[arm]
            ],
        )
        for arm in ARMS
    }
    tuning_seeds = {seed for arm in ARMS for trial in log.tried[arm] for seed in trial.seed_range}
    has_range = any(isinstance(dimension, Range) for dimension in combined_space.values())
    notes = Notes.model_validate(
        {
            **fixed_params,
            "idea": plan.idea.name,
            "baseline": plan.baseline.name,
            **plan.model_dump(include={"on", "head_to_head", "family_size", "preset"}),
            **plan.model_dump(include={"unmatched", "arms_digest", "changed_settings"}),
            "metric": plan.metric,
            "tuning_metric": plan.tuning_metric,
            "data": plan.data,
            "table": plan.table,
            "seeds": list(confirmation.seeds),
            "tuning_seeds": sorted(tuning_seeds),
            "protocol_version": plan.protocol_version,
            "listed_only": not (plan.refine or has_range),
            "constant_score": log.constant_score,
            "looked_before": plan.looked_before,
            "versions": log.origin.versions,
            "git_commit": log.origin.git_commit,
            "git": plan.revisions,
        }
    )
    bench_report = build_bench_report(
        confirmation.interim_test.samples,
        tuning_results,
        track=plan.track,
        model=plan.model,
        comparison=comparison,
        secondary=dict(_compare_secondary_metrics(plan, confirmation)),
        mechanism_signature=build_mechanism_signature(
            plan.claims, log.mechanism, with_intervals=plan.protocol_version >= 2
        ),
        protocol_notes=notes,
        engine={arm: engine for arm in ARMS if (engine := plan.get_arm_plan(arm).engine)},
        compute=log.compute,
        stop=log.stop,
    )
    notes_update = {"earlier_attempts": len(set(log.earlier) - {bench_report.evidence})}
    bench_report = bench_report.model_copy(
        update={"protocol_notes": notes.model_copy(update=notes_update)}
    )
    limitations = _describe_limitations(study_id, plan, bench_report, fixed_params)
    findings = [
        *audit_report(bench_report),
        *find_failed_measurements(log.mechanism),
        *find_nondeterminism(plan, log),
    ]
    report = wrap_bench_report(
        study_id, bench_report, findings, log.origin.command, limitations, log.cost
    )
    if plan.require is None:
        return report
    last_look = comparison.looks[-1]
    lacks_pairs = last_look.met is None and last_look.pairs < plan.min_gate_pairs
    requirement = Requirement(
        name=plan.require, met=bool(last_look.met), min_pairs=plan.min_gate_pairs * lacks_pairs
    )
    return report.model_copy(update={"requirement": requirement})


def build_bench_report(
    samples: Samples, tuning_results: Mapping[Arm, ArmTuningResult], **report_fields: Any
) -> BenchReport:
    return BenchReport(
        metric_direction=f"{samples.metric.better} is better",
        n_seeds=len(samples.idea),
        baseline=BaselineBlock(
            **dict(tuning_results["baseline"]), full=_summarize_scores(samples.baseline)
        ),
        idea=IdeaBlock(**dict(tuning_results["idea"]), **dict(_summarize_scores(samples.idea))),
        **report_fields,
    )


def wrap_bench_report(
    study_id: str,
    bench_report: BenchReport,
    findings: Sequence[Finding],
    command: str,
    limitations: str,
    cost: Cost,
) -> Report:
    """Return the full report, with its top-level fields derived from `bench_report`."""
    comparison = bench_report.comparison
    notes = bench_report.protocol_notes
    mechanism_signature = bench_report.mechanism_signature
    mechanism_ok: Literal[0, 1] | None = None
    if mechanism_signature.confirmed is not None:
        mechanism_ok = 1 if mechanism_signature.confirmed else 0
    verdict = formatting.format_verdict_sentence(
        comparison,
        idea=notes.idea,
        opening=formatting.format_baseline_clause(bench_report),
        metric=f"test {notes.metric.name} on {bench_report.track}",
        has_earlier_looks=notes.looked_before,
        family_size=notes.family_size,
        cost=formatting.describe_unequal_cost(bench_report),
        scope=" on this test set" if comparison.seeds_only and notes.protocol_version >= 2 else "",
    )
    if notes.protocol_version >= 2:
        verdict = add_caveats(verdict, bench_report)
    return Report(
        study_id=study_id,
        worked=comparison.system_worked,
        verdict=verdict,
        metrics={
            **{arm: _format_arm_summary(bench_report, arm) for arm in ARMS},
            **comparison.model_dump(include={"delta_mean", "p_value", "idea_wins", "n_pairs"}),
            "mechanism_signature": _get_measurements(mechanism_signature),
        },
        how_to_run=command,
        files=["report.json", "report.html", "pairs.csv"],
        limitations=limitations,
        bench_report=bench_report,
        system_verdict=compute_system_verdict(comparison.system_worked, mechanism_ok),
        practical_verdict=comparison.practical_verdict,
        mechanism_ok=mechanism_ok,
        audit=list(findings),
        cost=cost,
    )


def compute_system_verdict(
    is_improvement: bool, mechanism_ok: int | None
) -> Literal["worked", "partial", "failed"]:
    if is_improvement:
        return "partial" if mechanism_ok == 0 else "worked"
    return "partial" if mechanism_ok == 1 else "failed"


def _summarize_scores(scores: Iterable[float]) -> Scores:
    per_seed_scores = [to_finite_or_none(score) for score in scores]
    finite_scores = [score for score in per_seed_scores if score is not None]
    mean, std = (
        (statistics.fmean(finite_scores), statistics.pstdev(finite_scores))
        if finite_scores
        else (None, None)
    )
    return Scores(mean=mean, std=std, per_seed=per_seed_scores, n=len(per_seed_scores))


def _compare_secondary_metrics(
    plan: Plan, confirmation: Confirmation
) -> Iterable[tuple[str, Comparison]]:
    for metric in plan.secondary:
        scores = [
            result.scores[metric.name] for arm in ARMS for result in confirmation.results[arm]
        ]
        if metric.scale == "log" and any(score <= 0 for score in scores):
            metric = Metric(metric.name, better=metric.better)
        if any(map(math.isfinite, scores)):
            yield metric.name, compare_samples(build_paired_samples(confirmation.results, metric))


def _get_measurements(mechanism_signature: Signature) -> dict[str, Any]:
    return {**(mechanism_signature.model_extra or {}), "confirmed": mechanism_signature.confirmed}


def _format_arm_summary(bench_report: BenchReport, arm: Arm) -> str:
    scores = bench_report.get_arm_scores(arm)
    best_config = bench_report.get_tuning_result(arm).best_cfg
    mean, std = formatting.format_number(scores.mean), formatting.format_number(scores.std)
    config_suffix = f"; best {format_params(best_config)}" if best_config else ""
    return f"Test {bench_report.protocol_notes.metric.name} mean {mean}, std {std}{config_suffix}."


def _describe_limitations(
    study_id: str, plan: Plan, bench_report: BenchReport, fixed_params: Params
) -> str:
    settings_suffix = f" with {format_params(fixed_params)}" if fixed_params else ""
    sentences = [
        f"Only {'one task' if plan.track == 'versus' else plan.track} was tested{settings_suffix}."
    ]
    is_seed_count_exact = (
        plan.tuning != "adaptive" and len(bench_report.protocol_notes.tuning_seeds) <= 4
    )
    if seed_count := len(bench_report.protocol_notes.tuning_seeds):
        seeds_text = f"{'' if is_seed_count_exact else 'up to '}{seed_count} seeds"
        sentences.append(
            f"Tuning tried {len(bench_report.baseline.sweep)} configs of the baseline and "
            f"{len(bench_report.idea.sweep)} of the idea, "
            f"on {seeds_text if seed_count > 1 else 'one seed'}."
        )
    baseline_config_count = count_configs(plan.baseline.space)
    if (
        plan.tuning == "adaptive"
        and len(bench_report.baseline.sweep) < baseline_config_count < math.inf
    ):
        sentences.append(
            f"The baseline's lists give {baseline_config_count:,} configs; a model stands in for "
            "those that were not tried."
        )
    if (
        plan.fixed_data
        and plan.preset != "versus"
        and bench_report.comparison.looks[-1].rows is None
    ):
        sentences.append("The verdict is conditional on the data set's one held-out test split.")
    if bench_report.stopped_early:
        sentences.append("The study stopped at an early look, which tends to inflate an effect.")
    if undecided_reason := formatting.explain_undecided(bench_report, study_id):
        sentences.append(undecided_reason)
    if earlier_attempts := bench_report.protocol_notes.earlier_attempts:
        sentences.append(
            f"Earlier attempts at this idea on this track: {earlier_attempts}; p ignores them."
        )
    if plan.preset == "quick":
        sentences.append("The quick preset barely trains or tunes, so it is only a first try.")
    return " ".join([*sentences, *bench_report.comparison.notes])
