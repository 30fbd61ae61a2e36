"""Repairs of arguments that are one object: JSON, keywords or bare keys.

`LiteralReader` repairs an object's punctuation by itself. What it can't see is markup: a tag in the middle of
the object, or the call's own end inside a string that lacks its closing quote. A rule here ends a string only
before text that no valid call could hold there.
"""

import re
from dataclasses import replace

from parsers.machine.markers import (
    BLANKS,
    COLON,
    END,
    GAP,
    NAME,
    QUOTE,
    Ahead,
    Capture,
    Either,
    Marker,
    Repeat,
    Run,
    loose,
    maybe,
)
from parsers.machine.repairs.markup_pieces import (
    BACKTICKS,
    PLAIN_KEY,
    MarkupPieces,
    TableEditor,
    one_of,
    redirected,
    repair,
)
from parsers.machine.table import Do, If, Rule, State, Text, When
from parsers.machine.table_builder import (
    ARGUMENTS,
    CLOSING,
    ENVELOPE,
    STRING,
    VALUE,
    arguments_key,
    envelope_states,
    has_envelope,
    interrupting_rules,
    name_and_follower,
    name_key,
    spellings,
)
from parsers.syntax import BareKeys, Json, Keywords

FOREIGN_OBJECT = "foreign object"  # In JSON arguments, where the family has another notation.
_FOREIGN_MEMBER = "foreign member"  # In a value of an envelope, where the family has none.

_SHORT_KEY = Run(r"[\w.\-]", 64)
_KEY = Capture("key", _SHORT_KEY)
# `Do.END_STRING` hands these two on to the object.
_BRACKETS = Capture("brackets", Run(r"[}\]]", 16))
_COMMA = Capture("comma", ",")
# What may follow a string, and what may not.
_FOLLOWER = Run(r"[,}\]]", 1)
_NO_FOLLOWER = Run(r"[^,}\]:\s\udffd]", 1)
# For a character class: every sentinel, and `MORE`.
_SURROGATES = "\\ud800-\\udfff"
# How long a string without its opening quote may be. It is held until its closing one.
_MAX_UNOPENED_LENGTH = 2048


def repair_objects(table: TableEditor, markup: MarkupPieces) -> None:
    """Add the rules for the family's own object, and the states for JSON that it doesn't normally write."""
    syntax, style = markup.syntax, markup.syntax.arguments
    interruptions = interrupting_rules(syntax, "after_arguments", "opener", "section_closer")
    table.states[FOREIGN_OBJECT] = State(Text.VALUE, interruptions, Rule((), CLOSING, (Do.END_ARGUMENTS,)))
    if has_envelope(syntax):
        _repair_json(table, markup, VALUE)
    else:
        _add_envelope(table, markup)
    if isinstance(style, BareKeys):
        _repair_bare_keys(table, markup, style.quote)
    elif isinstance(style, Keywords):
        brackets = Capture("brackets", Run(r"[}\])]", 16))
        table.prepend(
            ARGUMENTS,
            _drop_stray_tag(markup, ARGUMENTS),
            _end_string_and_call(brackets, markup.output_is_over),
        )
    elif isinstance(style, Json) and not style.envelope:
        _repair_json(table, markup, ARGUMENTS)
    _repair_envelope(table, markup)


def envelope_style(markup: MarkupPieces) -> Json:
    """The family's own envelope, or else the usual one."""
    if isinstance(style := markup.syntax.arguments, Json) and style.envelope:
        return style
    return Json(envelope=True)


def _add_envelope(table: TableEditor, markup: MarkupPieces) -> None:
    """Add the states for `{"name": ..., "arguments": ...}`, which any model may write instead of its own."""
    states = envelope_states(markup.syntax, envelope_style(markup))
    table.states[_FOREIGN_MEMBER] = states[VALUE]
    table.states[ENVELOPE] = states[ENVELOPE]
    table.set_rules(ENVELOPE, *map(_reading_json, states[ENVELOPE].rules))


def _reading_json(rule: Rule) -> Rule:
    """Change an envelope's rule so that it reads a value as JSON, and not in the family's notation."""
    if rule.to != VALUE:
        return rule
    if rule.do == (Do.READ_ARGUMENTS,):
        return replace(rule, to=_FOREIGN_MEMBER, do=(Do.READ_OBJECT,))
    return replace(rule, to=_FOREIGN_MEMBER)


def _repair_envelope(table: TableEditor, markup: MarkupPieces) -> None:
    """Add the rules for mistakes among an envelope's members, once it has given its name."""
    style = envelope_style(markup)
    read_arguments = next(rule for rule in table.rules(ENVELOPE) if rule.marker == arguments_key(style))
    key = one_of([style.arguments_key, "arguments", "parameters"])
    miswritten_key = (maybe(QUOTE), key, maybe(QUOTE), GAP, maybe(COLON), GAP, Ahead("{"))
    missing_key = Ahead(("{", GAP, QUOTE))
    next_envelope = Ahead(("{", GAP, name_and_follower(style)))
    stray_tag = (markup.any_tag, Ahead((GAP, Either(",", "}", QUOTE))))
    table.append(
        ENVELOPE,
        repair(next_envelope, CLOSING, Do.END_ARGUMENTS, when=When.NAMED),
        repair(Either(miswritten_key, missing_key), read_arguments.to, *read_arguments.do, when=When.NAMED),
        repair(stray_tag, ENVELOPE, when=When.NAMED),
        repair(QUOTE, ENVELOPE, Do.GUESS, when=When.NAMED),
    )
    name_again = (name_key(style), QUOTE, NAME, QUOTE)
    table.prepend(ENVELOPE, repair(name_again, ENVELOPE, only=If.SAME_NAME, when=When.NAMED))


def _repair_json(table: TableEditor, markup: MarkupPieces, state: str) -> None:
    """Add the rules for JSON arguments, which are read in `state`."""
    key_without_brace = (QUOTE, _SHORT_KEY, QUOTE, GAP, ":")
    # In valid JSON no letter follows a quote that stands in a string, so this is the next call's first key.
    next_call = (GAP, markup.any_tag, Run('[^"\\\\\\udffd]', 256, required=False), '"', Run(r"\w", 1))
    code_fence = maybe(GAP, "``", BACKTICKS)
    table.prepend(
        state,
        _drop_markup_before_object(markup, state),
        _drop_stray_tag(markup, state),
        repair(key_without_brace, state, Do.OPEN_OBJECT, Do.GUESS, when=When.NO_OBJECT),
        _end_string_and_call(_BRACKETS, (code_fence, Either(markup.output_is_over, next_call))),
    )
    if markup.syntax.has_outer_object:
        # Raw text in place of the arguments ends at the last brace, which is the outer object's.
        is_last = Ahead((GAP, Either(markup.any_closer, (maybe("]"), markup.call_is_over))))
        table.prepend(state, repair(("}", is_last), CLOSING, Do.END_ARGUMENTS, when=When.RAW))
    _end_string_before_next_key(table, state)


def _end_string_before_next_key(table: TableEditor, state: str) -> None:
    """Add the rule for `"port": "Brest, "days": 2`, where a string has lost its closing quote.

    It makes a comma in a string wait for the token after it. That is slow for prose and code, so after the
    first comma that is only text, reading goes on in a copy of the state without this rule.
    """
    with_commas = f"{state} with commas"
    table.states[with_commas] = replace(
        table.states[state], rules=redirected(table.rules(state), state, with_commas)
    )
    next_key = (maybe(_BRACKETS), _COMMA, Ahead((GAP, '"', _KEY, '"', GAP, ":")))
    table.append(
        state,
        repair(next_key, state, Do.END_STRING, only=If.DECLARED_KEY, when=When.IN_STRING),
        Rule(Ahead(","), with_commas, when=When.IN_STRING),
    )


def _repair_bare_keys(table: TableEditor, markup: MarkupPieces, quote: str) -> None:
    """Add the rules for strings that lack one of their `quote` markers, or have one too many.

    Both ends of a string have the same marker. They are told apart by what follows: a closing quote is
    followed by punctuation, and an opening one seldom is. The examples write the marker as `<q>`.
    """
    syntax = markup.syntax
    opening_quote = (quote, _NO_FOLLOWER)
    closing_quote = (quote, Ahead((GAP, Either(_FOLLOWER, markup.any_tag, quote))))

    # As in `port:Brest<q>,`. The text doesn't begin as a number, a container or another string does.
    first = Run(f"[^\\s\"'\\[\\]{{}},0-9\\-{re.escape(quote[0])}{_SURROGATES}]", 1)
    rest = Run(f"[^{re.escape(quote[0])}{_SURROGATES}]", _MAX_UNOPENED_LENGTH, required=False)
    string_ends = Ahead((quote, maybe(quote), GAP, _FOLLOWER))
    unopened_string = (COLON, BLANKS, Capture("text", (first, rest)), string_ends)
    quote_before_object = (quote, Ahead(("{", _KEY, ":")))
    doubled_quote = (quote, Ahead(opening_quote))
    table.prepend(
        ARGUMENTS,
        _drop_markup_before_object(markup, ARGUMENTS),
        _drop_stray_tag(markup, ARGUMENTS),
        repair(closing_quote, ARGUMENTS, Do.END_STRING, when=When.NO_VALUE_DUE),
        repair(quote_before_object, ARGUMENTS, when=When.NO_OBJECT),
        repair(doubled_quote, ARGUMENTS),
        repair(unopened_string, STRING, Do.OPEN_STRING, only=If.NO_LITERAL),
    )

    # A string without its closing quote ends before the call does, or before a comma and one of these two.
    next_call = (spellings(syntax, "opener"), GAP, loose(syntax.before_name), PLAIN_KEY, "{")
    closer = (GAP, one_of(markup.closers))
    call_ends = Either((closer, markup.output_is_over), (maybe(closer), GAP, next_call))
    comma = (maybe(_BRACKETS), _COMMA)
    # As in `port:<q>Brest,days:2}`.
    unquoted_member = (_KEY, ":", Run(r"[\w.+\-,:\[\]{}]", 256), Either(opening_quote, call_ends))
    # As in `port:<q>Brest,tide:<q>low`.
    next_string = (maybe(maybe("{"), _KEY, ":", maybe("[")), opening_quote)
    table.append(
        STRING,
        _end_string_and_call(maybe(_BRACKETS), call_ends),
        _end_string_and_call(_BRACKETS, (GAP, END)),
        repair((comma, Ahead(unquoted_member)), ARGUMENTS, Do.END_STRING, only=If.DECLARED_KEY),
        repair((comma, Ahead(next_string)), ARGUMENTS, Do.END_STRING),
    )


def _drop_markup_before_object(markup: MarkupPieces, state: str) -> Rule:
    """The rule that drops tags, or the rest of a head that has a piece twice, before the opening brace."""
    piece = one_of(markup.tags | {word for word in markup.head_words if not set(word) & set('{"')})
    return repair((piece, Repeat((GAP, piece), 4), Ahead((GAP, "{"))), state, when=When.NO_OBJECT)


def _drop_stray_tag(markup: MarkupPieces, state: str) -> Rule:
    """The rule that drops a tag outside strings, if the object goes on after it."""
    object_goes_on = Either(Run(r"[,:}\])\"']", 1), *markup.quotes)
    return repair((markup.any_tag, Ahead((GAP, object_goes_on))), state, when=When.NOT_RAW)


def _end_string_and_call(brackets: Marker, following: Marker) -> Rule:
    """The rule that ends an open string, and the arguments with it, at `brackets` before `following`."""
    return repair((brackets, Ahead(following)), CLOSING, Do.END_STRING, Do.END_ARGUMENTS, when=When.IN_STRING)
