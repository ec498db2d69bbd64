"""This node's keys, and how far it and its peers have followed each other's."""

from typing import Any

from edge_agent.node.keys import lineage_of
from edge_agent.views.outlook import Outlook
from store import schema
from transport.lineage import Lineage
from transport.rotation import openers


def keys(outlook: Outlook) -> dict[str, Any]:
    identity = outlook.home.identity
    own, kept = Lineage.of(identity), openers(identity)
    peers = sorted(outlook.tx.all(schema.peers, revoked=False), key=lambda peer: peer.name)
    return {
        "node_id": own.first.node_id.hex(),
        "generation": own.generation,
        "fingerprint": own.current.fingerprint,
        "retired": [
            {"generation": each, "fingerprint": own.at(each).fingerprint, "kept": each in kept}
            for each in reversed(range(own.generation))
        ],
        "peers": [
            {
                "name": peer.name,
                "generation": lineage_of(peer).generation,
                "fingerprint": lineage_of(peer).current.fingerprint,
                "has_followed": peer.followed >= own.generation,
            }
            for peer in peers
        ],
    }
