"""The rules that begin a call. Each takes an opener together with the head that must follow it."""

import re
from dataclasses import replace

from parsers.engine.markers import (
    BODY,
    DIGITS,
    END,
    GAP,
    LABEL,
    NAME,
    QUOTE,
    WORD,
    Ahead,
    Capture,
    Either,
    Marker,
    loose,
    maybe,
)
from parsers.engine.table import ANSWER, CONTENT, REASONING, Do, If, Rule
from parsers.syntax import CallSyntax, Elements, Json, Keywords, Tagged

ENVELOPE = "envelope"  # Among the members of a JSON object that holds a name and arguments.
PARAMETERS = "parameters"  # Among tagged parameters.
ARGUMENTS = "arguments"  # In arguments that one reader takes whole.

ARGUMENTS_KEY = (QUOTE, Either("arguments", "parameters"), QUOTE, GAP, ":")
NAME_KEY = (QUOTE, "name", QUOTE, GAP, ":", GAP)
FUNCTION_TYPE = (QUOTE, "type", QUOTE, GAP, ":", GAP, QUOTE, "function", QUOTE)
_NAMED = (NAME_KEY, QUOTE, WORD, QUOTE, GAP, Either("}", (",", GAP, ARGUMENTS_KEY)))


def spellings(syntax: CallSyntax, field: str) -> Marker:
    """Any of the ways to write one of the syntax's texts. A blank text gives the empty marker."""
    texts = (getattr(syntax, field), *syntax.also.get(field, ()))
    options = [loose(text) for text in sorted(texts, key=len, reverse=True) if text.strip()]
    return Either(*options) if options else ()


def has_envelope(syntax: CallSyntax) -> bool:
    return isinstance(syntax.arguments, Json) and syntax.arguments.envelope


def begin(syntax: CallSyntax, opener: Marker, head: Marker | None = None, only: If | None = None) -> Rule:
    marker = (opener, BODY, head or _head(syntax))
    if has_envelope(syntax):
        return Rule(marker, ENVELOPE, (Do.BEGIN_CALL,), only)
    if isinstance(syntax.arguments, Tagged):
        return Rule(marker, PARAMETERS, (Do.BEGIN_CALL, Do.NAME_CALL), only)
    return Rule(marker, ARGUMENTS, (Do.BEGIN_CALL, Do.NAME_CALL, Do.READ_ARGUMENTS), only)


def call_heads(syntax: CallSyntax) -> dict[str, tuple[Rule, ...]]:
    """The rules for each of the states outside calls."""
    section, opener = spellings(syntax, "section_opener"), spellings(syntax, "opener")
    whole = (section, GAP, opener) if section and opener else section or opener
    if syntax.unmarked:
        announced = (Either(*syntax.announcers), GAP, whole)
        marked: tuple[Rule, ...] = (begin(syntax, announced),) if syntax.announcers else ()
        leading = begin(syntax, whole, _plain_head(syntax), If.DECLARED)
        return {ANSWER: (*marked, leading), CONTENT: marked, REASONING: marked}
    marked = (begin(syntax, whole),)
    if not whole:  # The head is that of a message, so it stands only where one begins.
        return {ANSWER: marked}
    if isinstance(syntax.arguments, Tagged) and not syntax.after_name.strip():
        # Nothing marks the end of the name, so at the end of the output only a declared one is whole.
        marked += (begin(syntax, whole, (NAME, Ahead((GAP, END))), If.DECLARED),)
    leading_slips, slips = _unwrapped(syntax, opener if section else ())
    return {ANSWER: marked + leading_slips, CONTENT: marked + slips, REASONING: marked}


def _unwrapped(syntax: CallSyntax, opener: Marker) -> tuple[tuple[Rule, ...], tuple[Rule, ...]]:
    """Rules for a call that lacks its outermost wrapper: where an answer begins, and within one."""
    if opener:
        leading = later = begin(syntax, opener, only=If.DECLARED)
    elif has_envelope(syntax) and syntax.closer:
        # Prose may well show such an object, so there it takes the closer to make it a call.
        leading = begin(syntax, (), _plain_head(syntax), If.DECLARED)
        later = begin(syntax, (), ("{", Ahead((GAP, _NAMED))), If.CLOSED)
    elif isinstance(syntax.arguments, Tagged | Elements) and syntax.before_name.strip():
        follows = Ahead((GAP, Either(_after_head(syntax), END)))
        leading = later = begin(syntax, (), (syntax.head or _name(syntax), follows), If.DECLARED)
    else:
        return (), ()
    return (replace(leading, mends=True),), (replace(later, mends=True),)


def _head(syntax: CallSyntax) -> Marker:
    if has_envelope(syntax):
        return (GAP, "{", maybe("{"), Ahead((GAP, QUOTE)))
    if syntax.head:
        return syntax.head if syntax.opener else (GAP, syntax.head)
    return (GAP, _name(syntax))


def _name(syntax: CallSyntax) -> Marker:
    before = loose(syntax.before_name)
    if not syntax.after_name.strip():
        return (before, NAME, Ahead((GAP, _after_head(syntax))))
    first, *counted = re.split(r"{index}|{number}", syntax.after_name)
    after = (GAP, loose(first), *((DIGITS, loose(text)) for text in counted))
    # A name that is closed off on both sides may hold spaces.
    return (before, Capture("name", LABEL) if before and first[:1] in tuple('">\n') else NAME, after)


def _after_head(syntax: CallSyntax) -> Marker:
    """How the arguments begin, or how a call without any ends."""
    match style := syntax.arguments:
        case Keywords():
            return "("
        case Tagged():
            first = style.head or loose(style.before_key)
        case Elements():
            first = style.prefix + "<"
        case _:
            first = "{"
    endings = (spellings(syntax, "after_arguments"), spellings(syntax, "closer"))
    return Either(first, *filter(None, endings))


def _plain_head(syntax: CallSyntax) -> Marker | None:
    """With no opener before it, a JSON object is held back only if it begins as a call does."""
    if not has_envelope(syntax):
        return None
    return (GAP, "{", Ahead((GAP, Either(_NAMED, ARGUMENTS_KEY, FUNCTION_TYPE))))
