"""Recognises how a rendered call spells its arguments, by what stands around their keys and values."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from parsers.derivation.pieces import between, shared_end, shared_start, without_end
from parsers.derivation.probes import NUMBER_KEY, TEXT_KEY, TYPED, ProbeCall
from parsers.schema.keywords import json_type
from parsers.syntax import BareKeys, CallSyntax, Elements, Json, Keywords, Tagged


class Core(NamedTuple):
    """The span of a call from its name to the end of its arguments, and the syntax within that span."""

    start: int
    end: int
    syntax: CallSyntax


class RenderedCall:
    """A text that holds a call with two string arguments. `typed` holds one with every type of value."""

    def __init__(self, text: str, call: ProbeCall, typed: str) -> None:
        self.text = text
        self.typed = typed
        self.name = call.name
        (self.key, self.value), (self.last_key, last_value) = call.arguments.items()
        self.name_start = text.find(call.name)
        self.name_end = self.name_start + len(call.name)
        self.key_start = text.find(self.key)
        self.values_end = text.find(last_value) + len(last_value)

    def core(self, start: int, end: int, arguments: Json | Keywords | BareKeys | Tagged | Elements) -> Core:
        """For arguments that span from `start` to `end`."""
        after_name = self.text[self.name_end : start].replace(self.name, "{name}")
        return Core(self.name_start, end, CallSyntax(after_name=after_name, arguments=arguments))

    def end_of(self, closer: str) -> int:
        """Where the first `closer` after the last value ends."""
        return self.text.find(closer, self.values_end) + len(closer)


def _envelope(call: RenderedCall) -> Core | None:
    """The name and the arguments are members of one JSON object."""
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
    return Core(start, end, syntax)


def _closing_brace(text: str, start: int) -> int:
    depth = 0
    for at in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[at], 0)
        if depth == 0:
            return at + 1
    return -1


def _object(call: RenderedCall) -> Core | None:
    opening = re.search(rf"""\{{\s*(["']?){call.key}\1\s*:\s*(\S+){call.value}""", call.text)
    if not opening:
        return None
    quote = opening[2]
    if quote in ('"', "'"):
        return call.core(opening.start(), call.end_of("}"), Json())
    return call.core(opening.start(), call.end_of("}"), BareKeys(quote))


def _keywords(call: RenderedCall) -> Core | None:
    opening = re.search(rf"\(\s*{call.key}\s*=", call.text)
    if not opening:
        return None
    return call.core(opening.start(), call.end_of(")"), Keywords())


def _elements(call: RenderedCall) -> Core | None:
    element = re.search(rf"<{call.key}>{call.value}(\S*)</{call.key}>", call.text)
    if not element:
        return None
    style = Elements(prefix=element[1])
    list_key, items = next((key, value) for key, value in TYPED.arguments.items() if isinstance(value, list))
    if item := re.search(rf"<(\w+)>{items[0]}", call.typed.partition(f"<{list_key}>")[2]):
        style = replace(style, item=item[1])
    return call.core(element.start() - len(style.prefix), call.end_of(f"</{call.last_key}>"), style)


def _tagged(call: RenderedCall) -> Core | None:
    """What stands before both keys opens a parameter, and what stands after both values closes one."""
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
    return call.core(call.key_start - len(before_key), end, style)


def _with_quotes(style: Tagged, typed: str) -> Tagged:
    """Quotes that a number lacks belong to the string, and not to the markup."""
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
    """A template may put more around a string that holds markup than it does around a word."""
    opening = TEXT_KEY + style.after_key.replace("{type}", style.types.get("string", "")) + style.padding
    written = between(typed, opening, style.padding + style.closer)
    before, found, after = written.partition(TYPED.arguments[TEXT_KEY])
    if found and before and after:
        return replace(style, wrapper=(before, after))
    return style


def _with_types(style: Tagged, typed: str) -> Tagged:
    """If one word after the key changes with the type of the value, the markup states the type."""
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
NOTATIONS: tuple[Callable[[RenderedCall], Core | None], ...] = (
    _envelope,
    _object,
    _keywords,
    _elements,
    _tagged,
)
