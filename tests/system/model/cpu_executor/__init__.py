"""Tests of the real engine with no front-end. They are a package so that the engine stops when they end."""
