"""Transfers that outlive windows, cuts, restarts and a changing outbox."""

import math
import random

import pytest

from tests.transport.rig import FAULTS, Rig
from transport.bundle import bundle_id
from transport.emulation import Quality
from transport.link import airtime_bytes

SLOW = Quality(9600, 1.5)
FAST = Quality(256_000, 0.7)
MEGABYTE = 1_000_000


@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize("fault", ["window", "cut", "kill agent", "kill hub"])
def test_a_transfer_resumes(tmp_path, direction, fault):
    rig = Rig(tmp_path, FAST)
    sender, receiver = rig.ends(direction)
    data = sender.queue(MEGABYTE)
    rig.call(15 if fault == "window" else math.inf)
    rig.run(15)
    _, confirmed, size = sender.link.progress(receiver.id)
    assert 0.35 * size < confirmed < 0.5 * size
    if fault == "cut":
        rig.loses = lambda node, datagram: True
        rig.run(30)
        rig.loses = lambda node, datagram: False
    elif fault == "kill hub":
        rig.hub.restart()
    else:
        if fault == "kill agent":
            rig.agent.restart()
        rig.run(30)
        rig.call()
    assert rig.drain(60)
    assert receiver.inbox == [data]
    assert sender.link.progress(receiver.id) is None
    again = sender.bytes_sent - airtime_bytes(MEGABYTE, FAST.rate_bps)
    assert again < (0.002 if fault == "window" else 0.04) * MEGABYTE
    assert not list(receiver.folder.rglob("*.part"))


@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize("fault", FAULTS)
def test_only_what_a_fault_took_is_sent_again(tmp_path, direction, fault):
    def cost(folder, fault):
        rig = Rig(folder, Quality(2e6, 2.0))
        sender, receiver = rig.ends(direction)
        data = sender.queue(MEGABYTE)
        if fault:
            rig.call_and_suffer(fault, direction, after=2.5)
        else:
            rig.call()
        assert rig.drain(120)
        assert receiver.inbox == [data]
        return sender.bytes_sent - rig.bytes_cut[sender]

    assert cost(tmp_path / "broken", fault) < cost(tmp_path / "whole", None) + 0.005 * MEGABYTE


def test_a_large_bundle_is_read_from_the_store_in_few_pieces(tmp_path):
    rig = Rig(tmp_path, Quality(10e6, 0.01, 0.02))
    data = rig.agent.queue(5 * MEGABYTE)
    read, offsets = rig.agent.read, []
    rig.agent.read = lambda *span: offsets.append(span[1]) or read(*span)
    rig.call()
    assert rig.drain(10)
    assert rig.hub.inbox == [data]
    assert len(offsets) <= 32


def test_smaller_symbols_from_an_earlier_window_still_fill_the_link(tmp_path):
    rig = Rig(tmp_path, Quality(256_000, 2.0))
    rig.agent.queue(MEGABYTE)
    rig.call(4, datagram_bytes=660)
    rig.run(10)
    rig.call()
    rig.run(5)
    before = rig.agent.bytes_sent
    rig.run(10)
    assert rig.agent.sent[-1].size < 700
    assert rig.agent.bytes_sent - before > 0.98 * 10 * 32_000


@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize("quality", [Quality(2400, 0.5, 0.1), Quality(64_000, 0.6, 0.1)])
@pytest.mark.parametrize("restarts", [False, True])
def test_short_windows_add_up(tmp_path, direction, quality, restarts):
    rig = Rig(tmp_path, quality)
    sender, receiver = rig.ends(direction)
    data = sender.queue(int(quality.rate_bps))  # eight seconds of air
    for _ in range(60 if quality.rate_bps < 9600 else 25 if restarts else 10):
        rig.call(2.5)
        rig.run(10)
        for node in (rig.agent, rig.hub) if restarts else ():
            node.link.flush()
            node.restart()
    assert receiver.inbox == [data]
    assert not sender.outbox


def test_a_transfer_goes_on_over_a_radio_with_smaller_datagrams(tmp_path):
    rig = Rig(tmp_path, Quality(64_000, 0.3))
    data = rig.agent.queue(100_000)
    rig.call(10)
    rig.run(20)
    first = len(rig.agent.sent)
    rig.call(datagram_bytes=300)
    assert rig.drain(60)
    assert rig.hub.inbox == [data]
    assert sum(len(sent.datagram) for sent in rig.agent.sent[first:]) < 35_000


@pytest.mark.parametrize("size", [100, 5000])
def test_a_lost_receipt_is_repeated_even_after_a_restart(tmp_path, size):
    rig = Rig(tmp_path, SLOW)
    data = rig.agent.queue(size)
    rig.loses = lambda node, datagram: node is rig.hub
    rig.call()
    rig.run(20)
    assert rig.hub.inbox == [data]
    assert rig.agent.outbox
    rig.hub.restart()
    rig.loses = lambda node, datagram: False
    assert rig.drain(60)
    assert rig.hub.inbox == [data]


def test_no_receipt_is_sent_until_the_bundle_is_committed(tmp_path):
    def fail(*_):
        raise OSError("no space left on device")

    rig = Rig(tmp_path, FAST)
    data = rig.agent.queue(50_000)
    rig.hub.deliver = fail
    rig.call()
    assert not rig.drain(60)
    del rig.hub.deliver
    assert rig.drain(60)
    assert rig.hub.inbox == [data]
    assert rig.agent.bytes_sent < 60_000


@pytest.mark.parametrize("damage", ["remove folder", "overwrite", "truncate and restart"])
def test_a_damaged_shelf_costs_only_time(tmp_path, damage):
    rig = Rig(tmp_path, FAST)
    data = rig.agent.queue(150_000)
    rig.call()
    rig.run(3)
    (path,) = rig.hub.folder.rglob("*.part")
    if damage == "remove folder":
        path.unlink()
        path.parent.rmdir()
    elif damage == "overwrite":
        path.write_bytes(bytes(path.stat().st_size))
    else:
        path.write_bytes(path.read_bytes()[:10_000])
        rig.hub.restart()
    assert rig.drain(120)
    assert rig.hub.inbox == [data]


def test_a_held_bundle_makes_way_and_resumes_when_released(tmp_path):
    rig = Rig(tmp_path, FAST)
    large = rig.agent.queue(300_000)
    rig.call()
    rig.run(5)
    rig.agent.outbox.clear()
    small = rig.agent.queue(1000)
    rig.run(30)
    assert rig.hub.inbox == [small]
    rig.agent.outbox[bundle_id(large)] = large
    rig.agent.wake()
    assert rig.drain(30)
    assert rig.hub.inbox == [small, large]
    assert rig.agent.bytes_sent < 1.06 * 301_000


def test_a_bundle_that_vanishes_unannounced_is_given_up(tmp_path):
    rig = Rig(tmp_path, FAST)
    dropped = rig.agent.queue(300_000)
    kept = rig.agent.queue(1000)
    rig.call()
    rig.run(1)
    del rig.agent.outbox[bundle_id(dropped)]
    assert rig.drain(10)
    assert rig.hub.inbox == [kept]


def suffer_faults(rig, rng):
    for _ in range(25):
        node = rng.choice([rig.agent, rig.hub])
        match rng.randrange(7):
            case 0:
                node.restart()
            case 1:
                node.gate_open = rng.random() < 0.6
            case 2:
                rig.call(rng.uniform(1, 30), datagram_bytes=rng.choice([None, 128, 500]))
            case 3:
                rig.push(0.2, rng.uniform(1, 10), datagram_bytes=rng.choice([None, 300]))
            case 4:
                node.link.close(rig.other(node).id)
            case 5:
                rig.call(rng.uniform(1, 30), byte_allowance=rng.randrange(5000))
            case 6:
                node.outbox = dict(reversed(node.outbox.items()))
                node.wake()
        rig.run(rng.uniform(0, 8))


@pytest.mark.parametrize("seed", range(30))
def test_everything_arrives_once_after_random_faults(tmp_path, seed):
    rng = random.Random(seed)
    quality = Quality(rng.choice([2400, 9600, 64_000]), rng.uniform(0, 2), 0.15, 2, 0.1, 0.1)
    rig = Rig(tmp_path, quality, seed)
    queued = {
        node: sorted(node.queue(rng.choice([150, 3000, 30_000])) for _ in range(3))
        for node in (rig.agent, rig.hub)
    }
    suffer_faults(rig, rng)
    rig.run(40)
    rig.agent.gate_open = rig.hub.gate_open = True
    rig.call()
    assert rig.drain(3000)
    for node, bundles in queued.items():
        assert sorted(rig.other(node).inbox) == bundles
