"""The requests that the benchmark sends. Each prompt holds a script for the replay engine."""

import json
import random
import zlib
from dataclasses import dataclass, field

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


def chat_body(model, content, history=(), **fields):
    messages = [*history, {"role": "user", "content": content}]
    options = {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps({"model": model, "messages": messages, **options, **fields}).encode()


@dataclass(frozen=True)
class Workload:
    """`clients` send `requests` each, one after the other."""

    script: str
    clients: int
    requests: int = 1
    history_turns: int = 0
    fields: dict = field(default_factory=dict)
    step_ms: int = 20

    def bodies(self, model, conversation):
        turns = (self.history_turns and self.history_turns + n for n in range(self.requests))
        return [chat_body(model, self.script, agent_history(conversation, n), **self.fields) for n in turns]


WORKLOADS = {
    "chat": Workload(say(answer(20)), clients=48),
    "tools": Workload(say(tool_call(25)), clients=48, fields=WITH_TOOLS),
    "long-tool": Workload(say(tool_call(100)), clients=48, fields=WITH_TOOLS),
    "logprobs": Workload(say(answer(20)), clients=24, fields={"logprobs": True, "top_logprobs": 5}),
    "short": Workload(say(answer(0) + "Yes."), clients=16, requests=40),
    "agent": Workload(say(answer(0) + "Yes."), clients=4, requests=25, history_turns=80),
}
# Few streams and quick steps, so that 10,000 tokens take 20 seconds and no server has to merge any.
LENGTHS = {
    "1,000": Workload(say(mixed_reply(1_000)), clients=4, requests=4, fields=WITH_TOOLS, step_ms=2),
    "10,000": Workload(say(mixed_reply(10_000)), clients=4, fields=WITH_TOOLS, step_ms=2),
}
