"""Windows from a recurring iCalendar event."""

from dataclasses import dataclass

from scheduler.spans import Span, overlapping
from scheduler.times import to_datetime


@dataclass(frozen=True)
class Calendar:
    """One event with its exceptions and time zones, as the text of a VCALENDAR."""

    text: str
    summary: str

    def spans(self, start: float, end: float) -> list[Span]:
        import icalendar
        import recurring_ical_events

        query = recurring_ical_events.of(icalendar.Calendar.from_ical(self.text))
        events = query.between(to_datetime(start), to_datetime(end))
        spans = [(each.start.timestamp(), each.end.timestamp()) for each in events]
        return overlapping(sorted(spans), start, end)

    def describe(self) -> str:
        return self.summary
