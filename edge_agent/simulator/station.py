"""An agent or a relay, with its way to the hub above, and its operator's orders."""

from dataclasses import dataclass, field
from functools import partial

from edge_agent.hub import enrol
from edge_agent.node import emcon
from edge_agent.node.windows import Source
from edge_agent.simulator.air import Air
from edge_agent.simulator.host import Host
from edge_agent.simulator.scenario import Order, Uplink
from scheduler.emcon import Level, Mode
from scheduler.spans import Span
from scheduler.units import DAY
from scheduler.windows import Once, Repeating
from store import schema
from store.transaction import Row

_FOR_EVER = 50 * 365 * DAY


@dataclass(eq=False)
class Station:
    """`hub` is the top hub, or the host of the relay `above`.

    `ordered` is the simulator's own record of EMCON orders, in true time. In its `absences`
    neither radio nor courier reaches it.
    """

    host: Host
    hub: Host
    above: Station | None
    uplink: Uplink
    sources: list[Source]
    air: Air
    ordered: list[tuple[Level, Once | Repeating]] = field(default_factory=list, init=False)
    absences: list[Span] = field(default_factory=list, init=False)
    revoked: bool = field(default=False, init=False)

    @property
    def node_id(self) -> bytes:
        return self.host.home.identity.public.node_id

    def made(self) -> list[Row]:
        """Its updates, or a relay's sums, as its own outbox has them."""
        with self.host.home.read() as tx:
            return list(tx.all(schema.outbox, kind="update"))

    def arrived(self) -> list[Row]:
        """The same, as its hub has them."""
        with self.hub.home.read() as tx:
            return list(tx.all(schema.updates, peer_id=self.node_id))

    def follow_orders(self) -> None:
        world = self.host.world
        for order in self.uplink.emcon:
            if order.announced:
                self._order_ahead(order)
            else:
                world.at(order.start, partial(self.order_now, order.level, order.length))
        if self.uplink.revoked_at is not None:
            world.at(self.uplink.revoked_at, self._revoke)

    def order_now(self, level: Level, seconds: float | None) -> None:
        orders, now = self.host.home.orders, self.host.world.now
        if seconds is None and level.mode == Mode.SILENT:
            emcon.set_standing(orders, level)
        else:
            emcon.add_order(orders, level, seconds or _FOR_EVER)
        self.ordered.append((level, Once(now, now + (seconds or _FOR_EVER))))
        self.host.ring()

    def _order_ahead(self, order: Order) -> None:
        def rule(zero: float) -> Once | Repeating:
            start, length = zero + order.start, order.length or _FOR_EVER
            return (
                Repeating(start, length, order.every)
                if order.every
                else Once(start, start + length)
            )

        emcon.add_order(self.host.home.orders, order.level, rule(self.host.world.start))
        self.ordered.append((order.level, rule(0.0)))

    def _revoke(self) -> None:
        enrol.revoke(self.hub.home, self.host.name)
        self.revoked = True
        self.hub.ring()
