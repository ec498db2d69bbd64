"""What grows with time stays within the bounds in docs/reliability.md."""

import os
import subprocess
import sys

import sqlalchemy as sql

from edge_agent.hub import alerts, publishing
from edge_agent.hub import enrol as hub_enrol
from edge_agent.node import disk, mail
from edge_agent.relay import uplink
from store import audit, outbox, schema
from store.files import replacing
from store.outbox import State
from tests.support import RECIPE, Bench, rows, settle, train

KILLED_WRITER = """
import os, pathlib, sys
from store.files import replacing
with replacing(pathlib.Path(sys.argv[1])) as file:
    file.write(bytes(100_000))
    file.flush()
    os._exit(9)
"""


def orphans(home):
    keys = [key.parent for table in schema.metadata.tables.values() for key in table.foreign_keys]
    with home.read() as tx:
        owned = {tx.fact("frozen_id"), tx.fact("residual", [None])[0]}
        for column in keys:
            if column.references(schema.blobs.c.id):
                owned |= set(tx.connection.scalars(sql.select(column)))
        return set(tx.connection.scalars(sql.select(schema.blobs.c.id))) - owned


def with_weights(home):
    return [version.number for version in rows(home, "versions") if version.weights_id]


def test_rounds_through_a_relay_leave_nothing_past_its_bound(tmp_path, monkeypatch):
    for module, name in ((audit, "KEPT_ENTRIES"), (mail, "KEPT_INBOX"), (outbox, "KEPT_HISTORY")):
        monkeypatch.setattr(module, name, 3)
    monkeypatch.setattr(publishing, "KEPT_VERSIONS", 2)
    # All versions score alike, or chance would decide how old the last good one is.
    recipe = RECIPE + "def metric(output, target): return output.new_zeros(len(output))"
    bench = Bench(tmp_path, recipe, training={"steps": 2})
    hub, relay = bench.hub, bench.relay()
    agent = bench.agent(records=100, hub=relay)
    sizes = []
    for _ in range(8):
        train(agent)
        bench.carry(agent, relay)
        uplink.pass_up(relay, None, forced=True)
        bench.carry(relay, hub)
        bench.aggregate()
        bench.carry(hub, relay)
        bench.carry(relay, agent)
        settle(agent)
        sizes.append([len(rows(home, "blobs")) for home in (hub, relay, agent)])

    assert sizes[-1] == sizes[-3]
    for home in (hub, relay, agent):
        assert [len(rows(home, table)) for table in ("audit", "inbox", "outbox")] == [3, 3, 3]
        assert with_weights(home)[0] >= 6
        assert len(rows(home, "versions")) == 9
        assert not orphans(home)
    assert len(rows(hub, "updates")) == len(rows(agent, "charges")) == 8
    assert rows(relay, "sums") == []


def test_a_hub_keeps_the_version_that_an_agent_holds_until_it_is_revoked(bench, monkeypatch):
    def publish():
        with bench.hub.write() as tx:
            publishing.republish(bench.hub, tx, tx.find(schema.versions).number, "again")

    monkeypatch.setattr(publishing, "KEPT_VERSIONS", 1)
    bench.agent()
    publish()
    publish()
    assert with_weights(bench.hub) == [0, 2]
    hub_enrol.revoke(bench.hub, "truck")
    publish()
    assert with_weights(bench.hub) == [3]


def test_late_and_unanswered_bundles_are_pruned_and_waiting_ones_never(bench, monkeypatch):
    monkeypatch.setattr(outbox, "KEPT_HISTORY", 4)
    monkeypatch.setattr(outbox, "KEPT_BODIES", 2)
    agent = bench.agent()

    def add(number, kind):
        entry = 0, tx.fact("hub_id"), kind, bytes([number]), b"bundle", {}
        added = outbox.add(tx, *entry, sequence=number, body_id=tx.add_blob(b"body"))
        return tx.get(schema.outbox, id=added)

    with agent.write() as tx:
        _waiting, late = add(1, "update"), add(2, "report")
        for number in range(3, 16):
            row = add(number, "update" if number < 9 else "report")
            outbox.settle(tx, 0, late if number == 14 else row, State.DELIVERED, "")
    kept = {row.id: row.body_id is not None for row in rows(agent, "outbox")}
    assert kept == {1: True, 7: True, 8: True, 12: False, 13: False, 14: True, 15: False}
    assert not orphans(agent)


def test_alerts_and_the_length_of_a_log_entry_are_bounded(bench, monkeypatch):
    monkeypatch.setattr(alerts, "KEPT_ALERTS", 2)
    with bench.hub.write() as tx:
        for _ in range(5):
            alerts.add(bench.hub, tx, alerts.Kind.CHANGED, "x" * 10_000)
    assert [alert.id for alert in rows(bench.hub, "alerts")] == [4, 5]
    assert len(rows(bench.hub, "audit")[-1].message) == audit.LONGEST_MESSAGE


def test_a_killed_writer_s_file_is_swept_and_a_living_one_s_is_not(bench):
    paths = bench.hub.paths
    for path in (paths.deployed, paths.identity):
        assert subprocess.run([sys.executable, "-c", KILLED_WRITER, path]).returncode == 9
    old, new = paths.emcon / ".old.partial", paths.emcon / ".new.partial"
    old.touch()
    new.touch()
    os.utime(old, (0, 0))
    assert len(list(paths.folder.rglob("*.partial"))) == 4
    with replacing(paths.deployed) as file:
        file.write(bytes(100_000))
        file.flush()
        disk.sweep(bench.hub)
    assert paths.deployed.stat().st_size == 100_000
    assert list(paths.folder.rglob("*.partial")) == [new]


def test_doctor_takes_no_unmasked_update_for_damage(tmp_path, cli):
    agent = Bench(tmp_path, aggregation={"secure": True}).agent(records=100)
    train(agent)
    assert "Every waiting bundle is whole" in cli(agent, "doctor")
