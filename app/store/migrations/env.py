"""Alembic runs this file. `database/versions.py` gives it a connection whose transaction has begun."""

from alembic import context

from app.store.tables import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
