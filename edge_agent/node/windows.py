"""This node's windows, as stored, and the part of them that EMCON leaves usable."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from itertools import islice
from weakref import WeakKeyDictionary

from scheduler.emcon import Level, Orders
from scheduler.passes import Passes, Site
from scheduler.spans import union, without
from scheduler.units import DAY, HOUR
from scheduler.windows import Radio, Rule, Window, rule_from_json, rule_to_json, timeline
from store import schema
from store.transaction import Transaction
from transport.contact import MIN_DATAGRAM_BYTES, USUAL_DATAGRAM_BYTES, Contact
from transport.udp import split_address

Source = tuple[int, Rule, Radio]

# Looking ahead goes by growing stretches, since most questions end at the first window.
_HORIZONS = (120.0, HOUR, DAY, 4 * DAY, 32 * DAY)
_GAPS_AVERAGED = 30
_DATAGRAMS_IN_A_CAP = 4
# The share of a window's capacity to count on for bundles: somewhat less than links deliver.
USUAL_GOODPUT = 0.8

# Each open database's rules as last read, with the passes that they have predicted. No others are
# kept, since a moving platform writes its rules anew at every fix.
_parsed: WeakKeyDictionary[object, dict[str, Rule]] = WeakKeyDictionary()


def sources(tx: Transaction) -> list[Source]:
    rows, known = tx.all(schema.windows), _parsed.get(tx.connection, {})
    rules = {row.rule: known.get(row.rule) or rule_from_json(row.rule) for row in rows}
    _parsed[tx.connection] = rules
    return [(row.id, rules[row.rule], Radio(*row.radio)) for row in rows]


def add(tx: Transaction, windows: Sequence[tuple[Rule, Radio]]) -> list[int]:
    """The ids of those that were not there already."""
    for radio in {radio for _, radio in windows}:
        # Refused now, rather than by the daemon when the window opens.
        Contact(("", 0), radio.rate_bps, 0.0, radio.round_trip, radio.datagram_bytes)
        if radio.hub is not None:
            split_address(radio.hub)
    present = {(row.rule, Radio(*row.radio)) for row in tx.all(schema.windows)}
    wanted = dict.fromkeys((rule_to_json(rule), radio) for rule, radio in windows)
    return [
        tx.insert(schema.windows, rule=rule, radio=astuple(radio))
        for rule, radio in wanted
        if (rule, radio) not in present
    ]


def drop_outdated(tx: Transaction, fresh: Passes, radio: Radio) -> list[int]:
    """Remove the rules that these newer elements take the place of, and return their ids."""
    epochs = {satellite.number: satellite.epoch for satellite in fresh.satellites}
    outdated = tuple(
        source
        for source, rule, its_radio in sources(tx)
        if isinstance(rule, Passes)
        and rule != fresh
        and (rule.site, rule.mask_degrees, its_radio) == (fresh.site, fresh.mask_degrees, radio)
        and all(epochs.get(each.number, -math.inf) > each.epoch for each in rule.satellites)
    )
    tx.delete(schema.windows, id=outdated)
    return list(outdated)


def move(tx: Transaction, site: Site) -> int:
    """Returns how many rules follow the platform."""
    passes = [(n, rule) for n, rule, _ in sources(tx) if isinstance(rule, Passes)]
    for source, rule in passes:
        tx.update(schema.windows, {"id": source}, rule=rule_to_json(rule.moved(site)))
    return len(passes)


def upcoming(known: Sequence[Source], wall: float) -> Iterator[Window]:
    """Windows from now on. The present one is cut to begin now, and may never end."""
    start = wall
    for horizon in _HORIZONS if known else ():
        end = wall + horizon
        found = timeline(known, start, end)
        # A window cut by the horizon is left for the next stretch to find whole.
        cut = found.pop() if found and found[-1].end == end else None
        yield from found
        start = cut.start if cut else end
        if cut and horizon == _HORIZONS[-1]:
            yield replace(cut, end=math.inf)


def usable(known: Sequence[Source], orders: Orders) -> Iterator[Window]:
    """Coming windows with ordered silences cut out."""
    wall = orders.anchor.wall
    silences = union(orders.silences(wall + _HORIZONS[-1]))
    if silences[:1] == [(wall, math.inf)]:
        return
    for window in upcoming(known, wall):
        for start, end in without((window.start, window.end), silences):
            yield replace(window, start=start, end=end)


def capacity(window: Window, orders: Orders) -> float:
    """Bytes that may go on the air in a window, or a day of an endless one, under the caps."""
    radio, seconds = window.radio, window.end - window.start if math.isfinite(window.end) else DAY
    capped = orders.level.hourly_bytes(radio.rate_bps) * math.ceil(seconds / HOUR)
    allowance = math.inf if radio.byte_allowance is None else radio.byte_allowance
    return min(radio.rate_bps / 8 * seconds, capped, allowance)


def datagram_limit(radio: Radio, level: Level) -> int | None:
    """Small enough that a tight hourly cap lets a few datagrams through, and not none."""
    cap = level.hourly_bytes(radio.rate_bps) / _DATAGRAMS_IN_A_CAP
    if cap >= (radio.datagram_bytes or USUAL_DATAGRAM_BYTES):
        return radio.datagram_bytes
    return max(MIN_DATAGRAM_BYTES, int(cap))


def usual_gap(known: Sequence[Source], wall: float, days: float) -> float | None:
    """The mean time from one window's opening to the next one's, where there are two to go by."""
    coming = upcoming(known, wall)
    first, starts = next(coming, None), []
    if first is None or first.end > wall + days * DAY:
        return first.start - wall if first else None
    for window in islice(coming, _GAPS_AVERAGED):
        starts.append(window.start)
        if window.start > wall + days * DAY / 2:
            break
    opened = first.opened if math.isfinite(first.opened) else first.start
    return (starts[-1] - opened) / len(starts) if starts else None
