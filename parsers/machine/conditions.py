"""Decides the conditions of rules. table.py says what each one means."""

import re
from collections.abc import Mapping

from parsers.arguments.bare import BareValue
from parsers.arguments.elements import ElementReader
from parsers.arguments.object_reader import ObjectReader
from parsers.arguments.scalars import LITERALS
from parsers.machine.call import Call
from parsers.machine.table import If, When
from parsers.machine.trial import Trial
from parsers.tools import Tools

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
