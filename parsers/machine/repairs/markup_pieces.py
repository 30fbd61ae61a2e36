"""What repairs are made from."""

import re
from collections.abc import Iterable
from dataclasses import replace

from parsers.machine.markers import (
    END,
    GAP,
    PART_SENTINELS,
    Ahead,
    Either,
    Marker,
    Repeat,
    Run,
    literals,
    maybe,
    uncaptured,
)
from parsers.machine.table import Do, If, Rule, State, Table, When
from parsers.machine.table_builder import head_of, spellings
from parsers.syntax import PLACEHOLDER, BareKeys, CallSyntax, Elements, Tagged

_TAG = re.compile(r'(<[^<>\n"=]+>|\[/?[A-Z_]{2,}\])')
_XML_TAG = re.compile(r"</?(.*?)[A-Za-z_]+>")
_WORD_OR_SIGN = re.compile(r"[^\w\s]*\w+|[^\w\s]")
# The punctuation of arguments and of lists of calls, which is too common to be markup by itself.
_PUNCTUATION = "{}[](),;\"'` \n"
_TAG_NAME = Run(r"[A-Za-z_\-]", 32)
NEVER = Run(r"[^\s\S]", 1)
# Leaves out `MORE`, as every run must.
ANY_CHARACTER = Run("[^\\udffd]", 1)
FENCE = Run("`", 4)
JUNK_CLOSER = ("</", Run(r"[A-Za-z_:\-]", 32), ">")


def tags_in(text: str) -> list[str]:
    return _TAG.findall(text)


def one_of(texts: Iterable[str]) -> Marker:
    """The longest of the texts that fits."""
    if options := sorted(set(texts), key=lambda text: (-len(text), text)):
        return Either(*options)
    return NEVER


# Near misses. Whatever signs and namespace a closer has, it is taken for markup if it has the name that some
# format gives its own: `</｜｜DSML｜｜parameter>`, `</ parameter>`, `</arg_value>`.
_SIGNS = Run(f"[ _:.|｜▁/\\-{PART_SENTINELS}]", 8)
_LETTERS = Run(r"[^\W_]", 16)
_BARS = Run("[|｜ ]", 4, required=False)


def _spelled(*words: str) -> Marker:
    return Either(*((Either(word[0], word[0].upper()), word[1:]) for word in words))


def _named_tag(slash: Marker, name: Marker) -> Marker:
    return ("<", _BARS, slash, Repeat(Either(_LETTERS, _SIGNS), 5), name)


def _closer(name: Marker) -> Marker:
    return (_named_tag((maybe("\\"), "/"), name), maybe("s"), Repeat((_SIGNS, maybe(_LETTERS)), 2), ">")


_PARAMETER = Either(
    (_spelled("param"), maybe(_LETTERS)), (_spelled("arg"), maybe("ument")), _spelled("value")
)
NEAR_PARAMETER_LEAD = _named_tag((), _PARAMETER)
NEAR_VALUE_CLOSER = _closer(_PARAMETER)
NEAR_CALL_CLOSER = _closer(_spelled("invoke", "function", "call", "tool"))
NEAR_CLOSER = Either(NEAR_VALUE_CLOSER, NEAR_CALL_CLOSER)


def _near(tags: Iterable[str]) -> Marker:
    """Any of the tags without its last character, or with other signs between and around its words."""
    options: list[Marker] = []
    for tag in sorted(tags, key=lambda tag: (-len(tag), tag)):
        words = re.findall(r"[^\W_]+", tag)
        last = Either(tag[-1], Ahead(Either(Run(r"[^\w|｜\udffd]", 1), END)))
        if words and _TAG.fullmatch(tag) and not tag.startswith(("</", "[/")):
            spaced = [part for word in words for part in (_SIGNS, word)][1:]
            options.append((tag[0], _BARS, *spaced, _BARS, last))
        if tag.endswith((">", "]")):
            options.append((tag[:-1], _BARS, last))
    return Either(*options) if options else NEVER


class MarkupPieces:
    """A tag is any text that is markup by itself, such as `</function>`, `[ARGS]` or a whole closer."""

    def __init__(self, syntax: CallSyntax) -> None:
        self.syntax = syntax
        style = syntax.arguments
        self._prefix = style.prefix if isinstance(style, Elements) else ""
        head = [syntax.before_name, syntax.after_name, *literals(syntax.head or ())]
        self.openers = self._tags(self._texts("section_opener", "opener") + list(syntax.announcers))
        self.closers = self._tags(self._texts("after_arguments", "closer", "section_closer")) - self.openers
        self.parameter_tags: set[str] = set()
        if isinstance(style, Tagged):
            self.parameter_tags = {*self._tags([style.closer]), *tags_in(style.before_key + style.after_key)}
        # A declared head also names what may follow it, which is no part of it.
        self.head_tags = self._tags_in(head) - self.closers - self.parameter_tags
        self.head_tags |= self._tags_in([syntax.before_name, syntax.after_name, syntax.separator])
        self.call_tags = self.openers | self.closers | self.head_tags
        self.tags = self.call_tags | self.parameter_tags
        self.head_pieces = {piece for text in (*head, syntax.separator) for piece in self.pieces(text)}
        self.tag = one_of(self.tags)
        # Ends the arguments, the call or the calls.
        self.ending = one_of(self.closers - self.head_tags - self.parameter_tags)
        self.near_opener = _near(self.openers)
        self.near_closer = Either(
            _near(self.closers - self.head_tags - self.parameter_tags),
            (maybe(self._prefix), NEAR_CALL_CLOSER),
        )
        # Several tags in a row, or none.
        self.strays = Repeat((GAP, self.tag), 4)
        self.quote: list[str] = [style.quote] if isinstance(style, BareKeys) else []
        self.next_call = (spellings(syntax, "opener"), head_of(syntax))
        # Only the end of the output, or markup up to there, is left.
        self.rest_is_markup = (self._near_strays(self.tag), GAP, END)
        self.is_over = self.only_markup_is_left(self.tag)

    def only_markup_is_left(self, tag: Marker) -> Marker:
        """Such tags, and near misses of closers, up to the next call or the end."""
        opener, head = self.next_call
        if opener:
            head = (opener, self.strays, head)
        separator = maybe(spellings(self.syntax, "separator"), GAP)
        return (self._near_strays(tag), GAP, Either((separator, uncaptured(head)), END))

    def _near_strays(self, tag: Marker) -> Marker:
        return Repeat((GAP, Either(tag, self.near_closer)), 4)

    def pieces(self, text: str) -> list[str]:
        """The words and signs between a text's tags. A word keeps the signs before it, as in `<function`."""
        pieces = []
        if self._prefix and self._prefix in text:
            pieces.append(self._prefix)
        for part in _TAG.split(PLACEHOLDER.sub(" ", self._without_prefix(text)))[::2]:
            pieces += _WORD_OR_SIGN.findall(part)
        return pieces

    def lead(self, text: str) -> str:
        """How an unfinished tag begins, such as `<function` in `<function=`. It may be empty."""
        text = text.strip()
        found = re.match(r"[^\w\s]+[^=\"]*?\w(?=\W*\Z|\s+\w+=)", self._without_prefix(text).strip())
        if not found or found[0][0] in _PUNCTUATION or not text.endswith(("=", '"', ":")):
            return ""
        return text[: text.index(found[0]) + len(found[0])]

    def misnamed(self, slash: Marker) -> Marker:
        """A wrapper with a wrong name: any in the family's own namespace, or one that speaks of tools."""
        options: list[Marker] = [(Either("tool", "function"), maybe(_TAG_NAME))]
        for text in self._texts("section_opener", "opener"):
            found = _XML_TAG.fullmatch(self._without_prefix(text).strip())
            if found and found[1] and (found[1], _TAG_NAME) not in options:
                options.append((found[1], _TAG_NAME))
        return (maybe(self._prefix), "<", slash, Either(*options), ">")

    def _texts(self, *fields: str) -> list[str]:
        syntax = self.syntax
        return [text for field in fields for text in (getattr(syntax, field), *syntax.also.get(field, ()))]

    def _tags(self, texts: list[str]) -> set[str]:
        tags = set()
        for line in "\n".join(texts).split("\n"):
            inner = tags_in(self._without_prefix(line))
            if not self._prefix:
                tags.update(inner)
            # A marker may be more than a tag, as `<|close|>call<|sep|>` is, or not look like one at all.
            rest = _TAG.sub("", line).strip(_PUNCTUATION)
            if inner and (rest or self._prefix):
                tags.add(line.strip())
            elif len(rest) > 2:
                tags.add(rest)
        return tags

    def _tags_in(self, texts: list[str]) -> set[str]:
        return {tag for text in texts for tag in tags_in(self._without_prefix(text))}

    def _without_prefix(self, text: str) -> str:
        if self._prefix:
            return text.replace(self._prefix, " ")
        return text


class TableEditor:
    """Of the rules that match at one place the first wins, so a repair goes before or after a state's own."""

    def __init__(self, table: Table) -> None:
        self.states: dict[str, State] = dict(table)

    def prepend(self, name: str, *rules: Rule) -> None:
        self.set_rules(name, *rules, *self.states[name].rules)

    def append(self, name: str, *rules: Rule) -> None:
        self.set_rules(name, *self.states[name].rules, *rules)

    def set_rules(self, name: str, *rules: Rule) -> None:
        self.states[name] = replace(self.states[name], rules=rules)


def repair(marker: Marker, to: str, *do: Do, only: If | None = None, when: When | None = None) -> Rule:
    return Rule(marker, to, do, only, mends=True, when=when)


def redirected(rules: tuple[Rule, ...], old: str, new: str) -> tuple[Rule, ...]:
    """The rules, with those that led to the state `old` leading to `new`."""
    return tuple(replace(rule, to=new) if rule.to == old else rule for rule in rules)
