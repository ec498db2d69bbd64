"""Buffered updates, read back one at a time. The stale and the malformed leave the buffer here."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edge_agent.codec import uplink
from edge_agent.codec.uplink import Floats
from edge_agent.errors import BadInput, Failure
from edge_agent.hub import intake, rounds
from edge_agent.node import messages
from edge_agent.node.home import Home
from store import schema
from store.transaction import Row


@dataclass(frozen=True)
class Sound:
    """An update that can be used. `staleness` is in fleet cycles.

    In a secure round its own values are unknown, and `summed`, its cohort's mean, stands for them.
    """

    update: Row
    staleness: float
    norm: float
    variance: float
    quality: float = 1.0
    summed: Floats | None = None


def screen(home: Home, updates: Sequence[Row], newest: Row, parameters: int) -> list[Sound]:
    examined = (_examine(home, update, newest, parameters) for update in updates)
    return [each for each in examined if each is not None]


def grouped(sound: Sequence[Sound], column: str) -> dict[Any, list[Sound]]:
    groups = defaultdict(list)
    for each in sound:
        groups[getattr(each.update, column)].append(each)
    return dict(groups)


def values(home: Home, update: Row, parameters: int) -> Floats:
    if (body := stored(home, update)) is None:
        return np.zeros(parameters, np.float32)  # Set aside meanwhile, which the commit sees.
    with np.errstate(over="ignore", invalid="ignore"):
        return uplink.restore(body.step, body.payload, parameters)


def stored(home: Home, update: Row) -> messages.Update | None:
    with home.read() as tx:
        if (blob_id := tx.get(schema.updates, id=update.id).blob_id) is None:
            return None
        body = messages.decode(messages.Update, tx.blob(blob_id))
    if not body.confined:
        return body
    if home.guest is None:
        raise Failure("an update is sealed to a guest key that this process does not have")
    return body._replace(payload=home.guest.payload_of(body))


def expiry(base: Row, newest: Row) -> str | None:
    """Why an update from this base can no longer count."""
    if base.withdrawn:
        return f"its base, version {base.number}, was rolled back"
    staleness = newest.cycle - base.cycle
    too_old = staleness > rounds.OLDEST_CYCLES + 1e-9
    return f"it was {staleness:.0f} fleet cycles old" if too_old else None


def _examine(home: Home, update: Row, newest: Row, parameters: int) -> Sound | None:
    with home.read() as tx:
        base = tx.get(schema.versions, number=update.base_version)
    staleness = newest.cycle - base.cycle
    if expired := expiry(base, newest):
        state, reason = "expired", expired
    else:
        try:
            change = values(home, update, parameters)
            with np.errstate(over="ignore"):
                norm = float(np.linalg.norm(change))
            if np.isfinite(norm):
                variance = max(0.0, norm**2 / parameters - float(change.mean()) ** 2)
                return Sound(update, staleness, norm, variance)
            state, reason = "refused", "its values are not finite"
        except BadInput as fault:
            state, reason = "refused", str(fault)
    with home.write() as tx:
        if current := tx.find(schema.updates, id=update.id, state=intake.BUFFERED):
            intake.conclude(home, tx, current, state, reason, staleness=staleness)
    return None
