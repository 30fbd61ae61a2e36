"""Tests on the real weights of Granite 4.0. They are a package so that their server stops when they end."""
