"""Has a template write sample turns, and finds where the model's own text begins and ends in them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from parsers.derivation.input_format import (
    ANSWER,
    FOLLOW_UP,
    QUESTION,
    REASONING_KEYS,
    THOUGHT,
    InputFormat,
    MessageDict,
    SampleCall,
)
from parsers.derivation.text_pieces import (
    are_pair,
    first_piece,
    is_marker,
    markers,
    pattern,
    pieces,
    shared_end,
    shared_start,
    starts_with,
    without_start,
)
from parsers.family import CallIds, Reasoning, Thinking
from parsers.schema.keywords import json_type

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


def _schema_of(value: Any) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": json_type(value), "description": "A part."}
    if isinstance(value, Mapping):
        schema |= {"properties": {key: _schema_of(item) for key, item in value.items()}, "required": []}
    elif isinstance(value, list):
        schema["items"] = _schema_of(value[0])
    return schema


SCHEMAS = {call.name: _schema_of(call.arguments) for call in (FIRST, SECOND, TYPED, EMPTY)}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A task.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
_OWN_VARIABLES = {"messages", "tools", "documents", "add_generation_prompt"}
_MAX_WORDS = 8
_OTHER_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "function_call", "get", "items"}
_OF_REASONING = re.compile(r"(?i)think|thought|reason|analysis|rationale|scratch")


@dataclass(frozen=True)
class Template:
    """A chat template, or a model's own code for prompts, as the derivation needs it.

    `render(messages, **variables)` gives a prompt's text, and may raise anything to refuse. `variables` are
    those that it reads. Code has no `source`.
    """

    render: Callable[..., str]
    variables: Set[str] = frozenset()
    source: str = ""


@dataclass(frozen=True)
class SampleReply:
    """What the assistant says in one sample turn."""

    reasoning: str = ""
    content: str = ""
    calls: tuple[SampleCall, ...] = ()


class Setting(NamedTuple):
    """A value for a template variable that may switch something, such as thinking."""

    variable: str
    value: object


@dataclass(frozen=True)
class _ReplyFormat:
    """How a reply is given to a template, so that it writes all of it."""

    call_ids: CallIds = field(default_factory=CallIds)
    arguments_as_text: bool = False
    blank_content: Mapping[str, Any] = field(default_factory=lambda: {"content": ""})
    # Writes calls into the text of a turn, for a template that doesn't write them.
    write_calls: Callable[[Sequence[SampleCall]], str] | None = None
    reasoning_as_part: bool = False
    # The key of a message under which it reads past reasoning, if that is none of the usual ones.
    reasoning_key: str = ""
    # Some templates write past reasoning only while thinking is on.
    variables: Mapping[str, object] = field(default_factory=dict)


class SampleRenderer:
    """Renders a question and sample replies to it with one template.

    Every rendering is cut to what follows the question, and is empty if the template refuses. `id_forms` are
    the forms of call ids to try, the likeliest first.
    """

    def __init__(self, template: Template, id_forms: Sequence[CallIds]) -> None:
        self.template = template
        self._input = _input_format(template)
        self._format = _ReplyFormat(variables=Thinking().variables(True, None, template.variables))
        self.settings = [setting for setting in self._possible_settings() if not self._is_printed(setting)]
        self.writes_calls = self._fit_calls(id_forms)
        self._fit_reasoning()

    @property
    def call_ids(self) -> CallIds:
        return self._format.call_ids

    @property
    def reasoning_key(self) -> str:
        return self._format.reasoning_key

    def writing_calls(self, write: Callable[[Sequence[SampleCall]], str]) -> "SampleRenderer":
        """A renderer for the same template, whose turns hold their calls as text."""
        renderer = copy(self)
        renderer._format = replace(self._format, write_calls=write)
        renderer.writes_calls = renderer._shows_call(renderer.turn(SampleReply(calls=(FIRST,))))
        return renderer

    def call_id(self, call: SampleCall, index: int) -> str:
        return self.call_ids.repair("", call.name, index)

    def prompt(self, variables: Mapping[str, object] | None = None) -> str:
        """The generation prompt, with these variables."""
        return self._render([], add_generation_prompt=True, **(variables or {}))

    def question(self) -> str:
        """What ends the user's turn, with no generation prompt."""
        return self._render([])

    def turn(self, reply: SampleReply) -> str:
        """The reply as the last turn of the conversation."""
        return self._render([self._message(reply)], **self._format.variables)

    def earlier_turn(self, reply: SampleReply) -> str:
        """The reply as a turn that the user has answered, up to that answer."""
        messages = [self._message(reply), {"role": "user", "content": FOLLOW_UP}]
        return self._render(messages, **self._format.variables).partition(FOLLOW_UP)[0]

    def prompt_with_tools(self) -> str:
        """The whole prompt for the question, with its list of tools."""
        return self._whole([], add_generation_prompt=True)

    def lists_tools(self) -> bool:
        return FIRST.name in self.prompt_with_tools()

    def _render(self, messages: list[MessageDict], **variables: object) -> str:
        text = self._whole(messages, **variables)
        if QUESTION not in text:
            return ""
        return text.rpartition(QUESTION)[2]

    def _whole(self, messages: list[MessageDict], **variables: object) -> str:
        question = {"role": "user", "content": QUESTION}
        return self._input.render([question, *messages], **{"add_generation_prompt": False, **variables})

    def _message(self, reply: SampleReply) -> MessageDict:
        form = self._format
        if reply.calls and form.write_calls:
            reply = SampleReply(reply.reasoning, f"{reply.content}\n{form.write_calls(reply.calls)}".lstrip())
        message: MessageDict = {"role": "assistant", **form.blank_content}
        if reply.content:
            message["content"] = reply.content
        if reply.reasoning and form.reasoning_as_part:
            thought = {"type": "thinking", "thinking": reply.reasoning}
            message["content"] = [thought, {"type": "text", "text": reply.content}]
        elif reply.reasoning:
            message |= dict.fromkeys(filter(None, (*REASONING_KEYS, form.reasoning_key)), reply.reasoning)
        if reply.calls:
            message["tool_calls"] = [
                call.as_dict(self.call_id(call, index), as_text=form.arguments_as_text)
                for index, call in enumerate(reply.calls)
            ]
        return message

    def _fit_calls(self, id_forms: Sequence[CallIds]) -> bool:
        """Take the best format in which a turn shows a call whole, and say whether there is one.

        Of formats that are equally good, that which adds the least to the call is the nearest to the model's.
        """
        plain = self._format
        for call_ids in id_forms:
            self._format = with_ids = replace(plain, call_ids=call_ids)
            shown = []
            for as_text, blank, faults in self._input.call_formats(FIRST, self.call_id(FIRST, 0)):
                self._format = replace(with_ids, arguments_as_text=as_text, blank_content=blank)
                if self._shows_call(text := self.turn(SampleReply(calls=(FIRST,)))):
                    shown.append(((faults, as_text, len(text)), self._format))
            if shown:
                self._format = min(shown, key=lambda each: each[0])[1]
                return True
        self._format = plain
        return False

    def _shows_call(self, text: str) -> bool:
        call_id = self.call_id(FIRST, 0)
        shortened = call_id not in text and (call_id[-6:] in text or call_id[:9] in text)
        return not shortened and all(word in text for word in (FIRST.name, *FIRST.arguments.values()))

    def _fit_reasoning(self) -> None:
        """Take the first format in which a turn shows its reasoning, if there is any."""
        plain = self._format
        forms = [plain, replace(plain, reasoning_as_part=True)]
        forms += [replace(plain, variables={**plain.variables, name: value}) for name, value in self.settings]
        for form in forms:
            self._format = form
            text = self.turn(SampleReply(THOUGHT, ANSWER)) + self.turn(SampleReply(THOUGHT, calls=(FIRST,)))
            if THOUGHT in text and not re.search(f"['\"]{THOUGHT}", text):
                return
        for key in _message_keys(self.template.source):
            self._format = replace(plain, reasoning_key=key)
            if self._shows_reasoning(key):
                return
        self._format = plain

    def _shows_reasoning(self, key: str) -> bool:
        """Whether a key holds reasoning: its name says so, or it fills a block before the answer."""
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
        """Whether the template prints the value, so that the variable is a piece of text and no switch."""
        if not isinstance(setting.value, bool):
            return False
        value = str(setting.value)
        return self.prompt({setting.variable: setting.value}).count(value) > self.prompt().count(value)


class TurnLayout:
    """Tells the model's own text in a turn from what the template writes around it.

    A turn is `header BODY ending`. A generation prompt is `header PREFILL`, and starts the body. The header
    is what generation prompts and past turns all begin with. Where they all open a reasoning block, it takes
    in the opener too. The ending is most often what an answer and calls both end with.
    """

    def __init__(self, renderer: SampleRenderer) -> None:
        self.renderer = renderer
        self._prompt = renderer.prompt()
        prompts = [(each, renderer.prompt({each.variable: each.value})) for each in renderer.settings]
        self.header = self._find_header([prompt for _, prompt in prompts])
        self.default_prefill = self._after_header(self._prompt)
        self.settings: list[tuple[Setting, str]] = [
            (setting, self._after_header(prompt))
            for setting, prompt in prompts
            if prompt and re.search(pattern(self.header), prompt)
        ]
        self.prefills = list(dict.fromkeys([self.default_prefill, *(text for _, text in self.settings)]))
        # As many calls as the template writes in one turn.
        self.calls: tuple[SampleCall, ...] = ()
        if renderer.writes_calls:
            self.calls = (FIRST, SECOND)
            if SECOND.name not in renderer.turn(SampleReply(calls=self.calls)):
                self.calls = (FIRST,)
        self.ending, self.ending_of_calls = self._find_endings()

    def body(self, reply: SampleReply) -> str:
        """What the model would have written for this reply."""
        text = self._after_header(self.renderer.turn(reply))
        words = [reply.reasoning, reply.content, *(call.name for call in reply.calls)]
        last_word = max(text.rfind(word) if word else 0 for word in words)
        ending = self.ending
        if reply.calls:
            ending = self.ending_of_calls
        if ending and (found := re.compile(pattern(ending)).search(text, max(last_word, 0))):
            return text[: found.start()].rstrip()
        return text.rstrip()

    def prefill_of(self, body: str) -> str:
        """The longest prefill that a body begins with."""
        fitting = [prefill for prefill in self.prefills if starts_with(body, prefill)]
        return max(fitting, key=len, default="")

    def header_before(self, reasoning: Reasoning | None) -> str:
        """The header as a parser needs it: all of the generation prompt before any marker of reasoning."""
        marks: tuple[str, ...] = ()
        if reasoning:
            marks = (reasoning.opener, reasoning.closer, *reasoning.other_openers, *reasoning.answer_openers)
        for header in (self._added_by_prompt(), self._prompt):
            for mark in filter(None, map(str.strip, marks)):
                header = header.partition(mark)[0]
            if header.strip():
                return header.strip()
        return ""

    def _added_by_prompt(self) -> str:
        """What follows the user's turn. Some templates write the header as part of that turn."""
        return without_start(self._prompt, shared_start(self._prompt, self.renderer.question()))

    def _find_header(self, prompts: list[str]) -> str:
        answer = SampleReply(content=ANSWER)
        renderings = [self.renderer.turn(answer), self.renderer.earlier_turn(answer)]
        renderings.append(self.renderer.turn(SampleReply(THOUGHT, ANSWER)))
        starts = [re.split(f"{THOUGHT}|{ANSWER}", turn)[0] for turn in renderings if ANSWER in turn]
        header = self._added_by_prompt()
        if not header.strip() or not all(first_piece(header) in start for start in starts):
            header = self._prompt
        for text in (*starts, *prompts):
            places = re.finditer(re.escape(first_piece(header)) or "(?!)", text)
            shared = [shared_start(header, text[place.start() :]) for place in places]
            header = max(shared, key=len, default="") or header
        return header.strip()

    def _after_header(self, text: str) -> str:
        found = re.search(pattern(self.header), text)
        return text[found.end() :] if found else text

    def _find_endings(self) -> tuple[str, str]:
        """The endings of an answer and of calls."""
        answer = SampleReply(content=ANSWER)
        before_answer, _, after_answer = self._after_header(self.renderer.turn(answer)).partition(ANSWER)
        after_answer = after_answer.strip()
        if not self.calls:
            return after_answer, ""
        *_, last_value = self.calls[-1].arguments.values()
        turn, _, after_calls = self.renderer.turn(SampleReply(calls=self.calls)).rpartition(last_value)
        if shared := shared_end(after_answer, after_calls).strip():
            # What else follows an answer closes it, unless nothing has opened it.
            return (shared if before_answer.strip() else after_answer), shared
        if not after_answer:
            # Some templates end an answer only once another turn follows it.
            ending = "".join(markers(self.renderer.earlier_turn(answer).partition(ANSWER)[2])[:1])
            return ending, ending
        ending = "".join(markers(after_answer)[-1:]) or after_answer
        # Others end calls with a token of their own, which asks for the results. It closes no single call.
        last = "".join(piece[0] for piece in pieces(after_calls)[-1:])
        with_text = self.renderer.turn(SampleReply(content=ANSWER, calls=self.calls)).rstrip()
        if is_marker(last) and last not in turn and with_text.endswith(last):
            return ending, last
        return ending, ending


def _input_format(template: Template) -> InputFormat:
    """The template's input format, with as many of the sample tools as it takes."""
    # Some templates can describe only tools whose parameters are all strings, and some none at all.
    for tools in (_TOOLS, _TOOLS[:2]):
        found = InputFormat(template.render, {"tools": tools})
        if found.variables["tools"] and found.takes("user"):
            return found
    return InputFormat(template.render, {})


def _message_keys(source: str) -> list[str]:
    """The unusual keys that a template reads of whatever has a role. Likely ones for reasoning lead."""
    lookup = r"""(?:\.get\(\s*["']|\[["']|\.)"""
    names = "|".join(set(re.findall(rf"(\w+){lookup}role\b", source))) or "(?!)"
    keys = set(re.findall(rf"\b(?:{names}){lookup}(\w+)", source)) - {*_OTHER_KEYS, *REASONING_KEYS}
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
