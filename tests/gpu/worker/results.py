"""What the interpreter's process sends back to the tests."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Result:
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    # The logprobs of the output and of the prompt.
    entries: list = field(default_factory=list)
    prompt_entries: list = field(default_factory=list)
    ending: str | None = None
    # How often a new engine had to go on from its output.
    restorations: int = field(default=0, compare=False)


@dataclass
class Run:
    results: dict[str, Result]
    # How often each thing happened that a plain run lacks.
    counts: Counter
