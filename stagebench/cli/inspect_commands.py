"""The `show`, `reproduce` and `export` commands."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from stagebench.cli import common

commands = typer.Typer()


@commands.command("show")
def show_report(
    study: common.StudyName, tracking_uri: common.TrackingUri = None, as_json: common.Json = False
) -> None:
    """Print the report of a study or a family."""
    from stagebench.storage.address import Address
    from stagebench.storage.families import find_study_or_family
    from stagebench.storage.store import Store, translate_store_errors

    address = Address.from_location(tracking_uri)
    with translate_store_errors(address):
        common.print_outcomes(
            [study], [find_study_or_family(Store(address), study)], as_json=as_json
        )


@commands.command("reproduce")
def reproduce_studies(
    study: common.StudyName,
    track: Annotated[Path | None, Option(help="The current path of its table or text.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show the code.")] = False,
    yes: Annotated[bool, Option("--yes", help="Skip the confirmation prompt.")] = False,
    workers: common.Workers = None,
    tracking_uri: common.TrackingUri = None,
    as_json: common.Json = False,
    verbose: common.Verbose = False,
) -> None:
    """Show a study's stored code, run it again, and exit with 1 unless the numbers match."""
    from stagebench.records.source_code import SourceCode
    from stagebench.reporting import terminal
    from stagebench.storage.studies import SOURCE_CODE
    from stagebench.study.reproduction import load_reproducible_studies, reproduce_study

    studies = load_reproducible_studies(study, tracking_uri)
    source_codes = [stored_study.read_record(SOURCE_CODE, SourceCode) for stored_study in studies]
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        terminal.print_line("This code is from the store, and runs with your permissions:")
        terminal.print_sources(
            {
                source.digest: source
                for source_code in source_codes
                for source in source_code.sources
            }.values()
        )
    if dry_run:
        return
    if sys.stdin.isatty() and not yes:
        typer.confirm("Do you trust it?", abort=True, err=True)
    with common.guard_command():
        reproductions = [
            reproduce_study(stored_study, track=track, workers=workers, quiet=False)
            for stored_study in studies
        ]
    if as_json:
        common.print_json_documents(
            [reproduction.model_dump(mode="json") for reproduction in reproductions]
        )
    else:
        terminal.print_line("".join(f"\n{reproduction}\n" for reproduction in reproductions))
    if not all(reproduction.matches for reproduction in reproductions):
        raise SystemExit(1)


@commands.command("export")
def export_store(
    archive: Annotated[Path, Argument(help="The file to write.")] = Path("stagebench.zip"),
    with_secrets: Annotated[
        bool, Option("--with-secrets", help="Export source files that may contain secrets.")
    ] = False,
    tracking_uri: common.TrackingUri = None,
) -> None:
    """Write every study and training to one archive, which `import` restores."""
    from stagebench.storage import exporter
    from stagebench.storage.address import Address
    from stagebench.storage.store import Store, translate_store_errors

    address = Address.from_location(tracking_uri)
    with common.guard_command(), translate_store_errors(address):
        study_count, training_count = exporter.export_archive(
            Store(address), archive, with_secrets=with_secrets
        )
    print(f"Wrote {study_count} studies and {training_count} trainings to {archive}")
    print("It contains the source files of their ideas and tracks.")
