"""Rules that read damaged markup, laid over a family's table.

They are made from the family's `CallSyntax` alone, so every family has them. None of them changes where the
reasoning ends, and none is used under a grammar. So budgets and grammars come from the table without them.
"""

from parsers.family import Reasoning
from parsers.machine.markers import GAP, Either, Marker, loose, maybe
from parsers.machine.repairs.draft import Draft
from parsers.machine.repairs.elements import repair_elements
from parsers.machine.repairs.endings import repair_endings
from parsers.machine.repairs.heads import repair_heads
from parsers.machine.repairs.markup import Markup, tags_in
from parsers.machine.repairs.objects import repair_objects
from parsers.machine.repairs.parameters import repair_parameters
from parsers.machine.table import ANSWER, Rule, Table
from parsers.syntax import CallSyntax, Elements, Tagged


def with_repairs(table: Table, reasoning: Reasoning | None, syntax: CallSyntax | None) -> Table:
    draft = Draft(table)
    if reasoning:
        draft.append(ANSWER, *_empty_reasoning(reasoning))
    if syntax:
        markup = Markup(syntax)
        repair_objects(draft, markup)
        if isinstance(syntax.arguments, Tagged):
            repair_parameters(draft, markup, syntax.arguments)
        elif isinstance(syntax.arguments, Elements):
            repair_elements(draft, markup, syntax.arguments)
        repair_heads(draft, markup)
        repair_endings(draft, markup)
    return draft.states


def _empty_reasoning(reasoning: Reasoning) -> list[Rule]:
    """Where the answer is due, the model closes the reasoning again, with or without opening it again."""
    if tags_in(reasoning.closer) != [reasoning.closer.strip()]:
        return []  # A phrase may well begin an answer.
    openers: list[Marker] = [loose(reasoning.opener), *tags_in(reasoning.opener)]
    return [Rule((maybe(Either(*dict.fromkeys(openers)), GAP), reasoning.closer.strip()), ANSWER)]
