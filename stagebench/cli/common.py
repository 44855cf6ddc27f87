"""Options and output that several commands share."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from stagebench.errors import BadInput, Error
from stagebench.logs import log_verbosely

EXIT_REQUIREMENT_NOT_MET = 3
TrackingUri = Annotated[
    str | None,
    Option(help="Store URI or SQLite file. Default: MLFLOW_TRACKING_URI, or ./mlflow.db."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
StudyName = Annotated[str, Argument(help="A study's or family's id, or an idea's name.")]
Track = Annotated[str | None, Option(help="A bundled track, a .py file, a table or a text.")]
Target = Annotated[str | None, Option(help="The table's column to predict.")]
Task = Annotated[str | None, Option(help="classification or regression, if the target is unclear.")]
Group = Annotated[str | None, Option(metavar="COL", help="Column whose groups are never split.")]
Time = Annotated[
    str | None, Option("--time", metavar="COL", help="Train on early rows, test on late ones.")
]
Drop = Annotated[list[str] | None, Option(metavar="COL", help="Exclude this column. Repeatable.")]
Keep = Annotated[list[str] | None, Option(metavar="COL", help="Always use this column.")]
Baseline = Annotated[str | None, Option(help="Another idea, to compare head to head.")]
On = Annotated[str | None, Option(metavar="BASE", help="Compare BASE+idea with BASE.")]
Require = Annotated[
    str | None, Option(metavar="helps|no-harm", help="Exit with 3 unless this condition holds.")
]
Space = Annotated[
    list[str] | None,
    Option(metavar="NAME=V,V|LOW..HIGH", help="Values or a range to tune over. Repeatable."),
]
NoRefine = Annotated[bool, Option("--no-refine", help="Try only the listed values.")]
Budget = Annotated[int | None, Option(metavar="N", help="Run at most N trainings in all.")]
MinSeeds = Annotated[int | None, Option(help="Give no verdict on fewer pairs.")]
Seeds = Annotated[int | None, Option(help="One look at this many pairs, not sequential looks.")]
MaxSeeds = Annotated[int | None, Option(help="The maximum number of pairs in a look.")]
Workers = Annotated[int | None, Option(help="Processes to train in. Default: one per core.")]
Cluster = Annotated[str | None, Option(metavar="ADDRESS", help="Train on this Dask scheduler.")]
Summary = Annotated[Path | None, Option(metavar="FILE", help="Append a Markdown summary.")]
Across = Annotated[str | None, Option(metavar="NAME=V,V", help="A ladder: a study at each value.")]
Inputs = Annotated[
    list[str] | None,
    Option(metavar="PATH", help="A file or directory that the code reads. Repeatable."),
]
DryRun = Annotated[bool, Option("--dry-run", help="Show the plan and its cost.")]
Fresh = Annotated[bool, Option("--fresh", help="Reuse no stored training.")]
Replicate = Annotated[bool, Option("--replicate", help="Confirm on seeds new to the track.")]
TimeLimit = Annotated[
    str | None, Option(metavar="90|15m|2h", help="Stop before this time limit. Default: 5m.")
]
Better = Annotated[
    str, Option(metavar="lower|higher", help="The direction in which a score improves.")
]
Scale = Annotated[str, Option(metavar="raw|log", help="Compare differences, or ratios.")]
Margin = Annotated[
    float | None, Option(help="The largest negligible change. On the log scale, 0.05 is 5%.")
]


def enable_verbose_logging(context: Context, is_enabled: bool) -> bool:
    """Handle `--verbose`. The root context closes last, and so logs any command's error."""
    context.find_root().with_resource(log_verbosely(is_enabled))
    return is_enabled


Verbose = Annotated[
    bool,
    Option("--verbose", callback=enable_verbose_logging, help="Show logs and full tracebacks."),
]


def parse_assignments(option_name: str, assignments: Sequence[str] | None) -> dict[str, str]:
    values_by_key = {}
    for assignment in assignments or ():
        key, separator, value_text = (token.strip() for token in assignment.partition("="))
        if not (key and separator and value_text):
            raise BadInput(f"{option_name} takes NAME=VALUE, got {assignment!r}")
        if key in values_by_key:
            raise BadInput(f"{option_name} sets {key} twice")
        values_by_key[key] = value_text
    return values_by_key


def parse_spaces(option_name: str, assignments: Sequence[str] | None) -> dict[str, Any]:
    """Return each hyperparameter's `Range`, or the text of each of its values."""
    from stagebench.records.space import parse_range

    return {
        parameter_name: parse_range(parameter_name, text)
        or [value_text.strip() for value_text in text.split(",") if value_text.strip()]
        for parameter_name, text in parse_assignments(option_name, assignments).items()
    }


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def print_json_documents(documents: Sequence[Any]) -> None:
    print_json(documents if len(documents) > 1 else documents[0])


def require_writable(file: Path | None) -> None:
    if file and (file.is_dir() or not file.parent.is_dir()):
        raise BadInput(f"{file} cannot be written: expected a file in an existing directory")


def report_outcomes(
    idea_names: Sequence[str],
    outcomes: Sequence[Any],
    *,
    as_json: bool,
    summary: Path | None = None,
) -> None:
    """Print studies, families and dry-run estimates. Exit with 3 if a requirement is not met."""
    print_outcomes(idea_names, outcomes, as_json=as_json)
    records = [outcome.record for outcome in outcomes if hasattr(outcome, "record")]
    append_summary(summary, idea_names, outcomes)
    if not all(record.requirement.met for record in records if record.requirement):
        raise SystemExit(EXIT_REQUIREMENT_NOT_MET)


@contextlib.contextmanager
def report_errors(
    idea_names: Sequence[str], *, as_json: bool, summary: Path | None
) -> Iterator[None]:
    """Print the other ideas' outcomes and append the failure to `summary` if the block raises."""
    require_writable(summary)
    try:
        with guard_command():
            yield
    except Error as error:
        if error.outcomes:
            print_outcomes(idea_names, error.outcomes, as_json=as_json)
        append_summary(
            summary,
            idea_names if error.outcomes else [", ".join(idea_names)],
            error.outcomes or [error],
        )
        raise


def append_summary(
    summary_file: Path | None, idea_names: Sequence[str], outcomes: Sequence[Any]
) -> None:
    from stagebench.reporting.summary import format_markdown_failure, format_markdown_summary

    for idea_name, outcome in zip(idea_names, outcomes, strict=True):
        if summary_file and (isinstance(outcome, Error) or hasattr(outcome, "record")):
            markdown = (
                format_markdown_failure(idea_name, outcome)
                if isinstance(outcome, Error)
                else format_markdown_summary(outcome.record)
            )
            with summary_file.open("a", encoding="utf-8") as stream:
                stream.write(markdown + "\n")


def print_outcomes(idea_names: Sequence[str], outcomes: Sequence[Any], *, as_json: bool) -> None:
    """Print `outcomes`. Error messages are printed later, when the command exits."""
    from stagebench.reporting import terminal

    if as_json:
        reports_by_id = _get_reports_by_id(outcomes)
        print_json_documents(
            [
                _to_json_document(*named_outcome, reports_by_id)
                for named_outcome in zip(idea_names, outcomes, strict=True)
            ]
        )
        return
    for outcome in outcomes:
        if not isinstance(outcome, Error):
            terminal.print_result(getattr(outcome, "record", outcome))


def _get_reports_by_id(outcomes: Sequence[Any]) -> dict[str, Any]:
    """Return the reports of the studies in `outcomes`, with q-values from one store query."""
    from stagebench.storage.studies import Study, dump_reports_with_q_values

    studies = [outcome for outcome in outcomes if isinstance(outcome, Study)]
    reports = dump_reports_with_q_values(studies[0].store, studies) if studies else []
    return {report["study_id"]: report for report in reports}


def _to_json_document(idea_name: str, outcome: Any, reports_by_id: dict[str, Any]) -> Any:
    if isinstance(outcome, Error):
        return {"idea": idea_name, "error": str(outcome)}
    if isinstance(outcome, list):
        return [
            _to_json_document(idea_name, nested_outcome, reports_by_id)
            for nested_outcome in outcome
        ]
    if hasattr(outcome, "record"):
        return reports_by_id.get(outcome.id) or outcome.report
    return outcome.model_dump(mode="json")


@contextlib.contextmanager
def guard_command() -> Iterator[None]:
    """Redirect standard output to standard error, and exit with 130 on an interrupt.

    Standard output is reserved for the result.
    """
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except KeyboardInterrupt as error:
        print("stopped.", *getattr(error, "__notes__", ()), file=sys.stderr)
        raise SystemExit(130) from None
