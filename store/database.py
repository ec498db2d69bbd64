"""Opening the database, and the rules that make a commit survive a power cut."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import sqlalchemy as sql
from sqlalchemy.exc import DBAPIError

from store.errors import StoreError
from store.files import write_atomically
from store.schema import REVISION
from store.transaction import Recall, Transaction

MIGRATIONS = Path(__file__).parent / "migrations"
PATIENCE_SECONDS = 60.0


class Database:
    """One connection, for one thread. Only simulations turn `durable` off."""

    def __init__(
        self, path: Path, *, durable: bool = True, patience: float = PATIENCE_SECONDS
    ) -> None:
        self.path = path
        self._durable = durable
        self._patience = patience
        self._recall, self._data_version = Recall(), [0]
        self._joint: Transaction | None = None
        self._spoilt = False
        self._engine = sql.create_engine("sqlite://", creator=self._connect, poolclass=sql.NullPool)
        with self._explained():
            self._connection = self._engine.connect()

    @classmethod
    def create(cls, path: Path, *, durable: bool = True) -> "Database":
        if path.exists():
            raise StoreError(f"{path} already exists")
        write_atomically(path, b"", durable=durable)
        database = cls(path, durable=durable)
        database._migrate()
        return database

    @classmethod
    def open(
        cls, path: Path, *, durable: bool = True, patience: float = PATIENCE_SECONDS
    ) -> "Database":
        """Never makes a database: an empty ledger would hand out spent budget again."""
        database = cls(path, durable=durable, patience=patience)
        with database.read() as tx:
            revision = tx.connection.scalar(sql.text("SELECT version_num FROM alembic_version"))
        if revision is None or revision > REVISION:
            raise StoreError(f"{path} was written by a newer edge-agent; upgrade this one")
        if revision < REVISION:
            database._migrate()
        return database

    def read(self) -> AbstractContextManager[Transaction]:
        return self._shared() if self._joint else self._transaction("BEGIN")

    def write(self) -> AbstractContextManager[Transaction]:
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
                raise StoreError(f"cannot use {self.path}: a part of a joint commit failed")

    def damage(self) -> list[str]:
        """What SQLite's own check finds wrong."""
        with self.read() as tx:
            findings = tx.connection.exec_driver_sql("PRAGMA quick_check").scalars()
            return [finding for finding in findings if finding != "ok"]

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _shared(self) -> Iterator[Transaction]:
        assert self._joint
        try:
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
                    self._data_version = version
                    self._recall.forget()
                yield Transaction(self._connection, self._recall)
        except BaseException:
            self._recall.forget()
            raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, sqlite3.Error) as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            raise StoreError(f"cannot use {self.path}: {cause}") from error

    def _connect(self) -> sqlite3.Connection:
        address = f"{self.path.absolute().as_uri()}?mode=rw"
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
        from alembic import command
        from alembic.config import Config

        config = Config()
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        with self.write() as tx:
            config.attributes["connection"] = tx.connection
            command.upgrade(config, REVISION)
