"""What the hub knows of its agents' windows and silences."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice, takewhile
from typing import Any

import cbor2

from edge_agent.node.messages import Period, Schedule
from edge_agent.node.windows import Source, upcoming
from scheduler.spans import Span, union, without
from scheduler.units import DAY, HOUR
from scheduler.windows import Always, Once, Radio, Repeating, Window
from store import schema
from store.transaction import Row, Transaction

Openings = tuple[tuple[Any, ...], ...]


def take_schedule(tx: Transaction, peer: Row, schedule: Schedule) -> None:
    known = tx.get(schema.members, peer_id=peer.node_id).schedule
    if known is None or schedule.serial > known[0]:
        tx.update(schema.members, {"peer_id": peer.node_id}, schedule=schedule)


class NextOpenings:
    """When each agent's window next opens, remembered until then or until its schedule changes."""

    def __init__(self) -> None:
        self._known: dict[bytes, tuple[bytes | None, float, float]] = {}

    def next(self, peer_id: bytes, stored: bytes | None, now: float) -> float:
        """`stored` is the schedule as the store holds it. An open window opens `now`."""
        known = self._known.get(peer_id)
        # Only so far ahead is searched, so "never" said by a clock in 1970 must not last.
        if not (known and known[0] == stored and known[1] <= now < min(known[2], known[1] + DAY)):
            window = next(_windows(stored and cbor2.loads(stored), now), None)
            known = self._known[peer_id] = stored, now, window.start if window else math.inf
        return known[2]


def windows_of(member: Row, start: float) -> Iterator[Window]:
    return _windows(member.schedule, start)


def _windows(schedule: Any, start: float) -> Iterator[Window]:
    """A hub asks this of every agent on every plan, so the next few are remembered by the hour."""
    openings = schedule[1] if schedule else []
    key = tuple((tuple(period), *radio) for period, *radio in openings)
    reached = start
    for window in _first_windows(key, start // HOUR * HOUR):
        if window.end > reached:
            yield replace(window, start=start) if window.start < start else window
            reached = window.end
    if math.isfinite(reached):
        yield from upcoming(_sources(key), reached)


@lru_cache(maxsize=4096)
def _first_windows(openings: Openings, start: float) -> list[Window]:
    return list(islice(upcoming(_sources(openings), start), 3))


def _sources(openings: Openings) -> list[Source]:
    return [(n, _rule(period), Radio(*radio)) for n, (period, *radio) in enumerate(openings)]


def silences_of(member: Row, start: float, end: float) -> list[Span]:
    periods = member.schedule[2] if member.schedule else []
    return union(span for period in periods for span in _rule(period).spans(start, end))


def may_be_missing(member: Row, window: Window, heard_at: float | None) -> bool:
    """Whether this is the first window in which an agent is quiet, with another within a day."""
    if heard_at is None or heard_at >= window.opened or math.isinf(window.end):
        return False
    first = next((each for each in windows_of(member, heard_at) if each.opened > heard_at), None)
    following = next(windows_of(member, window.end), None)
    return (
        first is not None
        and first.end >= window.end
        and following is not None
        and following.start <= window.opened + DAY
        and not silences_of(member, window.start, window.end)
    )


def next_chance(member: Row, start: float, deadline: float) -> float:
    """Until when an update from this agent is worth waiting for."""
    if member.schedule is None:
        return deadline
    silences = silences_of(member, start, deadline)
    windows = takewhile(lambda window: window.start < deadline, windows_of(member, start))
    usable = (without((each.start, min(each.end, deadline)), silences) for each in windows)
    spans = list(islice(chain.from_iterable(usable), 2))
    # A window that was already open may have been used already, so the one after it counts too.
    awaited = spans[:2] if spans and spans[0][0] == start else spans[:1]
    return awaited[-1][1] if awaited else start


def _rule(fields: Sequence[float | None]) -> Always | Once | Repeating:
    start, length, every = Period(*fields)
    if start is None or length is None:
        return Always()
    return (
        Once(start, start + length)
        if every is None
        else Repeating(start, min(length, every), every)
    )
