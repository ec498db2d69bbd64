"""What a node asks of its role, agent, hub or relay."""

from dataclasses import dataclass
from typing import Protocol

from edge_agent.node.mail import Desk
from scheduler.emcon import Orders
from scheduler.windows import Radio, Window
from store.transaction import Row, Transaction
from transport.link import Address, Link


@dataclass(frozen=True)
class Call:
    """A wish to talk to a peer until a time. With `one_way_loss`, no answer is expected."""

    address: Address
    radio: Radio
    until: float
    one_way_loss: float | None = None


@dataclass(frozen=True)
class Relaying:
    """A relay's windows are for its hub alone. `downward` faces everyone else, at any time."""

    hub_id: bytes
    downward: Role


class Role(Desk, Protocol):
    """Times are UTC seconds, and infinite where nothing is foreseen."""

    answers_calls: bool
    relaying: Relaying | None

    def calls(
        self, tx: Transaction, orders: Orders, window: Window, link: Link
    ) -> tuple[dict[bytes, Call], float]:
        """Whom to call in the open window, and when to be asked again."""

    def pushed(self, tx: Transaction, row: Row) -> None: ...

    def work_at(self, tx: Transaction, orders: Orders) -> float:
        """When a worker will next have something to do."""
