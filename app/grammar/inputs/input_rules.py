"""The rules for a custom tool's input, in quotes or as bare text, and the check of a finished one.

A regular language becomes one terminal, together with what ends it, which no lexer can divide wrongly. That
is kind to `/[a-z]+/ "s"`, which llguidance could never finish. But in a grammar that ignores spaces it would
take one word for two, so such a grammar keeps its own terminals, as does one that nests in itself.
"""

import json
from collections.abc import Sequence
from contextlib import suppress

from llguidance import LLMatcher

from app.engine.grammar_matcher import LIMITS
from app.grammar.answer_rules import check_length
from app.grammar.inputs.languages import EVERY_TEXT, Language, Lexeme, escaped, may_hold
from app.grammar.inputs.lark_grammars import read_input_grammar
from app.grammar.inputs.lexeme_rules import LexemeRules
from app.grammar.inputs.terminals import NotRegular, Terminal
from app.grammar.rules import (
    BYTES,
    MarkupRules,
    Rules,
    Symbol,
    Symbols,
    TooLarge,
    Unenforceable,
    literal,
    without,
)
from app.prompt import InputGrammar

_SHOWN_CHARACTERS = 40
_NO_TEXT = "it matches no text that this model can write in a call"


class InputRules:
    """Makes the rules for the inputs that one grammar allows. `relaxed` names what they don't enforce."""

    def __init__(self, rules: Rules, grammar: InputGrammar) -> None:
        check_length(grammar.definition)
        self._rules = rules
        self._grammar = read_input_grammar(grammar)
        self.relaxed = set(self._grammar.relaxed)

    def quoted(self, quote: str, stops: Sequence[str] = ()) -> Symbol:
        """The symbol for an input as a string of JSON or Python, which holds none of the `stops`."""
        return self._rules.choice([literal(quote), self._text(quote, quote, stops)])

    def bare(self, markup: MarkupRules, ending: Symbols, stops: Sequence[str]) -> Symbol:
        """The symbol for an input without escapes, which holds none of the `stops`, and then the `ending`."""
        ((head, rest),) = markup.beside_text([ending], stops)
        return self._rules.choice([self._text("", json.loads(head), stops), rest])

    def whole(self) -> str:
        """A grammar for an input by itself. Where a part is relaxed, it is the client's own."""
        if self._grammar.relaxed:
            return self._grammar.native
        return self._rules.write(self._rules.choice([self._text("", "", ())]))

    def _text(self, quote: str, ending: str, stops: Sequence[str]) -> Symbol:
        language: Language = self._grammar.language
        if not self._grammar.ignores_text:
            with suppress(NotRegular, TooLarge):
                written = escaped(language, quote)
                terminal = Terminal(self._rules, written)
                text = without(terminal.name, [stop for stop in stops if may_hold(written, stop)])
                if not terminal.matches_something(text):
                    raise Unenforceable(_NO_TEXT)
                return self._rules.terminal(f"({text}) {literal(ending)}")
        if self._grammar.has_free_parts:
            # A terminal for any text would leave nothing for those after it.
            language = Lexeme(EVERY_TEXT)
        rule = LexemeRules(self._rules, language, quote, ending, stops).rule()
        if not self._rules.can_finish(rule):
            raise Unenforceable(_NO_TEXT)
        if any(may_hold(language, stop) for stop in stops):
            self.relaxed.add("grammar_closer")
        return rule


def input_error(grammar: InputGrammar, arguments: str) -> str | None:
    """Why the input among a call's arguments is not in the grammar's language, or None if it is."""
    values = list(json.loads(arguments).values())
    if len(values) != 1 or not isinstance(values[0], str):
        return "The input is not one text."
    text = values[0].encode()
    matcher = LLMatcher(BYTES, InputRules(Rules(), grammar).whole(), log_level=0, limits=LIMITS)
    # llguidance's limits are for one call.
    taken = next((at for at, byte in enumerate(text) if not matcher.try_consume_tokens([byte])), len(text))
    if matcher.is_error():
        return "The input could not be validated within the server's limits on a grammar."
    if taken < len(text):
        before = text[:taken].decode(errors="ignore")
        rest = values[0][len(before) : len(before) + _SHOWN_CHARACTERS]
        return f"At character {len(before)} of the input: its grammar does not allow {rest!r}."
    return None if matcher.is_accepting() else "The input ends before its grammar does."
