"""A model that writes whatever a grammar allows, at random, over a small vocabulary."""

import random
import re
from functools import cache

import numpy as np

from app.engine.grammar_matcher import Matcher
from app.grammar import Format, family_for
from app.grammar.grammar_builder import GrammarBuilder
from app.prompt import Tool
from parsers import Parser, Start, Vocabulary, get_family
from parsers.families import BUILT_IN
from tests.parsers.harness import HEADER, MARKER_TOKENS

EOS, PAD = "<|eos|>", "<|pad|>"
# Ordinary tokens that straddle the joints of JSON, or spell markers and so let a walk leave free text.
_JOINTS = [
    '":',
    '",',
    '"}',
    '"]',
    '{"',
    ' "',
    '"}}',
    "\n\n",
    " <",
    "é",
    "潮",
    "\\n",
    '\\"',
    ", ",
    "  ",
    "tide",
]
_CLOSERS = [
    *MARKER_TOKENS,
    *("</parameter>", "\n</parameter>", "</", "<function=", "<parameter=", "Here is my response:"),
    *(
        "<|close|>argument",
        "</｜DSML｜",
        "</atem:parameter>",
        "</arg>",
        "]<]minimax[>[</",
        "Here's my response:",
        "<|close|>think<|sep|>",
        "<|close|>argument<|sep|>",
        "</｜DSML｜parameter>",
        "</｜DSML｜ parameter>",
        '{"name": "tide"',
    ),
]
_ENDERS = {*_CLOSERS, *_JOINTS, *'"}])<\n'}


class Model:
    """`markers` says how its tokenizer holds them: as "special" tokens, "added" tokens or "text"."""

    def __init__(self, markers):
        added = [EOS, PAD, *(MARKER_TOKENS if markers != "text" else ())]
        ordinary = [bytes([byte]) for byte in range(256)] + [text.encode() for text in _JOINTS + _CLOSERS]
        self.added = {text: 256 + len(_JOINTS + _CLOSERS) + at for at, text in enumerate(added)}
        special = self.added.values() if markers == "special" else [self.added[EOS], self.added[PAD]]
        self.pieces = ordinary + [text.encode() for text in added]
        self.vocabulary = Vocabulary(self.pieces, self.added, frozenset(special))
        self.eos = self.added[EOS]
        self._split = re.compile(f"({'|'.join(map(re.escape, added))})").split
        self.builders = cache(lambda family: GrammarBuilder([family], self.vocabulary))
        self._weights = np.array([20.0 if p.decode(errors="replace") in _ENDERS else 1 for p in self.pieces])
        self._weights[self.eos] = 1000

    def encode(self, text):
        parts = self._split(text)
        return [i for part in parts for i in ([self.added[part]] if part in self.added else part.encode())]

    def allowed(self, matcher):
        return np.unpackbits(matcher.mask().view(np.uint8), count=len(self.pieces), bitorder="little")

    def choose(self, allowed, before, rng):
        """A token that was not allowed a step `before` is likely: it may be the way out of free text."""
        weights = np.cumsum(allowed * self._weights * np.where(before, 1, 50))
        assert weights[-1], "The grammar allows no token."
        return int(np.searchsorted(weights, rng.random() * weights[-1], side="right"))


# One family for each way of writing. The others differ only in their prompts.
FAMILIES = list({repr((f.reasoning, f.calls)): f for f in reversed(BUILT_IN)}.values())
MODELS = {markers: Model(markers) for markers in ("special", "added", "text")}


class Constrained:
    def __init__(
        self, family="plain", use=None, format=None, start=Start.CLOSED, markers="special", prefill=""
    ):
        self.model = MODELS[markers]
        self.family = family_for(get_family(family) if isinstance(family, str) else family, use)
        self.builder = self.model.builders(self.family)
        self.constraint = self.builder.build(0, start, use, format, bool(prefill))
        self._format = format
        offered = use.tools if use and use.offered else ()
        self._tools = {tool.name: tool.parameters or {} for tool in offered}
        self._tail = HEADER
        if (reasoning := self.family.reasoning) and start is not Start.UNDECIDED:
            self._tail += reasoning.opener + (reasoning.closer if start is Start.CLOSED else "")
        self._tail += prefill

    def matcher(self):
        return Matcher(self.builder.tokens, self.constraint.grammar, [self.model.eos])

    def is_marked(self, text):
        """Whether the server would send this answer with a `schema_error`."""
        return self.constraint.validates_answer and bool(self.builder.answer_error(self._format, text))

    def accepts(self, text, whole=True):
        """Every token must pass the mask as well as the matcher. A list is taken as token ids."""
        matcher = self.matcher()
        tokens = (self.model.encode(text) if isinstance(text, str) else text) + [self.model.eos] * whole
        return all(self.model.allowed(matcher)[token] and matcher.advance([token]) for token in tokens)

    def sentences(self, texts):
        """Those that are accepted. Quicker than `accepts`, since it computes no masks."""
        matcher, outputs = self.matcher(), ([*text.encode(), self.model.eos] for text in texts)
        return [
            t for t, tokens in zip(texts, outputs, strict=True) if matcher.count_valid(tokens) == len(tokens)
        ]

    def parse(self, tokens):
        tokens = self.model.encode(tokens) if isinstance(tokens, str) else tokens
        return Parser(
            self.family, self.model.vocabulary, prompt_tail=self._tail, tools=self._tools, constrained=True
        ).parse(tokens)

    def walks(self, count, longest=1500):
        """What the parser makes of outputs that the model ended itself. Most walks must end."""
        ended = [tokens for seed in range(count) if (tokens := self.walk(seed, longest)) is not None]
        assert len(ended) > count / 2
        return [self.parse(tokens) for tokens in ended]

    def walk(self, seed, longest):
        rng, matcher, tokens = random.Random(seed), self.matcher(), []
        allowed = 1
        while len(tokens) < longest:
            before, allowed = allowed, self.model.allowed(matcher)
            token = self.model.choose(allowed, before, rng)
            assert matcher.advance([token])
            if token == self.model.eos:
                return tokens
            tokens.append(token)
        return None


def schema_format(schema):
    return Format("json_schema", schema)


def tool(name, parameters=None, strict=True):
    return Tool(name, parameters=parameters, strict=strict)
