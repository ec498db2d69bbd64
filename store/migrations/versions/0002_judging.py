"""What a hub remembers in order to judge its agents and its versions."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("versions", sa.Column("class_scores", sa.LargeBinary()))
    for name in ("suspicion", "distrusted_at"):
        op.add_column("members", sa.Column(name, sa.Float()))
    for name in ("variance", "cosine", "effect"):
        op.add_column("updates", sa.Column(name, sa.Float()))
    op.create_table(
        "alerts",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("at", sa.Float(), nullable=False),
        sa.Column("peer_id", sa.LargeBinary(), nullable=True),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("message", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["peer_id"], ["peers.node_id"]),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_alerts_peer_id", "alerts", ["peer_id"])
