"""One simulated computer. Like the daemon, it wakes its node and runs its worker."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

from edge_agent.errors import Refused
from edge_agent.learning import Learner
from edge_agent.node import mail
from edge_agent.node.home import Home
from edge_agent.node.node import Node
from edge_agent.roles import role_of
from edge_agent.simulator.world import World
from edge_agent.worker.due import do_due_work
from scheduler.clock import Instant
from store import schema
from transport.link import Address

_WORKER_START_SECONDS = 3.0
_LEAST_WAIT = 1e-6
_MOST_WAKES_A_SECOND = 100_000


class Host:
    def __init__(self, world: World, name: str, folder: Path, address: Address) -> None:
        self.world = world
        self.name = name
        self.address = address
        self.clock_error = 0.0
        self.step_seconds = 0.0
        self._boots, self._booted_at = 0, -1000.0
        self.home = Home(folder, self._clock, world.chance(name).randbytes, durable=False)
        self.emit: Callable[[bytes, Address], None]
        self.make_learner: Callable[[], Learner]
        self.before_work: Callable[[], None] = lambda: None
        self.after_work: Callable[[], None] = lambda: None
        self.on_step: Callable[[], None] = lambda: None
        self._node: Node | None = None
        self._work: Iterator[None] | None = None
        self._wake_at = math.inf
        self._wakes = 0, 0

    @property
    def is_up(self) -> bool:
        return self._node is not None

    def knows_keys_of(self, peer: Host) -> bool:
        """Whether it has followed all of the peer's rotations."""
        newest = peer.home.identity.public
        with self.home.read() as tx:
            return mail.identity_of(tx.get(schema.peers, node_id=newest.node_id)) == newest

    def start(self) -> None:
        if self._node is None:
            self._node = Node(self.home, role_of(self.home), self.emit, resolve=str)
            self._advance()

    def kill(self, *, power_cut: bool) -> None:
        """Whatever was only in memory is gone."""
        self._node = self._work = None
        self.home.close()
        self.home = Home(self.home.paths.folder, self._clock, self.home.random_bytes, durable=False)
        if power_cut:
            self._boots, self._booted_at = self._boots + 1, math.inf

    def boot(self) -> None:
        if self._booted_at == math.inf:
            # Whatever the operator did while it was off counts as a short boot of its own.
            self._boots, self._booted_at = self._boots + 1, self.world.now
        self.start()

    def ring(self) -> None:
        if self._node:
            self._node.notice_change()
            self._advance()

    def receive(self, datagram: bytes, source: Address) -> None:
        if self._node:
            self._node.receive(datagram, source)
            self._advance()

    def _clock(self) -> Instant:
        now = self.world.now
        wall = self.world.start + now + self.clock_error
        return Instant(wall, max(0.0, now - self._booted_at), str(self._boots))

    def _advance(self) -> None:
        if (node := self._node) is None:
            return
        self._notice_spinning()
        uptime, wake_at = self._clock().uptime, node.advance()
        if self._work is None and node.work_at <= uptime:
            work = self._work = do_due_work(self.home, self.make_learner)
            self.world.after(_WORKER_START_SECONDS, lambda: self._step(work))
        if self._work is None:
            wake_at = min(wake_at, node.work_at)
        time = self.world.now + max(wake_at - uptime, _LEAST_WAIT)
        if time < self._wake_at:
            self._wake_at = time
            self.world.at(time, self._wake)

    def _wake(self) -> None:
        if self.world.now >= self._wake_at:
            self._wake_at = math.inf
            self._advance()

    def _step(self, work: Iterator[None]) -> None:
        if work is not self._work:
            return
        self.before_work()
        try:
            next(work)
        except StopIteration, Refused:
            self._work = None
            self.after_work()
            self.ring()
        else:
            self.world.after(self.step_seconds, lambda: self._step(work))
            self.on_step()

    def _notice_spinning(self) -> None:
        second, wakes = self._wakes
        self._wakes = (
            (second, wakes + 1) if second == int(self.world.now) else (int(self.world.now), 0)
        )
        if wakes > _MOST_WAKES_A_SECOND:
            raise self.world.broken("delivery", f"{self.name} is busy doing nothing")
