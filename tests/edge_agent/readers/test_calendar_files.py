import pytest

from edge_agent.errors import BadInput
from edge_agent.readers.window_files import ImportedWindow, read_windows
from scheduler.times import format_time, parse_time
from scheduler.windows import Once, rule_from_json, rule_to_json

NOW = parse_time("2027-03-01", 0)
TIMES = "DTSTART:20270326T020000Z DURATION:PT20M"
RARE = "DTSTART:20200101T020000Z DURATION:PT1M RRULE:FREQ=MINUTELY;INTERVAL=5;BYHOUR=2;BYMINUTE=0"
SHIP_ZONE = (
    "BEGIN:VTIMEZONE TZID:Ship BEGIN:STANDARD DTSTART:19700101T000000 "
    "TZOFFSETFROM:+0300 TZOFFSETTO:+0300 END:STANDARD END:VTIMEZONE"
)


def calendar(*events, head=""):
    """Each space stands for a line break."""
    body = " ".join(f"BEGIN:VEVENT {event} END:VEVENT" for event in events)
    return "\r\n".join(f"BEGIN:VCALENDAR {head} {body} END:VCALENDAR".split())


def starts(path, start="2027-03-01", end="2027-04-01"):
    rules = [rule_from_json(rule_to_json(window.rule)) for window in read_windows(path, NOW)]
    spans = [
        span for rule in rules for span in rule.spans(parse_time(start, 0), parse_time(end, 0))
    ]
    return [format_time(opens)[5:] for opens, _ in sorted(spans)]


def test_a_single_event_with_its_radio(write):
    start = parse_time("2027-03-26T02:00Z", 0)
    text = calendar(f"{TIMES} X-RATE:9.6kbit X-ROUND-TRIP:2s").replace("\r", "  \r")
    assert read_windows(write(text), NOW) == [ImportedWindow(Once(start, start + 1200), 9600, 2)]


@pytest.mark.parametrize("recurrence", ["", "RRULE:FREQ=YEARLY"])
@pytest.mark.parametrize(
    ("head", "start", "expected"),
    [
        ("", "DTSTART:20270326T020000", "03-26 02:00Z"),
        ("", "DTSTART;VALUE=DATE:20270326", "03-26 00:00Z"),
        ("", "DTSTART;TZID=America/New_York:20270326T020000", "03-26 06:00Z"),
        ("X-WR-TIMEZONE:Europe/Oslo", "DTSTART:20270326T020000", "03-26 01:00Z"),
        (SHIP_ZONE, "DTSTART;TZID=Ship:20270326T020000", "03-25 23:00Z"),
    ],
)
def test_zones(write, head, start, expected, recurrence):
    assert starts(write(calendar(f"{start} DURATION:P1D {recurrence}", head=head))) == [expected]


def test_two_files_may_give_one_name_to_different_zones(write):
    event = "DTSTART;TZID=Ship:20270326T120000 DURATION:PT1H RRULE:FREQ=YEARLY"
    heads = SHIP_ZONE, SHIP_ZONE.replace("+0300", "+0500")
    rules = [read_windows(write(calendar(event, head=head)), NOW)[0].rule for head in heads]
    opens = [rule.spans(NOW + 3e7, NOW + 4e7)[0][0] for rule in rules]
    assert list(map(format_time, opens)) == ["2028-03-26 09:00Z", "2028-03-26 07:00Z"]


def test_daylight_saving_exceptions_and_overrides(write):
    oslo = ";TZID=Europe/Oslo:202703"
    text = calendar(
        f"UID:a DTSTART{oslo}26T120000 DURATION:PT1H RRULE:FREQ=DAILY EXDATE{oslo}27T120000",
        f"UID:a RECURRENCE-ID{oslo}29T120000 DTSTART{oslo}29T150000 DURATION:PT1H",
        f"UID:a RECURRENCE-ID{oslo}30T120000 DTSTART{oslo}30T120000 STATUS:CANCELLED",
        f"UID:b {TIMES} STATUS:CANCELLED",
    )
    assert starts(write(text)) == ["03-26 11:00Z", "03-28 10:00Z", "03-29 13:00Z", "03-31 10:00Z"]


def test_an_endless_event_is_still_there_years_later(write):
    path = write(calendar(f"{TIMES} RRULE:FREQ=HOURLY;INTERVAL=12"))
    assert starts(path, "2040-06-01", "2040-06-02") == ["06-01 02:00Z", "06-01 14:00Z"]


@pytest.mark.parametrize("end", ["COUNT=3", "UNTIL=20200103T020000Z"])
def test_a_busy_event_that_ended_long_ago_is_kept(write, end):
    assert len(starts(write(calendar(f"{RARE};{end}")), "2020-01-01", "2021-01-01")) == 3


def test_copies_that_share_a_uid_are_all_kept(write):
    text = calendar(f"UID:a {TIMES}", f"UID:a {TIMES.replace('26T', '27T')}")
    assert starts(write(text)) == ["03-26 02:00Z", "03-27 02:00Z"]


def test_a_second_export_gives_the_same_rule(write):
    first, second = (
        read_windows(write(calendar(f"{TIMES} RRULE:FREQ=DAILY {extra}")), now)
        for extra, now in [("UID:a DTSTAMP:20270101T000000Z", NOW), ("UID:b", NOW + 1e6)]
    )
    assert first == second


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        ("DTSTART;TZID=Mars/Olympus:20270326T020000 DURATION:PT1H", "'Mars/Olympus' is unknown"),
        (f"{TIMES} RRULE:FREQ=DAILY EXDATE;TZID=Nowhere:20270327T020000", "'Nowhere' is unknown"),
        ("DTSTART:20270326T020000Z", "needs a DTEND"),
        ("DTSTART:20270326T020000Z DTEND:20270326T010000Z", "needs a DTEND"),
        ("DTSTART:tomorrow DURATION:PT1H", "DTSTART cannot be read"),
        ("SUMMARY:Pass", r"\('Pass'\): it has no DTSTART"),
        (f"{TIMES} RRULE:FREQ=SECONDLY", "288 times a day"),
        (f"{TIMES} RRULE:FREQ=DAILY;INTERVAL=0", "INTERVAL"),
        (f"{TIMES} RRULE:FREQ=SOMETIMES", "RRULE cannot be read"),
        (f"{TIMES} RRULE:FREQ=HOURLY;BYMONTH=2;BYMONTHDAY=30", "matches no date"),
        ("DTSTART:19700101T000000Z DURATION:PT1M RRULE:FREQ=HOURLY", "later DTSTART"),
        ("DTSTART:19000101T000000Z DURATION:PT1M RRULE:FREQ=DAILY", "later DTSTART"),
        ("DTSTART:19000101T000000Z DURATION:PT1M RDATE:20270326T020000Z", "later DTSTART"),
        (f"{RARE};COUNT=5000", "later DTSTART"),
        ("DTSTART:20270326T020000Z DURATION:P900D RRULE:FREQ=HOURLY", "lasts far longer"),
    ],
)
def test_refusals_name_the_event_and_the_cause(write, event, cause):
    with pytest.raises(BadInput, match=f"event 1.*{cause}"):
        read_windows(write(calendar(event)), NOW)


def test_a_file_that_is_cut_short(write):
    with pytest.raises(BadInput, match="cut short"):
        read_windows(write(calendar(TIMES, TIMES)[:-40]), NOW)
