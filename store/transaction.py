"""Reading and writing rows inside one transaction.

Keyword filters compare columns for equality; a tuple means any of its values.
"""

import gc
import sqlite3
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import sqlalchemy as sql
from sqlalchemy import Table
from sqlalchemy.dialects.sqlite import insert

from store import schema

type Row = sql.Row[Any]
type _Shape = tuple[tuple[str, bool], ...]

_QUESTIONS_RECALLED, _ROWS_RECALLED = 256, 1024


class Recall:
    """Answers to recent queries. A daemon asks the same ones far more often than they change."""

    def __init__(self) -> None:
        self._answers: defaultdict[Table, dict[object, Sequence[Row]]] = defaultdict(dict)

    def ask(
        self, table: Table, question: object, query: Callable[[], Sequence[Row]]
    ) -> Sequence[Row]:
        answers = self._answers[table]
        if (rows := answers.get(question)) is None:
            rows = query()
            if len(answers) >= _QUESTIONS_RECALLED:
                answers.clear()
            if len(rows) <= _ROWS_RECALLED:
                answers[question] = rows
        return rows

    def forget(self, table: Table | None = None) -> None:
        (self._answers if table is None else self._answers[table]).clear()


class Transaction:
    """Rows and facts may be shared with later callers, so nobody changes one in place."""

    def __init__(self, connection: sql.Connection, recall: Recall) -> None:
        self.connection = connection
        self._recall = recall

    def all(self, table: Table, **where: Any) -> Sequence[Row]:
        """Matching rows, in the order of the primary key."""
        return self._read(table, None, where)

    def latest(self, table: Table, limit: int, **where: Any) -> Sequence[Row]:
        """The last matching rows, newest first."""
        return self._read(table, limit, where)

    def find(self, table: Table, **where: Any) -> Row | None:
        return next(iter(self._read(table, 1, where)), None)

    def get(self, table: Table, **where: Any) -> Row:
        """A row that must exist."""
        (row,) = self._read(table, 1, where)
        return row

    def insert(self, table: Table, **values: Any) -> int:
        return self._write(table, _insert(table), values).lastrowid

    def put(self, table: Table, **values: Any) -> None:
        """Insert the row, or set these columns in the one that has its primary key."""
        self._write(table, _put(table, tuple(values)), values)

    def update(self, table: Table, where: Mapping[str, Any], **values: Any) -> None:
        self._write(table, _update(table, _shape(where)), _bound(where) | values)

    def delete(self, table: Table, **where: Any) -> None:
        self._write(table, _delete(table, _shape(where)), _bound(where))

    def fact(self, key: str, default: Any = None) -> Any:
        row = self.find(schema.facts, key=key)
        return default if row is None or row.value is None else row.value

    def set_fact(self, key: str, value: Any) -> None:
        self.put(schema.facts, key=key, value=value)

    def add_blob(self, data: bytes) -> int:
        return self.insert(schema.blobs, data=data)

    def add_large_blob(self, *parts: memoryview) -> int:
        """Written in place. SQLite makes two copies of a value that it is given whole."""
        room = sql.func.zeroblob(sum(part.nbytes for part in parts))
        blob_id = self._write(schema.blobs, schema.blobs.insert().values(data=room), {}).lastrowid
        with self._open_blob(blob_id, readonly=False) as blob:
            for part in parts:
                blob.write(part)
        return blob_id

    def blob(self, blob_id: int, offset: int = 0, length: int = -1) -> bytes:
        # SQL's substr() would load the whole value to return a part of it.
        with self._open_blob(blob_id, readonly=True) as blob:
            blob.seek(offset)
            return bytes(blob.read(length))

    def drop_blob(self, blob_id: int | None) -> None:
        if blob_id is not None:
            self.delete(schema.blobs, id=blob_id)

    def _open_blob(self, blob_id: int, *, readonly: bool) -> sqlite3.Blob:
        driver = self.connection.connection.driver_connection
        assert isinstance(driver, sqlite3.Connection)
        _drop_dead_references(driver)
        return driver.blobopen("blobs", "data", blob_id, readonly=readonly)

    def _read(self, table: Table, limit: int | None, where: Mapping[str, Any]) -> Sequence[Row]:
        def query() -> Sequence[Row]:
            statement = _select(table, _shape(where), limit)
            return self.connection.execute(statement, _bound(where)).all()

        return self._recall.ask(table, (limit, *where.items()), query)

    def _write(
        self, table: Table, statement: sql.Executable, values: Mapping[str, Any]
    ) -> sql.CursorResult[Any]:
        self._recall.forget(table)
        return self.connection.execute(statement, values)


def _drop_dead_references(driver: sqlite3.Connection) -> None:
    """A connection lists every blob that it ever opened, and never prunes (CPython gh-144424)."""
    for held in gc.get_referents(driver):
        if isinstance(held, list):
            held[:] = [each for each in held if type(each) is not weakref.ref or each() is not None]


# Statements are cached by their shape, because building one costs more than running it.


def _shape(where: Mapping[str, Any]) -> _Shape:
    return tuple((name, isinstance(value, tuple)) for name, value in where.items())


def _bound(where: Mapping[str, Any]) -> dict[str, Any]:
    return {f"where_{name}": value for name, value in where.items()}


def _conditions(table: Table, shape: _Shape) -> list[sql.ColumnElement[bool]]:
    return [
        table.c[name].in_(sql.bindparam(f"where_{name}", expanding=True))
        if several
        else table.c[name] == sql.bindparam(f"where_{name}")
        for name, several in shape
    ]


@cache
def _select(table: Table, shape: _Shape, limit: int | None) -> sql.Select[Any]:
    """With a limit, the last rows and newest first."""
    order = (column if limit is None else column.desc() for column in table.primary_key)
    return table.select().where(*_conditions(table, shape)).order_by(*order).limit(limit)


@cache
def _insert(table: Table) -> sql.Insert:
    return table.insert()


@cache
def _put(table: Table, names: tuple[str, ...]) -> sql.Insert:
    statement = insert(table)
    changes = {name: statement.excluded[name] for name in names}
    return statement.on_conflict_do_update(list(table.primary_key), set_=changes)


@cache
def _delete(table: Table, shape: _Shape) -> sql.Delete:
    return table.delete().where(*_conditions(table, shape))


@cache
def _update(table: Table, shape: _Shape) -> sql.Update:
    return table.update().where(*_conditions(table, shape))
