"""Finds what a prompt teaches about calls, for a template that writes no past ones.

A prompt shows an example, says in words what to write, or does some of each. The lesson that it gives then
writes the calls that the template doesn't, and the rest of the derivation runs as for any template. A prompt
whose examples disagree, or that names markers to no clear end, gives no lesson.
"""

import re
from dataclasses import replace
from itertools import pairwise, takewhile
from typing import NamedTuple

from parsers.derivation.example_calls import ID_KEY, described_envelope
from parsers.derivation.example_markup import DescribedSyntax, find_examples
from parsers.derivation.input_format import ANSWER
from parsers.derivation.pieces import MARKER, are_pair, closer_of, is_marker, markers, pieces, squeezed
from parsers.derivation.sample_conversations import FIRST, SampleRenderer, SampleReply

# Markers that set a part of the prompt apart, or stand around something other than calls.
_OTHER_MARKER = re.compile(
    r"(?i)\A(?!.*call).*\s|example|format|instruction|important|result|response|think|thought"
)
_SENTENCE_END = r"(?<=[.!])\s|[。\n]"
_OF_CALLS = re.compile(r"(?i)call|invoke|\b(?:tool|function|action)s?\b|调用")
_OF_OTHER_THINGS = re.compile(
    r"(?i)signature|result|returned|receive|will be|\bplan|reasoning|\bnever\b|\bnot\b|n't|结果"
)
_PREFIX = re.compile(r"""(?i)(?:['"`](?P<quoted>[^'"`\s]+)['"`]|\S),? (?:followed by|and then)""")
_COMES_FIRST = re.compile(r"(?i)\b(?:start|begin|prefix|first)")
_AROUND = re.compile(r"(?i)\b(?:tags|wrap|enclose)|标签")
_NO_CALL = re.compile(r"""(?i)empty (?:json )?(?:list|array)|['"`]\[\]['"`]|空列表""")
# How many sentences may part the mention of an opener from that of its closer.
_NEARBY = 6


class _Sentence(NamedTuple):
    text: str
    # The text without any marker.
    words: str
    # Those of its markers that may be for calls.
    markers: list[str]


def find_described_syntaxes(renderer: SampleRenderer) -> list[DescribedSyntax]:
    """The ways to read what the prompt teaches. They differ only in how a second call follows the first."""
    prompt = _Prompt(renderer)
    examples = list(find_examples(prompt.text, prompt.is_markup))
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


class _Prompt:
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
                readings += [_told(each, *around, sentence) for each in examples or _from_words(sentence)]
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
                    return _told(repeating, f"{opener}\n", f"\n{closer}", sentence)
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
    prefix = _PREFIX.search(sentence.text)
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
    """JSON is the only notation that words can name."""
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


def _told(described: DescribedSyntax, before: str, after: str, sentence: _Sentence) -> DescribedSyntax:
    source = f"{sentence.text}\n{described.source}".strip()
    return replace(described.within(before, after), source=source, filled=before + described.filled + after)
