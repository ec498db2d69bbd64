"""Each update through a relay: it goes into one sum, and ends as that sum does."""

from collections.abc import Iterator, Sequence

import numpy as np

from edge_agent.codec import uplink
from edge_agent.codec.uplink import Floats
from edge_agent.hub.intake import BUFFERED, RELAYED
from edge_agent.node import messages, versions
from edge_agent.node.messages import Update
from edge_agent.simulator.station import Station
from store import schema
from store.transaction import Row

_FLOAT_ERROR = 1.01


class RelaySums:
    """Updates go by their row on the relay. It forgets a sum that ends, so this remembers."""

    def __init__(self, relay: Station) -> None:
        self._relay, self._world = relay, relay.host.world
        self._bodies: dict[int, Update] = {}
        self._sum_of: dict[int, int] = {}
        self._sequence_of: dict[int, int] = {}

    def before_work(self) -> None:
        with self._relay.host.home.read() as tx:
            for update in tx.all(schema.updates, state=BUFFERED):
                self._bodies[update.id] = messages.decode(Update, tx.blob(update.blob_id))

    def after_work(self) -> None:
        with self._relay.host.home.read() as tx:
            relayed, sums = tx.all(schema.updates, state=RELAYED), tx.all(schema.sums)
        for update in relayed:
            if self._sum_of.setdefault(update.id, update.sum_id) != update.sum_id:
                raise self._broken(f"put {self._named(update)} into two sums")
        for row in sums:
            if row.sequence and row.id not in self._sequence_of:
                self._sequence_of[row.id] = row.sequence
                self._check_values(row, [each for each in relayed if each.sum_id == row.id])
        unsent = (each.id for each in relayed if each.sum_id not in self._sequence_of)
        self._bodies = {number: self._bodies[number] for number in unsent}

    def audit(self) -> None:
        if fault := next(self._faults(), None):
            raise self._broken(fault)

    def _faults(self) -> Iterator[str]:
        if len(self._relay.made()) != len(self._sequence_of):
            yield f"sent {len(self._sequence_of)} sums as {len(self._relay.made())} updates"
        above = {update.sequence: update for update in self._relay.arrived()}
        with self._relay.host.home.read() as tx:
            updates, open_sums = tx.all(schema.updates), {row.id for row in tx.all(schema.sums)}
        for update in updates:
            if update.state == RELAYED:
                if update.sum_id not in open_sums:
                    yield f"left {self._named(update)} in a sum that is gone"
                continue
            sequence = self._sequence_of.get(self._sum_of.get(update.id, 0))
            its_sum = above.get(sequence)
            if update.counted_in != (its_sum and its_sum.counted_in) or (
                sequence and not (its_sum and its_sum.state not in (BUFFERED, RELAYED))
            ):
                fate = its_sum.state if its_sum else "unknown"
                yield f"has {self._named(update)} as {update.state}, and its sum is {fate} above"

    def _check_values(self, row: Row, updates: Sequence[Row]) -> None:
        """Whatever their weights, the sum is made of its own updates, to within its rounding."""
        with self._relay.host.home.read() as tx:
            body_id = tx.get(schema.outbox, sequence=row.sequence).body_id
            sent, count = (
                messages.decode(Update, tx.blob(body_id)),
                versions.layout_of(tx).parameters,
            )

        def values(body: Update) -> Floats:
            return uplink.restore(body.step, body.payload, count)

        self._world.checked["relay sums"] += 1
        if not updates:
            raise self._broken(f"sent sum {row.sequence}, which holds no update")
        parts = np.stack([values(self._bodies[update.id]) for update in updates], axis=1)
        unexplained = values(sent) - parts @ np.linalg.lstsq(parts, values(sent))[0]
        if np.linalg.norm(unexplained) > _FLOAT_ERROR * np.sqrt(count) * sent.step / 2:
            raise self._broken(f"sent sum {row.sequence}, which holds more than its updates")

    def _named(self, update: Row) -> str:
        with self._relay.host.home.read() as tx:
            return f"{tx.get(schema.peers, node_id=update.peer_id).name}'s update {update.sequence}"

    def _broken(self, how: str) -> Exception:
        return self._world.broken("delivery", f"{self._relay.host.name} {how}")
