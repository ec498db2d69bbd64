"""Runs migrations inside the caller's transaction, so that a cut leaves the old schema whole."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
context.run_migrations()
