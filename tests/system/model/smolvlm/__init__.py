"""Tests on the real weights of SmolVLM. They are a package so that their server stops when they end."""
