"""Rules that read damaged markup, laid over a family's table.

The problem. Models leave tags out, double them, misspell them, lose a quote, or write another family's
notation. A family's own table takes such a call for text, or runs its values together. But leniency has a
price: prose may quote a tag, and a value may be source code that is full of them. And since the reply
streams, each decision rests on the few characters that a marker can look ahead to.

The method. There is no second parser. `with_repairs` adds rules and states to the family's table, and the
same machine runs the result. The rules are made from the `CallSyntax` alone, so every family has them.
Three things keep a repair from running a call that the model didn't mean:

1. A rule is narrow. Its marker looks `Ahead` for evidence, and its conditions (`If` and `When` in table.py)
   ask the schema and the call so far. Where a tag may be text, an earlier rule claims it as text.
2. A call with a damaged head stays tentative, and becomes text again unless it names a declared tool and
   goes on to arguments. See tentative_call.py.
3. A rule made by `repair` marks the call as mistaken, and only proposes a reading. Once the call has ended,
   audit.py decides whether it may be run.

No repair changes where the reasoning first ends, and none is used under a grammar. So budgets and grammars
come from the table without them.

    markup_pieces.py      the syntax taken apart into tags, and the markers that all repairs share
    heads_and_endings.py  before a call's arguments, and after them
    object_arguments.py   in JSON, keywords and bare keys
    tagged_arguments.py   in tagged parameters and nested elements

To add a repair, find the state in which the machine meets the mistake, and put a rule among that state's.
Its place matters: the first rule that matches wins, and one that may yet match holds the stream back. Add
the kind of damage to `tests/parsers/damage.py`, whose test fails if any case runs a wrong call.
"""

from parsers.family import Reasoning
from parsers.machine.markers import END, GAP, Either, Marker, loose, maybe
from parsers.machine.repairs.heads_and_endings import repair_endings, repair_heads
from parsers.machine.repairs.markup_pieces import MarkupPieces, TableEditor, tags_in
from parsers.machine.repairs.object_arguments import repair_objects
from parsers.machine.repairs.tagged_arguments import repair_elements, repair_parameters
from parsers.machine.table import ANSWER, REASONING, Do, Rule, State, Table, Text, When
from parsers.syntax import CallSyntax, Elements, Tagged

_LATE_BLOCK = "late block"  # After an opener of reasoning that stands where the answer is due.


def with_repairs(plain: Table, reasoning: Reasoning | None, syntax: CallSyntax | None) -> Table:
    """A copy of a family's table that also reads damaged markup."""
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
        repair_endings(table, markup)  # After the heads, since any rule that begins a call ends the last one.
        _drop_empty_lists(table, syntax)
    return table.states


def _repair_reasoning(table: TableEditor, reasoning: Reasoning) -> None:
    """Read a second closer, or another block of reasoning, where the answer is due.

    An opener that nothing closes is text, so what follows it is held until something ends the block.
    """
    closer = reasoning.closer.strip()
    if tags_in(closer) != [closer]:
        return  # A phrase may well begin an answer.
    opener = loose(reasoning.opener)
    openers: list[Marker] = [opener, *tags_in(reasoning.opener)]
    closer_or_empty_block = (maybe(Either(*dict.fromkeys(openers)), GAP), closer)
    table.append(ANSWER, Rule(closer_or_empty_block, ANSWER), Rule(opener, _LATE_BLOCK, when=When.UNANSWERED))
    endings = (Rule(rule.marker, REASONING, (Do.LEAVE_MARKER,), rule.only) for rule in table.rules(REASONING))
    table.states[_LATE_BLOCK] = State(Text.LATE_BLOCK, tuple(endings))


def _drop_empty_lists(table: TableEditor, syntax: CallSyntax) -> None:
    """Drop an answer that is only the empty list with which the model is taught to say "no call".

    Under a grammar the list may be the answer that was asked for, which is why this is among the repairs.
    """
    if empty_lists := [(loose(text), GAP, END) for text in syntax.also.get("no_calls", ())]:
        table.prepend(ANSWER, Rule(Either(*empty_lists), ANSWER))
