"""The rules for the whole output: reasoning, a family's framing, and the place of the answer and the calls.

The rules follow the parser's own table of states, so the two agree on where reasoning ends.
"""

from collections.abc import Iterator
from functools import cache

from app.grammar.rules import (
    ANY_BYTES,
    ANYTHING,
    MarkupRules,
    Rules,
    Symbol,
    Symbols,
    literal,
    one_of,
    without,
)
from parsers import Family, Start
from parsers.introspection import (
    ANSWER,
    CONTENT,
    END,
    GAP,
    REASONING,
    START,
    Ahead,
    Capture,
    Do,
    Either,
    If,
    Marker,
    Rule,
    Run,
    has_envelope,
    text_states,
)

# How many framing markers may follow one another. gpt-oss needs three between its reasoning and a call.
_MAX_MARKERS = 4


class OutputRules:
    """Makes the rules that say where reasoning, the answer and the calls may stand in an output.

    An output holds the `answer` or the `calls`. With `prose`, free text may stand alone or lead to calls.
    `names` are those of the tools that the parser will know.
    """

    def __init__(
        self,
        markup: MarkupRules,
        family: Family,
        *,
        answer: Symbol | None,
        calls: Symbol | None,
        prose: bool,
        names: list[str],
    ) -> None:
        self._markup = markup
        self._rules = markup.rules
        self._reasoning = family.reasoning
        self._syntax = family.calls if calls else None
        self._table = text_states(family.reasoning, self._syntax)
        self._answer, self._calls, self._has_prose = answer, calls, prose
        # An answer that begins as a call does, and names a tool, is read as a call even with no marker.
        self._names_as_written: list[str] = []
        if self._syntax and has_envelope(self._syntax):
            self._names_as_written = [quote + name + quote for name in names for quote in "\"'"]
        elif self._syntax and self._syntax.unmarked:
            self._names_as_written = names
        # Where a call is a message of its own, it can't stand in the one that was opened for the answer.
        own_message = self._syntax and not (self._syntax.unmarked or self._syntax.openers)
        self._answering = CONTENT if own_message else ANSWER
        self._newlines = _optional_newlines(self._rules)
        self._in_reasoning = cache(self._make_in_reasoning)
        self._before = cache(self._make_before)
        self._after = cache(self._make_after)

    def root(self, start: Start, *, mid_answer: bool) -> Symbol:
        """The rule for the whole output, from where the prompt leaves off."""
        if mid_answer and self._answer:
            # What may frame an answer would by now be a part of it.
            return self._before(CONTENT, 0, may_think=False)
        if start is Start.OPEN:
            return self._in_reasoning()
        if start is Start.UNDECIDED and self._reasoning:
            return self._before(START, _MAX_MARKERS, may_think=True, lead=self._newlines)
        return self._before(ANSWER, _MAX_MARKERS, may_think=False)

    def _make_in_reasoning(self, *, may_go_on: bool = True) -> Symbol:
        """The rule for the rest of the output, from within the reasoning.

        Every way out is open after any text, so a budget can force the closer. Stopping is not one.
        """
        endings = self._calling(REASONING)
        for rule, marker in self._framing(REASONING):
            if rule.to != REASONING:
                state = self._answering if rule.to == ANSWER else rule.to
                endings.append(
                    [*marker, self._before(state, _MAX_MARKERS, may_think=False, lead=self._newlines)]
                )
            elif may_go_on:
                endings.append([*marker, self._in_reasoning(may_go_on=False)])
        stops = self._stops(REASONING)
        text = self._rules.terminal(without(ANY_BYTES, stops))
        return self._rules.choice(*self._markup.beside_text(endings, stops, after=text))

    def _make_before(self, state: str, markers: int, *, may_think: bool, lead: Symbol = '""') -> Symbol:
        """What may follow in `state`, while there is neither an answer nor a call. `lead` comes first."""
        markup = self._markup_before(state, markers, may_think=may_think)
        options: list[Symbols] = [[lead, *option] for option in markup]
        # Where a parser expects reasoning or an answer, text puts it into the content.
        inside = CONTENT if state in (START, ANSWER) else state
        stops = sorted({*self._stops(inside), *self._stops(START)})
        if self._answering == CONTENT:
            # Prose in no message must not hold the head of a call's message.
            stops = sorted({*stops, *self._stops(ANSWER)})
        if self._has_prose:
            prose, after = self._prose(stops), self._after(inside, _MAX_MARKERS, may_call=True)
            options = [
                *self._markup.beside_text(options, stops + self._names_as_written),
                *self._markup.beside_text([[after]], stops, after=prose),
            ]
        elif self._answer:
            answer = [lead, self._answer]
            if self._answer not in self._rules.options:
                # The answer is one terminal, which may match the start of the markup just as prose does.
                options = self._markup.beside_text(options, stops + self._names_as_written)
                if lead == self._newlines:
                    answer = [self._rules.terminal(rf"/\n{{0,2}}/ {self._answer}")]
            options.append([*answer, self._after(inside, _MAX_MARKERS, may_call=False)])
        return self._rules.choice(*options)

    def _markup_before(self, state: str, markers: int, *, may_think: bool) -> Iterator[Symbols]:
        """The options that begin with markup, while there is neither an answer nor a call."""
        for option in self._calling(ANSWER if state == START else state):
            yield [self._newlines, *option]
        for rule, marker in self._framing(state) if markers else ():
            if rule.to != REASONING and not _ends_output(rule.marker):
                yield [*marker, self._before(rule.to, markers - 1, may_think=may_think and rule.to == START)]
            elif rule.to == REASONING and may_think:
                yield [*marker, self._in_reasoning()]
        if state == START and self._reasoning:
            for opener in self._reasoning.answer_openers:
                yield [*self._markup.spell(opener), self._before(self._answering, markers, may_think=False)]

    def _make_after(self, state: str, markers: int, *, may_call: bool) -> Symbol:
        """What may follow an answer, prose or calls. The output can end here."""
        options: list[Symbols] = [()]
        if may_call:
            options += self._calling(ANSWER if state == START else state)
        for rule, marker in self._framing(state) if markers else ():
            if _ends_output(rule.marker):
                options.append(marker)
            elif rule.to != REASONING:
                options.append([*marker, self._after(rule.to, markers - 1, may_call=may_call)])
        return self._rules.choice(*options)

    def _framing(self, state: str) -> list[tuple[Rule, Symbols]]:
        """The parser's rules in this state that begin no call, each with the symbols of its marker."""
        rules = [rule for rule in self._table[state].rules if Do.BEGIN_CALL not in rule.do]
        spelled = [(rule, _marker_symbols(self._markup, rule.marker)) for rule in rules]
        return [(rule, symbols) for rule, symbols in spelled if symbols is not None]

    def _calling(self, state: str) -> list[Symbols]:
        """The ways in which calls can begin in this state."""
        if not (self._calls and self._syntax) or not any(
            Do.BEGIN_CALL in r.do for r in self._table[state].rules
        ):
            return []
        announcers = list(self._syntax.announcers)
        if state == ANSWER or not self._syntax.unmarked:
            announcers.append("")
        after = self._after(ANSWER, 1, may_call=False)
        return [[*self._markup.spell(text), self._calls, after] for text in announcers]

    def _stops(self, state: str) -> list[str]:
        """What text in this state must not hold, so the parser never leaves it where the grammar doesn't."""
        stops = []
        for rule in self._table[state].rules if state in self._table else ():
            if self._syntax and rule.only is If.CLOSED:
                stops.append(self._syntax.closer)
            else:
                stops += _leads(rule.marker)
        return self._markup.plain(stops)

    def _prose(self, stops: list[str]) -> Symbol:
        """The terminal for free text that the parser won't take for a call.

        Where calls need no marker, the text either begins otherwise than a call does, or names no tool.
        """
        text, syntax = without(ANY_BYTES, stops), self._syntax
        if not syntax or not self._names_as_written:
            return self._rules.terminal(text)
        sections = syntax.texts("section_opener") if syntax.unmarked else ()
        firsts = {text[:1] for text in sections}
        firsts.add("{" if has_envelope(syntax) else (syntax.section_opener + syntax.opener)[:1])
        begins = one_of(sorted(firsts - {""}) or self._names_as_written)
        names = one_of(self._names_as_written)
        return self._rules.terminal(
            rf"({text}) & ~(/\s*/ ({begins} {ANYTHING} & {ANYTHING} {names} {ANYTHING}))"
        )


def _optional_newlines(rules: Rules) -> Symbol:
    newline = literal("\n")
    return rules.choice([], [newline], [newline, newline])


def _marker_symbols(markup: MarkupRules, marker: Marker) -> Symbols | None:
    """The symbols that spell a marker.

    None for a marker that needs a free word, since an earlier rule might match that word instead.
    """
    match marker:
        case str():
            return markup.spell(marker)
        case Run() if not marker.required:
            return [_optional_newlines(markup.rules)] if marker == GAP else []
        case Run() | Ahead():
            return None
        case Capture():
            return _marker_symbols(markup, marker.marker)
        case Either():
            options = [_marker_symbols(markup, option) for option in marker.options]
            return [markup.rules.choice(*(option for option in options if option is not None))]
        case tuple():
            parts = [_marker_symbols(markup, part) for part in marker]
            return None if None in parts else [symbol for part in parts for symbol in part or ()]
    return []


def _ends_output(marker: Marker) -> bool:
    return marker is END or (isinstance(marker, tuple) and any(map(_ends_output, marker)))


def _leads(marker: Marker) -> list[str]:
    """Fixed texts, one of which begins every match of the marker."""
    return [text for text, _ in _grown_leads(marker, [("", True)])]


def _grown_leads(marker: Marker, so_far: list[tuple[str, bool]]) -> list[tuple[str, bool]]:
    """Extend the texts `so_far` by the marker. Each comes with whether it can still grow."""
    match marker:
        case str():
            return [(text + marker, True) if grows else (text, False) for text, grows in so_far]
        case Capture() | Ahead():
            return _grown_leads(marker.marker, so_far)
        case Either():
            return list(
                dict.fromkeys(lead for option in marker.options for lead in _grown_leads(option, so_far))
            )
        case tuple():
            for part in marker:
                so_far = _grown_leads(part, so_far)
            return so_far
    # Whitespace before the first text is no part of the lead.
    return [(text, grows and not text and marker == GAP) for text, grows in so_far]
