"""Tentative calls, and the conditions of rules.

A marker has a bounded length, but what shows that a call is one may not. In `<tool_call>{"arguments": {...},
"name": "tide"}` the name follows arguments of any size, and a call that lacks its opener counts only once its
closer has come. So the machine reads every call on trial at first. It goes through the call's states as
usual, but reports nothing and keeps the raw text on a tape. The trial ends in one of two ways:

- The call proves itself. The machine announces it, drops the tape, and streams from then on.
- It ends broken or without that proof, or names no declared tool where it had to. `NotACall` is raised, and
  the machine rewinds: it returns to the state in which the trial began, and reads the tape again as its text.

No call may begin in text that has failed a trial, except a well-formed call in text that failed as a damaged
one. So no text is read more than three times, and the work stays linear even for an output that is one false
opener after another.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from parsers.arguments.object_reader import ObjectReader
from parsers.arguments.scalars import LITERALS
from parsers.arguments.tagged_values import BareValue, ElementReader
from parsers.declared_tools import Tools
from parsers.machine.current_call import Call
from parsers.machine.lexer import Lexer
from parsers.machine.repairs.heads_and_endings import NAMED, RAW
from parsers.machine.table import Do, If, Rule, When
from parsers.machine.table_builder import CLOSING

TRIAL_ACTIONS = frozenset(
    {Do.SKIP, Do.TRUST, Do.NOTE_NAME, Do.NAME_CALL, Do.END_HEAD, Do.PROVE_CALL, Do.FAIL_TRIAL}
)
# How many pieces of markup a damaged head may have, which bounds the text that is held for it.
_MAX_SKIPS = 32


@dataclass(slots=True)
class Trial:
    state: Lexer  # In which the call began.
    start: int  # The offset of the tape in the raw output.
    opener: int  # The offset of the call's first marker, which whitespace may come before.
    tape: list[str]
    needs: If | None  # What the call must show besides a name.
    is_repair: bool  # The call began with something other than a well-formed head.
    skips: int = 0
    head_end: int | None = None  # The offset at which the head ends, if it is well formed.

    @property
    def must_stand_alone(self) -> bool:
        return self.needs in (If.WHOLE, If.BARE_NAME)

    @property
    def may_be_raw(self) -> bool:
        """Whether raw text may follow the head. In prose that quotes a head, a space does."""
        return self.head_end is not None and self.after_head(self.head_end + 1) != " "

    def after_head(self, end: int) -> str:
        """The raw output from the end of a well-formed head to the offset `end`."""
        assert self.head_end is not None
        return "".join(self.tape)[self.head_end - self.start : end - self.start]

    def passes_at_end(self, state: Lexer, *, truncated: bool) -> bool:
        """Whether it is a call if the output ends in this state."""
        if self.must_stand_alone:
            return state.name == CLOSING and not truncated
        return (state.name == NAMED or (state.name == RAW and truncated)) and not self.is_repair

    def act(self, action: Do, call: Call, found: re.Match[str] | None, end: int) -> bool:
        """Do one of `TRIAL_ACTIONS`. Returns whether the call has passed."""
        if action is Do.TRUST and self.needs is If.BARE_NAME:
            self.needs = If.DECLARED
        elif action is Do.END_HEAD:
            self.head_end = end
        elif action is Do.SKIP:
            self.skips += 1
        elif action in (Do.NAME_CALL, Do.NOTE_NAME):
            assert found
            call.set_name(found["name"], found.groupdict().get("id"))
            if not call.name or (self.needs and not call.is_declared):
                raise NotACall(end)
        if action is Do.FAIL_TRIAL or self.skips > _MAX_SKIPS:
            raise NotACall(end)
        return action in (Do.NAME_CALL, Do.PROVE_CALL) and self.needs in (None, If.DECLARED)


class FailedTrials:
    """How far the output has been found to hold no call, and no damaged one."""

    def __init__(self) -> None:
        self._no_calls_before = 0
        self._no_repairs_before = 0

    def add(self, trial: Trial, end: int) -> None:
        end = max(end, trial.opener + 1)
        self._no_repairs_before = max(end, self._no_repairs_before)
        if not trial.is_repair:
            self._no_calls_before = end

    def admit(self, rule: Rule, offset: int) -> bool:
        if rule.mends:
            return offset >= self._no_repairs_before
        return offset >= self._no_calls_before


class NotACall(Exception):
    """The call on trial is text, as far as `offset`."""

    def __init__(self, offset: int) -> None:
        self.offset = offset


_OF_A_HEAD = frozenset({If.DECLARED, If.CLOSED, If.WHOLE, If.BARE_NAME})
_LITERAL = re.compile(rf"(?:{'|'.join(LITERALS)})\s*[,}}\]]")


def holds(condition: If, fields: Mapping[str, str], call: Call | None, tools: Tools) -> bool:
    """`fields` are those that the rule's marker has captured."""
    if condition is If.BARE_NAME:
        return fields["name"] in tools
    if condition in _OF_A_HEAD:
        return "name" not in fields or tools.meant_by(fields["name"]) in tools
    assert call
    if condition is If.UNNAMED:
        return call.name is None
    if condition is If.SAME_NAME:
        return tools.meant_by(fields["name"]) == call.name
    if condition is If.OTHER_NAME:
        return tools.meant_by(fields["name"]) != call.name
    if condition is If.NO_LITERAL:
        return not _LITERAL.match(fields["text"])
    return _holds_of_key(condition, fields["key"], call)


def _holds_of_key(condition: If, key: str, call: Call) -> bool:
    if condition is If.SAME_KEY:
        return key == call.arguments.last_key
    declared = call.schema.declares(key)
    if condition is If.MISSING_KEY:
        return declared and key not in call.arguments.keys
    if condition is If.FOREIGN_KEY:
        return not declared
    return declared


def is_so(situation: When, call: Call | None, trial: Trial | None) -> bool:
    assert call
    if situation is When.ALONE:
        return trial is not None and trial.must_stand_alone
    if call.name is None:
        # The thinking budget follows a call as far as its name, and knows no repairs.
        return False
    if situation is When.REPAIRED:
        return call.slips.found
    if situation is When.GUESSED:
        return call.slips.in_structure
    if situation is When.AFTER_HEAD:
        return trial is not None and call.is_declared and trial.may_be_raw
    if situation in (When.RAW, When.NOT_RAW):
        return call.reads_raw_text == (situation is When.RAW)
    return situation is When.NAMED or _is_so_of_reader(situation, call)


def _is_so_of_reader(situation: When, call: Call) -> bool:
    match situation, call.reader:
        case When.NO_OBJECT, ObjectReader() as reader:
            return not reader.begun
        case When.IN_STRING, ObjectReader() as reader:
            return reader.literal.in_string
        case When.NO_VALUE_DUE, ObjectReader() as reader:
            return not reader.literal.awaits_value
        case When.NO_ELEMENT, ElementReader() as reader:
            return bool(reader.orphan)
        case When.TYPED, BareValue() as reader:
            return not reader.may_hold_text
        case When.VERBATIM, BareValue() as reader:
            return reader.may_hold_text and not call.slips.found
    return False
