"""Where a run starts: ahead of its base, by what this agent has learned and the base still lacks.

Otherwise it would send the same correction again while the first is on its way, and the fleet
would swing. All of this is past the noise already, so it costs no privacy.
"""

import numpy as np

from edge_agent.agent import updates
from edge_agent.codec import uplink
from edge_agent.codec.uplink import Floats
from edge_agent.node import messages
from edge_agent.node.messages import Update
from store import schema
from store.outbox import State
from store.transaction import Transaction

_ROUNDS_UNDER_WAY = 4


def move_ahead(tx: Transaction, weights: Floats) -> list[str]:
    """Returns the tiers of what was added."""
    tiers = []
    if kept := updates.residual(tx):
        weights += np.float32(uplink.ANTICIPATED) * kept.values
        tiers.append(kept.tier)
    # A secure round takes about two cycles more than a plain one.
    last = updates.last_sequence(tx)
    recent = tuple(range(last - _ROUNDS_UNDER_WAY + 1, last + 1))
    for row in tx.all(schema.outbox, sequence=recent, state=(State.WAITING, State.DELIVERED)):
        if row.plain_id is not None:
            sent = messages.decode(Update, tx.blob(row.plain_id))
            weights += uplink.restore(sent.step, sent.payload, len(weights))
            tiers.append(sent.tier.value)
    return tiers
