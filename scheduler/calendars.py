"""Windows from a recurring iCalendar event. The libraries are loaded only to expand one."""

import math
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from functools import lru_cache
from typing import Any

lazy import icalendar
lazy import recurring_ical_events

from scheduler.spans import Span, overlapping
from scheduler.times import to_datetime
from scheduler.units import DAY

BLOCK = 32 * DAY  # expanded at a time


@dataclass(frozen=True)
class Calendar:
    """One event with its exceptions and time zones, as the text of a VCALENDAR.

    Occurrences can only be counted off from the first, so none is looked for past `horizon`.
    """

    text: str
    summary: str
    horizon: float

    def spans(self, start: float, end: float) -> list[Span]:
        first, last = max(start, 0.0), min(end, self.horizon)
        if first >= last:
            return []
        blocks = range(math.floor(first / BLOCK), math.ceil(last / BLOCK))
        found = {span for block in blocks for span in _occurrences(self.text, block)}
        return overlapping(sorted(found), first, last)

    def describe(self) -> str:
        return f"calendar event {self.summary!r}" if self.summary else "calendar event"


def timestamp(moment: date) -> float:
    """A date stands for its midnight, and a time with no zone is in UTC."""
    if not isinstance(moment, datetime):
        moment = datetime.combine(moment, time())
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def event_spans(events: list[Any]) -> list[Span]:
    """The spans of expanded events, without those that are cancelled or take no time."""
    spans = [
        (timestamp(event["DTSTART"].dt), timestamp(event["DTEND"].dt))
        for event in events
        if str(event.get("STATUS", "")).upper() != "CANCELLED"
    ]
    return [(start, end) for start, end in spans if start < end]


def parse_calendars(text: str) -> list[Any]:
    # This empties the library's cache, where the first zone of a name stands for all later ones.
    icalendar.use_zoneinfo()  # type: ignore[no-untyped-call]
    return list(icalendar.Calendar.from_ical(text.encode(), multiple=True))


@lru_cache(maxsize=256)
def series(text: str) -> Any:
    """The library's query over the events of a VCALENDAR."""
    return recurring_ical_events.of(parse_calendars(text)[0])


@lru_cache(maxsize=1024)
def _occurrences(text: str, block: int) -> list[Span]:
    start, end = to_datetime(block * BLOCK), to_datetime((block + 1) * BLOCK)
    return event_spans(series(text).between(start, end))
