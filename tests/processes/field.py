"""Real daemons on loopback, and the real command."""

import json
import os
import select
import subprocess
import sys
import threading

from edge_agent.demo.cast import Process
from edge_agent.demo.radio import LOOPBACK, EmulatedRadio
from edge_agent.steering import change_setting, set_paused
from tests.support import RECIPE, Bench, wait_for
from transport.emulation import Quality


class Field:
    """A hub and an agent as daemons, with a radio between them that sees every packet."""

    def __init__(self, folder, cleanup, recipe=RECIPE, rate=64_000, loss=0.0, **settings):
        self.bench = Bench(folder, recipe, real_time=True, **settings)
        self.hub, self.agent = self.bench.hub, self.bench.agent()
        self.hub_daemon, self.agent_daemon = Process(self.hub), Process(self.agent)
        cleanup.callback(self.hub_daemon.stop)
        cleanup.callback(self.agent_daemon.stop)
        self.start(self.hub_daemon)
        self.hub_address = LOOPBACK, command(self.hub, "status", "--json")["port"]
        self.radio = EmulatedRadio(self.hub_address, Quality(rate, 0.05, loss))
        change_setting(self.agent, "link.hub", f"{LOOPBACK}:{self.radio.near.number}")
        change_setting(self.agent, "link.listen", f"{LOOPBACK}:0")
        set_paused(self.agent, True)

        self._lock, done = threading.Lock(), threading.Event()
        relay = threading.Thread(target=self._relay, args=(done,))
        relay.start()
        for step in (self.radio.close, relay.join, done.set):
            cleanup.callback(step)

    def start(self, daemon):
        listening(daemon)

    def packets_from_agent(self):
        with self._lock:
            self.radio.relay()
            return self.radio.datagrams_up

    def _relay(self, done):
        while not done.is_set():
            select.select([self.radio.near, self.radio.far], [], [], 0.005)
            self.packets_from_agent()


def listening(daemon):
    """Starts a daemon, and returns its address."""
    daemon.start()
    wait_for(lambda: daemon.check() or daemon.home.paths.ring(peek=True))
    with daemon.home.read() as tx:
        return f"{LOOPBACK}:{tx.fact('port')}"


def command(home, *words, status=0, **environment):
    program = [sys.executable, "-m", "edge_agent", "--home", home.paths.folder, *map(str, words)]
    done = subprocess.run(
        program, capture_output=True, text=True, env=os.environ | environment, timeout=200
    )
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout) if "--json" in words else done.stdout + done.stderr
