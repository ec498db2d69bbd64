"""The one gate. Every packet and every name lookup passes through here, or is not made."""

from collections.abc import Callable
from contextlib import suppress

from edge_agent.node.home import Home
from edge_agent.node.meters import AllowanceMeter, HourMeter
from scheduler.emcon import Mode, Orders
from scheduler.windows import Window
from transport.link import IP_UDP_HEADER_BYTES, Address

# A resolver goes on asking for this long, and cannot be stopped.
LOOKUP_SECONDS = 3.0
_LOOKUP_BYTES = 400


class Gate:
    """`downward` is the window for a relay's agents, and `window` the one for all else."""

    def __init__(
        self,
        home: Home,
        emit: Callable[[bytes, Address], None],
        backlog_seconds: Callable[[int], float] = lambda _: 0.0,
    ) -> None:
        self._home = home
        self._emit = emit
        self._backlog_seconds = backlog_seconds
        self._hour = HourMeter(home.paths.emcon, home.clock(), durable=home.durable)
        self._allowance = AllowanceMeter(home.paths.emcon)
        self.window: Window | None = None
        self.downward: Window | None = None
        self.capped_until = 0.0

    def shut(self) -> None:
        self.window = self.downward = None

    def send(
        self, datagram: bytes, address: Address, rate_bps: float, *, downward: bool = False
    ) -> bool:
        window = self.downward if downward else self.window
        with suppress(OSError), self._home.orders.sending():
            if self._admit(window, len(datagram) + IP_UDP_HEADER_BYTES, rate_bps, lasting=0.0):
                self._emit(datagram, address)
                return True
        return False

    def look_up(self, host: str, resolve: Callable[[str], str], rate_bps: float) -> str | None:
        with suppress(OSError), self._home.orders.sending():
            if self._admit(self.window, _LOOKUP_BYTES, rate_bps, lasting=LOOKUP_SECONDS):
                return resolve(host)
        return None

    def allowance_left(self) -> int | None:
        return self._allowance.left(self.window, self._home.clock().wall) if self.window else None

    def count_received(self, size: int) -> None:
        if self.window is not None:
            with suppress(OSError):
                self._allowance.add(
                    self.window, self._home.clock().wall, size + IP_UDP_HEADER_BYTES
                )

    def _admit(self, window: Window | None, size: int, rate_bps: float, lasting: float) -> bool:
        """Decide, and count the bytes before they go."""
        lasting += self._backlog_seconds(size)
        orders = self._home.orders.read().orders
        now, level = orders.anchor, orders.level
        if level.mode == Mode.SILENT or (lasting and _silence_within(orders, lasting)):
            return False
        if window is None or not window.start <= now.wall < window.end - lasting:
            return False
        left = self._allowance.left(window, now.wall)
        if left is not None and size > left:
            return False
        if level.mode == Mode.RESTRICTED:
            seconds = 8 * size / rate_bps
            if not self._hour.has_room(level, now, size, seconds):
                self.capped_until = self._hour.frees_at(now)
                return False
            self._hour.add(now, size, seconds)
        self._allowance.add(window, now.wall, size)
        return True


def _silence_within(orders: Orders, seconds: float) -> bool:
    return bool(orders.silences(orders.anchor.wall + seconds))
