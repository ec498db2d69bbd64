"""When the link is open: the rules that make windows, and the one timeline that they add up to."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from scheduler.calendars import Calendar
from scheduler.errors import ScheduleError
from scheduler.orbits import Satellite, Site
from scheduler.passes import Passes
from scheduler.spans import Span, overlapping, union, without
from scheduler.times import format_clock, format_time
from scheduler.units import DAY, format_duration

MAX_OCCURRENCES = 1_000_000  # of one rule, in one question

# Passes or occurrences can follow each other without a gap for ever, so the search for a window's
# opening has to stop somewhere. It goes furthest where an allowance depends on the answer.
LOOK_BACK = 2 * DAY
LOOK_BACK_WITH_ALLOWANCE = 400 * DAY
LOOK_BACK_SPANS = 5000


@dataclass(frozen=True)
class Radio:
    """What the link is like during a window. None leaves the choice to the transport."""

    rate_bps: float
    round_trip: float | None = None
    datagram_bytes: int | None = None
    byte_allowance: int | None = None
    hub: str | None = None

    def __post_init__(self) -> None:
        if not self.rate_bps > 0:
            raise ScheduleError("a window's rate must be above zero")


@dataclass(frozen=True)
class Always:
    def spans(self, start: float, end: float) -> list[Span]:
        return [(-math.inf, math.inf)]

    def describe(self) -> str:
        return "always"


@dataclass(frozen=True)
class Once:
    start: float
    end: float

    def __post_init__(self) -> None:
        if not self.start < self.end:
            raise ScheduleError(
                f"the end, {format_time(self.end)}, "
                f"is not after the start, {format_time(self.start)}"
            )

    def spans(self, start: float, end: float) -> list[Span]:
        return overlapping([(self.start, self.end)], start, end)

    def describe(self) -> str:
        return f"{format_time(self.start)} for {format_duration(self.end - self.start)}"


@dataclass(frozen=True)
class Repeating:
    """Open for `length` once every `period`. A daily window first starts on 1 January 1970."""

    first_start: float
    length: float
    period: float

    def __post_init__(self) -> None:
        if not self.length > 0:
            raise ScheduleError("a repeating window must end after it starts")
        if self.length > self.period:
            raise ScheduleError(
                f"a window of {format_duration(self.length)} "
                f"cannot repeat every {format_duration(self.period)}"
            )

    def spans(self, start: float, end: float) -> list[Span]:
        if self.length == self.period:
            return overlapping([(self.first_start, math.inf)], start, end)
        first = max(0.0, (start - self.length - self.first_start) / self.period)
        last = max(0.0, (end - self.first_start) / self.period)
        if last - first > MAX_OCCURRENCES:
            raise ScheduleError(
                f"a window every {format_duration(self.period)} opens more than "
                f"{MAX_OCCURRENCES:,} times in that range; ask for a shorter one"
            )
        starts = (self.first_start + n * self.period for n in range(int(first), int(last) + 2))
        return overlapping(((opens, opens + self.length) for opens in starts), start, end)

    def describe(self) -> str:
        if self.period == DAY and self.first_start < DAY:
            closes = format_clock(self.first_start + self.length)
            return f"daily {format_clock(self.first_start)}-{closes}Z"
        return (
            f"{format_duration(self.length)} every {format_duration(self.period)} "
            f"from {format_time(self.first_start)}"
        )


Rule = Always | Once | Repeating | Passes | Calendar

_KINDS = {
    Always: "always",
    Once: "once",
    Repeating: "repeating",
    Passes: "passes",
    Calendar: "calendar",
}


def rule_to_json(rule: Rule) -> str:
    """The stored form of a rule. Equal rules give equal text."""
    fields = {"kind": _KINDS[type(rule)], **asdict(rule)}
    return json.dumps(_canonical(fields), sort_keys=True, separators=(",", ":"))


def rule_from_json(text: str) -> Rule:
    try:
        fields = json.loads(text)
        kind = {name: kind for kind, name in _KINDS.items()}[fields.pop("kind")]
        if kind is Passes:
            fields["site"] = Site(**fields["site"])
            fields["satellites"] = tuple(Satellite(**each) for each in fields["satellites"])
        rule: Rule = kind(**fields)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ScheduleError(f"a stored window cannot be read: {error!r}") from None
    return rule


def _canonical(value: Any) -> Any:
    """Python holds 60 and 60.0 equal, but JSON spells them differently."""
    if isinstance(value, dict):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


@dataclass(frozen=True)
class Window:
    """A stretch of the timeline with one radio, cut to the range that was asked for.

    `opened` is when the radio's unbroken stretch began, whatever the range and even if a faster
    radio has interrupted it; it is -inf where no beginning was found. `source` began it.
    """

    start: float
    end: float
    radio: Radio
    source: int
    opened: float


def timeline(sources: Sequence[tuple[int, Rule, Radio]], start: float, end: float) -> list[Window]:
    """The windows from `start` to `end`, in order and without overlaps.

    Windows with equal radios that touch become one. Where radios differ the faster wins, and at
    equal rates the one with the lowest source.
    """
    if not start < end:
        return []
    by_radio: dict[Radio, list[tuple[int, Rule]]] = {}
    for source, rule, radio in sorted(sources, key=lambda each: (-each[2].rate_bps, each[0])):
        by_radio.setdefault(radio, []).append((source, rule))

    windows: list[Window] = []
    for radio, rules in by_radio.items():
        taken = union((window.start, window.end) for window in windows)
        for opened, closes, source in _stretches(rules, start, end):
            pieces = without((max(opened, start), min(closes, end)), taken)
            if pieces and opened <= start:
                reach = LOOK_BACK if radio.byte_allowance is None else LOOK_BACK_WITH_ALLOWANCE
                opened, source = _opening(rules, opened, source, reach)
            windows += [Window(*piece, radio, source, opened) for piece in pieces]
    return sorted(windows, key=lambda window: window.start)


def _stretches(
    rules: Sequence[tuple[int, Rule]], start: float, end: float
) -> list[tuple[float, float, int]]:
    """The union of the rules' spans, each with the source that opens it."""
    spans = [(span, source) for source, rule in rules for span in rule.spans(start, end)]
    opener = {span[0]: source for span, source in reversed(spans)}
    return [(opens, closes, opener[opens]) for opens, closes in union(span for span, _ in spans)]


def _opening(
    rules: Sequence[tuple[int, Rule]], opened: float, source: int, reach: float
) -> tuple[float, int]:
    """Follow a stretch back through the spans that ended before the range began."""
    limit = opened - reach
    for _ in range(LOOK_BACK_SPANS):
        if opened == -math.inf or opened < limit:
            break
        around = _stretches(rules, opened - 0.001, opened + 0.001)
        earlier, source = max(
            ((opens, opener) for opens, _, opener in around if opens <= opened),
            default=(opened, source),
        )
        if earlier == opened:
            return opened, source
        opened = earlier
    return -math.inf, source
