"""The code that runs inside vLLM's own processes: the engine core and its workers."""

import os
import sys

from app.engine import TRACEBACKS_VARIABLE

# Each of those processes imports this package while it picks its platform, long before it has a request.
if os.environ.get(TRACEBACKS_VARIABLE) == "hidden":
    sys.tracebacklimit = 0
