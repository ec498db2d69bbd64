"""The link beside Linux's TCP, in real time: `python benchmarks/link_tcp.py [--json FILE]`.

It enters a network namespace of its own, where every packet to a made-up address goes into a TUN
device. A forwarder passes it through `transport.emulation`, swaps its addresses and hands it back.
Each flow has its own address and so its own pair of channels, and all flows run side by side.

A flow carries a minute's worth of usable capacity, timed from its first packet to its last byte.
A TCP flow that is not done by the deadline is scored by what it has delivered.
"""

import fcntl
import heapq
import itertools
import math
import multiprocessing
import os
import random
import select
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from statistics import quantiles
from typing import NamedTuple

from link_tables import (
    LINKS,
    LOSS_HEADS,
    LOSSES,
    TRANSFER_SECONDS,
    Row,
    Tables,
    link_name,
    parser_for,
    usable_bytes,
)

from tests.transport.rig import Node
from transport.emulation import Channel, Quality
from transport.link import IP_UDP_HEADER_BYTES, Contact
from transport.udp import Port

OURS = "edge-agent"
DEADLINE_SECONDS = 100
START_SECONDS = 5  # flows start at random within this, so that their bursts of work do not meet
TOLERATED_LATENESS = 0.05
ISOLATED = ["unshare", "--map-root-user", "--net"]
HERE, FIRST_PORT, DEVICE = "198.18.0.1", 2000, "impaired"
TUNSETIFF, IFF_TUN_NO_PI = 0x400454CA, 0x1001


class Flow(NamedTuple):
    number: int
    protocol: str
    quality: Quality
    seed: int

    @property
    def host(self) -> str:
        return f"198.19.{self.number >> 8}.{self.number & 0xFF}"

    @property
    def port(self) -> int:
        return FIRST_PORT + self.number

    @property
    def size(self) -> int:
        return int(usable_bytes(self.quality, TRANSFER_SECONDS))


def open_device() -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", DEVICE.encode(), IFF_TUN_NO_PI))
    for words in (f"address add {HERE}/15 dev {DEVICE}", f"link set {DEVICE} txqueuelen 20000 up"):
        subprocess.run(["ip", *words.split()], check=True)
    return device


def forward(device: int, flows: list[Flow], done) -> float:
    """Returns how late the slowest hundredth of the packets were handed back, in seconds."""
    channels = {
        (socket.inet_aton(flow.host), up): Channel(flow.quality, random.Random(2 * flow.seed + up))
        for flow in flows
        for up in (False, True)
    }
    in_flight: list[tuple[float, bytes]] = []
    lateness = []
    while not done():
        wait = in_flight[0][0] - time.monotonic() if in_flight else 0.1
        select.select([device], [], [], min(max(wait, 0), 0.1))
        now = time.monotonic()
        with suppress(BlockingIOError):
            while packet := os.read(device, 2048):
                source, target = packet[12:16], packet[16:20]
                up = int.from_bytes(packet[22:24]) == FIRST_PORT + int.from_bytes(target[2:])
                if packet[0] == 0x45 and (channel := channels.get((target, up))):
                    # Checksums are sums, so the swap leaves them right.
                    turned = packet[:12] + target + source + packet[20:]
                    for arrival in channel.carry(len(packet) - IP_UDP_HEADER_BYTES, now):
                        heapq.heappush(in_flight, (arrival, turned))
        while in_flight and in_flight[0][0] <= now:
            arrival, packet = heapq.heappop(in_flight)
            lateness.append(now - arrival)
            os.write(device, packet)
    return quantiles(lateness, n=100)[-1]


def tcp_socket(protocol: str) -> socket.socket:
    end = socket.socket()
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, protocol.encode())
    return end


def over_tcp(flow: Flow) -> tuple[int, float]:
    """Bytes delivered in order, and seconds taken."""
    with socket.create_server((HERE, flow.port)) as server, tcp_socket(flow.protocol) as sender:
        sender.setblocking(False)
        unsent, received, reader = memoryview(bytes(flow.size)), 0, server
        began = time.monotonic()
        sender.connect_ex((flow.host, flow.port))
        while received < flow.size and (left := began + DEADLINE_SECONDS - time.monotonic()) > 0:
            readable, writable, _ = select.select([reader], [sender] if unsent else [], [], left)
            if writable:
                try:
                    unsent = unsent[sender.send(unsent) :]
                except TimeoutError, ConnectionError:
                    unsent = unsent[:0]
            if readable and reader is server:
                reader, _ = server.accept()
            elif readable:
                received += len(reader.recv(1 << 20))
        reader.close()
        return received, time.monotonic() - began


def over_link(flow: Flow) -> tuple[int, float]:
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Port((HERE, 0))) as near,
        closing(Port((HERE, flow.port))) as far,
    ):
        rng = random.Random(flow.seed)
        agent = Node(None, Path(folder, "agent"), rng, answers=False)
        hub = Node(None, Path(folder, "hub"), rng, answers=True)
        agent.members[hub.id], hub.members[agent.id] = hub.identity.public, agent.identity.public
        data, ends = agent.queue(flow.size), {near: agent.link, far: hub.link}
        began = time.monotonic()
        terms = flow.quality.rate_bps, math.inf, flow.quality.round_trip
        agent.link.open(hub.id, Contact((flow.host, flow.port), *terms), began)
        while not hub.inbox and (now := time.monotonic()) < began + 2 * DEADLINE_SECONDS:
            dues = [
                link.transmit(now, lambda _, *sent, port=port: port.send(*sent) or True)
                for port, link in ends.items()
            ]
            wait = min(filter(None, [*dues, now + 1])) - time.monotonic()
            for port in select.select(list(ends), [], [], max(wait, 0))[0]:
                for datagram, address in port.receive():
                    ends[port].receive(datagram, address, time.monotonic())
        return flow.size * (hub.inbox == [data]), time.monotonic() - began


def goodput(flows: list[Flow]) -> dict[str, float]:
    """Of one cell, by protocol, as a percentage of usable capacity."""

    def run(flow: Flow) -> tuple[int, float]:
        time.sleep(random.uniform(0, START_SECONDS))
        return over_link(flow) if flow.protocol == OURS else over_tcp(flow)

    with ThreadPoolExecutor(len(flows)) as threads:
        results = list(zip(flows, threads.map(run, flows), strict=True))
    shares = {}
    for protocol in {flow.protocol for flow in flows}:
        sizes, times = zip(*(r for flow, r in results if flow.protocol == protocol), strict=True)
        shares[protocol] = 100 * sum(sizes) / usable_bytes(flows[0].quality, sum(times))
    return shares


def available_protocols() -> list[str]:
    protocols = [OURS]
    for protocol in ("cubic", "bbr"):
        try:
            tcp_socket(protocol).close()
            protocols.append(protocol)
        except OSError as error:
            print(f"Skipped: this kernel does not offer TCP with {protocol} ({error.strerror})")
    return protocols


def compare(device: int, links: list[tuple[int, float]], runs: int, tables: Tables) -> None:
    protocols, numbers, cells = available_protocols(), itertools.count(1), {}
    for link, loss in itertools.product(links, LOSSES):
        seeds = range(max(1, min(runs, runs * 22_000 // link[0])) if loss[0] else 1)
        cells[link, loss] = [
            Flow(next(numbers), protocol, Quality(*link, *loss), seed)
            for protocol, seed in itertools.product(protocols, seeds)
        ]
    # The flows give way to the forwarder, whose timing they all depend on.
    with multiprocessing.get_context("fork").Pool(len(cells), os.nice, [10]) as pool:
        pending = pool.map_async(goodput, cells.values(), chunksize=1)
        late = forward(device, list(itertools.chain(*cells.values())), pending.ready)
        shares = dict(zip(cells, pending.get(), strict=True))
    rows: list[Row] = [
        [link_name(*link), protocol, *(shares[link, loss][protocol] for loss in LOSSES)]
        for link, protocol in itertools.product(links, protocols)
    ]
    title = f"Goodput, % of usable capacity (99% of packets forwarded within {late * 1000:.0f} ms)"
    tables.add("tcp", title, ["Link, round trip", "Protocol", *LOSS_HEADS], rows)
    if late > TOLERATED_LATENESS:
        raise SystemExit("the machine was too busy for these figures to hold; try fewer --rates")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--runs", type=int, default=12, help="flows a cell on the slow links")
    trips = dict(LINKS)
    parser.add_argument("--rates", type=int, nargs="+", choices=trips, default=list(trips))
    options = parser.parse_args()
    tables = Tables(options.json)
    if not os.environ.get("LINK_TCP_ISOLATED"):
        if not (shutil.which("unshare") and shutil.which("ip")):
            return tables.skip("tcp", "this needs the unshare and ip commands")
        if subprocess.run([*ISOLATED, "true"]).returncode:
            return tables.skip("tcp", "this user may not make network namespaces")
        command = [*ISOLATED, sys.executable, *sys.argv]
        os.execvpe(command[0], command, os.environ | {"LINK_TCP_ISOLATED": "1"})
    try:
        device = open_device()
    except (OSError, subprocess.CalledProcessError) as error:
        return tables.skip("tcp", f"no TUN device can be made ({error})")
    return compare(device, [(rate, trips[rate]) for rate in options.rates], options.runs, tables)


if __name__ == "__main__":
    main()
