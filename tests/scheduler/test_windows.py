import math
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduler.calendars import Calendar
from scheduler.errors import ScheduleError
from scheduler.orbits import Satellite, Site
from scheduler.passes import Passes
from scheduler.times import parse_daily
from scheduler.windows import (
    Always,
    Once,
    Radio,
    Repeating,
    Window,
    rule_from_json,
    rule_to_json,
    timeline,
)

DAY = 86400
SLOW, FAST = Radio(2400), Radio(64000, hub="second:4000")


def test_a_daily_window_crosses_midnight_in_one_piece():
    rule = Repeating(*parse_daily("23:50-00:10"), DAY)
    assert rule.spans(10 * DAY, 10 * DAY + 1) == [(10 * DAY - 600, 10 * DAY + 600)]
    assert rule.describe() == "daily 23:50-00:10Z"


def test_nothing_repeats_before_the_first_start():
    assert Repeating(1000, 10, 100).spans(0, 1101) == [(1000, 1010), (1100, 1110)]


def test_the_faster_radio_interrupts_the_slower():
    assert timeline([(1, Once(0, 100), SLOW), (2, Once(40, 60), FAST)], 10, 90) == [
        Window(10, 40, SLOW, 1, 0),
        Window(40, 60, FAST, 2, 40),
        Window(60, 90, SLOW, 1, 0),
    ]


def test_a_window_remembers_an_opening_that_ended_before_the_range():
    sources = [(3, Once(0, 10), SLOW), (2, Once(10, 20), SLOW), (1, Once(15, 30), SLOW)]
    assert timeline(sources, 25, 40) == [Window(25, 30, SLOW, 3, 0)]


def test_windows_that_never_close():
    halves = [(1, Repeating(0, DAY / 2, DAY), SLOW), (2, Repeating(DAY / 2, DAY / 2, DAY), SLOW)]
    for sources in halves, [(1, Always(), SLOW)]:
        (window,) = timeline(sources, 20000 * DAY, 20003 * DAY)
        assert (window.start, window.end, window.opened) == (20000 * DAY, 20003 * DAY, -math.inf)


def test_an_allowance_is_followed_back_for_months():
    metered = Radio(2400, byte_allowance=1000)
    days = [(day, Once(day * DAY, (day + 1) * DAY), metered) for day in range(100)]
    assert timeline(days, 99.5 * DAY, 100 * DAY)[0].opened == 0


moments = st.integers(0, 60)
rules = st.one_of(
    st.builds(lambda start, length: Once(start, start + length), moments, st.integers(1, 20)),
    st.builds(Repeating, moments, st.integers(1, 7), st.integers(7, 20)),
)


@given(st.lists(st.tuples(rules, st.sampled_from([SLOW, FAST])), max_size=5), moments)
def test_the_timeline_agrees_with_each_second_asked_alone(pairs, start):
    sources = [(number, rule, radio) for number, (rule, radio) in enumerate(pairs)]
    whole = timeline(sources, start, 80)
    for second in range(start, 80):
        rates = [radio.rate_bps for rule, radio in pairs if rule.spans(second, second + 1)]
        found = [(w.radio, w.source, w.opened) for w in whole if w.start <= second < w.end]
        assert [radio.rate_bps for radio, _, _ in found] == sorted(rates)[-1:]
        assert [
            (w.radio, w.source, w.opened) for w in timeline(sources, second, second + 1)
        ] == found


@pytest.mark.parametrize(
    "rule",
    [
        Always(),
        Once(0.25, 60),
        Repeating(7200, 1200, DAY),
        Calendar("BEGIN:VCALENDAR\r\nEND:VCALENDAR\r\n", "Relève", 4e9),
        Passes((Satellite("ONE", 1, 1.7e9, 15.5, 0.001, 51.6, 1, 2, 3, 1e-4),), Site(33, -118), 10),
    ],
)
def test_rules_survive_the_store(rule):
    assert rule_from_json(rule_to_json(rule)) == rule


def test_the_stored_form_is_fixed():
    stored = '{"end":60,"kind":"once","start":0}'
    assert rule_to_json(Once(0, 60)) == rule_to_json(Once(0.0, 60.0)) == stored


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: Once(60, 60), "not after the start"),
        (lambda: Repeating(0, 120, 60), "cannot repeat every 1m"),
        (lambda: Repeating(0, 1, 2).spans(0, 1e9), "shorter"),
        (lambda: Radio(0), "above zero"),
        (lambda: rule_from_json('{"kind":"tidal"}'), "cannot be read"),
    ],
)
def test_refusals_name_the_cause(attempt, cause):
    with pytest.raises(ScheduleError, match=cause):
        attempt()


def test_importing_loads_no_heavy_library():
    code = "import sys, scheduler.windows; print({'numpy', 'sgp4', 'icalendar'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
