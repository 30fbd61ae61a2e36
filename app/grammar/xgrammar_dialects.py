"""Reads EBNF, Lark and structural tags with xgrammar, and translates them into rules for llguidance.

xgrammar has no limits on its time, memory or stack.

These grammars are written for a parser with no lexer. In `[a-z]+ "s"`, llguidance's lexer would give every
letter to the first terminal and leave none for the second. Two translations avoid that. A regular grammar
becomes one terminal. Any other gets a terminal for each character, which is as exact, but slower to mask.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from app.grammar.regexes import character_class, translate
from app.grammar.rules import ANY_TEXT, MarkupRules, Symbol, Symbols, Unenforceable, counts, literal, without

_EBNF_ROOT = re.compile(r"(?<![\w.-])root\s*(\[[^\[\]]*\]\s*)?::=")
_LARK_START = re.compile(r"^[ \t]*[?!]?start\b[^:\n]*:(?!:=)", re.MULTILINE)
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")
_SERIAL_VERSION = "v18"
# Token ids from here on stand for rules that were made elsewhere.
FIRST_PLACEHOLDER = 2**30
# How deeply xgrammar may have wrapped a tag's own format in rules, choices and sequences of one.
_MAX_WRAPPERS = 8
_MAX_TERMINAL_SYMBOLS = 50_000


class ExpressionKind(IntEnum):
    """xgrammar's `GrammarExprType`."""

    BYTES = 0
    CLASS = 1
    CLASS_STAR = 2
    EMPTY = 3
    RULE = 4
    SEQUENCE = 5
    CHOICES = 6
    DISPATCH = 7
    REPEAT = 8
    TOKEN = 9
    EXCLUDE_TOKEN = 10
    TOKEN_DISPATCH = 11
    REGEX = 12
    SUBSTRING = 13


class Expression(NamedTuple):
    """A node of a parsed grammar. What `data` means depends on the kind."""

    kind: ExpressionKind
    data: list[int]


class ParsedRule(NamedTuple):
    """A rule of a parsed grammar. `body` is an expression's index, and a limit of -1 is none."""

    body: int
    max_tokens: int
    max_chars: int
    is_lazy: bool


@dataclass(frozen=True)
class ParsedGrammar:
    """A grammar as xgrammar has read it. Rules and expressions refer to each other by index."""

    rules: list[ParsedRule]
    expressions: list[Expression]
    root: int


def read_grammar(text: str) -> ParsedGrammar:
    """Parse a grammar in EBNF or in Lark, whichever it is written in."""
    if _EBNF_ROOT.search(text) or ("::=" in text and not _LARK_START.search(text)):
        return _read("from_ebnf", text, "root")
    return _read("from_lark", text, None, [], [])


def read_tag(format: Any) -> ParsedGrammar:
    return _read(
        "from_structural_tag", json.dumps({"type": "structural_tag", "format": format}, ensure_ascii=False)
    )


def _read(method: str, *arguments: Any) -> ParsedGrammar:
    try:
        grammar = json.loads(getattr(native_grammar(), method)(*arguments).serialize_json())
    except (RuntimeError, ValueError, TypeError) as error:
        raise Unenforceable(_LOG_PREFIX.sub("", str(error)).strip()[:500].rstrip(".")) from None
    assert grammar["__VERSION__"] == _SERIAL_VERSION
    data = grammar["grammar_expr_data"]
    # Each expression is its kind, the length of its data, and its data.
    expressions = [
        Expression(ExpressionKind(data[at]), data[at + 2 : at + 2 + data[at + 1]])
        for at in grammar["grammar_expr_indptr"]
    ]
    rules = [ParsedRule(fields[1], fields[4], fields[5], fields[7]) for fields in grammar["rules"]]
    return ParsedGrammar(rules, expressions, grammar["root_rule_id"])


@cache
def native_grammar() -> Any:
    """xgrammar's C++ class. Its Python package would import PyTorch, which takes 5 s and 500 MB."""
    import tvm_ffi

    package = find_spec("xgrammar")
    assert package and package.origin
    library = tvm_ffi.load_module(Path(package.origin).with_name("libxgrammar_bindings.so"))
    return tvm_ffi.register_object("xgrammar.tvm_ffi_binding.Grammar")(
        type("Grammar", (tvm_ffi.Object,), {"library": library})
    )


class _NotRegular(Exception):
    """A rule can't be one terminal: it nests in itself, names a token, or is too large."""


def translated(
    parsed: ParsedGrammar, markup: MarkupRules, id_only: frozenset[int], schema_rules: list[Symbol]
) -> Symbol:
    """Add a parsed grammar to the rules, and give its root. Placeholder tokens stand for `schema_rules`."""
    if any(rule.max_tokens >= 0 for rule in parsed.rules):
        # llguidance can't roll back a grammar that counts tokens.
        markup.rules.relaxed.add("rule_max_tokens")
    terminals = _TerminalTranslator(parsed, markup)
    with suppress(_NotRegular):
        return terminals.rule(parsed.root)
    return _CharacterTranslator(parsed, markup, terminals, id_only, schema_rules).root()


class _Translator:
    """Walks a parsed grammar. A subclass says how rules, choices, repeats and texts are written."""

    def __init__(self, parsed: ParsedGrammar, markup: MarkupRules) -> None:
        self.parsed = parsed
        self.markup = markup
        self.rules = markup.rules

    def rule(self, number: int) -> Symbol:
        raise NotImplementedError

    def choice(self, *options: Symbols) -> Symbol:
        raise NotImplementedError

    def repeat(self, symbols: Symbols, min_count: int = 0, max_count: int | None = None) -> Symbol:
        raise NotImplementedError

    def text(self, text: str) -> Symbols:
        raise NotImplementedError

    def free_text(self, stops: list[str], ending: str) -> Symbol:
        """Text that holds none of the `stops`, and then the `ending`."""
        raise NotImplementedError

    def tokens(self, kind: ExpressionKind, data: list[int]) -> Symbol:
        raise _NotRegular

    def body(self, number: int) -> Symbol:
        """The symbol for a rule's body, with recursion at either end turned into a repeat.

        xgrammar writes `a+` as a rule that ends in itself, which costs llguidance more at each turn.
        """
        kind, data = self.parsed.expressions[self.parsed.rules[number].body]
        itself = [(ExpressionKind.RULE, [number])]
        before, middle, after = [], [], []
        for option in data if kind is ExpressionKind.CHOICES else [self.parsed.rules[number].body]:
            kind, data = self.parsed.expressions[option]
            parts = data if kind is ExpressionKind.SEQUENCE else [option]
            if [self.parsed.expressions[part] for part in parts[-1:]] == itself:
                before.append(self.sequence(parts[:-1]))
            elif [self.parsed.expressions[part] for part in parts[:1]] == itself:
                after.append(self.sequence(parts[1:]))
            else:
                middle.append(self.sequence(parts))
        loops = [[self.repeat([self.choice(*options)])] if options else [] for options in (before, after)]
        return self.choice([*loops[0], self.choice(*middle), *loops[1]])

    def sequence(self, parts: Sequence[int]) -> Symbols:
        return [symbol for part in parts for symbol in self.expression(part)]

    def expression(self, number: int) -> Symbols:
        kind, data = self.parsed.expressions[number]
        match kind:
            case ExpressionKind.BYTES | ExpressionKind.EMPTY:
                return self.text(_decoded(data))
            case ExpressionKind.RULE:
                return [self.rule(data[0])]
            case ExpressionKind.SEQUENCE:
                return self.sequence(data)
            case ExpressionKind.CHOICES:
                return [self.choice(*map(self.expression, data))]
            case ExpressionKind.REPEAT:
                return [self.repeat([self.rule(data[0])], data[1], None if data[2] < 0 else data[2])]
            case ExpressionKind.CLASS_STAR:
                return [self.repeat([self.leaf(ExpressionKind.CLASS, data)])]
            case ExpressionKind.DISPATCH:
                return self.dispatch(data, self.free_text)
            case ExpressionKind.TOKEN | ExpressionKind.EXCLUDE_TOKEN | ExpressionKind.TOKEN_DISPATCH:
                return [self.tokens(kind, data)]
        return [self.leaf(kind, data)]

    def leaf(self, kind: ExpressionKind, data: list[int]) -> Symbol:
        if kind is ExpressionKind.CLASS:
            ranges = zip(data[1::2], data[2::2], strict=True)
            return self.rules.terminal(f"/{character_class(ranges, negated=bool(data[0]))}/u")
        if kind is ExpressionKind.SUBSTRING:
            return self.rules.terminal("%regex " + json.dumps({"substring_chunks": list(_chunks(data))}))
        pattern = translate(_decoded(data[1:]), search=False)
        if pattern.unsupported:
            raise Unenforceable(f"a regular expression has {pattern.unsupported}")
        within_json = r' & /[^"\\\x00-\x1f]*/u' if data[0] else ""
        return self.rules.terminal(f"/{pattern.regex}/u{within_json}")

    def dispatch(self, data: list[int], free_text: Callable[[list[str], str], Symbol]) -> Symbols:
        """Free text, in which each trigger is followed by its rule."""
        *pairs, loops, excluded = data
        triggers = [_decoded(self.parsed.expressions[number].data) for number in pairs[::2]]
        excludes = [_decoded(self.parsed.expressions[n].data) for n in self.parsed.expressions[excluded].data]
        stops = list(filter(None, triggers + excludes))
        last = free_text(stops, "")
        if not triggers:
            return [last]
        options = zip(triggers, pairs[1::2], strict=True)
        tag = self.choice(*([free_text(stops, trigger), self.rule(rule)] for trigger, rule in options))
        return [self.repeat([tag]), last] if loops else [self.choice([tag], [last])]


class _TerminalTranslator(_Translator):
    """Makes each rule a terminal, or raises `_NotRegular`."""

    def __init__(self, parsed: ParsedGrammar, markup: MarkupRules) -> None:
        super().__init__(parsed, markup)
        self._made: dict[int, Symbol | None] = {}
        # How many symbols each terminal has once those in it are written out, as llguidance will do.
        self._sizes: dict[Symbol, int] = {}

    def rule(self, number: int) -> Symbol:
        if number not in self._made:
            self._made[number] = None
            self._made[number] = self._limited(self.body(number), self.parsed.rules[number])
        terminal = self._made[number]
        if terminal is None:
            raise _NotRegular
        return terminal

    def _limited(self, terminal: Symbol, rule: ParsedRule) -> Symbol:
        if rule.max_chars >= 0:
            terminal = self.rules.terminal(f"{terminal} & /.{counts(0, rule.max_chars)}/su")
        if rule.is_lazy:
            terminal = self.rules.terminal(f"{terminal} & ~({terminal} /.+/su)")
        return terminal

    def choice(self, *options: Symbols) -> Symbol:
        if not options:
            raise _NotRegular
        if len(options) == 1 and len(options[0]) == 1:
            return options[0][0]
        size = sum(self._sizes.get(symbol, 1) for option in options for symbol in option)
        if size > _MAX_TERMINAL_SYMBOLS:
            raise _NotRegular
        terminal = self.rules.terminal(" | ".join(" ".join(option) or '""' for option in options))
        self._sizes[terminal] = size
        return terminal

    def repeat(self, symbols: Symbols, min_count: int = 0, max_count: int | None = None) -> Symbol:
        return self.rules.terminal(f"({' '.join(symbols)}){counts(min_count, max_count)}")

    def text(self, text: str) -> Symbols:
        return [literal(text)]

    def free_text(self, stops: list[str], ending: str) -> Symbol:
        text = self.rules.terminal(without(ANY_TEXT, stops))
        if not ending:
            return text
        # No stop may end before the last character, as "bb" would in "bbb".
        return self.rules.terminal(f"{text} {literal(ending)} & {text} /./su")


class _CharacterTranslator(_Translator):
    """Makes each rule a rule, over terminals of one character."""

    def __init__(
        self,
        parsed: ParsedGrammar,
        markup: MarkupRules,
        terminals: _TerminalTranslator,
        id_only: frozenset[int],
        schema_rules: list[Symbol],
    ) -> None:
        super().__init__(parsed, markup)
        self._terminals = terminals
        self._id_only = id_only
        self._schema_rules = schema_rules
        self._made: dict[int, Symbol] = {}

    def root(self) -> Symbol:
        """The grammar's root. Most tags are one dispatch, whose text can be a terminal as nothing follows."""
        kind, data = self.parsed.expressions[self.parsed.rules[self.parsed.root].body]
        for _ in range(_MAX_WRAPPERS):
            if kind is ExpressionKind.RULE:
                kind, data = self.parsed.expressions[self.parsed.rules[data[0]].body]
            elif kind in (ExpressionKind.CHOICES, ExpressionKind.SEQUENCE) and len(data) == 1:
                kind, data = self.parsed.expressions[data[0]]
        if kind is ExpressionKind.DISPATCH:
            return self.choice(self.dispatch(data, self._terminals.free_text))
        return self.rule(self.parsed.root)

    def rule(self, number: int) -> Symbol:
        if number not in self._made:
            self._made[number] = self._limited(number) or self.rules.declare()
            if self._made[number] in self.rules.options:
                self.rules.define(self._made[number], [[self.body(number)]])
        return self._made[number]

    def _limited(self, number: int) -> Symbol | None:
        """A rule as a terminal if it is lazy or counts its characters, which only a terminal can do."""
        rule = self.parsed.rules[number]
        if not rule.is_lazy and rule.max_chars < 0:
            return None
        try:
            return self._terminals.rule(number)
        except _NotRegular:
            self.rules.relaxed.add("rule_lazy" if rule.is_lazy else "rule_max_chars")
            return None

    def sequence(self, parts: Sequence[int]) -> Symbols:
        """The parts' symbols. A rule that is a terminal is joined to the next text, or might swallow it."""
        symbols: list[Symbol] = []
        for previous, part in zip([None, *parts], parts, strict=False):
            kind, data = self.parsed.expressions[part]
            follows_rule = (
                previous is not None and self.parsed.expressions[previous].kind is ExpressionKind.RULE
            )
            if kind is ExpressionKind.BYTES and follows_rule and symbols[-1] not in self.rules.options:
                symbols[-1] = self._terminals.choice([symbols[-1], literal(_decoded(data))])
            else:
                symbols += self.expression(part)
        return symbols

    def choice(self, *options: Symbols) -> Symbol:
        return self.rules.choice(*options)

    def repeat(self, symbols: Symbols, min_count: int = 0, max_count: int | None = None) -> Symbol:
        return self.rules.repeat(symbols, min_count, max_count)

    def text(self, text: str) -> Symbols:
        return list(map(literal, text))

    def free_text(self, stops: list[str], ending: str) -> Symbol:
        """Free text, with a rule for each prefix of a stop: the texts that end in it, and no longer one."""
        beginnings = {stop[:end] for stop in stops for end in range(len(stop))} | {""}
        self.rules.spend(len(beginnings) * len(set("".join(stops))))
        names = {text: self.rules.declare() for text in sorted(beginnings)}
        ways_in: dict[str, list[Symbols]] = defaultdict(list, {"": [[]]})
        for text, name in names.items():
            leading_on = []
            for character in sorted(set("".join(stops))):
                tails = [(text + character)[start:] for start in range(len(text) + 1)]
                if longest := next((tail for tail in tails if tail in stops or tail in names), None):
                    leading_on.append((ord(character), ord(character)))
                    stop = next((tail for tail in tails if tail in stops), None)
                    ways_in[stop or longest].append([name, literal(character)])
            ways_in[""].append([name, self.rules.terminal(f"/{character_class(leading_on, negated=True)}/u")])
        for text, name in names.items():
            self.rules.define(name, [] if text in stops else ways_in[text])
        return self.choice(*ways_in[ending]) if ending else self.choice(*([name] for name in names.values()))

    def tokens(self, kind: ExpressionKind, data: list[int]) -> Symbol:
        if (
            kind is ExpressionKind.TOKEN
            and len(data) == 1
            and 0 <= data[0] - FIRST_PLACEHOLDER < len(self._schema_rules)
        ):
            return self._schema_rules[data[0] - FIRST_PLACEHOLDER]
        if kind is ExpressionKind.TOKEN:
            return f"<[{self._ids(data)}]>"
        if kind is ExpressionKind.EXCLUDE_TOKEN:
            return f"<[^{self._ids(data)},{self.markup.tokens.end},{self.markup.tokens.nothing}]>"
        pairs, (loops, _, *excluded) = data[1 : 1 + 2 * data[0]], data[1 + 2 * data[0] :]
        text = self.repeat([self.tokens(ExpressionKind.EXCLUDE_TOKEN, pairs[::2] + excluded)])
        options = zip(pairs[::2], pairs[1::2], strict=True)
        tag = self.choice(
            *([text, self.tokens(ExpressionKind.TOKEN, [token]), self.rule(rule)] for token, rule in options)
        )
        return self.choice([self.repeat([tag]), text]) if loops else self.choice([tag], [text])

    def _ids(self, tokens: list[int]) -> str:
        aliases = self.markup.tokens.aliases
        if not all(0 <= token < len(self.markup.tokens.vocabulary.pieces) for token in tokens):
            raise Unenforceable("it names a token that the model lacks")
        return ",".join(str(aliases[token] if token in self._id_only else token) for token in tokens)


def _decoded(data: list[int]) -> str:
    try:
        return bytes(byte & 0xFF for byte in data).decode()
    except UnicodeDecodeError:
        raise Unenforceable("it holds a string that is not UTF-8") from None


def _chunks(data: list[int]) -> Iterator[str]:
    at = 0
    while at < len(data):
        yield _decoded(data[at + 1 : at + 1 + data[at]])
        at += 1 + data[at]
