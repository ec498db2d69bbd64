"""Measure the link on emulated channels: `python benchmarks/link.py [--seeds N] [--json FILE]`.

Two real links run on virtual time, so every figure is the same on any machine.
"""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

from link_tables import (
    LINKS,
    LOSS_HEADS,
    LOSSES,
    MEGABYTE,
    TRANSFER_SECONDS,
    Row,
    Tables,
    link_name,
    parser_for,
    usable_bytes,
)

from tests.transport.rig import FAULTS, Rig
from transport.emulation import Quality
from transport.link import airtime_bytes

PATIENCE_SECONDS = 36_000
FAULT_INSTANTS = (0.11, 0.23, 0.37, 0.5)  # how much of the bundle has arrived
TABLES = ("goodput", "small", "resuming", "idle")


@contextmanager
def joined(quality: Quality, seed: int) -> Iterator[Rig]:
    with tempfile.TemporaryDirectory() as folder:
        yield Rig(Path(folder), quality, seed)


def finish(rig: Rig) -> None:
    if not rig.drain(PATIENCE_SECONDS):
        raise SystemExit(f"a transfer did not finish on {rig.quality}")


def delivery_seconds(quality: Quality, seed: int) -> float:
    """From the window's opening to the hub's commit, for a minute's worth of usable capacity."""
    with joined(quality, seed) as rig:
        rig.agent.queue(int(usable_bytes(quality, TRANSFER_SECONDS)))
        rig.call()
        rig.run(PATIENCE_SECONDS, lambda: rig.hub.inbox)
        return rig.now


def goodput(seeds: int) -> Iterator[Row]:
    for rate, round_trip in LINKS:
        # A fast link sends enough datagrams for a few runs to settle the mean.
        runs = max(2, min(seeds, seeds * 12_800 // rate))
        row: Row = [link_name(rate, round_trip)]
        for loss, burst in LOSSES:
            quality = Quality(rate, round_trip, loss, burst)
            seconds = fmean(delivery_seconds(quality, seed) for seed in range(runs if loss else 1))
            row.append(100 * TRANSFER_SECONDS / seconds)
        yield row


def bytes_on_air(size: int, loss: float, seed: int) -> int:
    with joined(Quality(9600, 1.5, loss), seed) as rig:
        rig.agent.queue(size)
        rig.call()
        finish(rig)
        return rig.agent.bytes_sent + rig.hub.bytes_sent


def small_bundles(seeds: int) -> Iterator[Row]:
    for size in (200, 1000, 3000, 5000, 50_000):
        lossy = fmean(bytes_on_air(size, 0.1, seed) for seed in range(seeds))
        yield [size, bytes_on_air(size, 0, 0), lossy, airtime_bytes(size, 9600, one_way_loss=0.3)]


def interrupted(quality: Quality, direction: str, fault: str, share: float) -> tuple[int, int]:
    """The bytes that the sender of a megabyte puts on the air, and those that the fault takes."""
    with joined(quality, 0) as rig:
        sender, _ = rig.ends(direction)
        sender.queue(MEGABYTE)
        if fault:
            first_arrival = quality.round_trip / (2 if direction == "up" else 1)
            after = first_arrival + share * 8 * MEGABYTE / quality.rate_bps
            rig.call_and_suffer(fault, direction, after)
        else:
            rig.call(math.inf)
        finish(rig)
        return sender.bytes_sent, rig.bytes_cut[sender]


def resumption() -> Iterator[Row]:
    for link in [(9600, 1.5), (64_000, 0.7), (256_000, 0.7), (2_000_000, 2.0)]:
        quality = Quality(*link)
        unbroken = {way: interrupted(quality, way, "", 0)[0] for way in ("up", "down")}
        lost: Row = [link_name(*link), "lost"]
        repeated: Row = [link_name(*link), "other"]
        for fault in FAULTS:
            runs = [
                (sent - unbroken[way], cut)
                for way in unbroken
                for sent, cut in (interrupted(quality, way, fault, at) for at in FAULT_INSTANTS)
            ]
            lost.append(100 * fmean(cut for _, cut in runs) / MEGABYTE)
            repeated.append(100 * fmean(extra - cut for extra, cut in runs) / MEGABYTE)
        yield from (lost, repeated)


def idle_cost() -> Iterator[Row]:
    for link in [(9600, 1.5), (256_000, 0.7)]:
        row: Row = [link_name(*link)]
        for seconds in (1200, 86_400):
            with joined(Quality(*link), 0) as rig:
                rig.call(seconds)
                rig.run(seconds)
                row.append(rig.agent.bytes_sent + rig.hub.bytes_sent)
        yield row


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", type=int, default=200, help="runs a cell on the slow links")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES)
    options = parser.parse_args()
    tables, link = Tables(options.json), "Link, round trip"
    if "goodput" in options.only:
        title = "Goodput, % of usable capacity"
        tables.add("goodput", title, [link, *LOSS_HEADS], goodput(options.seeds))
    if "small" in options.only:
        title = "Bytes on the air at 9.6 kbit/s, both directions"
        heads = ["Bundle", "No loss", "10% loss", "One way, for 30% loss"]
        tables.add("small", title, heads, small_bundles(options.seeds))
    if "resuming" in options.only:
        title = "Extra bytes sent, % of a 1 MB bundle: lost to the fault, and for any other cause"
        tables.add("resuming", title, [link, "Bytes", *FAULTS], resumption(), decimals=1)
    if "idle" in options.only:
        tables.add("idle", "Bytes of an idle contact", [link, "20 minutes", "A day"], idle_cost())


if __name__ == "__main__":
    main()
