"""Finding damage in a database, and the mark by which every process that uses it then knows."""

import os
import sqlite3
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sql

from store import schema
from store.errors import DamagedError

_CODES = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB
_PHRASES = "Could not decode to UTF-8", "no such table", "no such column", "unsupported file format"
# These hold only raw bytes and numbers, in which any value can be read.
_NOT_DECODED = schema.blobs, schema.record_hashes


class Mark:
    """An empty file beside the database, since it must be made when the disk is full too."""

    def __init__(self, database: Path) -> None:
        self._database = database
        self._path = database.with_name(f"{database.name}.damaged")
        self._finding: str | None = None

    def set(self, finding: object) -> DamagedError:
        self._finding = " ".join(str(finding).split())
        with suppress(OSError):
            self._path.touch()
        return self.error()

    def clear(self) -> None:
        self._finding = None
        if self.is_set():  # On a read-only disk, even unlinking nothing fails.
            self._path.unlink(missing_ok=True)

    def is_set(self) -> bool:
        return self._finding is not None or os.access(self._path, os.F_OK)

    def error(self) -> DamagedError:
        return explained(self._database, self._finding)


def explained(database: Path, finding: str | None) -> DamagedError:
    detail = f" ({finding})" if finding else ""
    return DamagedError(
        f"{database} is damaged{detail}, so training and sending have stopped. It holds the "
        "privacy ledger, so no new one is made; keep the folder for your engineer"
    )


def is_sign(error: BaseException | None) -> bool:
    """Whether only a damaged file raises this."""
    if isinstance(error, sqlite3.Error):
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        return primary_code in _CODES or str(error).startswith(_PHRASES)
    return isinstance(error, schema.UndecodableError)


def search(connection: sql.Connection) -> str | None:
    """Read everything. Returns what SQLite's own check finds, or raises a sign of damage."""
    if (finding := connection.exec_driver_sql("PRAGMA integrity_check(1)").scalar()) != "ok":
        return str(finding)
    for table in schema.metadata.tables.values():
        if table not in _NOT_DECODED:
            with connection.execute(table.select()) as rows:
                for _ in rows:
                    pass
    return None
