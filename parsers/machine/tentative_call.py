"""Tentative calls, which the machine can take back as text, and the conditions of rules.

A marker has a bounded length, but what shows that a call is one may not. In `<tool_call>{"arguments": {...},
"name": "tide"}` the name follows arguments of any size, and a call that lacks its opener counts only once its
closer has come. So every call is tentative at first. The machine goes through the call's states as usual, but
reports nothing and keeps the raw text in a buffer. That ends in one of two ways:

- The call proves itself. The machine announces it, drops the buffer, and streams from then on.
- The call is rejected: it ends broken or without that proof, or names no declared tool where it had to.
  `NotACall` is raised, and the machine rewinds. It returns to the state in which the call began, and reads
  the buffer again as that state's text.

No call may begin in text that was rejected, except a well-formed call in text that was rejected as a damaged
one. So no text is read more than three times, and the work stays linear even for an output that is one false
opener after another.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from parsers.arguments.object_reader import ObjectReader
from parsers.arguments.scalars import LITERALS
from parsers.arguments.tagged_values import BareValueReader, ElementReader
from parsers.machine.current_call import CurrentCall, Tools
from parsers.machine.lexer import Lexer
from parsers.machine.repairs.heads_and_endings import AFTER_NAME, RAW_TEXT
from parsers.machine.table import Do, If, Rule, When
from parsers.machine.table_builder import CLOSING

TENTATIVE_ACTIONS = frozenset(
    {Do.SKIP, Do.TRUST, Do.NOTE_NAME, Do.NAME_CALL, Do.END_HEAD, Do.PROVE_CALL, Do.REJECT_CALL}
)
# How many pieces of markup a damaged head may have, which bounds the text that is held for it.
_MAX_SKIPS = 32
_HEAD_CONDITIONS = frozenset({If.DECLARED, If.CLOSED, If.WHOLE, If.BARE_NAME})
_LITERAL = re.compile(rf"(?:{'|'.join(LITERALS)})\s*[,}}\]]")


@dataclass(slots=True)
class TentativeCall:
    """What the machine keeps of a call that has yet to prove itself: how to judge it, and how to rewind."""

    state: Lexer  # In which the call began.
    start: int  # The offset of the buffer in the raw output.
    opener: int  # The offset of the call's first marker, which whitespace may come before.
    buffer: list[str]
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
        return "".join(self.buffer)[self.head_end - self.start : end - self.start]

    def is_call_at_end(self, state: Lexer, *, truncated: bool) -> bool:
        """Whether it is a call if the output ends in this state."""
        if self.must_stand_alone:
            return state.name == CLOSING and not truncated
        return (state.name == AFTER_NAME or (state.name == RAW_TEXT and truncated)) and not self.is_repair

    def act(self, action: Do, call: CurrentCall, found: re.Match[str] | None, end: int) -> bool:
        """Do one of `TENTATIVE_ACTIONS`, and return whether it proves the call. May raise `NotACall`."""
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
        if action is Do.REJECT_CALL or self.skips > _MAX_SKIPS:
            raise NotACall(end)
        return action in (Do.NAME_CALL, Do.PROVE_CALL) and self.needs in (None, If.DECLARED)


class RejectedCalls:
    """How far the output has been found to hold no call, and no damaged one."""

    def __init__(self) -> None:
        self._no_calls_before = 0
        self._no_repairs_before = 0

    def add(self, tentative: TentativeCall, end: int) -> None:
        end = max(end, tentative.opener + 1)
        self._no_repairs_before = max(end, self._no_repairs_before)
        if not tentative.is_repair:
            self._no_calls_before = end

    def may_begin(self, rule: Rule, offset: int) -> bool:
        """Whether this rule may begin a call at `offset`."""
        if rule.is_repair:
            return offset >= self._no_repairs_before
        return offset >= self._no_calls_before


class NotACall(Exception):
    """The tentative call is text, as far as `offset`."""

    def __init__(self, offset: int) -> None:
        self.offset = offset


def marker_condition_holds(
    condition: If, fields: Mapping[str, str], call: CurrentCall | None, tools: Tools
) -> bool:
    """Whether a rule's `only` holds of the `fields` that its marker has captured."""
    if condition is If.BARE_NAME:
        return fields["name"] in tools
    if condition in _HEAD_CONDITIONS:
        return "name" not in fields or tools.resolve_name(fields["name"]) in tools
    assert call
    if condition is If.UNNAMED:
        return call.name is None
    if condition is If.SAME_NAME:
        return tools.resolve_name(fields["name"]) == call.name
    if condition is If.OTHER_NAME:
        return tools.resolve_name(fields["name"]) != call.name
    if condition is If.NO_LITERAL:
        return not _LITERAL.match(fields["text"])
    return _key_condition_holds(condition, fields["key"], call)


def _key_condition_holds(condition: If, key: str, call: CurrentCall) -> bool:
    if condition is If.SAME_KEY:
        return key == call.arguments.last_key
    declared = call.schema.declares(key)
    if condition is If.MISSING_KEY:
        return declared and key not in call.arguments.keys
    if condition is If.FOREIGN_KEY:
        return not declared
    return declared


def call_condition_holds(condition: When, call: CurrentCall | None, tentative: TentativeCall | None) -> bool:
    """Whether a rule's `when` holds of the call that is being read."""
    assert call
    if condition is When.ALONE:
        return tentative is not None and tentative.must_stand_alone
    if call.name is None:
        # The thinking budget follows a call as far as its name, and knows no repairs.
        return False
    if condition is When.REPAIRED:
        return call.mistakes.found
    if condition is When.GUESSED:
        return call.mistakes.in_structure
    if condition is When.AFTER_HEAD:
        return tentative is not None and call.is_declared and tentative.may_be_raw
    if condition in (When.RAW, When.NOT_RAW):
        return call.reads_raw_text == (condition is When.RAW)
    return condition is When.NAMED or _reader_condition_holds(condition, call)


def _reader_condition_holds(condition: When, call: CurrentCall) -> bool:
    match condition, call.reader:
        case When.NO_OBJECT, ObjectReader() as reader:
            return not reader.begun
        case When.IN_STRING, ObjectReader() as reader:
            return reader.literal.in_string
        case When.NO_VALUE_DUE, ObjectReader() as reader:
            return not reader.literal.awaits_value
        case When.NO_ELEMENT, ElementReader() as reader:
            return bool(reader.stray_text)
        case When.TYPED, BareValueReader() as reader:
            return not reader.may_hold_text
        case When.VERBATIM, BareValueReader() as reader:
            return reader.may_hold_text and not call.mistakes.found
    return False
