"""Reaching the database: where it is, which format it has, and transactions that end in good time."""
