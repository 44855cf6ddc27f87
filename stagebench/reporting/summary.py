"""Format a result as Markdown, for example for a pull request."""

from collections.abc import Iterable, Sequence

from stagebench.records import formatting
from stagebench.records.base import ARMS, format_params
from stagebench.records.family import FamilyReport
from stagebench.records.formatting import escape_markdown
from stagebench.records.report import Report
from stagebench.records.secrets import mask_secrets


def format_markdown_summary(report: Report | FamilyReport) -> str:
    if isinstance(report, FamilyReport):
        heading = report.headline
        body_blocks = [_format_family_table(report)]
    else:
        heading = formatting.format_headline(report)
        body_blocks = [_format_arm_table(report), *_format_remarks(report)]
    requirement_blocks = (
        [f"**{escape_markdown(formatting.format_requirement(report.requirement))}**"]
        if report.requirement
        else []
    )
    command_block = _format_code_block(report.how_to_run)
    markdown_blocks = [
        f"### {escape_markdown(heading)}",
        *requirement_blocks,
        escape_markdown(report.verdict),
        *body_blocks,
        command_block,
    ]
    return "\n\n".join(markdown_blocks) + "\n"


def format_markdown_failure(study_name: str, error: Exception) -> str:
    error_block = _format_code_block(mask_secrets(str(error)))
    return f"### {escape_markdown(study_name)}: no verdict\n\n{error_block}\n"


def _format_code_block(text: str) -> str:
    """Return `text` as an indented code block.

    The leading HTML comment ends any preceding list, which would otherwise include the block.
    """
    return "<!-- -->\n\n" + "\n".join(f"    {line}" for line in text.splitlines())


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    table_rows = [
        header,
        ["---"] * len(header),
        *([escape_markdown(str(cell)) for cell in row] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in table_rows)


def _format_arm_table(report: Report) -> str:
    bench_report = report.bench_report
    notes = report.notes
    rows = [
        (
            getattr(notes, arm),
            formatting.format_number(bench_report.get_arm_scores(arm).mean),
            formatting.format_number(bench_report.get_arm_scores(arm).std),
            format_params(bench_report.get_tuning_result(arm).best_cfg) or "nothing to tune",
        )
        for arm in ARMS
    ]
    return format_table(
        ["Arm", escape_markdown(f"Test {notes.metric.name}"), "Std", "Chosen"], rows
    )


def _format_family_table(family: FamilyReport) -> str:
    rows = [
        (
            label,
            report.practical_verdict,
            formatting.format_look(report.comparison).rpartition(",")[0],
        )
        for label, report in zip(family.labels, family.studies, strict=True)
    ]
    return format_table([escape_markdown(family.varies.capitalize()), "Verdict", "Effect"], rows)


def _format_remarks(report: Report) -> list[str]:
    remarks = [
        formatting.format_revisions(report.notes),
        *(finding.message for finding in report.audit),
    ]
    remarks += [report.limitations, f"Study {report.study_id}."]
    return ["\n".join(f"- {escape_markdown(remark)}" for remark in remarks if remark)]
