"""One reading of a node's situation, which every view starts from."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from edge_agent.node import windows
from edge_agent.node.emcon import describe_in_force
from edge_agent.node.home import Home, is_hub, is_relay
from edge_agent.node.meters import AllowanceMeter, HourMeter
from edge_agent.node.orders import NEWER_ORDERS, Policy
from scheduler.emcon import Mode, Orders
from scheduler.times import format_time, iso
from scheduler.units import DAY, format_duration, format_rate
from scheduler.windows import Window
from store.transaction import Transaction
from transport.contact import USUAL_DATAGRAM_BYTES

_LEAST_DATAGRAM_BYTES = 200
_FAR_OFF = 2e11  # An agent can announce any time, and dates end with the year 9999.


@dataclass(frozen=True)
class Outlook:
    home: Home
    tx: Transaction
    policy: Policy

    @classmethod
    def of(cls, home: Home, tx: Transaction) -> Outlook:
        return cls(home, tx, home.orders.read())

    @property
    def orders(self) -> Orders:
        return self.policy.orders

    @property
    def now(self) -> float:
        return self.orders.anchor.wall

    @cached_property
    def is_hub(self) -> bool:
        return is_hub(self.tx)

    @cached_property
    def is_relay(self) -> bool:
        return is_relay(self.tx)

    @property
    def needs_window(self) -> bool:
        """A top hub with none is always reachable."""
        return bool(self.sources) or self.is_relay or not self.is_hub

    def is_upward(self, peer_id: bytes) -> bool:
        return bool(peer_id == self.tx.fact("hub_id"))

    @cached_property
    def running(self) -> bool:
        return self.home.paths.ring(peek=True)

    @cached_property
    def sources(self) -> list[windows.Source]:
        return windows.sources(self.tx)

    @cached_property
    def next_window(self) -> Window | None:
        return next(windows.upcoming(self.sources, self.now), None)

    @cached_property
    def next_usable(self) -> Window | None:
        return next(windows.usable(self.sources, self.orders), None)

    def usable(self, days: float) -> list[Window]:
        coming = windows.usable(self.sources, self.orders)
        return list(takewhile(lambda window: window.start < self.now + days * DAY, coming))

    @cached_property
    def obstacle(self) -> str | None:
        """Why nothing can be sent now, as a clause, or None. On a relay, this is to its hub."""
        return self._obstacle(needs_window=self.needs_window)

    @cached_property
    def obstacle_downward(self) -> str | None:
        return self._obstacle(needs_window=False) if self.is_relay else self.obstacle

    def _obstacle(self, *, needs_window: bool) -> str | None:
        level, window = self.orders.level, self.next_usable if needs_window else None
        if self.home.database.fault():
            return "the database is damaged"
        if self.policy.is_newer:
            return NEWER_ORDERS
        if not self.policy.readable:
            return "the EMCON orders cannot be read, which means silent"
        if self.orders.clock_shuts_gate:
            return "the clock is in doubt, which means silent"
        if level.mode == Mode.SILENT:
            return f"EMCON is {describe_in_force(self.orders)}"
        if needs_window:
            if window is None:
                return "no usable window is coming" if self.sources else "no window is set"
            if window.start > self.now:
                return f"the next window opens in {format_duration(window.start - self.now)}"
            left = AllowanceMeter(self.home.paths.emcon).left(window, self.now)
            if left is not None and left < _LEAST_DATAGRAM_BYTES:
                return "this window's byte allowance is spent"
        if level.mode == Mode.RESTRICTED:
            radio = window.radio if window else None
            size = (radio and windows.datagram_limit(radio, level)) or USUAL_DATAGRAM_BYTES
            meter = HourMeter(self.home.paths.emcon, self.orders.anchor)
            if not meter.has_room(
                level, self.orders.anchor, size, 8 * size / radio.rate_bps if radio else 0
            ):
                return "this hour's EMCON cap is used up"
        return None if self.running else "the daemon is not running"


def foreseen(wall: float) -> str | None:
    """A coming time in ISO 8601, or None if it will never come."""
    return iso(wall) if wall < _FAR_OFF else None


def window_fields(window: Window) -> dict[str, Any]:
    radio = window.radio
    return {
        "id": window.source,
        "start": iso(window.start),
        "end": foreseen(window.end),
        "rate_bps": int(radio.rate_bps) if radio.rate_bps % 1 == 0 else radio.rate_bps,
        "round_trip": radio.round_trip,
        "datagram_bytes": radio.datagram_bytes,
        "byte_allowance": radio.byte_allowance,
        "hub": radio.hub,
    }


def describe_window(window: Window, now: float) -> str:
    rate, length = format_rate(window.radio.rate_bps), format_duration(window.end - window.start)
    if not math.isfinite(window.end):
        since = "always open" if window.start <= now else f"from {format_time(window.start)}"
        return f"{since}, at {rate}"
    if window.start <= now:
        return f"open for another {length}, at {rate}"
    return f"{format_time(window.start)} for {length}, at {rate}"
