import json
from dataclasses import replace

import numpy as np
import pytest

from edge_agent.readers.elements import read_satellites
from scheduler.errors import ScheduleError
from scheduler.orbits import Satellite, Site, elevations, propagator
from scheduler.passes import Passes, parse_site
from scheduler.spans import union
from scheduler.times import parse_time
from scheduler.windows import Radio, timeline

DAY = 86400
EPOCH = parse_time("2027-01-02T06:00Z", 0)
LOW = Satellite("LOW", 1, EPOCH, 15.5, 0.0004, 51.6, 160.0, 140.0, 205.0, 0.0002)
STATIONARY = Satellite("GEO", 2, EPOCH, 1.0027, 0.0001, 0.01, 0.0, 0.0, 80.0, 0.0)
LOWEST = replace(LOW, mean_motion=16.3, bstar=0.0)
OVAL = replace(LOW, mean_motion=14.0, eccentricity=0.049)
MOLNIYA = replace(LOW, mean_motion=2.006, eccentricity=0.72)
SITE = Site(33.0, -118.0, 30)


def edges(rule, start, end):
    windows = timeline([(1, rule, Radio(2400))], start, end)
    return [edge for window in windows for edge in (window.start, window.end)]


def heights_of(satellite, times):
    return elevations([propagator(satellite)], np.zeros(len(times), int), SITE, times)


def test_passes_match_the_independent_reference(cases, tmp_path):
    for case in json.loads((cases / "passes.json").read_text()):
        (tmp_path / "one.tle").write_text("\n".join(case["tle"]))
        site = Site(case["lat"], case["lon"], case["alt_m"])
        rule = Passes(read_satellites(tmp_path / "one.tle", None), site, case["mask_deg"])
        found = edges(rule, parse_time(case["start"], 0), parse_time(case["end"], 0))
        expected = [parse_time(edge, 0) for span in case["passes"] for edge in span]
        tolerance = 30 if "MOLNIYA" in case["name"] else 1
        assert found == pytest.approx(expected, abs=tolerance), case["name"]


@pytest.mark.parametrize("satellite", [LOW, LOWEST, OVAL, MOLNIYA])
@pytest.mark.parametrize("mask", [0, 25])
def test_passes_match_a_scan_of_every_second(satellite, mask):
    times = np.arange(EPOCH, EPOCH + 2 * DAY)
    above = np.r_[False, heights_of(satellite, times) > mask, False]
    expected = (EPOCH + np.flatnonzero(np.diff(above))).tolist()
    assert expected
    found = edges(Passes((satellite,), SITE, mask), EPOCH, EPOCH + 2 * DAY)
    assert found == pytest.approx(expected, abs=1.02)


def test_a_grazing_pass_of_seconds_is_found():
    times = np.arange(EPOCH, EPOCH + DAY)
    heights = heights_of(LOW, times)
    ((start, end),) = Passes((LOW,), SITE, heights.max() - 0.01).spans(EPOCH, EPOCH + DAY)
    assert start < times[heights.argmax()] < end < start + 15


def test_a_pass_in_progress_keeps_its_opening():
    rule = Passes((LOW,), SITE, 10)
    start, end = rule.spans(EPOCH, EPOCH + DAY)[0]
    (window,) = timeline([(1, rule, Radio(2400))], start + 30, end + 30)
    assert (window.opened, window.start, window.end) == (start, start + 30, end)


def test_a_geostationary_satellite_is_one_window_until_the_platform_moves():
    rule = Passes((STATIONARY,), SITE, 10)
    assert edges(rule, EPOCH, EPOCH + 60 * DAY) == [EPOCH, EPOCH + 60 * DAY]
    assert rule.warning(EPOCH + 60 * DAY) is None
    assert rule.moved(Site(33, 60)).spans(EPOCH, EPOCH + DAY) == []


def test_a_constellation_is_the_union_of_its_satellites():
    satellites = tuple(replace(LOW, number=n, mean_anomaly=10.0 * n) for n in range(4))
    apart = [(n, Passes((each,), SITE, 10), Radio(2400)) for n, each in enumerate(satellites)]
    expected = [edge for w in timeline(apart, EPOCH, EPOCH + DAY) for edge in (w.start, w.end)]
    assert edges(Passes(satellites, SITE, 10), EPOCH, EPOCH + DAY) == expected


def test_satellites_searched_together_keep_their_own_steps_and_ages():
    ageing = replace(LOW, epoch=EPOCH - 29.6 * DAY)
    swarm = [replace(LOW, ascending_node=3.0 * n, mean_anomaly=n * 47 % 360) for n in range(110)]
    satellites = (MOLNIYA, ageing, replace(LOW, epoch=0), *swarm)
    apart = [Passes((each,), SITE, 60).spans(EPOCH, EPOCH + DAY) for each in satellites]
    together = Passes(satellites, SITE, 60).spans(EPOCH, EPOCH + DAY)
    assert len(together) > 10
    assert together == union(span for spans in apart for span in spans)


def test_old_elements_are_flagged_and_then_predict_nothing():
    rule = Passes((LOW,), SITE, 10)
    assert rule.warning(EPOCH + 13 * DAY) is None
    assert "15 days old, so passes may be off" in rule.warning(EPOCH + 15 * DAY)
    assert rule.spans(EPOCH + 28 * DAY, EPOCH + 30 * DAY)
    assert "no passes" in rule.warning(EPOCH + 31 * DAY)
    assert rule.spans(EPOCH + 30 * DAY, float("inf")) == []
    assert "check the clock" in rule.warning(0)
    assert rule.spans(0, DAY) == []


def test_a_decayed_satellite_has_no_passes():
    falling = replace(LOW, mean_motion=16.4, bstar=0.05)
    assert Passes((falling,), SITE, 0).spans(EPOCH + DAY, EPOCH + 30 * DAY) == []


@pytest.mark.parametrize(
    "text", ["33,-118,30", " 33.0, −118.0, 30 m", "33N,118W,30", "N33°,W118,30"]
)
def test_sites(text):
    assert parse_site(text) == SITE


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("-118,33", "latitude comes first"),
        ("118W,33N", "not a latitude"),
        ("-33S,10", "not a latitude"),
        ("33,5,-118,2", "not a site"),
        ("33", "not a site"),
        ("33,400", "longitude"),
        ("nan,0", "not a latitude"),
    ],
)
def test_bad_sites(text, cause):
    with pytest.raises(ScheduleError, match=cause):
        parse_site(text)
