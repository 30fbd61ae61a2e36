"""A family's table, made ready for one vocabulary."""

from functools import lru_cache

from parsers.engine.call_states import call_states, closer_is_optional
from parsers.engine.lexer import Lexer
from parsers.engine.markers import literals
from parsers.engine.scanner import Scanner
from parsers.engine.table import Table
from parsers.engine.text_states import text_states
from parsers.family import Family
from parsers.vocabulary import Vocabulary


class Program:
    def __init__(self, family: Family, vocabulary: Vocabulary, calls: bool, skip_special: bool) -> None:
        # The markers of calls stay visible as text even when no call is read.
        rules = [rule for state in _table(family, True).values() for rule in state.rules]
        texts = [text for rule in rules for text in literals(rule.marker)]
        self.scanner = Scanner(vocabulary, texts, skip_special)
        self.states = {
            name: Lexer(name, state, self.scanner) for name, state in _table(family, calls).items()
        }
        self.syntax = family.calls
        self.closer_is_optional = family.calls is None or closer_is_optional(family.calls)


program_for = lru_cache(maxsize=128)(Program)


def _table(family: Family, calls: bool) -> Table:
    syntax = family.calls if calls else None
    return {**text_states(family.reasoning, syntax), **(call_states(syntax) if syntax else {})}
