"""Work that a release left half done, from schema 5 on. write_fixture.py says how it began."""

import json
import tarfile
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from edge_agent.hub.attested import Attester, Image
from edge_agent.node import courier, emcon, windows
from edge_agent.roles import role_of
from edge_agent.training.features.split import Backbone
from scheduler.units import DAY, HOUR
from scheduler.windows import timeline
from tests.attestation.forge import SnpChip, Tsm
from tests.edge_agent.relay.steps import moved_by_round, pass_down, pass_up
from tests.support import Bench, FakeClock, accuracy, rows, settle, slots, train, weights
from tests.upgrades.calls import call

ARCHIVES = [
    path for path in sorted(Path(__file__).parent.glob("*.tar.xz")) if path.name >= "schema-0005"
]


class Released(Bench):
    def __init__(self, folder):
        self.folder, self._names, self.clock = folder, iter(range(1000)), FakeClock()
        self.notes = json.loads((folder / "notes.json").read_text())
        self.clock.wall, self.clock.uptime = self.notes["clock"]
        self.hub, self.truck = self.home("hub"), self.home("truck")

    def read_stick(self, home):
        tally = courier.take_in(home, role_of(home), self.folder / "stick")
        assert not tally.faults
        return tally.kinds

    def exchange(self, *agents):
        for agent in agents:
            assert not self.carry(self.hub, agent).faults
            assert not self.carry(agent, self.hub).faults


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def released(request, tmp_path):
    def unpack(story):
        with tarfile.open(request.param) as archive:
            members = [each for each in archive if each.name.startswith(f"{story}/")]
            archive.extractall(tmp_path, members, filter="data")
        return Released(tmp_path / story)

    return unpack


def states(agent):
    return [row.state for row in rows(agent, "outbox", kind="update")]


def assert_holds(bench, agent, version):
    assert slots(agent)["global"] == version
    assert weights(agent).tobytes() == weights(bench.hub).tobytes()


def test_rotated_keys_are_followed_and_retired_ones_still_open_mail(released):
    bench = released("rotated")
    fingerprints = [home.identity.public.fingerprint for home in (bench.hub, bench.truck)]
    assert fingerprints == bench.notes["fingerprints"]
    assert bench.read_stick(bench.hub).keys() >= {"key change", "update"}
    assert bench.aggregate() == 2
    bench.exchange(bench.truck)
    assert states(bench.truck) == ["counted"] * 2
    assert_holds(bench, bench.truck, 2)


def test_a_relay_s_open_sum_is_passed_up_and_counts(released):
    bench = released("relayed")
    relay = bench.home("relay")
    assert [row.sequence for row in rows(relay, "sums")] == [None]
    pass_up(bench, relay)
    assert moved_by_round(bench) == pytest.approx(0.1, rel=0.01)
    pass_down(bench, relay, bench.truck)
    assert states(bench.truck) == ["counted"] * 8
    assert_holds(bench, bench.truck, 1)


@pytest.mark.parametrize(
    ("stage", "carried"),
    [("uploading", {"invitation", "update"}), ("unmasking", {"roll", "shares", "offer"})],
)
def test_a_secure_round_ends_in_a_good_model(released, stage, carried):
    bench = released(stage)
    agents = [bench.home(f"truck-{n}") for n in range(4)]
    assert {kind for home in (bench.hub, *agents) for kind in bench.read_stick(home)} >= carried
    for _ in range(3):
        bench.exchange(*agents)
        bench.aggregate(forced=False)
    for agent in agents:
        assert states(agent)[0] == "counted"
        assert_holds(bench, agent, 1)
    flat = weights(bench.hub)
    assert accuracy({"weight": flat[:24].reshape(3, 8), "bias": flat[24:]}) > 0.9


def test_orders_run_their_course(released):
    bench = released("ordered")
    book, silent_hours = bench.truck.orders, []
    bench.clock.advance(HOUR / 2)
    for hour in range(40):
        level = book.keep_time().orders.level
        if level.name == "silent":
            silent_hours.append(hour)
        else:
            assert level == book.read().level_named("bravo")
            assert emcon.describe_level(level) == (
                "bravo (restricted; 10 kB an hour; 15s on air an hour; only update)"
            )
        bench.clock.advance(HOUR)
    assert silent_hours == [0, 1, 2, 3, 4, 5, 8, 12, 36]


def test_windows_of_each_kind_open_when_they_did(released):
    bench = released("ordered")
    with bench.truck.read() as tx:
        coming = timeline(windows.sources(tx), bench.clock.wall, bench.clock.wall + 4 * DAY)
    found = [[each.start, each.end, each.radio.rate_bps] for each in coming]
    assert found == [pytest.approx(each, abs=1) for each in bench.notes["windows"]]
    assert len({rate for _, _, rate in found}) == 5


def test_a_half_received_update_resumes(released):
    bench = released("cut")
    (waiting,) = rows(bench.truck, "outbox", kind="update")
    (part,) = bench.hub.paths.incoming.rglob("*.part")
    symbol_bytes = int(part.stem.rpartition("-")[2])
    sent = call(bench.truck, bench.hub, seconds=60)
    assert sum(len(datagram) > symbol_bytes for datagram in sent) < waiting.bytes / symbol_bytes
    assert not part.exists()
    assert bench.aggregate() == 1
    call(bench.truck, bench.hub, seconds=60)
    assert states(bench.truck) == ["counted"]
    assert_holds(bench, bench.truck, 1)


def test_stored_features_are_used(released, monkeypatch):
    bench = released("frozen")
    (path,) = bench.truck.paths.records.glob("*.features")
    stored, sizes, compute = path.read_bytes(), [], Backbone.__call__
    monkeypatch.setattr(
        Backbone, "__call__", lambda self, x: sizes.append(len(x)) or compute(self, x)
    )
    train(bench.truck)
    assert 0 < max(sizes) < 20  # Only the few made-up records that check the split.
    assert path.read_bytes() == stored
    bench.carry(bench.truck, bench.hub)
    assert bench.aggregate() == 1
    bench.carry(bench.hub, bench.truck)
    settle(bench.truck)
    assert states(bench.truck) == ["counted"] * 2
    assert_holds(bench, bench.truck, 1)


def test_evidence_still_holds_and_updates_reach_the_restarted_guest(released):
    bench = released("attested")
    assert bench.carry(bench.truck, bench.hub).kinds["update"] == 1

    chip, noted = SnpChip(), bench.notes["chip"]
    chip.key = ec.derive_private_key(noted["key"], ec.SECP384R1())
    chip.chip_id, chip.chain = bytes.fromhex(noted["id"]), tuple(map(bytes.fromhex, noted["chain"]))
    with Tsm(bench.folder / "tsm", chip) as tsm:
        Attester(bench.hub, Image(tsm=tsm.root)).attend()
    bench.exchange(bench.truck)
    assert bench.aggregate() == 1
    bench.exchange(bench.truck)
    assert states(bench.truck) == ["counted"] * 2
