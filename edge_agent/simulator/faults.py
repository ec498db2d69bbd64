"""Mishaps. Most lie in wait for a datagram or a training step, where they can do the most harm."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from edge_agent.agent import data, deployment
from edge_agent.errors import Refused
from edge_agent.node import emcon
from edge_agent.simulator.host import Host
from edge_agent.simulator.member import Member
from edge_agent.simulator.scenario import Faults
from edge_agent.worker import trial
from scheduler.emcon import SILENT
from scheduler.units import DAY, HOUR
from store import schema

STRANGER = ("192.0.2.66", 4720)

_STEPS = (90.0, 12 * HOUR, 10 * DAY)
_AMBUSH_SHARE = 0.75
_LONGEST_AMBUSH = 14


class Mishaps:
    def __init__(self, member: Member, faults: Faults) -> None:
        self._member, self._world, self._until = member, member.host.world, faults.until
        self._chance = self._world.chance(f"{member.host.name} faults")
        self._lying_in_wait: list[tuple[int, Callable[[], None]]] = []
        member.air.on_datagram = member.host.on_step = self._spring
        kinds: list[tuple[float, Callable[[], None]]] = [
            (faults.restarts, partial(self._restart, member.host)),
            (faults.hub_restarts, partial(self._restart, member.hub)),
            (faults.cuts, self._cut),
            (faults.lost_receipts, self._lose_receipts),
            (faults.clock_steps, self._step_clock),
            (faults.silences, self._order_silence),
            (faults.reimports, self._import_again),
            (faults.rollbacks, self._roll_back),
            (faults.strangers, self._intrude),
        ]
        for rate, mishap in kinds:
            time = 0.0
            while rate and (time := time + self._chance.expovariate(rate / DAY)) < faults.until:
                self._world.at(time, partial(self._arm, mishap))

    def _arm(self, mishap: Callable[[], None]) -> None:
        if self._chance.random() < _AMBUSH_SHARE:
            self._lying_in_wait.append((self._chance.randrange(_LONGEST_AMBUSH), mishap))
        else:
            mishap()

    def _spring(self) -> None:
        waiting = self._lying_in_wait if self._world.now < self._until else []
        for _, mishap in (each for each in waiting if each[0] == 0):
            self._world.after(0, mishap)
        self._lying_in_wait = [(left - 1, mishap) for left, mishap in waiting if left]

    def _length(self, shortest: float, longest: float) -> float:
        """Spread evenly on a log scale, and over by the time that the faults stop."""
        length = shortest * (longest / shortest) ** self._chance.random()
        return float(max(1.0, min(length, self._until - self._world.now)))

    def _restart(self, host: Host) -> None:
        if host.is_up:
            power_cut = self._chance.random() < 0.5
            host.kill(power_cut=power_cut)
            if power_cut and host.clock_error == 0 and self._chance.random() < 0.3:
                self._set_clock_wrong(host, -(self._world.start + self._world.now))
            self._world.after(self._length(1, HOUR if power_cut else 10), host.boot)

    def _cut(self) -> None:
        now = self._world.now
        self._member.air.outages.append((now, now + self._length(2, 2 * HOUR)))

    def _lose_receipts(self) -> None:
        self._member.air.receipts_lost_until = self._world.now + self._length(10, HOUR)

    def _step_clock(self) -> None:
        host = self._chance.choice([self._member.host] * 4 + [self._member.hub])
        if host.is_up and host.clock_error == 0:
            self._set_clock_wrong(host, self._chance.choice(_STEPS) * self._chance.choice((-1, 1)))

    def _set_clock_wrong(self, host: Host, error: float) -> None:
        def mend() -> None:
            host.clock_error = 0.0
            host.ring()
            emcon.confirm_clock(host.home.orders)
            host.ring()

        host.clock_error = error
        host.ring()
        self._world.after(self._length(60, DAY), mend)

    def _order_silence(self) -> None:
        if self._member.host.is_up:
            self._member.order_now(SILENT, self._length(60, DAY))

    def _import_again(self) -> None:
        home = self._member.host.home
        with home.read() as tx:
            blocks = [block.id for block in tx.all(schema.blocks) if block.file]
        if blocks and self._chance.random() < 0.5:
            data.remove(home, self._chance.choice(blocks))
        if self._member.records:
            self._member.add(range(self._member.records))

    def _roll_back(self) -> None:
        host = self._member.host

        def lift() -> None:
            with suppress(Refused):
                trial.try_newest(host.home, host.make_learner, ordered=True)
            host.after_work()

        with suppress(Refused):
            deployment.roll_back(host.home)
            host.after_work()
            self._world.after(self._length(60, DAY), lift)

    def _intrude(self) -> None:
        """Someone who has been listening sends it all again, as it was and altered."""
        for receiver, datagram in list(self._member.air.overheard):
            altered = bytearray(datagram)
            altered[self._chance.randrange(len(altered))] ^= 1 << self._chance.randrange(8)
            for each in (datagram, bytes(altered), self._chance.randbytes(len(datagram))):
                receiver.receive(each, STRANGER)
