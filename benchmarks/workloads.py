"""The requests that the benchmark sends. Each prompt holds a script for the replay engine."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache

from PIL import Image, ImageDraw, ImageFont

from benchmarks.client import Chained, Chat, Messages, Responses
from tests.support.pictures import chat_image, data_url, saved, text, user
from tests.support.replay import say

_RULES = (
    "Read a file before you change it, and keep to the conventions that you find there.",
    "Prefer a small change that a reviewer can check to a large one that does more than was asked.",
    "Run the tests near your change, and say which ones you ran and what they showed.",
    "Never write a secret into a file, a log or a command line.",
    'If a command fails, read its output before you try again. Do not answer "done" unless it is.',
)
_TOPICS = ("Tone", "Planning", "Searching", "Editing", "Testing", "Git", "Dependencies", "Safety", "Reviews")
_SYSTEM_PROMPT = "You are a coding agent in the user's repository.\n" + "".join(
    f"\n## {topic}\n" + "".join(f"- {rule}\n" for rule in _RULES * 3) for topic in _TOPICS
)

_PARAMETERS = {
    "path": {"type": "string", "description": "A path, relative to the root of the repository."},
    "text": {"type": "string", "description": "The text, exactly as it should stand, with its indentation."},
    "old_text": {"type": "string", "description": "The text to replace. It must occur once in the file."},
    "pattern": {"type": "string", "description": "A regular expression, such as `def \\w+_test`."},
    "command": {"type": "string", "description": "A command line for bash."},
    "name": {"type": "string", "description": "The name, as an earlier result gave it."},
    "offset": {"type": "integer", "minimum": 1, "description": "The first line to return."},
    "limit": {"type": "integer", "minimum": 1, "maximum": 2000, "description": "The most lines to return."},
    "timeout": {"anyOf": [{"type": "number"}, {"type": "null"}], "description": "Seconds to wait."},
    "mode": {"type": "string", "enum": ["content", "files", "count"], "description": "What to return."},
    "paths": {"type": "array", "items": {"type": "string"}, "description": "The files to include."},
    "steps": {
        "type": "array",
        "items": {
            "type": "object",
            "properties": {"title": {"type": "string"}, "status": {"enum": ["pending", "active", "done"]}},
            "required": ["title", "status"],
        },
    },
}
# The first parameter of each is required.
_SIGNATURES = {
    "read_file": "path offset limit",
    "write_file": "path text",
    "edit_file": "path old_text text",
    "delete_file": "path",
    "list_folder": "path limit",
    "find_files": "pattern path limit",
    "search_text": "pattern path mode limit",
    "find_symbol": "name path",
    "run_command": "command timeout",
    "read_output": "name offset limit",
    "stop_command": "name",
    "run_tests": "paths pattern timeout",
    "run_linter": "paths mode",
    "git_status": "path",
    "git_diff": "paths mode",
    "git_commit": "text paths",
    "update_plan": "steps",
    "search_docs": "text limit",
    "start_task": "text name timeout",
    "ask_user": "text",
}


def _tool(name, parameters):
    schema = {
        "type": "object",
        "properties": {each: _PARAMETERS[each] for each in parameters},
        "required": parameters[:1],
        "additionalProperties": False,
    }
    description = f"Use this to {name.replace('_', ' ')}, in place of a shell command. " + " ".join(_RULES)
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


AGENT_TOOLS = [_tool(name, signature.split()) for name, signature in _SIGNATURES.items()]


def coding_messages(conversation, steps, script):
    """A coding agent's history of calls and results. Every result ends with the replay engine's script."""
    task = f"Ticket {conversation}: the areas of some shapes come out wrong. Find the cause and mend it."
    history = [{"role": "system", "content": _SYSTEM_PROMPT}, {"role": "user", "content": task}]
    for number in range(steps):
        history += _step(f"{conversation}_{number}", script)
    return history


def _step(label, script):
    """About 240 tokens."""
    arguments = json.dumps({"path": f"src/shapes_{label}.py", "offset": 1, "limit": 40})
    function = {"name": "read_file", "arguments": arguments}
    call = {"id": f"call_{label}", "type": "function", "function": function}
    source = "".join(
        f'def area_{label}_{number}(shape):\n    return shape["width"] * shape["height"]\n\n'
        for number in range(6)
    )
    return [
        {"role": "assistant", "content": "That one is right. I will read the next.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": source + script},
    ]


_SCREENSHOT_COUNT, _SCREEN_SIZE = 10, (1280, 720)
_SCREEN_WORDS = (
    "File",
    "Edit",
    "harbour",
    "pilot",
    "tide",
    "table",
    "radio",
    "Save",
    "12:45",
    "shape.width",
    "=",
)


def screenshot_messages(conversation, turns, script):
    """The history of an agent that works a screen. Its first ten turns have a screenshot each."""
    history = []
    for turn in range(turns):
        parts = [text(f"Conversation {conversation}, step {turn}. What now?")]
        if turn < _SCREENSHOT_COUNT:
            parts.insert(0, chat_image(_screenshot(f"{conversation} {turn}")))
        history += [user(*parts), {"role": "assistant", "content": "I will press the next button."}]
    return [*history, {"role": "user", "content": script}]


@lru_cache(_SCREENSHOT_COUNT)
def _screenshot(name):
    """The data URL of a PNG of about 200 KB: a window of text, beside a small photograph."""
    chance = random.Random(name)
    image = Image.new("RGB", _SCREEN_SIZE, "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(14)
    for top in range(10, _SCREEN_SIZE[1], 24):
        draw.text((220, top), " ".join(chance.choices(_SCREEN_WORDS, k=20)), "black", font)
    image.paste(Image.frombytes("RGB", (160, 160), chance.randbytes(160 * 160 * 3)), (20, 20))
    return data_url(saved(image))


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
