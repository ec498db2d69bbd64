import pytest

from edge_agent.errors import BadInput
from edge_agent.readers import window_files
from edge_agent.readers.window_files import ImportedWindow, read_windows
from scheduler.times import iso, parse_time
from scheduler.windows import Once

START = parse_time("2027-01-25T23:50Z", 0)
NOW = START - 3600
WINDOW = Once(START, START + 1200)

STK_REPORT = """\
                                                             25 Jan 2027 10:00:00
Facility-Base-To-Satellite-Relay:  Access Summary Report

Base-To-Relay
-------------
          Access        Start Time (UTCG)           Stop Time (UTCG)        Duration (sec)
          ------    ------------------------    ------------------------    --------------
               1    25 Jan 2027 23:50:00.000    26 Jan 2027 00:10:00.000          1200.000

Base-To-Spare
-------------
No Access Found

Global Statistics
-----------------
Min Duration   1    25 Jan 2027 23:50:00.000    26 Jan 2027 00:10:00.000          1200.000
Mean Duration                                                                     1200.000
"""
GPREDICT = """\
Upcoming passes for RELAY
Observer: Base, Somewhere
LAT:33.00 LON:-118.00
-----------------------------------------------------------------------
 AOS                  TCA                  LOS                  Max El
-----------------------------------------------------------------------
 2027/01/25 23:50:00  2027/01/26 00:00:00  2027/01/26 00:10:00   25.85
"""


@pytest.mark.parametrize(
    "text",
    [
        "start,end\n2027-01-25T23:50Z,2027-01-26T00:10Z\n",
        "Stop Time (UTCG);Start Time (UTCG)\n26.01.2027 00:10;25.01.2027 23:50\n",
        "from,until\n252350ZJAN27,260010ZJAN27\n252350ZJAN27,260010ZJAN27\n",
        "start,end\n+1h,+80m\n",
        "Date,Start,End\n1/25/2027,11:50 PM,12:10 AM\n",
        "date,start,end\n2027-01-25,2350Z,0010Z\n",
        "start_utc,duration_min\n2027-01-25 23:50,20\n",
        "Start (UTC+1),End (UTC+1)\n2027-01-26 00:50,2027-01-26 01:10\n",
        "From,To,Start,End,Zone\nBase,Relay,2027-01-25 18:50,2027-01-25 19:10,-05:00\n",
        STK_REPORT,
        GPREDICT,
    ],
)
def test_spellings_of_one_window(write, text):
    assert read_windows(write(text), NOW) == [ImportedWindow(WINDOW)]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("rate;round trip;datagram;allowance;hub", "9.6kbit;700ms;256;50kB;relay:4000"),
        ("Rate Bps;RTT (s);datagram_bytes;Allowance (kB);Hub", "9600;0,7;256;50;relay:4000"),
        ("Rate (kB/s);round_trip_ms;datagram;allowance;hub", "1,2;700;256;50.000;relay:4000"),
    ],
)
def test_a_radio_with_units_in_the_cells_or_the_header(write, header, cells):
    assert read_windows(write(f"start;end;{header}\n+1h;+80m;{cells}\n+1h;+80m\n"), NOW) == [
        ImportedWindow(WINDOW, 9600, pytest.approx(0.7), 256, 50_000, "relay:4000"),
        ImportedWindow(WINDOW),
    ]


def test_one_clear_date_settles_the_order_of_the_others(write):
    path = write("start,duration\n01/02/2027 02:00,1h\n25/02/2027 02:00,1h\n")
    assert iso(read_windows(path, NOW)[0].rule.start) == "2027-02-01T02:00:00Z"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("start,duration\n01/02/2027 02:00,1h\n", "line 2: .* either way round"),
        ("start,end\n25/01/2027 02:00,01/26/2027 02:00\n", "day first and others"),
        ("start,end\n+2h,+1h\n", "line 2: .* not after the start"),
        ("start,end\n2027-01-25 23:50\n", "line 2: the end is empty"),
        ("start,duration\n+1h,20\n", "needs a unit"),
        ("start,end,rate\n+1h,+2h,9.6\n", "line 2: .* needs a unit"),
        ("Start Time (LCLG),Stop Time (LCLG)\n1 Jan 2027 02:00,1 Jan 2027 03:00\n", "in 'LCLG'"),
        ("start,end,timezone\n2027-01-25 02:00,2027-01-25 03:00,CET\n", "in 'CET'"),
        ("Time,Az,El\n2027/01/25 02:00:00,1,2\n", "Its columns are 'Time', 'Az', 'El'"),
        ("start,end\n", "no windows"),
    ],
)
def test_refusals_name_the_cause(write, text, cause):
    with pytest.raises(BadInput, match=cause):
        read_windows(write(text), NOW)


def test_too_many_windows(write, monkeypatch):
    monkeypatch.setattr(window_files, "MAX_WINDOWS", 2)
    with pytest.raises(BadInput, match="more than 2 windows"):
        read_windows(write("start,duration\n+1h,1m\n+2h,1m\n+3h,1m\n"), NOW)


@pytest.mark.parametrize(
    ("name", "count", "index", "start", "end"),
    [
        ("stk_access_mask.csv", 4, 0, "2018-01-01T09:40:27.469Z", "2018-01-01T09:42:49.723Z"),
        ("gpredict_passes.txt", 10, 0, "2014-10-23T01:27:09Z", "2014-10-23T01:38:57Z"),
        ("daily_rdate_override.ics", 6, 1, "2006-01-02T20:00:00Z", "2006-01-02T22:00:00Z"),
        ("daily_rdate_override.ics", 6, 3, "2006-01-04T19:00:00Z", "2006-01-04T20:00:00Z"),
        ("weekly_exdate.ics", 10, 1, "2012-04-24T08:00:00Z", "2012-04-24T16:00:00Z"),
    ],
)
def test_real_files(cases, name, count, index, start, end):
    windows = read_windows(cases / "windows" / name, NOW)
    spans = [span for window in windows for span in window.rule.spans(1e9, NOW)]
    assert (len(spans), *map(iso, spans[index])) == (count, start, end)
