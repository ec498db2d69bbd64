"""Sending a model into an agent's window with no answer expected, for agents under silence.

An agent that falls silent on an order cannot say so. The hub therefore also pushes when a window
is open and a waiting model has made no progress for a while, but not into a first quiet window,
which has more often been missed.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from edge_agent.errors import BadInput, Refused
from edge_agent.hub import downlink, enrol, schedules
from edge_agent.node.home import Home
from edge_agent.node.role import Call
from scheduler.emcon import Mode
from scheduler.units import DAY, HOUR
from scheduler.windows import Radio, Window
from store import fleet, models, outbox, schema
from store.transaction import Row, Transaction
from transport.contact import USUAL_DATAGRAM_BYTES
from transport.link import Link, airtime_bytes
from transport.udp import is_literal, split_address

_WHOLE_PUSHES = 2  # of one version
_CLOCK_SLACK = 2.0
_USUAL_ROUND_TRIP = 1.0
_SMALLEST_PUSH = 400
_CAUTIOUS_RATE = 2400.0


class Push(NamedTuple):
    at: float
    size: int
    version: int
    whole: bool


class _Going(NamedTuple):
    call: Call
    ordered: bool
    began: float


class Pusher:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._calls: dict[bytes, _Going] = {}
        self._openings = schedules.NextOpenings()
        self._waiting: dict[bytes, tuple[object, float]] = {}

    def calls(self, tx: Transaction, now: float, link: Link) -> tuple[dict[bytes, Call], float]:
        newest = models.newest(tx).number
        behind = fleet.behind(tx, newest)
        for peer_id in fleet.with_push_orders(tx).difference(row[0] for row in behind):
            tx.update(schema.members, {"peer_id": peer_id}, push_rate=None)
        # Most of a fleet is out of its windows, and its rows need not be read.
        in_reach, ask_at = [], math.inf
        for peer_id, push_rate, schedule in behind:
            opens_at = self._openings.next(peer_id, schedule, now)
            if push_rate or opens_at <= now or peer_id in self._calls:
                in_reach.append(peer_id)
            elif opens_at < ask_at:
                ask_at = opens_at

        calls = {}
        peers = tx.all(schema.peers, node_id=tuple(in_reach))
        members = tx.all(schema.members, peer_id=tuple(in_reach))
        for peer, member in zip(peers, members, strict=True):
            call, ordered, began = self._calls.get(peer.node_id, (None, False, now))
            # A clock that steps back would put a push's end far off, and keep later ones waiting.
            is_over = call is None or not began - _CLOCK_SLACK <= now < call.until
            # An operator's order takes over from a push that was already going.
            if is_over or (member.push_rate and not ordered):
                call, next_look = self._start(tx, peer, member, newest, now, link)
                ordered, began, ask_at = bool(member.push_rate), now, min(ask_at, next_look)
            if call is not None:
                calls[peer.node_id] = _Going(call, ordered, began)
                ask_at = min(ask_at, call.until)
        self._calls = calls
        return {peer_id: going.call for peer_id, going in calls.items()}, ask_at

    def pushed(self, tx: Transaction, row: Row) -> None:
        if row.kind != "model":
            return
        self._calls.pop(row.peer_id, None)
        *earlier, last = _history(tx.get(schema.members, peer_id=row.peer_id))
        history = [*earlier, last._replace(whole=True)]
        tx.update(schema.members, {"peer_id": row.peer_id}, pushes=history)
        # An operator's order is for the newest version, which may have waited behind this one.
        if row.details["version"] == models.newest(tx).number:
            tx.update(schema.members, {"peer_id": row.peer_id}, push_rate=None)
        # It has had its chance, so a newer model may now take its place.
        tx.update(schema.outbox, {"id": row.id}, begun=False)

    def _start(
        self, tx: Transaction, peer: Row, member: Row, newest: int, now: float, link: Link
    ) -> tuple[Call | None, float]:
        """A call to make now, or else when to look again."""
        window = next(schedules.windows_of(member, now), None)
        if member.push_rate:
            radio = window.radio if window else Radio(member.push_rate)
            radio = replace(radio, rate_bps=member.push_rate, byte_allowance=None)
            return self._call(tx, peer, member, radio, now, math.inf), math.inf
        history = _history(member)
        whole = sum(push.whole and push.version == newest for push in history)
        if window is None or whole >= _WHOLE_PUSHES:
            return None, math.inf
        if window.start > now:
            return None, window.start
        settings = self._home.settings(tx).push
        if settings.skip_one_window and schedules.may_be_missing(
            member, window, peer.last_contact_at
        ):
            return None, window.end

        last = history[-1] if history else None
        if last and window.opened <= last.at <= now < last.at + HOUR and last.version == newest:
            return None, min(window.end, last.at + HOUR)
        if now < (due := self._due(member, window, newest, link)):
            return None, min(due, window.end)
        recent = [push for push in history if abs(now - push.at) < DAY]
        left = settings.bytes_per_day - sum(push.size for push in recent)
        if window.radio.byte_allowance is not None:
            used = sum(push.size for push in recent if window.opened <= push.at < window.end)
            left = min(left, window.radio.byte_allowance - used)
        if left < _SMALLEST_PUSH:
            return None, min(window.end, now + HOUR)
        radio = replace(window.radio, byte_allowance=left)
        return self._call(tx, peer, member, radio, now, window.end), window.end

    def _due(self, member: Row, window: Window, newest: int, link: Link) -> float:
        """When the agent will have been quiet for long enough to be taken for silent."""
        now, radio, waiting = window.start, window.radio, (window.opened, newest)
        if self._waiting.get(member.peer_id, (None,))[0] != waiting:
            self._waiting[member.peer_id] = waiting, now
        since = min(now, self._waiting[member.peer_id][1])
        heard = now - (self._home.clock().uptime - link.heard_at(member.peer_id))
        if schedules.silences_of(member, now, now + _CLOCK_SLACK):
            return since + min(_CLOCK_SLACK, (window.end - window.opened) / 4)
        datagram = 8 * (radio.datagram_bytes or USUAL_DATAGRAM_BYTES) / radio.rate_bps
        patience = 5 + 6 * (radio.round_trip or _USUAL_ROUND_TRIP) + 24 * datagram
        if heard > window.opened:
            return max(since, heard) + patience
        return since + min(patience, (window.end - window.opened) / 2)

    def _call(
        self, tx: Transaction, peer: Row, member: Row, radio: Radio, now: float, until: float
    ) -> Call | None:
        downlink.prepare(self._home, tx, peer)
        waiting = tx.find(
            schema.outbox, peer_id=peer.node_id, kind="model", state=outbox.State.WAITING
        )
        if waiting is None:
            return None
        loss = self._home.settings(tx).push.loss
        limits = (
            airtime_bytes(waiting.bytes, radio.rate_bps, loss),
            radio.byte_allowance or math.inf,
        )
        size = int(min(*limits, radio.rate_bps / 8 * (until - now)))
        version = waiting.details["version"]
        kept = [
            push for push in _history(member) if abs(now - push.at) < DAY or push.version == version
        ]
        history = [*kept[-200:], Push(now, size, version, whole=False)]
        tx.update(schema.members, {"peer_id": peer.node_id}, pushes=history)
        self._home.log(tx, "push", f"sending version {version} to {peer.name}, one way")
        # A push that its allowance cuts short must end too, or it would never be tried again.
        until = min(until, now + 2 * 8 * size / radio.rate_bps + 10)
        return Call((peer.address[0], peer.address[1]), radio, until, loss)


def request(home: Home, name: str, rate_bps: float | None, address: str | None) -> int | None:
    """Push at once, outside the byte budget. Returns the version, unless the agent holds it."""
    with home.write() as tx:
        peer, now = enrol.named(tx, name), home.clock().wall
        member, newest = tx.get(schema.members, peer_id=peer.node_id), models.newest(tx).number
        if home.orders.read().orders.level.mode == Mode.SILENT:
            raise Refused("this hub is under EMCON silence")
        if address is not None:
            if not is_literal(split_address(address)[0]):
                raise BadInput(f"{address} must be an IP address and a port")
            tx.update(schema.peers, {"node_id": peer.node_id}, address=split_address(address))
        elif peer.address is None:
            raise BadInput(f"{name} has never been heard on a link; say where it is with --address")
        window = next(schedules.windows_of(member, now), None)
        rate_bps = rate_bps or (window.radio.rate_bps if window else _CAUTIOUS_RATE)
        if member.held_version == newest:
            return None
        tx.update(schema.members, {"peer_id": peer.node_id}, push_rate=rate_bps)
    return int(newest)


def _history(member: Row) -> list[Push]:
    return [Push(*fields) for fields in member.pushes]
