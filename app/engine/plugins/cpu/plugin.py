"""The entry point that vLLM calls, in every program of the environment, while it picks a platform.

It must not import vLLM, which is half imported at that moment.
"""

import os
import sys
from collections.abc import Callable
from functools import cache

# Holds `--device`. Only our command sets it, and the engine's processes inherit it.
DEVICE_VARIABLE = "_PREFRONTAL_DEVICE"
PLATFORM = "app.engine.plugins.cpu.platform.TransformersPlatform"


def platform() -> str | None:
    """The name of our platform's class if it is to be used, or else None."""
    device = os.environ.get(DEVICE_VARIABLE)
    if device in ("auto", "cpu") and not _has_other_platform(device):
        return PLATFORM
    return None


@cache
def _has_other_platform(device: str) -> bool:
    """Whether another platform can serve this `--device`.

    vLLM prefers any plug-in to its own platforms and refuses two plug-ins, so ours must ask first.
    """
    platforms = sys.modules["vllm.platforms"]
    builtin = platforms.builtin_platform_plugins
    others = [builtin["cpu"]] if device == "cpu" else list(builtin.values())
    others += platforms.load_plugins_by_group(platforms.PLATFORM_PLUGINS_GROUP).values()
    return any(_activates(other) for other in others if other is not platform)


def _activates(plugin: Callable[[], str | None]) -> bool:
    try:
        return plugin() is not None
    except Exception:  # vLLM reports a failing plug-in, and counts it as absent too.
        return False
