"""Runs in the main process (the supervisor) and in the engine host: starts and restarts the engine."""
