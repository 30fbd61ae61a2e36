"""A grammar under construction, which is written out in llguidance's Lark.

llguidance has a lexer in front of its parser. Of the terminals that may come next it follows all that still
match, for as long as any does, and never goes back. So a terminal that has ended is lost if a longer one
takes the next character and fails later. Terminals of one character can't do that to each other, and markup
is spelled in those. Where free text or a pattern may stand beside markup, see `MarkupRules.beside_text`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Any, TypeAlias

from llguidance import LLMatcher, LLTokenizer

from app.engine.grammar_matcher import LIMITS, MatcherVocabulary

# A rule's name (r7), perhaps with a count; a terminal's name (T7); a literal, an expression or a token.
Symbol: TypeAlias = str
Symbols: TypeAlias = Sequence[Symbol]

MAX_SYMBOLS = 200_000
MAX_CHARACTERS = 1_000_000
MAX_REPEATS = 10_000
# No output is this long, so an upper bound from here on is the same as none.
UNBOUNDED = 1 << 20

ANY_TEXT = "/.*/su"
NO_TEXT = '"a" & "b"'
# Free text may stop within a character, where a thinking budget ends it.
ANY_BYTES = r"/[\x00-\xfe]*/"
# For use under `~`. llguidance sees at once that nothing is left outside this one.
ANYTHING = "/.*/s"

# The model picks its own tokens. An expression without the flag `u` is over bytes.
_OPTIONS = '%llguidance {"no_forcing": true, "allow_invalid_utf8": true}'
_SURROGATE = re.compile("[\ud800-\udfff]")
BYTES = LLTokenizer("byte")


class Unenforceable(Exception):
    """No grammar can be made. The message tells the client why."""


class TooLarge(Unenforceable):
    """The grammar would pass a limit on its size or its complexity."""

    def __init__(self, message: str = "it is too large to compile into a grammar") -> None:
        super().__init__(message)


def literal(text: str) -> Symbol:
    """The symbol that matches exactly this text."""
    if _SURROGATE.search(text):
        raise Unenforceable("it holds half of a surrogate pair")
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def one_of(texts: Iterable[str]) -> str:
    """An expression that matches any of these texts."""
    return f"({' | '.join(map(literal, texts))})"


def without(expression: str, texts: Sequence[str]) -> str:
    """An expression for what this one matches, unless that holds one of the texts."""
    if not texts:
        return expression
    return f"({expression}) & ~({ANYTHING} {one_of(texts)} {ANYTHING})"


def counts(min_count: int, max_count: int | None) -> str:
    """The suffix that repeats something, such as `{2,5}`."""
    if min_count > MAX_REPEATS:
        raise TooLarge(f"it asks for {min_count} repetitions, and the limit is {MAX_REPEATS}")
    if max_count is None or max_count >= UNBOUNDED:
        return f"{{{min_count},}}"
    return f"{{{min_count},{max_count}}}"


def json_scalar(schema: dict[str, Any]) -> str:
    """A symbol that leaves a string or a number to llguidance's own compiler. It can't be in a terminal."""
    return "%json " + json.dumps({"x-guidance": {"whitespace_flexible": False}, **schema})


@cache
def matches_something(body: str) -> bool:
    """Whether an expression or a `json_scalar` matches any text. At an empty one a model would be stuck."""
    start = body if body.startswith("%json") else f"T\nT: {body}"
    matcher = LLMatcher(BYTES, f"{_OPTIONS}\nstart: {start}", log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    error = matcher.get_error()
    if error and not re.search("Unsatisfiable|NoExtension", error):
        raise TooLarge("it is too complex to compile into a grammar")
    return not error and (matcher.is_accepting() or not matcher.is_stopped())


def first_bytes(expression: str) -> list[int]:
    """The bytes with which a match of the expression can begin."""
    matcher = LLMatcher(BYTES, f"{_OPTIONS}\nstart: {expression}", log_level=0, limits=LIMITS)
    mask = int.from_bytes(matcher.compute_bitmask(), "little")
    return [byte for byte in range(255) if mask >> byte & 1]


# llguidance masks a string ten times faster once it has proved that whole classes of tokens fit in it. It
# reads those classes in the mode of the last subgrammar, and over bytes no proof succeeds. So every grammar
# has this subgrammar, where no output can reach it.
_LAST_IN_UNICODE = json_scalar({"type": "null"})


class Rules:
    """The rules and terminals of one grammar, within limits on its size.

    Equal rules are made once. A rule may have no way to finish, as `never` has none: what needs it is then
    left out.
    """

    def __init__(self) -> None:
        self.options: dict[Symbol, list[Symbols]] = {}
        # The keywords that these rules don't enforce.
        self.relaxed: set[str] = set()
        # For each option of each rule: its text, and the rules that it needs.
        self._written: dict[Symbol, list[tuple[str, list[Symbol]]]] = {}
        self._choices: dict[object, Symbol] = {}
        self._terminals: dict[str, Symbol] = {}
        # What follows the names of the few rules that have a parameter or an attribute.
        self._suffixes: dict[Symbol, str] = {}
        self._symbols = self._characters = 0
        self._unsettled: list[Symbol] = []
        self._finishing: set[Symbol] = set()
        self.never = self.choice()

    def spend(self, symbols: int = 0, characters: int = 0) -> None:
        """Count work towards the limits. Raises `TooLarge` past them."""
        self._symbols += symbols
        self._characters += characters
        if self._symbols > MAX_SYMBOLS or self._characters > MAX_CHARACTERS:
            raise TooLarge

    def terminal(self, expression: str) -> Symbol:
        """The name of the terminal for an expression."""
        if expression not in self._terminals:
            self.spend(1, len(expression))
            self._terminals[expression] = f"T{len(self._terminals)}"
        return self._terminals[expression]

    def checked(self, body: str) -> Symbol:
        """The symbol for a client's expression or `json_scalar`, or `never` if that matches nothing."""
        if not matches_something(body):
            return self.never
        if body.startswith("%json"):
            return self.choice([body])
        return self.terminal(body)

    def declare(self) -> Symbol:
        """Name a rule before `define` gives its options, so that it can refer to itself."""
        name = f"r{len(self.options)}"
        self.options[name] = []
        self._unsettled.append(name)
        return name

    def define(self, name: Symbol, options: Iterable[Symbols]) -> Symbol:
        kept = self.options[name] = [[symbol for symbol in option if symbol != '""'] for option in options]
        self._written[name] = [(" ".join(option) or '""', _references(option)) for option in kept]
        self.spend(sum(map(len, kept)) + 1, sum([len(text) for text, _ in self._written[name]]))
        return name

    def choice(self, *options: Symbols) -> Symbol:
        """The rule that matches any one of these sequences."""
        key = tuple(dict.fromkeys(map(tuple, options)))
        if key not in self._choices:
            self._choices[key] = self.define(self.declare(), key)
        return self._choices[key]

    def repeat(self, symbols: Symbols, min_count: int = 0, max_count: int | None = None) -> Symbol:
        options: list[Symbols] = [] if min_count > 0 else [()]
        if max_count is None or max_count >= max(min_count, 1):
            options.append([self.choice(symbols) + counts(max(min_count, 1), max_count)])
        return self.choice(*options)

    def distinct(
        self, parts: Sequence[Symbols], separator: Symbols, min_count: int, max_count: int
    ) -> Symbol:
        """The rule for one or more of at most 64 parts, in any order and none twice.

        It carries a parameter, with a bit for each part that has been written.
        """
        rest = self.declare()
        self._suffixes[rest] = "::_"
        options: list[Symbols] = [[f'"" %if bit_count_ge(_, {min_count})']]
        for at, part in enumerate(parts):
            condition = f"%if and(bit_clear({at}), bit_count_lt(_, {max_count}))"
            options.append([*separator, *part, f"{rest}::set_bit({at})", condition])
        self.define(rest, options)
        return self.choice(*([*part, f"{rest}::{1 << at:#x}"] for at, part in enumerate(parts)))

    def captured(self, symbol: Symbol) -> Symbol:
        """A rule that matches what the symbol does. A matcher keeps each such text, under the rule's name."""
        name = self.define(self.declare(), [[symbol]])
        self._suffixes[name] = f'[capture="{name}"]'
        return name

    def can_finish(self, symbol: Symbol) -> bool:
        """Whether the symbol matches some finite text. No rule that it needs may await its definition."""
        self._settle()
        return self._finishing.issuperset(_references([symbol]))

    def write(self, root: Symbol) -> str:
        """The grammar's text, with the options that `root` reaches and that can finish."""
        self._settle()
        lines, waiting, seen = (
            [_OPTIONS, f"start: {root} | NOTHING {_LAST_IN_UNICODE}", f"NOTHING: {NO_TEXT}"],
            [root],
            {root},
        )
        while waiting:
            name = waiting.pop()
            options = [each for each in self._written[name] if self._finishing.issuperset(each[1])]
            head = name + self._suffixes.get(name, "")
            lines.append(f"{head}: " + " | ".join([text for text, _ in options]))
            for other in [other for _, needed in options for other in needed]:
                if other not in seen:
                    seen.add(other)
                    waiting.append(other)
        lines += [f"{name}: {expression}" for expression, name in self._terminals.items()]
        return "\n".join(lines)

    def _settle(self) -> None:
        """Find the new rules that can finish: those with an option whose rules all can."""
        needed_by: dict[Symbol, list[tuple[Symbol, set[Symbol]]]] = defaultdict(list)
        ready = []
        unsettled = self._unsettled
        self._unsettled = [name for name in unsettled if name not in self._written]
        for name in unsettled:
            for _, needed in self._written.get(name, ()):
                needs = set(needed) - self._finishing
                if not needs:
                    ready.append(name)
                for other in needs:
                    needed_by[other].append((name, needs))
        while ready:
            done = ready.pop()
            self._finishing.add(done)
            for name, needs in needed_by.pop(done, ()):
                needs.discard(done)
                if not needs:
                    ready.append(name)


def _references(symbols: Symbols) -> list[Symbol]:
    """The rules among the symbols, without their counts and parameters."""
    return [symbol.partition("{")[0].partition(":")[0] for symbol in symbols if symbol[0] == "r"]


class MarkupRules:
    """Spells a family's markup in symbols. `markers` are the tokens that are markers, or parts of markers."""

    def __init__(self, rules: Rules, tokens: MatcherVocabulary, markers: Collection[int]) -> None:
        self.rules = rules
        self.tokens = tokens
        self._ids = {tokens.vocabulary.pieces[token].decode(): token for token in markers}
        longest_first = map(re.escape, sorted(self._ids, key=len, reverse=True))
        self._split = re.compile(f"({'|'.join(longest_first) or '(?!)'})").split

    def spell(self, text: str) -> list[Symbol]:
        """The symbols for a text of markup: markers by their ids, and the rest character by character."""
        symbols: list[Symbol] = []
        for part in self._split(text):
            if part in self._ids:
                symbols.append(f"<[{self.tokens.aliases[self._ids[part]]}]>")
            else:
                symbols += map(literal, part)
        if len(symbols) > 1:
            return [self.rules.choice(symbols)]
        return symbols

    def tokens_in(self, text: str) -> list[int]:
        """The ids of the marker tokens in a text."""
        return [self._ids[part] for part in self._split(text) if part in self._ids]

    def plain(self, markers: Iterable[str]) -> list[str]:
        """Those of the markers that ordinary text could spell. The others hold an id-only token."""
        return sorted({text for text in markers if text.strip() and not self.tokens_in(text)})

    def beside_text(
        self, options: Iterable[Symbols], stops: Sequence[str], after: Symbol = ""
    ) -> list[Symbols]:
        """The same options, for a place where text may run that holds none of the `stops`.

        The lexer would take the "</think" of a closer for more of that text, and fail at the ">". So the
        markup at the head of each option becomes one terminal, up to the end of a stop, where the text drops
        out. If the options come `after` the text, that is part of the terminal too.
        """
        rests: dict[str, list[Symbols]] = defaultdict(list)
        waiting = [("", option) for option in options]
        while waiting:
            head, rest = waiting.pop()
            self.rules.spend(1)
            if not rest or any(stop in head for stop in stops):
                rests[head].append(rest)
            elif rest[0].startswith('"'):
                waiting.append((head + json.loads(rest[0]), rest[1:]))
            elif self.rules.options.get(rest[0]):
                waiting += [(head, [*option, *rest[1:]]) for option in self.rules.options[rest[0]]]
            else:
                rests[head].append(rest)
        joined: list[Symbols] = []
        for head, following in rests.items():
            first = self.rules.terminal(f"{after} {literal(head)}") if after else literal(head)
            joined.append([first, self.rules.choice(*following)])
        return joined
