from contextlib import closing

import pytest

from edge_agent.demo.radio import LOOPBACK
from edge_agent.hub import enrol, intake
from edge_agent.node.node import Node
from edge_agent.roles import role_of
from store.errors import StoreError
from tests.processes.crowd import Crowd
from tests.support import Bench, rows
from transport.udp import Port


@pytest.mark.parametrize("fault", [StoreError, OSError])
def test_no_receipt_leaves_for_a_crowd_whose_commit_failed(tmp_path, monkeypatch, fault):
    hub, take, taken = Bench(tmp_path, real_time=True).hub, intake.take_update, []

    def fail_the_fifth(*arguments):
        take(*arguments)
        taken.append(None)
        if len(taken) == 5:
            raise fault("the disk is full")

    monkeypatch.setattr(intake, "take_update", fail_the_fifth)
    with closing(Crowd(6, tmp_path)) as crowd, closing(Port((LOOPBACK, 0))) as port:
        enrol.enrol(hub, [agent.request for agent in crowd.agents], tmp_path)
        node = Node(hub, role_of(hub), port.send, port.look_up)
        for agent in crowd.agents:
            agent.join()
            agent.contribute()
            crowd.call(agent, port.number, 256_000)
        with pytest.raises(StoreError):
            node.receive_all(list(port.receive()))
        assert not rows(hub, "updates")

        def serve():
            node.advance()
            node.receive_all(list(port.receive()))
            return not any(agent.outbox for agent in crowd.agents)

        crowd.run(until=serve)
    assert len(rows(hub, "updates")) == 6
