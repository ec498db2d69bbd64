"""An agent's node and its hub's, joined with no loss or delay, on the clock that they share."""

import math
from collections import deque

from edge_agent.node import windows
from edge_agent.node.node import Node
from edge_agent.roles import role_of
from scheduler.windows import Always, Radio

HUB, AGENT = ("192.0.2.1", 4720), ("192.0.2.2", 4720)


def open_always(agent, datagram_bytes=None):
    radio = Radio(9600, datagram_bytes=datagram_bytes, hub="{}:{}".format(*HUB))
    with agent.write() as tx:
        windows.add(tx, [(Always(), radio)])


def call(agent, hub, seconds, cut_after=math.inf):
    """Returns the agent's datagrams. After `cut_after` of them, both ends stop."""
    clock, up, down, sent = agent.clock, deque(), deque(), []
    caller = Node(agent, role_of(agent), lambda datagram, _: up.append(datagram), str)
    callee = Node(hub, role_of(hub), lambda datagram, _: down.append(datagram), str)
    end = clock.uptime + seconds
    while clock.uptime < end and len(sent) < cut_after:
        wake_at = min(caller.advance(), callee.advance(), end)
        if not (up or down):
            clock.advance(max(wake_at - clock.uptime, 0.001))
        while up:
            sent.append(up.popleft())
            callee.receive(sent[-1], AGENT)
        while down:
            caller.receive(down.popleft(), HUB)
    caller.stop()
    callee.stop()
    return sent
