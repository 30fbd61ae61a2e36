"""Processes: the port, the front-ends and their link to the engine, signals and start-up messages."""
