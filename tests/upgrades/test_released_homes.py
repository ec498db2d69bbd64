"""Homes as a release left them: two versions in, with one update buffered at the hub, one queued,
a run interrupted and a grant unused. From schema 3 there is also an unread stick, written by the
truck and the hub. Their keys and records were made up for this test, by write_fixture.py."""

import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from edge_agent.node import courier, keys
from edge_agent.roles import role_of
from edge_agent.worker import recipes
from store import schema
from tests.support import Bench, rows, settle, slots, train, weights

NAMES = ("hub", "truck", "boat", "late")
ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


def contents(path):
    with closing(sqlite3.connect(path)) as database:
        database.row_factory = sqlite3.Row
        listing = (
            "SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'alembic_version'"
        )
        return {
            name: [dict(row) for row in database.execute(f"SELECT * FROM {name}")]
            for (name,) in database.execute(listing).fetchall()
        }


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def released(request, tmp_path):
    bench = Bench(tmp_path / "new")
    bench.folder = tmp_path / "released"
    with tarfile.open(request.param) as archive:
        archive.extractall(bench.folder, filter="data")
    bench.hub = bench.home("hub")
    return bench


@pytest.mark.parametrize("name", NAMES)
def test_migrating_keeps_every_value(released, name):
    home = released.home(name)
    before = contents(home.paths.database)
    with home.read() as tx:
        revision = tx.connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
    after = contents(home.paths.database)
    assert revision == schema.REVISION
    for table, found in before.items():
        kept = [
            {key: new[key] for key in old} for old, new in zip(found, after[table], strict=True)
        ]
        assert kept == found


@pytest.mark.parametrize("rotations", [0, 2])
def test_the_fleet_goes_on_where_it_stopped(released, rotations):
    truck, boat, late = map(released.home, NAMES[1:])
    for home in [released.hub, truck, boat, late] * rotations:
        keys.rotate(home)
        courier.export(home, role_of(home), released.folder / "lost")
    recipes.join(late, released.folder / "late.grant", released.recipe)
    train(boat)
    assert [block.runs for block in rows(boat, "blocks")] == [4]
    for agent in (truck, boat):
        released.carry(agent, released.hub)
    assert released.aggregate() == 3
    for agent in (truck, boat, late):
        released.carry(released.hub, agent)
        settle(agent)
        assert slots(agent)["deployed"] == 3
        assert weights(agent).tobytes() == weights(released.hub).tobytes()
    assert [update.state for update in rows(released.hub, "updates")] == ["counted"] * 7
    assert rows(released.hub, "versions")[-1].score > 0.9


@pytest.mark.parametrize("released", ARCHIVES[1:], indirect=True, ids=lambda path: path.name)
@pytest.mark.parametrize("rotates", [None, "hub", "truck"])
def test_a_stick_written_by_a_release_is_read_and_its_update_counts_once(released, rotates):
    hub, truck = released.hub, released.home("truck")
    if rotates:
        keys.rotate({"hub": hub, "truck": truck}[rotates])
    tallies = [courier.take_in(to, role_of(to), released.folder / "stick") for to in (hub, truck)]
    assert [tally.faults for tally in tallies] == [[], []]
    assert tallies[0].kinds["update"] == 1
    released.carry(hub, truck)
    assert not released.carry(truck, hub).faults
    assert released.aggregate() == 3
    released.carry(hub, truck)
    assert [update.state for update in rows(hub, "updates")] == ["counted"] * 6
    assert [row.state for row in rows(truck, "outbox", kind="update")] == ["counted"] * 3


@pytest.mark.parametrize("released", ARCHIVES[:2], indirect=True, ids=lambda path: path.name)
def test_an_update_queued_by_a_release_does_not_leave_once_attestation_is_demanded(released, cli):
    """Before schema 4, no body was kept to seal again."""
    truck = released.home("truck")
    cli(truck, "config", "set", "attestation.measurements", "5a" * 48)
    for _ in range(2):
        assert "update" not in released.carry(truck, released.hub).kinds
        assert "an earlier release sealed it" in cli(truck, "outbox", "list", "--json")[0]["reason"]
        keys.rotate(truck)
