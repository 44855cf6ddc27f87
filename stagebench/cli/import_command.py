"""The `import` command, for external reports and archives."""

import zipfile
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from stagebench.cli import common

commands = typer.Typer()


@commands.command("import")
def import_files(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Reports, or archives.")],
    tracking_uri: common.TrackingUri = None,
    as_json: common.Json = False,
) -> None:
    """Add reports, or an archive that `export` wrote, to the registry."""
    from stagebench.reporting import terminal
    from stagebench.reporting.importer import read_reports, store_report
    from stagebench.storage.address import Address
    from stagebench.storage.archive import Archive
    from stagebench.storage.store import Store, translate_store_errors
    from stagebench.storage.studies import dump_reports_with_q_values

    address = Address.from_location(tracking_uri)
    with common.guard_command():
        archive_files = [
            file for file in files if file.suffix == ".zip" or zipfile.is_zipfile(file)
        ]
        archives = [Archive(file) for file in archive_files]
        reports = [
            report for file in files if file not in archive_files for report in read_reports(file)
        ]
        with translate_store_errors(address):
            store = Store(address, writing=True)
            imported_studies = [
                study for archive in archives for study in archive.restore_runs(store)
            ]
            imported_studies += [store_report(store, report) for report in reports]
    if as_json:
        common.print_json(dump_reports_with_q_values(store, imported_studies))
    else:
        table_rows = [
            (
                study.id[:8],
                study.run.info.run_name,
                " ".join(finding.code for finding in study.record.audit),
            )
            for study in imported_studies
        ]
        terminal.print_table(["study", "verdict", "audit"], table_rows)
