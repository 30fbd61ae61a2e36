"""The state machine, which runs a family's table over text that arrives in pieces.

In each state, the machine looks for the markers of that state's rules. Where one matches, it drops the
marker, does the rule's actions and moves to the rule's state. All other text belongs to the state: it is
reasoning, content, or part of an argument. A state of the kind `GAP` takes only whitespace, which it holds
until it knows what follows: before a marker that whitespace is framing, and before other text it is text.

The result must not depend on how the text is cut into pieces. So the machine decides nothing that later text
could change. It waits at the start of a marker that is still undecided (see `MORE` in markers.py), and reads
a call tentatively until it has proved to be one (see tentative_call.py). A call's last event has its outcome,
which audit.py decides. Offsets count characters of the raw output.
"""

import re
from collections.abc import Mapping
from typing import Any

from parsers.machine.current_call import CurrentCall, Tools
from parsers.machine.lexer import HIDDEN, Program, Shortcuts
from parsers.machine.markers import MORE
from parsers.machine.table import CONTENT, REASONING, Do, If, Rule, Text, When
from parsers.machine.tentative_call import (
    TENTATIVE_ACTIONS,
    NotACall,
    RejectedCalls,
    TentativeCall,
    call_condition_holds,
    marker_condition_holds,
)
from parsers.parser_events import Channels, Event, Kind, Outcome, unless_newline_last

_GAP = re.compile(f"[ \t\r\n{HIDDEN}]+")


class Machine:
    """One output's place in a `Program`, and the text that it holds back. Its events go to `channels`."""

    def __init__(self, program: Program, state: str, channels: Channels, tools: Mapping[str, Any]) -> None:
        self._program = program
        self._tools = tools if isinstance(tools, Tools) else Tools(tools)
        self._channels = channels
        self.state = program.states[state]
        self._text = ""  # Between feeds, the start of a marker that is still undecided.
        self._base = 0  # The offset of `_text` in the raw output.
        self._gap: list[str] = []  # Whitespace that may be framing, or other text that a state holds.
        self._gap_start = 0
        self._block_start = 0  # The offset at which a late block's opener ends.
        self._call: CurrentCall | None = None
        self._tentative: TentativeCall | None = None
        self._rejected = RejectedCalls()
        self._called = False
        self._truncated = False
        # The spans of reasoning read so far, framing included. The parser takes them away.
        self.reasoning_spans: list[tuple[int, int]] = []

    @property
    def undecided(self) -> int:
        """The offset from which text may yet turn out to be reasoning."""
        if self._tentative:
            return self._tentative.start
        if self.state.text is Text.LATE_BLOCK:
            return self._gap_start
        return self._base

    @property
    def settled(self) -> int:
        """The offset before which no later event starts."""
        if newlines := self._channels.newlines:
            return newlines[0].start
        if self._gap and not self._tentative:
            return self._gap_start
        return self.undecided

    @property
    def reading_state(self) -> str:
        """The name of the state. During a tentative call, that of the state in which the call began."""
        if self._tentative:
            return self._tentative.state.name
        return self.state.name

    @property
    def has_answered(self) -> bool:
        return self._called or self._channels.has_content

    @property
    def arguments(self) -> list[str] | None:
        """The JSON of the call that is being read. A token that takes a shortcut must be added to it."""
        return self._call.arguments.out if self._call else None

    def shortcuts(self) -> tuple[Shortcuts, Kind] | None:
        """The tokens that can become events without passing through here, if nothing is held."""
        state, channels = self.state, self._channels
        if self._text or self._tentative:
            return None
        if state.text is Text.CONTENT and not channels.trims_content:
            return state.shortcuts(str), Kind.CONTENT
        if state.text is Text.REASONING and not channels.trims_reasoning and not channels.newlines:
            return state.shortcuts(unless_newline_last), Kind.REASONING
        reader = self._call and not self._call.arguments.is_held and self._call.reader
        if reader and (shortcut := reader.shortcut):
            return state.shortcuts(shortcut, quoted=reader.quoted), Kind.ARGUMENTS
        return None

    def feed(self, text: str, start: int) -> None:
        """Read more of the lexer's text, which begins at the offset `start`."""
        if self._tentative:
            self._tentative.buffer.append(text)
        elif self._call and not self._text and not self._gap:
            self._call.cursor = start  # Shortcuts may have passed it.
            self._call.arguments.skip_shortcuts()
        self._base = start - len(self._text)
        self._text += text
        self._run(ending=MORE)
        self._flush(self._offset_with_gap(0))

    def note_truncated(self) -> None:
        """Note that a limit has cut the output. At most a broken character is still to come."""
        self._truncated = True

    def finish(self, end: int) -> None:
        """Decide all that is still held, since the output ends at the offset `end`."""
        self.feed("", end)
        self._run(ending="")
        while self._call:
            try:
                self._finish_call(self._call, end)
            except NotACall:
                self._rewind(end)
                self._run(ending="")
        if self.state.text is Text.LATE_BLOCK:
            self._end_late_block(is_reasoning=self._truncated)
        self._channels.end_reasoning()
        if not self._called:
            self._release_gap()
        self._gap.clear()

    def _finish_call(self, call: CurrentCall, end: int) -> None:
        """End the call in which the output ends."""
        if self._tentative and not self._tentative.is_call_at_end(self.state, truncated=self._truncated):
            raise NotACall(end)
        if self.state.text is Text.LEFTOVER:
            self._end_leftover(call, end, is_last=True)
        if self._call and self._truncated:
            self._conclude(call, call.cut(), end)
        elif self._call:
            call.stop()
            self._conclude(call, call.end(), end)

    def _run(self, ending: str) -> None:
        """Read as much as can be decided. `ending` is `MORE`, or nothing at the end of the output."""
        while True:
            try:
                at = self._read(self._text + ending, len(self._text))
            except NotACall as rejection:
                self._rewind(rejection.offset)
            else:
                self._text = self._text[at:]
                self._base += at
                return

    def _read(self, text: str, end: int) -> int:
        """Read `text` up to `end`, and return how far it is decided."""
        at = 0
        while at < end:
            before = self.state
            read = self._read_gap if before.text is Text.GAP else self._read_text
            after = read(text, at, end)
            if after == at and self.state is before:
                break
            at = after
        return at

    def _read_gap(self, text: str, at: int, end: int) -> int:
        """Hold whitespace, follow a marker, or else leave the state. Return where to read on."""
        if space := _GAP.match(text, at):
            self._hold(space[0], self._base + at)
            return space.end()
        if found := self._match(text, at, quoted=False):
            return self._follow(*found)
        if (
            self._truncated
            and self._call
            and (not self._tentative or self._tentative.is_call_at_end(self.state, truncated=self._truncated))
        ):
            return end  # The limit fell inside the call's own markup.
        self._otherwise(self._offset_with_gap(at))
        return at

    def _read_text(self, text: str, at: int, end: int) -> int:
        """Pass on the text up to the next place where a marker may begin, or decide on that place."""
        start = self.state.next_start(text, at, end)
        if start and start.start() == at:
            reader = self._call and self._call.reader
            if found := self._match(text, at, quoted=bool(reader and reader.quoted)):
                return self._follow(*found)
            start = self.state.next_start(text, at + 1, end)
        if start:
            end = start.start()
        return at + self._write(text[at:end], self._base + at)

    def _write(self, text: str, start: int) -> int:
        """Give the state its text, and return how much it took. That is less only where a value ends."""
        kind = self.state.text
        if kind in (Text.LEFTOVER, Text.LATE_BLOCK):
            self._hold(text, start)
            return len(text)
        if kind is Text.REASONING:
            self.reasoning_spans.append((start, start + len(text)))
        for offset, run in self._program.scanner.visible(text):
            if kind is Text.REASONING:
                self._channels.reasoning(run, start + offset)
            elif kind is not Text.VALUE:
                self._channels.content(run, start + offset)
            else:
                assert self._call and self._call.reader
                read = offset + self._call.reader.write(run)
                if self._call.reader.done:
                    self._otherwise(start + read)
                    return read
        return len(text)

    def _offset_with_gap(self, at: int) -> int:
        """The offset of this place in `_text`, or of the whitespace that is held before it."""
        if self._gap:
            return self._gap_start
        return self._base + at

    def _hold(self, text: str, start: int) -> None:
        if not self._gap:
            self._gap_start = start
        self._gap.append(text)

    def _release_gap(self) -> None:
        if self._gap:
            text, self._gap = "".join(self._gap), []
            self._write(text, self._gap_start)

    def _match(self, text: str, at: int, *, quoted: bool) -> tuple[Rule, re.Match[str]] | None:
        """The first rule that matches here, or may match once more text has come."""
        for rule, found in self.state.matches(text, at, quoted=quoted):
            if not self._applies(rule, at):
                continue
            if found.end() > len(self._text):
                # Wait only at the start of a tool's name, or every answer's first word would be late.
                if rule.only is not If.BARE_NAME or self._tools.has_name_starting_with(self._text[at:]):
                    return rule, found
            elif rule.is_repair and self._program.scanner.spells_out_a_token(found[0]):
                continue
            elif rule.only is None or marker_condition_holds(
                rule.only, found.groupdict(), self._call, self._tools
            ):
                return rule, found
        return None

    def _applies(self, rule: Rule, at: int) -> bool:
        """Whether the rule is to be tried here, whatever its marker has captured."""
        if Do.BEGIN_CALL in rule.do:
            return self._rejected.may_begin(rule, self._base + at)
        if rule.when is When.UNANSWERED:
            return not self.has_answered
        if rule.when in (When.IN_STRING, When.RAW) and self._truncated:
            return False  # The text is open because it was cut off.
        if rule.is_repair and self._truncated and self.state.text is Text.GAP and not self._tentative:
            return False  # What looks misplaced may be the start of the right marker, which was cut off.
        return rule.when is None or call_condition_holds(rule.when, self._call, self._tentative)

    def _otherwise(self, offset: int) -> None:
        """Follow the state's `otherwise` rule."""
        rule = self.state.otherwise
        assert rule
        state = self._program.states[rule.to]
        if self._tentative and (Do.END_CALL in rule.do or state.text is Text.LEFTOVER):
            raise NotACall(offset)
        self._act(rule, None, offset, offset)
        self.state = state
        if self.state.text is not Text.GAP:
            self._release_gap()

    def _follow(self, rule: Rule, found: re.Match[str]) -> int:
        """Follow a rule, and return where to read on: after its marker, or at it while it is undecided."""
        if found.end() > len(self._text):
            return found.start()
        start, end = self._base + found.start(), self._base + found.end()
        target = self._program.states[rule.to]
        if target.text is Text.LATE_BLOCK:
            self._hold(found[0], start)
            self._block_start = end
        else:
            self._leave_state(rule, found)
            self._act(rule, found, start, end)
            self._gap.clear()
        self.state = target
        return found.start() if Do.LEAVE_MARKER in rule.do else found.end()

    def _leave_state(self, rule: Rule, found: re.Match[str]) -> None:
        """Settle what the state holds, now that this rule ends it."""
        kind, start = self.state.text, self._base + found.start()
        if Do.BEGIN_CALL in rule.do:
            self._begin_call(rule, found)
        elif kind is Text.REASONING and rule.to != self.state.name:
            self._channels.end_reasoning()
        elif kind is Text.LATE_BLOCK:
            self._end_late_block(is_reasoning=True)
        elif kind is Text.LEFTOVER and self._call:
            if Do.GIVE_UP in rule.do:
                self._call.mistakes.give_up()
            self._end_leftover(self._call, start, is_last=False)
        elif self._tentative and (
            Do.LEAVE_MARKER in rule.do or self._program.states[rule.to].text is Text.LEFTOVER
        ):
            raise NotACall(start)  # It has ended without its closer.

    def _end_late_block(self, *, is_reasoning: bool) -> None:
        """Release the block as reasoning, or with its opener as content."""
        if is_reasoning:
            self._gap = ["".join(self._gap)[self._block_start - self._gap_start :]]
            self._gap_start = self._block_start
        self.state = self._program.states[REASONING if is_reasoning else CONTENT]
        self._release_gap()

    def _begin_call(self, rule: Rule, found: re.Match[str]) -> None:
        start = self._offset_with_gap(found.start())
        body_start = self._base + found.start("body")
        buffer = [*self._gap, self._text[found.start() :]]
        self._tentative = TentativeCall(
            self.state, start, self._base + found.start(), buffer, rule.only, is_repair=rule.is_repair
        )
        self._call = CurrentCall(self._program, self._tools, body_start)
        if faultless := self._program.faultless_head:
            self._call.mistakes.note(not faultless.fullmatch(found.string, found.start("body"), found.end()))

    def _act(self, rule: Rule, found: re.Match[str] | None, start: int, end: int) -> None:
        if not (call := self._call):
            return
        call.mistakes.note(rule.is_repair)
        for action in rule.do:
            if action is Do.END_CALL:
                self._conclude(call, call.end(), start)
            elif action is Do.READ_RAW:
                call.read_raw_text(
                    self._tentative.after_head(start) if self._tentative else "".join(self._gap)
                )
            elif self._tentative and action in TENTATIVE_ACTIONS:
                if self._tentative.act(action, call, found, end):
                    self._announce(call, end)
            else:
                call.act(action, rule, found)

    def _end_leftover(self, call: CurrentCall, end: int, *, is_last: bool) -> None:
        """Give the text that is held to the call, or end the call before it and make it content."""
        if call.claim("".join(self._gap), is_last=is_last, truncated=self._truncated):
            self._gap.clear()
            return
        self._conclude(call, call.end(), self._offset_with_gap(end - self._base))
        self.state = self._program.states[CONTENT]
        self._release_gap()

    def _announce(self, call: CurrentCall, end: int) -> None:
        """Report a tentative call that has proved itself, or reject it if it has no name."""
        if call.name is None:
            raise NotACall(end)
        channels = self._channels
        channels.end_reasoning()
        channels.trims_content |= not channels.has_content
        channels.events.append(Event(Kind.CALL, call.name, call.cursor, end, call.id))
        call.cursor = end
        self._tentative = None
        self._called = True

    def _conclude(self, call: CurrentCall, outcome: Outcome, end: int) -> None:
        """Report the call's last event, with its outcome."""
        if self._tentative and outcome is Outcome.BROKEN:
            raise NotACall(end)
        if self._tentative:
            self._announce(call, end)
        self._flush(end, outcome)
        self._call = None

    def _flush(self, end: int, outcome: Outcome | None = None) -> None:
        """Report the arguments that have been read up to `end`, unless the call is tentative."""
        if (call := self._call) and not self._tentative:
            text = call.arguments.take()
            if text or outcome or end > call.cursor:
                self._channels.events.append(Event(Kind.ARGUMENTS, text, call.cursor, end, None, outcome))
                call.cursor = end

    def _rewind(self, offset: int) -> None:
        """Take back the tentative call, so that its text is read again. See tentative_call.py."""
        tentative = self._tentative
        assert tentative
        self.state, self._base, self._text = tentative.state, tentative.start, "".join(tentative.buffer)
        self._rejected.add(tentative, offset)
        self._call = self._tentative = None
        self._gap.clear()
