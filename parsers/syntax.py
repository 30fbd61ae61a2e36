"""How a family spells its calls. Reading, writing and grammars all start from this data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from parsers.engine.markers import Marker


@dataclass(frozen=True)
class Json:
    """A JSON object. With `envelope`, it and the name are members of an outer object, in any order."""

    envelope: bool = False


@dataclass(frozen=True)
class Keywords:
    """Python keyword arguments in parentheses: `(port="Brest", days=2)`."""


@dataclass(frozen=True)
class BareKeys:
    """Like JSON, with bare keys, and strings that stand unescaped between two `quote` markers."""

    quote: str


@dataclass(frozen=True)
class Tagged:
    """For each parameter: `before_key KEY after_key padding VALUE padding closer separator`.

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


@dataclass(frozen=True)
class Elements:
    """Nested `<KEY>VALUE</KEY>` elements, each tag after `prefix`. A list's members are named `item`.

    An object's null members are not written.
    """

    prefix: str
    item: str = "item"


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """Calls are written as `section_opener CALL separator CALL ... section_closer`, and each CALL as
    `opener before_name NAME after_name ARGUMENTS after_arguments closer`.

    `after_name` may hold `{index}`, the call's place from 0, or `{number}`, its place from 1.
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
    # Other spellings, by the name of the field, that are read but never written.
    also: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Nothing sets a call apart from prose, so one counts only where an answer begins and for a declared
    # tool. After one of the `announcers` it counts anywhere.
    unmarked: bool = False
    announcers: tuple[str, ...] = ()

    @property
    def openers(self) -> tuple[str, ...]:
        """The texts with which a model begins its calls."""
        if self.unmarked:
            return self.announcers
        field_name = "section_opener" if self.section_opener else "opener"
        spellings = (getattr(self, field_name), *self.also.get(field_name, ()))
        texts = dict.fromkeys(text.strip() for text in spellings if text.strip())
        return tuple(
            text for text in texts if not any(text != head and text.startswith(head) for head in texts)
        )


def json_array(marker: str, *other_markers: str) -> CallSyntax:
    """A marker, then a JSON array of objects that each hold a name and arguments."""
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
