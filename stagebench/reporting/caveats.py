"""The sentences around a study's verdict, which say what the study has and has not shown."""

import math

from stagebench.records import formatting
from stagebench.records.base import ARMS
from stagebench.records.plan import RARE_FAILURE_PAIRS
from stagebench.records.report import BenchReport
from stagebench.stats.compare import ALPHA
from stagebench.stats.samples import get_scaled_margin

MIN_UNBIASED_RATIO = 1.5
"""An effect below this multiple of the interval's half-width is significant partly by chance."""
MIN_LEARNING_Z_SCORE = 2


def add_caveats(verdict_sentence: str, bench_report: BenchReport) -> str:
    """Return `verdict_sentence` with the divergences before it and the other caveats after it."""
    sentences = (
        _describe_divergences(bench_report),
        verdict_sentence,
        _describe_repeats(bench_report),
        _describe_effect_size(bench_report),
        _describe_constant_prediction(bench_report),
        _describe_unseen_failures(bench_report),
    )
    return " ".join(filter(None, sentences))


def _describe_divergences(bench_report: BenchReport) -> str | None:
    comparison = bench_report.comparison
    diverged_counts = comparison.diverged_baseline, comparison.diverged_idea
    phrases = [
        f"the {arm} diverged on {diverged_count} of {comparison.n_pairs} seeds"
        for arm, diverged_count in zip(ARMS, diverged_counts, strict=True)
        if diverged_count
    ]
    return f"{' and '.join(phrases).capitalize()}, each counted as a loss." if phrases else None


def _describe_repeats(bench_report: BenchReport) -> str | None:
    last_look = bench_report.comparison.looks[-1]
    if last_look.distinct_pairs is None:
        return None
    return (
        f"Scores repeat across seeds, so the {last_look.pairs} pairs count as "
        f"{last_look.distinct_pairs} independent ones."
    )


def _describe_effect_size(bench_report: BenchReport) -> str | None:
    comparison = bench_report.comparison
    if comparison.practical_verdict not in ("helps", "harms"):
        return None
    min_effect_size = min(abs(bound) for bound in comparison.ci if bound is not None)
    effect_size = abs(comparison.effect)
    clauses = []
    if min_effect_size < (get_scaled_margin(bench_report.protocol_notes.metric) or 0):
        clauses.append(f"may be within the margin of {formatting.format_margin(comparison)}")
    is_borderline = effect_size < MIN_UNBIASED_RATIO * (effect_size - min_effect_size)
    if bench_report.stopped_early and is_borderline:
        clauses.append("is probably overestimated, as the study stopped once it was significant")
    return f"The effect {', and '.join(clauses)}." if clauses else None


def _describe_constant_prediction(bench_report: BenchReport) -> str | None:
    notes = bench_report.protocol_notes
    if notes.constant_score is None:
        return None
    better_sign = -1 if notes.metric.better == "lower" else 1
    for scores in map(bench_report.get_arm_scores, ARMS):
        if scores.mean is not None and scores.std is not None:
            advantage = better_sign * (scores.mean - notes.constant_score)
            if advantage > MIN_LEARNING_Z_SCORE * scores.std / math.sqrt(scores.n):
                return None
    score_text = formatting.format_number(notes.constant_score)
    return f"Neither arm beats a constant prediction, which scores {score_text}."


def _describe_unseen_failures(bench_report: BenchReport) -> str | None:
    comparison = bench_report.comparison
    last_look = comparison.looks[-1]
    pair_count = last_look.distinct_pairs or last_look.pairs
    is_decided = comparison.practical_verdict != "inconclusive" or last_look.met
    if pair_count >= RARE_FAILURE_PAIRS or not is_decided:
        return None
    failure_rate = 1 - ALPHA ** (1 / pair_count)
    return f"{pair_count} pairs cannot exclude a failure on up to {failure_rate:.0%} of seeds."
