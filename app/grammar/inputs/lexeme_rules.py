r"""Writes a language as rules over its own terminals, which llguidance's lexer then divides as it would.

That lexer takes a character for as long as any terminal can, and never goes back. In a call it would take too
much. A comment takes the backslash of the `\n` that ends it, since `\"` begins so too. Spaces take the line
break before a closer, and free text takes most of the closer.

So a terminal may go on into one of a few such *overruns*, or if need be through the whole `ending`. What it
has taken beyond its own text is *pending*, and the next terminal begins with that already read. Each part of
the language has a rule for each text that may be pending before it, and each that then may be after it. More
overruns would make every mask slower, so where the text may end, "</p" may be taken for the closer.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import TypeAlias

from app.grammar.inputs.languages import (
    EMPTY,
    NOTHING,
    Characters,
    Concatenation,
    Language,
    Lexeme,
    Recursion,
    Repetition,
    Union,
    after,
    escaped,
    first_characters,
    has_empty_text,
    may_hold,
    names_rare_control,
    parts_of,
    union,
)
from app.grammar.inputs.terminals import Terminal
from app.grammar.rules import ANYTHING, UNBOUNDED, Rules, Symbol, Symbols, counts, literal, without

# A longer sequence becomes a rule, so that adding to it takes constant time.
_MAX_SEQUENCE = 64
_SHORT_REST = 3

# None once the ending has been read.
_Pending: TypeAlias = str | None
# What spells a part of the language, by what is pending after it.
_Paths: TypeAlias = dict[_Pending, Symbols]


class LexemeRules:
    """Makes the rules for a language's texts in a string with this `quote`, and then the `ending`.

    No terminal holds one of the `stops`, though several together may.
    """

    def __init__(
        self, rules: Rules, language: Language, quote: str, ending: str, stops: Sequence[str]
    ) -> None:
        self._rules = rules
        self._language = language
        self._places = parts_of(language)
        self._quote = quote
        self._ending = ending
        self._stops = stops
        self._overruns = _escape_overruns(language) if quote else _ending_overruns(ending)
        # The terminals that may run on past every overrun begin with these. They take along all that do too.
        self._runaway_firsts: set[str] = set()
        past = ending[: max(map(len, self._overruns), default=0) + 1]
        for part in self._places if not quote and ending not in ("", *self._overruns) else ():
            if isinstance(part, Lexeme) and may_hold(part.body, past):
                self._runaway_firsts |= first_characters(part.body)
        self._made: dict[tuple[Language, _Pending], _Paths] = {}
        self._undefined: list[tuple[Recursion, _Pending]] = []

    def rule(self) -> Symbol:
        options: list[Symbols] = []
        for pending, path in self._paths(self._language, "").items():
            if pending is None:
                options.append(path)
            elif self._ending.startswith(pending):
                options.append([*path, literal(self._ending.removeprefix(pending))])
        while self._undefined:
            self._define(*self._undefined.pop())
        return self._rules.choice(*options)

    def _paths(self, language: Language, pending: _Pending) -> _Paths:
        if (language, pending) not in self._made:
            self._rules.spend(1)
            self._made[language, pending] = self._new_paths(language, pending)
        return self._made[language, pending]

    def _new_paths(self, language: Language, pending: _Pending) -> _Paths:
        match language:
            case Lexeme(body):
                return self._joined(self._terminals(escaped(body, self._quote), pending))
            case Concatenation(parts):
                paths: _Paths = {pending: []}
                for part in parts:
                    paths = self._joined(self._followed(paths, part))
                return paths
            case Union(options):
                return self._joined(path for each in options for path in self._paths(each, pending).items())
            case Repetition():
                return self._repetition(language, pending)
        assert isinstance(language, Recursion)
        self._undefined.append((language, pending))
        # Where a text can't be pending after it, that rule has no way to finish.
        rests = [each[at:] for each in self._overruns for at in range(1 if self._quote else len(each))]
        ends = dict.fromkeys([None] if pending is None else ["", *rests, None])
        return {end: [self._rules.declare()] for end in ends}

    def _terminals(self, body: Language, pending: _Pending) -> Iterator[tuple[_Pending, Symbols]]:
        """The ways to read a terminal, each with what is then pending. It may end within `pending`."""
        if pending is None:
            yield from [(None, [])] * has_empty_text(body)
            return
        runs_away = not self._runaway_firsts.isdisjoint(first_characters(body))
        for at, character in enumerate(pending):
            if has_empty_text(body):
                yield pending[at:], []
            body = after(body, character)
        if body is NOTHING or not (name := self._terminal(body, pending)):
            return
        for overrun in ("", *self._overruns):
            yield overrun, [self._rules.terminal(f"{name} {literal(overrun)}")]
        if runs_away:
            yield None, [self._rules.terminal(f"{name} {literal(self._ending)}")]

    def _terminal(self, body: Language, pending: str) -> Symbol | None:
        """The terminal for those of its texts that hold no stop. None if there are none."""
        terminal = Terminal(self._rules, body)
        text = without(terminal.name, [stop for stop in self._stops if may_hold(body, stop)])
        # Nor may it go on from an overrun through the ending, whose own terminal the lexer would then lose.
        # Others may have used up what was pending, but a short rest is too common a text to forbid for that.
        has_stop = any(stop in self._ending for stop in self._stops)
        for overrun in self._overruns:
            rest = self._ending.removeprefix(overrun)
            is_at_risk = len(rest) > _SHORT_REST or (pending and overrun.endswith(pending))
            if is_at_risk and has_stop and rest not in ("", self._ending) and may_hold(body, rest):
                text += f" & ~({literal(rest)} {ANYTHING})"
        return self._rules.terminal(text) if terminal.matches_something(text) else None

    def _repetition(self, repetition: Repetition, pending: _Pending) -> _Paths:
        body, min_count, max_count = repetition.body, repetition.min_count, repetition.max_count
        counts(min_count, max_count)
        if max_count is not None and max_count < UNBOUNDED:
            parts = _times(body, min_count), _up_to(body, max_count - min_count)
            return self._paths(Concatenation(parts), pending)
        if min_count <= 1 and self._places[body] == 1:
            body = union(*map(self._as_run, body.options if isinstance(body, Union) else [body]))
        # Each rule is for the repetitions that leave one text pending. Left recursion costs least.
        firsts = self._paths(_times(body, min_count), pending)
        names = {end: self._rules.declare() for end in firsts}
        options = defaultdict(list, {end: [path] for end, path in firsts.items()})
        waiting = list(firsts)
        while waiting:
            before = waiting.pop()
            for end, path in self._paths(body, before).items():
                if end not in names:
                    names[end] = self._rules.declare()
                    waiting.append(end)
                options[end].append([names[before], *path])
        return {end: [self._rules.define(name, options[end])] for end, name in names.items()}

    def _as_run(self, repeated: Language) -> Language:
        """A repeated terminal of one character as one for several, if no other can begin with any of them.

        The parser would otherwise take a step for each character of each token that it tries.
        """
        match repeated:
            case Lexeme(Characters() as characters):
                if all(self._beginners[first] == 1 for first in first_characters(characters)):
                    return _run_of(characters)
        return repeated

    @cached_property
    def _beginners(self) -> Counter[str]:
        """How many terminals of the rules begin with each character."""
        bodies = [part.body for part in self._places.elements() if isinstance(part, Lexeme)]
        return Counter(first for body in bodies for first in first_characters(body))

    def _define(self, recursion: Recursion, pending: _Pending) -> None:
        paths = self._paths(recursion.body, pending)
        for end, (name,) in self._made[recursion, pending].items():
            self._rules.define(name, [paths[end]] if end in paths else [])

    def _followed(self, paths: _Paths, part: Language) -> Iterator[tuple[_Pending, Symbols]]:
        for pending, before in paths.items():
            for end, path in self._paths(part, pending).items():
                yield end, [*before, *path]

    def _joined(self, paths: Iterable[tuple[_Pending, Symbols]]) -> _Paths:
        """One path for each text that is left pending, which is a choice of those that leave it."""
        by_end = defaultdict[_Pending, list[Symbols]](list)
        for end, path in paths:
            by_end[end].append(path)
        return {
            end: [self._rules.choice(path, *others)] if others or len(path) > _MAX_SEQUENCE else path
            for end, (path, *others) in by_end.items()
        }


def _escape_overruns(language: Language) -> list[str]:
    """The starts that escapes share. Each makes masks slower, so the rare ones are there only if needed."""
    return ["\\", r"\u", r"\u0", r"\u00", r"\u000", r"\u001"] if names_rare_control(language) else ["\\"]


def _ending_overruns(ending: str) -> list[str]:
    """The starts of the ending up to its `</`, and the `<` after a padding that a terminal has taken."""
    bare = ending.lstrip()
    starts = {ending[:end] for end in range(len(ending) - len(bare) + 3)} | {bare[:1]}
    return sorted(starts - {""})


@cache
def _run_of(characters: Characters) -> Language:
    return Lexeme(Repetition(characters, 1))


@cache
def _times(body: Language, count: int) -> Language:
    """Exactly this many repetitions, in few parts."""
    if count < 2:
        return body if count else EMPTY
    half = _times(body, count // 2)
    return Concatenation((half, half, _times(body, count % 2)))


@cache
def _up_to(body: Language, count: int) -> Language:
    """At most this many repetitions, in few parts, and with one way to divide each number among them."""
    if count < 2:
        return Union((EMPTY, body)) if count else EMPTY
    if count % 2:
        return Concatenation((_up_to(_times(body, 2), count // 2), _up_to(body, 1)))
    return Union((EMPTY, Concatenation((body, _up_to(body, count - 1)))))
