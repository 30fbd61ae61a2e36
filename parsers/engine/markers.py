"""Another name for `parsers.machine.markers`."""

from parsers.machine.markers import *  # noqa: F403
