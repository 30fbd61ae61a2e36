"""Tests of images, audio and video. They are a package so that their server stops when they end."""
