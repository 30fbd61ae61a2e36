"""Readers that turn what a model wrote into append-only, strict JSON."""
