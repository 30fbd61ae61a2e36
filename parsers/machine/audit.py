"""The audit of a finished call: whether its arguments are certainly those that the model meant.

Readers and repairs work while the call streams, on the little that they can see ahead. So they only propose a
reading, and note their guesses in `Mistakes`. Here the whole call is known, and it may be run only if:

1. Every character is accounted for. Text that stands in no value is the whole of the tool's only string
   parameter, and nothing was invented.
2. No key has two values.
3. The schema confirms what was guessed. A call with a mistake has its required parameters, and where brackets
   or separators were guessed, every key and container is where the schema has it, and could be nowhere else.
4. No string holds more or less than its own text. One whose end was guessed shows no sign of markup, of
   another member, or of a pair of quotes or brackets that was cut in two.

Otherwise it is broken. So a repair that guesses wrongly, or a mistake that no repair knows, costs a call but
doesn't run a wrong one. A guess is also not confirmed if that would take too much reading of the schema.
"""

import json
import re
from collections.abc import Iterator, Set
from json.encoder import encode_basestring
from typing import Any, NamedTuple

from parsers.arguments.base_reader import ArgumentsWriter, Mistakes, Quoting
from parsers.arguments.object_reader import ObjectReader
from parsers.arguments.scalars import LITERALS, number, without_surrogates
from parsers.machine.markers import Either, Marker, whole
from parsers.machine.repairs.markup_pieces import NEAR_CLOSER, NEVER, MarkupPieces, one_of
from parsers.schema import Schema, TooCostly
from parsers.syntax import CallSyntax, Elements, Tagged

_NO_ARGUMENTS = ("", "null", "None", "[]", "()")
_FENCED = re.compile(r"```\w*\s(.*)```", re.DOTALL)
_MEMBER = re.compile(r"""(?P<before>[,"']\s{0,64})?(?<![\w-])(?P<key>[\w-]+)(?P<quote>["'])?\s{0,64}[:=]""")
_BRACKET = re.compile(r"[(\[{}\])]")
_BRACKET_OR_MEMBER = re.compile(f"{_BRACKET.pattern}|{_MEMBER.pattern}")
_OPENERS = {")": "(", "]": "[", "}": "{"}
_ELEMENT_OPENER = re.compile(r"<([\w:.-]+)[\s>]")
_ELEMENT_CLOSER = re.compile(r"</([\w:.-]+)\s*>")
# Any tag, or a piece of one, at the end of a text.
_LAST_TAG = re.compile(r"(?:<[^<>\n]{0,64}>?|\[/[^\[\]\n]{1,64}\]?|[\w|]>|/[a-z_]{3,16}[>\]])\s*\Z")
_KEY_IN_MARKUP = re.compile(r"""(?<=[=<>"'\n])[\w.$-]++(?!=)""")
# How far after a tag the key of a damaged parameter may stand, and a tag at the end of a text may begin.
_NEAR = 80
# Quotes that have no partner: the marks for inches, and apostrophes.
_LONE_QUOTES = re.compile(r"""(?<=\d)"(?= \w)|(?<=\w)'(?=\w)""")
# Quotes that may be notation, and no part of the string: doubled or tripled ones, those around the `+` that
# joins two strings, and those of another kind around a bare word.
_OTHER_QUOTING = re.compile(r"""(["']).*\1\Z|[^"']*["']\s*\+""", re.DOTALL)
_OTHER_QUOTES = re.compile("[`“‘«]")
# About 50 ms. A usual call takes four steps for each distinct key.
_MAX_SCHEMA_STEPS = 6000
_NO_SCHEMA = Schema.of(None)


class _Object(NamedTuple):
    """An object around a value, as a link in the chain of all those around it."""

    members: dict[str, Any]
    schema: Schema
    outer: "_Object | None"

    def lacks(self, key: str) -> bool:
        """Whether this object or one around it declares the key and has no value for it."""
        if self.schema.declares(key) and key not in self.members:
            return True
        return self.outer is not None and self.outer.lacks(key)


class Audit:
    """Audits the calls of one syntax. Without `repairs`, a grammar kept the markup whole."""

    def __init__(self, syntax: CallSyntax, *, repairs: bool) -> None:
        self._syntax = syntax
        style, markup = syntax.arguments, MarkupPieces(syntax)
        self._tagged = style if isinstance(style, Tagged) else None
        self._checks_bare_values = repairs and isinstance(style, Tagged | Elements)
        self._parameter_start = ""
        own = {*markup.tags, *markup.quotes, markup.tag_start(syntax.before_name)}
        if isinstance(style, Tagged):
            self._parameter_start = markup.tag_start(style.before_key) or style.before_key.strip()
        elif isinstance(style, Elements):
            own.add(style.prefix)
        self._own_markup = _pattern(one_of({*own, self._parameter_start} - {""}))
        self._near_miss = _pattern(Either(NEAR_CLOSER, markup.near_closer) if repairs else NEVER)
        self._call_opener = _pattern(
            one_of({*markup.openers, *markup.head_tags, markup.tag_start(syntax.before_name)} - {""})
        )

    def confirmed(self, arguments: ArgumentsWriter, schema: Schema) -> dict[str, Any] | None:
        """The arguments, or None if the call is broken. Raw text that has a place among them is put there."""
        try:
            with schema.limited(_MAX_SCHEMA_STEPS):
                return self._confirmed(arguments, schema)
        except TooCostly:
            return None

    def _confirmed(self, arguments: ArgumentsWriter, schema: Schema) -> dict[str, Any] | None:
        mistakes = arguments.mistakes
        if len(arguments.raw_texts) == 1 and not mistakes.fatal:
            self._place_raw_text(arguments, schema)
        if mistakes.fatal or arguments.raw_texts or (value := arguments.value()) is None:
            return None
        if mistakes.found and not schema.required <= value.keys():
            return None
        if mistakes.in_structure and not _structure_is_certain(value, schema, mistakes.moved_keys):
            return None
        if (mistakes.found or self._checks_bare_values) and self._has_suspect_string(value, mistakes):
            strings = _strings(value, schema, _Object(value, schema, None))
            if any(self._is_in_doubt(text, around, mistakes) for text, around in strings):
                return None
        return value

    def is_prose(self, text: str, mistakes: Mistakes, *, truncated: bool) -> bool:
        """Whether text after a call that has no closer is prose, and not more of its arguments."""
        if mistakes.in_structure or mistakes.fatal:
            return False
        start = text.lstrip(", \t\r\n")
        member = _MEMBER.match(start)
        if (member and member["quote"]) or start.startswith(('"}', '",')):
            return False
        # What was cut off may be the start of the next call.
        return truncated or not (start.startswith("{") or _closes_unopened(text) or self._holds_markup(text))

    def _place_raw_text(self, arguments: ArgumentsWriter, schema: Schema) -> None:
        """Move the call's raw text into its arguments, if it is an object or the tool's only string."""
        written = self._unframed(arguments.raw_texts[0])
        text = _decoded(written)
        fenced = _FENCED.fullmatch(text.strip())
        inner = (fenced[1] if fenced else text).strip()
        if inner.startswith("{"):
            reader = ObjectReader(arguments)
            rest = inner[reader.write(inner) :]
            if not reader.done and reader.may_go_on:
                arguments.mistakes.give_up()
            reader.close()
            if rest.strip():
                arguments.mistakes.guess_structure()
            arguments.raw_texts[:] = [rest] if rest.strip(" \t\r\n}") else []
        elif inner in _NO_ARGUMENTS:
            arguments.raw_texts.clear()
        elif not fenced and not arguments.count and (key := _only_string_parameter(schema)):
            is_unquoted_member = text is written and self._syntax.has_outer_object
            if self._is_plain_text(text, schema) and not (is_unquoted_member and _runs_on(text)):
                arguments.raw_texts.clear()
                arguments.add(key)
                arguments.out.append(encode_basestring(text))

    def _unframed(self, text: str) -> str:
        """Raw text without the whitespace that the syntax puts around arguments."""
        after_name = self._syntax.after_name
        if self._syntax.has_outer_object:
            return text.strip()
        if after_name.endswith("\n") or not after_name:
            return text.removeprefix("\n").removesuffix("\n")
        return text

    def _is_plain_text(self, text: str, schema: Schema) -> bool:
        """Whether raw text is a value, and not arguments in some other notation."""
        body = text.strip()
        first = _MEMBER.match(body.lstrip("(<"))
        if self._holds_markup(text) or (first and schema.declares(first["key"])):
            return False
        if (element := _ELEMENT_OPENER.match(body)) and schema.declares(element[1]):
            return False
        if body.startswith("[") and isinstance(_json_or_none(body), list):
            return False
        has_member = any(each["quote"] and schema.declares(each["key"]) for each in _MEMBER.finditer(body))
        return not (has_member and body.rstrip("`\n").endswith("}"))

    def _has_suspect_string(self, value: dict[str, Any], mistakes: Mistakes) -> bool:
        """Whether `_is_in_doubt` may hold for any string. If not, the schema needn't be read."""
        return any(
            text in mistakes.misquoted or text in mistakes.unclosed or self._has_own_markup(text)
            for text, _ in _strings(value, _NO_SCHEMA, _Object(value, _NO_SCHEMA, None))
        )

    def _has_own_markup(self, text: str) -> bool:
        return self._checks_bare_values and self._own_markup.search(text) is not None

    def _is_in_doubt(self, text: str, around: _Object, mistakes: Mistakes) -> bool:
        """Whether a string may hold more or less than the model meant."""
        if text in mistakes.misquoted:
            return self._is_misread_string(text, mistakes.misquoted[text], around)
        if text in mistakes.unclosed:
            return self._is_misread_bare_value(text, mistakes.unclosed[text], around)
        return self._has_own_markup(text) and self._has_swallowed_markup(text, around, mistakes)

    def _is_misread_string(self, text: str, quoting: Quoting, around: _Object) -> bool:
        """Whether a string with faulty quotes may have been ended at the wrong place."""
        paired = _LONE_QUOTES.sub("", text) if quoting.has_end else text
        if len(quoting.quote) == 1 and text.count(quoting.quote) % 2 and paired.count(quoting.quote) % 2:
            return True
        if (_OTHER_QUOTING if quoting.quote else _OTHER_QUOTES).match(text):
            return True
        if _holds_member(text, around, is_quoted=bool(quoting.quote)):
            return True
        if quoting.has_end:
            return False
        first, *others = text.split(maxsplit=1) or [""]
        # As in `[1 2]`.
        is_two_values = not quoting.quote and bool(others) and (first in LITERALS or bool(number(first)))
        return is_two_values or not _is_balanced(text) or self._holds_markup(text)

    def _is_misread_bare_value(self, text: str, dropped: str, around: _Object) -> bool:
        """Whether a value that lacks its closer may have been ended at the wrong place.

        `dropped` is the markup that ended it. The closer of an element that the value opened is its own text.
        """
        opened = set(_ELEMENT_OPENER.findall(text))
        if self._holds_markup(text) or opened & set(_ELEMENT_CLOSER.findall(dropped)):
            return True
        if any(map(around.lacks, opened)):
            return True
        last = _LAST_TAG.search(text.rstrip()[-_NEAR:])
        return last is not None and not opened & set(_ELEMENT_CLOSER.findall(last[0]))

    def _has_swallowed_markup(self, text: str, around: _Object, mistakes: Mistakes) -> bool:
        """Whether the markup in a properly closed value may be the call's own, and not just quoted."""
        if mistakes.found or not around.schema.required <= around.members.keys():
            return True
        for tag in self._own_markup.finditer(text):
            if any(map(around.lacks, _KEY_IN_MARKUP.findall(text, tag.start(), tag.end() + _NEAR))):
                return True
        if not (style := self._tagged):
            return False
        start, closer = self._parameter_start, style.closer
        last_head = text.rfind(start)
        if last_head > text.rfind(closer) and self._call_opener.search(text, 0, last_head):
            return True  # It ended at a closer that belongs to a call inside it.
        # Its own closer may be an earlier one, after which a parameter has lost its head.
        before, laid_out, rest = text.partition(style.padding + closer + style.separator)
        has_ended = bool(style.separator and laid_out and rest.strip()) and start not in before
        return has_ended and any(key not in around.members for key in around.schema.declared_keys())

    def _holds_markup(self, text: str) -> bool:
        """Whether the text has the family's markup, or a near miss of it that closes none of its elements."""
        if self._own_markup.search(text):
            return True
        near_misses = set(self._near_miss.findall(text))
        opened = set(_ELEMENT_OPENER.findall(text)) if near_misses else set()
        return any(tag.strip("</> ") not in opened for tag in near_misses)


def _pattern(marker: Marker) -> re.Pattern[str]:
    return re.compile(whole(marker, str))


def _strings(value: Any, schema: Schema, around: _Object) -> Iterator[tuple[str, _Object]]:
    """The strings in a value, each with the objects around it."""
    if isinstance(value, str):
        yield value, around
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _strings(item, schema.item(index), around)
    elif isinstance(value, dict):
        inner = around if value is around.members else _Object(value, schema, around)
        for key, item in value.items():
            yield from _strings(item, schema.member(key), inner)


def _structure_is_certain(arguments: dict[str, Any], schema: Schema, moved_keys: Set[str]) -> bool:
    """Whether the schema confirms guessed brackets. Only a nested object may have undeclared keys."""
    return all(map(schema.declares, arguments)) and _fits(arguments, schema, moved_keys)


def _fits(value: Any, schema: Schema, moved_keys: Set[str], outer: _Object | None = None) -> bool:
    """Whether the schema has each key and container where it stands, and nowhere else that it might belong.

    A closer that is left out makes a container swallow what follows it, and then it is the last in its own.
    `outer` is the object that this one ends, if any.
    """
    if isinstance(value, dict):
        return "object" in schema.types and _members_fit(_Object(value, schema, outer), moved_keys)
    if not isinstance(value, list):
        return value is None or not schema.types <= {"object", "array", "null"}
    if "array" not in schema.types:
        return False
    if any(isinstance(item, list) and "object" in schema.item(at).types for at, item in enumerate(value)):
        return False  # Nothing says how deeply these lists nest.
    return all(_fits(item, schema.item(index), moved_keys) for index, item in enumerate(value))


def _members_fit(this: _Object, moved_keys: Set[str]) -> bool:
    """Whether an object has its required members, and none that might belong to the object around it."""
    members, schema, outer = this
    if not schema.required <= members.keys():
        return False
    if outer and not schema.has_keys and not outer.schema.has_keys and len(members) > 1:
        return False  # Nothing says to which of the two objects these members belong.
    for place, (key, item) in enumerate(members.items(), start=1):
        if not schema.declares(key) and (schema.has_keys or key in moved_keys):
            return False
        if outer and place > 1 and key not in schema.required and outer.lacks(key):
            return False
        if not _fits(item, schema.member(key), moved_keys, this if place == len(members) else None):
            return False
    return True


def _only_string_parameter(schema: Schema) -> str | None:
    strings = {key for key in schema.declared_keys() if "string" in schema.member(key).types}
    return strings.pop() if len(strings) == 1 else None


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _decoded(text: str) -> str:
    """The text in a JSON string, or else the text itself."""
    value = _json_or_none(text) if text.lstrip().startswith('"') else None
    if not isinstance(value, str):
        return text
    return without_surrogates(value)


def _runs_on(text: str) -> bool:
    """Whether raw text in an outer object has lost a brace to that object, or taken a member from it."""
    return text.count("{") != text.count("}") or any(
        member["quote"] and depth == 0 for member, depth in _members_in(text)
    )


def _members_in(text: str) -> Iterator[tuple[re.Match[str], int]]:
    """What looks like a key before its value, with the number of the text's brackets that are open there."""
    depth = 0
    for found in _BRACKET_OR_MEMBER.finditer(text):
        if found["key"]:
            yield found, depth
        else:
            depth = max(depth - 1, 0) if found[0] in _OPENERS else depth + 1


def _holds_member(text: str, around: _Object, *, is_quoted: bool) -> bool:
    """Whether a string has run on into another member of an object around it."""
    for member, depth in _members_in(text):
        key = member["key"]
        if depth or (is_quoted and not member["before"] and not member["quote"]):
            continue
        if around.lacks(key) or (
            member["quote"] and (around.schema.declares(key) or not around.schema.has_keys)
        ):
            return True
        # Without quotes, nothing need stand between a value and the next key.
        if not is_quoted and any(around.lacks(key[at:]) for at in range(1, min(len(key), 8))):
            return True
    return False


def _closes_unopened(text: str) -> bool:
    """Whether the text closes a bracket that it didn't open.

    Lists and smileys have lone parentheses, so only one that ends the text counts.
    """
    if text.rstrip().endswith(")") and text.count(")") > text.count("(") and "=" in text:
        return True
    return text.count("}") > text.count("{") or text.count("]") > text.count("[")


def _is_balanced(text: str) -> bool:
    unclosed: list[str] = []
    for bracket in _BRACKET.findall(text):
        if bracket not in _OPENERS:
            unclosed.append(bracket)
        elif not unclosed or unclosed.pop() != _OPENERS[bracket]:
            return False
    return not unclosed
