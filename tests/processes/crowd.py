"""Many light agents in one process, calling a real hub daemon on loopback.

Each has its own keys, grant, socket and link, and sends real bundles. It keeps no store and does
no training: its update is noise of the planned size.
"""

import heapq
import math
import random
import resource
import selectors
import time

import numpy as np

from edge_agent import rates
from edge_agent.codec import uplink
from edge_agent.codec.lattice import Point
from edge_agent.codec.layout import Layout
from edge_agent.demo.radio import LOOPBACK
from edge_agent.node import enrolment, messages, versions
from edge_agent.node.messages import SHORT_HASH_BYTES, Manifest, Opening, Period, Schedule, Update
from edge_agent.settings import resolve
from edge_agent.tiers import Tier
from scheduler.units import DAY, HOUR
from tests.transport.rig import Node
from transport import bundle
from transport.identity import PublicIdentity
from transport.link import Contact
from transport.udp import Port


class LightAgent(Node):
    def __init__(self, number, folder):
        self.number, self.name = number, f"agent-{number:04}"
        self.port = Port((LOOPBACK, 0))
        super().__init__(None, folder / self.name, random.Random(number), answers=False)
        self.request = folder / f"{self.name}.request"
        self.request.write_bytes(enrolment.make_request(self.identity, self.name))
        self.models = []
        self.due = math.inf
        self._schedules = 0

    def join(self):
        grant = enrolment.read_grant(self.request.with_suffix(".grant"), self.identity)[1]
        self.grant, self.hub = grant, PublicIdentity.from_bytes(grant.hub)
        self.members[self.hub.node_id] = self.hub

    def announce(self):
        """A daily window that opens soon enough for a round to wait for it."""
        self._schedules += 1
        daily = Period(time.time() // 60 * 60 + 2 * HOUR + self.number % 300 * 60, 1200, DAY)
        self._post(Schedule(self._schedules, [Opening(daily, 9600, None, None, None)], []))

    def contribute(self):
        settings, base = resolve({}, self.grant.policy.settings, "the grant"), self.grant.manifest
        count = Layout.from_wire(self.grant.layout).parameters
        noise = rates.planned_noise(settings, count)
        change = np.random.default_rng(self.number).standard_normal(count, np.float32) * noise
        # A part that all agents share, or their mean would be too small to move the model.
        change += np.random.default_rng(0).standard_normal(len(change), np.float32) * (noise / 2)
        multiple = uplink.step_multiple(settings.codec.uplink_step, len(change), carried=0)
        rounded = uplink.quantise(change, noise, multiple, math.inf)
        named = 1, b"", base.number, base.digest[:SHORT_HASH_BYTES]
        self._post(Update(*named, Tier.UNCLASSIFIED, 1.0, 1000, 59, rounded.step, rounded.payload))

    def checked_version(self):
        """The newest version that came, once it has been rebuilt and its signature checked."""
        point = Point.from_snapshot(Layout.from_wire(self.grant.layout), self.grant.snapshot)
        points = {self.grant.manifest.number: point}
        for model in self.models:
            point = points[model.number] = points[model.start].moved_by(model.payload)
            signed = Manifest(model.number, point.digest(), model.parent, model.signature)
            versions.verify(self.hub, signed)
        return max(points)

    def deliver(self, peer_id, bundle_id, data):
        self.received.add(bundle_id)
        message = messages.decode_kind(*bundle.unseal(self.identity.opener, self.hub, data))
        if isinstance(message, messages.Model):
            self.models.append(message)

    def transmit(self):
        def send(peer_id, datagram, address):
            self.port.send(datagram, address)
            return True

        self.due = self.link.transmit(time.monotonic(), send) or math.inf

    def _post(self, message):
        kind, body = messages.kind_of(message), messages.encode(message)
        data = bundle.seal(self.identity, self.hub, kind, body)
        self.outbox[bundle.bundle_id(data)] = data
        self.wake()


class Crowd:
    def __init__(self, size, folder):
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self.agents = [LightAgent(number, folder) for number in range(size)]
        self._timers = []
        self._selector = selectors.DefaultSelector()
        for agent in self.agents:
            self._selector.register(agent.port, selectors.EVENT_READ, agent)

    def call(self, agent, hub_port, rate_bps):
        """Open a window, which stays open."""
        contact = Contact((LOOPBACK, hub_port), rate_bps, math.inf)
        agent.link.open(agent.hub.node_id, contact, time.monotonic())
        self.transmit(agent)

    def transmit(self, agent):
        planned = agent.due
        agent.transmit()
        if agent.due != planned:
            heapq.heappush(self._timers, (agent.due, agent.number))

    def run(self, until, seconds=300):
        """`seconds` is a bound on a hang."""
        deadline = time.monotonic() + seconds
        while not until():
            assert time.monotonic() < deadline, "it never happened"
            self._turn()

    def close(self):
        self._selector.close()
        for agent in self.agents:
            agent.port.close()

    def _turn(self):
        now = time.monotonic()
        due = min(now + 0.02, self._timers[0][0] if self._timers else math.inf)
        for key, _ in self._selector.select(max(0.002, due - now)):
            for datagram, address in key.data.port.receive():
                key.data.link.receive(datagram, address, time.monotonic())
            self.transmit(key.data)
        while self._timers and self._timers[0][0] <= now:
            due, number = heapq.heappop(self._timers)
            if (agent := self.agents[number]).due == due:
                agent.due = None
                self.transmit(agent)
