import subprocess
import sys
from types import SimpleNamespace

import pytest

from app.engine.plugins.cpu import plugin


def absent():
    return None


def present():
    return "some.Platform"


def broken():
    raise OSError("no driver")


@pytest.mark.parametrize(
    ("device", "gpu", "other_plugin", "chosen"),
    [
        (None, absent, absent, False),
        ("auto", absent, absent, True),
        ("auto", broken, broken, True),
        ("auto", present, absent, False),
        ("auto", absent, present, False),
        ("cuda", absent, absent, False),
        ("found", broken, absent, False),
        ("cpu", present, absent, True),
        ("cpu", absent, present, False),
    ],
)
def test_the_fallback_is_the_last_resort(monkeypatch, device, gpu, other_plugin, chosen):
    platforms = SimpleNamespace(
        builtin_platform_plugins={"cuda": gpu, "cpu": absent},
        PLATFORM_PLUGINS_GROUP="platforms",
        load_plugins_by_group=lambda group: {"prefrontal": plugin.platform, "other": other_plugin},
    )
    monkeypatch.setitem(sys.modules, "vllm.platforms", platforms)
    monkeypatch.setattr(plugin, "_has_other_platform", plugin._has_other_platform.__wrapped__)
    monkeypatch.delenv(plugin.DEVICE_VARIABLE, raising=False)
    if device:
        monkeypatch.setenv(plugin.DEVICE_VARIABLE, device)
    assert plugin.platform() == (plugin.PLATFORM if chosen else None)


def test_choosing_a_device_imports_nothing_heavy():
    code = "import sys, app.engine.device; assert not {'vllm', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
