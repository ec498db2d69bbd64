"""An agent: it calls its hub in its windows, and never answers a call."""

import math

from edge_agent.agent import announce, deployment, downlink, evidence, planner, policy, updates
from edge_agent.node import mail
from edge_agent.node.home import Home, is_relay
from edge_agent.node.messages import Evidence, Message, Model, Outcomes, Policy
from edge_agent.node.role import Call, Relaying
from scheduler.emcon import Orders
from scheduler.windows import Window
from store.transaction import Row, Transaction
from transport.link import Link
from transport.udp import split_address


class AgentRole:
    answers_calls = False
    relaying: Relaying | None = None

    def __init__(self, home: Home) -> None:
        self._home = home

    def accept(self, tx: Transaction, peer: Row, message: Message) -> None:
        if isinstance(message, Policy):
            policy.take_policy(self._home, tx, message)
            return
        if isinstance(message, Evidence) and not is_relay(tx):
            evidence.take(self._home, tx, peer, message)
            return
        if not isinstance(message, Model | Outcomes):
            raise mail.unexpected(message)
        if isinstance(message, Model):
            downlink.take_model(self._home, tx, peer, message)
        updates.learn(self._home, tx, peer, message.outcomes)
        if any(outcome.state == "baseless" for outcome in message.outcomes):
            downlink.report(self._home, tx, peer)

    def prepare(self, tx: Transaction, peer: Row) -> None:
        announce.announce(self._home, tx, peer)
        evidence.send_again(self._home, tx, peer)
        if updates.give_up_waiting(self._home, tx):
            downlink.report(self._home, tx, peer)

    def delivered(self, tx: Transaction, row: Row) -> None:
        if row.kind == "update":
            self._home.log(tx, "outbox", f"update {row.id} was delivered")

    def pushed(self, tx: Transaction, row: Row) -> None:
        raise AssertionError("an agent makes no one-way calls")

    def calls(
        self, tx: Transaction, orders: Orders, window: Window, link: Link
    ) -> tuple[dict[bytes, Call], float]:
        hub = mail.member(tx, tx.fact("hub_id", b""))
        if hub is None:
            return {}, math.inf
        # On a relay, as on any hub, `link.hub` is the address that its own grants give.
        chosen = None if is_relay(tx) else self._home.settings(tx).link.hub
        address = window.radio.hub or chosen or tx.fact("hub_address")
        return {hub.node_id: Call(split_address(address), window.radio, window.end)}, math.inf

    def work_at(self, tx: Transaction, orders: Orders) -> float:
        if tx.fact("layout") and (
            deployment.awaits_trial(self._home, tx) or deployment.is_unpublished(tx)
        ):
            return orders.anchor.wall
        return planner.plan(self._home, tx, orders).start
