"""iCalendar files, as window rules."""

import calendar
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime
from itertools import islice
from pathlib import Path
from typing import Any

import icalendar
import recurring_ical_events
from dateutil.rrule import rrulestr  # type: ignore[import-untyped]

from edge_agent.errors import BadInput
from edge_agent.readers.text import located
from scheduler.calendars import Calendar, event_spans, parse_calendars, series, timestamp
from scheduler.units import DAY, HOUR, MINUTE
from scheduler.windows import Once, Rule

MAX_PER_DAY = 288
MAX_OCCURRENCES = 200_000  # of one event, from its first to a year from now
MAX_TOTAL_OCCURRENCES = 2_000_000  # of a file, which are all counted off and kept in memory
MAX_OVERLAPPING = 100
MAX_RECURRING_EVENTS = 200
MAX_RECURRING_CHARACTERS = 4_000_000  # as stored, where each has a copy of its zones and overrides
MAX_COMPONENTS = 60_000
MAX_DEPTH = 16
MAX_SEPARATORS = 1_000_000  # Each begins a value or a parameter, which takes time and memory.
MAX_RULES = 4  # of one event
MAX_RULE_CHARACTERS = 2000
MAX_ZONE_RULES = 500
YEAR = 366 * DAY
_YEARS_FOLLOWED = 100
_TRIAL_YEAR = 9985  # From here, dateutil soon reaches its last year.
_MOST_TRIAL_CHANGES = 100

# All that decides when an event happens. The rest changes from one export to the next.
_MOMENTS = ("DTSTART", "DTEND", "RDATE", "EXDATE", "RECURRENCE-ID")
_TIMING = (*_MOMENTS, "DURATION", "RRULE", "STATUS")
_SECONDS = {"SECONDLY": 1.0, "MINUTELY": MINUTE, "HOURLY": HOUR}
# What the libraries raise, beside ValueError, when a property is repeated or of the wrong type.
_LIBRARY_FAULTS = (TypeError, LookupError, AttributeError, ArithmeticError, AssertionError)


def read_calendar(path: Path, text: str, now: float) -> Iterator[tuple[str, Rule, dict[str, str]]]:
    """Each event's place in the file, its rule, and its X- properties without the X-."""
    text = re.sub(r"(?<![ \t])[ \t]+\n(?![ \t])", "\n", text.strip())  # not where a line is folded
    if not re.search(r"^BEGIN:VCALENDAR", text, re.IGNORECASE | re.MULTILINE):
        text = f"BEGIN:VCALENDAR\n{text}\nEND:VCALENDAR"
    if not text.upper().endswith("END:VCALENDAR"):
        raise BadInput(f"{path} does not end with END:VCALENDAR, so it may be cut short")
    _check_outline(path, text)
    try:
        calendars = parse_calendars(text)
    except (*_LIBRARY_FAULTS, ValueError, OSError) as error:
        raise BadInput(f"{path} is not valid iCalendar: {str(error)[:200]}") from None

    with _located(path, "time zones"):
        _check_zones([zone for whole in calendars for zone in whole.walk("VTIMEZONE")])
    recurring, stored, occurrences = 0, 0, 0.0
    for whole in calendars:
        zones = {str(zone.get("TZID")): zone for zone in whole.walk("VTIMEZONE")}
        groups: dict[object, list[Any]] = {}
        for count, event in enumerate(whole.walk("VEVENT"), 1):
            groups.setdefault(str(event.get("UID", "")) or count, []).append((count, event))
        for group in groups.values():
            for count, events in _series_of(group):
                summary = " ".join(str(events[0].get("SUMMARY", "")).split())[:60]
                place = f"event {count}" + (f" ({summary!r})" if summary else "")
                with _located(path, place):
                    rule = _rule(whole, zones, events, summary, now)
                if isinstance(rule, Calendar):
                    recurring, stored = recurring + 1, stored + len(rule.text)
                    for recurrence in _all(events[0], "RRULE"):
                        occurrences += _occurrences(recurrence, events[0], now)
                if occurrences > MAX_TOTAL_OCCURRENCES:
                    raise BadInput(
                        f"{path} has events that repeat more than {MAX_TOTAL_OCCURRENCES:,} "
                        "times in all by next year; give them a later DTSTART"
                    )
                if stored > MAX_RECURRING_CHARACTERS:
                    raise BadInput(f"{path} has too many exceptions to its recurring events")
                if recurring > MAX_RECURRING_EVENTS:
                    raise BadInput(f"{path} has more than {MAX_RECURRING_EVENTS} recurring events")
                if rule:
                    extras = {k[2:]: str(v) for k, v in events[0].items() if k.startswith("X-")}
                    yield place, rule, extras


def _check_outline(path: Path, text: str) -> None:
    """Before the library, which builds everything first and then walks it recursively."""
    if sum(map(text.count, ",;")) > MAX_SEPARATORS:
        raise BadInput(f"{path} has more than {MAX_SEPARATORS:,} values; import a shorter period")
    unfolded = re.sub(r"(?<!\n)\n+[ \t]", "", text)
    depth = components = 0
    for edge in re.finditer(r"(?im)^(?:(BEGIN)|END)[^\S\n]*[:;]", unfolded):
        depth, components = (depth + 1, components + 1) if edge[1] else (depth - 1, components)
        if depth > MAX_DEPTH:
            raise BadInput(f"{path} is nested more than {MAX_DEPTH} deep, or lacks END lines")
        if components > MAX_COMPONENTS:
            raise BadInput(
                f"{path} has more than {MAX_COMPONENTS:,} components; import a shorter period"
            )


@contextmanager
def _located(path: Path, place: str) -> Iterator[None]:
    with located(path, place):
        try:
            yield
        except _LIBRARY_FAULTS as error:
            raise ValueError(f"its times cannot be worked out ({str(error)[:200]})") from None


def _series_of(group: list[tuple[int, Any]]) -> Iterator[tuple[int, list[Any]]]:
    """The newest events of one UID, each with the overrides. A pasted copy may repeat a UID."""
    overrides = [event for _, event in group if "RECURRENCE-ID" in event]
    mains = [(count, event) for count, event in group if "RECURRENCE-ID" not in event]
    if not mains:
        return ((count, [event]) for count, event in group)
    newest = max(_sequence(event) for _, event in mains)
    return ((count, [event, *overrides]) for count, event in mains if _sequence(event) == newest)


def _sequence(event: Any) -> int:
    digits = str(event.get("SEQUENCE", 0))
    return int(digits) if digits.isdecimal() and len(digits) < 20 else 0


def _rule(
    whole: Any, zones: dict[str, Any], events: list[Any], summary: str, now: float
) -> Rule | None:
    main = events[0]
    if str(main.get("STATUS", "")).upper() == "CANCELLED":
        return None
    for event in events:
        _check_event(event)
    if len(events) == 1 and "RRULE" not in main and "RDATE" not in main:
        # Its times already carry their zones, so these are not copied for each of thousands.
        alone = recurring_ical_events.of(_essentials(whole, {}, events))
        opening = event_spans(alone.at(main.start))
        return Once(*opening[0]) if opening else None
    horizon = _horizon(main, now)
    for override in events[1:]:
        _check_override(override, timestamp(main.start), horizon)
    text = str(_essentials(whole, zones, events).to_ical().decode())
    # Expanding the first occurrence brings out here what would fail later in the daemon.
    event_spans(series(text).at(main.start))
    return Calendar(text, summary, horizon)


def _check_event(event: Any) -> None:
    for name, fault in event.errors:
        if name is None or name in _TIMING:
            raise ValueError(f"{name or 'a line'} cannot be read: {fault[:200]}")
    if "EXRULE" in event:
        raise ValueError("EXRULE is obsolete; list the exceptions with EXDATE")
    if len(_all(event, "RRULE")) > MAX_RULES:
        raise ValueError(f"it has more than {MAX_RULES} RRULEs")
    for recurrence in _all(event, "RRULE"):
        _check_pace(recurrence)
    if "DTSTART" not in event:
        raise ValueError("it has no DTSTART")
    for name in _MOMENTS:
        for value in _all(event, name):
            for moment in _moments(value):
                # The library drops a zone that it doesn't know, which would make the time UTC.
                if "TZID" in value.params and isinstance(moment, datetime) and not moment.tzinfo:
                    raise ValueError(f"the time zone {value.params['TZID']!r} is unknown")
    cancelled = str(event.get("STATUS", "")).upper() == "CANCELLED"
    if not cancelled and timestamp(event.end) <= timestamp(event.start):
        raise ValueError("it needs a DTEND after its DTSTART, or a DURATION")


def _check_override(event: Any, first: float, horizon: float) -> None:
    """The library may count off occurrences as far as the one that it names, or has moved."""
    named = timestamp(event["RECURRENCE-ID"].dt)
    if named > horizon or named - timestamp(event.start) > horizon - first:
        raise ValueError("an exception's RECURRENCE-ID is too far ahead")


def _check_pace(recurrence: Any) -> None:
    if len(recurrence.to_ical()) > MAX_RULE_CHARACTERS:
        raise ValueError(f"an RRULE is longer than {MAX_RULE_CHARACTERS:,} characters")
    if _per_day(recurrence) > MAX_PER_DAY:
        raise ValueError(f"it repeats more than {MAX_PER_DAY} times a day; use window add --every")


def _check_zones(zones: list[Any]) -> None:
    """Each use of a zone counts off all its changes, from the first."""
    parts = [(zone, part) for zone in zones for part in zone.subcomponents]
    rules = [(zone, part, each) for zone, part in parts for each in _all(part, "RRULE")]
    if len(rules) > MAX_ZONE_RULES or any("EXRULE" in part for _, part in parts):
        raise ValueError(f"they have more than {MAX_ZONE_RULES} RRULEs, or an EXRULE")
    for zone, part, recurrence in rules:
        changes = 0
        if recurrence.get("FREQ") == ["YEARLY"] and _per_day(recurrence) == 1:
            _check_pace(recurrence)
            trial = _trial(recurrence, part["DTSTART"].dt)
            changes = len(list(islice(trial, _MOST_TRIAL_CHANGES)))
        if not 0 < changes < _MOST_TRIAL_CHANGES:
            raise ValueError(f"{zone.get('TZID')} does not change its clocks yearly")


def _all(component: Any, name: str) -> list[Any]:
    found = component.get(name, [])
    return found if isinstance(found, list) else [found]


def _moments(value: Any) -> list[date]:
    moments = [each.dt for each in getattr(value, "dts", [value])]
    return [each[0] if isinstance(each, tuple) else each for each in moments]


def _essentials(whole: Any, zones: dict[str, Any], events: list[Any]) -> Any:
    """A calendar of just these events' timing, and the zones that it needs."""
    kept = icalendar.Calendar()
    if "X-WR-TIMEZONE" in whole:
        kept["X-WR-TIMEZONE"] = whole["X-WR-TIMEZONE"]
    values = [value for event in events for name in _MOMENTS for value in _all(event, name)]
    used = {value.params.get("TZID") for value in values}
    for name, zone in zones.items():
        if name in used:
            zone.pop("LAST-MODIFIED", None)
            kept.add_component(zone)
    for event in events:
        timing = icalendar.Event({name: event[name] for name in _TIMING if name in event})
        timing["UID"] = "window"
        if len(events) > 1:
            timing.add("SEQUENCE", _sequence(event))
        kept.add_component(timing)
    return kept


def _horizon(event: Any, now: float) -> float:
    """How far an event can be followed in little time. Refuses one that goes on past that soon."""
    first, rules = timestamp(event.start), _all(event, "RRULE")
    busiest = max(map(_per_day, rules), default=1.0)
    horizon = first + min(_YEARS_FOLLOWED * YEAR, MAX_OCCURRENCES / busiest * DAY)
    for recurrence in rules:
        _check_recurrence(recurrence, event)
    listed = (timestamp(each) for value in _all(event, "RDATE") for each in _moments(value))
    if horizon < now + YEAR and (
        any(moment > horizon for moment in listed)
        or any(_goes_past(recurrence, event.start, horizon) for recurrence in rules)
    ):
        raise ValueError(
            f"by next year it goes on for more than {_YEARS_FOLLOWED} years or "
            f"{MAX_OCCURRENCES:,} occurrences; give it a later DTSTART"
        )
    return horizon


def _check_recurrence(recurrence: Any, event: Any) -> None:
    days, per_day = (timestamp(event.end) - timestamp(event.start)) / DAY, _per_day(recurrence)
    if per_day * days > MAX_OVERLAPPING * max(1, per_day / 24):
        raise ValueError("it lasts far longer than the time between its occurrences")
    if next(_trial(recurrence, event.start), None) is None:
        raise ValueError(f"its RRULE, {recurrence.to_ical().decode()}, matches no date")


def _goes_past(recurrence: Any, start: date, horizon: float) -> bool:
    if "UNTIL" in recurrence or "COUNT" not in recurrence:
        return all(timestamp(until) > horizon for until in recurrence.get("UNTIL", []))
    moments = rrulestr(recurrence.to_ical().decode(), dtstart=start)
    return any(timestamp(moment) > horizon for moment in moments)


def _occurrences(recurrence: Any, event: Any, now: float) -> float:
    """At most how many there are by next year."""
    last = min([now + YEAR, *map(timestamp, recurrence.get("UNTIL", []))])
    paced = _per_day(recurrence) * max(0, last - timestamp(event.start)) / DAY
    return float(min([paced, *(count for count in recurrence.get("COUNT", []) if count > 0)]))


def _per_day(recurrence: Any) -> float:
    """At most how often a recurrence falls on one day."""
    if "FREQ" not in recurrence or recurrence.get("INTERVAL", [1])[0] < 1:
        raise ValueError("its RRULE needs a FREQ, and an INTERVAL of 1 or more")
    unit = _SECONDS.get(recurrence["FREQ"][0], DAY)
    step = unit * recurrence.get("INTERVAL", [1])[0]
    if step < MINUTE or (unit < DAY and "BYSETPOS" in recurrence):
        return DAY
    count = max(1.0, DAY / step)
    for name, part in ("BYHOUR", HOUR), ("BYMINUTE", MINUTE), ("BYSECOND", 1.0):
        if part < unit:
            count *= len(recurrence.get(name, [0]))
    return float(count)


def _trial(recurrence: Any, start: date) -> Iterator[datetime]:
    """dateutil would seek 30 February until the year 9999, so start in a like year near that."""
    shape = calendar.monthrange(start.year, 2)
    year = next(year for year in range(_TRIAL_YEAR, 0, -1) if calendar.monthrange(year, 2) == shape)
    parts = recurrence.to_ical().decode().split(";")
    endless = ";".join(part for part in parts if not part.startswith(("COUNT", "UNTIL")))
    moved = datetime(year, *start.timetuple()[1:6])  # noqa: DTZ001
    yield from rrulestr(endless, dtstart=moved)
