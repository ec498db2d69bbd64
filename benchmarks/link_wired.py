"""Move a large update between two real daemons on loopback: `python benchmarks/link_wired.py`.

The time runs from the agent's window opening to the receipt, so it takes in the gate, the shelf,
opening the bundle and the hub's commit, all with syncing on.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from link_tables import MEGABYTE, Row, Tables, parser_for

from edge_agent.demo.cast import Process
from edge_agent.node import mail, windows
from edge_agent.node.home import Home
from edge_agent.node.messages import SHORT_HASH_BYTES, Update
from edge_agent.steering import change_setting, set_paused
from edge_agent.tiers import Tier
from scheduler.windows import Always, Radio
from store import models, outbox, schema
from tests.support import Bench, rows, wait_for

PLANNED_RATES = [100e6, 1e9]


def cpu_seconds(daemon: Process) -> float:
    fields = Path(f"/proc/{daemon.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def started(home: Home, cleanup: ExitStack) -> Process:
    daemon = Process(home)
    cleanup.callback(daemon.stop)
    daemon.start()
    wait_for(lambda: daemon.check() or home.paths.ring(peek=True))
    return daemon


def queue_update(bench: Bench, agent: Home, size: int) -> None:
    """Its payload is random. The hub buffers it, and would decode it only on closing the round."""
    with bench.hub.read() as tx:
        base = models.newest(tx).digest[:SHORT_HASH_BYTES]
    update = Update(1, b"", 0, base, Tier.UNCLASSIFIED, 1.0, 100, 1, 1.0, os.urandom(size))
    with agent.write() as tx:
        mail.queue(agent, tx, tx.get(schema.peers), update, base_version=0, sequence=1)


def transfer(size: int, rate_bps: float) -> tuple[float, float, float]:
    """Seconds on the clock, and of the agent's and the hub's CPU."""
    with ExitStack() as cleanup:
        bench = Bench(Path(cleanup.enter_context(tempfile.TemporaryDirectory())), real_time=True)
        # With a second member, the round stays open and no worker starts.
        agent, _ = bench.agent("sender"), bench.agent("absent")
        hub_daemon = started(bench.hub, cleanup)
        with bench.hub.read() as tx:
            change_setting(agent, "link.hub", f"127.0.0.1:{tx.fact('port')}")
        change_setting(agent, "link.listen", "127.0.0.1:0")
        set_paused(agent, True)
        queue_update(bench, agent, size)
        daemons = started(agent, cleanup), hub_daemon

        def usage() -> list[float]:
            return [time.monotonic(), *map(cpu_seconds, daemons)]

        before = usage()
        with agent.write() as tx:
            windows.add(tx, [(Always(), Radio(rate_bps))])
        agent.paths.ring()
        wait_for(lambda: not rows(agent, "outbox", kind="update", state=outbox.State.WAITING))
        seconds, agent_cpu, hub_cpu = (b - a for a, b in zip(before, usage(), strict=True))
        if [update.state for update in rows(bench.hub, "updates")] != ["buffered"]:
            raise SystemExit("the hub did not take the update")
        return seconds, agent_cpu, hub_cpu


def speeds(size: int, runs: int) -> Iterator[Row]:
    for rate in PLANNED_RATES:
        times = zip(*(transfer(size, rate) for _ in range(runs)), strict=True)
        yield [f"{rate / 1e6:g} Mbit/s", *(8 * size / 1e6 / statistics.median(t) for t in times)]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--megabytes", type=int, default=50)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    heads = ["Window's rate", "Mbit/s", "Mbit an agent's CPU-second", "Mbit a hub's CPU-second"]
    title = f"{options.megabytes} MB between two daemons, median of {options.runs}"
    Tables(options.json).add(
        "wired", title, heads, speeds(options.megabytes * MEGABYTE, options.runs)
    )


if __name__ == "__main__":
    main()
