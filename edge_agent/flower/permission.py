"""Flower's traffic does not pass the gate, so it is allowed only where the gate is never shut."""

from edge_agent.errors import Refused
from edge_agent.node.home import Home, require_top
from store import schema


def require_ungated_hub(home: Home) -> None:
    # The orders come first, since they can be read even when the store cannot.
    home.paths.require_node()
    if home.orders.read().orders.restrict:
        raise Refused("Flower's traffic cannot be silenced, and this node has EMCON orders")
    with home.read() as tx:
        require_top(tx)
        if tx.find(schema.windows):
            raise Refused("Flower's traffic keeps to no window, and this node has windows")
