import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduler.errors import ScheduleError
from scheduler.units import (
    format_duration,
    format_rate,
    format_size,
    parse_duration,
    parse_rate,
    parse_size,
)


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (parse_duration, "6h", 21600),
        (parse_duration, "1H30M", 5400),
        (parse_duration, "1 hour and 30 minutes", 5400),
        (parse_duration, "90 min", 5400),
        (parse_duration, "1,5h", 5400),
        (parse_duration, "01:30:00", 5400),
        (parse_duration, "P1DT1H30M", 91800),
        (parse_duration, "0s", 0),
        (parse_duration, "700ms", 0.7),
        (parse_rate, "9.6kbit", 9600),
        (parse_rate, "9,6 kb/s", 9600),
        (parse_rate, "9.6k", 9600),
        (parse_rate, "9600", 9600),
        (parse_rate, "75bit", 75),
        (parse_rate, "2 Mbps", 2e6),
        (parse_rate, "2mbit", 2e6),
        (parse_rate, "1.2 kB/s", 9600),
        (parse_rate, "1,000,000 bps", 1e6),
        (parse_size, "1200", 1200),
        (parse_size, "50kB", 50_000),
        (parse_size, "50 kb", 50_000),
        (parse_size, "1.5 megabytes", 1_500_000),
        (parse_size, "1GiB", 2**30),
    ],
)
def test_spellings(parse, text, expected):
    assert parse(text) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("parse", "text", "cause"),
    [
        (parse_duration, "90", "needs a unit"),
        (parse_duration, "1:30", "hours or minutes"),
        (parse_duration, "1h30", "not a duration"),
        (parse_duration, "-5m", "not a duration"),
        (parse_duration, "P1M", "not a duration"),
        (parse_duration, "", "not a duration"),
        (parse_duration, "1e999d", "100 years"),
        (parse_rate, "9.6", "needs a unit"),
        (parse_rate, "0kbit", "above zero"),
        (parse_rate, "9,600 bps", "write 9600 or 9.6"),
        (parse_rate, "10 KBPS", "bits or bytes"),
        (parse_rate, "nan", "not a rate"),
        (parse_rate, "9.6 kHz", "not a rate"),
        (parse_size, "5 Mb", "bits or bytes"),
        (parse_size, "5kbit", "not a size"),
        (parse_size, "1.5", "whole number"),
        (parse_size, "1e30", "too large"),
    ],
)
def test_refusals_name_the_cause(parse, text, cause):
    with pytest.raises(ScheduleError, match=cause):
        parse(text)


def test_short_forms():
    durations = [0, 0.7, 2.5, 59.6, 90, 3599.9, 5400, 86399, 90000]
    assert " ".join(map(format_duration, durations)) == "0s 700ms 2.5s 1m 1m30s 1h 1h30m 1d 1d1h"
    assert [format_rate(9600), format_rate(999_999)] == ["9.6 kbit/s", "1 Mbit/s"]
    assert [format_size(0), format_size(999), format_size(51_234)] == ["0 B", "999 B", "51.2 kB"]


@given(st.integers(1, 10**9))
def test_what_is_shown_can_be_typed_back(amount):
    assert parse_duration(format_duration(amount)) == pytest.approx(amount, rel=0.03)
    assert parse_rate(format_rate(amount)) == pytest.approx(amount, rel=0.006)
    assert parse_size(format_size(amount)) == pytest.approx(amount, rel=0.006)
