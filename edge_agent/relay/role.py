"""A relay: an agent to the hub above it, and a hub to those below."""

from edge_agent.agent import downlink as from_above
from edge_agent.agent.role import AgentRole
from edge_agent.errors import BadInput
from edge_agent.hub.role import HubRole
from edge_agent.node import mail, versions
from edge_agent.node.home import Home
from edge_agent.node.messages import Manifest, Message, Model, Outcomes, Report
from edge_agent.node.role import Call, Relaying, Role
from edge_agent.relay import sums, uplink
from scheduler.emcon import Orders
from scheduler.windows import Window
from store import models, schema
from store.transaction import Row, Transaction
from transport.errors import TransportError
from transport.link import Link


class RelayRole:
    answers_calls = True

    def __init__(self, home: Home, hub_id: bytes) -> None:
        self._home, self._hub_id = home, hub_id
        self._up, self._down = AgentRole(home), HubRole(home)
        self.relaying: Relaying | None = Relaying(hub_id, self._down)

    def accept(self, tx: Transaction, peer: Row, message: Message) -> None:
        if peer.node_id != self._hub_id and isinstance(message, Report):
            self._take_report(tx, peer, message.held)
            return
        self._facing(peer.node_id).accept(tx, peer, message)
        if isinstance(message, Model | Outcomes):
            models.point(tx, models.Slot.DEPLOYED, models.newest(tx).number)
            sums.learn(self._home, tx, message.outcomes)

    def prepare(self, tx: Transaction, peer: Row) -> None:
        self._facing(peer.node_id).prepare(tx, peer)

    def delivered(self, tx: Transaction, row: Row) -> None:
        self._facing(row.peer_id).delivered(tx, row)

    def pushed(self, tx: Transaction, row: Row) -> None:
        self._down.pushed(tx, row)

    def calls(
        self, tx: Transaction, orders: Orders, window: Window, link: Link
    ) -> tuple[dict[bytes, Call], float]:
        return self._up.calls(tx, orders, window, link)

    def work_at(self, tx: Transaction, orders: Orders) -> float:
        return uplink.due_at(self._home, tx, orders)

    def _facing(self, peer_id: bytes) -> Role:
        return self._up if peer_id == self._hub_id else self._down

    def _take_report(self, tx: Transaction, peer: Row, held: Manifest) -> None:
        """A snapshot mends any agent that is behind. One that is ahead must wait for the relay."""
        hub, newest = tx.get(schema.peers, node_id=self._hub_id), models.newest(tx).number
        try:
            versions.verify_old(from_above.signer(tx, hub), held)
        except TransportError:
            raise BadInput("it reports a version that the top hub never signed") from None
        start = newest if held.number >= newest else None
        tx.update(schema.members, {"peer_id": peer.node_id}, held_version=start)
        mail.supersede(self._home, tx, peer, "model")
        if held.number > newest:
            message = f"{peer.name} holds version {held.number}, which this relay has lost"
            self._home.log(tx, "fork", f"{message}; it was restored from a copy")
            from_above.report(self._home, tx, hub)
