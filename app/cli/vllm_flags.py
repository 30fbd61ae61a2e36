"""The flags of `vllm serve`, known without the seconds that it takes to import vLLM.

`vllm_flags.txt` has a line for each, under `[server]` or `[engine]`: its spellings, what it takes, and after
a `|` the spellings that turn it off. A test holds the file to vLLM's own parser.
"""

from dataclasses import dataclass
from enum import Enum
from importlib.resources import files


class Takes(Enum):
    NOTHING = ""
    VALUE = "VALUE"
    OPTIONAL_VALUE = "[VALUE]"
    VALUES = "VALUE..."


@dataclass(frozen=True)
class Flag:
    name: str
    takes: Takes
    other_names: tuple[str, ...] = ()
    off_names: tuple[str, ...] = ()
    # Whether vLLM's parser of engine flags knows it. That doesn't say who acts on it.
    is_engine_flag: bool = False

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.name, *self.other_names, *self.off_names)


def _read() -> dict[str, Flag]:
    flags = {}
    section = ""
    for line in files("app.cli").joinpath("vllm_flags.txt").read_text().splitlines():
        if line.startswith("["):
            section = line
            continue
        on, _, off = line.partition("|")
        name, *others = on.split()
        takes = Takes(others.pop()) if "VALUE" in on else Takes.NOTHING
        flags[name] = Flag(name, takes, tuple(others), tuple(off.split()), section == "[engine]")
    return flags


VLLM_FLAGS = _read()
