"""iCalendar files, as window rules."""

import calendar
import re
from collections.abc import Iterator
from datetime import date, datetime
from pathlib import Path
from typing import Any

import icalendar
from dateutil.rrule import rrulestr  # type: ignore[import-untyped]

from edge_agent.errors import BadInput
from edge_agent.readers.text import located
from scheduler.calendars import Calendar, event_spans, series, timestamp
from scheduler.units import DAY, HOUR, MINUTE
from scheduler.windows import Once, Rule

MAX_PER_DAY = 288
MAX_OCCURRENCES = 200_000  # of one event, from its first to a year from now
MAX_OVERLAPPING = 100
MAX_RECURRING_EVENTS = 200
YEAR = 366 * DAY

# All that decides when an event happens. The rest changes from one export to the next.
_MOMENTS = ("DTSTART", "DTEND", "RDATE", "EXDATE", "RECURRENCE-ID")
_TIMING = (*_MOMENTS, "DURATION", "RRULE", "STATUS")
_SECONDS = {"SECONDLY": 1.0, "MINUTELY": MINUTE, "HOURLY": HOUR}


def read_calendar(path: Path, text: str, now: float) -> Iterator[tuple[str, Rule, dict[str, str]]]:
    """Each event's place in the file, its rule, and its X- properties without the X-."""
    text = re.sub(r"(?<![ \t])[ \t]+\n(?![ \t])", "\n", text.strip())  # not where a line is folded
    if not re.search(r"^BEGIN:VCALENDAR", text, re.IGNORECASE | re.MULTILINE):
        text = f"BEGIN:VCALENDAR\n{text}\nEND:VCALENDAR"
    if not text.upper().endswith("END:VCALENDAR"):
        raise BadInput(f"{path} does not end with END:VCALENDAR, so it may be cut short")
    try:
        calendars: list[Any] = icalendar.Calendar.from_ical(text.encode(), multiple=True)
    except (ValueError, TypeError, KeyError, AttributeError, OSError) as error:
        raise BadInput(f"{path} is not valid iCalendar: {str(error)[:200]}") from None

    recurring = 0
    for whole in calendars:
        with located(path, "time zones"):
            _check_zones(whole)
        groups: dict[object, list[Any]] = {}
        for count, event in enumerate(whole.walk("VEVENT"), 1):
            groups.setdefault(str(event.get("UID", "")) or count, []).append((count, event))
        for group in groups.values():
            for count, events in _series_of(group):
                summary = " ".join(str(events[0].get("SUMMARY", "")).split())[:60]
                place = f"event {count}" + (f" ({summary!r})" if summary else "")
                with located(path, place):
                    rule = _rule(whole, events, summary, now)
                recurring += isinstance(rule, Calendar)
                if recurring > MAX_RECURRING_EVENTS:
                    raise BadInput(f"{path} has more than {MAX_RECURRING_EVENTS} recurring events")
                if rule:
                    extras = {k[2:]: str(v) for k, v in events[0].items() if k.startswith("X-")}
                    yield place, rule, extras


def _series_of(group: list[tuple[int, Any]]) -> list[tuple[int, list[Any]]]:
    """The newest events of one UID, each with the overrides. A pasted copy may repeat a UID."""
    overrides = [event for _, event in group if "RECURRENCE-ID" in event]
    mains = [(count, event) for count, event in group if "RECURRENCE-ID" not in event]
    if not mains:
        return [(count, [event]) for count, event in group]
    newest = max(_sequence(event) for _, event in mains)
    return [(count, [event, *overrides]) for count, event in mains if _sequence(event) == newest]


def _sequence(event: Any) -> int:
    digits = str(event.get("SEQUENCE", 0))
    return int(digits) if digits.isdecimal() else 0


def _rule(whole: Any, events: list[Any], summary: str, now: float) -> Rule | None:
    main = events[0]
    if str(main.get("STATUS", "")).upper() == "CANCELLED":
        return None
    for event in events:
        _check_event(event)
    first = timestamp(main.start)
    horizon = first + 100 * YEAR
    for recurrence in _all(main, "RRULE"):
        horizon = min(horizon, _horizon(recurrence, main, now))
    try:
        text = _essentials(whole, events)
        # Expanding the first occurrence brings out here what would fail later in the daemon.
        opening = event_spans(series(text).at(main.start))
    except (TypeError, KeyError, AttributeError, OverflowError) as error:
        raise ValueError(f"its times cannot be worked out ({error})") from None
    if len(events) > 1 or "RRULE" in main or "RDATE" in main:
        return Calendar(text, summary, horizon)
    return Once(*opening[0]) if opening else None


def _check_event(event: Any) -> None:
    for name, fault in event.errors:
        if name is None or name in _TIMING:
            raise ValueError(f"{name or 'a line'} cannot be read: {fault[:200]}")
    if "EXRULE" in event:
        raise ValueError("EXRULE is obsolete; list the exceptions with EXDATE")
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


def _check_zones(whole: Any) -> None:
    for zone in whole.walk("VTIMEZONE"):
        for recurrence in (each for part in zone.subcomponents for each in _all(part, "RRULE")):
            if recurrence.get("FREQ") != ["YEARLY"] or _per_day(recurrence) > 1:
                raise ValueError(f"{zone.get('TZID')} does not change its clocks yearly")


def _all(component: Any, name: str) -> list[Any]:
    found = component.get(name, [])
    return found if isinstance(found, list) else [found]


def _moments(value: Any) -> list[date]:
    moments = [each.dt for each in getattr(value, "dts", [value])]
    return [each[0] if isinstance(each, tuple) else each for each in moments]


def _essentials(whole: Any, events: list[Any]) -> str:
    """A calendar of just these events' timing, and the zones that it needs."""
    kept = icalendar.Calendar()
    if "X-WR-TIMEZONE" in whole:
        kept["X-WR-TIMEZONE"] = whole["X-WR-TIMEZONE"]
    values = [value for event in events for name in _MOMENTS for value in _all(event, name)]
    used = {value.params.get("TZID") for value in values}
    for zone in whole.walk("VTIMEZONE"):
        if zone.get("TZID") in used:
            zone.pop("LAST-MODIFIED", None)
            kept.add_component(zone)
    for event in events:
        timing = icalendar.Event({name: event[name] for name in _TIMING if name in event})
        timing["UID"] = "window"
        if len(events) > 1:
            timing.add("SEQUENCE", _sequence(event))
        kept.add_component(timing)
    return str(kept.to_ical().decode())


def _horizon(recurrence: Any, event: Any, now: float) -> float:
    """How far a recurrence can be followed in little time. Refuses one that can't be."""
    first, per_day = timestamp(event.start), _per_day(recurrence)
    if per_day > MAX_PER_DAY:
        raise ValueError(f"it repeats more than {MAX_PER_DAY} times a day; use window add --every")
    if per_day * (timestamp(event.end) - first) / DAY > MAX_OVERLAPPING * max(1, per_day / 24):
        raise ValueError("it lasts far longer than the time between its occurrences")
    horizon = first + MAX_OCCURRENCES / per_day * DAY
    needed = min([now + YEAR, *map(timestamp, recurrence.get("UNTIL", []))])
    if horizon < needed and not 0 < recurrence.get("COUNT", [0])[0] <= MAX_OCCURRENCES:
        raise ValueError(
            f"it repeats more than {MAX_OCCURRENCES:,} times by next year; give it a later DTSTART"
        )
    if not _ever_occurs(recurrence, event.start):
        raise ValueError(f"its RRULE, {recurrence.to_ical().decode()}, matches no date")
    return horizon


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


def _ever_occurs(recurrence: Any, start: date) -> bool:
    """dateutil would seek 30 February until the year 9999, so start in a like year near that."""
    shape = calendar.monthrange(start.year, 2)
    year = next(year for year in range(9985, 0, -1) if calendar.monthrange(year, 2) == shape)
    parts = recurrence.to_ical().decode().split(";")
    endless = ";".join(part for part in parts if not part.startswith(("COUNT", "UNTIL")))
    moved = datetime(year, *start.timetuple()[1:6])  # noqa: DTZ001
    return next(iter(rrulestr(endless, dtstart=moved)), None) is not None
