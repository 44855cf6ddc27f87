"""Create a SQLite store atomically, and detect a corrupt one."""

import os
import sqlite3
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import cache
from os.path import samestat
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient

from stagebench.errors import BadInput
from stagebench.storage.address import build_sqlite_uri

MAX_CHECKED_BYTES = 32 * 2**20
"""A larger file skips the integrity check on opening, so only a query detects corruption."""
_is_read_only = ContextVar("is_read_only", default=False)


def create_lock(database_path: Path) -> FileLock:
    return FileLock(database_path.with_name(f"{database_path.name}.lock"))


def create_database(
    database_path: Path, initialize_store: Callable[[MlflowClient], object]
) -> None:
    """Create `database_path` by renaming a temporary file. The caller must hold the lock."""
    # MLflow keeps a connection per URI, so each attempt needs a unique file name.
    temporary_prefix = f"{database_path.name}.building"
    for sibling_path in database_path.parent.iterdir():
        if (
            sibling_path.name.startswith(temporary_prefix)
            or sibling_path.name == f"{database_path.name}-journal"
        ):
            sibling_path.unlink()
    temporary_path = database_path.with_name(f"{temporary_prefix}-{uuid.uuid4().hex[:8]}")
    # Disable fsync: migrations commit hundreds of times, and a crash discards `temporary_path`.
    _register_pragmas(temporary_path, "PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")
    initialize_store(MlflowClient(build_sqlite_uri(temporary_path)))
    with temporary_path.open("rb") as database_file:
        os.fsync(database_file.fileno())
    temporary_path.replace(database_path)


def persist_journal(database_path: Path) -> None:
    """Set journal mode PERSIST, which is as durable as DELETE, for `database_path`.

    SQLite would otherwise create and delete the journal four times for each run.
    """
    _register_pragmas(database_path, "PRAGMA journal_mode = PERSIST")


@cache
def _register_pragmas(database_path: Path, pragmas: str) -> None:
    """Execute `pragmas` on each MLflow connection to `database_path`, unless in WAL mode."""
    from sqlalchemy import Engine, event

    def apply_pragmas(connection: Any, _: object) -> None:
        if not _is_connected_to(connection, database_path):
            return
        if connection.execute("PRAGMA journal_mode").fetchone()[0] == "delete":
            connection.executescript(pragmas)

    event.listen(Engine, "connect", apply_pragmas)


@cache
def reconnect_on_replacement(database_path: Path) -> None:
    """Reconnect when `database_path` is replaced, which makes pooled connections stale."""
    from sqlalchemy import Engine, event
    from sqlalchemy.exc import DisconnectionError

    def record_file_stat(connection: Any, connection_record: Any) -> None:
        if _is_connected_to(connection, database_path):
            connection_record.info[database_path] = database_path.stat()

    def require_same_file(_: object, connection_record: Any, __: object) -> None:
        if (
            database_path in connection_record.info
            and database_path.exists()
            and not samestat(connection_record.info[database_path], database_path.stat())
        ):
            raise DisconnectionError  # SQLAlchemy then reconnects

    event.listen(Engine, "connect", record_file_stat)
    event.listen(Engine, "checkout", require_same_file)


def _is_connected_to(connection: object, database_path: Path) -> bool:
    if not isinstance(connection, sqlite3.Connection):
        return False
    return connection.execute("PRAGMA database_list").fetchone()[2] == str(database_path)


@contextmanager
def disable_row_expiry() -> Iterator[None]:
    """Disable SQLAlchemy's expiry of rows on commit, which takes a fifth of a search's time."""
    _register_commit_listener()
    context_token = _is_read_only.set(True)
    try:
        yield
    finally:
        _is_read_only.reset(context_token)


@cache
def _register_commit_listener() -> None:
    from sqlalchemy import event
    from sqlalchemy.orm import Session

    def disable_expiry(session: Session) -> None:
        if _is_read_only.get():
            session.expire_on_commit = False

    event.listen(Session, "before_commit", disable_expiry)


def check_integrity(database_path: Path) -> None:
    try:
        with closing(
            sqlite3.connect(f"{database_path.as_uri()}?mode=rw", uri=True, timeout=60)
        ) as connection:
            table_names = {row[0] for row in connection.execute("SELECT name FROM sqlite_master")}
            is_small = database_path.stat().st_size <= MAX_CHECKED_BYTES
            check_result = (
                connection.execute("PRAGMA quick_check(1)").fetchone()[0] if is_small else "ok"
            )
    except sqlite3.DatabaseError as error:
        table_names, check_result = set(), str(error)
    if check_result != "ok":
        raise BadInput(
            f"the store {database_path} is damaged and was left unchanged: {check_result}"
        )
    if not {"alembic_version", "experiments", "runs"} <= table_names:
        raise BadInput(f"{database_path} is not an MLflow store, and was left unchanged")
