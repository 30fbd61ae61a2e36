"""What tests of exact histories share, above all a client for each protocol that sends replies back."""

import copy
import json
import re
import secrets
from unittest import mock

from app.rollouts.sampled_turns import HistoryQuery, NewTurn, Turn
from tests.support.chat import CHAT
from tests.support.protocols import MESSAGES, RESPONSES, events_of, fold_message, fold_response
from tests.support.replay import say


class Agent:
    """`tools` are in chat's form, and `fields` go into each request."""

    history_field = "messages"

    def __init__(self, server, tools=(), **fields):
        self.server, self.history = server, []
        self.fields = {
            "exact_history": True,
            **({"tools": list(map(self.tool, tools))} if tools else {}),
        } | fields
        # The latest reply, the ids of its calls, and what its `x-request-adjusted` says of the history.
        self.reply, self.call_ids, self.adjusted = None, [], None

    def branch(self):
        other = copy.copy(self)
        other.history = copy.deepcopy(self.history)
        return other

    def decode(self, ids):
        return _model_of(self.server).decode(ids)

    def body(self, **fields):
        return {self.history_field: self.history} | self.fields | fields

    def say(self, text):
        self.history.append({"role": "user", "content": text})

    def ask(self, **fields):
        """Send the history, and add the reply to it."""
        response = self.server.http.post(self.path, json=self.body(**fields))
        assert response.status_code == 200, response.text
        changes = response.headers.get("x-request-adjusted", "").split(", ")
        self.adjusted = dict(change.partition("=")[::2] for change in changes).get("exact_history")
        self.reply = self.fold(response) if fields.get("stream") else response.json()
        self.keep(self.reply)

    def prompt(self, **fields):
        """The ids that the history would be given."""
        return self.server.post(f"{self.path}/render", **self.body(**fields))["token_ids"]

    def serialize_again(self):
        """Write the arguments of all calls in another way."""
        for holder in self.argument_holders():
            try:
                values = json.loads(holder["arguments"], parse_float=_as_javascript)
            except ValueError:
                continue
            holder["arguments"] = json.dumps(dict(reversed(values.items())), indent=1, ensure_ascii=True)


def _as_javascript(number):
    return int(float(number)) if float(number).is_integer() else float(number)


class ChatAgent(Agent):
    path = CHAT

    def tool(self, tool):
        return tool

    def fold(self, response):
        lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: {")]
        message, calls = {"role": "assistant"}, {}
        for delta in (choice["delta"] for line in lines for choice in json.loads(line)["choices"]):
            for key in ("content", "reasoning_content"):
                if delta.get(key):
                    message[key] = message.get(key, "") + delta[key]
            for call in delta.get("tool_calls") or ():
                if calls.setdefault(call["index"], call) is not call:
                    calls[call["index"]]["function"]["arguments"] += call["function"]["arguments"]
        return {"choices": [{"message": message | {"tool_calls": list(calls.values()) or None}}]}

    def keep(self, reply):
        self.history.append(reply["choices"][0]["message"])
        self.call_ids = [call["id"] for call in self.history[-1].get("tool_calls") or ()]

    def answer(self, results):
        for call_id, text in results.items():
            self.history.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def argument_holders(self):
        return [call["function"] for message in self.history for call in message.get("tool_calls") or ()]

    def drop_reasoning(self):
        for message in self.history:
            message.pop("reasoning_content", None)


class ResponsesAgent(Agent):
    path, history_field = RESPONSES, "input"

    def tool(self, tool):
        return {"type": "function", **tool["function"]} if "function" in tool else tool

    def fold(self, response):
        return fold_response(events_of(response))

    def keep(self, reply):
        self.history += reply["output"]
        self.call_ids = [item["call_id"] for item in reply["output"] if "call_id" in item]

    def answer(self, results):
        for call_id, text in results.items():
            self.history.append({"type": "function_call_output", "call_id": call_id, "output": text})

    def argument_holders(self):
        return [item for item in self.history if item.get("type") == "function_call"]

    def drop_reasoning(self):
        self.history = [item for item in self.history if item.get("type") != "reasoning"]


class MessagesAgent(Agent):
    path = MESSAGES

    def body(self, **fields):
        return {"max_tokens": 4000} | super().body(**fields)

    def tool(self, tool):
        function = dict(tool["function"])
        return function | {"input_schema": function.pop("parameters")}

    def fold(self, response):
        return fold_message(events_of(response))

    def keep(self, reply):
        self.history.append({"role": "assistant", "content": reply["content"]})
        self.call_ids = [block["id"] for block in reply["content"] if block["type"] == "tool_use"]

    def answer(self, results):
        blocks = [
            {"type": "tool_result", "tool_use_id": key, "content": text} for key, text in results.items()
        ]
        self.history.append({"role": "user", "content": blocks})

    def serialize_again(self):
        for block in self._blocks():
            if block["type"] == "tool_use":
                values = json.loads(json.dumps(block["input"]), parse_float=_as_javascript)
                block["input"] = dict(reversed(values.items()))

    def drop_reasoning(self):
        for message in self.history:
            if isinstance(message["content"], list):
                message["content"] = [block for block in message["content"] if block["type"] != "thinking"]

    def _blocks(self):
        return [
            block for each in self.history if isinstance(each["content"], list) for block in each["content"]
        ]


AGENTS = (ChatAgent, ResponsesAgent, MessagesAgent)


def odd_ids(model, text, size=3):
    """The text in tokens that no tokenizer would choose: each marker whole, and the rest in short pieces."""
    ids = []
    for part in re.split(r"(</?(?:think|tool_call)>)", text):
        step = len(part) if part in model.vocabulary.added else size
        for start in range(0, len(part), step):
            ids += model.prompts.encode(part[start : start + step], False)
    return ids


def take_turn(agent, text, size=3, **fields):
    """Have the stub engine write `text` in odd tokens. Returns its prompt and the reply's tokens."""
    service = _service_of(agent.server)
    stub = agent.server.core.stub if hasattr(agent.server, "core") else agent.server.stub
    stub.queued.append(say(ids=odd_ids(_model_of(agent.server), text, size), step=9))
    views, start = [], service.start
    with mock.patch.object(service, "start", lambda run: views.append(run.view) or start(run)):
        agent.ask(**fields)
    return [*stub.received[-1].prompt_token_ids, *views[0].choices[0].token_ids]


def _service_of(server):
    return server.core.service if hasattr(server, "core") else server.service


def _model_of(server):
    return _service_of(server).serving()[0]


def new_turn(tokens, parent=None):
    """A turn for a memory or a store, which adds `tokens` to its parent's."""
    name, before = secrets.token_hex(16), parent.tokens if parent else b""
    turn = Turn(f"{name}-0", secrets.token_hex(16), bytes(24), secrets.token_hex(16), 1, 1, True, None)
    return NewTurn(turn, before + tokens, parent and parent.turn.id, len(before))


def query_for(new):
    return HistoryQuery([new.turn.place], new.turn.clues, b"", False)
