import sqlite3

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from store import outbox, records, schema
from store.database import Database
from store.errors import DamagedError, StoreError
from store.files import replacing


@pytest.fixture
def database(tmp_path):
    return Database.create(tmp_path / "odd name %20?#.db")


def test_the_migrations_build_the_schema(database):
    with database.read() as tx:
        assert compare_metadata(MigrationContext.configure(tx.connection), schema.metadata) == []


def test_commits_are_made_to_survive_a_power_cut(database):
    with database.read() as tx:
        names = ("journal_mode", "synchronous", "foreign_keys")
        found = [tx.connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in names]
    assert found == ["delete", 3, 1]


def test_an_error_undoes_rows_and_tables_alike(database):
    def fail():
        with database.write() as tx:
            tx.set_fact("kept", True)
            tx.connection.exec_driver_sql("DROP TABLE audit")
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    with database.read() as tx:
        assert tx.fact("kept") is None
        assert tx.all(schema.audit) == []


def test_a_writer_holds_the_lock_from_its_first_read(database):
    other = Database.open(database.path, patience=0)
    with database.write(), pytest.raises(StoreError, match="locked"), other.write():
        pass


@pytest.mark.parametrize("content", [None, b"", b"not a database" * 100])
def test_a_missing_or_damaged_database_is_never_replaced(tmp_path, content):
    path = tmp_path / "node.db"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(StoreError):
        Database.open(path)
    assert (path.read_bytes() if path.exists() else None) == content


def test_a_newer_schema_is_refused(database):
    with sqlite3.connect(database.path) as raw:
        raw.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StoreError, match="newer edge-agent"):
        Database.open(database.path)


def test_a_begun_transfer_goes_first_and_then_the_newest(database):
    with database.write() as tx:
        tx.insert(schema.peers, node_id=b"p", name="hub", public_identity=b"")
        for number in range(4):
            outbox.add(tx, 0, b"p", "update", bytes([number]), b"body", {})
        tx.update(schema.outbox, {"id": 2}, begun=True)
        tx.update(schema.outbox, {"id": 4}, state="held")
        assert [row.id for row in outbox.pending(tx)] == [2, 3, 1, 4]
        outbox.settle(tx, 1, tx.get(schema.outbox, id=2), outbox.State.DELIVERED, "done")
        assert len(tx.all(schema.blobs)) == len(outbox.pending(tx)) == 3


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")

    def fail():
        with replacing(path) as file:
            file.write(b"half")
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_records_of_any_size_are_read_back_by_position(tmp_path):
    written = [b"one", b"", b"three" * 1000]
    records.write_records(tmp_path / "r", written)
    assert records.read_records(tmp_path / "r", [2, 0, 1]) == [written[2], written[0], b""]


def test_a_read_never_recalls_what_another_process_or_a_rollback_has_undone(database):
    def fact():
        with database.read() as tx:
            return tx.fact("key")

    def fail():
        with database.write() as tx:
            tx.set_fact("key", "undone")
            assert tx.fact("key") == "undone"
            raise KeyError

    seen = [fact()]
    with Database.open(database.path).write() as tx:
        tx.set_fact("key", "theirs")
    seen.append(fact())
    with pytest.raises(KeyError):
        fail()
    assert [*seen, fact()] == [None, "theirs", "theirs"]


def test_a_reader_holds_its_lock_even_when_it_recalls_every_answer(database):
    other = Database.open(database.path, patience=0)

    def change():
        with other.write() as tx:
            tx.set_fact("key", 1)

    with database.read(), pytest.raises(StoreError, match="locked"):
        change()


def test_a_commit_that_times_out_leaves_no_lock_behind(database):
    hasty, other = (Database.open(database.path, patience=0) for _ in range(2))
    with database.read(), pytest.raises(StoreError, match="locked"), hasty.write() as tx:
        tx.set_fact("key", "lost")
    with other.write() as tx:
        assert tx.fact("key") is None


def test_nothing_more_of_a_joint_commit_is_kept_once_a_full_disk_has_undone_it(database):
    def fill_and_go_on():
        with database.one_commit():
            with pytest.raises(StoreError, match="disk is full"), database.write() as tx:
                tx.add_blob(bytes(100_000))
            with database.write() as tx:
                tx.set_fact("key", "half")

    with database.read() as tx:
        tx.connection.exec_driver_sql("PRAGMA max_page_count = 1")
    with pytest.raises(StoreError, match="joint commit"):
        fill_and_go_on()
    with database.read() as tx:
        assert tx.fact("key") is None


@pytest.mark.parametrize(
    ("whole", "harmed"),
    [
        (b"steps_done", b"steps_dome"),
        (b"CREATE TABLE runs", b"CREATE T\xc1BLE runs"),
        (b"\0\0\0\4\0\0\0\0\0\0\0\0\0\0\0\1", b"\0\0\0\7\0\0\0\0\0\0\0\0\0\0\0\1"),
    ],
    ids=["a column's name", "not text", "the format number"],
)
def test_damage_to_the_schema_itself_is_marked(database, whole, harmed):
    database.close()
    database.path.write_bytes(database.path.read_bytes().replace(whole, harmed))
    with pytest.raises(DamagedError):
        Database.open(database.path).check()
    assert database.fault()
