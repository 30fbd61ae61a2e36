"""Stored responses and conversations, in SQLite or PostgreSQL. docs/store.md describes the format.

Only `records` and `quotas` may be imported by a server that has no store. The others bring in SQLAlchemy.
"""
