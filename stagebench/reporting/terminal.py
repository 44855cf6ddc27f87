"""Print reports and tables to standard output."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from stagebench.records import formatting
from stagebench.records.base import ARMS, format_params
from stagebench.records.comparison import Comparison
from stagebench.records.family import FamilyReport
from stagebench.records.log import UnfinishedStudy
from stagebench.records.plan import DryRunEstimate
from stagebench.records.report import Report, Requirement
from stagebench.records.source_code import Source
from stagebench.records.space import format_dimension
from stagebench.reporting import methods_text

MAX_LINE_LENGTH = 2000


def print_line(text: str = "") -> None:
    _create_console().print(_sanitize_text(text), soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    rich_table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column_title in header:
        rich_table.add_column(column_title, overflow="fold")
    for row in rows:
        rich_table.add_row(*(_sanitize_text(str(cell)) for cell in row))
    _create_console().print(rich_table)


def print_result(result: Report | FamilyReport | DryRunEstimate | Sequence[DryRunEstimate]) -> None:
    print_line()
    if isinstance(result, Report):
        print_report(result)
    elif isinstance(result, FamilyReport):
        print_family(result)
    elif isinstance(result, DryRunEstimate):
        print_dry_run_estimate(result)
    else:
        for estimate in result:
            print_result(estimate)


def print_report(report: Report) -> None:
    bench_report = report.bench_report
    notes = report.notes
    print_line(f"{formatting.format_headline(report)}  (study {report.study_id})\n")
    size_columns = ["parameters", "FLOPs"] if bench_report.compute else []
    print_table(
        ["arm", f"test {notes.metric.name}", "std", "configs", "best", *size_columns],
        [
            [
                getattr(notes, arm),
                formatting.format_number(bench_report.get_arm_scores(arm).mean),
                formatting.format_number(bench_report.get_arm_scores(arm).std),
                len(bench_report.get_tuning_result(arm).sweep),
                format_params(bench_report.get_tuning_result(arm).best_cfg),
                *(
                    formatting.format_count(getattr(bench_report.compute[arm], column_name.lower()))
                    for column_name in size_columns
                ),
            ]
            for arm in ARMS
        ],
    )
    print_line()
    for metric_name, comparison in bench_report.secondary.items():
        print_line(
            f"also {metric_name}: {formatting.format_effect(comparison)} "
            f"({formatting.format_interval(comparison)})"
        )
    claims = bench_report.mechanism_signature.claims
    passed_check_count = sum(bool(claim.holds) and claim.kind == "math check" for claim in claims)
    checks_suffix = f" (math checks passed: {passed_check_count})" if passed_check_count else ""
    print_line(f"mechanism: {formatting.format_mechanism(report)}{checks_suffix}")
    for claim in claims:
        if claim.kind == "evidence" or not claim.holds:
            claim_status = (
                "FAILS" if claim.holds is False else formatting.format_claim_status(claim)
            )
            print_line(f"  {claim_status}: {claim.claim} ({formatting.format_claim_value(claim)})")
    for finding in report.audit:
        print_line(f"audit: {finding.code}: {finding.message}")
    for note in filter(
        None, (*report.comparison.notes, methods_text.explain_mean_difference(report))
    ):
        print_line(note)
    for note in filter(None, (*notes.table, formatting.format_revisions(notes))):
        print_line(note)
    for arm, engine_description in bench_report.engine.items():
        print_line(f"{getattr(notes, arm)} trained by {engine_description}")
    if not notes.imported:
        cost = report.cost
        revalidated_suffix = f", {cost.revalidated} revalidated" if cost.revalidated else ""
        print_line(
            f"cost: {cost.trained} trained, {cost.reused} reused{revalidated_suffix}, "
            f"{cost.seconds:g} s"
        )
    if notes.earlier_attempts:
        print_line(f"earlier attempts at this idea on this track: {notes.earlier_attempts}")
    if undecided_reason := formatting.explain_undecided(bench_report, report.study_id):
        print_line(undecided_reason)
    _print_verdict(report.verdict, report.requirement)


def print_family(family: FamilyReport) -> None:
    print_line(f"{family.headline}  (family {family.family_id})\n")
    print_table(
        [family.varies, "verdict", "effect", "interval", "metric", "pairs", "study", "audit"],
        [
            [
                label,
                family.parts.get(label, report.practical_verdict),
                formatting.format_effect(report.comparison),
                f"{formatting.format_ci_label(report.comparison)} "
                f"{formatting.format_interval(report.comparison)}",
                report.notes.metric.name,
                report.comparison.n_pairs,
                report.study_id[:8],
                " ".join(finding.code for finding in report.audit),
            ]
            for label, report in zip(family.labels, family.studies, strict=True)
        ],
    )
    print_line()
    for label, report in zip(family.labels, family.studies, strict=True):
        undecided_reason = formatting.explain_undecided(report.bench_report, report.study_id)
        for note in filter(None, (*report.comparison.notes, undecided_reason)):
            print_line(f"{label}: {note}")
    _print_verdict(family.verdict, family.requirement)


def print_unfinished_study(study: UnfinishedStudy, store_option: str) -> None:
    """Print the state of an unfinished study and the command that resumes it."""
    state_detail = study.error_summary or study.progress
    print_line(f"\n{study.state}: {study.title} on {study.track} (study {study.study_id[:8]})")
    if state_detail:
        print_line(f"  {state_detail}")
    if study.state != "running" and study.command:
        is_other_directory = study.folder not in ("", str(Path.cwd()))
        cd_prefix = f"cd {shlex.quote(study.folder)} && " if is_other_directory else ""
        is_shell_command = not study.command.endswith(")")
        print_line(
            f"  to resume: {cd_prefix}{study.command}{store_option}"
            if is_shell_command
            else f"  {study.command}"
        )


def print_sources(sources: Iterable[Source]) -> None:
    for source in sources:
        for file_name, source_text in source.files.items():
            print_line(f"\n--- {file_name} ---")
            for line in source_text.splitlines():
                excess_length = len(line) - MAX_LINE_LENGTH
                print_line(
                    line
                    if excess_length <= 0
                    else f"{line[:MAX_LINE_LENGTH]}… ({excess_length:,} more characters)"
                )


def _print_verdict(verdict: str, requirement: Requirement | None) -> None:
    print_line(f"\n{verdict}")
    if requirement:
        print_line(formatting.format_requirement(requirement))


def print_comparison(
    comparison: Comparison, baseline_name: str, idea_name: str, units: str
) -> None:
    def format_row(row_comparison: Comparison) -> list[str]:
        return [
            row_comparison.practical_verdict,
            formatting.format_effect(row_comparison),
            formatting.format_interval(row_comparison),
            formatting.format_p_value(row_comparison.p_value),
            f"{row_comparison.idea_wins} of {row_comparison.n_pairs}"
            if row_comparison.paired
            else "n/a",
        ]

    header = ["verdict", "effect", formatting.format_ci_label(comparison), "p", "wins"]
    if comparison.tasks:
        task_rows = [
            [task_name, *format_row(task_comparison)]
            for task_name, task_comparison in comparison.tasks.items()
        ]
        print_table(["task", *header], [*task_rows, ["all tasks", *format_row(comparison)]])
    else:
        print_table(header, [format_row(comparison)])
    print_line()
    for note in comparison.notes:
        print_line(note)
    if comparison.practical_verdict == "inconclusive" and comparison.seeds_needed:
        print_line(f"About {comparison.seeds_needed:,} in each arm would give 80% power.")
    metric_phrase = f"the score ({comparison.better} is better)"
    opening_clause = f"Against {baseline_name}"
    print_line(
        formatting.format_verdict_sentence(
            comparison, idea=idea_name, opening=opening_clause, metric=metric_phrase, units=units
        )
    )


def print_dry_run_estimate(estimate: DryRunEstimate) -> None:
    plan = estimate.plan
    print_line(
        f"{plan.idea.name} against {plan.baseline.name} on {plan.track}, preset {plan.preset}"
    )
    print_line(
        f"metric: {plan.metric.name}, {plan.metric.better} is better, {plan.metric.scale} scale"
    )
    for note in plan.table:
        print_line(note)
    for arm in ARMS:
        dimension_texts = (
            f"{param_name}={format_dimension(dimension)}"
            for param_name, dimension in plan.get_arm_plan(arm).space.items()
        )
        refined_text = ", ".join(plan.get_arm_plan(arm).refined)
        refined_suffix = f" (refining {refined_text})" if refined_text else ""
        print_line(f"{arm}: {' '.join(dimension_texts)}{refined_suffix}")
    pair_counts_text = ", ".join(str(look.pairs) for look in plan.looks)
    print_line(
        f"{estimate.configs_per_arm} configs per arm at first; looks at {pair_counts_text} pairs"
    )
    print_line(f"confirmation starts at seed {plan.first_seed}")
    for remark in estimate.remarks:
        print_line(remark)
    if estimate.spent:
        spent_duration = formatting.format_duration(estimate.spent_seconds)
        print_line(f"spent: {estimate.spent} trainings, which took {spent_duration} in all")
    duration_suffix = ""
    if estimate.seconds:
        durations = dict.fromkeys(map(formatting.format_duration, estimate.seconds))
        duration_suffix = (
            f", roughly {' to '.join(durations)} after start-up" if estimate.seconds[1] else ""
        )
    print_line(
        f"{estimate.reused} trainings reused, "
        f"{_format_range(estimate.to_train)} to train{duration_suffix}"
    )
    if estimate.reused:
        print_line("a stored training is reused only if its arm passes revalidation")
    if estimate.limits:
        print_line(f"limit: {estimate.limits}")


def _format_range(bounds: tuple[float, float]) -> str:
    return " to ".join(dict.fromkeys(f"{bound:.0f}" for bound in bounds))


def _sanitize_text(text: str) -> str:
    """Replace unprintable characters, so that imported text cannot inject escape sequences."""
    return "".join(
        character if character.isprintable() or character == "\n" else " " for character in text
    )


def _create_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000  # do not wrap rows when stdout is not a terminal
    return console
