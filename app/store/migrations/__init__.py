"""Alembic's scripts. A released one never changes: a new format is a new file in `versions`."""
