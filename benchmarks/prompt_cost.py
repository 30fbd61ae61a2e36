"""Print the CPU time from a request's body to its token ids: `python -m benchmarks.prompt_cost`."""

import itertools
import json
import time
from contextlib import ExitStack

from app.api.chat.request import ChatRequest
from app.api.fields import parsing
from benchmarks.workloads import AGENT_TOOLS, agent_history, coding_messages
from tests.prompt.conftest import make_builder
from tests.support.plain_paths import without
from tests.support.templates import SMOLLM3

REQUESTS = 30
# None is SmolLM3's own.
TEMPLATES = (None, "qwen3", "gemma4")
_conversations = itertools.count()


def dialogue(conversation, turns):
    return {"messages": [*agent_history(conversation, turns), {"role": "user", "content": "And then?"}]}


def tool_loop(conversation, steps):
    return {"messages": coding_messages(conversation, steps, ""), "tools": AGENT_TOOLS}


# How a request is made, and the turns or steps that the first one has.
SESSIONS = {"80 turns": (dialogue, 80), "800 turns": (dialogue, 800), "20 tools, 50 steps": (tool_loop, 50)}


def min_milliseconds(builder, new_request, length, plain_paths=()):
    conversation, times = next(_conversations), []
    with ExitStack() as stack:
        for name in plain_paths:
            stack.enter_context(without(name))
        for added in range(REQUESTS if length < 100 else 3):
            body = json.dumps(new_request(conversation, length + added)).encode()
            start = time.process_time()
            builder.build(parsing.parse_resent(body, ChatRequest, b"%d" % conversation).task().prompt)
            times.append(time.process_time() - start)
    return min(times) * 1000


def main():
    for template in TEMPLATES:
        builder = make_builder(template, model=SMOLLM3)
        for name, session in SESSIONS.items():
            fast = min_milliseconds(builder, *session)
            plain = min_milliseconds(builder, *session, ["resent bodies"])
            print(f"{template or 'smollm3'}, {name}: {fast:.2f} ms, or {plain:.2f} ms for a new body")


if __name__ == "__main__":
    main()
