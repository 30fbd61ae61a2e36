"""The requests that the benchmark sends. Each prompt holds a script for the replay engine."""

import json
import random
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from benchmarks.coding_agent import AGENT_TOOLS, coding_messages
from benchmarks.protocols import Chained, Chat, Messages, Responses
from benchmarks.screenshots import _SCREENSHOT_COUNT, screenshot_messages

PROSE = "The harbour pilot checked the tide table twice before she answered the radio. "
CODE = 'def area(shape):\n    return shape["width"] * shape["height"]\n\n'
WRITE_FILE = {
    "type": "function",
    "function": {
        "name": "write_file",
        "description": "Write a text file.",
        "parameters": {
            "type": "object",
            "properties": {"path": {"type": "string"}, "text": {"type": "string"}},
        },
    },
}
WITH_TOOLS = {"tools": [WRITE_FILE]}
# In SmolLM3's tokenizer.
PROSE_TOKENS, CODE_TOKENS = 14, 21


def say(text, **script):
    return f"[[say:{zlib.compress(json.dumps({'text': text, **script}).encode()).hex()}]]"


def answer(sentences):
    return f"<think>\n{PROSE * sentences}\n</think>\n\n{PROSE * sentences}"


def call(functions):
    body = {"name": "write_file", "arguments": {"path": "a.py", "text": CODE * functions}}
    return f"<tool_call>\n{json.dumps(body)}\n</tool_call>"


def tool_call(functions):
    return f"<think>\nWrite it.\n</think>\n\n{call(functions)}"


def mixed_reply(tokens):
    """About this many tokens: a third each of reasoning, content and one call's arguments."""
    sentences = round(tokens / 3 / PROSE_TOKENS)
    markup = 30
    return answer(sentences) + call(round((tokens - 2 * sentences * PROSE_TOKENS - markup) / CODE_TOKENS))


def agent_history(conversation, turns):
    """About 200 tokens a turn; a conversation's later requests extend its earlier ones."""
    return [
        {"role": role, "content": f"Conversation {conversation}, step {turn}. {PROSE * 7}"}
        for turn in range(turns)
        for role in ("user", "assistant")
    ]


def document(tokens):
    """Text that no cache has seen. Each word of it is one token."""
    return " ".join(random.choices(PROSE.rstrip(". ").split(), k=tokens))


def chat_body(model, content, **fields):
    return Chat.body(model, [{"role": "user", "content": content}], **fields)


def text_messages(conversation, turns, script):
    return [*agent_history(conversation, turns), {"role": "user", "content": script}]


@dataclass(frozen=True)
class Workload:
    """`clients` send `requests` each, one after the other. A history grows by a turn with each."""

    script: str
    clients: int
    requests: int = 1
    history_turns: int = 0
    fields: dict = field(default_factory=dict)
    step_ms: int = 20
    protocol: type = Chat
    messages: Callable = text_messages
    # What its cost is given for: a "token" or a "request".
    unit: str = "token"

    def bodies(self, model, conversation):
        turns = (self.history_turns and self.history_turns + n for n in range(self.requests))
        histories = (self.messages(conversation, n, self.script) for n in turns)
        return [self.protocol.body(model, messages, **self.fields) for messages in histories]


YES = say(answer(0) + "Yes.")
_CHAT = Workload(say(answer(20)), clients=48)
_AGENT = Workload(YES, clients=4, requests=25, history_turns=80, unit="request")

WORKLOADS = {
    "chat": _CHAT,
    "chat-responses": replace(_CHAT, protocol=Responses),
    "chat-messages": replace(_CHAT, protocol=Messages),
    "tools": Workload(say(tool_call(25)), clients=48, fields=WITH_TOOLS),
    "long-tool": Workload(say(tool_call(100)), clients=48, fields=WITH_TOOLS),
    "logprobs": Workload(say(answer(20)), clients=24, fields={"logprobs": True, "top_logprobs": 5}),
    "short": Workload(YES, clients=16, requests=40, unit="request"),
    "agent": _AGENT,
    "agent-responses": replace(_AGENT, protocol=Responses),
    "agent-messages": replace(_AGENT, protocol=Messages),
    "agent-tools": replace(_AGENT, history_turns=46, messages=coding_messages, fields={"tools": AGENT_TOOLS}),
}
# For a server with a store. Chat stores nothing, and is what the others are compared with.
STORED = {
    "chat": _CHAT,
    "chat-stored": replace(_CHAT, protocol=Responses, fields={"store": True}),
    "agent": _AGENT,
    "agent-stored": replace(_AGENT, protocol=Responses, fields={"store": True}),
    "agent-chained": replace(_AGENT, protocol=Chained, fields={"store": True}),
}
# For each workload in another protocol, the one in Chat that is otherwise the same.
SAME_IN_CHAT = {
    name: name.partition("-")[0] for name, each in (WORKLOADS | STORED).items() if each.protocol is not Chat
}
# One client, since an engine step has room for only one of the long prompts.
HISTORIES = {
    "18,000": replace(_AGENT, clients=1, requests=13),
    "180,000": replace(_AGENT, clients=1, requests=13, history_turns=800),
}
SCREENSHOTS = {
    "ten screenshots": replace(
        _AGENT, clients=1, requests=21, history_turns=_SCREENSHOT_COUNT, messages=screenshot_messages
    )
}
# Few streams and quick steps, so that 10,000 tokens take 20 seconds and no server has to merge any.
LENGTHS = {
    "1,000": Workload(say(mixed_reply(1_000)), clients=4, requests=2, fields=WITH_TOOLS, step_ms=2),
    "10,000": Workload(say(mixed_reply(10_000)), clients=4, fields=WITH_TOOLS, step_ms=2),
}
