"""Finds a prompt's examples of calls, with the markup around them.

An example begins as the sketch of one call, and grows outwards for as long as it meets markup: first that of
the call, and once calls repeat, that of their section.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from parsers.derivation.example_calls import ELLIPSIS, ExampleCall, find_example_calls
from parsers.derivation.input_format import SampleCall
from parsers.derivation.pieces import MARKER, are_pair, closer_of, markers, opener_of
from parsers.syntax import CallSyntax, Json

FENCE = "```"


@dataclass(frozen=True)
class DescribedSyntax:
    """Calls are `opener CALL separator CALL ... closer`, and each CALL is `lead SKETCH trail`."""

    example_call: ExampleCall
    # The prompt's example with its placeholders filled in, as a call to `FIRST`.
    filled: str
    # The prompt's own words.
    source: str = ""
    lead: str = ""
    trail: str = ""
    opener: str = ""
    # Empty where the prompt doesn't show how a second call follows the first.
    separator: str = ""
    closer: str = ""
    # The line that opens a code fence around it all, where there is no marker.
    fence: str = ""
    # An empty list says that no call is needed.
    has_empty_list: bool = False
    # Keys for a call's id that the prompt mentions, which a model may write beside the name.
    id_keys: tuple[str, ...] = ()

    @property
    def is_marked(self) -> bool:
        return bool((self.opener + self.lead).strip("[ \n")) or not (
            self.example_call.is_unmarked or self.fence
        )

    def within(self, before: str, after: str) -> "DescribedSyntax":
        """With more markup, which stands around the section once calls repeat, and else around each call."""
        described = self
        if self.fence:
            before, after = f"{before}{self.fence}\n", f"\n{FENCE}{after}"
            described = replace(self, fence="")
        if self.separator:
            return replace(described, opener=before + self.opener, closer=self.closer + after)
        return replace(described, lead=before + self.lead, trail=self.trail + after)

    def write(self, calls: Sequence[SampleCall]) -> str:
        """Without the fence, which `complete` adds to the syntax."""
        written = [self.lead + self.example_call.write(call) + self.trail for call in calls]
        return self.opener + (self.separator or "\n").join(written) + self.closer

    def complete(self, syntax: CallSyntax) -> CallSyntax:
        """Adds what the prompt teaches and the written calls don't show."""
        if self.fence:
            syntax = _fenced(syntax, self.fence)
        if isinstance(style := syntax.arguments, Json) and style.envelope:
            ignored_keys = self.id_keys or style.ignored_keys
            style = replace(style, ignored_keys=ignored_keys, python=self.example_call.has_python_quotes)
            syntax = replace(syntax, arguments=style)
        also = dict(syntax.also)
        if self.opener.startswith("{"):
            # The list is a member of an object, in which whitespace is free.
            also["section_opener"] = (re.sub(r"(?<=[{:])\s*", "\n", self.opener),)
            also["section_closer"] = ("\n".join(self.closer),)
        if self.has_empty_list:
            openers = (syntax.section_opener, *also.get("section_opener", ()))
            closers = (syntax.section_closer, *also.get("section_closer", ()))
            lists = [opener for opener in openers if opener.endswith("[")]
            also["no_calls"] = tuple(f"{opener}\n{closer}" for opener in lists for closer in closers)
        return replace(syntax, also=also)


def _fenced(syntax: CallSyntax, fence: str) -> CallSyntax:
    """Any answer may hold a code block, so a fence marks no call. Models vary it, or leave it out."""
    opener, closer = syntax.section_opener, syntax.section_closer
    language = "json" if isinstance(syntax.arguments, Json) else "python"
    others = [f"{each}\n{opener}" for each in (FENCE, FENCE + language) if each != fence]
    also = {"section_opener": (*others, opener), "section_closer": (closer,)}
    return replace(
        syntax,
        section_opener=f"{fence}\n{opener}",
        section_closer=f"{closer}\n{FENCE}",
        announcers=(),
        also={field: tuple(filter(None, texts)) for field, texts in also.items()},
    )


# After a fence, these name a language. Any other word makes the fence a marker.
_LANGUAGES = ("", "json", "python", "py", "xml", "text")
# A marker, a fence, the first key of an object, or a bracket with any word that touches it.
_BEFORE = re.compile(rf"""(?:{MARKER.pattern}|```\w*|\{{\s*"\w+"\s*:|\w*\[)\Z""")
_AFTER = re.compile(rf"{MARKER.pattern}|```|[\]}}]")
_WORD_AFTER_MARKER = re.compile(rf"(?:{MARKER.pattern})\w+\Z")
_LABEL = re.compile(r"(?m)^\w+(?: \w+)?: *\Z")
# What begins the line of a call, if no marker does: signs, or a label that is no heading for the example.
_PREFIX = re.compile(r"(?im)^(?:(?:action|call|(?:tool|function)(?:[ _]call)?): *|[>@$%!]{2,} ?)\Z")
_LABELLED_ARGUMENTS = re.compile(r"[^\n{:]+\n\w[\w ]*:")
_DOTS = re.compile(rf"\s*(?P<sign>[,;]?)\s*{ELLIPSIS.pattern}")
_SHORTENED_CALL = re.compile(r"\s*(?P<sign>[,;]?)\s*\w+\([^()\n]*\)")
_INSIDE_JSON = re.compile(r"""(?:["']\s*:|[\[{])\s*\Z""")
_ENDS = re.compile(r"(?i)/|(?<![a-z])(?:end|close|stop)")
_WINDOW = 120


class _Piece(NamedTuple):
    """Markup beside an example, and the whitespace between the two."""

    text: str = ""
    gap: str = ""


def find_examples(prompt: str, is_markup: Callable[[str], bool]) -> Iterator[list[DescribedSyntax]]:
    """The ways to read each example, of which there are none if its markup can't be accounted for."""
    example_calls = find_example_calls(prompt)
    end = 0
    for example_call in example_calls:
        if example_call.start >= end:
            example = _Example(prompt, example_call, example_calls, is_markup)
            end = example.end
            if example.start < example_call.start or example_call.stands_alone:
                yield example.readings()


class _Example:
    def __init__(
        self,
        prompt: str,
        example_call: ExampleCall,
        example_calls: list[ExampleCall],
        is_markup: Callable[[str], bool],
    ) -> None:
        self._prompt = prompt
        self._example_calls = example_calls
        self._is_markup = is_markup
        self.start, self.end = example_call.start, example_call.end
        self._described = DescribedSyntax(example_call, example_call.filled)
        # A pair of markers stands around the call.
        self._is_closed = False
        # With a second pair around the first, and no sign of whether each call repeats it: as a section.
        self._sectioned: DescribedSyntax | None = None
        while self._repeat() or self._balance() or self._grow():
            pass

    def readings(self) -> list[DescribedSyntax]:
        before, after = self._before(), self._after()
        if after.text in ("]", "}") or _INSIDE_JSON.search(self._preceding()):
            return []
        touches_marker = any(self._is_markup(piece.text) and not piece.gap for piece in (before, after))
        has_stray_closer = self._is_markup(after.text) and _ENDS.search(after.text)
        if not self._is_closed and (touches_marker or has_stray_closer):
            return []
        source = self._prompt[self.start : self.end]
        readings = filter(None, (self._described, self._sectioned))
        return [replace(described, source=source, filled=self._described.filled) for described in readings]

    def _preceding(self) -> str:
        return self._prompt[max(self.start - _WINDOW, 0) : self.start]

    def _before(self) -> _Piece:
        """A blank line sets an example apart from what is beside it."""
        text = self._preceding()
        found, gap = _BEFORE.search(text.rstrip()), text.removeprefix(text.rstrip())
        return _Piece(found[0], gap) if found and gap.count("\n") < 2 else _Piece()

    def _after(self) -> _Piece:
        text = self._prompt[self.end : self.end + _WINDOW]
        found, gap = _AFTER.match(text.lstrip()), text.removesuffix(text.lstrip())
        return _Piece(found[0], gap) if found and gap.count("\n") < 2 else _Piece()

    def _repeat(self) -> bool:
        """Passes a further call, or the dots that stand for further ones."""
        described, prompt = self._described, self._prompt
        if described.opener or described.fence:
            return False
        if more := _DOTS.match(prompt, self.end) or _SHORTENED_CALL.match(prompt, self.end):
            sign, self.end = more["sign"], more.end()
        elif example_call := next((each for each in self._example_calls if each.start >= self.end), None):
            lead = prompt[self.end : example_call.start]
            sign = lead.removesuffix(described.lead).strip()
            is_alike = lead.endswith(described.lead) and prompt.startswith(described.trail, example_call.end)
            if not is_alike or sign not in ("", ",", ";"):
                return False
            self.end = example_call.end + len(described.trail)
        else:
            return False
        self._described = replace(described, separator=described.separator or (f"{sign} " if sign else "\n"))
        self._sectioned = None
        return True

    def _balance(self) -> bool:
        """Takes the other half of a tag or a fence that the example holds, or a label like one in it."""
        before, after = self._before(), self._after()
        inside = self._prompt[self.start : self.end]
        if _is_open(opener_of(after.text), inside):
            self._is_closed = True
            return self._take(_Piece(), after)
        if after.text == FENCE and inside.count(FENCE) % 2:
            return self._take(_Piece(), after)
        closer = closer_of(before.text)
        if closer and inside.count(closer) > inside.count(before.text):
            return self._take(before, _Piece())
        if _LABELLED_ARGUMENTS.match(inside) and (label := _LABEL.search(self._preceding())):
            return self._take(_Piece(label[0]), _Piece())
        return False

    def _grow(self) -> bool:
        before, after = self._before(), self._after()
        if before.text.endswith("[") and after.text == "]":
            self._described = replace(self._described, separator=", ")
            return self._take(before, after, written=(before.text, "]"))
        if before.text.startswith("{") and after.text == "}":
            return self._take(before, after, written=("".join(before.text.split()) + " ", "}"))
        if before.text.startswith(FENCE) and after.text == FENCE:
            return self._take_fence(before, after)
        word = _WORD_AFTER_MARKER.search(self._preceding())
        if word and not self._is_closed:
            # In `<|call|>function<|name|>NAME`, the word is markup too.
            before = _Piece(markers(word[0])[0], word[0].removeprefix(markers(word[0])[0]))
        if self._is_markup(before.text):
            return self._take_markers(before, after)
        prefix = None if self._is_closed or self._described.fence else _PREFIX.search(self._preceding())
        return prefix is not None and self._take(_Piece(prefix[0]), _Piece())

    def _take_fence(self, before: _Piece, after: _Piece) -> bool:
        if before.text.removeprefix(FENCE).lower() not in _LANGUAGES:
            return self._take(before, after)
        # Around markers, a fence only quotes the example.
        if markers(self._described.filled) or self._described.fence:
            return False
        self._take(before, after, written=("", ""))
        self._described = replace(self._described, fence=before.text)
        return True

    def _take_markers(self, before: _Piece, after: _Piece) -> bool:
        if _ENDS.search(before.text):
            return False
        # The first marker after the arguments closes the call, unless the prompt goes on to close it.
        is_opener = closer_of(after.text) and closer_of(after.text) in self._prompt[self.end :]
        is_pair = are_pair(before.text, after.text)
        further = markers(self._preceding().rstrip().rpartition(before.text)[0])[-1:]
        if not is_pair and further and are_pair(further[0], after.text):
            return self._take(before, _Piece())
        if self._is_markup(after.text) and (is_pair or not (self._is_closed or is_opener)):
            if self._is_closed and not self._described.separator:
                section = (before.text + before.gap, after.gap + after.text)
                self._sectioned = replace(self._described, separator="\n").within(*section)
            self._is_closed = True
            return self._take(before, after)
        return not (before.gap and self._is_closed) and self._take(before, _Piece())

    def _take(self, before: _Piece, after: _Piece, written: tuple[str, str] | None = None) -> bool:
        """`written` leaves out whitespace that is only the example's layout."""
        left, right = before.text + before.gap, after.gap + after.text
        self.start -= len(left)
        self.end += len(right)
        described = self._described.within(*(written or (left, right)))
        self._described = replace(described, filled=left + described.filled + right)
        return True


def _is_open(opener: str, text: str) -> bool:
    """Whether the text has more of these tags, with or without attributes, than it closes."""
    if not opener:
        return False
    opened = re.findall(rf"{re.escape(opener[:-1])}[\s={re.escape(opener[-1])}]", text)
    return len(opened) > text.count(closer_of(opener))
