"""Reading and writing rows inside one transaction.

Keyword filters compare columns for equality; a tuple means any of its values.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import sqlalchemy as sql
from sqlalchemy import Table
from sqlalchemy.dialects.sqlite import insert

from store import schema

Row: TypeAlias = sql.Row[Any]
_Shape: TypeAlias = tuple[tuple[str, bool], ...]


class Transaction:
    def __init__(self, connection: sql.Connection) -> None:
        self.connection = connection
        self._facts: dict[str, Any] = {}

    def all(self, table: Table, **where: Any) -> Sequence[Row]:
        """Matching rows, in the order of the primary key."""
        return self.connection.execute(_select(table, _shape(where)), _bound(where)).all()

    def latest(self, table: Table, limit: int, **where: Any) -> Sequence[Row]:
        """The last matching rows, newest first."""
        return self.connection.execute(_latest(table, _shape(where), limit), _bound(where)).all()

    def find(self, table: Table, **where: Any) -> Row | None:
        return next(iter(self.latest(table, 1, **where)), None)

    def get(self, table: Table, **where: Any) -> Row:
        """A row that must exist."""
        return self.connection.execute(_select(table, _shape(where)), _bound(where)).one()

    def insert(self, table: Table, **values: Any) -> int:
        return self.connection.execute(_insert(table), values).lastrowid

    def put(self, table: Table, **values: Any) -> None:
        """Insert the row, or set these columns in the one that has its primary key."""
        self.connection.execute(_put(table, tuple(values)), values)

    def update(self, table: Table, where: Mapping[str, Any], **values: Any) -> None:
        self.connection.execute(_update(table, _shape(where)), _bound(where) | values)

    def delete(self, table: Table, **where: Any) -> None:
        self.connection.execute(_delete(table, _shape(where)), _bound(where))

    def fact(self, key: str, default: Any = None) -> Any:
        if key not in self._facts:
            row = self.find(schema.facts, key=key)
            self._facts[key] = row and row.value
        return default if self._facts[key] is None else self._facts[key]

    def set_fact(self, key: str, value: Any) -> None:
        self.put(schema.facts, key=key, value=value)
        self._facts.pop(key, None)

    def add_blob(self, data: bytes) -> int:
        return self.insert(schema.blobs, data=data)

    def blob(self, blob_id: int, offset: int = 0, length: int = -1) -> bytes:
        # SQL's substr() would load the whole value to return a part of it.
        driver: Any = self.connection.connection.driver_connection
        with driver.blobopen("blobs", "data", blob_id, readonly=True) as blob:
            blob.seek(offset)
            return bytes(blob.read(length))

    def drop_blob(self, blob_id: int | None) -> None:
        if blob_id is not None:
            self.delete(schema.blobs, id=blob_id)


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
def _select(table: Table, shape: _Shape) -> sql.Select[Any]:
    return table.select().where(*_conditions(table, shape)).order_by(*table.primary_key)


@cache
def _latest(table: Table, shape: _Shape, limit: int) -> sql.Select[Any]:
    newest_first = (column.desc() for column in table.primary_key)
    return table.select().where(*_conditions(table, shape)).order_by(*newest_first).limit(limit)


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
