"""Runs a table over text that arrives in pieces. Only a marker that is still undecided is read twice."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from parsers.arguments.elements import ElementReader
from parsers.arguments.members import ObjectReader
from parsers.engine.call import Call
from parsers.engine.channels import Channels, unless_newline_last
from parsers.engine.lexer import Lexer, Shortcuts
from parsers.engine.markers import MORE
from parsers.engine.program import Program
from parsers.engine.scanner import HIDDEN
from parsers.engine.table import Do, If, Rule, Text
from parsers.events import Event, Kind

_GAP = re.compile(f"[ \t\r\n{HIDDEN}]+")


@dataclass(slots=True)
class _Trial:
    """What is needed to read a call as text after all, kept until it has shown that it is one."""

    state: Lexer
    start: int
    tape: list[str]
    needs: If | None


class _NotACall(Exception):
    def __init__(self, offset: int) -> None:
        self.offset = offset


class Machine:
    def __init__(self, program: Program, state: str, channels: Channels, tools: Mapping[str, Any]) -> None:
        self._program = program
        self._tools = tools
        self._channels = channels
        self.state = program.states[state]
        self._text = ""  # Between feeds, the start of a marker that is still undecided.
        self._base = 0  # The offset of `_text` in the raw output.
        self._gap: list[str] = []
        self._gap_start = 0
        self._call: Call | None = None
        self._trial: _Trial | None = None
        self._no_calls_before = 0
        self._called = False
        self.mended_calls = 0
        # The spans of reasoning read so far, framing included. The parser takes them away.
        self.reasoned: list[tuple[int, int]] = []

    @property
    def undecided(self) -> int:
        """The offset from which text may yet turn out to be reasoning."""
        return self._trial.start if self._trial else self._base

    @property
    def settled(self) -> int:
        if newlines := self._channels.newlines:
            return newlines[0].start
        return self._gap_start if self._gap and not self._trial else self.undecided

    @property
    def reading_state(self) -> str:
        """The state, leaving aside a call that may yet be text."""
        return (self._trial.state if self._trial else self.state).name

    def shortcuts(self) -> tuple[Shortcuts, Kind] | None:
        """The tokens that can become events without passing through here, if nothing is held."""
        state, channels = self.state, self._channels
        if self._text or self._trial:
            return None
        if state.text is Text.CONTENT and not channels.trims_content:
            return state.shortcuts(str), Kind.CONTENT
        if state.text is Text.REASONING and not channels.trims_reasoning and not channels.newlines:
            return state.shortcuts(unless_newline_last), Kind.REASONING
        if self._call and (reader := self._call.reader) and (shortcut := reader.shortcut):
            return state.shortcuts(shortcut, reader.quoted), Kind.ARGUMENTS
        return None

    def feed(self, text: str, start: int) -> None:
        if self._trial:
            self._trial.tape.append(text)
        elif self._call and not self._text and not self._gap:
            self._call.cursor = start  # Shortcuts may have passed it.
        self._base = start - len(self._text)
        self._text += text
        self._run(MORE)
        self._flush(self._gap_start if self._gap else self._base)

    def finish(self, end: int, truncated: bool) -> None:
        self.feed("", end)
        self._run("", truncated)
        while self._trial:
            self._rewind(end)
            self._run("", truncated)
        self._channels.end_reasoning()
        if self._call and truncated:
            self._call.cut()
            self._flush(end)
        elif self._call:
            self._call.mended |= not self._program.closer_is_optional
            self._end_call(end)
        elif not self._called:
            self._release_gap()
        self._gap.clear()

    def _run(self, more: str, truncated: bool = False) -> None:
        while True:
            try:
                at = self._read(self._text + more, len(self._text), truncated)
            except _NotACall as verdict:
                self._rewind(verdict.offset)
            else:
                self._text = self._text[at:]
                self._base += at
                return

    def _read(self, text: str, end: int, truncated: bool) -> int:
        """Returns how far the text is decided."""
        at = 0
        while at < end:
            before = self.state
            if before.text is Text.GAP:
                after = self._read_gap(text, at, end, truncated)
            else:
                after = self._read_text(text, at, end)
            if after == at and self.state is before:
                break
            at = after
        return at

    def _read_gap(self, text: str, at: int, end: int, truncated: bool) -> int:
        if space := _GAP.match(text, at):
            if not self._gap:
                self._gap_start = self._base + at
            self._gap.append(space[0])
            return space.end()
        if found := self._match(text, at):
            return at if found[1].end() > end else self._follow(*found)
        if truncated and self._call and not self._trial:
            return end  # The limit fell inside the call's own markup.
        self._otherwise(self._gap_start if self._gap else self._base + at)
        return at

    def _read_text(self, text: str, at: int, end: int) -> int:
        """Pass on the text up to the next place where a marker may begin, or decide on that place."""
        start = self.state.next_start(text, at, end)
        if start and start.start() == at:
            reader = self._call and self._call.reader
            if not (reader and reader.quoted) and (found := self._match(text, at)):
                return at if found[1].end() > end else self._follow(*found)
            start = self.state.next_start(text, at + 1, end)
        return at + self._write(text[at : start.start() if start else end], self._base + at)

    def _write(self, text: str, start: int) -> int:
        kind = self.state.text
        if kind is Text.REASONING:
            self.reasoned.append((start, start + len(text)))
        for offset, run in ((0, text),) if text.isascii() else self._program.scanner.visible(text):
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

    def _release_gap(self) -> None:
        if self._gap:
            self._write("".join(self._gap), self._gap_start)
            self._gap.clear()

    def _match(self, text: str, at: int) -> tuple[Rule, re.Match[str]] | None:
        for rule, found in self.state.matches(text, at):
            if Do.BEGIN_CALL in rule.do and self._base + at < self._no_calls_before:
                continue
            if rule.only is None or found.end() > len(self._text) or self._holds(rule.only, found):
                return rule, found
        return None

    def _holds(self, condition: If, found: re.Match[str]) -> bool:
        fields = found.groupdict()
        if condition in (If.DECLARED, If.CLOSED):
            return "name" not in fields or fields["name"] in self._tools
        assert self._call
        if condition is If.UNNAMED:
            return self._call.name is None
        if condition is If.MISSING_KEY:
            return self._call.lacks(fields["key"])
        return not self._call.schema.declares(fields["key"])

    def _otherwise(self, offset: int) -> None:
        rule = self.state.otherwise
        assert rule
        if self._trial and Do.END_CALL in rule.do:
            raise _NotACall(offset)
        self._act(rule, None, offset, offset)
        self.state = self._program.states[rule.to]
        if self.state.text is not Text.GAP:
            self._release_gap()

    def _follow(self, rule: Rule, found: re.Match[str]) -> int:
        if Do.BEGIN_CALL in rule.do:
            self._begin_call(rule, found)
        elif self.state.text is Text.REASONING and rule.to != self.state.name:
            self._channels.end_reasoning()
        self._gap.clear()
        self._act(rule, found, self._base + found.start(), self._base + found.end())
        self.state = self._program.states[rule.to]
        return found.end()

    def _begin_call(self, rule: Rule, found: re.Match[str]) -> None:
        assert self._program.syntax
        start = self._gap_start if self._gap else self._base + found.start()
        self._trial = _Trial(self.state, start, [*self._gap, self._text[found.start() :]], rule.only)
        self._call = Call(self._program.syntax, self._tools, self._base + found.start("body"))

    def _act(self, rule: Rule, found: re.Match[str] | None, start: int, end: int) -> None:
        if not (call := self._call):
            return
        call.mended |= rule.mends
        fields = found.groupdict() if found else {}
        for action in rule.do:
            match action, call.reader:
                case Do.NAME_CALL, _:
                    self._name_call(call, fields, end)
                case Do.SET_ID, _:
                    call.id = fields["id"]
                case Do.READ_ARGUMENTS, _:
                    call.read_arguments()
                case Do.READ_JSON_VALUE, _:
                    call.read_json_value(self._unmask(fields["key"]))
                case Do.READ_BARE_VALUE, _:
                    call.read_bare_value(fields["key"], fields.get("type"))
                case Do.END_VALUE, _:
                    call.end_value()
                case Do.TOGGLE_STRING, ObjectReader() as reader:
                    reader.toggle_string()
                case Do.OPEN_ELEMENT, ElementReader() as reader if found:
                    reader.open_element(fields["key"], self._unmask(found[0]))
                case Do.CLOSE_ELEMENT, ElementReader() as reader if found:
                    reader.close_element(fields["key"], self._unmask(found[0]))
                case Do.END_ARGUMENTS, _:
                    call.end_arguments()
                case Do.END_CALL, _:
                    self._end_call(start)

    def _unmask(self, text: str) -> str:
        return "".join(run for _, run in self._program.scanner.visible(text))

    def _name_call(self, call: Call, fields: Mapping[str, str], end: int) -> None:
        assert self._trial
        call.name = fields["name"].strip()
        call.id = fields.get("id") or call.id
        if not call.name or (self._trial.needs and call.name not in self._tools):
            raise _NotACall(end)
        if self._trial.needs is not If.CLOSED:
            self._announce(call, end)

    def _announce(self, call: Call, end: int) -> None:
        if call.name is None:
            raise _NotACall(end)
        channels = self._channels
        channels.end_reasoning()
        channels.trims_content |= not channels.has_content
        channels.events.append(Event(Kind.CALL, call.name, call.cursor, end, call.id))
        call.cursor = end
        self._trial = None
        self._called = True

    def _end_call(self, end: int) -> None:
        assert self._call
        if self._trial:
            self._announce(self._call, end)
        self._call.end_arguments()
        self._flush(end)
        self.mended_calls += self._call.mended
        self._call = None

    def _flush(self, end: int) -> None:
        if (call := self._call) and not self._trial:
            text = call.take_json()
            if text or end > call.cursor:
                self._channels.events.append(Event(Kind.ARGUMENTS, text, call.cursor, end))
                call.cursor = end

    def _rewind(self, offset: int) -> None:
        """Read the trial's text again. No call begins in it, so none of it is read a third time."""
        trial = self._trial
        assert trial
        self.state, self._base, self._text = trial.state, trial.start, "".join(trial.tape)
        self._no_calls_before = max(offset, trial.start + 1)
        self._call = self._trial = None
        self._gap.clear()
