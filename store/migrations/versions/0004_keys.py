"""Keys that change, and what is sealed to an attested hub's."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    empty = sa.text("x''")
    op.add_column("peers", sa.Column("chain", sa.LargeBinary, nullable=False, server_default=empty))
    for table, name in (("peers", "followed"), ("versions", "generation")):
        op.add_column(table, sa.Column(name, sa.Integer(), nullable=False, server_default="0"))
    op.add_column("outbox", sa.Column("sealing", sa.LargeBinary()))
    op.execute("ALTER TABLE outbox ADD COLUMN body_id INTEGER REFERENCES blobs (id)")
    op.create_index("ix_outbox_body_id", "outbox", ["body_id"])
    for table in ("updates", "versions"):
        op.add_column(table, sa.Column("guest_key", sa.LargeBinary()))
    op.add_column("members", sa.Column("evidence_serial", sa.Integer()))
