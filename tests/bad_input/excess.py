"""Input far past each limit. As a program, it prints each refusal, under caps on memory and CPU."""

import json
import resource
import signal
import sys
from functools import partial
from pathlib import Path

import cbor2
import zstandard

from edge_agent.codec import planes
from edge_agent.codec.lattice import Point
from edge_agent.codec.layout import Entry, Layout
from edge_agent.errors import BadInput
from edge_agent.node import enrolment, messages
from edge_agent.readers import calendar_files  # noqa: F401  (loaded before the cap)
from edge_agent.readers.elements import read_satellites
from edge_agent.readers.settings import read_toml
from edge_agent.readers.window_files import read_windows
from transport import wire
from transport.errors import TransportError
from transport.identity import Identity
from transport.lineage import Lineage
from transport.rotation import rotated

SPARE_BYTES = 256 << 20
HANG_SECONDS = 10  # of CPU for one input: a bound on a hang, not a measure of speed
NOW = 1_800_000_000.0
HUGE = (2**62).to_bytes(8)
EVENT = "BEGIN:VEVENT\nDTSTART:20270326T020000Z\nDURATION:PT1M\n{}END:VEVENT\n".format
ZONE = (
    "BEGIN:VTIMEZONE\nTZID:Odd\nBEGIN:STANDARD\nDTSTART:00010101T000000\nTZOFFSETFROM:+0300\n"
    "TZOFFSETTO:+0300\nRRULE:FREQ=YEARLY;{}\nEND:STANDARD\nEND:VTIMEZONE\n"
).format


def cases(folder):
    """Each input's name, how to try it, and words of the refusal that it must meet."""
    yield from _bodies()
    yield from _transport_and_codec()
    yield from _files(folder)


def _bodies():
    def body(kind, data):
        return partial(messages.decode_kind, kind, data)

    doubled = ["x"]
    for _ in range(10):
        doubled = [doubled] * 8
    shared = cbor2.dumps([1, {"a": {"b": doubled}}], value_sharing=True)
    yield "shared references", body("policy", shared), "a tag"
    pattern = cbor2.dumps(cbor2.CBORTag(35, "(a)" * 10**6))
    yield "a pattern to compile", body("update", pattern), "a tag"
    yield "deep arrays", body("roll", b"\x81" * 10**7), "nested more than"
    yield "deep maps", body("policy", b"\xa1\x61a" * 10**6), "nested more than"
    yield "a huge claimed array", body("shares", b"\x9b" + HUGE), "more than 100,000 items"
    yield "a huge claimed string", body("model", b"\x5b" + HUGE), "cut short"
    yield "an array without end", body("offer", b"\x9f" + b"\x80" * 10**7), "no stated length"
    empties = b"\x81\x9a" + (10**7).to_bytes(4) + b"\x80" * 10**7
    yield "ten million empty items", body("outcomes", empties), "more than 100,000 items"
    yield "many bad items", body("outcomes", cbor2.dumps([[[]] * 99_000])), "well-formed"
    yield "keys that can collide", body("policy", cbor2.dumps({(1, 2): 0})), "not text"
    yield "many keys", body("policy", cbor2.dumps(dict.fromkeys(map(str, range(9999))))), "keys"
    yield "many receipts", body("receipt", cbor2.dumps([[bytes(8)] * 90_000])), "at most 1024"
    each_second = [NOW, 0.5, 1]
    windows = cbor2.dumps([1, [[each_second, 9600, None, None, None]], []])
    yield "a window each second", body("schedule", windows), "times a day"
    radios = cbor2.dumps([1, [[[NOW, 1, 5000], 1 + n, None, None, None] for n in range(1000)], []])
    yield "a thousand radios", body("schedule", radios), "times a day"
    silences = cbor2.dumps([1, [], [[NOW, 1, 60]] * 1000])
    yield "a thousand silences each minute", body("schedule", silences), "times a day"


def _transport_and_codec():
    magicless = zstandard.ZstdCompressionParameters.from_level(1, format=1)
    start = zstandard.ZstdCompressor(compression_params=magicless).compressobj()
    head = start.compress(bytes(1 << 17)) + start.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    run_of_zeros = (1 << 17 << 3 | 2).to_bytes(3, "little") + b"\0"  # one block, of 128 KiB
    bomb = head + run_of_zeros * 10**6
    yield "131 GB of zeros", partial(planes.unpack, bomb, 1000), "too long"
    yield "a 2 GB zstd window", partial(planes.unpack, b"\0\xa8" + run_of_zeros, 1000), "memory"
    layout = Layout((Entry("w", (1000,), "float32", True),), b"")
    snapshot = partial(Point.from_snapshot, layout)
    yield "a bomb in a snapshot", partial(snapshot, cbor2.dumps([[1.0], bomb])), "too long"
    yield "a snapshot of endless steps", partial(snapshot, b"\x82\x9b" + HUGE), "items"

    decode = partial(wire.decode, opens=False)
    receipts = b"\x02\0" + wire.varints(8000) + bytes(64_000)
    yield "a datagram of receipts", partial(decode, receipts), "more than 64"
    gaps = b"\x0c\0" + wire.varints(0, 0, 0, 0, 0, 2**62)
    yield "a huge claim of gaps", partial(decode, gaps), "cut short"
    offer = b"\x10\0\0" + bytes(8) + wire.varints(2**40, 1000)
    yield "a huge offer", partial(decode, offer), "out of range"
    lineage = Lineage.of(rotated(Identity.generate()))
    yield "one succession for ever", partial(lineage.followed, lineage.chain * 10**5), "1,000"


def _files(folder):
    def file(read, text):
        (path := folder / "input").write_text(text)
        return partial(read, path)

    def calendar(text):
        return windows(f"BEGIN:VCALENDAR\n{text}END:VCALENDAR\n")

    windows = partial(file, partial(read_windows, now=NOW))
    elements = partial(file, partial(read_satellites, wanted=None))
    endless, identity = Path("/dev/zero"), Identity.generate()
    yield "an endless request", partial(enrolment.read_request, endless), "damaged"
    yield "an endless grant", partial(enrolment.read_grant, endless, identity), "damaged"
    yield "endless windows", partial(read_windows, endless, NOW), "larger than"
    yield "a long TOML key", file(read_toml, "a." * 400_000 + "a = 1"), "dots"
    yield "a wide table", windows("start,end" + ",a" * 10**6), "256 columns"
    yield "millions of headings", windows("start,end\n" + "a\n" * 3_000_000), "lines"

    yield "an event each second", calendar(EVENT("RRULE:FREQ=SECONDLY\n")), "times a day"
    never = "RRULE:FREQ=DAILY;BYMONTH=2;BYMONTHDAY=30\n"
    yield "30 February", calendar(EVENT(never)), "matches no date"
    yield "many rules", calendar(EVENT("RRULE:FREQ=HOURLY\n" * 500)), "RRULEs"
    positions = f"RRULE:FREQ=DAILY;BYSETPOS={'1,' * 5000}1\n"
    yield "a long rule", calendar(EVENT(positions)), "longer than"
    override = EVENT("UID:a\nRECURRENCE-ID:20270326T020000Z\nRRULE:FREQ=SECONDLY\n")
    yield "an override each second", calendar(EVENT("UID:a\n") + override), "times a day"
    hourly = EVENT("UID:a\nRRULE:FREQ=HOURLY\n")
    moved = EVENT("UID:a\nRECURRENCE-ID;RANGE=THISANDFUTURE:90000326T020000Z\n")
    yield "an exception in the year 9000", calendar(hourly + moved), "too far ahead"
    old = EVENT("RRULE:FREQ=HOURLY\n").replace(":2027", ":2007")
    yield "many old hourly events", calendar(old * 200), "times in all"
    in_zone = EVENT("").replace(":20270326T020000Z", ";TZID=Odd:90000326T020000")
    yield "a zone that changes daily", calendar(ZONE("BYDAY=MO,TU,WE,TH") + in_zone), "yearly"
    yield "a zone that never does", calendar(ZONE("BYMONTH=2;BYMONTHDAY=30") + in_zone), "yearly"
    yield "deep components", calendar("BEGIN:A\n" * 10**5 + "END:A\n" * 10**5), "nested"
    yield "many components", calendar("BEGIN:A\nEND:A\n" * 10**5), "components"
    yield "many values", calendar(EVENT("CATEGORIES:" + "a," * 3_000_000 + "\n")), "values"

    yield "blank lines", elements("\n" * 10**6), "no orbital elements"
    yield "millions of objects", elements("[" + "{}," * 5_000_000 + "{}]"), "brackets"
    yield "deep JSON", elements("[{" + '"a":{' * 10**6), "nested too deeply"
    yield "deep XML", elements("<a>" * 10**6), "nested more than"
    entities = '<!DOCTYPE a [<!ENTITY b "bb"><!ENTITY c "&b;&b;">]><a>&c;</a>'
    yield "XML entities", elements(entities), "entities"
    tags = "".join(f"<t{n}/>" for n in range(5000))
    yield "a long namespace", elements(f'<a xmlns="{"n" * 10**6}">{tags}</a>'), "no orbital"


def main(folder):
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + SPARE_BYTES, mapped + SPARE_BYTES))
    for name, attempt, expected in cases(folder):
        signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)  # It ends the process.
        try:
            attempt()
            outcome = "accepted"
        except (BadInput, TransportError) as refusal:
            outcome = str(refusal)[:300]
        seconds = HANG_SECONDS - signal.setitimer(signal.ITIMER_PROF, 0)[0]
        print(json.dumps([name, expected, outcome, round(max(0, seconds), 3)]), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
