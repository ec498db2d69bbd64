"""Telling the hub the coming windows and silences, so that it can send when this agent cannot."""

import hashlib
import math

from edge_agent.node import mail, messages, windows
from edge_agent.node.home import Home
from edge_agent.node.messages import Opening, Period, Schedule
from scheduler.emcon import Mode, Orders
from scheduler.units import DAY
from scheduler.windows import Always, Radio, Repeating, timeline
from store import schema
from store.transaction import Row, Transaction

# Rules that repeat go as rules, once. Everything else goes as a list that is renewed half-way.
_HORIZON = 14 * DAY
_MOST_LISTED = 60
_MOST_RULES = 500


def announce(home: Home, tx: Transaction, hub: Row) -> None:
    orders, known = home.orders.read().orders, windows.sources(tx)
    now = orders.anchor.wall
    silences = [order for order in orders.timed if order.level.mode == Mode.SILENT]
    terms = hashlib.sha256(repr(list(map(tuple, tx.all(schema.windows)))).encode()).digest()
    told_terms, told_silences, told_at, renew_at = tx.fact("announced", [None, [], 0, 0])
    current = terms == told_terms and told_at - DAY <= now < renew_at
    if not known or (current and all(order.id in told_silences for order in silences)):
        return

    ruled = [(rule, radio) for _, rule, radio in known if isinstance(rule, Always | Repeating)]
    others = [source for source in known if not isinstance(source[1], Always | Repeating)]
    listed = timeline(others, now, now + _HORIZON)[:_MOST_LISTED]
    openings = [_opening(_period(rule), radio) for rule, radio in ruled[:_MOST_RULES]]
    openings += [_opening(_span(window.start, window.end), window.radio) for window in listed]
    reach = listed[-1].end - now if len(listed) == _MOST_LISTED else _HORIZON

    serial = tx.fact("schedule_serial", 0) + 1
    mail.supersede(home, tx, hub, "schedule")
    mail.queue(home, tx, hub, Schedule(serial, _thinned(openings), _thinned(_silences(orders))))
    renew_at = now + reach / 2 if others else math.inf
    tx.set_fact("announced", [terms, [order.id for order in silences], now, renew_at])
    tx.set_fact("schedule_serial", serial)


def _silences(orders: Orders) -> list[Period]:
    periods = []
    for order in orders.timed:
        if order.level.mode == Mode.SILENT and isinstance(order.when, Repeating):
            periods.append(_period(order.when))
        elif order.level.mode == Mode.SILENT:
            periods += [_span(*span) for span in orders.spans(order, math.inf)]
    return periods[:_MOST_RULES]


def _thinned[Entry: (Opening, Period)](entries: list[Entry]) -> list[Entry]:
    """A hub refuses a dense schedule whole, so what repeats most often is left out."""
    while not messages.is_sparse(entries):
        entries.remove(max(entries, key=messages.repeats_a_day))
    return entries


def _period(rule: Always | Repeating) -> Period:
    if isinstance(rule, Always):
        return Period(None, None, None)
    length = max(messages.SHORTEST_PERIOD_SECONDS, rule.length)
    return Period(rule.first_start, length, max(1.0, rule.period))


def _span(start: float, end: float) -> Period:
    """In whole seconds, which take half the bytes."""
    return Period(round(start), max(1, round(end - start)), None)


def _opening(period: Period, radio: Radio) -> Opening:
    round_trip = radio.round_trip or None
    allowance = radio.byte_allowance and min(radio.byte_allowance, messages.LARGEST_WHOLE)
    return Opening(period, radio.rate_bps, round_trip, radio.datagram_bytes, allowance)
