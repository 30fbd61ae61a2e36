"""The parts of the parser's machine that grammars, thinking budgets and prompts may use.

A grammar and a thinking budget must agree with the parser on where reasoning ends and calls begin. So they
derive their own rules from its table, and this module is their one way to it.
"""

from parsers.family import Family
from parsers.machine.lexer import program_for
from parsers.machine.markers import END, GAP, Ahead, Capture, Either, Marker, Run
from parsers.machine.reasoning_automaton import Place, ReasoningAutomaton, reasoning_automaton
from parsers.machine.table import ANSWER, CONTENT, REASONING, START, Do, If, Rule
from parsers.machine.table_builder import has_envelope, marker_texts, text_states
from parsers.vocabulary import Vocabulary

__all__ = [
    "ANSWER",
    "CONTENT",
    "END",
    "GAP",
    "REASONING",
    "START",
    "Ahead",
    "Capture",
    "Do",
    "Either",
    "If",
    "Marker",
    "Place",
    "ReasoningAutomaton",
    "Rule",
    "Run",
    "has_envelope",
    "marker_texts",
    "marker_tokens",
    "reasoning_automaton",
    "text_states",
]


def marker_tokens(family: Family, vocabulary: Vocabulary) -> tuple[int, ...]:
    """The tokens that are markers, or parts of markers. Their text in other tokens is no marker."""
    # With no special token skipped, exactly these have a sentinel.
    return tuple(
        sorted(program_for(family, vocabulary, calls=False, skip_special=False).scanner.sentinel_texts)
    )
