"""Finds the example calls in a prompt, which have placeholders or made-up words for names and values.

An example call spans from its name to the end of its arguments. `call_instructions` finds the markup around
it.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from parsers.derivation.input_format import SampleCall
from parsers.derivation.sample_turns import FIRST, SCHEMAS
from parsers.derivation.text_pieces import MARKER, are_pair, markers

_NAME_WORDS = re.compile(r"(?i)name|func|tool|action|method|名")
_ARGUMENT_WORDS = re.compile(r"(?i)arg|param|input|参数")
_RESULT_WORDS = re.compile(r"(?i)result|response|content|output|return|observation")
_MEMBER_OR_BRACE = re.compile(r"""(?:(?<=[{,\n])|(?<=[{,\n]\s))\s*(["']?)(?P<key>\w+)\1\s*:\s*|[{}]""")
_OUTER_OBJECT = re.compile(r"""\{(?:\s*["']\w+["']\s*:[^,{}]*,)*\s*["']function["']\s*:\s*\Z""")
_PLACEHOLDER = r"(?:<{0}>|\{{{0}\}}|\[{0}\]|\$?\b{0}\b)"
_NAME = re.compile(
    _PLACEHOLDER.format(
        r"(?:[a-z]+[_-]){0,2}(?:(?:func|function|tool|action)[ _-]?)?name(?:[ _-]?\d|[ _]here)?"
    ),
    re.IGNORECASE,
)
_ARGUMENTS = re.compile(
    _PLACEHOLDER.format(r"(?:[a-z]+[_-])*(?:args|arguments|params|parameters|json)(?:[_-][a-z]+)*"),
    re.IGNORECASE,
)
# `MARKER` without its named group, which one expression can hold only once.
_MARKER = "(?:{})".format(re.sub(r"\(\?P<fence>(.*?)\)(.*)\(\?P=fence\)", r"\1\2\1", MARKER.pattern))
# Between a name and its arguments: the end of the name's tag, markers, a fence, or a label on a new line.
_JOINT = re.compile(rf"""["']?>|{_MARKER}|```\w*|\n\w+(?: \w+)?:|[:\s]""")
# The start of the tag in which a name stands, as in `<function=` and `<invoke name="`.
_TAG_START = re.compile(r"""<[^<>\s=]+(?:=|\s+\w+=|\s)["']?\Z""")
_KEYWORDS = re.compile(
    r"(?<![\w.])(?<!def )(?P<name><[\w -]+>|[A-Za-z_]\w*)\(\s*(?:\w+|<[\w -]+>)\s*=[^()]*\)"
)
# The text before a key, between it and its value, and after that.
_PARAMETERS = (
    re.compile(
        r"""(?P<before><[^<>\s=]+(?:=|\s+\w+=)["']?)[^<>"'\s]+(?P<after>["']?>\n?)"""
        r"[^<>]*?[^<>\s](?P<closer>\n?</[^<>\s]+>)"
    ),
    re.compile(
        rf"(?P<before>{_MARKER})[\w${{}} -]+(?P<after>{_MARKER}(?:\s*{_MARKER})?\n?)"
        rf"[^<>]*?[^<>\s](?P<closer>\n?{_MARKER})"
    ),
)
ELLIPSIS = re.compile(r"(?:\.\.\.|…)(?: *\([^()\n]*\))?|\{+(?:additional|more)[\w ]*\}+")
ID_KEY = re.compile(r"(?:\w*call_)?id")
_LONGEST_JOINT = 80


@dataclass(frozen=True)
class ExampleCall:
    """A span of a prompt that shows a call.

    `write` spells any call in the same way. `filled` is the example's own text, as a call to `FIRST`.
    """

    start: int
    end: int
    write: Callable[[SampleCall], str]
    filled: str
    # It is a call even with no markup around it.
    stands_alone: bool = False
    # It holds no marker of its own.
    is_unmarked: bool = True
    has_python_quotes: bool = False


def find_example_calls(prompt: str) -> list[ExampleCall]:
    """The prompt's example calls, in order. None holds another, or is part of the list of tools."""
    found = [*_envelopes(prompt), *_keywords(prompt), *_named(prompt)]
    example_calls: list[ExampleCall] = []
    for example_call in sorted(found, key=lambda each: (each.start, -each.end)):
        is_listed = any(name in prompt[example_call.start : example_call.end] for name in SCHEMAS)
        if not is_listed and not (example_calls and example_call.start < example_calls[-1].end):
            example_calls.append(example_call)
    return example_calls


def described_envelope(keys: list[str]) -> ExampleCall:
    """A JSON object that only words describe. Its keys are among these, or else the usual ones."""
    arguments_key = next(filter(_ARGUMENT_WORDS.search, keys), "arguments")
    name_key = next((key for key in keys if _NAME_WORDS.search(key) and key != arguments_key), "name")
    write = _envelope_writer(name_key, arguments_key)
    return ExampleCall(0, 0, write, write(FIRST), stands_alone=True)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _envelope_writer(name_key: str, arguments_key: str) -> Callable[[SampleCall], str]:
    """Writes a call as one object. The name comes first, since a call can stream only once it has one."""
    return lambda call: _json({name_key: call.name, arguments_key: call.arguments})


def _objects(text: str) -> Iterator[tuple[int, int, dict[str, slice]]]:
    """The span of each pair of braces, and that of each member's value, which need not be JSON."""
    open_objects: list[tuple[int, list[re.Match[str]]]] = []
    for found in _MEMBER_OR_BRACE.finditer(text):
        if found[0] == "{":
            open_objects.append((found.start(), []))
        elif open_objects and found[0] == "}":
            start, keys = open_objects.pop()
            values = {}
            for key, following in zip(keys, [*keys[1:], found], strict=False):
                value = text[key.end() : following.start()].rstrip(", \n")
                values[key["key"]] = slice(key.end(), key.end() + len(value))
            yield start, found.end(), values
        elif open_objects:
            open_objects[-1][1].append(found)


def _envelopes(text: str) -> Iterator[ExampleCall]:
    """Objects of two members, of which one is a tool's name and the other its arguments."""
    for start, end, members in _objects(text):
        keys = [key for key in members if key != "type" and not ID_KEY.fullmatch(key)]
        if len(keys) != 2:
            continue
        for name_key, arguments_key in (keys, keys[::-1]):
            name, arguments = members[name_key], members[arguments_key]
            if _is_name(name_key, text[name]) and _are_arguments(arguments_key, text[arguments]):
                spell = repr if f"'{name_key}'" in text[start:end] else _json
                words = {name_key: FIRST.name, arguments_key: FIRST.arguments, "type": "function"}
                filled = text[start:end]
                for key, value in reversed(members.items()):
                    filled = (
                        filled[: value.start - start]
                        + spell(words.get(key, "a1"))
                        + filled[value.stop - start :]
                    )
                write = _envelope_writer(name_key, arguments_key)
                span = _with_outer_braces(text, start, end)
                yield ExampleCall(*span, write, filled, stands_alone=True, has_python_quotes=spell is repr)
                break


def _is_name(key: str, value: str) -> bool:
    is_object = value.startswith("{") and ":" in value
    return not is_object and not _ARGUMENT_WORDS.search(key) and bool(_NAME_WORDS.search(key + value))


def _are_arguments(key: str, value: str) -> bool:
    if _RESULT_WORDS.search(key) or "properties" in value or "schema" in value.lower():
        return False
    return value.startswith("{") or bool(_ARGUMENT_WORDS.search(key + value))


def _with_outer_braces(text: str, start: int, end: int) -> tuple[int, int]:
    """The span with braces that are doubled as in a format string, or OpenAI's object around it."""
    closer = re.compile(r"\s*\}").match(text, end)
    if closer and text[:start].endswith("{"):
        return start - 1, closer.end()
    if closer and (outer := _OUTER_OBJECT.search(text, max(start - 200, 0), start)):
        return outer.start(), closer.end()
    return start, end


def _keywords(text: str) -> Iterator[ExampleCall]:
    def write(call: SampleCall) -> str:
        return f"{call.name}({', '.join(f'{key}={_json(value)}' for key, value in call.arguments.items())})"

    for found in _KEYWORDS.finditer(text):
        yield ExampleCall(found.start(), found.end(), write, write(FIRST))


def _named(text: str) -> Iterator[ExampleCall]:
    """A placeholder for the name, markup, and then a JSON object or tagged parameters."""
    object_ends = {start: end for start, end, _ in _objects(text)}
    for name in _NAME.finditer(text):
        tag = _TAG_START.search(text, max(name.start() - _LONGEST_JOINT, 0), name.start())
        start = tag.start() if tag else name.start()
        at = name.end()
        # In `<name>NAME</name>`, the first is a tag.
        if name[0].startswith("<") and f"</{name[0][1:]}" in text:
            continue
        while at - name.end() < _LONGEST_JOINT:
            if arguments := _tagged(text, at) or _object(text, at, object_ends):
                end, spell = arguments
                write = _named_writer(text[start : name.start()], text[name.end() : at], spell)
                yield ExampleCall(start, end, write, write(FIRST), stands_alone=bool(tag), is_unmarked=False)
                break
            if not (piece := _JOINT.match(text, at)):
                break
            at = piece.end()


def _named_writer(before: str, after: str, spell: Callable[[SampleCall], str]) -> Callable[[SampleCall], str]:
    return lambda call: before + call.name + after + spell(call)


def _object(
    text: str, at: int, object_ends: dict[int, int]
) -> tuple[int, Callable[[SampleCall], str]] | None:
    placeholder = _ARGUMENTS.match(text, at)
    is_tag = placeholder and MARKER.fullmatch(placeholder[0]) and _leads_to_arguments(text, placeholder.end())
    end = placeholder.end() if placeholder and not is_tag else object_ends.get(at)
    return (end, lambda call: _json(call.arguments)) if end else None


def _leads_to_arguments(text: str, at: int) -> bool:
    """Whether arguments follow. In `[ARGS]{...}`, what is before them is a marker and no placeholder."""
    rest = text[at : at + _LONGEST_JOINT].lstrip()
    return (
        rest.startswith("{") or bool(_ARGUMENTS.match(rest)) or any(each.match(rest) for each in _PARAMETERS)
    )


def _is_parameter(found: re.Match[str]) -> bool:
    """Whether its opener is a tag with the key in it, or a marker that is closed after the key or value."""
    opener = found["before"]
    closers = [*markers(found["after"])[:1], found["closer"].strip()]
    return not MARKER.fullmatch(opener) or any(are_pair(opener, closer) for closer in closers)


def _tagged(text: str, at: int) -> tuple[int, Callable[[SampleCall], str]] | None:
    """Where tagged parameters that begin at `at` end, and how to spell others like them."""
    first = next((found for form in _PARAMETERS if (found := form.match(text, at))), None)
    if not first or not _is_parameter(first):
        return None
    end = first.end()
    separator = "\n" if text.startswith("\n", end) else ""
    more = re.compile(
        rf"\s*(?:{re.escape(first['before'])}.*?{re.escape(first['closer'].strip())}|{ELLIPSIS.pattern})",
        re.DOTALL,
    )
    while found := more.match(text, end):
        end = found.end()

    def spell(call: SampleCall) -> str:
        values = {key: each if isinstance(each, str) else _json(each) for key, each in call.arguments.items()}
        return separator.join(
            first["before"] + key + first["after"] + value + first["closer"] for key, value in values.items()
        )

    return end, spell
