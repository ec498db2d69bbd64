"""Writes the homes that later releases must open. Run it at each release that stores anything new:

    python tests/upgrades/write_fixture.py tests/upgrades

It uses whichever edge-agent and tests it can import, and names the archive by their schema. The
keys and records are made up. test_released_homes.py says what `first_fleet` leaves, and
test_released_work.py takes up the rest.
"""

import json
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import edge_agent
from edge_agent.agent import enrol as agent_enrol
from edge_agent.hub import enrol as hub_enrol
from edge_agent.hub.attested import Attester, Image
from edge_agent.node import courier, emcon, keys, windows
from edge_agent.readers.elements import read_satellites
from edge_agent.readers.window_files import read_windows
from edge_agent.relay import uplink
from edge_agent.roles import role_of
from edge_agent.training.recipe import Recipe
from scheduler.emcon import SILENT, Level, Mode
from scheduler.passes import Passes, parse_site
from scheduler.units import DAY, HOUR
from scheduler.windows import Always, Once, Radio, Repeating, timeline
from store import schema
from tests.attestation.forge import SnpChip, Tsm
from tests.edge_agent.readers.test_calendar_files import calendar
from tests.edge_agent.readers.test_elements import tle
from tests.edge_agent.relay.steps import queue, send
from tests.edge_agent.secure.test_rounds import Fleet
from tests.edge_agent.training.features.test_keeping import FROZEN
from tests.support import Bench, blobs, recipe_of, start_training, train
from tests.upgrades.calls import call, open_always

WIDE = recipe_of("nn.Sequential(nn.Linear(8, 200), nn.Linear(200, 3))")
LEFT_OVER = ("data-*", "stick-*", "holdout.npz", "tsm", "*.request", "*/*.grant")


def first_fleet():
    bench = Bench(Path(), holdout=blobs(300, seed=99))
    truck, boat = bench.agent("truck", 300), bench.agent("boat", 300)
    for _ in range(2):
        bench.round(truck, boat)
    train(boat)
    bench.carry(boat, bench.hub)
    train(truck)
    interrupt_run(boat)
    agent_enrol.init(bench.home("late"), "late", Path("late.request"))
    hub_enrol.enrol(bench.hub, [Path("late.request")], Path())
    for home in truck, bench.hub:
        export(home, "stick")


def rotated():
    """The truck has followed the hub's first rotation. Neither knows of the other's newest keys."""
    bench = Bench(Path("rotated"))
    truck = bench.agent(records=300)
    keys.rotate(bench.hub)
    bench.round(truck)
    train(truck)
    for home in truck, bench.hub:
        keys.rotate(home)
    export(truck, bench.folder / "stick")
    return bench, {
        "fingerprints": [home.identity.public.fingerprint for home in (bench.hub, truck)]
    }


def relayed():
    """Its uplink is shut, so the relay adds the truck's updates to an open sum."""
    bench = Bench(Path("relayed"), aggregation={"momentum": 0, "look_ahead": 0})
    relay = bench.relay()
    truck = bench.agent(hub=relay)
    for _ in range(uplink.MOST_BUFFERED):
        send(bench, truck, relay, 0.1)
    assert uplink.pass_up(relay, None, forced=False) == []
    return bench, {}


def secure(stage):
    """Each kind of message waits on a stick, at one of the two stages."""
    bench = Fleet(Path(stage))
    stick, (first, second, _, last) = bench.folder / "stick", bench.agents
    bench.open()
    if stage == "uploading":
        bench.contact(first)
        bench.carry(bench.hub, second)
        export(second, stick)
    else:
        bench.contact(*bench.agents)
        bench.step()
        bench.contact(first)
        bench.carry(bench.hub, second)
        train(last)
        for home in second, last:
            export(home, stick)
    export(bench.hub, stick)
    return bench, {}


def ordered():
    bench = Bench(Path("ordered"))
    truck, now = bench.agent(), bench.clock.wall
    queue(truck)
    Path("data-sky").write_text("RELAY 1\n" + tle(day="014"))
    event = "DTSTART;TZID=Europe/Oslo:20270116T090000 DURATION:PT20M RRULE:FREQ=DAILY;INTERVAL=2"
    Path("data-diary").write_text(calendar(event))
    rules = [
        (Always(), Radio(300)),
        (Once(now + HOUR, now + 2 * HOUR), Radio(64_000, 0.7, 256, 50_000, "192.0.2.1:4500")),
        (Repeating(2 * HOUR, 1200, DAY), Radio(9600)),
        (
            Passes(read_satellites(Path("data-sky"), None), parse_site("33,-118,30"), 10),
            Radio(2400),
        ),
        (read_windows(Path("data-diary"), now)[0].rule, Radio(19_200)),
    ]
    with truck.write() as tx:
        windows.add(tx, rules)
        coming = timeline(windows.sources(tx), now, now + 4 * DAY)
    bravo = Level("bravo", Mode.RESTRICTED, 10_000, 15.0, ("update",))
    emcon.name_levels(truck.orders, (bravo,))
    emcon.set_standing(truck.orders, bravo)
    emcon.add_order(truck.orders, SILENT, 6 * HOUR)
    emcon.add_order(truck.orders, SILENT, Once(now + 8 * HOUR, now + 9 * HOUR))
    emcon.add_order(truck.orders, SILENT, Repeating(now + 12 * HOUR, HOUR, DAY))
    return bench, {"windows": [[each.start, each.end, each.radio.rate_bps] for each in coming]}


def cut():
    bench = Bench(Path("cut"), WIDE, codec={"uplink_step": 1})
    truck = bench.agent(records=100)
    open_always(truck, datagram_bytes=160)
    call(truck, bench.hub, seconds=10)
    size = train(truck)["bytes"]
    call(truck, bench.hub, seconds=60, cut_after=size // 160)
    return bench, {}


def frozen():
    bench = Bench(Path("frozen"), FROZEN, training={"batch_size": 64, "steps": 4})
    train(truck := bench.agent(records=100))
    assert any(truck.paths.records.glob("*.features"))
    return bench, {}


def attested():
    """The truck has checked the hub's evidence, and its update is sealed to that guest."""
    chip = SnpChip()
    demand = {"measurements": [chip.measurement], "roots": [chip.root]}
    bench = Bench(Path("attested"), attestation=demand)
    truck = bench.agent()
    with Tsm(bench.folder / "tsm", chip) as tsm:
        Attester(bench.hub, Image(tsm=tsm.root)).attend()
    bench.carry(bench.hub, truck)
    send(bench, truck, bench.hub)
    queue(truck)
    # The same chip has to answer when the hub next starts.
    secret = {"key": chip.key.private_numbers().private_value, "id": chip.chip_id.hex()}
    return bench, {"chip": secret | {"chain": [each.hex() for each in chip.chain]}}


def interrupt_run(home):
    run = start_training(home)
    next(run)
    run.close()


def export(home, stick):
    courier.export(home, role_of(home), Path(stick))


def installed(path):
    """A home notes where its recipe came from, which must not be this machine's folder."""
    return Recipe({"source": path.read_text(), "origin": f"/srv/edge-agent/{path.name}"})


def anonymous(entry):
    if any(Path(entry.name).match(pattern) for pattern in LEFT_OVER):
        return None
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(destination):
    print(f"written by {edge_agent.__file__}")
    archive = destination.absolute() / f"schema-{schema.REVISION}.tar.xz"
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Recipe.from_file = installed
        first_fleet()
        stages = secure("uploading"), secure("unmasking")
        for bench, notes in rotated(), relayed(), *stages, ordered(), cut(), frozen(), attested():
            notes["clock"] = bench.clock.wall, bench.clock.uptime
            (bench.folder / "notes.json").write_text(json.dumps(notes))
        # Exclusive, since an archive that a release wrote is never written again.
        with tarfile.open(archive, "x:xz") as packed:
            for name in sorted(Path().iterdir()):
                packed.add(name, filter=anonymous)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
