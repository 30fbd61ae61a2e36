"""Messages for operators go to standard error; the line for each request goes to standard output."""

import contextlib
import logging
import os
import sys
import traceback
from typing import Any

from msgspec import json

logger = logging.getLogger("prefrontal")


def configure_logs(tracebacks: bool) -> None:
    """Set up this process's logging. Without `tracebacks`, none is printed, since one may quote a prompt."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for each, level in ((logger, logging.INFO), (logging.getLogger("uvicorn"), logging.ERROR)):
        each.handlers, each.propagate = [handler], False
        each.setLevel(level)
    if not tracebacks:
        # This reaches what vLLM logs too. `TRACEBACKS_VARIABLE` takes it to the engine's processes.
        sys.tracebacklimit = 0


def set_uvicorn_level(name: str) -> None:
    # uvicorn's `trace` adds each request's scope, with its query string, so it is taken as `debug`.
    level = logging.DEBUG if name == "trace" else logging.getLevelNamesMapping()[name.upper()]
    logging.getLogger("uvicorn.error").setLevel(level)


def log_failure(doing: str, error: BaseException) -> None:
    """Log an exception that was raised while `doing` something.

    Its message may quote a prompt, so by default only its type and place are logged.
    """
    if hasattr(sys, "tracebacklimit"):
        places = [
            f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        logger.error("%s while %s, at %s", type(error).__name__, doing, places[-1] if places else "?")
    else:
        logger.error("Failed while %s", doing, exc_info=error)


def log_request(fields: dict[str, Any]) -> None:
    """Write one line of JSON to standard output."""
    # One write for each line keeps the lines of several processes whole. A closed log must not fail a reply.
    with contextlib.suppress(OSError):
        line = json.encode(fields) + b"\n"
        while line:  # A signal can interrupt a long one.
            line = line[os.write(1, line) :]
