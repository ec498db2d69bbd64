"""What a later release wrote is refused with advice to upgrade, and is still whole afterwards."""

import json
import sqlite3
from contextlib import closing, contextmanager

import cbor2
import pytest

from edge_agent.node import enrolment, messages
from edge_agent.node.node import Node
from edge_agent.roles import role_of
from store.errors import StoreError
from tests.edge_agent.relay.steps import outcomes, queue
from tests.processes.field import command
from tests.support import rows
from tests.upgrades.calls import call, open_always
from transport import bundle

UPGRADE = "upgrade edge-agent"


@pytest.fixture
def truck(bench):
    truck = bench.agent()
    queue(truck)
    return truck


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def unchanged(folder):
    before = files(folder)
    yield
    assert files(folder) == before


def set_schema(home, revision):
    with closing(sqlite3.connect(home.paths.database)) as database, database:
        database.execute("UPDATE alembic_version SET version_num = ?", [revision])


def uses(folder):
    return [
        ("doctor",),
        ("keys", "rotate"),
        ("courier", "export", folder / "stick"),
        ("courier", "import", folder),
        ("init", "--name", "truck", "--out", folder / "again.request", "--new-keys"),
    ]


def test_a_newer_schema(bench, truck, cli):
    set_schema(truck, "9000")
    with unchanged(bench.folder):
        assert UPGRADE in command(truck, "run", status=1)
        for words in [
            *uses(bench.folder),
            ("status",),
            ("train",),
            ("config", "set", "link.hub", "a:1"),
        ]:
            assert UPGRADE in cli(truck, *words, status=1)
    stored = truck.paths.database.read_bytes()
    assert "EMCON is silent" in cli(truck, "emcon", "set", "silent")
    assert truck.paths.database.read_bytes() == stored


def test_a_running_node_stops_when_a_later_release_migrates_its_store(truck):
    open_always(truck)
    node = Node(truck, role_of(truck), pytest.fail, pytest.fail)
    set_schema(truck, "9000")
    with unchanged(truck.paths.folder), pytest.raises(StoreError, match=UPGRADE):
        node.advance()


def test_a_newer_identity(bench, truck, cli):
    truck.paths.identity.write_bytes(b"\x83" + bytes(2000))
    with unchanged(bench.folder):
        assert UPGRADE in command(truck, "run", status=2)
        for words in uses(bench.folder):
            assert UPGRADE in cli(truck, *words, status=1 if words == ("doctor",) else 2)


def test_newer_orders_mean_silent_and_are_kept(truck, cli):
    open_always(truck)
    path = truck.paths.emcon / "orders.json"
    known = path.read_bytes()
    path.write_text(json.dumps({"format": 2, "sectors": []}))
    with unchanged(truck.paths.emcon):
        Node(truck, role_of(truck), pytest.fail, pytest.fail).advance()
        assert cli(truck, "status", "--json")["emcon"] == "silent"
        for words in ("status",), ("emcon", "show"), ("outbox", "list"):
            assert UPGRADE in cli(truck, *words)
        for words in ("set", "open"), ("set", "silent", "--for", "1h"), ("cancel", 1):
            assert UPGRADE in cli(truck, "emcon", *words, status=1)
        assert UPGRADE in cli(truck, "clock", "confirm", status=1)

    # This order needs no file, and so it still holds after the upgrade.
    newer = path.read_bytes()
    assert "are gone" not in cli(truck, "emcon", "set", "silent")
    assert path.read_bytes() == newer
    path.write_bytes(known)
    assert cli(truck, "status", "--json")["emcon"] == "silent"


@pytest.mark.parametrize("more_fields", [[], [b"more"]])
def test_a_newer_request(bench, truck, cli, more_fields):
    path = bench.folder / "truck.request"
    kind, _, *rest = cbor2.loads(path.read_bytes())
    path.write_bytes(cbor2.dumps([kind, 2, *rest, *more_fields]))
    with unchanged(bench.folder):
        assert UPGRADE in cli(bench.hub, "hub", "enroll", path, "--out", bench.folder, status=2)


def test_a_newer_grant(bench, truck, cli, monkeypatch):
    path = bench.folder / "truck.grant"
    grant = enrolment.read_grant(path, truck.identity)[1]

    def write(*more_fields):
        fields = (*grant, *more_fields)
        path.write_bytes(enrolment.make_grant(bench.hub.identity, truck.identity.public, fields))

    write(b"more")
    with pytest.raises(enrolment.BadInput, match=UPGRADE):
        enrolment.read_grant(path, truck.identity)
    monkeypatch.setattr(enrolment, "_FORMAT", 2)
    write()
    with unchanged(bench.folder):
        assert UPGRADE in cli(truck, "join", path, "--recipe", bench.recipe, status=2)


@pytest.fixture(params=["version", "suite", "kind", "field"])
def later_release(request, monkeypatch):
    """Inside it, this program writes and reads updates as a later one might."""

    @contextmanager
    def running():
        with monkeypatch.context() as patch:
            match request.param:
                case "version":
                    patch.setattr(bundle, "FORMAT_VERSION", bundle.FORMAT_VERSION + 1)
                case "suite":
                    patch.setattr(bundle, "_SUITE_ID", 2)
                case "kind":
                    seal, unseal = bundle.seal, bundle.unseal
                    patch.setattr(bundle, "seal", lambda *a: seal(*a[:2], f"{a[2]}2", a[3]))
                    patch.setattr(bundle, "unseal", lambda *a: ("update", unseal(*a)[1]))
                case "field":
                    decode = messages.decode_kind
                    patch.setattr(messages, "encode", lambda body: cbor2.dumps([*body, None]))
                    patch.setattr(
                        messages,
                        "decode_kind",
                        lambda kind, data: decode(kind, cbor2.dumps(cbor2.loads(data)[:-1])),
                    )
            yield

    return running


def test_a_newer_bundle_stays_on_its_stick_and_with_its_sender(bench, cli, later_release):
    truck, stick = bench.agent(), bench.folder / "stick"
    open_always(truck)  # Its schedule arrives, so the stick comes back with a receipt.
    with later_release():
        queue(truck)
    cli(truck, "courier", "export", stick)
    carried = files(stick)
    assert UPGRADE in cli(bench.hub, "courier", "import", stick, status=2)
    assert "1 receipt" in cli(bench.hub, "courier", "export", stick)
    assert files(stick).items() >= carried.items()
    cli(truck, "courier", "import", stick)
    assert [(row.kind, row.state) for row in rows(truck, "outbox")] == [
        ("update", "waiting"),
        ("schedule", "delivered"),
    ]


@pytest.mark.parametrize("datagram_bytes", [128, 1232])
def test_a_newer_bundle_gets_no_receipt_by_link_until_the_upgrade(
    bench, cli, later_release, datagram_bytes
):
    truck = bench.agent()
    open_always(truck, datagram_bytes)
    call(truck, bench.hub, seconds=60)
    with later_release():
        queue(truck)
    sent = call(truck, bench.hub, seconds=3600)
    assert [state for state, _ in outcomes(truck)] == ["waiting"]
    assert sum(UPGRADE in entry["message"] for entry in cli(bench.hub, "log", "--json")) == 1
    assert sum(map(len, sent)) < 10_000

    with later_release():
        call(truck, bench.hub, seconds=60)
    assert [state for state, _ in outcomes(truck)] == ["delivered"]
    assert [update.state for update in rows(bench.hub, "updates")] == ["buffered"]
