"""Opening a user's file, and turning its bytes into text."""

import codecs
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from edge_agent.errors import BadInput
from scheduler.units import format_size

_SPREADSHEET_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeDecodeError) or error.encoding != "utf-8":
        raise error
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("as-windows-1252", _as_windows_1252)


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror or error}") from None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, UTF-16 or Windows-1252, with or without a byte-order mark; lines end in `\\n`."""
    with open_bytes(path) as file:
        head = file.peek(4)[:4]
        if head in _SPREADSHEET_SIGNATURES:
            raise BadInput(f"{path} is a spreadsheet or an archive, not text; save it as CSV")
        try:
            with io.TextIOWrapper(file, json.detect_encoding(head), "as-windows-1252") as text:
                yield text
        except UnicodeError:
            raise BadInput(f"{path} is damaged or is not text; save it as UTF-8") from None


def read_text(path: Path, limit: int) -> str:
    with open_text(path) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise BadInput(f"{path} is larger than the limit of {format_size(limit)}")
    if "\0" in text:
        raise BadInput(f"{path} is damaged or is not text")
    return text.removesuffix("\x1a")  # DOS's end-of-file mark


@contextmanager
def located(path: Path, place: str) -> Iterator[None]:
    """Report a ValueError, such as the scheduler's, as bad input at a place in a file."""
    try:
        yield
    except ValueError as error:
        raise BadInput(f"{path}, {place}: {error}") from None
