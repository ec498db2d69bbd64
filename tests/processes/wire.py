"""A veth pair from this network namespace, the far end, to a new one for the vehicle."""

import os
import select
import socket
import struct
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support import wait_for

FAR, NEAR, NEAR_V6 = "192.0.2.1", "192.0.2.2", "2001:db8::2"
CONFIGS = Path(__file__).parents[2] / "configs"
KERNEL_KINDS = {"arp", "icmp", "icmp6"}

_NEAR_MAC = "02:00:00:00:00:02"
# The static neighbour entry is the one that docs/install.md asks of the last router.
_LAY = f"""
ip netns add vehicle
ip link add far0 type veth peer name radio0 address {_NEAR_MAC} netns vehicle
ip address add {FAR}/24 dev far0
ip address add 2001:db8::1/64 dev far0 nodad
ip link set far0 up
ip -n vehicle address add {NEAR}/24 dev radio0
ip -n vehicle address add {NEAR_V6}/64 dev radio0 nodad
ip -n vehicle link set radio0 up
ip neigh replace {NEAR} lladdr {_NEAR_MAC} dev far0
"""
_SOL_PACKET, _PACKET_STATISTICS = 263, 6
_CLOSED_PORT = 9


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


@contextmanager
def on_the_vehicle():
    """Processes started inside are in the vehicle's namespace."""
    with Path("/proc/thread-self/ns/net").open() as far, Path("/run/netns/vehicle").open() as near:
        os.setns(near, os.CLONE_NEWNET)
        try:
            yield
        finally:
            os.setns(far, os.CLONE_NEWNET)


class Wire:
    """Captures every frame at the far end, and serves names there."""

    def __init__(self, cleanup):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "not a private namespace"
        shell(_LAY)
        cleanup.callback(shell, "ip link delete far0; ip netns delete vehicle")
        self._tap = cleanup.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW))
        self._tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
        self._tap.bind(("far0", socket.ETH_P_ALL))
        self._names = cleanup.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        self._names.bind((FAR, 53))
        self._up, self._down = Counter(), Counter()
        self.udp_bytes_up = 0

        self._lock, done = threading.Lock(), threading.Event()
        thread = threading.Thread(target=self._serve, args=(done,))
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(done.set)

    def seen(self):
        """Frames so far by kind: from the vehicle, and towards it."""
        self._drain()
        missed = struct.unpack("II", self._tap.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))[1]
        assert not missed
        with self._lock:
            return self._up.copy(), self._down.copy()

    def provoke_kernel(self):
        """What any kernel answers: a closed port, and a call for each of its addresses."""
        shell("ip -6 neigh flush dev far0")
        for family, host in (socket.AF_INET, NEAR), (socket.AF_INET6, NEAR_V6):
            with socket.socket(family, socket.SOCK_DGRAM) as caller:
                caller.sendto(b"anyone?", (host, _CLOSED_PORT))
        own = self._tap.getsockname()[4]
        request = struct.pack("!HHBBH", 1, socket.ETHERTYPE_IP, 6, 4, 1)
        request += own + socket.inet_aton(FAR) + bytes(6) + socket.inet_aton(NEAR)
        self._tap.send(b"\xff" * 6 + own + socket.ETHERTYPE_ARP.to_bytes(2) + request)

    def _serve(self, done):
        while not done.is_set():
            if self._names in select.select([self._tap, self._names], [], [], 0.1)[0]:
                query, asker = self._names.recvfrom(512)
                self._names.sendto(_answer(query), asker)
            self._drain()

    def _drain(self):
        with self._lock, suppress(BlockingIOError):
            while True:
                frame, (_, _, direction, *_) = self._tap.recvfrom(2048, socket.MSG_DONTWAIT)
                counts = self._down if direction == socket.PACKET_OUTGOING else self._up
                counts[kind := _kind(frame)] += 1
                if counts is self._up and kind == "udp":
                    self.udp_bytes_up += len(frame)


def _kind(frame):
    match int.from_bytes(frame[12:14]):
        case socket.ETHERTYPE_ARP:
            return "arp"
        case socket.ETHERTYPE_IP if frame[23] == socket.IPPROTO_UDP:
            return "dns" if int.from_bytes(frame[36:38]) == 53 else "udp"
        case socket.ETHERTYPE_IP if frame[23] == socket.IPPROTO_ICMP:
            return "icmp"
        # Multicast listener reports have a hop-by-hop header first.
        case socket.ETHERTYPE_IPV6 if frame[54 if frame[20] == 0 else 20] == socket.IPPROTO_ICMPV6:
            return "icmp6"
    return "other"


def _answer(query):
    """Every name is the far end."""
    question = query[12 : query.index(0, 12) + 5]
    head = query[:2] + struct.pack("!5H", 0x8180, 1, 1, 0, 0)
    return head + question + struct.pack("!3HIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(FAR)


def install_firewall(folder, cleanup):
    """As install.sh and the units do, but for the paths. Returns the value for emcon.command."""
    script, socket_path = folder / "edge-agent-firewall", Path("/run/edge-agent-emcon.socket")
    shipped = (CONFIGS / script.name).read_text()
    script.write_text(shipped.replace("/opt/edge-agent/current/bin/python", sys.executable))
    script.chmod(0o755)
    (CONFIGS / "edge-agent-silent.nft").copy_into(folder)
    (folder / "radios").write_text("radio0\n")
    service = "env", f"CONFIGURATION_DIRECTORY={folder}", script
    with on_the_vehicle():
        subprocess.run([*service, "apply"], check=True)
        unit = "systemd-socket-activate", "--accept", "--inetd", "--listen", socket_path
        listener = subprocess.Popen([*unit, *service, "serve"], stderr=subprocess.DEVNULL)
    cleanup.callback(shell, f"rm -r {socket_path} /run/edge-agent-firewall")
    cleanup.callback(listener.wait)
    cleanup.callback(listener.terminate)
    wait_for(socket_path.exists)
    return str(script)
