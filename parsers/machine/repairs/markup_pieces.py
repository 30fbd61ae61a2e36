"""What repairs are made from: a call syntax taken apart into pieces, and a table to add rules to.

A *tag* is a text that is markup by itself, such as `</function>`, `[ARGS]` or a whole closer. What stands
between tags is *words and signs*, such as `name` and `=`. A *near miss* is a misspelled tag.
"""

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

NEVER = Run(r"[^\s\S]", 1)
# Leaves out `MORE`, as every run must.
ANY_CHARACTER = Run("[^\\udffd]", 1)
BACKTICKS = Run("`", 4)
ANY_XML_CLOSER = ("</", Run(r"[A-Za-z_:\-]", 32), ">")
PLAIN_KEY = Run(r"[\w.\-]", 256)

_TAG = re.compile(r'(<[^<>\n"=]+>|\[/?[A-Z_]{2,}\])')
# Its group is the namespace, such as `seed:` in `<seed:tool_call>`.
_XML_TAG = re.compile(r"</?(.*?)[A-Za-z_]+>")
_WORD_OR_SIGN = re.compile(r"[^\w\s]*\w+|[^\w\s]")
# The punctuation of arguments and of lists of calls, which is too common to be markup by itself.
_PUNCTUATION = "{}[](),;\"'` \n"
_TAG_NAME = Run(r"[A-Za-z_\-]", 32)
# What may stand between and around the words of a near miss.
_SIGNS = Run(f"[ _:.|｜▁/\\-{PART_SENTINELS}]", 8)
_LETTERS = Run(r"[^\W_]", 16)
_BARS = Run("[|｜ ]", 4, required=False)


class TableEditor:
    """A table while repairs are added to it. Of the rules that match at one place, the first wins."""

    def __init__(self, table: Table) -> None:
        self.states: dict[str, State] = dict(table)

    def rules(self, state: str) -> tuple[Rule, ...]:
        return self.states[state].rules

    def set_rules(self, state: str, *rules: Rule) -> None:
        self.states[state] = replace(self.states[state], rules=rules)

    def prepend(self, state: str, *rules: Rule) -> None:
        self.set_rules(state, *rules, *self.rules(state))

    def append(self, state: str, *rules: Rule) -> None:
        self.set_rules(state, *self.rules(state), *rules)


def repair(marker: Marker, to: str, *do: Do, only: If | None = None, when: When | None = None) -> Rule:
    """A rule whose match is a mistake of the model's. A plain `Rule` leaves the call well formed."""
    return Rule(marker, to, do, only, is_repair=True, when=when)


def redirected(rules: tuple[Rule, ...], old: str, new: str) -> tuple[Rule, ...]:
    """The rules, with those that led to the state `old` leading to `new`."""
    return tuple(replace(rule, to=new) if rule.to == old else rule for rule in rules)


class MarkupPieces:
    """The pieces of one syntax that a model can leave out, double or misplace, and markers for them.

    The examples are those of Qwen's XML.
    """

    def __init__(self, syntax: CallSyntax) -> None:
        self.syntax = syntax
        style = syntax.arguments
        self._prefix = style.prefix if isinstance(style, Elements) else ""

        # Sets of tags: `<tool_call>`; `</function>` and `</tool_call>`; `</parameter>`.
        self.openers = self._tags(self._texts("section_opener", "opener") + list(syntax.announcers))
        self.closers = self._tags(self._texts("after_arguments", "closer", "section_closer")) - self.openers
        self.parameter_tags: set[str] = set()
        if isinstance(style, Tagged):
            self.parameter_tags = {*self._tags([style.closer]), *tags_in(style.before_key + style.after_key)}
        head = [syntax.before_name, syntax.after_name, *literals(syntax.head or ())]
        # A declared head also names what may follow it, which is no part of it.
        self.head_tags = self._tags_in(head) - self.closers - self.parameter_tags
        self.head_tags |= self._tags_in([syntax.before_name, syntax.after_name, syntax.separator])
        self.call_tags = self.openers | self.closers | self.head_tags
        self.tags = self.call_tags | self.parameter_tags
        # The rest of the head: `<function`, `=` and `>`.
        self.head_words = {word for text in (*head, syntax.separator) for word in self.words_and_signs(text)}
        # The marker that stands for a quote, if the syntax has one.
        self.quotes: list[str] = [style.quote] if isinstance(style, BareKeys) else []

        # The rest are markers. A closer here ends the arguments, the call or the calls, and nothing else.
        only_closers = self.closers - self.head_tags - self.parameter_tags
        self.any_tag = one_of(self.tags)
        self.any_closer = one_of(only_closers)
        self.near_opener = _near_misses(self.openers)
        self.near_closer = Either(_near_misses(only_closers), (maybe(self._prefix), _NEAR_CALL_CLOSER))
        # Several tags in a row, or none.
        self.stray_tags = Repeat((GAP, self.any_tag), 4)
        self.next_call = (spellings(syntax, "opener"), head_of(syntax))
        # Nothing but markup is left of the output, or of this call.
        self.output_is_over = (self._tags_and_near_closers(self.any_tag), GAP, END)
        self.call_is_over = self.call_is_over_after(self.any_tag)

    def call_is_over_after(self, tag: Marker) -> Marker:
        """The marker for any such tags and near misses of closers, and then the next call or the end."""
        opener, head = self.next_call
        if opener:
            head = (opener, self.stray_tags, head)
        separator = maybe(spellings(self.syntax, "separator"), GAP)
        return (self._tags_and_near_closers(tag), GAP, Either((separator, uncaptured(head)), END))

    def misnamed_wrapper(self, slash: Marker) -> Marker:
        """The marker for a tag that is in the family's namespace or speaks of tools, as `<tools>` does."""
        options: list[Marker] = [(Either("tool", "function"), maybe(_TAG_NAME))]
        for text in self._texts("section_opener", "opener"):
            found = _XML_TAG.fullmatch(self._without_prefix(text).strip())
            if found and found[1] and (found[1], _TAG_NAME) not in options:
                options.append((found[1], _TAG_NAME))
        return (maybe(self._prefix), "<", slash, Either(*options), ">")

    def words_and_signs(self, text: str) -> list[str]:
        """What stands between a text's tags. A word keeps the signs before it, as in `<function`."""
        pieces = []
        if self._prefix and self._prefix in text:
            pieces.append(self._prefix)
        for part in _TAG.split(PLACEHOLDER.sub(" ", self._without_prefix(text)))[::2]:
            pieces += _WORD_OR_SIGN.findall(part)
        return pieces

    def tag_start(self, text: str) -> str:
        """How the unfinished tag in `text` begins, such as `<function` in `<function=`. It may be empty."""
        text = text.strip()
        found = re.match(r"[^\w\s]+[^=\"]*?\w(?=\W*\Z|\s+\w+=)", self._without_prefix(text).strip())
        if not found or found[0][0] in _PUNCTUATION or not text.endswith(("=", '"', ":")):
            return ""
        return text[: text.index(found[0]) + len(found[0])]

    def _tags_and_near_closers(self, tag: Marker) -> Marker:
        return Repeat((GAP, Either(tag, self.near_closer)), 4)

    def _texts(self, *fields: str) -> list[str]:
        """Every spelling of these fields of the syntax."""
        return [text for field in fields for text in self.syntax.texts(field)]

    def _tags(self, texts: list[str]) -> set[str]:
        """The tags in texts that are all markup, so that a line counts even if it doesn't look like a tag."""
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


def tags_in(text: str) -> list[str]:
    """What looks like a whole tag in the text: `<...>` without attributes, or `[CAPITALS]`."""
    return _TAG.findall(text)


def one_of(texts: Iterable[str]) -> Marker:
    """The marker for the longest of the texts that fits. With no texts, it never matches."""
    if options := sorted(set(texts), key=lambda text: (-len(text), text)):
        return Either(*options)
    return NEVER


def _near_misses(tags: Iterable[str]) -> Marker:
    """The marker for any of the tags without its last character, or with other signs around its words."""
    options: list[Marker] = []
    for tag in sorted(tags, key=lambda tag: (-len(tag), tag)):
        words = re.findall(r"[^\W_]+", tag)
        end_of_word = Ahead(Either(Run(r"[^\w|｜\udffd]", 1), END))
        last = Either(tag[-1], end_of_word)
        if words and _TAG.fullmatch(tag) and not tag.startswith(("</", "[/")):
            spaced = [part for word in words for part in (_SIGNS, word)][1:]
            options.append((tag[0], _BARS, *spaced, _BARS, last))
        if tag.endswith((">", "]")):
            options.append((tag[:-1], _BARS, last))
    return Either(*options) if options else NEVER


def _maybe_capitalized(*words: str) -> Marker:
    return Either(*((Either(word[0], word[0].upper()), word[1:]) for word in words))


def _tag_up_to(slash: Marker, name: Marker) -> Marker:
    """The marker for a tag as far as its `name`, after any namespace and signs."""
    return ("<", _BARS, slash, Repeat(Either(_LETTERS, _SIGNS), 5), name)


def _closer_named(name: Marker) -> Marker:
    return (_tag_up_to((maybe("\\"), "/"), name), maybe("s"), Repeat((_SIGNS, maybe(_LETTERS)), 2), ">")


# Near misses that are the same in every family. Whatever signs and namespace a tag has, it is taken for
# markup if it has the name that some format gives its own: `</｜｜DSML｜｜parameter>`, `</ parameter>`.
_PARAMETER_NAMES = Either(
    (_maybe_capitalized("param"), maybe(_LETTERS)),
    (_maybe_capitalized("arg"), maybe("ument")),
    _maybe_capitalized("value"),
)
_NEAR_CALL_CLOSER = _closer_named(_maybe_capitalized("invoke", "function", "call", "tool"))
NEAR_PARAMETER_START = _tag_up_to((), _PARAMETER_NAMES)
NEAR_VALUE_CLOSER = _closer_named(_PARAMETER_NAMES)
NEAR_CLOSER = Either(NEAR_VALUE_CLOSER, _NEAR_CALL_CLOSER)
