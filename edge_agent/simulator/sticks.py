"""The courier between one station and its hub, and what can befall a stick on the way."""

import shutil
from collections import deque
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from itertools import count
from pathlib import Path

from edge_agent.hub.holdout import HeldOut
from edge_agent.node import courier
from edge_agent.node.home import is_relay
from edge_agent.relay import uplink
from edge_agent.roles import role_of
from edge_agent.simulator.checks.media import Media, files_on
from edge_agent.simulator.host import Host
from edge_agent.simulator.station import Station
from scheduler.units import HOUR
from transport.courier import place

_TRIP = HOUR
_STAY = HOUR / 2  # long enough for the hub to close a round
_MOST_TRIPS_LATE = 3


class Fate(StrEnum):
    LOST = "lost_sticks"
    LATE = "late_sticks"
    DUPLICATED = "duplicated_sticks"
    REORDERED = "reordered_sticks"
    DAMAGED = "damaged_sticks"


class Courier:
    """One stick goes to and fro until it goes astray, and then a blank one does.

    Each of `fates` befalls a coming leg.
    """

    def __init__(self, station: Station, folder: Path, checks: Media) -> None:
        self._station, self._world, self._checks = station, station.host.world, checks
        self._chance = self._world.chance(f"{station.host.name} sticks")
        self._blanks = (folder / str(number) for number in count())
        self._overtaken: dict[Host, list[Path]] = {station.host: [], station.hub: []}
        self._every = station.uplink.courier_every or 0.0
        self.fates: deque[Fate] = deque()
        self.on_stop: Callable[[], None] = lambda: None
        folder.mkdir(parents=True)
        self._stick = next(self._blanks)
        if self._every:
            self._world.at(self._every, self._set_out)

    def plant(self, reader: Host, sender_id: bytes, data: bytes) -> None:
        """A stick that no member wrote."""
        stick = next(self._blanks)
        path = place(stick, sender_id, reader.home.identity.public.node_id, "planted")
        path.parent.mkdir(parents=True)
        path.write_bytes(data)
        self._read_stray(reader, stick)

    def _set_out(self) -> None:
        host, hub = self._station.host, self._station.hub
        self._world.after(self._every, self._set_out)
        self._world.after(_TRIP + _STAY, partial(self._carry, hub, host))
        self._carry(host, hub)

    def _carry(self, writer: Host, reader: Host) -> None:
        self._write(writer)
        if any(start <= self._world.now < end for start, end in self._station.absences):
            return
        # Half wait for the other leg, or the way home would be spared.
        if self.fates and self._chance.random() < 0.5 and files_on(self._stick):
            self._befall(self.fates.popleft(), reader)
        if self._stick.exists():
            self._world.after(_TRIP, partial(self._arrive, reader))

    def _befall(self, fate: Fate, reader: Host) -> None:
        self._world.struck[fate.value] += 1
        if fate == Fate.DAMAGED:
            self._damage(self._chance.choice(files_on(self._stick)))
            return
        stray, self._stick = self._stick, next(self._blanks)
        if fate == Fate.DUPLICATED:
            shutil.copytree(stray, self._stick)
        if fate == Fate.LOST:
            shutil.rmtree(stray)
        elif fate == Fate.REORDERED:
            self._overtaken[reader].append(stray)
        else:
            delay = _TRIP + self._chance.uniform(0, _MOST_TRIPS_LATE * self._every)
            self._world.after(delay, partial(self._read_stray, reader, stray))

    def _damage(self, path: Path) -> None:
        data = bytearray(path.read_bytes())
        at = self._chance.randrange(len(data) or 1)
        flipped = bytes(byte ^ 1 << self._chance.randrange(8) for byte in data[at : at + 1])
        cut_short, zeroed = data[:at], data[:at] + bytes(len(data) - at)
        path.write_bytes(
            self._chance.choice([data[:at] + flipped + data[at + 1 :], cut_short, zeroed])
        )

    def _arrive(self, reader: Host) -> None:
        self._read(reader, self._stick)
        while self._overtaken[reader]:
            self._read_stray(reader, self._overtaken[reader].pop())

    def _write(self, host: Host) -> None:
        with host.home.read() as tx:
            sums_first = is_relay(tx)
        if sums_first:
            host.before_work()
            uplink.pass_up(host.home, HeldOut.of(host.home, host.make_learner), forced=True)
            host.after_work()
        courier.export(host.home, role_of(host.home), self._stick)
        self._checks.written(host, self._stick)
        host.ring()
        self.on_stop()

    def _read(self, host: Host, stick: Path) -> None:
        with self._checks.reading(host, stick):
            courier.take_in(host.home, role_of(host.home), stick)
        host.ring()
        self.on_stop()

    def _read_stray(self, host: Host, stick: Path) -> None:
        self._read(host, stick)
        shutil.rmtree(stick)
