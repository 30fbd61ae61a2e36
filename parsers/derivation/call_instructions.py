"""Finds the syntax of calls that a prompt describes, for a template that writes no past calls.

A prompt shows an example, says in words what to write, or does some of each. An example begins as one call,
and grows outwards for as long as it meets markup: first that of the call, and once calls repeat, that of
their section. The described syntax then writes the calls that the template doesn't, and the rest of the
derivation runs as for any template. A prompt whose examples disagree, or that names markers to no clear end,
describes none.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from typing import NamedTuple

from parsers.derivation.example_calls import (
    ELLIPSIS,
    ID_KEY,
    ExampleCall,
    described_envelope,
    find_example_calls,
)
from parsers.derivation.input_format import ANSWER, SampleCall
from parsers.derivation.sample_turns import FIRST, SampleRenderer, SampleReply
from parsers.derivation.text_pieces import (
    MARKER,
    are_pair,
    closer_of,
    is_marker,
    markers,
    opener_of,
    pieces,
    squeezed,
)
from parsers.syntax import CallSyntax, Json

# Markers that set a part of the prompt apart, or stand around something other than calls.
_OTHER_MARKER = re.compile(
    r"(?i)\A(?!.*call).*\s|example|format|instruction|important|result|response|think|thought"
)
_SENTENCE_END = r"(?<=[.!])\s|[。\n]"
_OF_CALLS = re.compile(r"(?i)call|invoke|\b(?:tool|function|action)s?\b|调用")
_OF_OTHER_THINGS = re.compile(
    r"(?i)signature|result|returned|receive|will be|\bplan|reasoning|\bnever\b|\bnot\b|n't|结果"
)
_FOLLOWED_BY = re.compile(r"""(?i)(?:['"`](?P<quoted>[^'"`\s]+)['"`]|\S),? (?:followed by|and then)""")
_COMES_FIRST = re.compile(r"(?i)\b(?:start|begin|prefix|first)")
_AROUND = re.compile(r"(?i)\b(?:tags|wrap|enclose)|标签")
_NO_CALL = re.compile(r"""(?i)empty (?:json )?(?:list|array)|['"`]\[\]['"`]|空列表""")
# How many sentences may part the mention of an opener from that of its closer.
_NEARBY = 6

_FENCE = "```"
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


@dataclass(frozen=True)
class DescribedSyntax:
    """How a prompt says to write calls: `opener lead CALL trail separator lead CALL trail ... closer`."""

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
        """The syntax with more markup: around the section once calls repeat, and else around each call."""
        described = self
        if self.fence:
            before, after = f"{before}{self.fence}\n", f"\n{_FENCE}{after}"
            described = replace(self, fence="")
        if self.separator:
            return replace(described, opener=before + self.opener, closer=self.closer + after)
        return replace(described, lead=before + self.lead, trail=self.trail + after)

    def write(self, calls: Sequence[SampleCall]) -> str:
        """The calls in this syntax, without the fence, which `complete` adds."""
        written = [self.lead + self.example_call.write(call) + self.trail for call in calls]
        return self.opener + (self.separator or "\n").join(written) + self.closer

    def complete(self, syntax: CallSyntax) -> CallSyntax:
        """Adds what the prompt describes and the written calls don't show."""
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


def find_described_syntaxes(renderer: SampleRenderer) -> list[DescribedSyntax]:
    """The ways to read what the prompt describes. They differ only in how a second call follows the first."""
    prompt = _Prompt(renderer)
    examples = list(_find_examples(prompt.text, prompt.is_markup))
    found = [list(map(prompt.in_section, ways)) for ways in examples if ways and ways[0].is_marked]
    if not found and all(examples):
        found = [[described] for described in prompt.instructed([ways[0] for ways in examples])]
    if len({squeezed(ways[0].write([FIRST])) for ways in found}) != 1:
        return []
    has_empty_list = bool(_NO_CALL.search(prompt.text))
    ways = max(found, key=lambda ways: bool(ways[0].separator))
    id_keys = tuple(sorted(set(re.findall(rf"""["']({ID_KEY.pattern})["']""", prompt.text)) - {"id"}))
    return [
        replace(each, has_empty_list=has_empty_list and each.opener.endswith("["), id_keys=id_keys)
        for each in ways
    ]


class _Sentence(NamedTuple):
    text: str
    # The text without any marker.
    words: str
    # Those of its markers that may be for calls.
    markers: list[str]


class _Prompt:
    """A prompt with tools, cut into sentences."""

    def __init__(self, renderer: SampleRenderer) -> None:
        self.text = renderer.prompt_with_tools()
        of_turns = _markers_of_turns(renderer)
        before_tools, _, after_tools = self.text.partition(FIRST.name)
        around_tools = [*markers(before_tools)[-1:], *markers(after_tools)[:1]]
        is_listed_in_pair = len(around_tools) == 2 and are_pair(*around_tools)
        self._foreign = of_turns | set(around_tools if is_listed_in_pair else ())
        texts = re.split("|".join([_SENTENCE_END, *map(re.escape, of_turns)]), self.text)
        self._sentences = [self._sentence(text.strip()) for text in texts if text.strip()]

    def is_markup(self, text: str) -> bool:
        return is_marker(text) and text not in self._foreign and not _OTHER_MARKER.search(text)

    def instructed(self, examples: list[DescribedSyntax]) -> list[DescribedSyntax]:
        """Examples that have no markers, within those that a sentence asks for. A sentence may do alone."""
        readings = []
        for at, sentence in enumerate(self._sentences):
            if not _is_of_calls(sentence):
                continue
            if around := _asked_for(sentence, self._sentences[at + 1 : at + _NEARBY]):
                readings += [
                    _as_instructed(each, *around, sentence) for each in examples or _from_words(sentence)
                ]
            elif not all(any(marker in each.filled for each in readings) for marker in sentence.markers):
                return []
        return readings or examples

    def in_section(self, described: DescribedSyntax) -> DescribedSyntax:
        """An example of one call, within a pair of markers that only a sentence puts around them all."""
        if described.opener:
            return described
        named = [
            marker for each in self._sentences for marker in each.markers if marker not in described.source
        ]
        for sentence in filter(_is_of_calls, self._sentences):
            if not (_COMES_FIRST.search(sentence.words) or _AROUND.search(sentence.words)):
                continue
            for opener, closer in pairwise(dict.fromkeys(named)):
                if opener in sentence.markers and are_pair(opener, closer):
                    repeating = replace(described, separator=described.separator or "\n")
                    return _as_instructed(repeating, f"{opener}\n", f"\n{closer}", sentence)
        return described

    def _sentence(self, text: str) -> _Sentence:
        return _Sentence(
            text, MARKER.sub("", text), list(dict.fromkeys(filter(self.is_markup, markers(text))))
        )


def _markers_of_turns(renderer: SampleRenderer) -> set[str]:
    """Those that begin a prompt, and those between one turn's text and the next."""
    beginning = takewhile(is_marker, (piece[0] for piece in pieces(renderer.prompt_with_tools())))
    answer = SampleReply(content=ANSWER)
    header = markers(renderer.turn(answer).partition(ANSWER)[0])[-2:]
    endings = "".join(
        turn.partition(ANSWER)[2] for turn in (renderer.turn(answer), renderer.earlier_turn(answer))
    )
    return {*beginning, *header, *markers(endings)}


def _is_of_calls(sentence: _Sentence) -> bool:
    return bool(_OF_CALLS.search(sentence.words)) and not _OF_OTHER_THINGS.search(sentence.words)


def _asked_for(sentence: _Sentence, following: list[_Sentence]) -> tuple[str, str] | None:
    """What a sentence says to write before and after calls."""
    prefix = _FOLLOWED_BY.search(sentence.text)
    match sentence.markers:
        case [opener, closer] if are_pair(opener, closer):
            return f"{opener}\n", f"\n{closer}"
        case [opener] if closer_of(opener) and _AROUND.search(sentence.words):
            return f"{opener}\n", f"\n{closer_of(opener)}"
        case [opener] if prefix or _COMES_FIRST.search(sentence.words):
            later = [marker for each in following for marker in each.markers]
            return opener, "".join(marker for marker in later[:1] if are_pair(opener, marker))
        case [] if prefix and prefix["quoted"]:
            return prefix["quoted"] + "\n", ""
    return None


def _from_words(sentence: _Sentence) -> list[DescribedSyntax]:
    """The syntax that a sentence names without an example. JSON is the only one that words can name."""
    is_list = re.search(r"(?i)\b(?:list|array)\b|列表", sentence.words)
    has_members = re.search(r"(?i)name.*(?:argument|parameter)|名.*参数", sentence.words)
    if "json" not in sentence.words.lower() or not (is_list or has_members):
        return []
    example_call = described_envelope(re.findall(r"""["'`](\w+)["'`]""", sentence.words))
    if is_list:
        return [
            DescribedSyntax(example_call, f"[{example_call.filled}]", opener="[", separator=", ", closer="]")
        ]
    return [DescribedSyntax(example_call, example_call.filled)]


def _as_instructed(
    described: DescribedSyntax, before: str, after: str, sentence: _Sentence
) -> DescribedSyntax:
    source = f"{sentence.text}\n{described.source}".strip()
    return replace(described.within(before, after), source=source, filled=before + described.filled + after)


class _Piece(NamedTuple):
    """Markup beside an example, and the whitespace between the two."""

    text: str = ""
    gap: str = ""


def _find_examples(prompt: str, is_markup: Callable[[str], bool]) -> Iterator[list[DescribedSyntax]]:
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
    """An example of a call, grown over all the markup around it."""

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
        """The markup just before the example. A blank line sets an example apart from its neighbours."""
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
        if after.text == _FENCE and inside.count(_FENCE) % 2:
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
        if before.text.startswith(_FENCE) and after.text == _FENCE:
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
        if before.text.removeprefix(_FENCE).lower() not in _LANGUAGES:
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
        """Grow the example by these pieces. `written` leaves out whitespace that is only its layout."""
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


def _fenced(syntax: CallSyntax, fence: str) -> CallSyntax:
    """The syntax in an optional fence. Any answer may hold a code block, so a fence marks no call."""
    opener, closer = syntax.section_opener, syntax.section_closer
    language = "json" if isinstance(syntax.arguments, Json) else "python"
    others = [f"{each}\n{opener}" for each in (_FENCE, _FENCE + language) if each != fence]
    also = {"section_opener": (*others, opener), "section_closer": (closer,)}
    return replace(
        syntax,
        section_opener=f"{fence}\n{opener}",
        section_closer=f"{closer}\n{_FENCE}",
        announcers=(),
        also={field: tuple(filter(None, texts)) for field, texts in also.items()},
    )
