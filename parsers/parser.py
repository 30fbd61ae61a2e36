"""One choice's parser: token ids in, events out."""

from codecs import utf_8_decode
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from parsers.engine.channels import Channels
from parsers.engine.lexer import Shortcuts
from parsers.engine.machine import Machine
from parsers.engine.program import program_for
from parsers.engine.table import ANSWER, CONTENT, REASONING, START
from parsers.events import Event, Kind, Parsed, Start, fold
from parsers.family import Family
from parsers.prompt_tail import Opening, read_tail
from parsers.vocabulary import Vocabulary


class _NoShortcuts(Shortcuts):
    def __missing__(self, token: int) -> None:
        return None


_NONE: tuple[Shortcuts, Kind] = _NoShortcuts(), Kind.CONTENT


class Parser:
    """`tools` gives each tool's schema by name; without any, the markup of calls is text.

    `prompt_tail` is what the prompt has written of the assistant's turn. The first parser for a family
    and a vocabulary compiles their tables, and later ones cost next to nothing.
    """

    def __init__(
        self,
        family: Family,
        vocabulary: Vocabulary,
        *,
        prompt_tail: str = "",
        tools: Mapping[str, Any] | None = None,
        skip_special_tokens: bool = True,
    ) -> None:
        opening = read_tail(prompt_tail, family.reasoning)
        program = program_for(family, vocabulary, bool(tools), skip_special_tokens)
        fresh = not opening.continued
        reasons = family.reasoning is not None
        self._channels = Channels(reasons and (fresh or opening.start is Start.OPEN), fresh)
        self._machine = Machine(program, _first_state(opening, reasons, tools), self._channels, tools or {})
        self._scanner = program.scanner
        self._origin = family, vocabulary, prompt_tail, tools, skip_special_tokens
        self._bytes = b""
        # The spans of the tokens that may yet prove to be reasoning.
        self._uncounted: deque[tuple[int, int]] = deque()
        self._shortcuts, self._kind = _NONE
        self._counts = False
        self.start = opening.start
        # Characters of raw output so far. Markers and dropped special tokens count with their text.
        self.position = 0
        # No later event has a span that starts before this offset.
        self.settled = 0
        # The bytes of an unfinished character are pending.
        self.partial = False
        self.reasoning_tokens = 0

    @property
    def mended_calls(self) -> int:
        """How many finished calls were malformed as the model wrote them."""
        return self._machine.mended_calls

    @property
    def reasoning_ended(self) -> bool:
        """Whether the model has left its reasoning, or gone without."""
        return self._machine.reading_state not in (START, REASONING)

    def feed(self, token_id: int) -> Sequence[Event]:
        entry = self._shortcuts[token_id]
        if entry is None:
            return self._lex(token_id)
        text, length = entry
        start = self.position
        self.position = self.settled = end = start + length
        if self._counts:
            self.reasoning_tokens += 1
        return (Event(self._kind, text, start, end),)

    def finish(self, truncated: bool) -> Sequence[Event]:
        """`truncated`: a limit cut the output, so a call that is still open is not closed up."""
        self._advance(self._bytes.decode(errors="replace"))
        self._machine.finish(self.position, truncated)
        self._bytes = b""
        events = self._collect()
        self.settled = self.position
        return events

    def parse_delta(self, token_ids: Iterable[int]) -> Parsed:
        """What these tokens add."""
        return fold(event for token_id in token_ids for event in self.feed(token_id))

    def parse(self, token_ids: Iterable[int], truncated: bool = False) -> Parsed:
        """Read the output to its end."""
        events = [event for token_id in token_ids for event in self.feed(token_id)]
        return fold([*events, *self.finish(truncated)])

    def is_reasoning_end(self, token_ids: Iterable[int]) -> bool:
        """Whether an output that begins with these tokens is past its reasoning. Changes nothing."""
        family, vocabulary, tail, tools, skip = self._origin
        parser = Parser(family, vocabulary, prompt_tail=tail, tools=tools, skip_special_tokens=skip)
        parser.parse_delta(token_ids)
        return parser.reasoning_ended

    def _lex(self, token_id: int) -> Sequence[Event]:
        mask = self._scanner.masks.get(token_id)
        if mask is None:
            data = self._bytes + self._scanner.piece(token_id)
            text, used = utf_8_decode(data, "replace", False)
            self._bytes = data[used:]
        else:
            self._advance(self._bytes.decode(errors="replace"))
            text, self._bytes = mask, b""
        if self.start is not Start.CLOSED:
            self._uncounted.append((self.position, self.position + (len(text) + bool(self._bytes) or 1)))
        self._advance(text)
        return self._collect()

    def _advance(self, text: str) -> None:
        if text:
            self._machine.feed(text, self.position)
            self.position += len(text)
            self.settled = self._machine.settled

    def _collect(self) -> Sequence[Event]:
        if self._uncounted:
            self._count_reasoning()
        self.partial = bool(self._bytes)
        shortcuts = None if self._bytes or self._uncounted else self._machine.shortcuts()
        self._shortcuts, self._kind = shortcuts or _NONE
        self._counts = self._kind is Kind.REASONING
        events, self._channels.events = self._channels.events, []
        return events

    def _count_reasoning(self) -> None:
        """A token counts if any of its text lies inside the block."""
        tokens, machine = self._uncounted, self._machine
        for start, end in machine.reasoned:
            while tokens and tokens[0][0] < end:
                self.reasoning_tokens += tokens.popleft()[1] > start
        machine.reasoned.clear()
        undecided = machine.undecided
        while tokens and tokens[0][1] <= undecided:
            tokens.popleft()


def _first_state(opening: Opening, reasons: bool, tools: Mapping[str, Any] | None) -> str:
    if opening.start is not Start.CLOSED:
        return REASONING if opening.start is Start.OPEN else START
    return ANSWER if not opening.continued and (reasons or tools) else CONTENT
