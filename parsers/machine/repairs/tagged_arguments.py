"""Repairs of arguments that stand between tags.

A bare value has no escapes, so a tag in it may be a mistake or may be the value's own text, as in source code
about these formats. Three things tell them apart. A tag is text if the value's own closer follows it in a
call that is otherwise whole. A tag that no repair explains shows that the value is about markup, and the rest
of it is read in `QUOTING`, with next to no repairs. And a damaged parameter counts only if the call still
lacks it.
"""

import re
from dataclasses import replace

from parsers.machine.markers import (
    BLANKS,
    END,
    GAP,
    QUOTE,
    Ahead,
    Capture,
    Either,
    Marker,
    Repeat,
    Run,
    maybe,
    uncaptured,
)
from parsers.machine.repairs.markup_pieces import (
    ANY_CHARACTER,
    JUNK_CLOSER,
    NEAR_PARAMETER_LEAD,
    NEAR_VALUE_CLOSER,
    NEVER,
    MarkupPieces,
    TableEditor,
    one_of,
    repair,
    tags_in,
)
from parsers.machine.table import Do, If, Rule, State, Text, When
from parsers.machine.table_builder import (
    ARGUMENTS,
    BETWEEN,
    CLOSING,
    PARAMETERS,
    VALUE,
    parameter_head,
    spellings,
)
from parsers.syntax import Elements, Tagged

OPENED = "opened"  # Before the first character of a value.
QUOTING = "quoting"  # In a value that holds markup as text.
IN_OWN_TAG = "in own tag"  # In a value that is written as `<KEY>VALUE</KEY>`.
UNREAD = "unread"  # In text that stands in no parameter, and the rest of its call.

_KEY = Capture("key", Run(r"[\w.\-$]", 256))
OWN_TAG = ("<", _KEY, ">")
_OWN_CLOSER = ("</", _KEY, ">")
# The start of a value, up to where markup may begin.
_WORDS = (Run(r"[^\s<\ud800-\udfff]", 1), Run(r"[^<\ud800-\udfff]", 256, required=False))


def damaged_parameter(markup: MarkupPieces, style: Tagged) -> Marker:
    """A key among whatever is left of the markup around it. It takes everything up to the value."""
    pieces = {markup.lead(style.before_key), "=", ":", '"', "'", "name="}
    pieces |= {word + "=" for word in re.findall(r"\s(\w+)=", style.before_key)}
    pieces |= {word + " " for word in re.findall(r">(\w+) ", style.before_key)}
    misspelled = maybe(NEAR_PARAMETER_LEAD, BLANKS, Ahead(Either("=", "name", "key")))
    before = (misspelled, Repeat((Either(markup.tag, one_of(pieces - {""})), GAP), 8))

    start, _, end = style.after_key.partition("{type}")
    after: list[Marker] = [maybe(QUOTE)]
    if style.types:
        attribute = start.strip("\"' ").removesuffix("=")
        stated = Capture("type", one_of(style.types.values()))
        after += [maybe(BLANKS, attribute, maybe("="), maybe(QUOTE), stated, maybe(QUOTE))]
        start = end
    signs = [piece for piece in markup.pieces(start) if piece != '"']
    after += [maybe(sign) for sign in signs]
    if tags := tags_in(start):
        own = (GAP, one_of(tags))
        after.append(
            Either(
                (markup.strays, GAP, tags[-1]),
                (Repeat(own, 2), maybe(start.partition(tags[0])[2].partition(tags[-1])[0])),
            )
        )
    delimiter = Either(
        QUOTE, (GAP, one_of(markup.tags if tags else ())), *signs, *filter(None, [style.padding])
    )
    return (before, _KEY, Ahead(delimiter), *after, maybe(style.padding))


def repair_parameters(table: TableEditor, markup: MarkupPieces, style: Tagged) -> None:
    for name in (PARAMETERS, VALUE):
        table.set_rules(name, *map(_opening, table.states[name].rules))
    _among_parameters(table, markup, style)
    _at_start_of_value(table, markup, style)
    _in_value(table, markup, style)
    _in_own_tag(table, markup, style)


def _opening(rule: Rule) -> Rule:
    if Do.READ_BARE_VALUE in rule.do:
        return replace(rule, to=OPENED)
    return rule


def _among_parameters(table: TableEditor, markup: MarkupPieces, style: Tagged) -> None:
    whole, *others = table.states[PARAMETERS].rules
    stray = Either(one_of(markup.parameter_tags), JUNK_CLOSER, _near_closer(style))
    table.set_rules(
        PARAMETERS,
        whole,
        repair(
            (markup.tag, Ahead((markup.strays, GAP, parameter_head(style)))), PARAMETERS, only=If.MISSING_KEY
        ),
        repair((OWN_TAG, maybe(style.padding)), IN_OWN_TAG, Do.READ_BARE_VALUE, only=If.MISSING_KEY),
        repair(damaged_parameter(markup, style), OPENED, Do.READ_BARE_VALUE, only=If.MISSING_KEY),
        *others,
        repair(Ahead(markup.is_over), CLOSING, Do.END_ARGUMENTS),
        repair(stray, PARAMETERS),
        repair(Ahead(ANY_CHARACTER), UNREAD, Do.READ_RAW),
    )
    ends = Ahead(Either(markup.ending, uncaptured(markup.next_call)))
    table.states[UNREAD] = State(Text.VALUE, (Rule(ends, CLOSING, (Do.END_ARGUMENTS,)),))


def _near_closer(style: Tagged) -> Marker:
    return Either(NEAR_VALUE_CLOSER, style.closer.removesuffix(">"))


def _at_start_of_value(table: TableEditor, markup: MarkupPieces, style: Tagged) -> None:
    padding, space = maybe(style.padding), _space(style)
    closed = table.states[VALUE].rules[0]
    stray = (space, markup.tag, space)
    no_closer = Either(parameter_head(style), (markup.ending, markup.is_over))
    rules = [
        Rule(Ahead(closed.marker), VALUE),
        repair((GAP, parameter_head(style), padding), OPENED, only=If.SAME_KEY),
        repair((space, style.closer, space, Ahead((_WORDS, no_closer))), OPENED),
        repair((stray, Ahead(Either(_WORDS, markup.tag))), OPENED, when=When.TYPED),
        repair((stray, Ahead(_WORDS)), OPENED, when=When.REPAIRED),
    ]
    if tags := tags_in(style.after_key):
        # The last tag before the value is doubled, unless it is all of the value.
        rules.append(Rule(Ahead((tags[-1], padding, style.closer)), VALUE))
        rules.append(repair((tags[-1], padding), OPENED))
    elif style.padding:
        rules.append(repair((style.after_key[-1:], style.padding), OPENED))
    table.states[OPENED] = State(Text.VALUE, (*rules, Rule(Ahead(ANY_CHARACTER), VALUE)))


def _space(style: Tagged) -> Marker:
    """What the syntax has around a tag, and leaves behind when the tag goes missing."""
    return (maybe(style.padding), maybe(style.separator))


def _in_value(table: TableEditor, markup: MarkupPieces, style: Tagged) -> None:
    space, strays = _space(style), markup.strays
    keyed = parameter_head(style)
    head = uncaptured(keyed)
    closed, call_closed, *_ = table.states[VALUE].rules
    goes_on = Ahead((GAP, Either(head, markup.ending, END)))
    call_ends = spellings(markup.syntax, "after_arguments") or spellings(markup.syntax, "closer") or END
    # Before a closer, only the padding is framing.
    stray = one_of(markup.tags - {style.closer})
    tag = Either((maybe(style.padding), style.closer), (space, stray))
    # What only resembles a closer stands for the value's own, and so is text if that follows.
    lacks_closer = Ahead(Either((GAP, head), markup.only_markup_is_left(stray)))

    def end_value(*marker: Marker, only: If | None = None, when: When | None = None) -> Rule:
        return repair(marker, PARAMETERS, Do.END_VALUE, only=only, when=when)

    # In prose, a space or a quote follows a tag that is only being spoken of.
    begins_parameter = (keyed, Either(style.padding or NEVER, Run("[^\\s\"'`\\udffd]", 1)))
    table.set_rules(
        VALUE,
        closed,
        end_value(style.padding, style.closer, maybe(style.separator), style.closer, goes_on),
        Rule(
            Ahead((tag, strays, GAP, style.closer, GAP, Either(head, call_ends))), QUOTING, when=When.VERBATIM
        ),
        end_value(tag, Ahead(Either(markup.is_over, (strays, GAP, head)))),
        end_value(maybe(style.padding), _near_closer(style), lacks_closer),
        end_value(space, markup.near_closer, lacks_closer),
        end_value(maybe(style.padding), _OWN_CLOSER, lacks_closer, only=If.SAME_KEY),
        *(
            end_value(
                Either(maybe(style.padding), (space, stray)),
                style.closer,
                Ahead((GAP, next_head)),
                only=If.MISSING_KEY,
            )
            for next_head in (OWN_TAG, damaged_parameter(markup, style))
        ),
        end_value(style.padding, space, Ahead(begins_parameter), only=If.MISSING_KEY),
        call_closed,
        end_value(space, Ahead(Either(markup.tag, head)), when=When.TYPED),
        Rule(Ahead(Either(markup.tag, head)), QUOTING),
    )
    quoting = [closed, call_closed]
    if style.padding:
        quoting.append(end_value(style.padding, Ahead((keyed, style.padding)), only=If.MISSING_KEY))
    table.states[QUOTING] = State(Text.VALUE, tuple(quoting))


def _in_own_tag(table: TableEditor, markup: MarkupPieces, style: Tagged) -> None:
    padding = maybe(style.padding)
    following = Either(uncaptured(parameter_head(style)), uncaptured(OWN_TAG), markup.ending, END)
    goes_on = Ahead((GAP, following))
    rules = (
        Rule((padding, _OWN_CLOSER, goes_on), PARAMETERS, (Do.END_VALUE,), If.SAME_KEY),
        Rule((padding, style.closer, goes_on), PARAMETERS, (Do.END_VALUE,)),
        repair((_space(style), Ahead((markup.ending, markup.is_over))), PARAMETERS, Do.END_VALUE),
    )
    table.states[IN_OWN_TAG] = State(Text.VALUE, rules)


_ELEMENT_NAME = Run(r"[\w.\-]", 256)
_ELEMENT_KEY = Capture("key", _ELEMENT_NAME)


def repair_elements(table: TableEditor, markup: MarkupPieces, style: Elements) -> None:
    opener, closer = style.prefix + "<", style.prefix + "</"
    next_call = uncaptured(markup.next_call)
    text = Run(r"[^\s<\]\ud800-\udfff]", 1)
    wrapper = one_of(markup.openers | markup.closers)
    table.prepend(
        ARGUMENTS,
        repair(Ahead(next_call), CLOSING, Do.END_ARGUMENTS),
        repair(
            (wrapper, Ahead((GAP, opener, maybe("/"), _ELEMENT_KEY, ">"))), ARGUMENTS, only=If.DECLARED_KEY
        ),
        repair((one_of(markup.openers), Ahead((GAP, markup.ending))), ARGUMENTS),
        # The opener stands after the element's text.
        repair(
            (opener, _ELEMENT_NAME, ">", closer, _ELEMENT_KEY, ">"),
            ARGUMENTS,
            Do.CLOSE_ELEMENT,
            when=When.NO_ELEMENT,
        ),
        # The closer stands before the element's text.
        repair(
            (opener, _ELEMENT_KEY, ">", closer, _ELEMENT_NAME, ">", Ahead(text)), ARGUMENTS, Do.OPEN_ELEMENT
        ),
    )
    # The prefix may begin with a bracket, which must not be taken for a stray one.
    closed, *others = table.states[CLOSING].rules
    table.set_rules(CLOSING, closed, repair(Ahead(opener), BETWEEN, Do.END_CALL), *others)
