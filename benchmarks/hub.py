"""Measure a hub at scale: `python benchmarks/hub.py [CASE...]`.

A real daemon and its worker serve light agents on loopback UDP. All of them call at once, and stay
in contact to the end. One more agent keeps sending a small bundle, and times each receipt.

    crowd    a round from 1,000 agents
    large    20 updates of 10 million parameters
    holdout  the same with a held-out set, so that the worker loads torch
    behind   10 agents that each hold another version of that model, and need a delta each
"""

import argparse
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import numpy as np

from edge_agent.demo.cast import Process
from edge_agent.node import mail
from edge_agent.node.home import Home
from edge_agent.roles import role_of
from store import schema
from tests.processes.crowd import Crowd, LightAgent
from tests.support import recipe_of, wait_for

FEATURES, CLASSES = 1000, 10
SMALL = f"nn.Sequential(nn.Linear({FEATURES}, 26), nn.Tanh(), nn.Linear(26, {CLASSES}))"
LARGE = (
    f"nn.Sequential(nn.Linear({FEATURES}, 2700), nn.Tanh(), nn.Linear(2700, 2700), nn.Tanh(), "
    f"nn.Linear(2700, {CLASSES}))"
)
HELD_OUT = 1000
PAUSE_SECONDS = 0.25
PATIENCE_SECONDS = 900
TICKS = 100  # a second, in /proc


class Memory:
    """High-water marks of resident memory, for the daemon and for the largest of its workers."""

    def __init__(self, daemon: int) -> None:
        self.peaks: Counter[str] = Counter()
        self._daemon = daemon
        self._done = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def worker_has_ended(self) -> bool:
        return "worker" in self.peaks and not self._workers()

    def _workers(self) -> list[str]:
        return Path(f"/proc/{self._daemon}/task/{self._daemon}/children").read_text().split()

    def stop(self) -> None:
        self._done.set()

    def _watch(self) -> None:
        while not self._done.wait(0.01):
            with suppress(OSError, IndexError):  # A worker has just ended.
                for pid in (self._daemon, *self._workers()):
                    status = Path(f"/proc/{pid}/status").read_text()
                    peak = 1024 * int(status.split("VmHWM:")[1].split()[0])
                    who = "daemon" if pid == self._daemon else "worker"
                    self.peaks[who] = max(self.peaks[who], peak)


class Trial:
    """A hub, its agents, and the caller that times it."""

    def __init__(self, cleanup: ExitStack, agents: int, model: str, holdout: bool = False) -> None:
        self._cleanup = cleanup
        self._folder = folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.home = Home(folder / "hub")
        self._program = [sys.executable, "-m", "edge_agent", "--home", self.home.paths.folder]
        (folder / "recipe.py").write_text(recipe_of(model))
        (folder / "fleet.toml").write_text(f"[aggregation]\nbuffer = {agents}\n")
        files = ["--recipe", folder / "recipe.py", "--config", folder / "fleet.toml"]
        if holdout:
            generator = np.random.default_rng(0)
            x = generator.standard_normal((HELD_OUT, FEATURES), np.float32)
            np.savez(folder / "holdout.npz", x=x, y=x[:, :CLASSES].argmax(1))
            files += ["--holdout", folder / "holdout.npz"]
        print(self.command("hub", "init", "--listen", "127.0.0.1:0", *files).splitlines()[0])
        print("\n| Stage | Elapsed | Daemon's processor | Caller's median wait | Longest wait |")
        print("|---|---|---|---|---|")
        self.crowd = Crowd(agents + 1, folder)
        cleanup.callback(self.crowd.close)
        *self.agents, self.caller = self.crowd.agents
        self._waits: list[float] = []
        self._asked_at: float | None = None
        self._answered_at = 0.0

    def command(self, *words: object) -> str:
        program = list(map(str, (*self._program, *words)))
        return subprocess.run(program, check=True, stdout=subprocess.PIPE, text=True).stdout

    def enrol(self, agents: list[LightAgent]) -> None:
        self.command("hub", "enroll", "--out", self._folder, *(each.request for each in agents))

    def start(self, agents: list[LightAgent], rate_bps: float) -> None:
        daemon = Process(self.home)
        daemon.start()
        self._cleanup.callback(daemon.stop, signal.SIGKILL)
        wait_for(lambda: daemon.check() or self.home.paths.ring(peek=True))
        self._daemon, self.memory = daemon.pid, Memory(daemon.pid)
        self._cleanup.callback(self.memory.stop)
        with self.home.read() as tx:
            port = tx.fact("port")
        for agent in (self.caller, *agents):
            self.crowd.call(agent, port, rate_bps)

    def stage(self, name: str, finished: Callable[[], bool]) -> None:
        """A wait belongs to the stage in which it began, however long after that it ends."""
        began, spent, self._waits = time.monotonic(), self._processor_seconds(), []
        self.crowd.run(lambda: self._keep_calling() or finished(), PATIENCE_SECONDS)
        times = [time.monotonic() - began, self._processor_seconds() - spent]
        if not self._waits or self._asked_at:
            known = len(self._waits)
            self.crowd.run(lambda: self._keep_calling() or len(self._waits) > known)
        row(name, *times, median(self._waits), max(self._waits))

    def conclude(self, version: int, counted: int) -> None:
        """Figures for a hub that did not do the work would be worth nothing."""
        with self.home.read() as tx:
            states = Counter(update.state for update in tx.all(schema.updates))
        held = {agent.checked_version() for agent in self.agents}
        if states["counted"] != counted or held != {version}:
            raise SystemExit(f"the updates ended as {dict(states)}, and agents hold {held}")
        daemon, worker = (self.memory.peaks[who] / 1e6 for who in ("daemon", "worker"))
        size = median(len(agent.models[-1].payload) for agent in self.agents)
        print(f"\nEvery agent rebuilt version {version}, from a delta of {size:,.0f} bytes.")
        print(f"Peak RSS: daemon {daemon:.0f} MB + worker {worker:.0f} = {daemon + worker:.0f} MB.")

    def _keep_calling(self) -> None:
        now = time.monotonic()
        if self._asked_at and not self.caller.outbox:
            self._waits.append(now - self._asked_at)
            self._asked_at, self._answered_at = None, now
        elif not self._asked_at and now >= self._answered_at + PAUSE_SECONDS:
            self._asked_at = now
            self.caller.announce()
            self.crowd.transmit(self.caller)

    def _processor_seconds(self) -> float:
        fields = Path(f"/proc/{self._daemon}/stat").read_text().rsplit(")")[-1].split()
        return (int(fields[11]) + int(fields[12])) / TICKS


def row(name: str, *seconds: float) -> None:
    cells = [f"{each:.2f} s" for each in seconds] + [""] * (4 - len(seconds))
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


@contextmanager
def timed(name: str) -> Iterator[None]:
    began = time.monotonic()
    yield
    row(name, time.monotonic() - began)


def one_round(trial: Trial, rate_bps: float) -> None:
    agents = trial.agents
    with timed(f"`hub enroll`, {len(agents) + 1:,} agents"):
        trial.enrol(trial.crowd.agents)
    trial.caller.join()
    for agent in agents:
        agent.join()
        agent.announce()
        agent.contribute()
    trial.start(agents, rate_bps)
    trial.stage("Intake", lambda: not any(agent.outbox for agent in agents))
    trial.stage("Round, until the worker ends", trial.memory.worker_has_ended)
    trial.stage("Downlink", lambda: all(agent.models for agent in agents))
    with timed("`hub status`"):
        trial.command("hub", "status")
    trial.conclude(version=1, counted=len(agents))


def each_behind(trial: Trial, rate_bps: float) -> None:
    """A grant holds the newest version, so each agent joins just before another is published."""
    for agent in trial.agents:
        trial.enrol([agent])
        agent.join()
        agent.contribute()
        role, update = role_of(trial.home), agent.outbox.popitem()[1]
        with trial.home.write() as tx:
            peer = tx.get(schema.peers, node_id=agent.id)
            mail.take_in(trial.home, tx, role, peer, update, "courier")
        trial.command("hub", "aggregate")
    trial.enrol([trial.caller])
    trial.caller.join()
    trial.start(trial.agents, rate_bps)
    trial.stage("Downlink", lambda: all(agent.models for agent in trial.agents))
    trial.conclude(version=len(trial.agents), counted=len(trial.agents))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="all unless given")
    parser.add_argument("--agents", type=int, default=1000, help="in the crowd")
    arguments = parser.parse_args()
    cases = {
        "crowd": (one_round, 64_000, arguments.agents, SMALL, False),
        "large": (one_round, 2_000_000, 20, LARGE, False),
        "holdout": (one_round, 2_000_000, 20, LARGE, True),
        "behind": (each_behind, 2_000_000, 10, LARGE, False),
    }
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"there is no case {unknown.pop()}")
    for name in arguments.cases or cases:
        measure, rate_bps, *fleet = cases[name]
        print(f"\n## {name}, at {rate_bps / 1000:g} kbit/s an agent\n")
        with ExitStack() as cleanup:
            measure(Trial(cleanup, *fleet), rate_bps)


if __name__ == "__main__":
    main()
