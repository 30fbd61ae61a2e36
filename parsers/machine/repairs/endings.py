"""Markup that is left over after a call's arguments, between calls and after the last one."""

from parsers.machine.call_states import BETWEEN, CLOSING
from parsers.machine.markers import END, GAP, Ahead, Either, Marker, Run, maybe
from parsers.machine.repairs.draft import Draft, redirected, repair
from parsers.machine.repairs.markup import FENCE, JUNK_CLOSER, Markup, one_of
from parsers.machine.table import ANSWER, Rule, State, Text, When

AFTER = "after"  # After calls, until there is text.

_BRACKET = Run(r"[\]})>,;]", 1)


def repair_endings(draft: Draft, markup: Markup) -> None:
    closer = Either(markup.ending, markup.misnamed("/"))
    # Before text these may be its start, so they are markup only before more markup or the end.
    loose_ends: Marker = Either(
        JUNK_CLOSER, _BRACKET, one_of(piece for piece in markup.head_pieces if len(piece) > 2)
    )
    if "```" in markup.syntax.after_arguments:
        loose_ends = Either(loose_ends, "```")
    doubtful = Either(one_of([*markup.tags, *markup.quote]), loose_ends)
    before_closer = (Either(doubtful, FENCE), Ahead((GAP, Either(closer, JUNK_CLOSER, END))))

    draft.prepend(CLOSING, repair(Either(markup.tag, closer, FENCE, _BRACKET), CLOSING, when=When.ALONE))
    if markup.syntax.closer:
        draft.append(CLOSING, repair(before_closer, CLOSING))
    between = draft.states[BETWEEN]
    draft.states[BETWEEN] = State(Text.GAP, redirected(between.rules, ANSWER, AFTER), Rule((), AFTER))
    stray = (maybe(doubtful, GAP), closer)
    draft.states[AFTER] = State(
        Text.GAP,
        (
            Rule(stray, AFTER),
            Rule((doubtful, Ahead(markup.rest_is_markup)), AFTER),
            Rule((loose_ends, Ahead((GAP, doubtful))), AFTER),
        ),
        Rule((), ANSWER),
    )
