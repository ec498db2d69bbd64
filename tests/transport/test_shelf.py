"""The erasure code, and partial bundles on disk."""

import os
import random

import pytest
from scipy.stats import binom

from transport.erasure import (
    INDEXES,
    Layout,
    Position,
    decode_block,
    one_way_symbols,
    repair_symbols,
)
from transport.shelf import PARTIALS_PER_PEER, Shelf
from transport.wire import Gap, Needs

PEER = b"peer-one"
DATA = random.Random(0).randbytes(12_345)
LAYOUT = Layout(b"bundle-1", len(DATA), 100)  # two blocks of 62


def fill(partial, numbers):
    size = partial.layout.symbol_bytes
    for number in numbers:
        position = Position(*divmod(number, partial.layout.block_symbols))
        partial.add(position, DATA[number * size : (number + 1) * size].ljust(size, b"\0"))


@pytest.mark.parametrize(("k", "size"), [(1, 1), (2, 25), (7, 333), (64, 1152)])
def test_any_k_symbols_give_the_block_back(k, size):
    rng = random.Random(k)
    source = rng.randbytes(k * size)
    repairs = repair_symbols(source, size, INDEXES - k)
    assert repair_symbols(source, size, 5) == repairs[:5]
    symbols = [source[at : at + size] for at in range(0, len(source), size)] + repairs
    for _ in range(30):
        assert decode_block({n: symbols[n] for n in rng.sample(range(INDEXES), k)}) == source


@pytest.mark.parametrize("size", [1, 47, 48, 49, 64 * 48, 64 * 48 + 1, 10**7])
def test_blocks_tile_the_bundle(size):
    layout = Layout.fit(b"", size, 48)
    end = 0
    for block in range(layout.blocks):
        offset, length = layout.span(block)
        assert offset == end
        assert -(-length // layout.symbol_bytes) == layout.symbols_in(block) in range(1, 65)
        end += length
    assert end == size


@pytest.mark.parametrize("k", [1, 4, 64])
def test_a_push_has_just_enough_repair(k):
    count = one_way_symbols(Layout(b"", 100 * k, 100), 0, 0.3)
    assert binom.cdf(k - 1, count, 0.7) <= 1e-3 < binom.cdf(k - 1, count - 1, 0.7)


def test_a_torn_record_is_asked_for_again_after_a_restart(tmp_path):
    partial = Shelf(tmp_path).partial(PEER, LAYOUT)
    fill(partial, range(70))
    stored = bytearray(partial.path.read_bytes())
    stored[50] ^= 1
    partial.path.write_bytes(stored[:-1])

    partial = Shelf(tmp_path).partial(PEER, LAYOUT)
    assert partial.needs(8) == Needs({0: Gap(1, 62), 1: Gap(55, 7)}, 2, cut_short=False)
    assert partial.needs(1) == Needs({0: Gap(1, 62)}, 1, cut_short=True)
    fill(partial, range(LAYOUT.symbols))
    assert partial.whole
    assert partial.assemble() == DATA


@pytest.mark.parametrize("symbol_bytes", [30, 250])
def test_cutting_anew_keeps_the_bytes_that_are_known(tmp_path, symbol_bytes):
    shelf = Shelf(tmp_path)
    fill(shelf.partial(PEER, LAYOUT), set(range(LAYOUT.symbols)) - {10, 90})
    partial = shelf.partial(PEER, Layout(LAYOUT.bundle_id, len(DATA), symbol_bytes))
    touched = {at // symbol_bytes for at in (*range(1000, 1100), *range(9000, 9100))}
    assert partial.symbols == partial.layout.symbols - len(touched)
    fill(partial, touched)
    assert partial.assemble() == DATA
    assert list(tmp_path.rglob("*.part")) == [partial.path]


def test_a_peer_fills_only_its_own_share_even_across_restarts(tmp_path):
    fill(Shelf(tmp_path).partial(b"peer-two", LAYOUT), [0])
    layouts = [Layout(bytes([n]) * 8, len(DATA), 100) for n in range(12)]
    for layout in layouts:
        fill(Shelf(tmp_path).partial(PEER, layout), [0])
    shelf = Shelf(tmp_path)
    assert [each for each in layouts if shelf.find(PEER, each)] == layouts[-PARTIALS_PER_PEER:]
    assert shelf.find(b"peer-two", LAYOUT).symbols == 1
    assert len(list(tmp_path.rglob("*.part"))) == PARTIALS_PER_PEER + 1


@pytest.mark.parametrize("durable", [True, False])
def test_flush_syncs_only_a_durable_shelf(tmp_path, monkeypatch, durable):
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    shelf = Shelf(tmp_path, durable)
    fill(shelf.partial(PEER, LAYOUT), range(5))
    assert not synced
    shelf.flush()
    assert bool(synced) == durable
