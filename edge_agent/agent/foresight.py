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
from store.transaction import Transaction

_FORESEEN = 0.8


def move_ahead(tx: Transaction, weights: Floats) -> list[str]:
    """Returns the tiers of what was added."""
    tiers = []
    if kept := updates.residual(tx):
        weights += np.float32(uplink.ANTICIPATED) * kept.values
        tiers.append(kept.tier)
    # A secure round takes about two cycles more than a plain one.
    for row in updates.in_rounds(tx):
        sent = messages.decode(Update, tx.blob(row.plain_id))
        weights += uplink.restore(_FORESEEN * sent.step, sent.payload, len(weights))
        tiers.append(sent.tier.value)
    return tiers
