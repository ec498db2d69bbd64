"""Fuzzing targets for the codec, and for the files that windows and records come from."""

import io
import json
import zipfile
from functools import partial

import numpy as np
import zstandard
from PIL import Image

from edge_agent.codec import planes
from edge_agent.codec.lattice import Point
from edge_agent.codec.layout import Entry, Layout
from edge_agent.readers import records
from edge_agent.readers.elements import read_satellites
from edge_agent.readers.window_files import read_windows
from scheduler.orbits import Site
from scheduler.passes import Passes
from scheduler.units import DAY
from scheduler.windows import rule_from_json, rule_to_json
from tests.bad_input import mutation
from tests.edge_agent.readers.test_calendar_files import NOW, SHIP_ZONE, TIMES, calendar
from tests.edge_agent.readers.test_elements import EPOCH, OMM, tle, xml
from tests.edge_agent.readers.test_window_files import GPREDICT, STK_REPORT

LAYOUT = Layout((Entry("w", (20, 20), "float32", True), Entry("b", (20,), "float32", True)), b"")
SUMMER = (
    "BEGIN:DAYLIGHT DTSTART:19810329T020000 RRULE:FREQ=YEARLY;BYMONTH=3;BYDAY=-1SU "
    "TZOFFSETFROM:+0300 TZOFFSETTO:+0400 END:DAYLIGHT END:VTIMEZONE"
)
TABLES = [
    STK_REPORT,
    GPREDICT,
    'start,end,rate,hub\n2027-01-25T23:50Z,260010ZJAN27,"9,600 bit",10.0.0.1:4720\n',
    "sep=;\nDate;Start (UTC+1);Duration (min);RTT;Allowance\n25.01.2027;23:50;20,5;700ms;50kB\n",
    "date\tfrom\tto\tzone\n01/25/2027\t11:50 pm\t0010\t+01:00\n",
]
CALENDARS = [
    calendar(f"{TIMES} X-RATE:9.6kbit SUMMARY:Pass", head="X-WR-TIMEZONE:Europe/Oslo"),
    calendar(f"{TIMES} RRULE:FREQ=WEEKLY;INTERVAL=2;BYDAY=FR,SA;UNTIL=20280101T000000Z"),
    calendar(f"{TIMES} RDATE;VALUE=PERIOD:20270327T020000Z/PT1H,20270328T020000Z/PT2H"),
    calendar(
        "DTSTART;VALUE=DATE:20270301 DTEND;VALUE=DATE:20270302 RRULE:FREQ=MONTHLY;COUNT=9",
    ),
    calendar(
        "UID:a DTSTART;TZID=Ship:20270326T120000 DURATION:PT1H RRULE:FREQ=DAILY;BYHOUR=12,18 "
        "EXDATE;TZID=Ship:20270327T120000 SEQUENCE:1",
        "UID:a RECURRENCE-ID;TZID=Ship:20270329T120000 DTSTART:20270329T150000Z DURATION:PT1H",
        head=SHIP_ZONE.replace("END:VTIMEZONE", SUMMER),
    ),
]
ELEMENTS = [
    "RELAY 1\n" + tle(),
    json.dumps([OMM]),
    ",".join(OMM) + "\n" + ",".join(map(str, OMM.values())),
    xml(OMM),
    "CCSDS_OMM_VERS = 2.0\n" + "".join(f"{key} = {value}\n" for key, value in OMM.items()),
]
RECORDS = ['a,b,label\n1,2.5,x\n3,4,"y"\n', "sep=;\nTitle\na;b;class\n1,5;2.000,5;x\n"]


def codec(rng, folder):
    """Damage inside the compression too, where zstd's own checks cannot catch it."""
    magicless = zstandard.ZstdCompressionParameters.from_level(1, format=1)
    compress = zstandard.ZstdCompressor(compression_params=magicless).compress
    inflater = zstandard.ZstdDecompressor(format=1)
    noise = np.random.default_rng(rng.randrange(2**32)).standard_t(3, LAYOUT.parameters)
    points = [
        Point(LAYOUT, (0.1, 0.01), np.rint(noise * spread).astype(np.int32))
        for spread in (0, 0.2, 2, 10**6)
    ]

    def unpack(data):
        values = planes.unpack(data, LAYOUT.parameters)
        assert np.abs(values.astype(np.int64)).max() <= planes.LARGEST + 1

    def snapshot(data):
        point = Point.from_snapshot(LAYOUT, data)
        assert Point.from_snapshot(LAYOUT, point.snapshot()).digest() == point.digest()

    while True:
        packed = planes.pack((point := rng.choice(points)).integers)
        inflated = inflater.stream_reader(packed).read()
        yield partial(unpack, mutation.of_bytes(rng, packed))
        yield partial(unpack, compress(mutation.of_bytes(rng, inflated)))
        yield partial(snapshot, mutation.of_body(rng, point.snapshot()))


def tables(rng, folder):
    return _files(rng, folder, TABLES, _use_windows)


def calendars(rng, folder):
    return _files(rng, folder, CALENDARS, _use_windows)


def elements(rng, folder):
    def use(path):
        _use(Passes(read_satellites(path, None), Site(33, -118), 10), EPOCH, EPOCH + DAY / 2)

    return _files(rng, folder, ELEMENTS, use)


def record_tables(rng, folder):
    def use(path):
        x, labels, columns = records.read_csv(path, None, None)
        assert x.shape == (len(labels), len(columns))
        assert np.isfinite(x).all()

    return _files(rng, folder, RECORDS, use)


def arrays(rng, folder):
    """Damage inside the archive too, where its checksums cannot catch it."""
    path, members = folder / "input", {}
    for name, array in ("x.npy", np.ones((3, 2), "f4")), ("y.npy", np.array([b"a", b"b", b"c"])):
        np.save(file := io.BytesIO(), array)
        members[name] = file.getvalue()
    methods = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_ZSTANDARD
    while True:
        damaged = rng.choice([*members, None])
        with zipfile.ZipFile(path, "w", rng.choice(methods)) as archive:
            for name, data in members.items():
                archive.writestr(name, mutation.of_bytes(rng, data) if name == damaged else data)
        if damaged is None:
            path.write_bytes(mutation.of_bytes(rng, path.read_bytes()))
        yield partial(records.read_npz, path)


def images(rng, folder):
    exif, good = Image.Exif(), []
    exif.update({0x0112: 6, 0x010F: "maker", 0x011A: 72.0})
    for kind in records.IMAGE_FORMATS:
        for mode in "L", "RGB":
            Image.new(mode, (5, 4), 3).save(file := io.BytesIO(), kind, exif=exif)
            good.append(file.getvalue())
    while True:
        yield partial(records.decode_image, mutation.of_bytes(rng, rng.choice(good)))


def _files(rng, folder, texts, use):
    path = folder / "input"
    while True:
        path.write_bytes(mutation.of_text(rng, rng.choice(texts), texts))
        yield partial(use, path)


def _use_windows(path):
    for window in read_windows(path, NOW):
        _use(window.rule, NOW, NOW + 40 * DAY)


def _use(rule, start, end):
    """What a reader accepts must not fail later, in the daemon."""
    stored = rule_from_json(rule_to_json(rule))
    assert stored.describe()
    assert all(opens < closes for opens, closes in stored.spans(start, end))
