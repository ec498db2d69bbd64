"""Every version that the hub publishes, and every model that an agent deploys."""

import hashlib

from edge_agent.hub.intake import BUFFERED
from edge_agent.node import versions
from edge_agent.simulator.host import Host
from store import models, schema


class Models:
    def __init__(self, hub: Host) -> None:
        self._hub, self._world = hub, hub.world
        self._published: dict[int, bytes] = {}
        self._held: dict[Host, int] = {}
        self.note_newest()

    def note_newest(self) -> int | None:
        """Remember the bytes of the hub's newest version, and return its number if it is new."""
        with self._hub.home.read() as tx:
            newest = models.newest(tx)
            if newest.number in self._published:
                return None
            self._published[newest.number] = hashlib.sha256(versions.export(tx, newest)).digest()
        return int(newest.number)

    def hub_worked(self) -> int | None:
        """Returns the version that it made, if any."""
        if (number := self.note_newest()) is None:
            return None
        with self._hub.home.read() as tx:
            counted = tx.find(schema.updates, state="counted", counted_in=number)
            buffered = {update.id for update in tx.all(schema.updates, state=BUFFERED)}
            # In a secure fleet other rounds are under way, and their updates have seats.
            seated = {seat.update_id for seat in tx.all(schema.seats)}
        if counted is None or buffered - seated:
            raise self._world.broken("delivery", f"version {number} left an update in the buffer")
        return number

    def agent_worked(self, host: Host) -> None:
        with host.home.read() as tx:
            slots = models.numbers(tx)
        deployed, newest = slots[models.Slot.DEPLOYED], slots[models.Slot.GLOBAL]
        self._world.checked["deployed models"] += 1
        found = hashlib.sha256(host.home.paths.deployed.read_bytes()).digest()
        if found != self._published.get(deployed):
            how = f"{host.name}'s deployed file is not the hub's version {deployed}"
            raise self._world.broken("a good model", how)
        if newest < self._held.get(host, 0):
            how = f"{host.name} went back from version {self._held[host]} to {newest}"
            raise self._world.broken("a good model", how)
        self._held[host] = newest
