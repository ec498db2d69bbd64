"""New versions. The hub learns in floats, and publishes the nearest point on the lattice."""

from dataclasses import dataclass

import numpy as np

from edge_agent import rates
from edge_agent.codec.lattice import Point
from edge_agent.codec.uplink import Floats
from edge_agent.errors import BadInput
from edge_agent.node import guest, versions
from edge_agent.node.guest import Guest
from edge_agent.node.home import Home
from edge_agent.node.messages import SHORT_HASH_BYTES
from store import fleet, models, schema
from store.transaction import Row, Transaction
from transport.lineage import Lineage

KEPT_VERSIONS = 20
KEPT_OPTIMISERS = 5
_OPTIMISER = b"optimiser"
_BRAKING, _RECOVERY, _LOWEST_RATE = 0.5, 1.15, 0.1


@dataclass(frozen=True)
class Optimiser:
    """`velocity` is the master's movement in one fleet cycle. `rate` scales every update."""

    master: Floats
    velocity: Floats
    rate: float = 1.0

    @classmethod
    def at_rest(cls, weights: Floats, rate: float = 1.0) -> Optimiser:
        return cls(weights, np.zeros_like(weights), rate)

    @classmethod
    def of(cls, tx: Transaction, version: Row, inside: Guest | None = None) -> Optimiser:
        """At rest, if it is no longer kept or went with an earlier guest key."""
        if version.optimiser_id is None or version.guest_key not in (None, inside and inside.key):
            return cls.at_rest(versions.load(tx, version).weights())
        state = tx.blob(version.optimiser_id)
        if inside and version.guest_key:
            state = inside.open(state, _OPTIMISER)
        master, velocity = np.frombuffer(state, "<f4").reshape(2, -1)
        return cls(master, velocity, version.rate)

    def after(self, change: Floats, cycles: float, momentum: float) -> Optimiser:
        """Heavy-ball momentum, for a round that is a fraction of a cycle.

        `change` is the round's mean update. However a cycle is cut into rounds, a steady change
        gives the same steady velocity, so one setting suits every fleet and buffer.
        """
        rate = self.rate * (_BRAKING if self._is_overshooting(change) else _RECOVERY) ** cycles
        rate, kept = min(1.0, max(_LOWEST_RATE, rate)), momentum**cycles
        velocity = np.float32(kept) * self.velocity
        velocity += np.float32(rate * (1 - kept) / (1 - momentum)) * change
        return Optimiser(self.master + np.float32(cycles) * velocity, velocity, rate)

    def _is_overshooting(self, change: Floats) -> bool:
        """Whether agents are pulling straight back, by more than noise would explain.

        On an easy task each run goes all the way to the optimum. Momentum and delay then swing
        the fleet from side to side, unless the hub takes less of each update.
        """
        return rates.are_opposed(change, self.velocity, chance=min(0.9, 2 / len(change) ** 0.5))

    def ahead(self, cycles: float) -> Floats:
        """Where the master will be when updates trained from here come back."""
        return self.master + np.float32(cycles) * self.velocity


def publish(
    home: Home, tx: Transaction, point: Point, optimiser: Optimiser, cycles: float, note: str
) -> int:
    previous = models.version_in(tx, models.Slot.GLOBAL)
    number = max(previous.number, tx.fact("highest_seen", 0)) + 1 if previous else 0
    parent = previous.digest[:SHORT_HASH_BYTES] if previous else b""
    state = [np.ascontiguousarray(v, "<f4").data for v in (optimiser.master, optimiser.velocity)]
    if home.guest:  # After a round of one agent, the velocity is that agent's update.
        state = [memoryview(guest.seal(home.guest.key, b"".join(state), _OPTIMISER))]
    versions.save(
        tx,
        home.clock().wall,
        versions.sign(home.identity, number, point, parent),
        point,
        optimiser_id=tx.add_large_blob(*state),
        cycle=previous.cycle + cycles if previous else 0.0,
        rate=optimiser.rate,
        note=note,
        guest_key=home.guest and home.guest.key,
        generation=Lineage.of(home.identity).generation,
    )
    models.point(tx, models.Slot.GLOBAL, number)
    models.point(tx, models.Slot.DEPLOYED, number)
    recent = [version.number for version in tx.latest(schema.versions, KEPT_VERSIONS)]
    models.prune(tx, "weights_id", [*recent, *fleet.held_versions(tx)])
    models.prune(tx, "optimiser_id", recent[:KEPT_OPTIMISERS])
    home.log(tx, "publish", f"published version {number}: {note}")
    return number


def republish(home: Home, tx: Transaction, number: int, note: str) -> int:
    """An old version under a new number, with the master and momentum that went with it."""
    version = tx.find(schema.versions, number=number)
    if version is None or version.weights_id is None:
        kept = [str(each.number) for each in tx.all(schema.versions) if each.weights_id]
        raise BadInput(f"version {number} is not kept; these are: {', '.join(kept)}")
    optimiser = Optimiser.of(tx, version, home.guest)
    return publish(home, tx, versions.load(tx, version), optimiser, 0.0, note)


def withdraw(tx: Transaction, numbers: range) -> None:
    """Updates trained on these would carry some of what was rolled back into the next version."""
    tx.update(schema.versions, {"number": tuple(numbers)}, withdrawn=True)


def is_behind_its_agents(tx: Transaction) -> bool:
    """A hub restored from a copy must number its versions past those that agents already hold."""
    return bool(tx.fact("highest_seen", -1) >= models.newest(tx).number)
