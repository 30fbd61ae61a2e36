"""Print the CPU time of building a prompt: `python -m tests.prompt.timing`."""

import time

from app.prompt import Conversation
from tests.prompt.conftest import make_builder
from tests.prompt.samples import say
from tests.support.templates import SMOLLM3

PROSE = "The harbour pilot checked the tide table twice before she answered the radio. "


def conversation(number, turns):
    history = [
        say(role, f"Conversation {number}, step {turn}. {PROSE * 7}")
        for turn in range(turns)
        for role in ("user", "assistant")
    ]
    return Conversation([*history, say("user", f"Question {number}?")])


def main():
    builder = make_builder(model=SMOLLM3)
    workloads = {
        "one short message": [conversation(number, 0) for number in range(2000)],
        "161 messages, all new": [conversation(number, 80) for number in range(10, 40)],
        "161 to 209 messages, growing": [
            conversation(n, turns) for turns in range(80, 105) for n in range(4)
        ],
    }
    for name, conversations in workloads.items():
        start = time.process_time()
        tokens = sum(len(builder.build(each).ids) for each in conversations) // len(conversations)
        print(f"{name}: {tokens} tokens, {(time.process_time() - start) / len(conversations) * 1000:.2f} ms")


if __name__ == "__main__":
    main()
