"""Repairs of tagged parameters and nested elements, whose tags are left out, doubled or misplaced.

A bare value has no escapes, so a tag in it may be a mistake or may be the value's own text, as in source code
about these formats. Three things tell them apart. A tag is text if the value's own closer follows it in a
call that is otherwise whole. A tag that no repair explains shows that the value is about markup, and the rest
of it is read in `_QUOTED_MARKUP`, with next to no repairs. And a damaged parameter counts only if the call
still lacks it.

A parameter's *head* is all that stands before its value, such as `<parameter=port>`.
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
    ANY_XML_CLOSER,
    NEAR_PARAMETER_START,
    NEAR_VALUE_CLOSER,
    NEVER,
    PLAIN_KEY,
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

_VALUE_START = "value start"  # Before the first character of a value.
_QUOTED_MARKUP = "quoted markup"  # In a value that holds markup as text.
_KEY_ELEMENT = "key element"  # In a value that is written as `<KEY>VALUE</KEY>`.
_UNREAD = "unread"  # In text that stands in no parameter, and the rest of its call.

_KEY = Capture("key", Run(r"[\w.\-$]", 256))
KEY_AS_TAG = ("<", _KEY, ">")
_KEY_AS_CLOSER = ("</", _KEY, ">")
# The start of a value, up to where markup may begin.
_VALUE_TEXT = (Run(r"[^\s<\ud800-\udfff]", 1), Run(r"[^<\ud800-\udfff]", 256, required=False))


def repair_parameters(table: TableEditor, markup: MarkupPieces, style: Tagged) -> None:
    """Add the rules for tagged parameters: among them, at the start of a value, and within one."""
    for state in (PARAMETERS, VALUE):
        table.set_rules(state, *map(_through_value_start, table.rules(state)))
    _repair_among_parameters(table, markup, style)
    _repair_start_of_value(table, markup, style)
    _repair_end_of_value(table, markup, style)
    _add_key_element(table, markup, style)


def _through_value_start(rule: Rule) -> Rule:
    if Do.READ_BARE_VALUE in rule.do:
        return replace(rule, to=_VALUE_START)
    return rule


def _repair_among_parameters(table: TableEditor, markup: MarkupPieces, style: Tagged) -> None:
    """Add the rules for where a parameter's head is due. Text that none of them explains is kept unread."""
    well_formed_head, *endings = table.rules(PARAMETERS)
    tag_before_head = (markup.any_tag, Ahead((markup.stray_tags, GAP, parameter_head(style))))
    stray_tag = Either(one_of(markup.parameter_tags), ANY_XML_CLOSER, _near_value_closer(style))
    table.set_rules(
        PARAMETERS,
        well_formed_head,
        repair(tag_before_head, PARAMETERS, only=If.MISSING_KEY),
        repair((KEY_AS_TAG, maybe(style.padding)), _KEY_ELEMENT, Do.READ_BARE_VALUE, only=If.MISSING_KEY),
        repair(damaged_parameter_head(markup, style), _VALUE_START, Do.READ_BARE_VALUE, only=If.MISSING_KEY),
        *endings,
        repair(Ahead(markup.call_is_over), CLOSING, Do.END_ARGUMENTS),
        repair(stray_tag, PARAMETERS),
        repair(Ahead(ANY_CHARACTER), _UNREAD, Do.READ_RAW),
    )
    call_ends = Ahead(Either(markup.any_closer, uncaptured(markup.next_call)))
    table.states[_UNREAD] = State(Text.VALUE, (Rule(call_ends, CLOSING, (Do.END_ARGUMENTS,)),))


def damaged_parameter_head(markup: MarkupPieces, style: Tagged) -> Marker:
    """The marker for a key among whatever is left of the markup around it, up to the value."""
    after_key, _, after_type = style.after_key.partition("{type}")
    stated_type: Marker = ()
    if style.types:
        attribute = after_key.strip("\"' ").removesuffix("=")
        type_name = Capture("type", one_of(style.types.values()))
        stated_type = maybe(BLANKS, attribute, maybe("="), maybe(QUOTE), type_name, maybe(QUOTE))
    ending = after_type if style.types else after_key
    signs = [sign for sign in markup.words_and_signs(ending) if sign != '"']
    # Something must show where the key ends.
    tag = (GAP, one_of(markup.tags if tags_in(ending) else ()))
    key_ends = Ahead(Either(QUOTE, tag, *signs, *filter(None, [style.padding])))
    return (
        _pieces_before_key(markup, style),
        _KEY,
        key_ends,
        maybe(QUOTE),
        stated_type,
        *map(maybe, signs),
        _tags_before_value(markup, ending),
        maybe(style.padding),
    )


def _pieces_before_key(markup: MarkupPieces, style: Tagged) -> Marker:
    """The marker for tags and pieces of `before_key` in any order, perhaps after a misspelled start."""
    pieces = {markup.tag_start(style.before_key), "=", ":", '"', "'", "name="}
    pieces |= {word + "=" for word in re.findall(r"\s(\w+)=", style.before_key)}
    pieces |= {word + " " for word in re.findall(r">(\w+) ", style.before_key)}
    misspelled = maybe(NEAR_PARAMETER_START, BLANKS, Ahead(Either("=", "name", "key")))
    return (misspelled, Repeat((Either(markup.any_tag, one_of(pieces - {""})), GAP), 8))


def _tags_before_value(markup: MarkupPieces, ending: str) -> Marker:
    """The marker for what is left of the tags in the `ending` of a head, such as `</arg_key><arg_value>`."""
    if not (tags := tags_in(ending)):
        return ()
    between_tags = ending.partition(tags[0])[2].partition(tags[-1])[0]
    up_to_last_tag = (markup.stray_tags, GAP, tags[-1])
    without_last_tag = (Repeat((GAP, one_of(tags)), 2), maybe(between_tags))
    return Either(up_to_last_tag, without_last_tag)


def _repair_start_of_value(table: TableEditor, markup: MarkupPieces, style: Tagged) -> None:
    """Add the state that drops stray markup between a parameter's head and the text of its value."""
    padding, space = maybe(style.padding), _space_around_tag(style)
    well_formed_closer = table.rules(VALUE)[0]
    head_again = (GAP, parameter_head(style), padding)
    # The closer stands before the text, and none follows it.
    next_markup = Either(parameter_head(style), (markup.any_closer, markup.call_is_over))
    early_closer = (space, style.closer, space, Ahead((_VALUE_TEXT, next_markup)))
    stray_tag = (space, markup.any_tag, space)
    rules = [
        Rule(Ahead(well_formed_closer.marker), VALUE),  # The value is empty.
        repair(head_again, _VALUE_START, only=If.SAME_KEY),
        repair(early_closer, _VALUE_START),
        # A string may begin with a tag, so there one is stray only in a call that has another mistake.
        repair((stray_tag, Ahead(Either(_VALUE_TEXT, markup.any_tag))), _VALUE_START, when=When.TYPED),
        repair((stray_tag, Ahead(_VALUE_TEXT)), _VALUE_START, when=When.REPAIRED),
    ]
    if tags := tags_in(style.after_key):
        # The last tag before the value is doubled, unless it is all of the value.
        rules.append(Rule(Ahead((tags[-1], padding, style.closer)), VALUE))
        rules.append(repair((tags[-1], padding), _VALUE_START))
    elif style.padding:
        # The head's last character is doubled, on a line of its own.
        rules.append(repair((style.after_key[-1:], style.padding), _VALUE_START))
    table.states[_VALUE_START] = State(Text.VALUE, (*rules, Rule(Ahead(ANY_CHARACTER), VALUE)))


def _repair_end_of_value(table: TableEditor, markup: MarkupPieces, style: Tagged) -> None:
    """Add the rules that decide, of each piece of markup in a value, whether it ends the value or is text."""
    syntax, padding, space = markup.syntax, maybe(style.padding), _space_around_tag(style)
    well_formed_closer, end_of_call, *_ = table.rules(VALUE)
    head_with_key = parameter_head(style)
    head = uncaptured(head_with_key)
    other_tag = one_of(markup.tags - {style.closer})
    # Before the value's own closer, only the padding is framing.
    tag = Either((padding, style.closer), (space, other_tag))

    call_goes_on = Ahead((GAP, Either(head, markup.any_closer, END)))
    doubled_closer = (style.padding, style.closer, maybe(style.separator), style.closer, call_goes_on)
    after_arguments = spellings(syntax, "after_arguments") or spellings(syntax, "closer") or END
    tags_then_own_closer = (tag, markup.stray_tags, GAP, style.closer, GAP, Either(head, after_arguments))
    tag_in_place_of_closer = (tag, Ahead(Either(markup.call_is_over, (markup.stray_tags, GAP, head))))
    # What only resembles a closer stands for the value's own, and so is text if that follows.
    no_closer_follows = Ahead(Either((GAP, head), markup.call_is_over_after(other_tag)))
    own_closer = (Either(padding, (space, other_tag)), style.closer)
    damaged_heads = (KEY_AS_TAG, damaged_parameter_head(markup, style))
    # In prose, a space or a quote follows a tag that is only being spoken of.
    next_parameter = (head_with_key, Either(style.padding or NEVER, Run("[^\\s\"'`\\udffd]", 1)))
    any_markup = Ahead(Either(markup.any_tag, head))
    table.set_rules(
        VALUE,
        well_formed_closer,
        _end_value(doubled_closer),
        Rule(Ahead(tags_then_own_closer), _QUOTED_MARKUP, when=When.VERBATIM),
        _end_value(tag_in_place_of_closer),
        _end_value(padding, _near_value_closer(style), no_closer_follows),
        _end_value(space, markup.near_closer, no_closer_follows),
        _end_value(padding, _KEY_AS_CLOSER, no_closer_follows, only=If.SAME_KEY),
        *(_end_value(own_closer, Ahead((GAP, damaged)), only=If.MISSING_KEY) for damaged in damaged_heads),
        _end_value(style.padding, space, Ahead(next_parameter), only=If.MISSING_KEY),
        end_of_call,
        _end_value(space, any_markup, when=When.TYPED),
        Rule(any_markup, _QUOTED_MARKUP),
    )

    rules = [well_formed_closer, end_of_call]
    if style.padding:
        head_on_its_line = (style.padding, Ahead((head_with_key, style.padding)))
        rules.append(_end_value(head_on_its_line, only=If.MISSING_KEY))
    table.states[_QUOTED_MARKUP] = State(Text.VALUE, tuple(rules))


def _add_key_element(table: TableEditor, markup: MarkupPieces, style: Tagged) -> None:
    """Add the state for the value after `<port>`, which ends at `</port>`, the usual closer or the call's."""
    padding = maybe(style.padding)
    following = Either(uncaptured(parameter_head(style)), uncaptured(KEY_AS_TAG), markup.any_closer, END)
    call_goes_on = Ahead((GAP, following))
    rules = (
        Rule((padding, _KEY_AS_CLOSER, call_goes_on), PARAMETERS, (Do.END_VALUE,), If.SAME_KEY),
        Rule((padding, style.closer, call_goes_on), PARAMETERS, (Do.END_VALUE,)),
        _end_value(_space_around_tag(style), Ahead((markup.any_closer, markup.call_is_over))),
    )
    table.states[_KEY_ELEMENT] = State(Text.VALUE, rules)


def _end_value(*marker: Marker, only: If | None = None, when: When | None = None) -> Rule:
    return repair(marker, PARAMETERS, Do.END_VALUE, only=only, when=when)


def _near_value_closer(style: Tagged) -> Marker:
    return Either(NEAR_VALUE_CLOSER, style.closer.removesuffix(">"))


def _space_around_tag(style: Tagged) -> Marker:
    """The marker for what the syntax has around a tag, and leaves behind when the tag goes missing."""
    return (maybe(style.padding), maybe(style.separator))


def repair_elements(table: TableEditor, markup: MarkupPieces, style: Elements) -> None:
    """Add the rules for misplaced tags among nested elements. `ElementReader` repairs the missing ones."""
    opener, closer, key = style.prefix + "<", style.prefix + "</", Capture("key", PLAIN_KEY)
    call_tag_before_element = (
        one_of(markup.openers | markup.closers),
        Ahead((GAP, opener, maybe("/"), key, ">")),
    )
    call_opener_before_closer = (one_of(markup.openers), Ahead((GAP, markup.any_closer)))
    # As in `Brest<port></port>` and `<port></port>Brest`.
    tags_after_text = (opener, PLAIN_KEY, ">", closer, key, ">")
    tags_before_text = (opener, key, ">", closer, PLAIN_KEY, ">", Ahead(Run(r"[^\s<\]\ud800-\udfff]", 1)))
    table.prepend(
        ARGUMENTS,
        repair(Ahead(uncaptured(markup.next_call)), CLOSING, Do.END_ARGUMENTS),
        repair(call_tag_before_element, ARGUMENTS, only=If.DECLARED_KEY),
        repair(call_opener_before_closer, ARGUMENTS),
        repair(tags_after_text, ARGUMENTS, Do.CLOSE_ELEMENT, when=When.NO_ELEMENT),
        repair(tags_before_text, ARGUMENTS, Do.OPEN_ELEMENT),
    )
    # The prefix may begin with a bracket, which must not be taken for a stray one.
    well_formed_closer, *others = table.rules(CLOSING)
    table.set_rules(CLOSING, well_formed_closer, repair(Ahead(opener), BETWEEN, Do.END_CALL), *others)
