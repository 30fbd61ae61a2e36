"""Keeps a history within the context, by dropping, clearing or summarizing its oldest part."""
