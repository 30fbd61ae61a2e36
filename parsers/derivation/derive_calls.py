"""Derives the markup around calls, from a turn that holds two.

Such a turn is `LEAD first MIDDLE second TRAIL`. What LEAD and MIDDLE both end with opens a call, and what
MIDDLE and TRAIL both begin with closes one. The rest of MIDDLE is the separator, and the rest of the other
two opens and closes a section.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from parsers.derivation.derive_reasoning import BodyLayout
from parsers.derivation.input_format import SampleCall
from parsers.derivation.sample_turns import EMPTY, NUMBER_KEY, TEXT_KEY, TYPED, SampleReply, TurnLayout
from parsers.derivation.text_pieces import (
    between,
    first_piece,
    is_marker,
    pieces,
    shared_end,
    shared_start,
    starts_with,
    without_end,
    without_start,
)
from parsers.family import CallIds
from parsers.machine.table_builder import has_envelope
from parsers.schema.keywords import json_type
from parsers.syntax import BareKeys, CallSyntax, Elements, Json, Keywords, Tagged

# These alone don't set a call apart from prose.
_PUNCTUATION = " \n[{(\"'"
_COUNTERS = {("0", "1"): "{index}", ("1", "2"): "{number}"}


class _CallSpan(NamedTuple):
    """The span of a call from its name to the end of its arguments, and the syntax within that span."""

    start: int
    end: int
    syntax: CallSyntax


class _RenderedCall:
    """A text that holds a call with two string arguments. `typed` holds one with every type of value."""

    def __init__(self, text: str, call: SampleCall, typed: str) -> None:
        self.text = text
        self.typed = typed
        self.name = call.name
        (self.key, self.value), (self.last_key, last_value) = call.arguments.items()
        self.name_start = text.find(call.name)
        self.name_end = self.name_start + len(call.name)
        self.key_start = text.find(self.key)
        self.values_end = text.find(last_value) + len(last_value)

    def span(
        self, start: int, end: int, arguments: Json | Keywords | BareKeys | Tagged | Elements
    ) -> _CallSpan:
        """The span of a call whose arguments reach from `start` to `end`."""
        after_name = self.text[self.name_end : start].replace(self.name, "{name}")
        return _CallSpan(self.name_start, end, CallSyntax(after_name=after_name, arguments=arguments))

    def end_of(self, closer: str) -> int:
        """Where the first `closer` after the last value ends."""
        return self.text.find(closer, self.values_end) + len(closer)


def derive_calls(layout: TurnLayout, body_layout: BodyLayout | None) -> Iterator[CallSyntax]:
    """One syntax for each notation that the calls might be in."""
    body = layout.body(SampleReply(calls=layout.calls))
    typed = layout.body(SampleReply(calls=(TYPED,)))
    if body_layout:
        body = body_layout.strip(body)
    for index, call in enumerate(layout.calls):
        # An id that holds the name is derived as a name with text around it.
        if call.name not in (call_id := layout.renderer.call_id(call, index)):
            body = body.replace(call_id, "{id}")
    for notation in _NOTATIONS:
        spans = [span for call in layout.calls if (span := notation(_RenderedCall(body, call, typed)))]
        if not spans or len(spans) < len(layout.calls):
            continue
        syntax = _around_two(body, *spans) if len(spans) == 2 else _around_one(body, spans[0])
        if body_layout and body_layout.has_messages:
            syntax = _as_messages(syntax, body[: spans[0].start], body_layout)
        else:
            syntax = _with_opener(syntax)
        syntax = _with_other_spellings(_with_closer(syntax), layout)
        # A call that ends with its own opener is a typing error in the template, and not the model's way.
        if syntax.closer and syntax.closer == syntax.opener and is_marker(syntax.closer):
            continue
        yield syntax
        if isinstance(style := syntax.arguments, Keywords | BareKeys):
            yield replace(syntax, arguments=replace(style, by_schema=True))


def derive_call_ids(syntax: CallSyntax) -> CallIds:
    """The form of ids that a call's head shows. The template repeats a head like `functions.NAME:0`."""
    counter = re.match(r"[^\w\s\"'<>]\{index\}", syntax.after_name)
    if not counter:
        return CallIds()
    prefix = re.split(r"[^\w.]", syntax.before_name)[-1]
    form = f"{prefix}{{name}}{counter[0]}"
    return CallIds(form, accepted=f"{re.escape(prefix)}.+{re.escape(counter[0][0])}[0-9]+")


# The markup around calls


def _around_two(body: str, first: _CallSpan, second: _CallSpan) -> CallSyntax:
    """The syntax with the markup before, between and after two calls."""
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


def _around_one(body: str, span: _CallSpan) -> CallSyntax:
    """The syntax with the markup around a call, for a template that writes only one in a turn."""
    lead, trail = body[: span.start].lstrip(), body[span.end :]
    if lead.rstrip().endswith("["):
        return replace(span.syntax, section_opener=lead, separator=", ", section_closer=trail)
    return replace(span.syntax, opener=lead, closer=trail, separator="\n")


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


def _as_messages(syntax: CallSyntax, lead: str, body_layout: BodyLayout) -> CallSyntax:
    """The syntax of calls that are messages. They have no opener, and their head says what they hold."""
    syntax = replace(syntax, separator=body_layout.closer)
    if has_envelope(syntax):
        return syntax
    return replace(syntax, opener="", before_name=lead.lstrip("\n"))


def _with_opener(syntax: CallSyntax) -> CallSyntax:
    """Narrow the opener from all that precedes the name to its first marker, since that is a token."""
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
    """Narrow the closer from all that follows the arguments. Models leave out its parts one by one."""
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


def _with_other_spellings(syntax: CallSyntax, layout: TurnLayout) -> CallSyntax:
    """Add the other ways in which models write this markup."""
    also: dict[str, tuple[str, ...]] = {}
    marker = syntax.section_opener.rstrip().removesuffix("[").rstrip()
    if marker and marker != syntax.section_opener.rstrip():
        # Models put whitespace before the bracket of a list, or leave the bracket out.
        also["section_opener"] = (f"{marker}\n[", marker)
    after_name = layout.body(SampleReply(calls=(EMPTY,))).partition(EMPTY.name)[2]
    if not (has_envelope(syntax) or "{" in syntax.after_name or starts_with(after_name, syntax.after_name)):
        # A call with no arguments lacks the markup that leads to them.
        also["after_name"] = (shared_start(syntax.after_name, after_name),)
    if (ending := layout.ending_of_calls) not in layout.ending:
        # This is most likely a token that stops the model. In case it is markup, it is read as that too.
        also["section_closer"] = (f"{syntax.section_closer}\n{ending}",)
    return replace(syntax, also=also)


# The notations of a call's name and arguments


def _envelope(call: _RenderedCall) -> _CallSpan | None:
    """A call whose name and arguments are members of one JSON object."""
    text = call.text
    name = re.search(rf"""["'](\w+)["']\s*:\s*["']{call.name}["']""", text)
    arguments = re.search(rf"""["'](\w+)["']\s*:\s*(?="?\{{\s*\\?["']{call.key})""", text)
    if not name or not arguments or text.count(call.name) > 1:
        return None
    start = text.replace("{id}", "(id)").rfind("{", 0, min(name.start(), arguments.start()))
    # The object may be the `function` member of another, as in OpenAI's API.
    if outer := re.search(r'\{\s*"(?:[^{}]|\{id\})*?(?<=")function"\s*:\s*\Z', text[:start]):
        start = outer.start()
    end = _closing_brace(text, start)
    if start < 0 or end < 0:
        return None
    others = re.findall(r'"(\w+)"\s*:', text[start:end])
    known = (name[1], arguments[1], call.key, call.last_key, "id", "type", "function")
    ignored = tuple(key for key in others if key not in known)
    style = Json(envelope=True, name_key=name[1], arguments_key=arguments[1], ignored_keys=ignored)
    syntax = CallSyntax(
        before_name=text[start : call.name_start],
        after_name=text[call.name_end : arguments.end()],
        arguments=style,
        after_arguments="}}" if outer else "}",
    )
    if arguments.start() < name.start():
        # A call can stream only once it has a name, so it is written name first.
        before_name, after_name = f'{{"{name[1]}": "', f'", "{arguments[1]}": '
        syntax = replace(syntax, before_name=before_name, after_name=after_name, after_arguments="}")
    return _CallSpan(start, end, syntax)


def _closing_brace(text: str, start: int) -> int:
    depth = 0
    for at in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[at], 0)
        if depth == 0:
            return at + 1
    return -1


def _object(call: _RenderedCall) -> _CallSpan | None:
    """A call whose arguments are an object, with keys in quotes or bare."""
    opening = re.search(rf"""\{{\s*(["']?){call.key}\1\s*:\s*(\S+){call.value}""", call.text)
    if not opening:
        return None
    quote = opening[2]
    if quote in ('"', "'"):
        return call.span(opening.start(), call.end_of("}"), Json())
    return call.span(opening.start(), call.end_of("}"), BareKeys(quote))


def _keywords(call: _RenderedCall) -> _CallSpan | None:
    """A call with keyword arguments, as in Python."""
    opening = re.search(rf"\(\s*{call.key}\s*=", call.text)
    if not opening:
        return None
    return call.span(opening.start(), call.end_of(")"), Keywords())


def _elements(call: _RenderedCall) -> _CallSpan | None:
    """A call whose arguments are XML elements named after their keys."""
    element = re.search(rf"<{call.key}>{call.value}(\S*)</{call.key}>", call.text)
    if not element:
        return None
    style = Elements(prefix=element[1])
    list_key, items = next((key, value) for key, value in TYPED.arguments.items() if isinstance(value, list))
    if item := re.search(rf"<(\w+)>{items[0]}", call.typed.partition(f"<{list_key}>")[2]):
        style = replace(style, item=item[1])
    return call.span(element.start() - len(style.prefix), call.end_of(f"</{call.last_key}>"), style)


def _tagged(call: _RenderedCall) -> _CallSpan | None:
    """A call with markup around each argument: what stands before both keys, and after both values."""
    head = call.text[call.name_end : call.key_start]
    joint = between(call.text, call.value, call.last_key)
    before_key = shared_end(head, joint)
    after_value = without_end(joint, before_key)
    ending = shared_start(after_value, call.text[call.values_end :])
    closer = ending.strip()
    if not before_key.strip("\"'") or not closer:
        return None
    padding = ending.removesuffix(closer)
    style = Tagged(
        before_key=before_key,
        after_key=between(call.text, call.key, call.value).removesuffix(padding),
        closer=closer,
        padding=padding,
        separator=after_value.removeprefix(ending),
    )
    end = call.end_of(closer)
    if call.text.startswith(style.separator, end):
        end += len(style.separator)
    style = _with_wrapper(_with_types(_with_quotes(style, call.typed), call.typed), call.typed)
    return call.span(call.key_start - len(before_key), end, style)


def _with_quotes(style: Tagged, typed: str) -> Tagged:
    """Take quotes out of the markup if a number lacks them, since they then belong to the string."""
    if not (style.after_key.endswith('"') and style.closer.startswith('"')):
        return style
    after_key, after_value = style.after_key.removesuffix('"'), style.closer.removeprefix('"')
    closer = after_value.lstrip()
    padding = after_value.removesuffix(closer)
    if not closer or f"{after_key}{TYPED.arguments[NUMBER_KEY]}{after_value}" not in typed:
        return style
    after_key = after_key.removesuffix(padding)
    return replace(style, after_key=after_key, closer=closer, padding=padding, quotes_strings=True)


def _with_wrapper(style: Tagged, typed: str) -> Tagged:
    """Add what the template puts around a string that holds markup, and not around a word."""
    opening = TEXT_KEY + style.after_key.replace("{type}", style.types.get("string", "")) + style.padding
    written = between(typed, opening, style.padding + style.closer)
    before, found, after = written.partition(TYPED.arguments[TEXT_KEY])
    if found and before and after:
        return replace(style, wrapper=(before, after))
    return style


def _with_types(style: Tagged, typed: str) -> Tagged:
    """Add the words for types, if one word after the key changes with the type of the value."""
    for word in re.finditer(r"\w+", style.after_key):
        before, after = style.after_key[: word.start()], style.after_key[word.end() :]
        types = {}
        for key, value in TYPED.arguments.items():
            if stated := re.search(rf"{key}{re.escape(before)}(\w+){re.escape(after)}", typed):
                types[json_type(value)] = stated[1]
        if len(set(types.values())) > 1:
            # Null is spelled like the other types: by its name, or by the word for all that is no string.
            shared_word = types.get("number") == types.get("boolean")
            types["null"] = types.get("number", "") if shared_word else "null"
            return replace(style, after_key=before + "{type}" + after, types=types)
    return style


# The more particular ones come first.
_NOTATIONS: tuple[Callable[[_RenderedCall], _CallSpan | None], ...] = (
    _envelope,
    _object,
    _keywords,
    _elements,
    _tagged,
)
