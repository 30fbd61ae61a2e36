"""The rules that begin a call. Each takes an opener together with the head that must follow it."""

import re
from dataclasses import replace

from parsers.machine.markers import (
    BODY,
    COLON,
    DIGITS,
    END,
    GAP,
    ID,
    LABEL,
    NAME,
    QUOTE,
    WORD,
    Ahead,
    Capture,
    Either,
    Marker,
    Run,
    loose,
    maybe,
)
from parsers.machine.table import ANSWER, CONTENT, REASONING, Do, If, Rule
from parsers.syntax import PLACEHOLDER, CallSyntax, Elements, Json, Keywords, Tagged

ENVELOPE = "envelope"  # Among the members of a JSON object that holds a name and arguments.
PARAMETERS = "parameters"  # Among tagged parameters.
ARGUMENTS = "arguments"  # In arguments that one reader takes whole.

FUNCTION_TYPE = (QUOTE, "type", QUOTE, GAP, ":", GAP, QUOTE, "function", QUOTE)
_PLACEHOLDERS: dict[str, Marker] = {"{index}": DIGITS, "{number}": DIGITS, "{id}": ID, "{name}": WORD}


def any_of(*markers: Marker) -> Marker:
    """Any of the markers that aren't empty. With none of those, the empty marker."""
    if options := [marker for marker in markers if marker]:
        return Either(*options)
    return ()


def spellings(syntax: CallSyntax, field: str) -> Marker:
    """Any of the ways to write one of the syntax's texts. A blank text gives the empty marker."""
    texts = (getattr(syntax, field), *syntax.also.get(field, ()))
    return any_of(*(loose(text) for text in sorted(texts, key=len, reverse=True)))


def has_envelope(syntax: CallSyntax) -> bool:
    return isinstance(syntax.arguments, Json) and syntax.arguments.envelope


def name_key(style: Json) -> Marker:
    return (QUOTE, Either(*dict.fromkeys((style.name_key, "name"))), QUOTE, GAP, COLON, GAP)


def arguments_key(style: Json) -> Marker:
    keys = dict.fromkeys((style.arguments_key, "arguments", "parameters"))
    return (QUOTE, Either(*keys), QUOTE, GAP, COLON)


def named(style: Json) -> Marker:
    """A name, and enough after it to show that the object is a call."""
    return (name_key(style), QUOTE, WORD, QUOTE, GAP, Either("}", (",", GAP, arguments_key(style))))


def begin(syntax: CallSyntax, opener: Marker, head: Marker | None = None, only: If | None = None) -> Rule:
    marker = (opener, BODY, head or head_of(syntax))
    if has_envelope(syntax):
        return Rule(marker, ENVELOPE, (Do.BEGIN_CALL,), only)
    if isinstance(syntax.arguments, Tagged):
        return Rule(marker, PARAMETERS, (Do.BEGIN_CALL, Do.NAME_CALL), only)
    return Rule(marker, ARGUMENTS, (Do.BEGIN_CALL, Do.NAME_CALL, Do.READ_ARGUMENTS), only)


def call_heads(syntax: CallSyntax) -> dict[str, tuple[Rule, ...]]:
    """The rules for each of the states outside calls."""
    section, opener = spellings(syntax, "section_opener"), spellings(syntax, "opener")
    whole = section or opener
    if section and opener:
        whole = (section, GAP, opener)
    if syntax.unmarked:
        marked: tuple[Rule, ...] = ()
        if syntax.announcers:
            marked = (begin(syntax, (Either(*syntax.announcers), GAP, whole)),)
        leading = begin(syntax, whole, _plain_head(syntax), If.DECLARED)
        return {ANSWER: (*marked, leading), CONTENT: marked, REASONING: marked}
    marked = (begin(syntax, whole),)
    if not whole:  # The head is that of a message, so it stands only where one begins.
        return {ANSWER: marked}
    if isinstance(syntax.arguments, Tagged) and not syntax.after_name.strip():
        # Nothing marks the end of the name, so at the end of the output only a declared one is whole.
        marked += (begin(syntax, whole, (NAME, Ahead((GAP, END))), If.DECLARED),)
    leading_repairs, later_repairs = _unwrapped(syntax)
    return {ANSWER: marked + leading_repairs, CONTENT: marked + later_repairs, REASONING: marked}


def _unwrapped(syntax: CallSyntax) -> tuple[tuple[Rule, ...], tuple[Rule, ...]]:
    """Rules for a call that lacks its outermost wrapper: where an answer begins, and within one."""
    opener = spellings(syntax, "opener")
    if opener and spellings(syntax, "section_opener"):
        leading = later = begin(syntax, opener, only=If.DECLARED)
    elif isinstance(syntax.arguments, Json) and syntax.arguments.envelope and syntax.closer:
        # Prose may well show such an object, so there it takes the closer to make it a call.
        leading = begin(syntax, (), _plain_head(syntax), If.DECLARED)
        later = begin(syntax, (), ("{", Ahead((GAP, named(syntax.arguments)))), If.CLOSED)
    elif isinstance(syntax.arguments, Tagged | Elements) and syntax.before_name.strip():
        follows = Ahead((GAP, Either(_after_head(syntax), END)))
        leading = later = begin(syntax, (), (syntax.head or _name(syntax), follows), If.DECLARED)
    else:
        return (), ()
    return (replace(leading, mends=True),), (replace(later, mends=True),)


def head_of(syntax: CallSyntax) -> Marker:
    if has_envelope(syntax):
        return (GAP, "{", maybe("{"), Ahead((GAP, QUOTE)))
    if syntax.head and syntax.opener:
        return syntax.head
    return (GAP, syntax.head or _name(syntax))


def _name(syntax: CallSyntax) -> Marker:
    before = _filled(syntax.before_name)
    if before and syntax.before_name[-1].isspace():
        before = (before, GAP)
    if not syntax.after_name.strip():
        return (before, NAME, Ahead((GAP, _after_head(syntax))))
    # Other spellings are for a call without arguments.
    ending = Ahead((GAP, any_of(spellings(syntax, "after_arguments"), spellings(syntax, "closer"))))
    shorter = [(loose(text), ending) for text in syntax.also.get("after_name", ())]
    after = (GAP, Either(_filled(syntax.after_name), *shorter))
    follower = syntax.after_name[0]
    if before and follower in '">\n':
        # A name that is closed off on both sides may hold spaces.
        return (before, Capture("name", LABEL), after)
    if follower in "/:@$":
        return (before, Capture("name", Run(WORD.characters.replace(follower, ""), WORD.limit)), after)
    return (before, NAME, after)


def _filled(text: str) -> Marker:
    """Reads a text of the head, and whatever stands for its placeholders."""
    first, *rest = PLACEHOLDER.split(text)
    if not rest:
        return loose(first)
    parts = [loose(first)]
    for placeholder, following in zip(rest[::2], rest[1::2], strict=True):
        parts += [GAP, _PLACEHOLDERS[placeholder], GAP, loose(following)]
    return tuple(parts)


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
    return Either(first, *(ending for ending in endings if ending))


def _plain_head(syntax: CallSyntax) -> Marker | None:
    """With no opener before it, a JSON object is held back only if it begins as a call does."""
    if not (isinstance(style := syntax.arguments, Json) and style.envelope):
        return None
    return envelope_start(syntax, style)


def envelope_start(syntax: CallSyntax, style: Json) -> Marker:
    beginnings = [named(style), arguments_key(style), FUNCTION_TYPE]
    if first_key := re.match(r'\s*{\s*("\w+")', syntax.before_name.replace(f'"{style.name_key}"', "")):
        beginnings.append(first_key[1])
    return (GAP, "{", Ahead((GAP, Either(*beginnings))))
