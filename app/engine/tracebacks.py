"""Keeps tracebacks out of the logs of vLLM's processes, as `configure_logs` does for our own.

An engine or a worker is spawned, so it inherits the environment and nothing else.
"""

import os
import sys

_VARIABLE = "_PREFRONTAL_TRACEBACKS"


def pass_on(*, are_logged: bool) -> None:
    """For the processes that start from now on, and theirs."""
    os.environ[_VARIABLE] = "logged" if are_logged else "hidden"


def inherit() -> None:
    if os.environ.get(_VARIABLE) == "hidden":
        sys.tracebacklimit = 0
