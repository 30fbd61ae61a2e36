"""How a family spells its calls, and the writing of past calls in that spelling."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from parsers.machine.markers import Marker
from parsers.schema import json_type

PLACEHOLDER = re.compile(r"({index}|{number}|{id}|{name})")


@dataclass(frozen=True)
class Json:
    """A JSON object. With `envelope`, it and the name are members of an outer object, in any order."""

    envelope: bool = False
    name_key: str = "name"
    arguments_key: str = "arguments"
    # Members of the outer object that say nothing about the call, such as its number.
    ignored_keys: tuple[str, ...] = ()
    # The model is taught Python's quotes and literals, so they are no mistakes.
    python: bool = False


@dataclass(frozen=True)
class Keywords:
    """Python keyword arguments in parentheses: `(port="Brest", days=2)`."""

    # The schema gives each argument its type, whether or not it has quotes, and tells where its key begins.
    by_schema: bool = False


@dataclass(frozen=True)
class BareKeys:
    """An object with bare keys, whose strings stand unescaped between two `quote` markers."""

    quote: str
    by_schema: bool = False  # As for `Keywords`.


@dataclass(frozen=True)
class Tagged:
    """Parameters between tags, each as `before_key KEY after_key padding VALUE padding closer separator`.

    Strings are bare and other values are JSON. The schema tells them apart, unless `after_key`
    holds `{type}`, which stands for the word that `types` gives for the value's JSON type.
    """

    before_key: str
    after_key: str
    closer: str
    padding: str = ""
    separator: str = ""
    types: Mapping[str, str] = field(default_factory=dict)
    # Pairs of a character and the entity that stands for it in a key.
    entities: tuple[tuple[str, str], ...] = ()
    # Read in place of everything up to the value, where models vary it. Captures `key` and `type`.
    head: Marker | None = None
    # Strings are JSON too.
    quotes_strings: bool = False
    # Two texts that may stand around a value, as CDATA's do. They are read but never written.
    wrapper: tuple[str, str] | None = None


@dataclass(frozen=True)
class Elements:
    """Nested `<KEY>VALUE</KEY>` elements, each tag after `prefix`. A list's members are named `item`.

    An object's null members are not written.
    """

    prefix: str
    item: str = "item"


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """How a family spells its calls. The same texts serve for reading calls and for writing past ones.

    Calls are written as `section_opener CALL separator CALL ... section_closer`, and each CALL as
    `opener before_name NAME after_name ARGUMENTS after_arguments closer`.

    The texts up to the arguments may hold `{index}`, the call's place from 0, `{number}`, its place from 1,
    and `{id}`. `after_name` may repeat the name as `{name}`.
    When reading, newlines in these texts and the joints between them match any whitespace.
    """

    section_opener: str = ""
    opener: str = ""
    before_name: str = ""
    after_name: str = ""
    arguments: Json | Keywords | BareKeys | Tagged | Elements = Json()
    after_arguments: str = ""
    closer: str = ""
    separator: str = ""
    section_closer: str = ""
    # Read in place of `before_name NAME after_name`, where models vary it. Captures `name` and `id`.
    head: Marker | None = None
    # Where `head` also reads mistakes: the heads that have none. A call with any other counts as repaired.
    faultless_head: Marker | None = None
    # Other spellings, by the name of the field, that are read but never written. Under `no_calls` are whole
    # answers that only say that there is no call.
    also: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Nothing sets a call apart from prose, so one counts only where an answer begins and for a declared
    # tool. After one of the `announcers` it counts anywhere.
    unmarked: bool = False
    announcers: tuple[str, ...] = ()

    def texts(self, field_name: str) -> tuple[str, ...]:
        """Every spelling of one of the fields, the written one first."""
        return (getattr(self, field_name), *self.also.get(field_name, ()))

    @property
    def has_outer_object(self) -> bool:
        """Whether the arguments stand in a JSON object, which `after_arguments` closes."""
        return "}" in self.after_arguments

    @property
    def openers(self) -> tuple[str, ...]:
        """The texts with which a model begins its calls."""
        if self.unmarked:
            return self.announcers
        spellings = self.texts("section_opener" if self.section_opener else "opener")
        texts = dict.fromkeys(text.strip() for text in spellings if text.strip())
        return tuple(
            text for text in texts if not any(text != head and text.startswith(head) for head in texts)
        )


# What a model with no syntax of its own is taught in its prompt. It is the most widely known one, Hermes's.
TAUGHT = CallSyntax(
    opener="<tool_call>",
    before_name='\n{"name": "',
    after_name='", "arguments": ',
    arguments=Json(envelope=True),
    after_arguments="}\n",
    closer="</tool_call>",
    separator="\n",
)


def json_array(marker: str, *other_markers: str) -> CallSyntax:
    """The syntax of a marker and then a JSON array, whose objects each hold a name and arguments."""
    markers = (marker, *other_markers)
    return CallSyntax(
        section_opener=marker + "[",
        before_name='{"name": "',
        after_name='", "arguments": ',
        arguments=Json(envelope=True),
        after_arguments="}",
        separator=", ",
        section_closer="]",
        also={"section_opener": (*(f"{text}\n[" for text in markers), *markers)},
    )


def write_calls(syntax: CallSyntax, calls: Iterable[tuple[str, Mapping[str, Any], str | None]]) -> str:
    """Write calls, each a name, arguments and an id, in this syntax."""
    written = [_call(syntax, *call, place) for place, call in enumerate(calls)]
    if not written:
        return ""
    return syntax.section_opener + syntax.separator.join(written) + syntax.section_closer


def _call(
    syntax: CallSyntax, name: str, arguments: Mapping[str, Any], call_id: str | None, place: int
) -> str:
    # An id that ends in a number counts calls across the conversation, which `place` can't.
    counted = (call_id or "").rpartition(":")[2]
    index = counted if counted.isdecimal() else str(place)
    values = {
        "{index}": index,
        "{number}": str(place + 1),
        "{id}": call_id or f"call{place:05}",
        "{name}": name,
    }
    head = syntax.opener + syntax.before_name + "{name}" + syntax.after_name
    head = PLACEHOLDER.sub(lambda placeholder: values[placeholder[0]], head)
    return head + _arguments(syntax, arguments) + syntax.after_arguments + syntax.closer


def _arguments(syntax: CallSyntax, arguments: Mapping[str, Any]) -> str:
    match style := syntax.arguments:
        case Json():
            return _json(arguments)
        case Keywords():
            return f"({', '.join(f'{key}={_python(value)}' for key, value in arguments.items())})"
        case BareKeys():
            return _bare_keys(style, arguments)
        case Tagged():
            return "".join(_tagged(style, key, value) for key, value in arguments.items())
        case Elements():
            return _elements(style, arguments)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _python(value: Any) -> str:
    if isinstance(value, str):
        return _json(value)
    return repr(value)


def _bare(value: Any) -> str:
    if isinstance(value, str):
        return value
    return _json(value)


def _bare_keys(style: BareKeys, value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_bare_keys(style, item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_bare_keys(style, item) for item in value) + "]"
    if isinstance(value, str):
        return style.quote + value + style.quote
    return _json(value)


def _tagged(style: Tagged, key: str, value: Any) -> str:
    for character, entity in style.entities:
        key = key.replace(character, entity)
    head = style.before_key + key + style.after_key.replace("{type}", style.types.get(json_type(value), ""))
    text = _json(value) if style.quotes_strings else _bare(value)
    return head + style.padding + text + style.padding + style.closer + style.separator


def _elements(style: Elements, value: Any) -> str:
    if not isinstance(value, Mapping | list):
        return _bare(value)
    if isinstance(value, Mapping):
        members = [(key, item) for key, item in value.items() if item is not None]
    else:
        members = [(style.item, item) for item in value]
    return "".join(
        f"{style.prefix}<{key}>{_elements(style, item)}{style.prefix}</{key}>" for key, item in members
    )
