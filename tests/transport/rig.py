"""Two real links, an agent and a hub, joined by an emulated channel on virtual time."""

import heapq
import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from transport.bundle import bundle_id
from transport.emulation import Channel, Quality
from transport.identity import Identity
from transport.link import IP_UDP_HEADER_BYTES, Address, Contact, Link, Waiting
from transport.shelf import Shelf

FAULTS = (
    "window ends",
    "cut",
    "sender stopped",
    "sender killed",
    "receiver stopped",
    "receiver killed",
)
CUT_SECONDS = 60
RESTART_SECONDS = 1


@dataclass(frozen=True)
class Sent:
    at: float
    datagram: bytes
    address: Address

    @property
    def size(self):
        return len(self.datagram) + IP_UDP_HEADER_BYTES


class Node:
    """A link, and a post in memory that survives the link's restarts."""

    def __init__(self, address, folder, rng, *, answers):
        self.address = address
        self.folder = folder
        self.rng = rng
        self.answers = answers
        self.identity = Identity.generate(rng.randbytes)
        self.id = self.identity.public.node_id
        self.members = {}
        self.outbox = {}
        self.inbox = []
        self.received = set()
        self.state = {}
        self.calls = Counter()
        self.addresses = {}
        self.addresses_heard = []
        self.sent = []
        self.gate_open = True
        self.running = True
        self.restart()

    def restart(self):
        """As after kill -9: nothing is flushed."""
        shelf = Shelf(self.folder, durable=False)
        self.link = Link(
            self.identity,
            self,
            shelf,
            answers=lambda _: self.answers,
            random_bytes=self.rng.randbytes,
        )

    def queue(self, size):
        data = self.rng.randbytes(size)
        self.outbox[bundle_id(data)] = data
        self.wake()
        return data

    def wake(self):
        for peer_id in self.members:
            self.link.wake(peer_id)

    @property
    def bytes_sent(self):
        return sum(sent.size for sent in self.sent)

    def peer(self, node_id):
        return self.members.get(node_id)

    def next_bundle(self, peer_id):
        return next((Waiting(key, len(data)) for key, data in self.outbox.items()), None)

    def read(self, bundle_id, offset, length):
        return self.outbox.get(bundle_id, b"")[offset : offset + length]

    def began(self, peer_id, bundle_id):
        self.calls["began"] += 1

    def acknowledged(self, peer_id, bundle_id):
        self.outbox.pop(bundle_id, None)

    def pushed(self, peer_id, bundle_id):
        self.calls["pushed"] += 1

    def has_received(self, peer_id, bundle_id):
        return bundle_id in self.received

    def deliver(self, peer_id, bundle_id, data):
        self.inbox.append(data)
        self.received.add(bundle_id)

    def heard(self, peer_id, address):
        self.addresses_heard.append(address)
        self.addresses[peer_id] = address

    def known_address(self, peer_id):
        return self.addresses.get(peer_id)

    def load_state(self, peer_id):
        return self.state.get(peer_id)

    def save_state(self, peer_id, state):
        self.calls["save_state"] += 1
        self.state[peer_id] = state


class Rig:
    def __init__(self, folder: Path, quality: Quality, seed: int = 0):
        self.rng = random.Random(seed)
        self.agent = Node(("agent", 1), folder / "agent", self.rng, answers=False)
        self.hub = Node(("hub", 1), folder / "hub", self.rng, answers=True)
        self.agent.members[self.hub.id] = self.hub.identity.public
        self.hub.members[self.agent.id] = self.agent.identity.public
        self.now = 0.0
        self.loses = lambda node, datagram: False
        self.bytes_cut = Counter()  # by sender: taken by `loses`, or by a node that is not running
        self._arrivals = []
        self._order = itertools.count()
        self.set_quality(quality)

    def set_quality(self, quality):
        self.quality = quality
        self._channels = {node: Channel(quality, self.rng) for node in (self.agent, self.hub)}

    def other(self, node):
        return self.hub if node is self.agent else self.agent

    def ends(self, direction):
        """The sender and the receiver."""
        return (self.agent, self.hub) if direction == "up" else (self.hub, self.agent)

    def call(self, seconds=math.inf, **terms):
        """Open a window at the agent."""
        self._open(self.agent, seconds, terms)

    def push(self, loss, seconds=math.inf, **terms):
        self._open(self.hub, seconds, {"one_way_loss": loss, **terms})

    def run(self, seconds, until=lambda: False):
        """Run for that long, or until the condition holds. Returns whether it held."""
        end = self.now + seconds
        due = dict.fromkeys((self.agent, self.hub), self.now)
        while not until():
            node = min(due, key=due.get)
            arrival = self._arrivals[0][0] if self._arrivals else math.inf
            self.now = min(due[node], arrival, end)
            if arrival == self.now:
                _, _, node, datagram, source = heapq.heappop(self._arrivals)
                if node.running:
                    node.link.receive(datagram, source, self.now)
                else:
                    self.bytes_cut[self.other(node)] += len(datagram) + IP_UDP_HEADER_BYTES
            elif due[node] > self.now:
                return False
            due[node] = self._transmit(node)
        return True

    def drain(self, seconds):
        """Run until both outboxes are empty. Returns whether they are."""
        return self.run(seconds, lambda: not self.agent.outbox and not self.hub.outbox)

    def call_and_suffer(self, fault, direction, after):
        """Open a window, meet one of FAULTS that long after, and leave the way clear again."""
        self.call(after if fault == "window ends" else math.inf)
        self.run(after)
        if fault == "window ends":
            self.run(CUT_SECONDS)
            self.call()
        elif fault == "cut":
            self.loses = lambda node, datagram: True
            self.run(CUT_SECONDS)
            self.loses = lambda node, datagram: False
        else:
            node = self.ends(direction)[fault.startswith("receiver")]
            if fault.endswith("stopped"):
                node.link.flush()
            node.running = False
            self.run(RESTART_SECONDS)
            node.running = True
            node.restart()
            if node is self.agent:
                self.call()

    def _open(self, node, seconds, terms):
        peer = self.other(node)
        planned = {"rate_bps": self.quality.rate_bps, "round_trip": self.quality.round_trip}
        contact = Contact(peer.address, ends_at=self.now + seconds, **planned | terms)
        node.link.open(peer.id, contact, self.now)

    def _transmit(self, node):
        def send(peer_id, datagram, address):
            if not node.gate_open:
                return False
            node.sent.append(Sent(self.now, datagram, address))
            peer = self.other(node)
            arrivals = self._channels[node].carry(len(datagram), self.now)
            if self.loses(node, datagram):
                self.bytes_cut[node] += node.sent[-1].size
            elif address == peer.address:
                for at in arrivals:
                    entry = at, next(self._order), peer, datagram, node.address
                    heapq.heappush(self._arrivals, entry)
            return True

        if not node.running:
            return math.inf
        node.calls["transmit"] += 1
        due = node.link.transmit(self.now, send)
        assert due is None or due > self.now, "the link would spin"
        return math.inf if due is None else due
