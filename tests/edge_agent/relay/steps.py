"""Moves that tests of relays share."""

import numpy as np

from edge_agent.agent import updates
from edge_agent.codec import planes
from edge_agent.hub.publishing import Optimiser
from edge_agent.node.messages import Update
from edge_agent.relay import uplink
from edge_agent.tiers import Tier
from store import models
from tests.support import rows

PARAMETERS = 27


def queue(agent, value=0.1, **changes):
    """An update on the agent's newest version that moves every weight by `value`."""
    payload = planes.pack(np.ones(PARAMETERS, np.int32))
    with agent.write() as tx:
        base = models.newest(tx)
        update = Update(
            0, b"", base.number, base.digest[:8], Tier.SECRET, 1.0, 100, 60, value, payload
        )
        updates.queue(agent, tx, 0, update._replace(**changes))


def send(bench, agent, hub, value=0.1, **changes):
    queue(agent, value, **changes)
    bench.carry(agent, hub)


def pass_up(bench, relay, hub=None):
    queued = uplink.pass_up(relay, None, forced=True)
    bench.carry(relay, hub or bench.hub)
    return queued


def pass_down(bench, relay, *agents):
    bench.carry(bench.hub, relay)
    for agent in agents:
        bench.carry(relay, agent)


def master(hub):
    with hub.read() as tx:
        return Optimiser.of(tx, models.newest(tx)).master


def moved_by_round(bench):
    before = master(bench.hub)
    bench.aggregate()
    return (master(bench.hub) - before).mean()


def outcomes(agent):
    return [(row.state, row.reason) for row in rows(agent, "outbox", kind="update")]
