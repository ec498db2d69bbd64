"""Leaks too slow for the short run of tests/processes/test_endurance.py to see."""

import gc
import sys
import weakref

import pytest

from edge_agent.node import windows
from scheduler.passes import Passes, Satellite, Site
from scheduler.units import DAY
from scheduler.windows import Radio
from store.database import Database
from tests.transport.rig import Rig
from transport.emulation import Quality
from transport.symbols import Symbols


@pytest.fixture
def tx(tmp_path):
    with Database.create(tmp_path / "node.db").write() as tx:
        yield tx


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_reading_a_blob_leaves_nothing_behind(tx):
    blob_id, before = tx.add_blob(b"bundle"), sys.getallocatedblocks()
    for _ in range(5000):
        assert tx.blob(blob_id, 1, 2) == b"un"
    assert sys.getallocatedblocks() - before < 500


def test_a_moving_platform_keeps_only_its_present_passes(tx):
    epoch = 20_000 * DAY
    satellite = Satellite("LOW", 1, epoch, 15.5, 0.0004, 51.6, 160.0, 140.0, 205.0, 0.0002)
    windows.add(tx, [(Passes((satellite,), Site(33, -118), 10), Radio(2400))])
    rules = []
    for latitude in range(3):
        windows.move(tx, Site(latitude, -118))
        rules.append(weakref.ref(windows.sources(tx)[0][1]))
        assert rules[-1]().spans(epoch, epoch + DAY)
    assert [rule() for rule in rules[:2]] == [None, None]
    assert windows.sources(tx)[0][1] is rules[2]()


@pytest.mark.usefixtures("no_collector")
def test_a_delivered_bundle_is_freed_at_once(tmp_path):
    rig = Rig(tmp_path, Quality(64_000, 0.6))
    sent = [rig.agent.queue(5000)]
    rig.call()
    assert rig.drain(60)
    assert rig.hub.inbox == sent
    held = [each.layout.size for each in gc.get_objects() if type(each) is Symbols]
    assert 5000 not in held
