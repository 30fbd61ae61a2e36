"""Seeded tools and histories. Their texts are made of words like W000W, each of which occurs once."""

import itertools
import json
import re

from tests.prompt.samples import call, parts, say

WORD = re.compile(r"W\d+W")
# Markers at which some template cuts a text, or for which it refuses one.
QUOTED = [
    "</think>",
    "<think>",
    "<|channel>",
    "<channel|>",
    "<|channel|>final<|message|>",
    "</tool_response>",
]
# Some templates don't count these as questions, or take them for a switch.
ODD_QUESTIONS = ["", "<tool_response>x</tool_response>", "/no_think", "/think", "/nothink", "<|im_end|>"]


class Generator:
    def __init__(self, rng):
        self.rng = rng
        self._numbers = itertools.count()
        self.result_of = {}
        """For each call's argument, the word of its result."""

    def word(self):
        return f"W{next(self._numbers):03}W"

    def text(self):
        if self.rng.random() < 0.3:
            return f"{self.word()} {self.rng.choice(QUOTED)} {self.word()}"
        return self.word()

    def content(self):
        return self.rng.choice([self.text(), self.text(), parts(self.text(), self.text())])

    # Tools

    def tool(self):
        definitions = {}
        parameters = self._object(2, definitions)
        if definitions:
            parameters["$defs"] = definitions
        function = {"name": self.word(), "description": self.text(), "parameters": parameters}
        function.pop(self.rng.choice(["description", "parameters", *[None] * 8]), None)
        return {"type": "function", "function": function}

    def _object(self, depth, definitions):
        properties = {self.word(): self._schema(depth, definitions) for _ in range(self.rng.randint(1, 2))}
        return {"type": "object", "properties": properties, "required": list(properties)[:1]}

    def _schema(self, depth, definitions):
        if self.rng.random() < 0.05:
            return self.rng.choice([True, False, {}])
        schema = self._leaf()
        if depth and self.rng.random() < 0.7:
            schema = self._nested(depth - 1, definitions)
        if self.rng.random() < 0.6:
            schema["description"] = self.text()
        if self.rng.random() < 0.1:
            schema.pop("type", None)
        return schema

    def _leaf(self):
        return self.rng.choice(
            [
                {"type": "string"},
                {"type": "string", "enum": [self.word(), self.word()]},
                {"type": ["string", "null"], "enum": [self.word(), None]},
                {"type": "integer", "enum": [1, 7], "default": 1},
                {"enum": [2, self.word()], "default": None},
                {"type": "string", "default": self.word()},
                {"const": self.word()},
                {"type": "array"},
            ]
        )

    def _nested(self, depth, definitions):
        kind = self.rng.choice(["object", "items", "$ref", "recursive", "optional", "union", "map"])
        if kind == "object":
            return self._object(depth, definitions)
        if kind in ("$ref", "recursive"):
            target = self._object(depth, definitions)
            name = f"Model{len(definitions)}"
            definitions[name] = target
            if kind == "recursive":
                target["properties"][self.word()] = {"$ref": f"#/$defs/{name}"}
            return {"$ref": f"#/$defs/{name}"}
        inner = self._schema(depth, definitions)
        if kind == "items":
            return {"type": "array", "items": inner}
        if kind == "map":
            return {"type": "object", "additionalProperties": inner}
        if kind == "optional":
            return {"anyOf": [inner, {"type": "null"}], "default": None}
        return {self.rng.choice(["anyOf", "oneOf", "allOf"]): [inner, self._schema(depth, definitions)]}

    # Histories

    def history(self):
        """Messages in any order."""
        messages = []
        for _ in range(self.rng.randint(1, 6)):
            role = self.rng.choice(
                ["system", "developer", "user", "user", "assistant", "tool", "step", "step"]
            )
            if role == "step":
                messages += self._step(reasoning=self.rng.choice([None, "a thought"]))
            else:
                messages.append(say(role, self.content()))
        return messages + self.rng.choice([[], [say("user", self.content())]])

    def session(self, *, reasoning, turns):
        """An agent's requests in order. Each has the messages of the last, the model's reply, and more."""
        messages = [say(role, self.content()) for role in self.rng.choice([[], ["system"], ["developer"]])]
        requests = []
        for turn in range(turns):
            if turn:
                messages += [say("assistant", self.text(), reasoning=reasoning), *self._instructions()]
            messages += [say("user", self.content()), *self._instructions()]
            requests.append(list(messages))
            for _ in range(self.rng.randint(1, 2)):
                messages += [*self._step(reasoning=reasoning), *self._instructions()]
                requests.append(list(messages))
        return requests

    def long_session(self, requests):
        """As `session`, from a client that also retries, rewrites, and sends messages in any order."""
        rng = self.rng
        messages = self.session(reasoning=rng.choice([None, "a thought"]), turns=rng.randint(1, 3))[-1]
        for _ in range(requests):
            reasoning = rng.choice([None, "a thought", "a thought"])
            kind = rng.choices(["step", "turn", "any", "retry", "rewrite"], [8, 6, 1, 1, 1])[0]
            if kind == "step":
                messages = [*messages, *self._step(reasoning=reasoning), *self._instructions()]
            elif kind == "turn":
                question = rng.choice([self.content(), self.content(), rng.choice(ODD_QUESTIONS)])
                answer = say("assistant", rng.choice([self.text(), self.text(), ""]), reasoning=reasoning)
                messages = [*messages, answer, say("user", question), *self._instructions()]
            elif kind == "any":
                messages = [*messages, *self.history()]
            elif kind == "rewrite":
                at = rng.choice([len(messages) - 1, rng.randrange(len(messages))])
                messages = [*messages[:at], messages[at] | {"content": self.text()}, *messages[at + 1 :]]
            yield messages

    def _instructions(self):
        if self.rng.random() < 0.3:
            return [say(self.rng.choice(["system", "developer"]), self.content())]
        return []

    def _step(self, *, reasoning):
        """Calls, and their results in any order that their ids allow."""
        arguments = [self.word() for _ in range(self.rng.randint(1, 3))]
        ids = self.rng.choice([arguments, arguments, ["same"] * len(arguments), [None] * len(arguments)])
        ids = [each and each.lower() for each in ids]
        calls, results = [], []
        for argument, call_id in zip(arguments, ids, strict=True):
            self.result_of[argument] = self.word()
            calls.append(call(call_id, json.dumps({"port": f"{argument} {self.text()}"})))
            results.append(say("tool", f"{self.result_of[argument]} {self.text()}", tool_call_id=call_id))
        if len(set(ids)) > 1:
            self.rng.shuffle(results)
        content = self.rng.choice([None, "", self.content()])
        return [say("assistant", content, reasoning=reasoning, tool_calls=calls), *results]
