"""One-way delivery, to an agent that sends nothing."""

import pytest

from tests.transport.rig import Rig
from transport.emulation import Quality
from transport.link import airtime_bytes


def push_once(rig, loss):
    before = rig.hub.calls["pushed"]
    rig.push(loss)
    assert rig.run(3000, lambda: rig.hub.calls["pushed"] > before)
    rig.run(10)
    rig.hub.link.close(rig.agent.id)


@pytest.mark.parametrize(("size", "trials"), [(200, 40), (4000, 40), (100_000, 5), (1_500_000, 1)])
def test_a_push_outlasts_the_planned_loss(tmp_path, size, trials):
    rig = Rig(tmp_path, Quality(256_000, 0.7, 0.3))
    models = []
    for _ in range(trials):
        rig.hub.outbox.clear()
        models.append(rig.hub.queue(size))
        push_once(rig, 0.3)
    assert rig.agent.inbox == models
    assert rig.agent.sent == []
    assert rig.hub.bytes_sent == pytest.approx(trials * airtime_bytes(size, 256_000, 0.3), rel=0.01)


def test_blocks_take_turns_so_a_long_fade_is_survived(tmp_path):
    rig = Rig(tmp_path, Quality(256_000, 0.7))
    model = rig.hub.queue(500_000)
    rig.loses = lambda node, datagram: 5 < rig.now < 10
    push_once(rig, 0.2)
    assert rig.agent.inbox == [model]


@pytest.mark.parametrize("restart", [False, True])
def test_pushes_add_up(tmp_path, restart):
    rig = Rig(tmp_path, Quality(256_000, 0.7))
    model = rig.hub.queue(32 * 1152)
    # Every push loses the same half, so sending the same symbols twice would never do.
    rig.loses = lambda node, datagram: len(node.sent) % 2 == 0
    push_once(rig, 0.0)
    assert rig.agent.inbox == []
    if restart:
        rig.agent.restart()
        rig.hub.restart()
    push_once(rig, 0.0)
    assert rig.agent.inbox == [model]


def test_a_push_goes_on_where_the_last_window_ended(tmp_path):
    rig = Rig(tmp_path, Quality(9600, 1.5, 0.3))
    model = rig.hub.queue(50_000)
    while not rig.hub.calls["pushed"]:
        rig.push(0.3, seconds=20)
        rig.run(100)
        rig.hub.restart()
        assert rig.now <= 600
    assert rig.agent.inbox == [model]
    assert rig.hub.bytes_sent <= 1.01 * airtime_bytes(50_000, 9600, 0.3)


def test_a_receiver_that_restarts_hears_the_rest_of_a_long_push(tmp_path):
    rig = Rig(tmp_path, Quality(9600, 1.5))
    model = rig.hub.queue(60_000)
    rig.push(0.3)
    rig.run(25)
    rig.agent.restart()
    rig.run(200)
    assert rig.agent.inbox == [model]
    assert rig.hub.calls["pushed"] == 1
    assert rig.agent.addresses_heard == [rig.hub.address] * 2


def test_a_silent_agent_acknowledges_later_without_the_model_being_sent_again(tmp_path):
    rig = Rig(tmp_path, Quality(9600, 1.5, 0.1))
    model = rig.hub.queue(20_000)
    push_once(rig, 0.3)
    assert rig.agent.inbox == [model]
    pushed = rig.hub.bytes_sent
    rig.agent.restart()
    rig.hub.restart()
    rig.call()
    assert rig.drain(60)
    assert rig.hub.bytes_sent - pushed < 400


def test_a_push_that_fell_short_is_finished_in_the_next_window(tmp_path):
    rig = Rig(tmp_path, Quality(64_000, 0.5, 0.3))
    model = rig.hub.queue(300_000)
    push_once(rig, 0.0)
    pushed = rig.hub.bytes_sent
    rig.set_quality(Quality(64_000, 0.5))
    rig.call()
    assert rig.drain(60)
    assert rig.agent.inbox == [model]
    assert rig.hub.bytes_sent - pushed < 0.4 * 300_000


def test_a_push_reaches_an_agent_that_fell_silent_during_its_lease(tmp_path):
    rig = Rig(tmp_path, Quality(64_000, 0.5))
    rig.call()
    rig.run(5)
    rig.agent.gate_open = False
    model = rig.hub.queue(200_000)
    rig.push(0.1, 95)
    rig.run(60)
    assert rig.agent.inbox == [model]


def test_loss_beyond_the_code_is_met_by_repeating(tmp_path):
    rig = Rig(tmp_path, Quality(1e6, 0.1, 0.85))
    model = rig.hub.queue(60_000)
    push_once(rig, 0.85)
    assert rig.agent.inbox == [model]
