import random
from itertools import groupby
from statistics import fmean

import pytest

from transport.emulation import Channel, Quality
from transport.errors import TransportError


def carry_spaced(quality):
    channel = Channel(quality, random.Random(0))
    return [channel.carry(100, now) for now in range(40_000)]


def test_headers_count_against_the_rate_and_the_queue_is_bounded():
    channel = Channel(Quality(8000, round_trip=1.0), random.Random(0))
    arrivals = [at for _ in range(100) for at in channel.carry(972, 0.0)]
    assert arrivals == pytest.approx([1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5])


@pytest.mark.parametrize(("burst", "mean_run"), [(1, 1.25), (5, 5)])
def test_loss_has_the_share_and_the_bursts_asked_for(burst, mean_run):
    lost = [not arrivals for arrivals in carry_spaced(Quality(1e6, loss=0.2, burst=burst))]
    assert fmean(lost) == pytest.approx(0.2, abs=0.015)
    runs = [len(list(run)) for is_lost, run in groupby(lost) if is_lost]
    assert fmean(runs) == pytest.approx(mean_run, rel=0.07)


def test_duplication_and_reordering():
    carried = carry_spaced(Quality(2000, duplication=0.1, reordering=0.3))
    assert fmean(map(len, carried)) == pytest.approx(1.1, abs=0.01)
    firsts = [arrivals[0] for arrivals in carried]
    assert firsts != sorted(firsts)


@pytest.mark.parametrize("field", ["rate_bps", "round_trip", "loss", "burst", "reordering"])
def test_impossible_qualities_are_refused(field):
    with pytest.raises(TransportError, match="-1"):
        Quality(**{"rate_bps": 9600, field: -1})
