"""One contact after another between a hub's daemon and an agent's, and what each then holds.

A contact begins when a new window is added, or a silence over it is lifted. The agent makes a new
call, through new ports in both directions, and sends at least its changed schedule. Once every
bundle has its receipt and the hub has the new address, the window is removed or silence is
ordered, and the daemon plans again.
"""

import fcntl
import os
import re
import select
import termios
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

from edge_agent.demo.cast import Process
from edge_agent.demo.radio import LOOPBACK
from edge_agent.node import emcon, windows
from edge_agent.steering import change_setting, set_paused
from scheduler.emcon import OPEN, SILENT
from scheduler.units import HOUR
from scheduler.windows import Once, Radio
from store import models, outbox, schema
from tests.processes.field import listening
from tests.support import Bench, recipe_of, rows, slots, wait_for
from transport.udp import Port, join_address, split_address

# Its updates and models take several datagrams, so they pass through `incoming/`.
RECIPE = recipe_of("nn.Sequential(nn.Linear(8, 100), nn.Linear(100, 100), nn.Linear(100, 3))")
PATIENCE_SECONDS = 120


class Usage(NamedTuple):
    resident_kb: int
    own_kb: int  # Without pages of files, which the kernel may drop and so hide a leak.
    descriptors: int
    threads: int
    children: int
    files: int
    home_kb: int
    cpu_seconds: float

    @classmethod
    def of(cls, daemon):
        process = Path(f"/proc/{daemon.pid}")
        # In the middle of a turn it holds a lock or a journal open.
        wait_for(lambda: _statistics(process)[0] == "S")
        sizes = [path.stat().st_size for path in _files(daemon.home.paths.folder)]
        lines = re.findall(r"(\w+): +(\d+) kB", (process / "smaps_rollup").read_text())
        memory = {name: int(size) for name, size in lines}
        return cls(
            memory["Rss"],
            memory["Anonymous"] + memory["Swap"],
            len(list((process / "fd").iterdir())),
            len(list((process / "task").iterdir())),
            len(_children(daemon)),
            len(sizes),
            sum(sizes) // 1000,
            sum(map(int, _statistics(process)[11:13])) / os.sysconf("SC_CLK_TCK"),
        )


class Pair:
    def __init__(self, folder, cleanup):
        settings = {"training": {"min_interval": "0s"}, "push": {"bytes_per_day": 0}}
        bench = Bench(folder, RECIPE, real_time=True, **settings)
        self.hub, self.agent = bench.hub, bench.agent(records=300)
        change_setting(self.agent, "link.listen", f"{LOOPBACK}:0")
        change_setting(self.agent, "deploy.tolerance", "1")
        set_paused(self.agent, True)
        self.daemons = {"hub": Process(self.hub), "agent": Process(self.agent)}
        for daemon in self.daemons.values():
            cleanup.callback(daemon.stop)
        self._addresses = [split_address(listening(each)) for each in self.daemons.values()]
        self._doorbell = os.open(self.agent.paths.doorbell, os.O_WRONLY)
        cleanup.callback(os.close, self._doorbell)
        # Ports stay bound for a few contacts, to take any late datagram.
        self._ports = deque()
        cleanup.callback(self._close_ports, keep=0)
        self.contacts = self.datagrams = self.silences = 0
        self.source_ports = set()

    def contact(self, version=0):
        """It lasts until the agent holds at least that version."""
        near, far = Port((LOOPBACK, 0)), Port((LOOPBACK, 0))
        self._ports += near, far
        self._close_ports(keep=16)
        self._open(Radio(2e6, datagram_bytes=500, hub=join_address((LOOPBACK, near.number))))
        self.contacts += 1
        self._relay(near, far, until=lambda: self._is_done(far, version))
        self.source_ports.add(far.number)
        self._close(by_silence=self.contacts % 3 == 0)

    def round(self):
        """Two contacts, and three workers: to train, to aggregate, and to try the new model."""
        version = slots(self.hub)["global"] + 1
        set_paused(self.agent, False)
        self.agent.paths.ring()
        wait_for(lambda: rows(self.agent, "outbox", kind="update", state="waiting"))
        set_paused(self.agent, True)
        self.contact()
        wait_for(lambda: slots(self.hub)["global"] == version)
        self.contact(version)
        wait_for(lambda: slots(self.agent)["deployed"] == version)
        wait_for(lambda: not any(map(_children, self.daemons.values())))

    def usage(self):
        return {name: Usage.of(daemon) for name, daemon in self.daemons.items()}

    def _open(self, radio):
        with self.agent.write() as tx:
            tx.delete(schema.windows)
            windows.add(tx, [(Once(time.time(), time.time() + HOUR), radio)])
        if self.agent.orders.read().orders.level == SILENT:
            emcon.set_standing(self.agent.orders, OPEN)
        self.agent.paths.ring()

    def _close(self, by_silence):
        if by_silence:
            emcon.set_standing(self.agent.orders, SILENT)
            self.silences += 1
        else:
            with self.agent.write() as tx:
                tx.delete(schema.windows)
        # The daemon plans after taking one ring, and before it takes the next.
        for _ in range(2):
            self.agent.paths.ring()
            deadline = time.monotonic() + PATIENCE_SECONDS
            while any(fcntl.ioctl(self._doorbell, termios.FIONREAD, bytes(4))):
                assert time.monotonic() < deadline, "the daemon does not answer its doorbell"
                time.sleep(0.002)

    def _relay(self, near, far, until):
        hub, agent = self._addresses
        deadline, answered = time.monotonic() + PATIENCE_SECONDS, False
        while True:
            assert time.monotonic() < deadline, f"contact {self.contacts} never ended"
            ready = select.select([near, far], [], [], 0.005 if answered else 1)[0]
            for port, onward, address in (near, far, hub), (far, near, agent):
                for datagram, _ in port.receive():
                    onward.send(datagram, address)
                    self.datagrams += 1
            answered |= far in ready
            if answered and not ready and until():
                return

    def _is_done(self, far, version):
        with self.agent.read() as tx:
            if outbox.pending(tx) or tx.fact("schedule_serial") != self.contacts:
                return False
            if version and models.newest(tx).number < version:
                return False
        with self.hub.read() as tx:
            is_followed = tx.find(schema.peers).address == [LOOPBACK, far.number]
            return is_followed and not outbox.pending(tx)

    def _close_ports(self, keep):
        while len(self._ports) > keep:
            self._ports.popleft().close()


def _statistics(process):
    return (process / "stat").read_text().rpartition(")")[2].split()


def _children(daemon):
    return Path(f"/proc/{daemon.pid}/task/{daemon.pid}/children").read_text().split()


def _files(folder):
    """Without those that come and go with each write or silence."""
    return [
        path
        for path in folder.rglob("*")
        if path.is_file() and not path.name.endswith(("-journal", ".partial", "permit"))
    ]
