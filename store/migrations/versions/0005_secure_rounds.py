"""Secure rounds."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.execute("ALTER TABLE outbox ADD COLUMN plain_id INTEGER REFERENCES blobs (id)")
    op.create_index("ix_outbox_plain_id", "outbox", ["plain_id"])
    op.add_column("members", sa.Column("voucher", sa.LargeBinary()))
    op.add_column("members", sa.Column("upload_seconds", sa.Float()))
    op.create_table(
        "cohorts",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("digest", sa.LargeBinary(), nullable=False, unique=True),
        sa.Column("descriptor", sa.LargeBinary(), nullable=False),
        sa.Column("phase", sa.Text(), nullable=False, index=True),
        sa.Column("began", sa.LargeBinary(), nullable=False),
        sa.Column("tried", sa.Integer(), nullable=False),
        sa.Column("note", sa.Text(), nullable=False),
    )
    member = sa.ForeignKey("peers.node_id")
    op.create_table(
        "seats",
        sa.Column("cohort_id", sa.Integer(), sa.ForeignKey("cohorts.id"), primary_key=True),
        sa.Column("place", sa.Integer(), primary_key=True),
        sa.Column("peer_id", sa.LargeBinary(), member, nullable=False, index=True),
        sa.Column("told", sa.LargeBinary()),
        sa.Column("update_id", sa.Integer(), sa.ForeignKey("updates.id")),
        sa.Column("masking", sa.LargeBinary()),
        sa.Column("shares", sa.LargeBinary()),
    )
    op.create_table(
        "descriptors",
        sa.Column("digest", sa.LargeBinary(), primary_key=True),
        sa.Column("uploaders", sa.LargeBinary()),
    )
