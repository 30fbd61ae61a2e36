"""Another name for `parsers.machine.table`."""

from parsers.machine.table import *  # noqa: F403
