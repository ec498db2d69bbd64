"""The tables. A change here needs a migration; a test compares the two.

Times named `*_at` are UTC seconds, and only ever shown. Where a duration decides something, the
column holds a whole clock reading instead, so that a clock step cannot change it.
"""

from typing import Any

import cbor2
from sqlalchemy import (
    Boolean,
    Column,
    Dialect,
    Float,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)

REVISION = "0005"

metadata = MetaData()


class UndecodableError(Exception):
    """A stored value is not what was written."""


class Structure(TypeDecorator[Any]):
    """Lists, maps and scalars, kept as CBOR."""

    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> bytes | None:
        return None if value is None else cbor2.dumps(value)

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> Any:
        try:
            return None if value is None else cbor2.loads(value)
        except (cbor2.CBORError, TypeError, ValueError) as error:
            raise UndecodableError("a stored value cannot be decoded") from error


def _required(name: str, kind: Any, default: Any = None) -> Column[Any]:
    return Column(name, kind, nullable=False, default=default)


def _serial() -> Column[int]:
    return Column("id", Integer, primary_key=True)


def _blob(name: str) -> Column[int]:
    return Column(name, ForeignKey("blobs.id"), index=True)


def _peer() -> Column[bytes]:
    return Column("peer_id", ForeignKey("peers.node_id"), nullable=False)


facts = Table("facts", metadata, Column("key", Text, primary_key=True), Column("value", Structure))

# SQLite rewrites a whole row to change one column, so large values have rows of their own.
blobs = Table("blobs", metadata, _serial(), _required("data", LargeBinary))

audit = Table(
    "audit",
    metadata,
    _serial(),
    _required("at", Float),
    _required("event", Text),
    _required("message", Text),
)

windows = Table(
    "windows",
    metadata,
    _serial(),
    _required("rule", Text),
    _required("radio", Structure),
    sqlite_autoincrement=True,
)

peers = Table(
    "peers",
    metadata,
    Column("node_id", LargeBinary, primary_key=True),
    _required("name", Text),
    _required("public_identity", LargeBinary),
    _required("revoked", Boolean, False),
    Column("address", Structure),
    Column("last_contact_at", Float),
    Column("link_state", LargeBinary),
    # `public_identity` is its first keys, and these are the successions since.
    _required("chain", LargeBinary, b""),
    # The newest generation of this node's keys that it is known to have.
    _required("followed", Integer, 0),
)

outbox = Table(
    "outbox",
    metadata,
    _serial(),
    Column("bundle_id", LargeBinary, nullable=False, unique=True),
    _peer(),
    _required("kind", Text),
    _required("state", Text),
    _required("reason", Text, ""),
    _required("begun", Boolean, False),
    _required("bytes", Integer),
    _blob("blob_id"),
    _required("queued_at", Float),
    Column("settled_at", Float),
    Column("base_version", Integer),
    Column("sequence", Integer, index=True),
    _required("details", Structure),
    # What it takes to seal it again after a change of keys, and the keys that sealed it.
    _blob("body_id"),
    Column("sealing", Structure),
    # In a secure fleet, an update without its masks. It has no sequence until it is masked.
    _blob("plain_id"),
    Index("outbox_by_state", "state", "peer_id"),
    sqlite_autoincrement=True,
)

inbox = Table(
    "inbox",
    metadata,
    _serial(),
    _peer(),
    _required("bundle_id", LargeBinary),
    _required("kind", Text),
    _required("carrier", Text),
    _required("bytes", Integer),
    _required("received_at", Float),
    Index("inbox_by_bundle", "peer_id", "bundle_id", unique=True),
)

versions = Table(
    "versions",
    metadata,
    Column("number", Integer, primary_key=True, autoincrement=False),
    _required("digest", LargeBinary),
    _required("parent", LargeBinary),
    _required("signature", LargeBinary),
    _required("created_at", Float),
    _blob("weights_id"),
    _blob("optimiser_id"),
    _required("cycle", Float, 0.0),
    _required("rate", Float, 1.0),
    _required("withdrawn", Boolean, False),
    Column("passed_trial", Boolean),
    _required("note", Text, ""),
    Column("score", Float),
    Column("class_scores", Structure),
    _required("generation", Integer, 0),  # of the keys that signed it
    Column("guest_key", LargeBinary),  # that its optimiser is sealed to, on an attested hub
)

checkpoints = Table(
    "checkpoints",
    metadata,
    Column("name", Text, primary_key=True),
    Column("version", ForeignKey("versions.number"), nullable=False),
    _blob("progress_id"),
)

blocks = Table(
    "blocks",
    metadata,
    _serial(),
    _required("added_at", Float),
    _required("source", Text),
    _required("tier", Text),
    _required("epsilon_ceiling", Float),
    _required("delta", Float),
    _required("renyi_order", Integer),
    _required("records", Integer),
    _required("runs", Integer, 0),
    _required("renyi_spent", Structure),
    _required("epsilon_spent", Float, 0.0),
    _required("retired", Boolean, False),
    Column("trained_on", Integer),
    Column("file", Text),
    _required("form", Structure),
    _required("vacated", Structure),
    sqlite_autoincrement=True,
)

record_hashes = Table(
    "record_hashes",
    metadata,
    Column("hash", LargeBinary, primary_key=True),
    Column("block_id", ForeignKey("blocks.id"), nullable=False),
    _required("position", Integer),
    sqlite_with_rowid=False,
)

runs = Table(
    "runs",
    metadata,
    _serial(),
    _required("state", Text),
    _required("started", Structure),
    _required("tier", Text),
    _required("records", Integer),
    _required("steps", Integer),
    _required("steps_done", Integer, 0),
    _required("steps_discarded", Integer, 0),
    _required("noise_multiplier", Float),
    _required("expected_batch", Float),
    _required("clip_norm", Float),
    _required("learning_rate", Float),
    _required("proximal_mu", Float),
    _required("seconds", Float, 0.0),
)

charges = Table(
    "charges",
    metadata,
    Column("block_id", ForeignKey("blocks.id"), primary_key=True),
    Column("run_id", ForeignKey("runs.id"), primary_key=True, index=True),
    _required("sample_rate", Float),
)

members = Table(
    "members",
    metadata,
    Column("peer_id", ForeignKey("peers.node_id"), primary_key=True),
    Column("held_version", Integer),
    _required("last_reported", Structure),
    Column("usual_gap", Float),
    _required("updates_received", Integer, 0),
    Column("records", Integer),
    Column("epsilon", Float),
    Column("runs_left", Integer),
    Column("schedule", Structure),
    _required("policy_serial", Integer),
    Column("push_rate", Float),
    _required("pushes", Structure, list),
    _required("alert", Text, ""),
    Column("suspicion", Float),
    Column("distrusted_at", Float),
    # For a relay only: the most agents that its operator lets it count for, and how many it has.
    Column("speaks_for", Integer),
    Column("agents", Integer),
    Column("evidence_serial", Integer),
    Column("voucher", LargeBinary),
    Column("upload_seconds", Float),
)

updates = Table(
    "updates",
    metadata,
    _serial(),
    _peer(),
    _required("sequence", Integer),
    _required("digest", LargeBinary),
    _required("parent", LargeBinary),
    _required("base_version", Integer),
    _required("records", Integer),
    _required("received", Structure),
    _blob("blob_id"),
    Column("state", Text, nullable=False, index=True),
    _required("reason", Text, ""),
    Column("counted_in", Integer),
    Column("staleness", Float),
    Column("norm", Float),
    _required("told", Boolean, False),
    Column("variance", Float),
    Column("cosine", Float),
    Column("effect", Float),
    # How many agents a relay's sum holds; and, on a relay, the sum that an update went into.
    Column("agents", Integer),
    Column("sum_id", Integer, index=True),
    Column("guest_key", LargeBinary),  # that its values are sealed to, on an attested hub
    Index("updates_by_sequence", "peer_id", "sequence"),
    Index("updates_untold", "peer_id", "told"),
)

sums = Table(
    "sums",
    metadata,
    _serial(),
    _required("base_version", Integer),
    _required("records", Float),
    _required("tier", Text),
    _required("epsilon", Float),
    _blob("blob_id"),
    Column("sequence", Integer),
    sqlite_autoincrement=True,
)

cohorts = Table(
    "cohorts",
    metadata,
    _serial(),
    Column("digest", LargeBinary, nullable=False, unique=True),
    _required("descriptor", LargeBinary),
    Column("phase", Text, nullable=False, index=True),
    _required("began", Structure),  # this phase
    _required("tried", Integer, 0),  # how many members' shares were not enough
    _required("note", Text, ""),
)

seats = Table(
    "seats",
    metadata,
    Column("cohort_id", ForeignKey("cohorts.id"), primary_key=True),
    Column("place", Integer, primary_key=True),
    Column("peer_id", ForeignKey("peers.node_id"), nullable=False, index=True),
    Column("told", Structure),  # when it was told of this phase, and for how long that holds
    Column("update_id", ForeignKey("updates.id")),
    Column("masking", Structure),
    Column("shares", Structure),
)

# The secure rounds that a member has masked or answered for. Forgotten, one could be replayed.
descriptors = Table(
    "descriptors",
    metadata,
    Column("digest", LargeBinary, primary_key=True),
    Column("uploaders", Structure),
)

alerts = Table(
    "alerts",
    metadata,
    _serial(),
    _required("at", Float),
    Column("peer_id", ForeignKey("peers.node_id"), index=True),
    _required("kind", Text),
    _required("message", Text),
)
