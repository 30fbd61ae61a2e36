"""Stored responses and conversations, in SQLite or PostgreSQL. docs/store.md describes the format.

Only `records` may be imported by a server that has no store. The other modules bring in SQLAlchemy.
"""
