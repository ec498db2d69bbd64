"""Measure the link on emulated channels: `python benchmarks/link.py [--seeds N]`.

Two real links run on virtual time, so every figure but the last is the same on any machine.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

from tests.transport.rig import Rig
from transport.emulation import Quality
from transport.link import airtime_bytes

LINKS = [(2400, 2.0), (9600, 1.5), (64_000, 2.0), (256_000, 0.7), (2_000_000, 2.0)]
LOSSES = [(0.0, 1), (0.02, 1), (0.1, 1), (0.2, 1), (0.1, 4), (0.2, 4)]
TRANSFER_SECONDS = 60
MEGABYTE = 1_000_000
PATIENCE_SECONDS = 36_000


@contextmanager
def joined(quality: Quality, seed: int) -> Iterator[Rig]:
    with tempfile.TemporaryDirectory() as folder:
        yield Rig(Path(folder), quality, seed)


def finish(rig: Rig) -> None:
    if not rig.drain(PATIENCE_SECONDS):
        raise SystemExit(f"a transfer did not finish on {rig.quality}")


def table(title: str, heads: list[str], rows: Iterator[list[str]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(heads)} |\n|{'---|' * len(heads)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def link_name(rate_bps: float, round_trip: float) -> str:
    return f"{rate_bps / 1000:g} kbit/s, {round_trip:g} s"


def delivery_seconds(quality: Quality, seed: int) -> float:
    """From the window's opening to the hub's commit, for a minute's worth of usable capacity."""
    with joined(quality, seed) as rig:
        rig.agent.queue(int(TRANSFER_SECONDS * quality.rate_bps / 8 * (1 - quality.loss)))
        rig.call()
        rig.run(PATIENCE_SECONDS, lambda: rig.hub.inbox)
        return rig.now


def goodput(seeds: int) -> Iterator[list[str]]:
    for rate, round_trip in LINKS:
        # A fast link sends enough datagrams for a few runs to settle the mean.
        runs = range(max(2, min(seeds, seeds * 20_000 // rate)))
        row = [link_name(rate, round_trip)]
        for loss, burst in LOSSES:
            quality = Quality(rate, round_trip, loss, burst)
            seconds = fmean(delivery_seconds(quality, seed) for seed in runs)
            row.append(f"{100 * TRANSFER_SECONDS / seconds:.0f}")
        yield row


def bytes_on_air(size: int, loss: float, seed: int) -> int:
    with joined(Quality(9600, 1.5, loss), seed) as rig:
        rig.agent.queue(size)
        rig.call()
        finish(rig)
        return rig.agent.bytes_sent + rig.hub.bytes_sent


def small_bundles(seeds: int) -> Iterator[list[str]]:
    for size in (200, 1000, 3000, 5000, 50_000):
        means = (fmean(bytes_on_air(size, loss, s) for s in range(seeds)) for loss in (0, 0.1))
        pushed = airtime_bytes(size, 9600, one_way_loss=0.3)
        yield [f"{value:,.0f}" for value in (size, *means, pushed)]


def bytes_to_send_a_megabyte(quality: Quality, fault: str | None) -> int:
    halfway = 4 * MEGABYTE / quality.rate_bps
    with joined(quality, 0) as rig:
        rig.agent.queue(MEGABYTE)
        rig.call(halfway if fault == "window ends" else math.inf)
        rig.run(halfway)
        if fault == "cut for 60 s":
            rig.loses = lambda node, datagram: True
            rig.run(60)
            rig.loses = lambda node, datagram: False
        elif fault == "receiver killed":
            rig.hub.restart()
        elif fault:
            if fault == "sender killed":
                rig.agent.restart()
            rig.run(60)
            rig.call()
        finish(rig)
        return rig.agent.bytes_sent


def resumption(faults: list[str]) -> Iterator[list[str]]:
    for link in [(9600, 1.5), (64_000, 0.7), (256_000, 0.7), (2_000_000, 2.0)]:
        unbroken = bytes_to_send_a_megabyte(Quality(*link), None)
        extra = (bytes_to_send_a_megabyte(Quality(*link), fault) - unbroken for fault in faults)
        yield [link_name(*link), *(f"{100 * value / MEGABYTE:z.1f}" for value in extra)]


def idle_cost() -> Iterator[list[str]]:
    for link in [(9600, 1.5), (256_000, 0.7)]:
        row = [link_name(*link)]
        for seconds in (1200, 86_400):
            with joined(Quality(*link), 0) as rig:
                rig.call(seconds)
                rig.run(seconds)
                sent = rig.agent.sent + rig.hub.sent
                row.append(f"{len(sent)} datagrams, {sum(each.size for each in sent):,} bytes")
        yield row


def wired() -> Iterator[list[str]]:
    size = 50 * MEGABYTE
    for loss in (0.0, 0.02):
        with joined(Quality(100e6, 0.002, loss), 0) as rig:
            rig.agent.queue(size)
            rig.call()
            began = time.process_time()
            finish(rig)
            cpu_seconds = time.process_time() - began
            yield [f"{loss:.0%}", *(f"{8 * size / 1e6 / s:.0f}" for s in (rig.now, cpu_seconds))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100, help="runs a cell on the slow links")
    seeds = parser.parse_args().seeds
    losses = [f"{loss:.0%}" + (f" in bursts of {n}" if n > 1 else "") for loss, n in LOSSES]
    table("Goodput, % of usable capacity", ["Link, round trip", *losses], goodput(seeds))
    heads = ["Bundle", "No loss", "10% loss", "One way, for 30% loss"]
    table("Bytes on the air at 9.6 kbit/s, both directions", heads, small_bundles(seeds))
    faults = ["window ends", "cut for 60 s", "sender killed", "receiver killed"]
    table("Sent again, % of a 1 MB bundle", ["Link, round trip", *faults], resumption(faults))
    table("An idle contact", ["Link, round trip", "20 minutes", "A day"], idle_cost())
    heads = ["Loss", "Goodput, Mbit/s", "Mbit a CPU-second, both ends and the emulation"]
    table("50 MB at 100 Mbit/s", heads, wired())


if __name__ == "__main__":
    main()
