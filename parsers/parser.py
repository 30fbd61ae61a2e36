"""The parser of one choice: token ids in, events out.

It begins in the state in which the prompt left the model, which `read_tail` finds from the prompt's end.
"""

import re
from codecs import utf_8_decode
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import cache
from typing import Any, NamedTuple

from parsers.family import Family, Reasoning
from parsers.machine.lexer import Shortcuts, program_for
from parsers.machine.state_machine import Machine
from parsers.machine.table import ANSWER, CONTENT, REASONING, START
from parsers.parser_events import Channels, Event, Kind, Parsed, Start, fold
from parsers.vocabulary import Vocabulary

# Text after the header of the assistant's turn is a message that the model continues. A served family has
# its template's header. For one that is used without a template, these usual ones stand in.
_USUAL_HEADER = re.compile(
    r"(?i)(?:[>\]](?:assistant|model|ai)\b(?:<\|\w+\|>(?<!<\|channel\|>)|</role>)?"
    r"|<[|｜](?:assistant|chatbot_token)[|｜]>|<assistant>|\[/INST\]|role=\"assistant\"<\|sep\|>)\n*"
)
_CONTROL = re.compile(r"<\|\w+\|>")
_NO_SHORTCUTS = Shortcuts()
_NOTHING_OFFERED = _NO_SHORTCUTS, Kind.CONTENT


class Opening(NamedTuple):
    """Where a prompt leaves the model: in its reasoning, past it, or free to choose."""

    start: Start
    # The prompt holds text of the channel that is open, so newlines that follow aren't framing.
    continued: bool


class Parser:
    """Reads one output of a model, token by token, as reasoning, content and tool calls.

    `tools` gives each tool's schema by name. Without any, the markup of calls is text. Several parsers can
    share their reading of the schemas through one `Tools`.

    `prompt_tail` is what the prompt has written of the assistant's turn. The first parser for a family
    and a vocabulary compiles their tables, and later ones cost next to nothing.

    `constrained` says that a grammar guides the output. Its markup is then whole, so what only resembles
    damaged markup is the prose or the value that the grammar took it for.
    """

    def __init__(
        self,
        family: Family,
        vocabulary: Vocabulary,
        *,
        prompt_tail: str = "",
        tools: Mapping[str, Any] | None = None,
        skip_special_tokens: bool = True,
        constrained: bool = False,
    ) -> None:
        self._program = program_for(
            family, vocabulary, calls=bool(tools), skip_special=skip_special_tokens, repairs=not constrained
        )
        self._scanner = self._program.scanner
        self._family = family
        self._tools = tools or {}
        self._opening = read_tail(prompt_tail, family.reasoning, family.header)
        self.start = self._opening.start
        self._reset()

    def _reset(self) -> None:
        """Go to the start of the output."""
        fresh = not self._opening.continued
        reasons = self._family.reasoning is not None
        answer_is_fresh = fresh or self.start is Start.OPEN
        self._channels = Channels(trims_content=reasons and answer_is_fresh, trims_reasoning=fresh)
        state = _first_state(self._opening, self._family, self._tools)
        self._machine = Machine(self._program, state, self._channels, self._tools)
        self._bytes = b""  # The start of a character that is still unfinished.
        # The spans of the tokens that may yet prove to be reasoning.
        self._uncounted: deque[tuple[int, int]] = deque()
        # What the machine offers, and what the next token may use: nothing while a character is carried over.
        self._offered, self.text_kind = _NOTHING_OFFERED
        self._shortcuts = self._offered
        self._carried = ""
        self._counts = False  # Whether a token that takes a shortcut is reasoning.
        self._arguments: list[str] | None = None  # Where such a token's text is kept, if it is a call's.
        # Characters of raw output so far. Markers and dropped special tokens count with their text.
        self.position = 0
        # No later event has a span that starts before this offset.
        self.settled = 0
        # The bytes of an unfinished character are pending.
        self.partial = False
        self.reasoning_tokens = 0

    def feed(self, token_id: int) -> Sequence[Event]:
        """Read one token, and return the events that it decides."""
        start = self.position - len(self._carried)
        text = self.feed_text(token_id)
        if text is None:
            return self._lex(token_id)
        if not text:
            return ()
        return (Event(self.text_kind, text, start, self.settled),)

    def feed_text(self, token_id: int, may_split: bool = True) -> str | None:
        """Read a token that only adds text of the `text_kind`, and return that text. It is a faster `feed`.

        Any other token gives None, and is not read. Without `may_split`, so does one whose last character is
        undecided. `Shortcuts` in machine/lexer.py explains both.
        """
        if entry := self._shortcuts[token_id]:
            text, length = entry
            self.position = self.settled = self.position + length
            if self._counts:
                self.reasoning_tokens += 1
            elif self._arguments is not None:
                self._arguments.append(text)
            return text
        if may_split and (split := self._offered.split(self._carried, token_id)):
            text, length, self._carried = split
            self.position += length
            self.settled = self.position - len(self._carried)
            self._shortcuts = _NO_SHORTCUTS if self._carried else self._offered
            if self._arguments is not None:
                self._arguments.append(text)
            return text
        return None

    def finish(self, truncated: bool) -> Sequence[Event]:
        """End the output, and return the events of all that was held back.

        `truncated` says that a limit ended it, so that a call which is still open is cut and not repaired.
        """
        self._hand_over_carried()
        if truncated:  # First, since half a character may be part of a marker.
            self._machine.note_truncated()
        self._advance(self._bytes.decode(errors="replace"))
        self._machine.finish(self.position)
        self._bytes = b""
        events = self._collect()
        self.settled = self.position
        return events

    def parse_delta(self, token_ids: Iterable[int]) -> Parsed:
        """Read more tokens, and return what they add. Text that may begin a marker waits for later ones."""
        return fold(event for token_id in token_ids for event in self.feed(token_id))

    def parse(self, token_ids: Iterable[int], truncated: bool = False) -> Parsed:
        """Read the output's last tokens, or all of them, and end it. `truncated` is as for `finish`."""
        events = [event for token_id in token_ids for event in self.feed(token_id)]
        return fold([*events, *self.finish(truncated)])

    def is_reasoning_end(self, token_ids: Iterable[int]) -> bool:
        """Whether an output that begins with these tokens is past its reasoning. Changes nothing."""
        parser = copy(self)
        parser._reset()
        parser.parse_delta(token_ids)
        return parser._machine.reading_state not in (START, REASONING)

    def _hand_over_carried(self) -> None:
        """Give the machine the character that a shortcut left undecided."""
        carried, self._carried = self._carried, ""
        self.position -= len(carried)
        self._advance(carried)

    def _lex(self, token_id: int) -> Sequence[Event]:
        """Read a token that has no shortcut, by way of the machine."""
        if self._carried:
            self._hand_over_carried()
        sentinel_text = self._scanner.sentinel_texts.get(token_id)
        if sentinel_text is None:
            data = self._bytes + self._scanner.piece(token_id)
            text, used = utf_8_decode(data, "replace", False)
            self._bytes = data[used:]
        else:
            self._advance(self._bytes.decode(errors="replace"))
            text, self._bytes = sentinel_text, b""
        if self.start is not Start.CLOSED or not self._machine.has_answered:
            # A token reaches into a character that it only begins, and one with no text into the next.
            length = len(text)
            if self._bytes or not text:
                length += 1
            self._uncounted.append((self.position, self.position + length))
        self._advance(text)
        return self._collect()

    def _advance(self, text: str) -> None:
        if text:
            self._machine.feed(text, self.position)
            self.position += len(text)
            self.settled = self._machine.settled

    def _collect(self) -> Sequence[Event]:
        """Take the machine's new events, and note the shortcuts that it offers to the next token."""
        if self._uncounted:
            self._count_reasoning()
        self.partial = bool(self._bytes)
        if self._bytes or self._uncounted:
            self._offered, self.text_kind = _NOTHING_OFFERED
        else:
            self._offered, self.text_kind = self._machine.shortcuts() or _NOTHING_OFFERED
        self._shortcuts = self._offered
        self._counts = self.text_kind is Kind.REASONING
        self._arguments = self._machine.arguments
        events, self._channels.events = self._channels.events, []
        return events

    def _count_reasoning(self) -> None:
        """Count the tokens that have proved to be reasoning: those with any text inside the block."""
        tokens, machine = self._uncounted, self._machine
        for start, end in machine.reasoning_spans:
            while tokens and tokens[0][0] < end:
                _, token_end = tokens.popleft()
                if token_end > start:
                    self.reasoning_tokens += 1
        machine.reasoning_spans.clear()
        undecided = machine.undecided
        while tokens and tokens[0][1] <= undecided:
            tokens.popleft()


def _first_state(opening: Opening, family: Family, tools: Mapping[str, Any]) -> str:
    if opening.start is Start.OPEN:
        return REASONING
    if opening.start is Start.UNDECIDED:
        return START
    if not opening.continued and (family.reasoning or tools):
        return ANSWER
    return CONTENT


def read_tail(tail: str, reasoning: Reasoning | None, header: str = "") -> Opening:
    """Where a prompt that ends in `tail` leaves the model. `header` begins the assistant's turn."""
    found = _header_pattern(header).search(tail)
    turn = tail[found.end() :] if found else tail
    has_text = bool(found and turn.strip())
    if reasoning is None:
        return Opening(Start.CLOSED, continued=has_text)
    openers = reasoning.openers
    for closer in (reasoning.closer, *reasoning.answer_openers):
        before, closed, answer = turn.partition(closer)
        if not closed:
            continue
        # After the text of an answer, a closer is text too.
        if found and closer == reasoning.closer and _is_answer(before, openers):
            return Opening(Start.CLOSED, continued=True)
        return _read_answer(answer, openers, reasoning.closer)
    for opener in openers:
        before, opened, thought = turn.partition(opener)
        # After the text of an answer, an opener is text too.
        if opened and not (found and _CONTROL.sub("", before).strip()):
            return Opening(Start.OPEN, continued=bool(thought.strip()))
    if has_text:
        return Opening(Start.CLOSED, continued=True)
    return Opening(Start.UNDECIDED, continued=False)


def last_turn(prompt: str, reasoning: Reasoning, header: str = "") -> str:
    """The tail of a prompt whose messages are not known: from its last header, or else its last marker."""
    start = max((found.start() for found in _header_pattern(header).finditer(prompt)), default=None)
    if start is not None:
        return prompt[start:]
    end = prompt.rstrip()
    return next((marker for marker in (reasoning.closer, *reasoning.openers) if end.endswith(marker)), "")


def _is_answer(text: str, openers: list[str]) -> bool:
    return bool(text.strip()) and not any(opener in text for opener in openers)


def _read_answer(answer: str, openers: list[str], closer: str) -> Opening:
    """Where a prompt leaves the model, given its text after the first closer.

    A block that opens the answer is reasoning, also where an empty one stands before it.
    """
    opener = "|".join(map(re.escape, openers))
    blocks = re.match(rf"(?s)(?:\s*(?:{opener}).*?{re.escape(closer)})*+(?P<open>\s*(?:{opener}))?", answer)
    assert blocks
    start = Start.OPEN if blocks["open"] else Start.CLOSED
    return Opening(start, continued=bool(answer[blocks.end() :].strip()))


@cache
def _header_pattern(header: str) -> re.Pattern[str]:
    if not header:
        return _USUAL_HEADER
    return re.compile(r"\s*".join(map(re.escape, header.split())))
