"""Tests on the real weights of SmolLM2. They are a package so that their server stops when they end."""
