"""`kill -9` for the daemons and workers of a small fleet that is learning over loopback.

Their lives are nearly all imports and idling, so most kills wait for a glimpse of real work, and
prefer the work that has been hit least.
"""

import os
import random
import signal
import time
from _remote_debugging import RemoteUnwinder
from collections import Counter
from contextlib import suppress
from pathlib import Path

from edge_agent.demo.cast import Process
from edge_agent.node import emcon, windows
from edge_agent.steering import change_setting, set_paused
from scheduler.emcon import OPEN, SILENT
from scheduler.windows import Always, Radio
from tests.durability import promises
from tests.processes.field import Field
from tests.support import blobs, recipe_of, rows, slots, wait_for

# Its updates take several datagrams, and so lie on the shelf.
_RECIPE = recipe_of("nn.Sequential(nn.Linear(8, 1500), nn.ReLU(), nn.Linear(1500, 3))")
_RATE = 1_000_000
_KILLS_PER_VERSION = 12
_BLIND_SHARE = 0.1
_GLANCE_SECONDS = 0.004
_STALL_SECONDS = 900
IDLE, STARTING = "idle", "starting or importing"
# The innermost frame in one of these files names the work.
_WORK = {
    "training/descent.py": "a training step",
    "worker/charging.py": "charging",
    "worker/runs.py": "opening or finishing a run",
    "worker/trial.py": "trying a model",
    "agent/deployment.py": "deploying",
    "hub/aggregation.py": "aggregating",
    "hub/publishing.py": "publishing",
    "node/mail.py": "mail",
    "transport/receiving.py": "receiving",
    "transport/link.py": "the link",
    "node/node.py": "planning",
}


def doing(unwinder):
    (thread,) = unwinder.get_stack_trace()[0].threads
    frames = thread.frame_info
    if any(frame.funcname == "_find_and_load" for frame in frames):
        return STARTING
    if frames and frames[0].funcname == "_turn":
        return IDLE
    files = ("/".join(frame.filename.split("/")[-2:]) for frame in frames)
    running = any(frame.funcname in ("serve", "due") for frame in frames)
    return next((_WORK[file] for file in files if file in _WORK), "other" if running else STARTING)


class Fleet:
    def __init__(self, folder, cleanup, agents, seed):
        self.field = field = Field(
            folder,
            cleanup,
            _RECIPE,
            rate=_RATE,
            loss=0.05,
            training={"min_interval": "0s", "steps": 20},
            privacy={"runs_per_record": 1000},
            aggregation={"buffer": agents},
        )
        hub_address = "{}:{}".format(*field.hub_address)
        change_setting(field.hub, "link.listen", hub_address)
        self.daemons = [field.hub_daemon, field.agent_daemon]
        for number in range(1, agents):
            self.daemons.append(Process(field.bench.agent(f"boat-{number}")))
            cleanup.callback(self.daemons[-1].stop)
            change_setting(self.daemons[-1].home, "link.hub", hub_address)
            change_setting(self.daemons[-1].home, "link.listen", "127.0.0.1:0")
        self.homes = [daemon.home for daemon in self.daemons]
        for number, agent in enumerate(self.homes[1:]):
            field.bench.add(agent, *blobs(300, seed=number))
            change_setting(agent, "deploy.tolerance", "1")
            set_paused(agent, False)
            with agent.write() as tx:
                windows.add(tx, [(Always(), Radio(_RATE, 0.05))])
        for daemon in self.daemons[1:]:
            daemon.start()
        self.hits, self.mid_commit, self.silences = Counter(), 0, 0
        self._random, self._unwinders, self._facts = random.Random(seed), {}, set()

    @property
    def version(self):
        return slots(self.field.hub)["global"]

    def kill_one(self):
        versions_owed = self.hits.total() // _KILLS_PER_VERSION
        wait_for(lambda: self.version >= versions_owed, _STALL_SECONDS)
        self._facts |= promises.achieved(self.homes)
        blind = self._random.random() < _BLIND_SHARE
        deadline, began_at = time.monotonic() + _STALL_SECONDS, self.version
        # On a fast machine a round offers few glimpses, so each round that passes raises the odds.
        while not (victim := self._watch(blind, eagerness=4 ** (self.version - began_at))):
            assert time.monotonic() < deadline, "the fleet has stalled"
        daemon, pid, hit = victim
        self.hits[hit] += 1
        try:
            self.mid_commit += _holds_journal(pid)
        finally:
            os.kill(pid, signal.SIGKILL)
        if pid == daemon.pid:
            self._restart(daemon)
        promises.require_all(self.homes)
        promises.require_kept(self._facts, self.homes)

    def go_on(self):
        """Whatever was under way ends, and a version made after the last kill is deployed."""
        target = self.version + 1
        agents = self.homes[1:]
        wait_for(lambda: all(slots(each)["deployed"] >= target for each in agents), _STALL_SECONDS)
        for daemon in self.daemons:
            daemon.check()
            daemon.stop()
        promises.require_all(self.homes)
        promises.require_kept(self._facts, self.homes)
        for agent in agents:
            assert not rows(agent, "runs", state="abandoned")
            sent = rows(agent, "outbox", kind="update")
            assert all(row.state == "counted" for row in sent if row.base_version < target - 2)
            assert any(row.state == "counted" for row in sent)

    def _watch(self, blind, eagerness):
        for _ in range(round(1 / _GLANCE_SECONDS)):
            if victim := self._stop_one(blind, eagerness):
                return victim
            time.sleep(_GLANCE_SECONDS)
        return None

    def _stop_one(self, blind, eagerness):
        """A process that is frozen, so that what it was seen doing is what the kill cuts."""
        for daemon in self._random.sample(self.daemons, len(self.daemons)):
            daemon.check()
            workers = {pid: self._look(pid) for pid in _children(daemon.pid)}
            # A worker ends with its daemon, and would otherwise never get past its imports.
            if blind or STARTING not in workers.values():
                workers[daemon.pid] = self._look(daemon.pid)
            for pid, work in self._random.sample(list(workers.items()), len(workers)):
                role = "hub" if daemon is self.daemons[0] else "agent"
                who = f"{role} {'daemon' if pid == daemon.pid else 'worker'}"
                odds = eagerness / (2 + self.hits[who, work]) ** 2
                if blind or (work not in (IDLE, STARTING) and self._random.random() < odds):
                    with suppress(ProcessLookupError, FileNotFoundError):
                        os.kill(pid, signal.SIGSTOP)
                        if _comes_to_rest(pid) and self._look(pid) == work:
                            return daemon, pid, (who, work)
                        os.kill(pid, signal.SIGCONT)
        return None

    def _look(self, pid):
        try:
            if pid not in self._unwinders:
                self._unwinders[pid] = RemoteUnwinder(pid)
            return doing(self._unwinders[pid])
        except Exception:  # It has not begun, has ended, or moved on while its stack was read.
            self._unwinders.pop(pid, None)
            return STARTING

    def _restart(self, daemon):
        """Now and then, the agent behind the radio comes back under silence."""
        daemon.stop(signal.SIGKILL)
        home = daemon.home
        if daemon is not self.field.agent_daemon or self._random.random() > 1 / (1 + self.silences):
            daemon.start()
            return
        self.silences += 1
        emcon.set_standing(home.orders, SILENT)
        packets = self.field.packets_from_agent()
        self.field.start(daemon)
        time.sleep(1)
        assert self.field.packets_from_agent() == packets, "it sent during silence"
        emcon.set_standing(home.orders, OPEN)
        home.paths.ring()


def _children(pid):
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def _comes_to_rest(pid):
    """False if it has ended instead."""
    stat = Path(f"/proc/{pid}/stat")
    while (state := stat.read_text().rpartition(")")[2].split()[0]) not in "TZX":
        time.sleep(_GLANCE_SECONDS)
    return state == "T"


def _holds_journal(pid):
    return any("-journal" in str(each.readlink()) for each in Path(f"/proc/{pid}/fd").iterdir())
