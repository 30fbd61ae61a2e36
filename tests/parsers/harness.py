"""A tokenizer that cuts text anywhere, and a run of the parser that checks every promise about spans."""

import json
import os
import random
import re

import pytest
from hypothesis import HealthCheck, settings
from pydantic_core import from_json

from parsers import Kind, Outcome, Parser, get_family
from parsers.parser_events import fold
from tests.support.growing_tokenizer import GrowingTokenizer

# PREFRONTAL_FUZZ=100 runs a hundred times as many examples, and new ones each time.
SCALE = int(os.environ.get("PREFRONTAL_FUZZ", "1"))

MARKER_TOKENS = """
<think> </think> <tool_call> </tool_call> <seed:think> </seed:think> <seed:tool_call> </seed:tool_call>
<arg_key> </arg_key> <arg_value> </arg_value> ｜DSML｜ <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜>
<｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜> <|tool_calls_section_begin|> <|tool_call_begin|>
<|tool_calls_section_end|> <|tool_call_argument_begin|> <|tool_call_end|> <|open|> <|close|> <|sep|>
<minimax:tool_call> </minimax:tool_call> <mm:think> </mm:think> ]<]minimax[>[ <|python_tag|> <|python_start|>
<|python_end|> [THINK] [/THINK] [TOOL_CALLS] [ARGS] [CALL_ID] <|start|> <|channel|> <|constrain|> <|message|>
<|end|> <|call|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response> <|tool_call|>
<|message_model|> <|end_message|> <|content_thinking|> <|content_text|> <|content_invoke_tool_json|> <|eom|>
<|START_THINKING|> <|END_THINKING|> <|START_ACTION|> <|END_ACTION|> <|START_RESPONSE|> <|END_RESPONSE|>
<|START_TEXT|> <|END_TEXT|> <|tool_call_start|> <|inner_prefix|> <|inner_suffix|> <ctrl1> <ctrl2> <ctrl3>
<ctrl4>
""".split()  # noqa: SIM905
PAD = "<|pad|>"
HEADER = "<|im_start|>assistant\n"
TOOLS = {
    "ping": {},
    "dim": {"properties": {"level": {"type": "integer"}}},
    "put": {"properties": {"path": {"type": "string"}, "text": {"type": "string"}}},
}


def examples(count):
    return settings(
        max_examples=count * SCALE,
        derandomize=SCALE == 1,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def message_boundary(family):
    """What stands between an answer and a call, where each is a message of its own."""
    if not family.calls or family.calls.unmarked or family.calls.openers:
        return ""
    return family.reasoning.closer.removesuffix(family.reasoning.answer_openers[0])


class Tokenizer(GrowingTokenizer):
    """`markers` says what the families' markers are to it: special tokens, added tokens or text."""

    def __init__(self, markers):
        added = [PAD, *(MARKER_TOKENS if markers != "text" else ())]
        super().__init__(added, special=added if markers == "special" else [PAD])
        self._split = re.compile(f"({'|'.join(map(re.escape, added))})").split

    def encode(self, text, seed=0):
        """Seed 0 gives single bytes. A list is encoded item by item."""
        if isinstance(text, list):
            return [token for item in text for token in self.encode(item, seed)]
        rng = random.Random(seed)
        longest = rng.choice((3, 6, 40)) if seed else 1
        return self.cut_parts(self._split(text), rng, longest)


TOKENIZERS = {markers: Tokenizer(markers) for markers in ("special", "added", "text")}


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} in {text!r}")

    value = json.loads(text, parse_constant=refuse)
    json.dumps(
        value, ensure_ascii=False, allow_nan=False
    ).encode()  # No infinity, no half of a surrogate pair.
    assert isinstance(value, dict), text
    return value


def assert_unfinished(text):
    """It is the start of a JSON object and no more, so a partial reader takes it and no other does."""
    assert isinstance(from_json(text, allow_partial=True), dict)
    with pytest.raises(ValueError, match="EOF while parsing"):
        from_json(text)


class Run:
    def __init__(self, family, ids, tokenizer, *, tail="", tools=TOOLS, truncated=False, **options):
        family = get_family(family) if isinstance(family, str) else family
        self.parser = Parser(family, tokenizer.vocabulary, prompt_tail=tail, tools=tools, **options)
        self.raw = b"".join(tokenizer.vocabulary.pieces[i] for i in ids).decode(errors="replace")
        self.events = []
        self._settled = 0
        for token in ids:
            self._take(self.parser.feed(token))
        self.streamed = fold(self.events)
        self._take(self.parser.finish(truncated))
        assert self.parser.position == self.parser.settled == len(self.raw)
        self.result = fold(self.events)
        self.reasoning, self.content = self.result.reasoning, self.result.content
        self.outcomes = [call.outcome for call in self.result.calls]
        # Those that may be run.
        self.calls = []
        for call in self.result.calls:
            if call.outcome.is_runnable:
                self.calls.append((call.name, strict_json(call.arguments)))
            else:
                assert_unfinished(call.arguments)
        assert Outcome.CUT not in self.outcomes[: len(self.outcomes) - truncated]

    def _take(self, events):
        for event in events:
            last = self.events[-1] if self.events else None
            assert (
                max(self._settled, last.end if last else 0)
                <= event.start
                <= event.end
                <= self.parser.position
            )
            if event.kind is Kind.ARGUMENTS:
                assert last.kind in (Kind.CALL, Kind.ARGUMENTS)
                assert event.start == last.end and last.outcome is None
            elif event.kind is Kind.CALL:
                assert event.text
            else:
                assert event.text == self.raw[event.start : event.end] != ""
            self.events.append(event)
        assert self._settled <= self.parser.settled <= self.parser.position
        self._settled = self.parser.settled

    def dropped(self):
        """The runs of raw text that no event covers."""
        edges = [0, *(edge for event in self.events for edge in (event.start, event.end)), len(self.raw)]
        return [
            self.raw[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end
        ]


def read(family, text, markers=tuple(TOKENIZERS), **options):
    """Parse under each class of marker and several tokenizations, which must all agree."""
    runs = [
        Run(family, TOKENIZERS[name].encode(text, seed), TOKENIZERS[name], **options)
        for name in markers
        for seed in range(4)
    ]
    assert all(run.result == runs[0].result for run in runs), {repr(run.result) for run in runs}
    return runs[0]
