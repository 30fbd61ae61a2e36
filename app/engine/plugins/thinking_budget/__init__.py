"""Closes reasoning that has reached its limit, on the device."""
