"""Finds out in which format a chat template takes its input.

Templates agree on a list of messages, but not on what is in them. One takes content only as a list of parts,
another fails without a list of tools, and a third wants a call's arguments as text. None declares it, so the
template is run on sample conversations, in which every text is a rare word that can be found again.

The derivation of a family and the server's prompts both go by what is found here.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from typing import Any, NamedTuple

MessageDict = dict[str, Any]

# Each word is its own evidence, so none may occur in a template or inside another word.
QUESTION, ANSWER, FOLLOW_UP, THOUGHT = "quoin", "zarf", "wyvern", "sphygmic"
MESSAGE_WORDS = (QUESTION, ANSWER, FOLLOW_UP, "kelpie", "fjeld")
RESULT_WORDS = ("tackle0", "tackle1")
UNKNOWN_ROLE = "bosun"
# The usual keys of a message's reasoning, the likeliest first.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# For each role, the shortest conversation in which a template is likely to take it.
ROLE_CONTEXTS = {
    "user": ("user",),
    "assistant": ("user", "assistant", "user"),
    "system": ("system", "user"),
    "developer": ("developer", "user"),
    "tool": ("user", "assistant", "tool"),
}

# What some templates call a tool's message.
_OTHER_RESULT_ROLE = "observation"
# For a template that looks at the first character or part of the content.
_SPACE = {"content": " "}
_BLANK_CONTENTS: tuple[MessageDict, ...] = ({}, {"content": ""}, {"content": None}, _SPACE)


class SampleCall(NamedTuple):
    """A call in a sample conversation."""

    name: str
    arguments: Mapping[str, Any]

    def as_dict(self, call_id: str, *, as_text: bool) -> dict[str, Any]:
        arguments = json.dumps(self.arguments, ensure_ascii=False) if as_text else self.arguments
        return {"id": call_id, "type": "function", "function": {"name": self.name, "arguments": arguments}}


class CallFaults(NamedTuple):
    """What is wrong with a prompt that should show a call and its result, from the worst fault down."""

    lacks_call: bool
    # A dict that is printed has Python's quotes, and text that is encoded again has escaped ones.
    is_garbled: bool
    lacks_result: bool
    prints_none: bool
    adds_space: bool


class CallFormat(NamedTuple):
    """One way to give a template a past call, and how well the template takes it."""

    arguments_as_text: bool
    # What a message with only calls has for content: no key, an empty string, None or a space.
    blank_content: MessageDict
    faults: CallFaults


class InputFormat:
    """What one template needs in order to render anything. Sample conversations are rendered with that.

    `render(messages, **variables)` gives a prompt's text, and may raise anything to refuse.
    """

    def __init__(self, render: Callable[..., str], variables: Mapping[str, object]) -> None:
        self._render = render
        self.variables = {"tools": None, "add_generation_prompt": True, **variables}
        # The key without which it refuses an assistant's message, though the value may be empty.
        self.required_reasoning_key: str | None = None
        # The roles whose content it takes only as a list of parts.
        self.parts_only_roles = frozenset[str]()
        self.result_role = "tool"
        if not self.render(sample_messages("user")) and self.render(sample_messages("user"), tools=[]):
            self.variables["tools"] = []
        self._find_required_reasoning_key()
        self._find_parts_only_roles()
        roles = ("tool", UNKNOWN_ROLE, _OTHER_RESULT_ROLE)
        if [role for role in roles if self.takes("user", "assistant", role)] == [_OTHER_RESULT_ROLE]:
            self.result_role = _OTHER_RESULT_ROLE

    def render(self, messages: list[MessageDict], **variables: object) -> str:
        """The prompt, or "" when the template refuses."""
        try:
            return self._render(self.formatted(messages), **self.variables | variables)
        # A template is a program, and any exception may come out of it.
        except Exception:
            return ""

    def formatted(self, messages: list[MessageDict]) -> list[MessageDict]:
        """Copies of these messages, in the format that the template needs."""
        copies = [dict(message) for message in messages]
        for message in copies:
            if self.required_reasoning_key and message["role"] == "assistant":
                message.setdefault(self.required_reasoning_key, "")
            if message["role"] in self.parts_only_roles and isinstance(message.get("content"), str):
                message["content"] = text_parts([message["content"]])
            if message["role"] == "tool":
                message["role"] = self.result_role
        return copies

    def shows(self, messages: list[MessageDict], *words: str, **variables: object) -> bool:
        """Whether the prompt has the content of every message, and these words too."""
        text = self.render(messages, **variables)
        said = [message["content"] for message in messages if isinstance(message.get("content"), str)]
        return bool(text) and all(word in text for word in (*said, *words))

    def takes(self, *roles: str) -> bool:
        """Whether the template shows every message of a conversation with these roles."""
        return self.shows(sample_messages(*roles))

    def call_formats(self, call: SampleCall, call_id: str) -> list[CallFormat]:
        """Every way to give the template this call, the best first. Its values must be strings."""
        usual_nones = self.render(sample_messages("user")).count("None")
        formats = []
        for as_text, blank in product((False, True), _BLANK_CONTENTS):
            step = sample_step([call.as_dict(call_id, as_text=as_text)], **blank)
            text = self.render(step)
            if not _has_values(text, call):
                # A template that takes no result may still write the call as the last turn.
                text = self.render(step[:-1], add_generation_prompt=False)
            faults = CallFaults(
                lacks_call=not _has_values(text, call),
                is_garbled=any(f"{{'{key}'" in text or f'\\"{key}' in text for key in call.arguments),
                lacks_result=RESULT_WORDS[0] not in text,
                prints_none=text.count("None") > usual_nones,
                adds_space=blank is _SPACE,
            )
            formats.append(CallFormat(as_text, blank, faults))
        return sorted(formats, key=lambda each: each.faults)

    def _find_required_reasoning_key(self) -> None:
        earlier, last = sample_messages("user", "assistant", "user"), sample_messages("user", "assistant")
        for messages, opens_turn in ((earlier, True), (last, False)):
            if self.render(messages, add_generation_prompt=opens_turn):
                continue
            for key in REASONING_KEYS:
                self.required_reasoning_key = key
                if self.render(messages, add_generation_prompt=opens_turn):
                    return
            self.required_reasoning_key = None

    def _find_parts_only_roles(self) -> None:
        for role, roles in ROLE_CONTEXTS.items():
            if self.takes(*roles):
                continue
            self.parts_only_roles |= {role}
            if not self.takes(*roles):
                self.parts_only_roles -= {role}


def sample_messages(*roles: str) -> list[MessageDict]:
    """A message of each role, with a word of its own as content."""
    return [{"role": role, "content": word} for role, word in zip(roles, MESSAGE_WORDS, strict=False)]


def sample_step(calls: list[dict[str, Any]], **fields: object) -> list[MessageDict]:
    """A question, an assistant's message with these calls and fields, and a result for each call."""
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": word, "name": call["function"]["name"]}
        for call, word in zip(calls, RESULT_WORDS, strict=False)
    ]
    return [*sample_messages("user"), {"role": "assistant", "tool_calls": calls, **fields}, *results]


def text_parts(texts: Iterable[str]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": text} for text in texts]


def _has_values(text: str, call: SampleCall) -> bool:
    return all(value in text for value in call.arguments.values())
