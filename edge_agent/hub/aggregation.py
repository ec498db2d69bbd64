"""Closing a round: check, clip and weigh the buffered updates, and publish what they add up to."""

from collections import Counter
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from edge_agent import rates
from edge_agent.codec import uplink
from edge_agent.codec.lattice import Point
from edge_agent.codec.uplink import Floats
from edge_agent.errors import BadInput
from edge_agent.hub import intake, publishing, rounds
from edge_agent.hub.publishing import Optimiser
from edge_agent.node import messages, versions
from edge_agent.node.home import Home
from store import models, schema
from store.transaction import Row

_NORMS_REMEMBERED = 50
_LONGEST_NORM = 3  # times the median


@dataclass(frozen=True)
class _Sound:
    update: Row
    staleness: float
    norm: float


def close_round(home: Home, *, forced: bool) -> int | None:
    """Returns the new version, if there is one. The caller holds the work lock.

    Updates are read one at a time and outside any write, so memory stays at a few models and the
    daemon goes on serving links.
    """
    with home.read() as tx:
        settings, now = home.settings(tx), home.clock()
        closing = rounds.current(tx, settings.aggregation, now)
        if not closing.updates or (closing.closes_at > now.wall and not forced):
            return None
        newest, layout = models.newest(tx), versions.layout_of(tx)
        optimiser, steps = Optimiser.of(tx, newest), versions.load(tx, newest).steps
        taper = rounds.taper(tx, closing, settings, now)
        recent = tx.latest(schema.updates, _NORMS_REMEMBERED, state="counted")

    examined = (_examine(home, update, newest, layout.parameters) for update in closing.updates)
    sound = [each for each in examined if each is not None]
    if not sound:
        return None
    usual_norm = median_low([update.norm for update in recent] + [each.norm for each in sound])
    longest = rates.longest_update(settings, layout.parameters)
    longest = min(longest, _LONGEST_NORM * usual_norm or longest)
    change, cycles = _mean(home, sound, closing.weights(), longest, layout.parameters)
    optimiser = optimiser.after(np.float32(taper) * change, cycles, settings.aggregation.momentum)
    point = Point.nearest(layout, steps, optimiser.ahead(settings.aggregation.look_ahead))

    with home.write() as tx:
        if any(
            tx.get(schema.updates, id=each.update.id).state != intake.BUFFERED for each in sound
        ):
            return None  # An agent was revoked meanwhile; the round is still due without it.
        agents = len({each.update.peer_id for each in sound})
        note = f"{agents} agent{'s' * (agents != 1)}"
        number = publishing.publish(home, tx, point, optimiser, cycles, note)
        for each in sound:
            measures = {"counted_in": number, "staleness": each.staleness, "norm": each.norm}
            intake.conclude(home, tx, each.update, "counted", "", **measures)
    return number


def _examine(home: Home, update: Row, newest: Row, parameters: int) -> _Sound | None:
    with home.read() as tx:
        base = tx.get(schema.versions, number=update.base_version)
    staleness = newest.cycle - base.cycle
    if base.withdrawn:
        state, reason = "expired", f"its base, version {base.number}, was rolled back"
    elif staleness > rounds.OLDEST_CYCLES + 1e-9:
        state, reason = "expired", f"it was {staleness:.0f} fleet cycles old"
    else:
        try:
            values = _values(home, update, parameters)
            with np.errstate(over="ignore"):
                norm = float(np.linalg.norm(values))
            if np.isfinite(norm):
                return _Sound(update, staleness, norm)
            state, reason = "refused", "its values are not finite"
        except BadInput as fault:
            state, reason = "refused", str(fault)
    with home.write() as tx:
        if current := tx.find(schema.updates, id=update.id, state=intake.BUFFERED):
            intake.conclude(home, tx, current, state, reason, staleness=staleness)
    return None


def _mean(
    home: Home, sound: list[_Sound], weights: dict[bytes, float], longest: float, parameters: int
) -> tuple[Floats, float]:
    """The round's mean update, and the share of the fleet that it speaks for."""
    records: Counter[bytes] = Counter()
    for each in sound:
        records[each.update.peer_id] += each.update.records
    cycles = sum(weights[peer_id] for peer_id in records)
    total = np.zeros(parameters, np.float32)
    for each in sound:
        peer_id = each.update.peer_id
        # Staleness is left out of the divisor, or a lone old update would count in full.
        share = weights[peer_id] / cycles * each.update.records / records[peer_id]
        scale = share * rounds.freshness(each.staleness) * longest / max(each.norm, longest)
        total += np.float32(scale) * _values(home, each.update, parameters)
    return total, cycles


def _values(home: Home, update: Row, parameters: int) -> Floats:
    with home.read() as tx:
        blob_id = tx.get(schema.updates, id=update.id).blob_id
        if blob_id is None:
            return np.zeros(parameters, np.float32)  # Set aside meanwhile, which the commit sees.
        body = messages.decode(messages.Update, tx.blob(blob_id))
    with np.errstate(over="ignore", invalid="ignore"):
        return uplink.restore(body.step, body.payload, parameters)
