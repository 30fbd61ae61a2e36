"""Reaching the database: where it is, which format it has, and transactions with a timeout."""
