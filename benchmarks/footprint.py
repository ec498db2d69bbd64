"""An idle daemon's memory and the operator's commands, beside Flower's SuperNode and command."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

from edge_agent.demo.cast import Process
from edge_agent.flower.supernode import NO_OUTSIDE_REQUESTS
from edge_agent.node.home import Home
from store import outbox
from tests.processes.field import listening
from tests.processes.test_flower import Federation
from tests.support import Bench

HISTORY = 10_000
TURNS = 7
IDLE_SECONDS = 20
COMMANDS = ("status", "outbox list", "emcon set open")


def add_history(home: Home) -> None:
    with home.write() as tx:
        for number in range(HISTORY):
            details = {"run": 0, "tier": "secret", "epsilon": 1.0}
            identity = tx.fact("hub_id"), "update", os.urandom(16)
            outbox.add(tx, time.time(), *identity, b"", details, 0, number + 1)
            (row,) = outbox.pending(tx)
            outbox.settle(tx, time.time(), row, outbox.State.COUNTED, "it went into version 1")


def family(pid: int) -> Iterator[int]:
    yield pid
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in listing.read_text().split():
            yield from family(int(child))


def resident_megabytes(pids) -> float:
    pages = 0
    for pid in pids:
        with suppress(FileNotFoundError):
            pages += int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGESIZE") / 1e6


def seconds(words: list) -> float:
    began = time.perf_counter()
    subprocess.run(words, check=True, capture_output=True)
    return time.perf_counter() - began


def main() -> None:
    os.environ.update(NO_OUTSIDE_REQUESTS)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Installed programs are compiled.
    programs = Path(sys.executable).parent
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["FLWR_HOME"] = str(folder / "flwr")
        bench = Bench(folder / "fleet", real_time=True)
        agent = bench.agent()
        add_history(agent)
        with ExitStack() as running:
            daemon = Process(agent)
            running.callback(daemon.stop)
            listening(daemon)
            starter = Federation(folder, running).join(bench.hub, "node")
            time.sleep(IDLE_SECONDS)
            ours = resident_megabytes(family(daemon.pid))
            # The first of that family is our own command, which only starts the SuperNode.
            theirs = resident_megabytes(list(family(starter.pid))[1:])
        print(f"idle: {ours:.0f} MB, SuperNode {theirs:.0f} MB, {theirs / ours:.1f} times less")

        ours = [programs / "edge-agent", "--home", agent.paths.folder]
        timed = {"flwr --help": [programs / "flwr", "--help"]}
        timed |= {command: [*ours, *command.split()] for command in COMMANDS}
        turns = [[seconds(words) for words in timed.values()] for _ in range(TURNS)]
        found = [median(column) for column in zip(*turns, strict=True)]
        for command, taken in zip(timed, found, strict=True):
            print(f"{command}: {taken:.2f} s, {found[0] / taken:.1f} times as fast as Flower's")


if __name__ == "__main__":
    main()
