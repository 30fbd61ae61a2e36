"""Runs in each front-end process: sends requests to the engine, and delivers its steps."""
