"""Messages of which an agent needs only the newest, known by a serial that rises."""

from edge_agent.node import mail
from edge_agent.node.home import Home
from edge_agent.node.messages import Evidence, Policy, kind_of
from store import outbox
from store.transaction import Row, Transaction


def after(home: Home, serial: int) -> int:
    """The time keeps a hub that was restored from repeating one."""
    return max(serial + 1, int(home.clock().wall))


def send_once(
    home: Home, tx: Transaction, peer: Row, message: Policy | Evidence, told: int | None
) -> None:
    """Unless the peer has been `told` this serial, or it already waits."""
    kind = kind_of(message)
    waiting = (row.details["serial"] for row in outbox.pending(tx, peer_id=peer.node_id, kind=kind))
    if message.serial not in (told, *waiting):
        mail.supersede(home, tx, peer, kind)
        mail.queue(home, tx, peer, message, {"serial": message.serial, "updates": []})
