"""Rules that read damaged markup, laid over a family's table.

They are made from the family's `CallSyntax` alone, so every family has them. None of them changes where the
reasoning first ends, and none is used under a grammar. So budgets and grammars come from the table without
them. A repair only proposes a reading: audit.py decides whether the call may be run, once it has ended.
"""

from parsers.family import Reasoning
from parsers.machine.markers import END, GAP, Either, Marker, loose, maybe
from parsers.machine.repairs.heads_and_endings import repair_endings, repair_heads
from parsers.machine.repairs.markup_pieces import MarkupPieces, TableEditor, tags_in
from parsers.machine.repairs.object_arguments import repair_objects
from parsers.machine.repairs.tagged_arguments import repair_elements, repair_parameters
from parsers.machine.table import ANSWER, REASONING, Do, Rule, State, Table, Text, When
from parsers.syntax import CallSyntax, Elements, Tagged

_LATE_BLOCK = "late block"


def with_repairs(plain: Table, reasoning: Reasoning | None, syntax: CallSyntax | None) -> Table:
    table = TableEditor(plain)
    if reasoning:
        _repair_reasoning(table, reasoning)
    if syntax:
        markup = MarkupPieces(syntax)
        repair_objects(table, markup)
        if isinstance(syntax.arguments, Tagged):
            repair_parameters(table, markup, syntax.arguments)
        elif isinstance(syntax.arguments, Elements):
            repair_elements(table, markup, syntax.arguments)
        repair_heads(table, markup)
        repair_endings(table, markup)
        # A model that is taught to say "no call" with an empty list means no answer by it. Under a grammar
        # the list may be the answer that was asked for, which is why this is among the repairs.
        empty_lists = [(loose(text), GAP, END) for text in syntax.also.get("no_calls", ())]
        if empty_lists:
            table.prepend(ANSWER, Rule(Either(*empty_lists), ANSWER))
    return table.states


def _repair_reasoning(table: TableEditor, reasoning: Reasoning) -> None:
    """Where the answer is due, the model closes the reasoning again, or writes another block of it.

    An opener that nothing closes is text, so what follows it is held until something ends the block.
    """
    closer = reasoning.closer.strip()
    if tags_in(closer) != [closer]:
        return  # A phrase may well begin an answer.
    opener = loose(reasoning.opener)
    openers: list[Marker] = [opener, *tags_in(reasoning.opener)]
    table.append(
        ANSWER,
        Rule((maybe(Either(*dict.fromkeys(openers)), GAP), closer), ANSWER),
        Rule(opener, _LATE_BLOCK, when=When.UNANSWERED),
    )
    endings = (
        Rule(rule.marker, REASONING, (Do.LEAVE_MARKER,), rule.only) for rule in table.states[REASONING].rules
    )
    table.states[_LATE_BLOCK] = State(Text.LATE_BLOCK, tuple(endings))
