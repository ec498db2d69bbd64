"""Delimited text, as people, Windows and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from edge_agent.errors import BadInput
from edge_agent.readers.text import open_text

DELIMITERS = "\t;|,"  # The comma is last, because it also turns up in numbers and names.
ALIGNED = "  "  # a printed report, whose columns stand two or more spaces apart
HEADER_WITHIN_ROWS = 100
MAX_LINE = 8_000_000
MAX_COLUMNS = 1_000_000

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"))
_GROUPING = {mark: rf"[{other} '\u2019\xa0\u202f]" for mark, other in (".,", ",.")}
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:[1-9]\d{{0,2}}(?:{group}\d{{3}})+|\d+|(?=[{mark}]\d))"
        rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?"
    )
    for mark, group in _GROUPING.items()
}
_TRUTH = {"true": "1", "false": "0"}


def column_key(name: str) -> str:
    """A column's name without the differences that people don't see."""
    return " ".join(name.translate(_INVISIBLE).replace("_", " ").split()).casefold()


@dataclass(frozen=True)
class Table:
    path: Path
    delimiter: str
    header: tuple[str, ...]
    header_line: int  # its last, if a name has a line break in it

    def column(self, *names: str) -> int | None:
        """The index of the column that has one of these names."""
        keys = {column_key(name) for name in names}
        found = [index for index, name in enumerate(self.header) if column_key(name) in keys]
        if len(found) > 1:
            first, second = (f"{index + 1} ({self.header[index]!r})" for index in found[:2])
            raise BadInput(
                f"{self.path}, line {self.header_line}: "
                f"columns {first} and {second} could both be meant; rename one"
            )
        return found[0] if found else None

    def describe_columns(self) -> str:
        names = [repr(name[:40]) for name in self.header]
        if len(names) > 12:
            names[8:-3] = ["..."]
        return ", ".join(names)

    def rows(self, ignore: re.Pattern[str] | None = None) -> Iterator[tuple[int, list[str]]]:
        """The line number and cells of each row, as wide as the header. Cells keep their spaces.

        Empty rows, comments, repeats of the header and rows that start with `ignore` are left out.
        """
        width = len(self.header)
        with open_text(self.path) as file:
            lines = islice(iter(lambda: file.readline(MAX_LINE), ""), self.header_line, None)
            # Strict, or a stray quote would swallow the rows after it without a word.
            reader = _reader(lines, self.delimiter, strict=True)
            next_line = self.header_line + 1
            try:
                for cells in reader:
                    line, next_line = next_line, self.header_line + reader.line_num + 1
                    if not any(cells) or not "".join(cells).strip(" \t\xa0\x1a"):
                        continue
                    if cells[0].startswith("#") and (len(cells) != width or not any(cells[1:])):
                        continue
                    if self.header[0] in cells[0] and _names(cells) == self.header:
                        continue
                    if ignore and ignore.match("".join(cells)):
                        continue
                    yield line, cells if len(cells) == width else self._fitted(line, cells)
            except csv.Error as error:
                raise BadInput(
                    f"{self.path}, line {next_line}: a stray or unclosed quote ({error})"
                ) from None

    def decimal_mark(self, columns: Sequence[int], ignore: re.Pattern[str] | None = None) -> str:
        """The point or the comma, as the first number that can be read only one way has it."""
        doubtful: dict[str, tuple[int, str]] = {}
        for line, cells in self.rows(ignore):
            row = "".join(cells)
            if "." not in row and "," not in row:
                continue
            for cell in (cells[index] for index in columns):
                marks = [mark for mark in ".," if _NUMBER[mark].fullmatch(_tidy(cell))]
                if len(marks) == 1:
                    return marks[0]
                if marks and ("." in cell or "," in cell):
                    doubtful.setdefault("." if "." in cell else ",", (line, cell.strip()))
        # Spreadsheets separate with semicolons where the comma is the decimal mark.
        usual, other = (",", ".") if self.delimiter == ";" else (".", ",")
        if other in doubtful:
            line, cell = doubtful[other]
            raise BadInput(
                f"{self.path}, line {line}: the {other!r} in {cell} could mark thousands or "
                f"decimals; write {cell.replace(other, '')} or {cell}0"
            )
        return usual

    def _fitted(self, line: int, cells: list[str]) -> list[str]:
        width = len(self.header)
        if self.delimiter != ALIGNED and "".join(cells[width:]).strip():
            raise BadInput(
                f"{self.path}, line {line}: {len(cells)} cells, but the header has {width}; "
                f"put quotes around a cell that holds {self.delimiter!r}"
            )
        return cells[:width] + [""] * (width - len(cells))


def read_table(
    path: Path,
    *known: str | re.Pattern[str],
    aligned: bool = False,
    most_columns: int = MAX_COLUMNS,
) -> Table:
    """Find the delimiter and the header, which is the widest row that holds a `known` name.

    If none does it is the widest row, so that the caller can say which columns there are.
    With `aligned`, a file that has no such header may be a printed report.
    """
    with open_text(path) as file:
        sample = file.read(MAX_LINE)
    if "\0" in sample:
        raise BadInput(f"{path} is damaged or is not text")
    declared = re.match(r'"?sep=([^"\n])', sample, re.IGNORECASE)
    names = {column_key(name) for name in known if isinstance(name, str)}
    patterns = [name for name in known if not isinstance(name, str)]

    def likeness(table: Table) -> tuple[bool, int]:
        keys = [column_key(name) for name in table.header if name]
        named = any(key in names or any(each.fullmatch(key) for each in patterns) for key in keys)
        return named, sum(not _is_number(key) for key in keys) + named * len(keys)

    candidates = [
        candidate
        for delimiter in (declared[1] if declared else DELIMITERS)
        for candidate in _first_rows(path, sample, delimiter, most_columns)
    ]
    if not candidates:
        raise BadInput(f"{path} is empty")
    best = max(candidates, key=likeness)
    if aligned and not likeness(best)[0]:
        best = max([best, *_first_rows(path, sample, ALIGNED, most_columns)], key=likeness)
    return best


def plain_number(cell: str, decimal_mark: str) -> str | None:
    """The cell's number as Python writes it, or None if it holds no number."""
    text = _tidy(cell)
    if not _NUMBER[decimal_mark].fullmatch(text):
        return _TRUTH.get(text.lower())
    return re.sub(_GROUPING[decimal_mark], "", text).replace(",", ".")


def _is_number(cell: str) -> bool:
    return any(number.fullmatch(cell) for number in _NUMBER.values())


def _tidy(cell: str) -> str:
    return cell.translate(_INVISIBLE).strip().replace("−", "-")


def _names(cells: Sequence[str]) -> tuple[str, ...]:
    names = [" ".join(cell.translate(_INVISIBLE).split()) for cell in cells]
    while names and not names[-1]:
        names.pop()
    if names:
        names[0] = names[0].removeprefix("# ")  # as numpy writes a header
    return tuple(names)


def _reader(lines: Iterable[str], delimiter: str, *, strict: bool) -> Any:
    if delimiter == ALIGNED:
        lines, delimiter = (re.sub(r"\s{2,}", "\t", line.strip()) for line in lines), "\t"
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _first_rows(path: Path, sample: str, delimiter: str, most_columns: int) -> Iterator[Table]:
    reader = _reader(io.StringIO(sample), delimiter, strict=False)
    widest = 0
    try:
        for cells in islice(reader, HEADER_WITHIN_ROWS):
            if any(islice(cells, most_columns, None)):
                raise BadInput(f"{path} has more than {most_columns:,} columns")
            names = _names(cells[:most_columns])
            filled = sum(map(bool, names))
            # A row of numbers under a row as wide is data, even if its label is "target".
            if filled > widest or (names and not any(map(_is_number, names))):
                yield Table(path, delimiter, names, reader.line_num)
            widest = max(widest, filled)
    except csv.Error:
        return  # With the wrong delimiter a whole line is one cell, and may pass csv's limit.
