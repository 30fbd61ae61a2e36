"""Scripts for the replay engine, which `tests/replay/replay_script.py` describes."""

import json
import zlib
from pathlib import Path

REPLAY_PATH = Path(__file__).parents[1] / "replay"


def say(text="", **script):
    """The text that, anywhere in a prompt, makes the model write `text`. A list is tokenized item by item."""
    script["text" if isinstance(text, str) else "pieces"] = text
    return f"[[say:{zlib.compress(json.dumps(script).encode()).hex()}]]"


def saying(text="", **script):
    return [{"role": "user", "content": say(text, **script)}]


REPORT = say(report=True, step=256)


def read_report(written):
    """What the engine was given, from the reply to a prompt that holds `REPORT`."""
    return json.loads(zlib.decompress(bytes.fromhex(written.strip())))
