"""A client for each protocol that keeps a history as agents do: it sends each reply back as it got it."""

import json

from tests.support.chat import CHAT
from tests.support.protocols import MESSAGES, RESPONSES, events_of, fold_message, fold_response


class Agent:
    """`tools` are in chat's form, and `fields` go into each request."""

    history_field = "messages"

    def __init__(self, server, tools=(), **fields):
        self.server, self.history = server, []
        self.fields = {
            "exact_history": True,
            **({"tools": list(map(self.tool, tools))} if tools else {}),
        } | fields
        # Of the latest reply: the ids of its calls, and its `x-request-adjusted`.
        self.call_ids, self.adjusted = [], None

    def branch(self, server=None):
        other = type(self)(server or self.server, **self.fields | {"tools": ()})
        other.fields, other.history = dict(self.fields), json.loads(json.dumps(self.history))
        other.call_ids = self.call_ids
        return other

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
        reply = self.fold(response) if fields.get("stream") else response.json()
        self.keep(reply)
        return reply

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

    def keep(self, reply, index=0):
        self.history.append(reply["choices"][index]["message"])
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
