"""A hub: it answers its agents' calls, and calls only those that cannot speak."""

from dataclasses import replace

from edge_agent.hub import attested, downlink, intake, policy, publishing, rounds, schedules
from edge_agent.hub.pushes import Pusher
from edge_agent.node import mail
from edge_agent.node.home import Home
from edge_agent.node.messages import Message, Report, Schedule, Update
from edge_agent.node.role import Call, Relaying
from scheduler.emcon import Orders
from scheduler.windows import Window
from store.transaction import Row, Transaction
from transport.link import Link


class HubRole:
    answers_calls = True
    relaying: Relaying | None = None

    def __init__(self, home: Home) -> None:
        self._home = home
        self._pusher = Pusher(home)

    def accept(self, tx: Transaction, peer: Row, message: Message) -> None:
        match message:
            case Update():
                intake.take_update(self._home, tx, peer, message)
            case Report():
                downlink.take_report(self._home, tx, peer, message.held)
            case Schedule():
                schedules.take_schedule(tx, peer, message)
            case _:
                raise mail.unexpected(message)

    def prepare(self, tx: Transaction, peer: Row) -> None:
        downlink.prepare(self._home, tx, peer)
        policy.prepare(self._home, tx, peer)
        attested.prepare(self._home, tx, peer)

    def delivered(self, tx: Transaction, row: Row) -> None:
        downlink.delivered(tx, row)
        policy.delivered(tx, row)
        attested.delivered(tx, row)

    def pushed(self, tx: Transaction, row: Row) -> None:
        self._pusher.pushed(tx, row)

    def calls(
        self, tx: Transaction, orders: Orders, window: Window, link: Link
    ) -> tuple[dict[bytes, Call], float]:
        calls, ask_at = self._pusher.calls(tx, orders.anchor.wall, link)
        cut = {
            peer: replace(call, until=min(call.until, window.end)) for peer, call in calls.items()
        }
        return cut, ask_at

    def work_at(self, tx: Transaction, orders: Orders) -> float:
        if publishing.is_behind_its_agents(tx) or attested.is_round_ordered(tx):
            return orders.anchor.wall
        return self.round_at(tx, orders)

    def round_at(self, tx: Transaction, orders: Orders) -> float:
        return rounds.current(tx, self._home.settings(tx).aggregation, orders.anchor).closes_at
