"""Windows from iCalendar, CSV, STK access reports and Gpredict tables."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from edge_agent.errors import BadInput
from edge_agent.readers.table import ALIGNED, Table, plain_number, read_table
from edge_agent.readers.text import located, read_text
from scheduler.times import parse_time, shows_day_first
from scheduler.units import DAY, parse_duration, parse_rate, parse_size
from scheduler.windows import Once, Rule
lazy from edge_agent.readers.calendar_files import read_calendar

MAX_CHARACTERS = 8_000_000
MAX_WINDOWS = 20_000
MAX_LINES = 400_000
MAX_COLUMNS = 256

# Columns are known by name. A zone or a unit may follow, in brackets or as another word.
_START = r"start|starts|begin|begins|from|open|opens|aos|rise"
_END = r"end|ends|stop|finish|to|until|close|closes|los|set"
_ZONE = r" ?[(\[](.*)[)\]]| (z|zulu|local|lcl|lt|[a-z]{1,2}[sd]t|[cew]?et|[cmp]t|(?:utc|gmt).*)"
_UNIT = r" ?[(\[](.*)[)\]]| (?:in )?([kmg]?i?b[a-z]*(?:/s)?|ms|s|sec[a-z]*|min[a-z]*|h|hours)"
_COLUMNS = {
    field: re.compile(rf"(?:{names})(?:{suffix})?", re.IGNORECASE)
    for field, names, suffix in (
        ("start", rf"(?:window )?(?:{_START})(?: ?time| date ?time| dtg| at)?", _ZONE),
        ("end", rf"(?:window )?(?:{_END})(?: ?time| date ?time| dtg| at)?", _ZONE),
        ("start_date", r"(?:start ?)?date", _ZONE),
        ("end_date", r"(?:end|stop) ?date", _ZONE),
        ("zone", r"(?:time ?)?zone|tz", _ZONE),
        ("duration", r"duration|length", _UNIT),
        ("rate_bps", r"(?:data |link |bit ?)?rate|bandwidth", _UNIT),
        ("round_trip", r"round[ -]?trip(?: time)?|rtt", _UNIT),
        ("datagram_bytes", r"datagram(?: size)?", _UNIT),
        ("byte_allowance", r"(?:byte )?allowance", _UNIT),
        ("hub", r"hub(?: address)?", _UNIT),
    )
}
_RADIO: dict[str, Callable[[str], Any]] = {
    "rate_bps": parse_rate,
    "round_trip": parse_duration,
    "datagram_bytes": parse_size,
    "byte_allowance": parse_size,
    "hub": str,
}
_UTC = re.compile(r"(utc|utcg|gmt|z|zulu|iso[ -]?(8601|ymd)|dtg|utcj(four)?)?", re.IGNORECASE)
_OFFSET = re.compile(r"(utc|gmt)? ?[+-]\d\d?(:?\d\d)?", re.IGNORECASE)
_OWN_ZONE = re.compile(
    r"\d ?(z|utc|gmt)$"
    r"|:\d\d([.,]\d+)? ?(utc|gmt)?[+-][\d:]+$"
    r"|\d{4} ?[a-z] ?[a-z]{3} ?\d+$",  # a date-time group
    re.IGNORECASE,
)
_CLOCK_ONLY = re.compile(r"(\d\d?:\d\d[\d:.]*( ?[ap]m)?|\d{4}) ?z?", re.IGNORECASE)
# Ruled lines, and the statistics that STK prints under each table.
_DECORATION = re.compile(r"[-=:+\s]+$|\s*(min|max|mean|total) (duration|gap)", re.IGNORECASE)


@dataclass(frozen=True)
class ImportedWindow:
    """A rule and what the file says of its radio."""

    rule: Rule
    rate_bps: float | None = None
    round_trip: float | None = None
    datagram_bytes: int | None = None
    byte_allowance: int | None = None
    hub: str | None = None


@dataclass(frozen=True)
class _Column:
    index: int
    unit: str  # or zone


def read_windows(path: Path, now: float) -> list[ImportedWindow]:
    """The file's distinct windows, in its order. The content decides the format, not the name."""
    text = read_text(path, MAX_CHARACTERS)
    if text.count("\n") > MAX_LINES:
        raise BadInput(f"{path} has more than {MAX_LINES:,} lines; import a shorter period")
    if re.search(r"^1 \w{5}[UCS] .{55,}\n2 |MEAN_MOTION", text, re.MULTILINE):
        raise BadInput(f"{path} holds orbital elements; use `edge-agent window satellite`")
    if re.search(r"^BEGIN:(VCALENDAR|VEVENT)", text, re.IGNORECASE | re.MULTILINE):
        found = _calendar_windows(path, text, now)
    else:
        found = _table_windows(path, now)
    windows = list(islice(found, MAX_WINDOWS + 1))
    if len(windows) > MAX_WINDOWS:
        raise BadInput(f"{path} holds more than {MAX_WINDOWS:,} windows; import a shorter period")
    if not windows:
        raise BadInput(f"{path} holds no windows")
    return list(dict.fromkeys(windows))


def _calendar_windows(path: Path, text: str, now: float) -> Iterator[ImportedWindow]:
    for place, rule, extras in read_calendar(path, text, now):
        fields = {
            field: value
            for name, value in extras.items()
            for field in _RADIO
            if _COLUMNS[field].fullmatch(name)
        }
        with located(path, place):
            yield _window(rule, fields)


def _window(rule: Rule, fields: Mapping[str, str]) -> ImportedWindow:
    radio = {name: parse(fields[name]) for name, parse in _RADIO.items() if fields.get(name)}
    return ImportedWindow(rule, **radio)


def _table_windows(path: Path, now: float) -> Iterator[ImportedWindow]:
    table = read_table(
        path, _COLUMNS["start"], _COLUMNS["start_date"], aligned=True, most_columns=MAX_COLUMNS
    )
    columns = _columns(table)
    every_row = (
        (line, {field: cells[column.index].strip() for field, column in columns.items()})
        for line, cells in table.rows(_DECORATION)
        if not _is_heading(cells)
    )
    rows = list(islice(every_row, MAX_WINDOWS + 1))
    # One date such as 25/01/2027 settles which way round all the others are.
    orders = {shows_day_first(cell) for _, row in rows for cell in row.values()} - {None}
    if len(orders) > 1:
        raise BadInput(f"{path} has dates with the day first and others with the month first")
    day_first = orders.pop() if orders else None
    amounts = [field for field in columns if field in ("duration", *_RADIO) and field != "hub"]
    mark = table.decimal_mark([columns[field].index for field in amounts], _DECORATION)

    for line, row in rows:
        with located(path, f"line {line}"):
            if table.delimiter == ALIGNED and not all(row.values()):
                raise ValueError("a column is empty; columns must stand two or more spaces apart")
            for field in amounts:
                if number := plain_number(row[field], mark):
                    row[field] = f"{number} {columns[field].unit}"
            yield _window(_once(row, columns, now, day_first), row)


def _is_heading(cells: list[str]) -> bool:
    """Reports put a line such as `Facility1-To-Satellite1` above each of their tables."""
    filled = [cell.strip() for cell in filter(None, cells) if cell.strip()]
    return len(filled) == 1 and not re.search(r"^[\d+]|^now\b|\d:\d\d", filled[0])


def _columns(table: Table) -> dict[str, _Column]:
    columns: dict[str, _Column] = {}
    for field, pattern in _COLUMNS.items():
        found = {}
        for index, name in enumerate(table.header):
            # Not column_key(), because kB/s and kb/s differ.
            if match := pattern.fullmatch(" ".join(name.replace("_", " ").split())):
                found[name, index] = _Column(index, _unit(match[1] or match[2] or ""))
        if len(found) > 1 and field in ("start", "end"):
            # Beside "Start Time (UTCG)", "From" is a place and "Start (local)" a convenience.
            in_utc = {k: c for k, c in found.items() if c.unit and _UTC.fullmatch(c.unit)}
            found = in_utc or {k: c for k, c in found.items() if k[0].lower() not in ("from", "to")}
        if len(found) > 1:
            names = " and ".join(repr(name) for name, _ in found)
            raise BadInput(f"{table.path}: the columns {names} could both be meant; remove one")
        if found:
            columns[field] = found.popitem()[1]
    for field in "start", "end":
        if field not in columns and f"{field}_date" in columns:
            columns[field] = columns.pop(f"{field}_date")
    if "end" in columns:
        columns.pop("duration", None)
    if "start" not in columns or not columns.keys() & {"end", "duration"}:
        raise BadInput(
            f"{table.path} needs a start column and an end or duration column. "
            f"Its columns are {table.describe_columns()}"
        )
    return columns


def _unit(text: str) -> str:
    """In `Rate Bps` and `RATE_KBPS` the capitals are the header's style, and don't mean bytes."""
    text = text.strip()
    styled = text.lower().endswith("bps") and (text.istitle() or text.isupper())
    return text.lower() if styled else text


def _once(
    row: Mapping[str, str], columns: Mapping[str, _Column], now: float, day_first: bool | None
) -> Once:
    def moment(field: str, day: str) -> float:
        text = row[field]
        if not text:
            raise ValueError(f"the {field} is empty")
        if day and _CLOCK_ONLY.fullmatch(text):
            text = f"{day} {text[:2]}:{text[2:]}" if text[:4].isdigit() else f"{day} {text}"
        zone = row.get("zone") or columns[field].unit
        if not _UTC.fullmatch(zone) and not _OWN_ZONE.search(text):
            if not _OFFSET.fullmatch(zone):
                raise ValueError(f"the {field} is in {zone!r}; give it in UTC, or with an offset")
            text += f" {zone}"
        return parse_time(text, now, day_first=day_first)

    # A spreadsheet may write a date as its midnight.
    first_day, last_day = (
        re.sub(r"[T ]00:00(:00)?$", "", row.get(field, "")) for field in ("start_date", "end_date")
    )
    start = moment("start", first_day)
    if "end" not in row:
        return Once(start, start + parse_duration(row["duration"]))
    end = moment("end", last_day or first_day)
    if end < start and not last_day and _CLOCK_ONLY.fullmatch(row["end"]):
        end += DAY  # 23:50 to 00:10
    return Once(start, end)
