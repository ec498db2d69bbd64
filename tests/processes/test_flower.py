import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from edge_agent.demo.radio import LOOPBACK
from edge_agent.node import emcon
from scheduler.emcon import SILENT
from tests.processes.field import command
from tests.support import Bench, accuracy, rows, settle, slots, train, wait_for, weights

pytest.importorskip("flwr")

APP = Path(__file__).parents[2] / "configs" / "flower"
PROGRAMS = Path(sys.executable).parent


def free_port():
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


class Federation:
    """A real SuperLink on loopback, and each hub's SuperNode as `hub flower` starts it."""

    def __init__(self, folder, cleanup):
        self.folder, self._cleanup, self._port = folder, cleanup, free_port()
        self.address = f"{LOOPBACK}:{self._port}"
        (folder / "flwr").mkdir()
        (folder / "flwr" / "config.toml").write_text(
            f'[superlink]\ndefault = "test"\n'
            f'[superlink.test]\naddress = "{self.address}"\ninsecure = true\n'
        )
        path = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
        self._environment = os.environ | {"FLWR_HOME": str(folder / "flwr"), "PATH": path}
        options = "--insecure", "--disable-runtime-dependency-installation"
        link = self._start("link", "flower-superlink", *options, *self._listening(self._port))
        wait_for(lambda: self._is_up(link))

    def join(self, hub, name):
        program = sys.executable, "-m", "edge_agent", "--home", hub.paths.folder, "hub", "flower"
        options = "--superlink", self.address, "--insecure", *self._listening(free_port())
        return self._start(name, *program, *options)

    def run(self, config):
        run = self._start("run", "flwr", "run", APP, "test", "--stream", "--run-config", config)
        assert run.wait(350) == 0, self.log("run")

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def _listening(self, port):
        return "--host", LOOPBACK, "--port", port

    def _is_up(self, link):
        assert link.poll() is None, self.log("link")
        with suppress(ConnectionError), socket.create_connection((LOOPBACK, self._port)):
            return True

    def _start(self, name, *words):
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                list(map(str, words)),
                stdout=log,
                stderr=log,
                env=self._environment,
                cwd=self.folder,
                process_group=0,
            )
        self._cleanup.callback(self._stop, process)
        return process

    def _stop(self, process):
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_two_hubs_improve_a_model_through_flower_until_one_is_ordered_silent(tmp_path):
    benches = [Bench(tmp_path / name, real_time=True) for name in ("north", "south")]
    model, agents = tmp_path / "model.safetensors", []
    command(benches[0].hub, "model", "export", model)
    before = accuracy(load_file(model))
    for bench, records in zip(benches, (600, 1200), strict=True):
        agents.append(bench.agent(records=records))
        train(agents[-1])
        bench.carry(agents[-1], bench.hub)
        bench.aggregate()
    mean = np.average([weights(bench.hub) for bench in benches], axis=0, weights=(600, 1200))

    with ExitStack() as cleanup:
        federation = Federation(tmp_path, cleanup)
        north, south = (federation.join(bench.hub, bench.folder.name) for bench in benches)
        federation.run(f"model='{model}' hubs=2 rounds=2 pause=0")
        assert federation.log("run").count("Received 2 results and 0 failures") == 4

        (supernode,) = Path(f"/proc/{north.pid}/task/{north.pid}/children").read_text().split()
        emcon.set_standing(benches[0].hub.orders, SILENT)
        assert not Path(f"/proc/{supernode}").exists()
        assert north.wait(60) == 3
        assert "has EMCON orders" in federation.log("north")
        again = "hub", "flower", "--superlink", federation.address, "--insecure"
        assert "SuperNode" not in command(benches[0].hub, *again, status=3)
        south.terminate()
        assert south.wait(60) == 0

    result = load_file(model)
    assert accuracy(result) > max(0.9, before + 0.3)
    # The second round had nothing new in it, so the result is the first round's mean.
    flat = np.concatenate([result["weight"].ravel(), result["bias"]])
    assert np.linalg.norm(flat - mean) < 0.05 * np.linalg.norm(mean)
    for bench, agent in zip(benches, agents, strict=True):
        assert len(rows(bench.hub, "audit", event="flower")) == 1
        bench.carry(bench.hub, agent)
        settle(agent)
        assert slots(agent)["deployed"] == 2
        assert accuracy(load_file(agent.paths.deployed)) > 0.9
    assert np.array_equal(*map(weights, agents))
