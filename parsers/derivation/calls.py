"""Derives the markup around calls, from a turn that holds two.

Such a turn is `LEAD first MIDDLE second TRAIL`. What LEAD and MIDDLE both end with opens a call, and what
MIDDLE and TRAIL both begin with closes one. The rest of MIDDLE is the separator, and the rest of the other
two opens and closes a section.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from parsers.call_ids import CallIds
from parsers.derivation.body import BodyShape
from parsers.derivation.notations import NOTATIONS, Core, RenderedCall
from parsers.derivation.pieces import (
    first_piece,
    is_marker,
    pieces,
    shared_end,
    shared_start,
    starts_with,
    without_end,
    without_start,
)
from parsers.derivation.probes import EMPTY, TYPED, ProbeReply
from parsers.derivation.turns import TurnShape
from parsers.machine.table_builder import has_envelope
from parsers.syntax import BareKeys, CallSyntax, Keywords, Tagged

# These alone don't set a call apart from prose.
_PUNCTUATION = " \n[{(\"'"
_COUNTERS = {("0", "1"): "{index}", ("1", "2"): "{number}"}


def derive_calls(turns: TurnShape, shape: BodyShape | None) -> Iterator[CallSyntax]:
    """One syntax for each notation that the calls might be in."""
    body = turns.body(ProbeReply(calls=turns.calls))
    typed = turns.body(ProbeReply(calls=(TYPED,)))
    if shape:
        body = shape.strip(body)
    for index, call in enumerate(turns.calls):
        # An id that holds the name is derived as a name with text around it.
        if call.name not in (call_id := turns.probes.call_id(call, index)):
            body = body.replace(call_id, "{id}")
    for notation in NOTATIONS:
        cores = [core for call in turns.calls if (core := notation(RenderedCall(body, call, typed)))]
        if not cores or len(cores) < len(turns.calls):
            continue
        syntax = _around_two(body, *cores) if len(cores) == 2 else _around_one(body, cores[0])
        if shape and shape.has_messages:
            syntax = _as_messages(syntax, body[: cores[0].start], shape)
        else:
            syntax = _with_opener(syntax)
        syntax = _with_other_spellings(_with_closer(syntax), turns)
        # A call that ends with its own opener is a typing error in the template, and not the model's way.
        if syntax.closer and syntax.closer == syntax.opener and is_marker(syntax.closer):
            continue
        yield syntax
        if isinstance(style := syntax.arguments, Keywords | BareKeys):
            yield replace(syntax, arguments=replace(style, by_schema=True))


def _around_two(body: str, first: Core, second: Core) -> CallSyntax:
    lead, middle = _counted(body[: first.start].lstrip(), body[first.end : second.start])
    trail = body[second.end :]
    opener = shared_end(lead, middle)
    middle = without_end(middle, opener)
    closer = shared_start(middle, trail)
    return replace(
        first.syntax,
        section_opener=without_end(lead, opener),
        opener=opener,
        before_name=_counted(first.syntax.before_name, second.syntax.before_name)[0],
        after_name=_counted(first.syntax.after_name, second.syntax.after_name)[0],
        closer=closer,
        separator=middle.removeprefix(closer),
        section_closer=without_start(trail, closer),
    )


def _around_one(body: str, core: Core) -> CallSyntax:
    """For a template that writes only one call in a turn."""
    lead, trail = body[: core.start].lstrip(), body[core.end :]
    if lead.rstrip().endswith("["):
        return replace(core.syntax, section_opener=lead, separator=", ", section_closer=trail)
    return replace(core.syntax, opener=lead, closer=trail, separator="\n")


def _counted(first: str, second: str) -> tuple[str, str]:
    """Puts a placeholder where the texts of two calls count them."""
    numbers = [[piece for piece in pieces(text) if piece[0].isdecimal()] for text in (first, second)]
    if not all(numbers):
        return first, second
    ours, theirs = numbers[0][-1], numbers[1][-1]
    placeholder = _COUNTERS.get((ours[0], theirs[0]))
    if placeholder is None:
        return first, second
    return (
        first[: ours.start()] + placeholder + first[ours.end() :],
        second[: theirs.start()] + placeholder + second[theirs.end() :],
    )


def _as_messages(syntax: CallSyntax, lead: str, shape: BodyShape) -> CallSyntax:
    """A call that is a message has no opener: its head stands where any message says what it holds."""
    syntax = replace(syntax, separator=shape.closer)
    if has_envelope(syntax):
        return syntax
    return replace(syntax, opener="", before_name=lead.lstrip("\n"))


def _with_opener(syntax: CallSyntax) -> CallSyntax:
    """So far all that precedes the name is the opener. Only its first marker is, since that is a token."""
    text = syntax.opener
    if not (syntax.section_opener + text).strip(_PUNCTUATION):
        return replace(syntax, opener="", before_name=text + syntax.before_name, unmarked=True)
    if has_envelope(syntax):
        opener = text.rstrip()
    elif is_marker(first_piece(text)):
        opener = first_piece(text)
    elif syntax.section_opener:
        opener = ""
    else:
        opener = text.split()[0].partition("{")[0]
    return replace(syntax, opener=opener, before_name=text.removeprefix(opener) + syntax.before_name)


def _with_closer(syntax: CallSyntax) -> CallSyntax:
    """So far all that follows the arguments is the closer. Models leave out its parts one by one."""
    text = syntax.closer
    closer = text.lstrip()
    found = pieces(text)
    if len(found) > 1 and not has_envelope(syntax) and is_marker(found[-1][0]):
        # A brace stays with the closer, or it would end the arguments at the first nested object.
        if is_marker(found[-2][0]) or found[-2][0] in "`)":
            closer = found[-1][0]
    elif closer == "}" and not isinstance(syntax.arguments, Tagged):
        closer = ""
    return replace(syntax, after_arguments=syntax.after_arguments + text.removesuffix(closer), closer=closer)


def _with_other_spellings(syntax: CallSyntax, turns: TurnShape) -> CallSyntax:
    also: dict[str, tuple[str, ...]] = {}
    marker = syntax.section_opener.rstrip().removesuffix("[").rstrip()
    if marker and marker != syntax.section_opener.rstrip():
        # Models put whitespace before the bracket of a list, or leave the bracket out.
        also["section_opener"] = (f"{marker}\n[", marker)
    after_name = turns.body(ProbeReply(calls=(EMPTY,))).partition(EMPTY.name)[2]
    if not (has_envelope(syntax) or "{" in syntax.after_name or starts_with(after_name, syntax.after_name)):
        # A call with no arguments lacks the markup that leads to them.
        also["after_name"] = (shared_start(syntax.after_name, after_name),)
    if (ending := turns.ending_of_calls) not in turns.ending:
        # This is most likely a token that stops the model. In case it is markup, it is read as that too.
        also["section_closer"] = (f"{syntax.section_closer}\n{ending}",)
    return replace(syntax, also=also)


def derive_call_ids(syntax: CallSyntax) -> CallIds:
    """A head such as `functions.NAME:0` is an id, which the template repeats with the call's result."""
    counter = re.match(r"[^\w\s\"'<>]\{index\}", syntax.after_name)
    if not counter:
        return CallIds()
    prefix = re.split(r"[^\w.]", syntax.before_name)[-1]
    form = f"{prefix}{{name}}{counter[0]}"
    return CallIds(form, accepted=f"{re.escape(prefix)}.+{re.escape(counter[0][0])}[0-9]+")
