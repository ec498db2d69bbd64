"""Closing a round: check, clip and weigh the buffered updates, and publish what they add up to."""

import numpy as np

from edge_agent.codec.lattice import Point
from edge_agent.hub import combining, intake, publishing, rounds, screening
from edge_agent.hub.publishing import Optimiser
from edge_agent.node import versions
from edge_agent.node.home import Home
from store import models, schema

_LEFT_OUT = "multi-krum left it out of version {}, as among the furthest from the other agents'"


def close_round(home: Home, *, forced: bool) -> int | None:
    """Returns the new version, if there is one. The caller holds the work lock.

    Updates are read one at a time and outside any write, so memory stays at a few models and the
    daemon goes on serving links.
    """
    with home.read() as tx:
        settings, now = home.settings(tx), home.clock()
        closing = rounds.current(tx, settings.aggregation, now)
        if not closing.updates or closing.is_short or (closing.closes_at > now.wall and not forced):
            return None
        newest, layout = models.newest(tx), versions.layout_of(tx)
        optimiser, steps = Optimiser.of(tx, newest), versions.load(tx, newest).steps
        taper = rounds.taper(tx, closing, settings, now)

    sound = screening.screen(home, closing.updates, newest, layout.parameters)
    contributors = dict.fromkeys(each.update.peer_id for each in sound)
    if len(contributors) < settings.aggregation.fewest_agents:
        return None  # The unsound have left the buffer, so the round is no longer due.
    longest = combining.longest_norm(home, settings, sound, layout.parameters)
    fleet = closing.weights(settings.aggregation)
    # An agent that is left out has still had its turn in the cycle.
    cycles = sum(fleet[peer_id] for peer_id in contributors)
    shares = {peer_id: fleet[peer_id] / cycles for peer_id in contributors}
    change, left_out = combining.combine(
        home, settings.aggregation, sound, shares, longest, layout.parameters
    )
    optimiser = optimiser.after(np.float32(taper) * change, cycles, settings.aggregation.momentum)
    point = Point.nearest(layout, steps, optimiser.ahead(settings.aggregation.look_ahead))

    with home.write() as tx:
        if any(
            tx.get(schema.updates, id=each.update.id).state != intake.BUFFERED for each in sound
        ):
            return None  # An agent was revoked meanwhile; the round is still due without it.
        agents = len(contributors) - len(left_out)
        note = f"{agents} agent{'s' * (agents != 1)}"
        number = publishing.publish(home, tx, point, optimiser, cycles, note)
        for each in sound:
            measures = {"staleness": each.staleness, "norm": each.norm}
            if each.update.peer_id in left_out:
                # A refusal frees its agent to train again. This one comes only with a new version,
                # on which the agent would have trained anyway, so it costs no extra budget.
                reason = _LEFT_OUT.format(number)
                intake.conclude(home, tx, each.update, "refused", reason, **measures)
            else:
                intake.conclude(home, tx, each.update, "counted", "", counted_in=number, **measures)
    return number
