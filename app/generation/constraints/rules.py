"""A grammar under construction, which is written out in xgrammar's EBNF."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

# A rule's name, a rule's name with a count, or a terminal.
Symbol: TypeAlias = str
Symbols: TypeAlias = Sequence[Symbol]

MOST_SYMBOLS = 100_000
MOST_CHARACTERS = 300_000
MOST_REPEATS = 10_000
# No output is this long, so an upper bound from here on is the same as none.
ENDLESS = 1 << 20
# A state in which most tokens are allowed takes xgrammar a pass over the vocabulary to compile.
MOST_WIDE_STATES = 800
_COUNTED_STATES = 128

_UNWRITABLE = re.compile("[\0\ud800-\udfff]")
_REFERENCE = re.compile(r"r\d+(?=\{|$)")
_DEFINITION = re.compile(r"^([\w.-]+)(?:\[.*?\])? ::=", re.MULTILINE)
_WORD = re.compile(r'"(?:[^"\\]|\\.)*"|(?<![\w.-])\[(?:[^\]\\]|\\.)*\]|[A-Za-z_][\w.-]*')


class Unenforceable(Exception):
    """No grammar can be made. The message tells the client why."""


class TooLarge(Unenforceable):
    def __init__(self, message: str = "it is too large to compile into a grammar") -> None:
        super().__init__(message)


def literal(text: str) -> Symbol:
    if _UNWRITABLE.search(text):
        raise Unenforceable("it holds a NUL or half of a surrogate pair")
    return json.dumps(text, ensure_ascii=False)


def check_repeats(least: int) -> None:
    if least > MOST_REPEATS:
        raise Unenforceable(f"it asks for {least} repetitions, and the limit is {MOST_REPEATS}")


def counts(least: int, most: int | None) -> str:
    check_repeats(least)
    return f"{{{least},{'' if most is None or most >= ENDLESS else most}}}"


class Rules:
    """Equal rules are made once. A rule may have no way to finish: what needs it is then left out."""

    def __init__(self) -> None:
        self._options: dict[Symbol, list[Symbols]] = {}
        # Rules by whatever describes them to those who made them.
        self.made: dict[object, Symbol] = {}
        self._lookaheads: dict[Symbol, str] = {}
        self._counted: dict[str, int] = {}
        self._embedded: list[str] = []
        self._symbols = self._characters = self._wide_states = 0
        self._unsettled: list[Symbol] = []
        self._finishing: set[Symbol] = set()

    def spend(self, symbols: int = 0, characters: int = 0, wide_states: int = 0) -> None:
        self._symbols += symbols
        self._characters += characters
        self._wide_states += wide_states
        if self._symbols > MOST_SYMBOLS or self._characters > MOST_CHARACTERS:
            raise TooLarge
        if self._wide_states > MOST_WIDE_STATES:
            raise TooLarge

    def declare(self) -> Symbol:
        """A name for a rule that will refer to itself."""
        name = f"r{len(self._options)}"
        self._options[name] = []
        self._unsettled.append(name)
        return name

    def define(self, name: Symbol, options: Iterable[Symbols]) -> Symbol:
        kept = self._options[name] = [[symbol for symbol in option if symbol != '""'] for option in options]
        symbols = [symbol for option in kept for symbol in option]
        self.spend(len(symbols) + 1, sum(map(len, symbols)))
        return name

    def choice(self, *options: Symbols, before: str = "") -> Symbol:
        """`before` is a class of all the characters that can follow, which makes masks cheaper."""
        key = (tuple(dict.fromkeys(map(tuple, options))), before)
        if key not in self.made:
            self.made[key] = name = self.define(self.declare(), key[0])
            self._lookaheads[name] = f" (={before})" if before else ""
        return self.made[key]

    def optional(self, *symbols: Symbol) -> Symbol:
        return self.choice((), symbols)

    def repeat(self, symbols: Symbols, least: int = 0, most: int | None = None) -> Symbol:
        options: list[Symbols] = [] if least > 0 else [()]
        if most is None or most >= max(least, 1):
            options.append([self.choice(symbols) + counts(max(least, 1), most)])
        return self.choice(*options)

    def counted(self, characters: str, least: int, most: int | None, is_wide: bool) -> Symbol:
        """xgrammar has a state for each of the first counts, and shares them among runs of one class."""
        states, before = min(most or least, _COUNTED_STATES) * is_wide, self._counted.get(characters, 0)
        self._counted[characters] = max(states, before)
        self.spend(wide_states=max(states - before, 0))
        return self.choice([characters + counts(least, most)])

    def text_without(self, excluded: Iterable[str]) -> Symbol:
        return self.choice([f"TagDispatch(excludes=({', '.join(map(literal, excluded))}))"])

    def embed(self, grammar: str) -> Symbol:
        """Take in a grammar as xgrammar prints it, under names of its own."""
        if (key := ("embedded", grammar)) not in self.made:
            self.spend(grammar.count(" "), len(grammar))
            prefix, names = f"g{len(self._embedded)}_", set(_DEFINITION.findall(grammar))
            self._embedded.append(_WORD.sub(lambda word: prefix * (word[0] in names) + word[0], grammar))
            self.made[key] = prefix + "root"
        return self.made[key]

    def can_finish(self, name: Symbol) -> bool:
        """Whether the rule matches some finite text. No rule may be waiting for its definition."""
        self._settle()
        return name in self._finishing

    def write(self, root: Symbol) -> str:
        self._settle()
        finishing = self._finishing
        lines, waiting, seen = [f"root ::= {root}"], [root], {root}
        while waiting:
            name = waiting.pop()
            options = [option for option in self._options[name] if finishing.issuperset(_references(option))]
            body = " | ".join(" ".join(option) or '""' for option in sorted(options, key=bool))
            lines.append(f"{name} ::= {body}{self._lookaheads.get(name, '')}")
            found = dict.fromkeys(other for option in options for other in _references(option))
            waiting += [other for other in found if other not in seen]
            seen.update(found)
        return "\n".join([*lines, *self._embedded])

    def _settle(self) -> None:
        needed_by: dict[Symbol, list[tuple[Symbol, set[Symbol]]]] = defaultdict(list)
        ready = []
        while self._unsettled:
            for option in self._options[name := self._unsettled.pop()]:
                needs = {other for other in _references(option) if other not in self._finishing}
                ready += [] if needs else [name]
                for other in needs:
                    needed_by[other].append((name, needs))
        while ready:
            self._finishing.add(done := ready.pop())
            for name, needs in needed_by.pop(done, ()):
                needs.discard(done)
                ready += [] if needs else [name]


def _references(symbols: Symbols) -> Iterator[Symbol]:
    return (found[0] for symbol in symbols if (found := _REFERENCE.match(symbol)))
