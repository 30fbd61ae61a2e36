"""The whole output: reasoning, a family's framing, and where the answer and the calls stand in it.

The rules follow the parser's own table of states, so the two agree on where reasoning ends.
"""

from functools import cache

from app.generation.constraints.characters import RAW, character_class, complement, ranges_of
from app.generation.constraints.markers import ends_output, leads, marker_symbols
from app.generation.constraints.markup import Markup
from app.generation.constraints.pattern_rules import regex_rule
from app.generation.constraints.rules import Symbol, Symbols
from parsers import Family, Start
from parsers.engine.call_heads import has_envelope
from parsers.engine.table import ANSWER, CONTENT, REASONING, START, Do, If, Rule
from parsers.engine.text_states import text_states

# How many framing markers may follow one another. gpt-oss needs three between its reasoning and a call.
_MARKERS = 4


class Frame:
    """An output holds the `answer` or the `calls`. With `prose`, free text may stand alone or lead to calls.

    `names` are those of the tools that the parser will know.
    """

    def __init__(
        self,
        markup: Markup,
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
        self._answer, self._calls, self._has_prose, self._names = answer, calls, prose, names
        # Where a call is a message of its own, it can't stand in the one that was opened for the answer.
        own_message = self._syntax and not (self._syntax.unmarked or self._syntax.openers)
        self._answering = CONTENT if own_message else ANSWER
        self._newlines = regex_rule(self._rules, r"\n{0,2}")
        self._before = cache(self._make_before)
        self._after = cache(self._make_after)

    def root(self, start: Start) -> Symbol:
        if start is Start.OPEN:
            return self._thought()
        if start is Start.UNDECIDED and self._reasoning:
            return self._rules.choice([self._newlines, self._before(START, _MARKERS, True)])
        return self._before(ANSWER, _MARKERS, False)

    def _thought(self) -> Symbol:
        """Every way out is open after any text, so a budget can force the closer. Stopping is not one."""
        endings = [
            [
                *marker,
                self._newlines,
                self._before(self._answering if rule.to == ANSWER else rule.to, _MARKERS, False),
            ]
            for rule, marker in self._framing(REASONING)
            if rule.to != REASONING
        ]
        text = self._markup.text_without(self._stops(REASONING))
        return self._rules.choice([text, self._rules.choice(*endings, *self._calling(REASONING))])

    def _make_before(self, state: str, markers: int, may_think: bool) -> Symbol:
        """What may follow in `state`, while there is neither an answer nor a call."""
        # Where a parser expects reasoning or an answer, text puts it into the content.
        inside = CONTENT if state in (START, ANSWER) else state
        options = [[self._newlines, *option] for option in self._calling(ANSWER if state == START else state)]
        if self._answer:
            options.append([self._answer, self._after(inside, _MARKERS, False)])
        if self._has_prose:
            options.append([self._prose(inside), self._after(inside, _MARKERS, True)])
        for rule, marker in self._framing(state) if markers else ():
            if rule.to != REASONING and not ends_output(rule.marker):
                options.append([*marker, self._before(rule.to, markers - 1, may_think and rule.to == START)])
            elif rule.to == REASONING and may_think:
                options.append([*marker, self._thought()])
        if state == START and self._reasoning:
            answer = self._before(self._answering, markers, False)
            options += [[*self._markup.spell(opener), answer] for opener in self._reasoning.answer_openers]
        return self._rules.choice(*options)

    def _make_after(self, state: str, markers: int, may_call: bool) -> Symbol:
        """What may follow an answer, prose or calls. The output can end here."""
        options: list[Symbols] = [
            (),
            *(self._calling(ANSWER if state == START else state) if may_call else ()),
        ]
        for rule, marker in self._framing(state) if markers else ():
            if ends_output(rule.marker):
                options.append(marker)
            elif rule.to != REASONING:
                options.append([*marker, self._after(rule.to, markers - 1, may_call)])
        return self._rules.choice(*options)

    def _framing(self, state: str) -> list[tuple[Rule, Symbols]]:
        rules = [rule for rule in self._table[state].rules if Do.BEGIN_CALL not in rule.do]
        spelled = [(rule, marker_symbols(self._markup, rule.marker)) for rule in rules]
        return [(rule, symbols) for rule, symbols in spelled if symbols is not None]

    def _calling(self, state: str) -> list[Symbols]:
        """The ways in which calls can begin in this state."""
        if not (self._calls and self._syntax) or not any(
            Do.BEGIN_CALL in r.do for r in self._table[state].rules
        ):
            return []
        announcers = [*self._syntax.announcers, *[""] * (state == ANSWER or not self._syntax.unmarked)]
        return [
            [*self._markup.spell(text), self._calls, self._after(ANSWER, 1, False)] for text in announcers
        ]

    def _stops(self, state: str) -> list[str]:
        """Text in this state holds none of these, so the parser never leaves it where the grammar doesn't."""
        rules = self._table[state].rules
        stops = [text for rule in rules if rule.only is not If.CLOSED for text in leads(rule.marker)]
        return stops + [self._syntax.closer for rule in rules if self._syntax and rule.only is If.CLOSED]

    def _prose(self, state: str) -> Symbol:
        stops = self._stops(state) + (self._stops(START) if self._reasoning else [])
        text = self._markup.text_without(stops)
        if not self._syntax or not (self._syntax.unmarked or has_envelope(self._syntax)):
            return text
        # An answer that begins as a call does, and names a tool, is read as a call even with no marker.
        quotes = "\"'" if has_envelope(self._syntax) else [""]
        unnamed = self._markup.text_without(stops + [q + name + q for name in self._names for q in quotes])
        first = "{" if has_envelope(self._syntax) else (self._syntax.section_opener + self._syntax.opener)[:1]
        risky = [first] if first else [name[0] for name in self._names]
        risky += [" ", "\t", "\r", "\n", *(stop[0] for stop in self._markup.plain(stops))]
        harmless = character_class(RAW.plain(complement(ranges_of(risky))))
        return self._rules.choice([unnamed], [regex_rule(self._rules, "[ \n]{0,2}"), harmless, text])
