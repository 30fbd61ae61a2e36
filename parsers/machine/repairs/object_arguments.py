"""Arguments that are one object: JSON, keywords or bare keys. `LiteralReader` repairs their punctuation.

What it can't see is markup: a tag in the middle of the object, or the call's own end inside a string that
lacks its closing quote. A rule ends a string only before text that no valid call could hold there.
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
from parsers.machine.repairs.markup_pieces import FENCE, MarkupPieces, TableEditor, one_of, redirected, repair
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

OBJECT = "object"  # In JSON arguments, where the family has another notation.
MEMBER = "member"  # In a value of a JSON envelope, where the family has none.

_MARKERS = "\\ud800-\\udfff"
_KEY = Capture("key", Run(r"[\w.\-]", 64))
_BRACKETS = Capture("brackets", Run(r"[}\]]", 16))
_COMMA = Capture("comma", ",")
# What may follow a string, and what may not.
_FOLLOWER = Run(r"[,}\]]", 1)
_NO_FOLLOWER = Run(r"[^,}\]:\s\udffd]", 1)
# How long a string without its opening quote may be. It is held until its closing one.
_MAX_UNOPENED_LENGTH = 2048


def envelope_style(markup: MarkupPieces) -> Json:
    if isinstance(style := markup.syntax.arguments, Json) and style.envelope:
        return style
    return Json(envelope=True)


def repair_objects(table: TableEditor, markup: MarkupPieces) -> None:
    syntax, style = markup.syntax, markup.syntax.arguments
    ends = interrupting_rules(syntax, "after_arguments", "opener", "section_closer")
    table.states[OBJECT] = State(Text.VALUE, ends, Rule((), CLOSING, (Do.END_ARGUMENTS,)))
    if has_envelope(syntax):
        _repair_json(table, markup, VALUE)
    else:
        _add_envelope(table, markup)
    if isinstance(style, BareKeys):
        _repair_bare_keys(table, markup, style.quote)
    elif isinstance(style, Keywords):
        brackets = Capture("brackets", Run(r"[}\])]", 16))
        table.prepend(
            ARGUMENTS, _stray_tag(markup, ARGUMENTS), _string_at_end(brackets, markup.rest_is_markup)
        )
    elif isinstance(style, Json) and not style.envelope:
        _repair_json(table, markup, ARGUMENTS)
    _repair_envelope(table, markup)


def _add_envelope(table: TableEditor, markup: MarkupPieces) -> None:
    """Any model may write `{"name": ..., "arguments": ...}` in place of its own notation."""
    states = envelope_states(markup.syntax, envelope_style(markup))
    table.states[MEMBER] = states[VALUE]
    table.states[ENVELOPE] = states[ENVELOPE]
    table.set_rules(ENVELOPE, *map(_as_json, states[ENVELOPE].rules))


def _as_json(rule: Rule) -> Rule:
    if rule.to != VALUE:
        return rule
    if rule.do == (Do.READ_ARGUMENTS,):
        return replace(rule, to=MEMBER, do=(Do.READ_OBJECT,))
    return replace(rule, to=MEMBER)


def _repair_envelope(table: TableEditor, markup: MarkupPieces) -> None:
    members = table.states[ENVELOPE].rules
    arguments = next(rule for rule in members if rule.marker == arguments_key(envelope_style(markup)))
    key = one_of([envelope_style(markup).arguments_key, "arguments", "parameters"])
    unquoted = (maybe(QUOTE), key, maybe(QUOTE), GAP, maybe(COLON), GAP, Ahead("{"))
    table.append(
        ENVELOPE,
        repair(
            Ahead(("{", GAP, name_and_follower(envelope_style(markup)))),
            CLOSING,
            Do.END_ARGUMENTS,
            when=When.NAMED,
        ),
        repair(Either(unquoted, Ahead(("{", GAP, QUOTE))), arguments.to, *arguments.do, when=When.NAMED),
        repair((markup.tag, Ahead((GAP, Either(",", "}", QUOTE)))), ENVELOPE, when=When.NAMED),
        repair(QUOTE, ENVELOPE, Do.GUESS, when=When.NAMED),
    )
    name_again = (name_key(envelope_style(markup)), QUOTE, NAME, QUOTE)
    table.prepend(ENVELOPE, repair(name_again, ENVELOPE, only=If.SAME_NAME, when=When.NAMED))


def _stray_tag(markup: MarkupPieces, state: str) -> Rule:
    """A tag is stray if the object goes on after it."""
    goes_on = Either(Run(r"[,:}\])\"']", 1), *markup.quote)
    return repair((markup.tag, Ahead((GAP, goes_on))), state, when=When.NOT_RAW)


def _before_object(markup: MarkupPieces, state: str) -> Rule:
    """Also takes the rest of a head that has a piece twice."""
    piece = one_of(markup.tags | {piece for piece in markup.head_pieces if not set(piece) & set('{"')})
    first = (piece, Repeat((GAP, piece), 4), Ahead((GAP, "{")))
    return repair(first, state, when=When.NO_OBJECT)


def _string_at_end(brackets: Marker, following: Marker) -> Rule:
    return repair((brackets, Ahead(following)), CLOSING, Do.END_STRING, Do.END_ARGUMENTS, when=When.IN_STRING)


def _repair_json(table: TableEditor, markup: MarkupPieces, state: str) -> None:
    # In valid JSON no letter follows a quote that stands in a string, so this is the next call's first key.
    next_call = (GAP, markup.tag, Run('[^"\\\\\\udffd]', 256, required=False), '"', Run(r"\w", 1))
    fence = maybe(GAP, "``", FENCE)
    first_key = (QUOTE, Run(r"[\w.\-]", 64), QUOTE, GAP, ":")
    table.prepend(
        state,
        _before_object(markup, state),
        _stray_tag(markup, state),
        repair(first_key, state, Do.OPEN_OBJECT, Do.GUESS, when=When.NO_OBJECT),
        _string_at_end(_BRACKETS, (fence, Either(markup.rest_is_markup, next_call))),
    )
    if "}" in markup.syntax.after_arguments:
        is_last = Ahead((GAP, Either(markup.ending, (maybe("]"), markup.is_over))))
        table.prepend(state, repair(("}", is_last), CLOSING, Do.END_ARGUMENTS, when=When.RAW))
    # A comma in a string has to wait for the token after it, which may begin the next key. That is slow for
    # prose and code, so after the first comma that is only text, reading goes on in a state without the rule.
    in_prose = f"{state} with commas"
    own = table.states[state]
    table.states[in_prose] = replace(own, rules=redirected(own.rules, state, in_prose))
    next_key = Ahead((GAP, '"', _KEY, '"', GAP, ":"))
    table.append(
        state,
        repair(
            (maybe(_BRACKETS), _COMMA, next_key),
            state,
            Do.END_STRING,
            only=If.DECLARED_KEY,
            when=When.IN_STRING,
        ),
        Rule(Ahead(","), in_prose, when=When.IN_STRING),
    )


def _repair_bare_keys(table: TableEditor, markup: MarkupPieces, quote: str) -> None:
    """A quote that ends a string is followed by punctuation, and one that begins a string seldom is."""
    syntax = markup.syntax
    opening = (quote, _NO_FOLLOWER)
    closing = (quote, Ahead((GAP, Either(_FOLLOWER, markup.tag, quote))))
    next_call = (spellings(syntax, "opener"), GAP, loose(syntax.before_name), Run(r"[\w.\-]", 256), "{")
    closers = (GAP, one_of(markup.closers))
    call_ends = Either((closers, markup.rest_is_markup), (maybe(closers), GAP, next_call))

    first = f"[^\\s\"'\\[\\]{{}},0-9\\-{re.escape(quote[0])}{_MARKERS}]"
    rest = Run(f"[^{re.escape(quote[0])}{_MARKERS}]", _MAX_UNOPENED_LENGTH, required=False)
    unopened = (
        COLON,
        BLANKS,
        Capture("text", (Run(first, 1), rest)),
        Ahead((quote, maybe(quote), GAP, _FOLLOWER)),
    )
    table.prepend(
        ARGUMENTS,
        _before_object(markup, ARGUMENTS),
        _stray_tag(markup, ARGUMENTS),
        repair(closing, ARGUMENTS, Do.END_STRING, when=When.NO_VALUE_DUE),
        repair((quote, Ahead(("{", _KEY, ":"))), ARGUMENTS, when=When.NO_OBJECT),
        repair((quote, Ahead(opening)), ARGUMENTS),
        repair(unopened, STRING, Do.OPEN_STRING, only=If.NO_LITERAL),
    )

    next_item = (maybe(_BRACKETS), _COMMA)
    unquoted = Run(r"[\w.+\-,:\[\]{}]", 256)
    table.append(
        STRING,
        _string_at_end(maybe(_BRACKETS), call_ends),
        _string_at_end(_BRACKETS, (GAP, END)),
        repair(
            (next_item, Ahead((_KEY, ":", unquoted, Either(opening, call_ends)))),
            ARGUMENTS,
            Do.END_STRING,
            only=If.DECLARED_KEY,
        ),
        repair(
            (next_item, Ahead((maybe(maybe("{"), _KEY, ":", maybe("[")), opening))), ARGUMENTS, Do.END_STRING
        ),
    )
