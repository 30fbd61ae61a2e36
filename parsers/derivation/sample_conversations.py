"""Has a template render small conversations, in whichever shape it takes them."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

from parsers.call_ids import CallIds
from parsers.derivation.pieces import are_pair, markers
from parsers.family import Thinking
from parsers.schema.keywords import json_type

# Each word is its own evidence, so none may occur in a template or inside another word.
QUESTION, FOLLOW_UP, THOUGHT, ANSWER = "quoin", "wyvern", "sphygmic", "zarf"


class SampleCall(NamedTuple):
    name: str
    arguments: Mapping[str, Any]


# Keys are in alphabetical order, as some templates sort them.
FIRST = SampleCall("moorage", {"berth": "jetty", "cleat": "kedge"})
SECOND = SampleCall("reefing", {"davit": "luffs", "fluke": "oakum"})
TEXT_KEY, NUMBER_KEY = "abeam", "bight"
TYPED = SampleCall(
    "sounding",
    {
        TEXT_KEY: "São Tomé & <b>\n  two lines",
        NUMBER_KEY: 73129,
        "chine": -2.5,
        "dory": True,
        "eddy": ["gaff", "hawse"],
        "fathom": {"keel": [1, 2], "lee": {"mast": False}},
        "gunwale": "42",
    },
)
EMPTY = SampleCall("tacking", {})


def schema_of(value: Any) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": json_type(value), "description": "A part."}
    if isinstance(value, Mapping):
        schema |= {"properties": {key: schema_of(item) for key, item in value.items()}, "required": []}
    elif isinstance(value, list):
        schema["items"] = schema_of(value[0])
    return schema


SCHEMAS = {call.name: schema_of(call.arguments) for call in (FIRST, SECOND, TYPED, EMPTY)}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A task.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
_OWN_VARIABLES = {"messages", "tools", "documents", "add_generation_prompt"}
# The last is for a template that looks at the first character or part of the content.
_BLANKS: tuple[Mapping[str, Any], ...] = ({"content": ""}, {"content": None}, {}, {"content": " "})
_MAX_WORDS = 8
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_OTHER_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "function_call", "get", "items"}
_OF_REASONING = re.compile(r"(?i)think|thought|reason|analysis|rationale|scratch")


@dataclass(frozen=True)
class Template:
    """`render(messages, **variables)` gives a prompt's text, and may raise anything to refuse.

    `variables` are those that it reads. A model that writes its prompts in code has no `source`.
    """

    render: Callable[..., str]
    variables: Set[str] = frozenset()
    source: str = ""


@dataclass(frozen=True)
class SampleReply:
    reasoning: str = ""
    content: str = ""
    calls: tuple[SampleCall, ...] = ()


class Setting(NamedTuple):
    variable: str
    value: object


@dataclass(frozen=True)
class _Shape:
    """How a template wants its input."""

    tools: Sequence[Mapping[str, Any]] | None = None
    content_as_parts: bool = False
    reasoning_as_part: bool = False
    # The key of a message under which it reads past reasoning, if that is none of the usual ones.
    reasoning_key: str = ""
    # It refuses a past turn that has no field for reasoning.
    needs_reasoning: bool = False
    arguments_as_text: bool = False
    # Writes calls into the text of a turn, for a template that doesn't write them.
    write_calls: Callable[[Sequence[SampleCall]], str] | None = None
    no_content: Mapping[str, Any] = field(default_factory=lambda: _BLANKS[0])
    call_ids: CallIds = field(default_factory=CallIds)
    # Some templates write past reasoning only while thinking is on.
    variables: Mapping[str, object] = field(default_factory=dict)


class SampleRenderer:
    """Every rendering is cut to what follows the user's question, and is empty if the template refuses.

    `id_forms` are the forms of call ids to try, the likeliest first.
    """

    def __init__(self, template: Template, id_forms: Sequence[CallIds]) -> None:
        self.template = template
        self._shape = _Shape()
        self._fit_question()
        self.settings = [setting for setting in self._possible_settings() if not self._is_printed(setting)]
        self.writes_calls = self._fit_calls(id_forms)
        self._fit_reasoning()

    @property
    def call_ids(self) -> CallIds:
        return self._shape.call_ids

    @property
    def reasoning_key(self) -> str:
        return self._shape.reasoning_key

    def writing_calls(self, write: Callable[[Sequence[SampleCall]], str]) -> "SampleRenderer":
        """Probes of the same template, whose turns hold their calls as text."""
        renderer = copy(self)
        renderer._shape = replace(self._shape, write_calls=write)
        renderer.writes_calls = renderer._shows_call(renderer.turn(SampleReply(calls=(FIRST,))))
        return renderer

    def call_id(self, call: SampleCall, index: int) -> str:
        return self.call_ids.repair("", call.name, index)

    def prompt(self, variables: Mapping[str, object] | None = None) -> str:
        return self._render([], add_generation_prompt=True, **(variables or {}))

    def question(self) -> str:
        """The question with no generation prompt."""
        return self._render([])

    def turn(self, reply: SampleReply) -> str:
        return self._render([self._message(reply)], **self._shape.variables)

    def earlier_turn(self, reply: SampleReply) -> str:
        """A turn that the user has answered, up to that answer."""
        messages = [self._message(reply), {"role": "user", "content": self._content(FOLLOW_UP)}]
        return self._render(messages, **self._shape.variables).partition(FOLLOW_UP)[0]

    def prompt_with_tools(self) -> str:
        """All of a prompt, and not only what follows the question."""
        return self._whole([], add_generation_prompt=True)

    def lists_tools(self) -> bool:
        return FIRST.name in self.prompt_with_tools()

    def _render(self, messages: list[dict[str, Any]], **variables: object) -> str:
        text = self._whole(messages, **variables)
        if QUESTION not in text:
            return ""
        return text.rpartition(QUESTION)[2]

    def _whole(self, messages: list[dict[str, Any]], **variables: object) -> str:
        question = {"role": "user", "content": self._content(QUESTION)}
        given = {"tools": self._shape.tools, "add_generation_prompt": False, **variables}
        try:
            return self.template.render([question, *messages], **given)
        # A template is a program, and any exception may come out of it.
        except Exception:
            return ""

    def _content(self, text: str) -> Any:
        if self._shape.content_as_parts:
            return [{"type": "text", "text": text}]
        return text

    def _message(self, reply: SampleReply) -> dict[str, Any]:
        shape = self._shape
        if reply.calls and shape.write_calls:
            reply = SampleReply(
                reply.reasoning, f"{reply.content}\n{shape.write_calls(reply.calls)}".lstrip()
            )
        message: dict[str, Any] = {"role": "assistant", **shape.no_content}
        if reply.content:
            message["content"] = self._content(reply.content)
        if reply.reasoning and shape.reasoning_as_part:
            thought = {"type": "thinking", "thinking": reply.reasoning}
            message["content"] = [thought, {"type": "text", "text": reply.content}]
        elif reply.reasoning or shape.needs_reasoning:
            message |= dict.fromkeys(filter(None, (*_REASONING_KEYS, shape.reasoning_key)), reply.reasoning)
        if reply.calls:
            message["tool_calls"] = [self._call(call, index) for index, call in enumerate(reply.calls)]
        return message

    def _call(self, call: SampleCall, index: int) -> dict[str, Any]:
        function: dict[str, Any] = call._asdict()
        if self._shape.arguments_as_text:
            function["arguments"] = json.dumps(call.arguments, ensure_ascii=False)
        return {"id": self.call_id(call, index), "type": "function", "function": function}

    def _fit_question(self) -> None:
        on = Thinking().variables(True, None, self.template.variables)
        # Some templates can describe only tools whose parameters are all strings, and some none at all.
        for tools, as_parts in product((_TOOLS, _TOOLS[:2], None), (False, True)):
            self._shape = _Shape(tools, content_as_parts=as_parts, variables=on)
            if QUESTION in self._whole([], add_generation_prompt=True):
                break
        if not self.turn(SampleReply(content=ANSWER)):
            self._shape = replace(self._shape, needs_reasoning=True)

    def _fit_calls(self, id_forms: Sequence[CallIds]) -> bool:
        """Of the shapes in which a call is shown whole, take the one that adds the least to it."""
        plain = self._shape
        for call_ids in id_forms:
            sizes = []
            for as_text, blank in product((False, True), _BLANKS):
                self._shape = replace(plain, call_ids=call_ids, arguments_as_text=as_text, no_content=blank)
                text = self.turn(SampleReply(calls=(FIRST,)))
                if self._shows_call(text):
                    # A dict that is printed has Python's quotes, and text that is encoded has escaped ones.
                    garbled = any(f"{key}{quote}" in text for key in FIRST.arguments for quote in "'\\")
                    sizes.append(((garbled, as_text, blank is _BLANKS[-1], len(text)), self._shape))
            if sizes:
                self._shape = min(sizes, key=lambda each: each[0])[1]
                return True
        self._shape = plain
        return False

    def _shows_call(self, text: str) -> bool:
        call_id = self.call_id(FIRST, 0)
        shortened = call_id not in text and (call_id[-6:] in text or call_id[:9] in text)
        return not shortened and all(word in text for word in (FIRST.name, *FIRST.arguments.values()))

    def _fit_reasoning(self) -> None:
        plain = self._shape
        shapes = [plain, replace(plain, reasoning_as_part=True)]
        shapes += [
            replace(plain, variables={**plain.variables, name: value}) for name, value in self.settings
        ]
        for shape in shapes:
            self._shape = shape
            text = self.turn(SampleReply(THOUGHT, ANSWER)) + self.turn(SampleReply(THOUGHT, calls=(FIRST,)))
            if THOUGHT in text and not re.search(f"['\"]{THOUGHT}", text):
                return
        for key in _message_keys(self.template.source):
            self._shape = replace(plain, reasoning_key=key)
            if self._shows_reasoning(key):
                return
        self._shape = plain

    def _shows_reasoning(self, key: str) -> bool:
        """A key holds reasoning if its name says so, or if it fills a block of its own before the answer."""
        renderings = (
            self.turn(SampleReply(THOUGHT, ANSWER)),
            self.turn(SampleReply(THOUGHT, calls=(FIRST,))),
        )
        if _OF_REASONING.search(key):
            return any(THOUGHT in turn for turn in renderings)
        before, _, after = renderings[0].partition(THOUGHT)
        around = [*markers(before)[-1:], *markers(after.rpartition(ANSWER)[0])[:1]]
        return len(around) == 2 and are_pair(*around) and around[1] not in self.question() + self.prompt()

    def _possible_settings(self) -> Iterator[Setting]:
        for variable in sorted(set(self.template.variables) - _OWN_VARIABLES):
            values = _compared_with(variable, self.template.source)
            # To a variable that counts tokens, True would be a budget of one.
            if 0 not in values:
                values += [True, False]
            for value in values:
                yield Setting(variable, value)

    def _is_printed(self, setting: Setting) -> bool:
        """Such a variable is a piece of text, and no switch."""
        if not isinstance(setting.value, bool):
            return False
        value = str(setting.value)
        return self.prompt({setting.variable: setting.value}).count(value) > self.prompt().count(value)


def _message_keys(source: str) -> list[str]:
    """The unusual keys that a template reads of whatever has a role. Likely ones for reasoning lead."""
    lookup = r"""(?:\.get\(\s*["']|\[["']|\.)"""
    names = "|".join(set(re.findall(rf"(\w+){lookup}role\b", source))) or "(?!)"
    keys = set(re.findall(rf"\b(?:{names}){lookup}(\w+)", source)) - {*_OTHER_KEYS, *_REASONING_KEYS}
    return sorted(keys, key=lambda key: (not _OF_REASONING.search(key), key))[:_MAX_WORDS]


def _compared_with(variable: str, source: str) -> list[object]:
    """The words that a template compares a variable with, under its own name or one that it sets from it."""
    aliases = re.findall(rf"set\s+([\w.]+)\s*=\s*\(?{re.escape(variable)}\b", source)
    names = "|".join(map(re.escape, [variable, *aliases]))
    operand = r"""[\[(][^\])]*|["']\w+["']|0\b"""
    values: list[object] = []
    for compared in re.findall(rf"\b(?:{names})\b[\s|\w)]{{0,20}}?(?:==|!=|\bin\b)\s*({operand})", source):
        if compared == "0":
            values.append(0)
        values += re.findall(r"""["'](\w+)["']""", compared)
    return list(dict.fromkeys(values))[:_MAX_WORDS]
