"""Secure rounds: each sum is exactly its members' updates, and no update is in two rounds."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from edge_agent.codec import planes
from edge_agent.codec.uplink import Floats
from edge_agent.errors import BadInput
from edge_agent.node import messages, versions
from edge_agent.node.messages import Update
from edge_agent.secure import cohorts, summing, terms
from edge_agent.secure.cohorts import Cohort, Phase
from edge_agent.simulator.host import Host
from edge_agent.simulator.station import Station
from store import schema
from store.transaction import Row


class SecureRounds:
    """The simulator can read what the hub cannot: the integers that each member masked."""

    def __init__(self, hub: Host, members: Sequence[Station]) -> None:
        self._hub, self._world = hub, hub.world
        self._members = {member.node_id: member for member in members}
        self._round_of: dict[tuple[Station, int], int] = {}
        self._update_in: dict[tuple[Station, int], int] = {}
        self._due: list[set[int]] = []
        with hub.home.read() as tx:
            self._parameters = versions.layout_of(tx).parameters

    def note_masking(self, member: Station) -> None:
        """Two maskings of one update, or for one round, could give an update away."""
        for row in member.made():
            if (number := row.details.get("round")) is None:
                continue
            run = row.details["run"]
            if self._round_of.setdefault((member, run), number) != number:
                how = f"{member.host.name} masked the update of run {run} for two rounds"
                raise self._world.broken("privacy", how)
            if self._update_in.setdefault((member, number), row.sequence) != row.sequence:
                how = f"{member.host.name} masked twice for round {number}"
                raise self._world.broken("privacy", how)

    def before_work(self) -> None:
        for member in self._members.values():
            self.note_masking(member)
        with self._hub.home.read() as tx:
            unmasking = cohorts.open_cohorts(tx, phase=Phase.UNMASKING)
        self._due = []
        for cohort in (each for each in unmasking if each.can_unmask):
            expected, found = self._true_mean(cohort), None
            with suppress(BadInput):
                found = summing.unmasked_mean(self._hub.home, cohort, self._parameters)
            # No member here cheats, so a threshold of their shares is always enough.
            if found is None or not np.array_equal(found, expected):
                how = f"round {cohort.row.id}'s sum is not the sum of its updates"
                raise self._world.broken("delivery", how)
            self._due.append({update.id for update in cohort.taken.values()})

    def after_work(self, version: int | None) -> None:
        """A new version holds one of the sums just checked, whole."""
        if version is None:
            return
        with self._hub.home.read() as tx:
            counted = tx.all(schema.updates, state="counted", counted_in=version)
        if {update.id for update in counted} not in self._due:
            raise self._world.broken("delivery", f"version {version} is not one round's updates")
        self._world.checked["secure sums"] += 1

    def _true_mean(self, cohort: Cohort) -> Floats:
        plain = [self._plain(update, cohort.row.id) for update in cohort.taken.values()]
        total = np.sum([planes.unpack(each.payload, self._parameters) for each in plain], axis=0)
        weight = sum(terms.weight(each.records, cohort.descriptor) for each in plain)
        mean: Floats = total.astype(np.float32) * np.float32(cohort.descriptor.step / weight)
        return mean

    def _plain(self, update: Row, number: int) -> Update:
        member = self._members[update.peer_id]
        with member.host.home.read() as tx:
            row = tx.find(schema.outbox, sequence=update.sequence)
            if row and row.plain_id and row.details["round"] == number:
                return messages.decode(Update, tx.blob(row.plain_id))
        how = f"round {number} holds an update that {member.host.name} has not left in it"
        raise self._world.broken("delivery", how)
