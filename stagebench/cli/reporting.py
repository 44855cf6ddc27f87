"""The `list`, `report` and `ui` commands, which cover multiple studies."""

import contextlib
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from stagebench.cli import common
from stagebench.errors import BadInput, make_unknown_name_error
from stagebench.storage.address import Address

if TYPE_CHECKING:
    from stagebench.records.family import FamilyReport
    from stagebench.records.report import Report
    from stagebench.reporting.leaderboard import Leaderboard
    from stagebench.storage.listing import Listing

commands = typer.Typer()
Idea = Annotated[str | None, Option(help="Only this idea's studies.")]
Track = Annotated[str | None, Option(help="Only the studies on this track.")]
Reruns = Annotated[bool, Option("--reruns", help="Also studies that repeat another's scores.")]
FORMATS = {"html": ".html", "markdown": ".md", "latex": ".tex", "csv": ".csv"}


@commands.command("list")
def list_studies(
    idea: Idea = None,
    track: Track = None,
    reruns: Reruns = False,
    tracking_uri: common.TrackingUri = None,
    as_json: common.Json = False,
) -> None:
    """List the studies, and how to resume those that stopped."""
    from stagebench.reporting import terminal
    from stagebench.reporting.leaderboard import HEADER, Leaderboard

    leaderboard = Leaderboard.from_listing(_load_listing(tracking_uri), idea, track, reruns)
    if as_json:
        reports = (report.with_q_value(leaderboard.q_values) for report in leaderboard.reports)
        common.print_json([report.model_dump(mode="json") for report in reports])
    elif leaderboard.reports:
        terminal.print_table(HEADER, leaderboard.format_rows())
    elif not leaderboard.unfinished:
        terminal.print_line("No studies.")
    address = Address.from_location(tracking_uri)
    uri_option = f" --tracking-uri {shlex.quote(str(address))}" if tracking_uri else ""
    if not as_json:
        for family in leaderboard.families:
            terminal.print_line(f"family {family.family_id[:8]}: {family.headline}")
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        for study in leaderboard.unfinished:
            terminal.print_unfinished_study(study, uri_option)


@commands.command("report")
def write_report(
    studies: Annotated[
        list[str] | None, Argument(metavar="[STUDY]...", help="Studies or families. Default: all.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: standard output.")
    ] = None,
    output_format: Annotated[
        str | None,
        Option("--format", metavar="html|markdown|latex|csv", help="Default: the file's suffix."),
    ] = None,
    paper: Annotated[
        bool, Option("--paper", help="A LaTeX table, figures and a methods paragraph.")
    ] = False,
    idea: Idea = None,
    track: Track = None,
    reruns: Reruns = False,
    tracking_uri: common.TrackingUri = None,
) -> None:
    """Write a leaderboard with q-values and intervals, or the results for a paper."""
    output_format = _parse_format(
        output_format or (output.suffix if output else "latex" if paper else "markdown")
    )
    if paper and (output_format != "latex" or output is None):
        raise BadInput(
            "--paper writes LaTeX and figure files, so it requires -o FILE.tex, "
            f"got output {output} and format {output_format}"
        )
    if output and not output.parent.is_dir():
        raise BadInput(f"output directory {output.parent} does not exist")
    leaderboard, selected_records = _select_records(
        studies or [], tracking_uri, idea, track, reruns
    )
    if paper and output:
        from stagebench.reporting.paper import render_paper as render_paper_output

        document, plot_files = render_paper_output(selected_records, output.stem)
    else:
        document, plot_files = _render_leaderboard(
            leaderboard, output_format, output.stem if output else None
        )
    if output is None:
        print(document, end="")
        return
    output.write_text(document, encoding="utf-8")
    for plot_file_name, plot_bytes in plot_files.items():
        output.with_name(plot_file_name).write_bytes(plot_bytes)
    print("Wrote", output, *plot_files)


@commands.command("ui")
def start_ui(
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 5000,
    tracking_uri: common.TrackingUri = None,
) -> None:
    """Serve the live leaderboard and the MLflow UI on 127.0.0.1, and print their links."""
    from stagebench.reporting.live import serve_ui

    serve_ui(
        Address.from_location(tracking_uri), port, on_ready=lambda links: print(links, flush=True)
    )


def _load_listing(tracking_uri: str | None) -> "Listing":
    from stagebench.storage.listing import Listing
    from stagebench.storage.store import Store

    address = Address.from_location(tracking_uri)
    return Listing.from_store(Store(address)) if tracking_uri or address.exists else Listing()


def _parse_format(name_or_suffix: str) -> str:
    format_by_suffix = {suffix: format_name for format_name, suffix in FORMATS.items()}
    output_format = format_by_suffix.get(
        f".{name_or_suffix.lower().lstrip('.')}", name_or_suffix.lower()
    )
    if output_format not in FORMATS:
        raise make_unknown_name_error("format", output_format, FORMATS)
    return output_format


def _select_records(
    study_names: list[str],
    tracking_uri: str | None,
    idea_name: str | None,
    track_name: str | None,
    include_reruns: bool,
) -> "tuple[Leaderboard, list[Report | FamilyReport]]":
    """Return the leaderboard, and its studies and families in the requested order."""
    from stagebench.records.family import FamilyReport
    from stagebench.reporting.leaderboard import Leaderboard
    from stagebench.storage.families import find_study_or_family

    listing = _load_listing(tracking_uri)
    if not listing.studies:
        raise BadInput(f"there are no finished studies in {Address.from_location(tracking_uri)}")
    if not study_names:
        records = [study.record for study in listing.studies]
        idea_names = {record.notes.idea for record in records}
        idea_names |= {family.record.idea for family in listing.families}
        track_names = {record.bench_report.track for record in records}
        for category, requested_name, valid_names in (
            ("idea", idea_name, idea_names),
            ("track", track_name, track_names),
        ):
            if requested_name is not None and requested_name not in valid_names:
                raise make_unknown_name_error(category, requested_name, valid_names)
        leaderboard = Leaderboard.from_listing(listing, idea_name, track_name, include_reruns)
        if not (leaderboard.reports or leaderboard.families):
            raise BadInput(f"no study of {idea_name} is on {track_name}")
        return leaderboard, [*leaderboard.get_sorted_reports()]
    if idea_name or track_name:
        raise BadInput(
            f"STUDY arguments cannot be combined with --idea or --track, got {study_names}"
        )
    selected_records = [
        find_study_or_family(listing.studies[0].store, study_name).record
        for study_name in study_names
    ]
    families = [record for record in selected_records if isinstance(record, FamilyReport)]
    reports = (
        report
        for record in selected_records
        for report in (record.studies if isinstance(record, FamilyReport) else [record])
    )
    reports_by_id = {
        report.study_id: report for report in reports if report.study_id in listing.q_values
    }
    return Leaderboard(
        [*reports_by_id.values()], families, q_values=listing.q_values
    ), selected_records


def _render_leaderboard(
    leaderboard: "Leaderboard", output_format: str, output_stem: str | None
) -> tuple[str, dict[str, bytes]]:
    """Return the document, and the plot files for its directory if `output_stem` is set."""
    from stagebench.reporting.leaderboard_page import render_leaderboard_page
    from stagebench.reporting.plots import render_forest_plots

    if output_format in ("csv", "html"):
        return leaderboard.to_csv() if output_format == "csv" else render_leaderboard_page(
            leaderboard
        ), {}
    image_format = "svg" if output_format == "markdown" else "pdf"
    images = (
        render_forest_plots(leaderboard.get_sorted_reports(), image_format) if output_stem else []
    )
    plot_files = {
        f"{output_stem}-forest-{plot_number}.{image_format}": image
        for plot_number, image in enumerate(images, 1)
    }
    return (leaderboard.to_markdown if output_format == "markdown" else leaderboard.to_latex)(
        list(plot_files)
    ), plot_files
