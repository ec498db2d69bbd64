"""Opening the database, and the rules that make a commit survive a power cut."""

import errno
import re
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import sqlalchemy as sql
from sqlalchemy.exc import DBAPIError
lazy from alembic import command
lazy from alembic.config import Config

from store import damage
from store.errors import DamagedError, StoreError
from store.files import sync_folder, write_atomically
from store.schema import REVISION, UndecodableError
from store.transaction import Recall, Transaction

MIGRATIONS = Path(__file__).parent / "migrations"
PATIENCE_SECONDS = 60.0
_NEWER = "was written by a newer edge-agent: upgrade edge-agent here, or restart it if you have"
_FULL = "the disk is full. Nothing stored is lost; make room"
_UNREAD, _IN_DOUBT = object(), object()


class Database:
    """One connection, for one thread. Only simulations turn `durable` off."""

    def __init__(
        self, path: Path, *, durable: bool = True, patience: float = PATIENCE_SECONDS
    ) -> None:
        self.path = path
        self._durable = durable
        self._patience = patience
        self._recall = Recall()
        self._data_version: object = _UNREAD
        self._joint: Transaction | None = None
        self._spoilt = False
        self._mark = damage.Mark(path)
        self._inode = _inode(path)
        self._engine = sql.create_engine("sqlite://", creator=self._connect, poolclass=sql.NullPool)
        try:
            with self._explained():
                self._connection = self._engine.connect()
        except UnicodeDecodeError:  # SQLite's complaint quotes the damaged text of a schema.
            raise self._mark.set("its schema is not text") from None

    @classmethod
    def create(cls, path: Path, *, durable: bool = True) -> Database:
        if path.exists():
            raise StoreError(f"{path} already exists")
        write_atomically(path, b"", durable=durable)
        damage.Mark(path).clear()
        database = cls(path, durable=durable)
        try:
            database._migrate()
        except BaseException:
            database.close()
            raise
        return database

    @classmethod
    def open(
        cls, path: Path, *, durable: bool = True, patience: float = PATIENCE_SECONDS
    ) -> Database:
        """Never makes a database: an empty ledger would hand out spent budget again."""
        database = cls(path, durable=durable, patience=patience)
        try:
            if database._revision() < REVISION:
                database._migrate()
        except BaseException:
            database.close()
            raise
        return database

    def read(self) -> AbstractContextManager[Transaction]:
        return self._shared() if self._joint else self._transaction("BEGIN")

    def write(self) -> AbstractContextManager[Transaction]:
        """Refused once damage is known. Nothing is charged, queued or sent without a write."""
        if fault := self.fault():
            self._spoilt = True
            raise fault
        # Taking the lock first means that what was read is still true at the commit.
        return self._shared() if self._joint else self._transaction("BEGIN IMMEDIATE")

    @contextmanager
    def one_commit(self) -> Iterator[None]:
        """Every transaction inside is part of one. If any fails, even unnoticed, none is kept."""
        with self.write() as self._joint:
            self._spoilt = False
            try:
                yield
            finally:
                self._joint = None
            if self._spoilt:
                raise self._spoiling()

    def fault(self) -> DamagedError | None:
        """Damage that any process has met so far. Asking reads nothing from the database."""
        if _inode(self.path) != self._inode:
            return DamagedError(
                f"{self.path} was removed or replaced while in use, so training and sending have "
                "stopped; put the file back, and restart the daemon"
            )
        return self._mark.error() if self._mark.is_set() else None

    def check(self) -> None:
        """Look for damage everywhere. Only finding none lets a marked database be written again."""
        with self.read() as tx:
            if finding := damage.search(tx.connection):
                raise self._mark.set(finding)
            self._driver.execute("PRAGMA shrink_memory")  # The search has filled the page cache.
        self._mark.clear()

    def close(self) -> None:
        self._connection.close()

    def close_as(self, path: Path) -> None:
        """Give a new database its name, free of whatever an earlier one of that name left."""
        self.close()
        damage.Mark(path).clear()
        path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
        sync_folder(self.path.parent, durable=self._durable)
        self.path.replace(path)
        sync_folder(self.path.parent, durable=self._durable)

    def _revision(self) -> str:
        with self.read():
            revision = self._stored_revision()
        if not revision:
            # Whoever opens it sees this, so it needs no mark; and it may be only half made yet.
            raise damage.explained(self.path, "it does not say which schema it has")
        return revision

    def _stored_revision(self) -> str:
        """Empty where there is none."""
        if not self._driver.execute("PRAGMA table_info(alembic_version)").fetchall():
            return ""
        found = self._driver.execute("SELECT max(version_num) FROM alembic_version").fetchall()
        return revision if re.fullmatch(r"\d{4}", revision := str(found[0][0])) else ""

    def _spoiling(self) -> StoreError:
        return StoreError(f"cannot use {self.path}: a part of a joint commit failed")

    @contextmanager
    def _shared(self) -> Iterator[Transaction]:
        assert self._joint
        try:
            # After some errors SQLite rolls back, and would then commit each statement alone.
            if not self._driver.in_transaction:
                raise self._spoiling()
            with self._explained():
                yield self._joint
        except BaseException:
            self._spoilt = True
            raise

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Transaction]:
        try:
            with self._explained(), self._connection.begin():
                self._driver.execute(begin)
                # This takes the read lock, and changes when any other connection has committed.
                version = self._driver.execute("PRAGMA data_version").fetchall()
                if version != self._data_version:
                    # A later release's command or worker may migrate it under a running daemon.
                    if self._stored_revision() > REVISION:
                        raise StoreError(f"{self.path} {_NEWER}")
                    self._complete_last_commit()
                    self._data_version = version
                    self._recall.forget()
                yield Transaction(self._connection, self._recall)
        except BaseException as error:
            self._recall.forget()
            if isinstance(error, StoreError):
                self._data_version = _IN_DOUBT
                # A commit that timed out is still open, and would lock out every other process.
                with suppress(sqlite3.Error):
                    self._driver.rollback()
            raise

    def _complete_last_commit(self) -> None:
        """A commit shows once its journal is unlinked, but lasts only once the folder is synced.

        Its writer may have failed or been killed in between, and a receipt must not rest on that.
        """
        try:
            sync_folder(self.path.parent, durable=self._durable)
        except OSError as error:
            # A disk that has gone read-only may still be looked at.
            if error.errno != errno.EROFS or self._data_version is not _UNREAD:
                raise StoreError(f"cannot use {self.path}: {error.strerror}") from error

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, sqlite3.Error, UndecodableError) as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            if damage.is_sign(cause):
                raise self._mark.set(cause) from error
            if getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                raise StoreError(f"cannot use {self.path}: {_FULL}") from error
            raise StoreError(f"cannot use {self.path}: {cause}") from error

    def _connect(self) -> sqlite3.Connection:
        # Path.as_uri() would load an HTTP client into every command.
        address = f"file://{quote(bytes(self.path.absolute()))}?mode=rw"
        self._driver = sqlite3.connect(
            address, timeout=self._patience, isolation_level=None, uri=True
        )
        self._driver.execute("PRAGMA foreign_keys = ON")
        # A rollback journal, because WAL can lose commits and, before SQLite 3.51.3, corrupt.
        if self._durable:
            self._driver.execute("PRAGMA synchronous = EXTRA")
        else:
            self._driver.execute("PRAGMA synchronous = OFF")
            self._driver.execute("PRAGMA journal_mode = MEMORY")
        return self._driver

    def _migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        # Not `write`: only a database of today's schema can be checked, and so lose its mark.
        with self._transaction("BEGIN IMMEDIATE") as tx:
            config.attributes["connection"] = tx.connection
            command.upgrade(config, REVISION)


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None
