"""Orbital elements: two-line element sets (TLE) and orbit mean-elements messages (OMM)."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from pathlib import Path
from xml.parsers import expat

from sgp4.alpha5 import from_alpha5
from sgp4.io import compute_checksum

from edge_agent.errors import BadInput
from edge_agent.readers.table import column_key, plain_number, read_table
from edge_agent.readers.text import located, read_text
from scheduler.orbits import Satellite
from scheduler.times import parse_time
from scheduler.units import DAY

MAX_CHARACTERS = 64_000_000
MAX_SATELLITES = 20_000
MAX_SETS = 200_000
MAX_FIELDS = 256  # of one set
MAX_SEPARATORS = 5_000_000  # Each begins something that takes time and memory, however short.
MAX_XML_DEPTH = 32
TLE_WIDTH = 69

_CATALOGUE_NUMBER = re.compile(r"\d{1,9}|[A-HJ-NP-Z]\d{4}")
_TLE_LINE = re.compile(r"[12] +[\dA-Z]?\d{1,4}[A-Z]?\s.{20}")
# In the order of Satellite's fields.
_OMM_NUMBERS = (
    "MEAN_MOTION",
    "ECCENTRICITY",
    "INCLINATION",
    "RA_OF_ASC_NODE",
    "ARG_OF_PERICENTER",
    "MEAN_ANOMALY",
    "BSTAR",
)
# An OMM may describe orbits that SGP4 would get wrong without complaint.
_OMM_EXPECTED = {
    "CENTER_NAME": ("EARTH",),
    "REF_FRAME": ("TEME",),
    "TIME_SYSTEM": ("UTC",),
    "MEAN_ELEMENT_THEORY": ("SGP4", "SGP/SGP4", "SDP4", "TLE"),
    "EPHEMERIS_TYPE": ("0", "2", "3", "SGP4"),
}


@dataclass(frozen=True)
class _Entry:
    """A satellite that is checked only if chosen, so that one bad set spoils no other."""

    name: str
    number: int | None
    read: Callable[[], Satellite]


def read_satellites(path: Path, wanted: str | None) -> tuple[Satellite, ...]:
    """The satellite with this name or number, or all of them; each with its newest elements."""
    entries = list(islice(_entries(path), MAX_SETS + 1))
    if len(entries) > MAX_SETS:
        raise BadInput(f"{path} holds more than {MAX_SETS:,} element sets")
    if not entries:
        raise BadInput(f"{path} holds no orbital elements; it should be a TLE or OMM file")
    if wanted is not None:
        entries = _choose(path, entries, wanted)
    if len({entry.number for entry in entries}) > MAX_SATELLITES:
        raise BadInput(f"{path} holds more than {MAX_SATELLITES:,} satellites; name one with --sat")
    satellites = sorted((entry.read() for entry in entries), key=lambda s: (s.number, s.epoch))
    return tuple({each.number or each.name: each for each in satellites}.values())


def _choose(path: Path, entries: list[_Entry], wanted: str) -> list[_Entry]:
    key, number = column_key(wanted), _catalogue_number(wanted)
    part = re.compile(rf"(?<!\w){re.escape(key)}(?!\w)")
    chosen = (
        [entry for entry in entries if number is not None and entry.number == number]
        or [entry for entry in entries if column_key(entry.name) == key]
        or [entry for entry in entries if key and part.search(column_key(entry.name))]
    )
    if len({entry.number or entry.name for entry in chosen}) == 1:
        return chosen
    names = list(dict.fromkeys(_title(entry) for entry in chosen or entries))
    listed = ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
    if chosen:
        raise BadInput(f"{path}: {wanted!r} could be {listed}; give its number")
    raise BadInput(f"{path} has no satellite {wanted!r}; it has {listed}")


def _title(entry: _Entry) -> str:
    return f"{entry.name} [{entry.number}]" if entry.name else str(entry.number)


def _name(text: str) -> str:
    return "".join(filter(str.isprintable, " ".join(text.split())))[:80]


def _catalogue_number(text: str) -> int | None:
    text = text.strip().upper()
    return int(from_alpha5(text)) if _CATALOGUE_NUMBER.fullmatch(text) else None


def _entries(path: Path) -> Iterator[_Entry]:
    text = read_text(path, MAX_CHARACTERS)
    if sum(map(text.count, "\n,;|\t<[{=")) > MAX_SEPARATORS:
        raise BadInput(f"{path} has more than {MAX_SEPARATORS:,} lines, fields and brackets")
    if text.lstrip().startswith("<"):
        return _xml_entries(path, text)
    if re.match(r"\s*(\{|\[\s*[{\]])", text) or re.search(r'"MEAN_MOTION"\s*:', text):
        return _json_entries(path, text)
    if re.search(r"^[^\S\n]*MEAN_MOTION\s*=", text, re.MULTILINE):
        return _keyword_entries(path, text)
    if re.search(r"mean[_ ]motion|eccentricity", text[:10_000], re.IGNORECASE):
        return _csv_entries(path)
    return _tle_entries(path, text)


def _tle_entries(path: Path, text: str) -> Iterator[_Entry]:
    name = ""
    pair: list[tuple[int, str]] = []

    def entry() -> _Entry:
        return _Entry(name, _catalogue_number(pair[0][1][2:7]), partial(_tle, path, name, pair))

    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.replace("\xa0", " ").strip(" \t\ufeff")
        if not line or line.startswith("#"):
            continue
        is_elements = _TLE_LINE.match(line)
        if pair and (len(pair) == 2 or not is_elements or line[0] == "1"):
            yield entry()
            name, pair = "", []
        if is_elements:
            pair.append((number, line))
        else:
            name = _name(line.removeprefix("0 "))
    if pair:
        yield entry()


def _tle(path: Path, name: str, pair: list[tuple[int, str]]) -> Satellite:
    for (line_number, line), expected in zip(pair, "12", strict=False):
        with located(path, f"line {line_number}"):
            if line[0] != expected:
                raise ValueError("this is line 2 of an element set whose line 1 is missing")
            _check_tle_line(line)
    with located(path, f"line {pair[0][0]}"):
        if len(pair) == 1:
            raise ValueError("line 2 of this element set is missing or cut short")
        (_, first), (_, second) = pair
        number = _catalogue_number(first[2:7])
        if number is None or number != _catalogue_number(second[2:7]):
            raise ValueError(f"line 1 is of satellite {first[2:7]} but line 2 of {second[2:7]}")
        if first[62] == "4":
            raise ValueError("these are SGP4-XP elements; ask for ordinary SGP4 ones")
        year = 1957 + (int(first[18:20]) - 57) % 100
        return Satellite(
            name=name or str(number),
            number=number,
            epoch=datetime(year, 1, 1, tzinfo=UTC).timestamp() + (float(first[20:32]) - 1) * DAY,
            mean_motion=float(second[52:63]),
            eccentricity=float("." + second[26:33].replace(" ", "0")),
            inclination=float(second[8:16]),
            ascending_node=float(second[17:25]),
            argument_of_perigee=float(second[34:42]),
            mean_anomaly=float(second[43:51]),
            bstar=float(f"{first[53]}.{first[54:59].replace(' ', '0')}e{int(first[59:61])}"),
        )


def _check_tle_line(line: str) -> None:
    points = (23, 34) if line[0] == "1" else (11, 20, 37, 46, 54)
    if len(line) < TLE_WIDTH or any(line[column] != "." for column in points):
        raise ValueError(
            f"a TLE line has {TLE_WIDTH} characters in fixed columns, "
            "and this one is cut short or has had its spacing changed"
        )
    checksum = compute_checksum(line)
    if line[TLE_WIDTH - 1] != str(checksum):
        raise ValueError(
            f"the checksum is {line[TLE_WIDTH - 1]} but the line adds up to {checksum}, "
            "so a character is wrong"
        )


def _csv_entries(path: Path) -> Iterator[_Entry]:
    table = read_table(path, "MEAN_MOTION", "ECCENTRICITY", most_columns=MAX_FIELDS)
    for line, cells in table.rows():
        yield _omm_entry(path, f"line {line}", dict(zip(table.header, cells, strict=True)))


def _json_entries(path: Path, text: str) -> Iterator[_Entry]:
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        raise BadInput(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError, ValueError:
        raise BadInput(f"{path} holds a value that is too long or nested too deeply") from None
    for count, fields in enumerate(content if isinstance(content, list) else [content], 1):
        if not isinstance(fields, dict):
            raise BadInput(f"{path}, satellite {count}: expected an object of OMM fields")
        yield _omm_entry(path, f"satellite {count}", fields)


def _xml_entries(path: Path, text: str) -> Iterator[_Entry]:
    """No tree is built and no namespace expanded, since either can far outgrow the file."""
    if "<!ENTITY" in text or "<!ATTLIST" in text:
        raise BadInput(f"{path} defines XML entities or attributes, which an OMM never does")
    inside: list[str] = []
    pieces: list[str] = []
    fields: dict[str, str] = {}
    entries: list[_Entry] = []

    def start(tag: str, attributes: object) -> None:
        inside.append(tag.rpartition(":")[2])
        pieces.clear()
        if len(inside) > MAX_XML_DEPTH:
            raise BadInput(f"{path} is nested more than {MAX_XML_DEPTH} deep")

    def end(tag: str) -> None:
        if inside[-2:] == ["body", "segment"]:
            if len(entries) <= MAX_SETS:
                entries.append(_omm_entry(path, f"satellite {len(entries) + 1}", fields))
            fields.clear()
        elif "segment" in inside and len(fields) <= MAX_FIELDS:
            fields[inside[-1]] = "".join(pieces)
        pieces.clear()
        inside.pop()

    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler = pieces.append
    try:
        parser.Parse(text.lstrip(), True)
    except expat.ExpatError as error:
        raise BadInput(f"{path} is not valid XML: {error}") from None
    return iter(entries)


def _keyword_entries(path: Path, text: str) -> Iterator[_Entry]:
    messages = [part for part in text.split("CCSDS_OMM_VERS") if "MEAN_MOTION" in part]
    for count, message in enumerate(messages, 1):
        fields = dict(re.findall(r"^ *(\w+) *=([^[\n]*)", message, re.MULTILINE))
        yield _omm_entry(path, f"satellite {count}", fields)


def _omm_entry(path: Path, place: str, raw: Mapping[str, object]) -> _Entry:
    if len(raw) > MAX_FIELDS:
        raise BadInput(f"{path}, {place}: it has more than {MAX_FIELDS} fields")
    fields = {
        column_key(key).upper().replace(" ", "_"): str(value).strip()
        for key, value in raw.items()
        if isinstance(value, str | int | float) and value != ""
    }
    name = _name(fields.get("OBJECT_NAME", ""))
    digits = fields.get("NORAD_CAT_ID", "")
    number = _catalogue_number(re.sub(r"[.,]0$|[.,'\s]", "", digits))

    def read() -> Satellite:
        with located(path, place):
            if number is None and (digits or not name):
                raise ValueError(f"NORAD_CAT_ID is {digits!r}, which is not a catalogue number")
            return _omm(name or str(number), number or 0, fields)

    return _Entry(name, number, read)


def _omm(name: str, number: int, fields: Mapping[str, str]) -> Satellite:
    for key, expected in _OMM_EXPECTED.items():
        if fields.get(key) and re.sub(r"[.,]0$", "", fields[key].upper()) not in expected:
            raise ValueError(f"{key} is {fields[key]!r}, and only {expected[0]} can be used")
    if missing := [key for key in ("EPOCH", *_OMM_NUMBERS) if not fields.get(key)]:
        raise ValueError(f"there is no {', '.join(missing)}")
    numbers = []
    for key in _OMM_NUMBERS:
        digits = plain_number(fields[key].replace(",", "."), ".")  # No element reaches 1000.
        if digits is None:
            raise ValueError(f"{key} is {fields[key][:40]!r}, which is not a number")
        numbers.append(float(digits))
    if not re.search(r"\d:\d\d:\d\d", fields["EPOCH"]):
        raise ValueError(f"the EPOCH {fields['EPOCH']!r} must be given to the second")
    return Satellite(name, number, parse_time(fields["EPOCH"], now=0.0), *numbers)
