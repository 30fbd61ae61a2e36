"""Runs inside vLLM's own processes: the engine core and its workers."""

from app.engine import tracebacks

# Each of those processes imports this package while it picks its platform, long before it has a request.
tracebacks.inherit()
