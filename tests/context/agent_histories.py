"""Agents' histories in both protocols, and a model that answers by what its prompt asks."""

from app.context.compaction import SUMMARY_REQUEST
from tests.support.protocols import MESSAGES, RESPONSES
from tests.support.replay import say

CONTEXT = 2048
INSTRUCTIONS = "Mind the lamps."
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


def filler(name, tokens=100):
    """A text that begins and ends with its name."""
    return f"<{name}>{' tide' * tokens}</{name}>"


def user(text):
    return [{"role": "user", "content": text}]


def turn(number, tokens=100):
    return [*user(filler(f"q{number}", tokens)), {"role": "assistant", "content": f"<a{number}>"}]


def turns(count, tokens=100):
    return [message for number in range(count) for message in turn(number, tokens)]


class Model:
    """Notes each prompt. It writes `summary` when asked for one, with its number, and otherwise `reply`."""

    def __init__(self, server):
        self.prompts = []
        self.summary = "Thinking back.\n</think>\n\n<summary{}>"
        self.reply = "Well.\n</think>\n\nDone."
        self._decode = server.core.model.decode

    def __call__(self, ids):
        self.prompts.append(prompt := self._decode(list(ids)))
        assert len(ids) < CONTEXT
        if SUMMARY_REQUEST in prompt:
            return say(self.summary.replace("{}", str(len(self.summary_prompts))), step=8)
        return say(self.reply, step=8)

    @property
    def summary_prompts(self):
        return [prompt for prompt in self.prompts if SUMMARY_REQUEST in prompt]


class Responses:
    path = RESPONSES

    def body(self, history, **fields):
        tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in ("read", "note")]
        return {"instructions": INSTRUCTIONS, "input": history, "tools": tools} | fields

    def step(self, number, tokens=100, name="read"):
        call = {"call_id": f"c{number}", "name": name, "arguments": f'{{"path": "<p{number}>"}}'}
        output = {"call_id": f"c{number}", "output": filler(f"r{number}", tokens)}
        return [{"type": "function_call", **call}, {"type": "function_call_output", **output}]

    def steps(self, count, tokens=100):
        return [*user("<task>"), *(each for number in range(count) for each in self.step(number, tokens))]

    def compacting(self, threshold=None):
        return {"context_management": [{"type": "compaction", "compact_threshold": threshold}]}

    def written(self, reply):
        """What the client adds to its history."""
        return reply["output"]

    def compaction(self, reply):
        """What a client keeps that drops all the rest."""
        return [item for item in reply["output"] if item["type"] == "compaction"]


class Messages(Responses):
    path = MESSAGES

    def body(self, history, **fields):
        tools = [{"name": name, "input_schema": SCHEMA} for name in ("read", "note")]
        return {"system": INSTRUCTIONS, "messages": history, "tools": tools, "max_tokens": 256} | fields

    def step(self, number, tokens=100, name="read"):
        call = {"type": "tool_use", "id": f"c{number}", "name": name, "input": {"path": f"<p{number}>"}}
        result = {"type": "tool_result", "tool_use_id": f"c{number}", "content": filler(f"r{number}", tokens)}
        return [{"role": "assistant", "content": [call]}, *user([result])]

    def compacting(self, threshold=None, **more):
        trigger = threshold and {"type": "input_tokens", "value": threshold}
        return edits({"type": "compact_20260112", "trigger": trigger, **more})

    def written(self, reply):
        return [{"role": "assistant", "content": reply["content"]}]

    def compaction(self, reply):
        blocks = [block for block in reply["content"] if block["type"] == "compaction"]
        return self.written({"content": blocks}) if blocks else []


def edits(*listed):
    return {"context_management": {"edits": list(listed)}}
