"""Mishaps. Most lie in wait for a datagram or a training step, where they can do the most harm."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from edge_agent.agent import data, deployment
from edge_agent.errors import Refused
from edge_agent.node import emcon, keys, messages
from edge_agent.node.home import is_secure
from edge_agent.node.messages import Outcomes, Schedule
from edge_agent.simulator.host import Host
from edge_agent.simulator.member import Member
from edge_agent.simulator.scenario import Faults
from edge_agent.simulator.stages import Stage, stages_of
from edge_agent.simulator.station import Station
from edge_agent.simulator.sticks import Courier, Fate
from edge_agent.worker import trial
from scheduler.emcon import SILENT
from scheduler.units import DAY, HOUR
from store import schema
from transport import bundle
from transport.identity import Identity

STRANGER = ("192.0.2.66", 4720)

_STEPS = (90.0, 12 * HOUR, 10 * DAY)
_AMBUSH_SHARE = 0.75
_LONGEST_AMBUSH = 14
_HUBS_SHARE = 0.2

# Says whether it found anything to strike.
type Mishap = Callable[[], bool]


class Mishaps:
    def __init__(self, station: Station, courier: Courier, faults: Faults) -> None:
        self._station, self._courier = station, courier
        self._world, self._until = station.host.world, faults.until
        self._chance = self._world.chance(f"{station.host.name} faults")
        self._lying_in_wait: list[tuple[int, Callable[[], None]]] = []
        self._awaiting_stage: list[tuple[Stage, Callable[[], None]]] = []
        self._stolen: dict[Host, Identity] = {}
        station.air.on_datagram = station.host.on_step = courier.on_stop = self._spring
        self._world.at(faults.until, courier.fates.clear)
        for kind, arm in self._kinds().items():
            time, rate = 0.0, getattr(faults, kind)
            while rate and (time := time + self._chance.expovariate(rate / DAY)) < faults.until:
                self._world.at(time, arm)

    def _kinds(self) -> dict[str, Callable[[], None]]:
        """Those that can befall this station, by their keys in the scenario."""
        station = self._station
        mishaps: dict[str, Mishap] = {
            "restarts": partial(self._restart, station.host),
            "hub_restarts": partial(self._restart, station.hub),
            "clock_steps": self._step_clock,
            "silences": self._order_silence,
            "strangers": self._intrude,
            "rotations": self._rotate_keys,
        }
        if station.sources:
            mishaps |= {"cuts": self._cut, "lost_receipts": self._lose_receipts}
        if isinstance(station, Member):
            mishaps["reimports"] = partial(self._import_again, station)
            mishaps["rollbacks"] = self._roll_back
        kinds: dict[str, Callable[[], None]] = {
            kind: partial(self._arm, kind, mishap) for kind, mishap in mishaps.items()
        }
        if station.uplink.courier_every:
            kinds |= {fate: partial(self._courier.fates.append, fate) for fate in Fate}
        with station.host.home.read() as tx:
            if is_secure(tx):
                in_rounds = {"round_restarts": self._restart_an_end, "round_dropouts": self._leave}
                kinds |= {k: partial(self._arm_for_stage, k, each) for k, each in in_rounds.items()}
        return kinds

    def _arm(self, kind: str, mishap: Mishap) -> None:
        strike = partial(self._strike, kind, mishap)
        if self._chance.random() < _AMBUSH_SHARE:
            self._lying_in_wait.append((self._chance.randrange(_LONGEST_AMBUSH), strike))
        else:
            strike()

    def _arm_for_stage(self, kind: str, mishap: Mishap) -> None:
        stage = self._chance.choice(list(Stage))
        self._awaiting_stage.append((stage, partial(self._strike, f"{kind}, {stage}", mishap)))

    def _strike(self, kind: str, mishap: Mishap) -> None:
        if mishap():
            self._world.struck[kind] += 1

    def _spring(self) -> None:
        if self._world.now >= self._until:
            return
        for _, strike in (each for each in self._lying_in_wait if each[0] == 0):
            self._world.after(0, strike)
        self._lying_in_wait = [(left - 1, strike) for left, strike in self._lying_in_wait if left]
        if self._awaiting_stage:
            self._world.after(0, self._spring_in_stage)

    def _spring_in_stage(self) -> None:
        stages = stages_of(self._station)
        if due := next((each for each in self._awaiting_stage if each[0] in stages), None):
            self._awaiting_stage.remove(due)
            due[1]()

    def _length(self, shortest: float, longest: float) -> float:
        """Spread evenly on a log scale, and over by the time that the faults stop."""
        length = shortest * (longest / shortest) ** self._chance.random()
        return float(max(1.0, min(length, self._until - self._world.now)))

    def _an_end(self, hubs_share: float = _HUBS_SHARE) -> Host:
        return self._station.hub if self._chance.random() < hubs_share else self._station.host

    def _restart(self, host: Host) -> bool:
        if not host.is_up:
            return False
        power_cut = self._chance.random() < 0.5
        host.kill(power_cut=power_cut)
        if power_cut and host.clock_error == 0 and self._chance.random() < 0.3:
            self._set_clock_wrong(host, -(self._world.start + self._world.now))
        self._world.after(self._length(1, HOUR if power_cut else 10), host.boot)
        return True

    def _restart_an_end(self) -> bool:
        return self._restart(self._an_end(hubs_share=0.5))

    def _cut(self) -> bool:
        now = self._world.now
        self._station.air.outages.append((now, now + self._length(2, 2 * HOUR)))
        return True

    def _leave(self) -> bool:
        """For long enough that a round may go on without it."""
        away = self._world.now, self._world.now + self._length(6 * HOUR, 3 * DAY)
        self._station.air.outages.append(away)
        self._station.absences.append(away)
        return True

    def _lose_receipts(self) -> bool:
        self._station.air.receipts_lost_until = self._world.now + self._length(10, HOUR)
        return True

    def _step_clock(self) -> bool:
        host = self._an_end()
        if not host.is_up or host.clock_error:
            return False
        self._set_clock_wrong(host, self._chance.choice(_STEPS) * self._chance.choice((-1, 1)))
        return True

    def _set_clock_wrong(self, host: Host, error: float) -> None:
        def mend() -> None:
            host.clock_error = 0.0
            host.ring()
            emcon.confirm_clock(host.home.orders)
            host.ring()

        host.clock_error = error
        host.ring()
        self._world.after(self._length(60, DAY), mend)

    def _order_silence(self) -> bool:
        if is_up := self._station.host.is_up:
            self._station.order_now(SILENT, self._length(60, DAY))
        return is_up

    def _import_again(self, member: Member) -> bool:
        home = member.host.home
        with home.read() as tx:
            blocks = [block.id for block in tx.all(schema.blocks) if block.file]
        if blocks and self._chance.random() < 0.5:
            data.remove(home, self._chance.choice(blocks))
        if member.records:
            member.add(range(member.records))
        return bool(member.records)

    def _roll_back(self) -> bool:
        host = self._station.host

        def lift() -> None:
            with suppress(Refused):
                trial.try_newest(host.home, host.make_learner, ordered=True)
            host.after_work()

        try:
            deployment.roll_back(host.home)
        except Refused:
            return False
        host.after_work()
        self._world.after(self._length(60, DAY), lift)
        return True

    def _rotate_keys(self) -> bool:
        host = self._an_end()
        self._stolen[host] = host.home.identity
        keys.rotate(host.home)
        host.ring()
        return True

    def _intrude(self) -> bool:
        """Someone who has been listening sends it all again, as it was and altered."""
        for receiver, datagram in list(self._station.air.overheard):
            altered = bytearray(datagram)
            altered[self._chance.randrange(len(altered))] ^= 1 << self._chance.randrange(8)
            for each in (datagram, bytes(altered), self._chance.randbytes(len(datagram))):
                receiver.receive(each, STRANGER)
        host, hub = self._station.host, self._station.hub
        if self._chance.random() < 0.5:
            self._forge(host, hub, Schedule(0, [], []))
        else:
            self._forge(hub, host, Outcomes([]))
        return True

    def _forge(self, victim: Host, reader: Host, message: messages.Message) -> None:
        """A stick signed with the victim's retired key, if the reader knows better by now."""
        node_id, signer = victim.home.identity.public.node_id, self._stolen.get(victim)
        if signer is None or not reader.knows_keys_of(victim):
            signer = Identity.generate(self._chance.randbytes)
        kind, body = messages.kind_of(message), messages.encode(message)
        forged = bundle.seal(signer, reader.home.identity.public, kind, body)
        self._courier.plant(reader, node_id, forged)
