import contextlib
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduler.errors import ScheduleError
from scheduler.times import format_time, iso, parse_daily, parse_time

MOMENT = datetime(2027, 1, 2, 2, tzinfo=UTC).timestamp()
NOW = MOMENT - 7200


@pytest.mark.parametrize(
    "text",
    [
        "2027-01-02T02:00:00Z",
        "2027-01-02t02:00z",
        "2027-01-02T02Z",
        "2027-01-02 02:00",
        "2027-01-02 02:00:00.000000000 UTC",
        "2027-01-02T03:00+01:00",
        "2027-01-01 20:30 -0530",
        "2027-01-02 0200Z",
        "20270102T020000Z",
        "2027-002T02:00:00",
        "2027/01/02 02:00:00",
        "2 Jan 2027 02:00:00.000",
        "Sat, 02 Jan 2027 02:00:00 GMT",
        "January 2, 2027 2:00 AM",
        "02-Jan-27 02:00",
        "02.01.2027 02:00",
        "020200ZJAN27",
        "02 0200Z jan 27",
        "02020000ZJAN2027",
        "020300AJAN27",
        "021200KJAN27",
        "021400MJAN27",
        "020100NJAN27",
        "011400YJAN27",
        "+2h",
        "in 2 hours",
        "now + 120min",
        "today 02:00",
        str(int(MOMENT)),
    ],
)
def test_spellings_of_one_moment(text):
    assert parse_time(text, NOW) == MOMENT


def test_now_and_the_past():
    assert parse_time("now", NOW) == NOW
    assert parse_time("-1d", NOW) == parse_time("1 day ago", NOW) == NOW - 86400
    assert parse_time("2027-01-02", 0) == parse_time("2027-01-01T24:00", 0) == NOW


def test_slashed_dates_are_read_only_when_their_order_is_known():
    assert parse_time("25/01/2027", 0) == parse_time("1/25/2027", 0) == parse_time("2027-01-25", 0)
    assert parse_time("02/01/2027 02:00", 0, day_first=True) == MOMENT
    assert parse_time("01/02/2027 02:00", 0, day_first=False) == MOMENT


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("020200JJAN27", "zone J"),
        ("01/02/2027 02:00", "either way round"),
        ("02:00", "needs a date"),
        ("2027-02-30", "not a real date"),
        ("2027-01-02 25:00", "not a time of day"),
        ("2027-01-02 02:00 EST", "offset"),
        ("020200ZJAX27", "not a month"),
        ("2027-366", "no day 366"),
        ("9999-01-01", "between the years"),
        ("+2", "needs a unit"),
        ("", "write it like"),
    ],
)
def test_refusals_name_the_cause(text, cause):
    with pytest.raises(ScheduleError, match=cause):
        parse_time(text, NOW)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("02:00-02:20", (7200, 1200)),
        ("23:50-00:10", (85800, 1200)),
        ("0200Z – 0220Z", (7200, 1200)),
        ("2:00:30 to 2:01", (7230, 30)),
        ("00:00-24:00", (0, 86400)),
    ],
)
def test_daily_ranges(text, expected):
    assert parse_daily(text) == expected


@pytest.mark.parametrize("text", ["02:00", "02:00-02:00", "02:00-02:60", "2-3", "02:00-03:00+01"])
def test_bad_daily_ranges(text):
    with pytest.raises(ScheduleError):
        parse_daily(text)


def test_printing():
    assert iso(MOMENT) == "2027-01-02T02:00:00Z"
    assert iso(MOMENT + 0.25) == "2027-01-02T02:00:00.250Z"
    assert format_time(MOMENT) == "2027-01-02 02:00Z"
    assert format_time(MOMENT + 5) == "2027-01-02 02:00:05Z"


@given(st.floats(0, 4e9))
def test_what_is_printed_can_be_typed_back(moment):
    assert parse_time(iso(moment), 0) == pytest.approx(moment, abs=0.001)
    assert parse_time(format_time(moment), 0) == pytest.approx(moment, abs=0.5)


@given(st.text("0123456789-+:/.,TZ janhpm", max_size=30))
def test_anything_else_is_a_schedule_error(text):
    with contextlib.suppress(ScheduleError):
        assert iso(parse_time(text, NOW)).endswith("Z")
