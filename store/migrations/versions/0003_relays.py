"""What a relay sums, and what its hub knows of it."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    for name in ("speaks_for", "agents"):
        op.add_column("members", sa.Column(name, sa.Integer()))
    for name in ("agents", "sum_id"):
        op.add_column("updates", sa.Column(name, sa.Integer()))
    op.create_index("ix_updates_sum_id", "updates", ["sum_id"])
    op.create_table(
        "sums",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("base_version", sa.Integer(), nullable=False),
        sa.Column("records", sa.Float(), nullable=False),
        sa.Column("tier", sa.Text(), nullable=False),
        sa.Column("epsilon", sa.Float(), nullable=False),
        sa.Column("blob_id", sa.Integer(), nullable=True),
        sa.Column("sequence", sa.Integer(), nullable=True),
        sa.ForeignKeyConstraint(["blob_id"], ["blobs.id"]),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_sums_blob_id", "sums", ["blob_id"])
