"""Schema checks. MLflow irreversibly migrates an older database on opening it.

Migration is permitted only for a database that stagebench created.
"""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import cache
from importlib.resources import files
from pathlib import Path

import mlflow
from alembic.script import ScriptDirectory

from stagebench.errors import BadInput
from stagebench.storage import sqlite
from stagebench.storage.address import Address, build_sqlite_uri

MAX_CREATION_DELAY_MS = 60_000
"""The maximum delay between creating MLflow's Default experiment and stagebench's experiments
in a database that stagebench created."""


def require_current_schema(address: Address) -> None:
    """Upgrade an outdated database that stagebench created; raise on any other schema mismatch.

    The database must exist. A rejected database is left unchanged.
    """
    revision = _read_revision(address)
    if revision is None or revision == _list_known_revisions()[0]:
        return
    if revision not in _list_known_revisions():
        raise BadInput(
            f"the store {address} was created by a newer MLflow than {mlflow.__version__}, "
            "and was left unchanged. Upgrade MLflow here"
        )
    if address.file is None or not _is_created_by_stagebench(address.file):
        raise BadInput(
            f"the store {address} was created by an older MLflow than {mlflow.__version__}, "
            "and was left unchanged: that MLflow could not open it once it was migrated. Use "
            "a separate store, as in --tracking-uri stagebench.db; or back this one up "
            "and run `mlflow db upgrade` on it"
        )
    with sqlite.create_lock(address.file):
        if _read_revision(address) == revision:
            _upgrade_database(address.file, revision)


@cache
def _list_known_revisions() -> list[str]:
    """Return the schema revisions of the installed MLflow version, newest first."""
    migration_scripts = ScriptDirectory(str(files("mlflow.store.db_migrations")))
    return [script.revision for script in migration_scripts.walk_revisions()]


def _read_revision(address: Address) -> str | None:
    import sqlalchemy

    engine = sqlalchemy.create_engine(address.uri, poolclass=sqlalchemy.NullPool)
    with engine.connect() as connection:
        if not sqlalchemy.inspect(connection).has_table("alembic_version"):
            return None
        return connection.execute(
            sqlalchemy.text("SELECT version_num FROM alembic_version")
        ).scalar()


def _is_created_by_stagebench(database_path: Path) -> bool:
    query = """
        SELECT MIN(tagged.creation_time) - (SELECT MIN(creation_time) FROM experiments)
        FROM experiments tagged JOIN experiment_tags USING (experiment_id)
        WHERE key = 'stagebench.format'
    """
    with closing(sqlite3.connect(f"{database_path.as_uri()}?mode=ro", uri=True)) as connection:
        try:
            delay_ms = connection.execute(query).fetchone()[0]
        except sqlite3.OperationalError:  # the schema predates stagebench
            return False
    return delay_ms is not None and delay_ms < MAX_CREATION_DELAY_MS


def _upgrade_database(database_path: Path, revision: str) -> None:
    """Back up `database_path` and migrate a copy, so that the upgrade is atomic."""
    backup_path, copy_path = (
        database_path.with_name(f"{database_path.name}.{suffix}")
        for suffix in (f"{revision}.bak", "building")
    )
    with (
        closing(sqlite3.connect(database_path)) as source_connection,
        closing(sqlite3.connect(backup_path)) as backup_connection,
    ):
        source_connection.backup(backup_connection)
    shutil.copyfile(backup_path, copy_path)
    command = [sys.executable, "-m", "mlflow", "db", "upgrade", build_sqlite_uri(copy_path)]
    upgrade_process = subprocess.run(command, capture_output=True, text=True)
    if upgrade_process.returncode:
        copy_path.unlink()
        last_error_line = upgrade_process.stderr.strip().rpartition("\n")[2]
        raise BadInput(
            f"the store {database_path} could not be upgraded, "
            f"and was left unchanged: {last_error_line}"
        )
    copy_path.replace(database_path)
    print(
        f"Upgraded {database_path} for this MLflow. The backup is {backup_path.name}.",
        file=sys.stderr,
    )
