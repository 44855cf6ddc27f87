"""The location of a tracking store."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

from stagebench.errors import BadInput

SQLITE = "sqlite:///"


@dataclass(frozen=True)
class Address:
    """A tracking URI whose string form omits credentials."""

    uri: str = field(repr=False)
    file: Path | None
    """The database file of a local SQLite store, otherwise None."""

    @classmethod
    def from_location(cls, location: str | Path | None, relative_to: Path = Path()) -> "Address":
        """Parse a URI or database path, defaulting to `MLFLOW_TRACKING_URI`, then ./mlflow.db."""
        location_text = str(location or os.environ.get("MLFLOW_TRACKING_URI") or "mlflow.db")
        query_string = ""
        location_text = location_text.replace("sqlite+pysqlite:", "sqlite:", 1)
        if location_text.startswith(SQLITE):
            location_text, _, query_string = location_text.removeprefix(SQLITE).partition("?")
            location_text = unquote(
                location_text.removeprefix("file:")
                if "uri=true" in query_string.lower()
                else location_text
            )
        elif location_text.startswith("file:"):
            raise BadInput(
                f"{location_text} is an MLflow file store; use a SQLite file or a server"
            )
        elif "://" in location_text or location_text == "databricks":
            return cls(location_text, None)
        database_path = (relative_to / Path(location_text).expanduser()).resolve()
        if database_path.is_dir():
            raise BadInput(
                f"the store {database_path} is a directory; "
                f"specify a file, such as {database_path}/mlflow.db"
            )
        uri = (
            f"{SQLITE}{quote(database_path.as_uri())}"
            if "uri=true" in query_string.lower()
            else build_sqlite_uri(database_path)
        )
        return cls(f"{uri}?{query_string}" if query_string else uri, database_path)

    @property
    def exists(self) -> bool:
        return self.file is None or (self.file.is_file() and self.file.stat().st_size > 0)

    def redact_credentials(self, text: str) -> str:
        """Return `text` with the credentials of this and any other URI masked."""
        if password_match := re.match(r"[^/]+://[^:]*:(.+)@", self.uri):
            text = text.replace(f":{password_match[1]}@", ":***@")
        return re.sub(r"://[^/\s]*@", "://***@", text)

    def __str__(self) -> str:
        return str(self.file or self.redact_credentials(self.uri).partition("?")[0])


def build_sqlite_uri(database_path: Path) -> str:
    return SQLITE + quote(str(database_path))
