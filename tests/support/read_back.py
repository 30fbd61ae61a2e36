"""Checks that a chat template's turns are read back. It shares no conversation or cut with the derivation."""

import codecs
import json
import random
import re
import time
from enum import Enum
from functools import cache
from itertools import product
from os.path import commonprefix
from typing import NamedTuple

from app.prompt.template.chat_template import ChatTemplate
from parsers import Parser
from parsers.derivation.sample_turns import Template
from parsers.derivation.selection import family_of
from tests.support.growing_tokenizer import GrowingTokenizer
from tests.support.templates import TEMPLATES

_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
# The tokens that stop a model, which therefore never reach a parser.
STOPS = """
</s> <|im_end|> <|eot_id|> <|eom_id|> <|eot|> <|return|> <|call|> <|user|> <|observation|> <turn|>
<end_of_turn> <|tool_response> <｜end▁of▁sentence｜> </assistant> <|content_model_end_sampling|>
<seed:eos> <|END_OF_TURN_TOKEN|> <|ifm|im_end|> <|end_of_msg|> [e~[ <sep> <|end_of_text|> <|role_end|>
<｜hy_eos:opensource｜> <|endoftext|> <|eos|> <|START_OF_TURN_TOKEN|> <start_function_response>
<end_of_utterance> <|stop|>
""".split()  # noqa: SIM905
_MARKER_NAME = re.compile(
    r"(?<=<)[/|｜]*[A-Za-z][\w▁|｜]*|(?<=\[)/?[A-Z_]{4,}(?=\])|(?<=｜)DSML|(?<=<\])minimax"
)
MARKER_TOKEN = re.compile(r"(\]<\]\w+\[>\[|｜[A-Z]{4}｜|<[^<>\s=｜]+>|<｜[^<>\s｜]+｜>|\[/?[A-Z_]{4,}\])")
_QUESTION = "What now?"


class Turn(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple = ()


TURNS = (
    Turn('Two steps:\n1. a < b\n2. "done"', "It is 4 °C.\n\nSee [1] and {2}."),
    Turn(content="Só 語 🦜."),
    Turn("Look it up.", calls=(("get-forecast.v2", {"city": "Zürich, CH", "days": 3}),)),
    Turn(calls=(("list_all", {}),)),
    Turn(
        "Both.",
        calls=(
            ("write_file", {"path": "a/b.py", "text": 'def f(x):\n    return {"a": x < 1}  # 語 🦜'}),
            ("list_all", {}),
            ("tune", {"code": "007", "count": "12", "gain": -0.25, "loud": False}),
        ),
    ),
    Turn(calls=(("plan", {"name": "trip", "stops": [{"at": [1, 2], "id": "x"}, {"at": [3], "id": "y"}]}),)),
    Turn(content="I will check.", calls=(("get-forecast.v2", {"city": "Oslo", "days": 1}),)),
)


def _schema(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: _schema(item) for key, item in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "description": "", "items": _schema(value[0])}
    return {
        "type": {str: "string", int: "integer", float: "number", bool: "boolean"}[type(value)],
        "description": "",
    }


SCHEMAS = {name: _schema(arguments) for turn in TURNS for name, arguments in turn.calls}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]


def renamed(text):
    """Gives every marker another name."""
    return _MARKER_NAME.sub(
        lambda name: name[0] if name[0] in ("s", "/s") else codecs.encode(name[0], "rot13"), text
    )


def template_of(source):
    compiled = ChatTemplate(source, _TOKENS)

    def render(messages, **variables):
        return compiled.render(messages, variables).text

    return Template(render, compiled.variables - _TOKENS.keys(), source)


class Verdict(Enum):
    NO_CALLS = "writes no calls"
    READ = "reads back"
    TEXT = "leaves some calls as text"
    WRONG = "is read wrongly"


class Subject:
    """A template and the family that it is served with."""

    def __init__(self, source):
        self.template = template_of(source)
        began = time.process_time()
        self.selection = family_of(self.template)
        self.seconds = time.process_time() - began
        self.family = self.selection.family
        # Only in Harmony does `<|end|>` end less than the turn.
        stops = [*STOPS, *(() if re.search(r"<\|(channel|punaary)\|>", source) else ("<|end|>",))]
        stops += [renamed(stop) for stop in stops]
        self.stop = re.compile("|".join(map(re.escape, stops)))

    def _after_question(self, replies, *, thinking=True):
        variables = self.family.thinking_variables(thinking, None, self.template.variables)
        for tools in (TOOLS, TOOLS[:2], None):
            try:
                messages = [{"role": "user", "content": _QUESTION}, *replies]
                text = self.template.render(
                    messages, tools=tools, add_generation_prompt=not replies, **variables
                )
            except Exception:
                continue
            return text.rpartition(_QUESTION)[2]
        return ""

    def rendered(self, turn):
        """A rendering that shows the turn's first call, with arguments neither printed nor escaped."""
        found = []
        for form, blank in product((dict, _json), ("", None)):
            message = {
                "role": "assistant",
                "content": turn.content or blank,
                "reasoning_content": turn.reasoning,
            }
            if turn.reasoning:
                message |= {"thinking": turn.reasoning, "reasoning": turn.reasoning}
            for index, (name, arguments) in enumerate(turn.calls):
                function = {"name": name, "arguments": form(arguments)}
                call_id = self.family.repair_call_id("", name, index)
                message.setdefault("tool_calls", []).append(
                    {"id": call_id, "type": "function", "function": function}
                )
            text = self._after_question([message])
            if text and all(name in text for name, _ in turn.calls[:1]):
                found.append(text)
        keys = [key for _, arguments in turn.calls for key in arguments]
        return min(
            found, key=lambda text: any(f"{key}{q}" in text for key in keys for q in "'\\"), default=""
        )

    def output(self, turn):
        """The prompt's tail, what the model would write after it, and how much of the turn that is."""
        text = self.rendered(turn)
        prompts = [self._after_question([], thinking=thinking) for thinking in (True, False)]
        # A template may put further instructions between the question and a new turn.
        if (header := self.family.header) and header in text and len(prompts[0]) > 300:
            text, *prompts = (header + each.partition(header)[2] for each in (text, *prompts))
        tail, output = _split(text, prompts)
        if turn.reasoning and output.startswith(turn.reasoning):
            tail = prompts[0]
        output = self.stop.split(output)[0]
        calls = tuple(call for call in turn.calls if call[0] in output)
        reasoning, content = (each if each in output else "" for each in turn[:2])
        return tail, output, Turn(reasoning, content, calls)

    def stop_token(self, turn):
        _, output, _ = self.output(turn)
        found = self.stop.match(self.rendered(turn).partition(output)[2]) if output else None
        return found[0] if found else ""

    def problems(self):
        """Yields a verdict and its evidence for each turn that doesn't read back."""
        for turn in TURNS:
            tail, output, written = self.output(turn)
            for vocabulary, tokens in tokenizations(output):
                parsed = Parser(self.family, vocabulary, prompt_tail=tail, tools=SCHEMAS).parse(tokens)
                read = turn_of(parsed)
                # Some templates write an answer, or the text beside calls, where the reasoning stands.
                as_reasoning = not written.reasoning and read == Turn(written.content, "", written.calls)
                if read != written and not (as_reasoning and (read.calls or self._thinks_aloud(tail))):
                    is_text = not read.calls and (written.calls or not self.family.has_calls)
                    yield (Verdict.TEXT if is_text else Verdict.WRONG), f"{output!r} gives {read}"
                    break

    def _thinks_aloud(self, tail):
        """The template leaves it to an answer's own text to close the block that it opens."""
        return not self.output(TURNS[0])[2].reasoning and tail == self._after_question([])

    def writes_calls(self):
        return bool(self.output(TURNS[2])[2].calls)

    def verdict(self):
        if not self.writes_calls():
            return Verdict.NO_CALLS
        found = {verdict for verdict, _ in self.problems()}
        return next((verdict for verdict in (Verdict.WRONG, Verdict.TEXT) if verdict in found), Verdict.READ)


def turn_of(parsed):
    calls = tuple(
        (call.name, json.loads(call.arguments) if call.outcome.is_runnable else call.arguments)
        for call in parsed.calls
    )
    return Turn(parsed.reasoning.strip(), parsed.content.strip(), calls)


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _split(text, prompts):
    """Cuts a past turn where a prompt would have ended, whatever whitespace either has."""
    for prompt in sorted(prompts, key=len, reverse=True):
        if found := re.match(r"\s*" + r"\s*".join(map(re.escape, "".join(prompt.split()))), text):
            return prompt, text[found.end() :].lstrip("\n")
    shared = commonprefix(["".join(each.split()) for each in (text, prompts[0])])  # noqa: RUF071
    shared = re.sub(r"[<\[⟦][^<>\[\]⟧]*\Z", "", shared)
    found = re.match(r"\s*" + r"\s*".join(map(re.escape, shared)), text)
    return found[0], text[found.end() :].lstrip("\n")


class _Growing(GrowingTokenizer):
    def encode(self, text, longest):
        return self.vocabulary, self.cut_parts(MARKER_TOKEN.split(text), random.Random(0), longest)

    def encode_across_markers(self, text):
        return self.vocabulary, self.cut(text, random.Random(1), 24)


_growing = cache(_Growing)


def tokenizations(text):
    """Single bytes, random cuts, and random cuts with each marker as one token."""
    keys = {f"<{slash}{key}>" for key in re.findall(r'"(\w+)":', json.dumps(SCHEMAS)) for slash in ("", "/")}
    markers = tuple(sorted(set(MARKER_TOKEN.findall(text)) - keys))
    return [
        _growing(()).encode(text, 1),
        _growing(()).encode_across_markers(text),
        _growing(markers).encode(text, 6),
    ]


@cache
def from_trl(name):
    return Subject((TEMPLATES / f"{name}.jinja").read_text())
