"""A disk that keeps only what POSIX promises, worked out from the calls that shim.c logs.

Syncing a file saves its contents, and syncing a folder saves its names. A power cut may keep any
of the other changes, sector by sector. A failed sync of a file loses its changes for good, as on
Linux, although they can still be read until the cut.

A tree is a dict from each name to a file's bytes or to another tree.
"""

import ctypes
import io
import math
import os
import shutil
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import NamedTuple

_SECTOR = 512
_SHIM = ctypes.CDLL(None)


class Call(NamedTuple):
    kind: str
    worked: bool
    offset: int
    path: PurePath
    data: bytes

    def __str__(self):
        return f"{self.kind} {self.path}"


def calls_so_far():
    return ctypes.c_long.in_dll(_SHIM, "shim_calls").value


@contextmanager
def recording(folder, failing=range(0), error=0):
    """The list is filled at the end. The calls with the numbers in `failing` get that error."""
    calls = []
    with tempfile.TemporaryFile() as file:
        span = map(ctypes.c_long, (failing.start, failing.stop - 1))
        _SHIM.shim_start(bytes(folder), file.fileno(), *span, error)
        try:
            yield calls
        finally:
            _SHIM.shim_stop()
        file.seek(0)
        log = io.BytesIO(file.read())
    while line := log.readline().decode():
        kind, worked, offset, size, path = line.rstrip("\n").split(" ", 4)
        calls.append(Call(kind, worked == "1", int(offset), PurePath(path), log.read(int(size))))


def read_tree(folder):
    return {
        path.name: read_tree(path) if path.is_dir() else path.read_bytes()
        for path in folder.iterdir()
    }


def write_tree(folder, tree):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, held in tree.items():
        if isinstance(held, dict):
            write_tree(folder / name, held)
        else:
            (folder / name).write_bytes(held)


@dataclass
class Change:
    """`edit` is new names for a folder, and for a file an offset and bytes or a new length."""

    at: int
    place: str
    edit: dict | tuple | int
    synced_at: float | None = None


@dataclass
class _Inode:
    first: dict | bytes
    changes: list[Change] = field(default_factory=list)
    names: dict = field(default_factory=dict)


class Disk:
    def __init__(self, tree, calls):
        self._root, self.end = _inode_of(tree), len(calls)
        for at, call in enumerate(calls):
            if call.worked or call.kind == "sync":
                self._follow(at, call)

    def after_cut(self, point, keeps):
        """The tree after `point` calls, with the unsynced changes for which `keeps` is true."""

        def survives(change):
            synced = change.synced_at is not None and change.synced_at < point
            return change.at < point and (synced or keeps(change))

        return _rebuilt(self._root, survives)

    def _follow(self, at, call):
        place, name = "".join(call.path.parts[:1]), call.path.name
        if call.kind == "sync":
            inode = self._find(call.path)
            if call.worked or isinstance(inode.first, bytes):
                for change in inode.changes:
                    if change.synced_at is None:
                        change.synced_at = at if call.worked else math.inf
        elif call.kind == "truncate":
            self._find(call.path).changes.append(Change(at, place, call.offset))
        elif call.kind == "write":
            self._find(call.path).changes += (Change(at, place, each) for each in _sectors(call))
        else:
            folder = self._find(call.path.parent)
            edit = {name: {"create": _Inode(b""), "mkdir": _Inode({})}.get(call.kind)}
            if call.kind == "rename":
                target = Path(os.fsdecode(call.data))
                assert target.parent.match(f"*/{call.path.parent}"), "it changed folders"
                edit[target.name] = folder.names[name]
            folder.names |= edit
            folder.changes.append(Change(at, place, edit))

    def _find(self, path):
        inode = self._root
        for name in path.parts:
            inode = inode.names[name]
        return inode


def _inode_of(held):
    if isinstance(held, bytes):
        return _Inode(held)
    names = {name: _inode_of(each) for name, each in held.items()}
    return _Inode(names, names=dict(names))


def _sectors(call):
    start, end = call.offset, call.offset + len(call.data)
    while start < end:
        stop = min(end, start - start % _SECTOR + _SECTOR)
        yield start, call.data[start - call.offset : stop - call.offset]
        start = stop


def _rebuilt(inode, survives):
    edits = [change.edit for change in inode.changes if survives(change)]
    if isinstance(inode.first, dict):
        names = dict(inode.first)
        for edit in edits:
            names |= edit
        return {name: _rebuilt(each, survives) for name, each in names.items() if each}
    if not edits:
        return inode.first
    contents = bytearray(inode.first)
    for edit in edits:
        if isinstance(edit, int):
            contents = contents[:edit].ljust(edit, b"\0")
        else:
            offset, data = edit
            contents += bytes(max(0, offset - len(contents)))
            contents[offset : offset + len(data)] = data
    return bytes(contents)
