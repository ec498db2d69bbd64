"""The demo's hub and agents, each a daemon in a process of its own."""

import ctypes
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from edge_agent.agent import enrol as agent_enrol
from edge_agent.demo.radio import LOOPBACK, EmulatedRadio
from edge_agent.errors import Failure
from edge_agent.hub import enrol as hub_enrol
from edge_agent.node import windows
from edge_agent.node.home import Home
from edge_agent.tiers import Tier
from edge_agent.training.datasets import read_dataset
from edge_agent.worker import recipes, runs
from scheduler.windows import Radio, Repeating
from transport.emulation import Quality

NAMES = ("truck", "boat", "station")
WINDOW_SECONDS, PERIOD_SECONDS = 4.5, 7.0
LINK = Quality(rate_bps=19_200, round_trip=0.2, loss=0.1)
SETTINGS = {
    "privacy": {"runs_per_record": 8},
    "training": {"batch_size": 200, "steps": 12, "min_interval": "0s"},
    "aggregation": {"buffer": 3, "max_wait": "10s", "momentum": 0.3},
    "link": {"listen": f"{LOOPBACK}:0"},
    "resources": {"threads": 1},
}

_RECIPE = Path(__file__).with_name("recipe.py")
_TEST_RECORDS = 297
_DATAGRAM_BYTES = 500
_PATIENCE_SECONDS = 60
_SET_PARENT_DEATH_SIGNAL = 1


class Process:
    def __init__(self, home: Home) -> None:
        self.home = home
        self._log = home.paths.folder.with_suffix(".log")
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def start(self) -> None:
        prctl = ctypes.CDLL(None).prctl
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "edge_agent", "--home", self.home.paths.folder, "run"],
                stdout=log,
                stderr=log,
                process_group=0,
                # However the demo ends, the kernel ends this too.
                preexec_fn=lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL),
            )

    def check(self) -> None:
        if self._process and self._process.poll() is not None:
            raise Failure(f"a daemon stopped by itself: {self._log.read_text()[-500:]}")

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int | None:
        """Returns its exit status."""
        process, self._process = self._process, None
        if process is None:
            return None
        process.send_signal(how)
        return process.wait(_PATIENCE_SECONDS)


@dataclass(frozen=True)
class Agent:
    name: str
    process: Process
    radio: EmulatedRadio


class Cast:
    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self._folder, self._cleanup = folder, cleanup
        digits = load_digits()
        order = np.random.default_rng(0).permutation(len(digits.target))
        shares = [order[:_TEST_RECORDS], *np.array_split(order[_TEST_RECORDS:], len(NAMES))]
        for name, share in zip(("test", *NAMES), shares, strict=True):
            np.savez(folder / f"{name}.npz", x=digits.data[share], y=digits.target[share])

        self.hub = self._process("hub")
        self.parameters: int = recipes.found(self.hub.home, _RECIPE, SETTINGS)["parameters"]
        self.hub.start()
        self.learner = recipes.learner_of(self.hub.home)
        self.test = read_dataset(self.learner.recipe, folder / "test.npz", None, None)
        port = self._hub_port()
        self.agents = [self._agent(turn, name, port) for turn, name in enumerate(NAMES)]
        for agent in self.agents:
            agent.process.start()

    def _process(self, name: str) -> Process:
        process = Process(Home(self._folder / name))
        self._cleanup.callback(process.stop)
        return process

    def _hub_port(self) -> int:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            self.hub.check()
            with self.hub.home.read() as tx:
                if port := tx.fact("port"):
                    return int(port)
            time.sleep(0.05)
        raise Failure("the hub did not start")

    def _agent(self, turn: int, name: str, hub_port: int) -> Agent:
        process, radio = self._process(name), EmulatedRadio((LOOPBACK, hub_port), LINK)
        self._cleanup.callback(radio.close)
        home, request = process.home, self._folder / f"{name}.request"
        agent_enrol.init(home, name, request)
        hub_enrol.enrol(self.hub.home, [request], self._folder)
        recipes.join(
            home, self._folder / f"{name}.grant", _RECIPE, f"{LOOPBACK}:{radio.near.number}"
        )
        home.save_settings({key: SETTINGS[key] for key in ("link", "resources")})
        recipes.add_data(home, self.learner, self._folder / f"{name}.npz", Tier.UNCLASSIFIED)
        # The first run is made here, as `edge-agent train` would, since torch is already loaded.
        runs.to_the_end(runs.train(home, lambda: self.learner, planned=False))
        rule = Repeating(turn * PERIOD_SECONDS / len(NAMES), WINDOW_SECONDS, PERIOD_SECONDS)
        with home.write() as tx:
            windows.add(tx, [(rule, Radio(LINK.rate_bps, LINK.round_trip, _DATAGRAM_BYTES))])
        return Agent(name, process, radio)
