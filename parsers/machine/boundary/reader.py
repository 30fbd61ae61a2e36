"""Follows a family's table one symbol at a time, as far as the end of the reasoning, and never goes back.

The machine waits at a marker that is undecided, and rewinds after a call that fails its trial. An automaton
can do neither, so this reader keeps all possibilities open side by side. A `Reading` holds the markers that
are under way, in the order in which the machine would try them, and the state in which it is if none of them
comes true. When one becomes whole, it replaces that state and ends the markers that rank below it.

A call whose head names it ends the reasoning at once. A JSON envelope may give its name after its arguments,
so there a second `Reading` goes through the envelope, while the first goes on as if it were text.
"""

from enum import Enum, auto
from typing import NamedTuple

from parsers.machine.boundary.patterns import SKIPPED, PatternNode, Patterns
from parsers.machine.call_heads import ENVELOPE
from parsers.machine.call_states import VALUE
from parsers.machine.table import REASONING, START, Do, Rule, Table

# These two stand for all the states that are not followed.
ENDED = "the reasoning has ended"
NO_CALL = "the envelope is no call"

_SPACE = frozenset({*b" \t\r\n", SKIPPED})
_QUOTES, _OPENERS, _CLOSERS = frozenset(b"\"'"), frozenset(b"{["), frozenset(b"}]")
_FOLLOWERS = frozenset(b",}]")
_WORD_ENDS = _FOLLOWERS | frozenset(b'"\n')
# An envelope whose values nest more deeply is taken for a call.
_DEEPEST = 5


class _In(Enum):
    PUNCTUATION = auto()
    WORD = auto()
    STRING = auto()
    ESCAPE = auto()
    # After a quote, and after whitespace after one. What comes next shows whether it ended the string.
    QUOTE = auto()
    QUOTE_SPACE = auto()


class _Value(NamedTuple):
    """How far a JSON value has come. Only its end matters."""

    depth: int = 0
    part: _In = _In.PUNCTUATION
    quote: int | None = None


class Reading(NamedTuple):
    state: str
    under_way: tuple[PatternNode, ...] = ()
    has_text: bool = False  # The state has had text since its marker.
    value: _Value = _Value()


class Position(NamedTuple):
    text: Reading
    envelope: Reading | None = None


_END = Position(Reading(ENDED))
_NO_CALL = Reading(NO_CALL)


class BoundaryReader:
    def __init__(self, table: Table, patterns: Patterns) -> None:
        followed = [START, REASONING]
        if ENVELOPE in table:
            followed += [ENVELOPE, VALUE]
            patterns.symbol_sets.update(frozenset({byte}) for byte in b"\"'\\{[}],:\n")
        patterns.symbol_sets.add(_SPACE)
        self._first: dict[str, list[PatternNode]] = {ENDED: [], NO_CALL: []}
        for name in followed:
            # What a rule looks ahead to in an envelope is read by the envelope's own states.
            self._first[name] = [
                node
                for rule in table[name].rules
                for node in patterns.first_nodes(rule, look_ahead=rule.to not in (ENVELOPE, VALUE))
            ]
        self._steps: dict[tuple[Reading, int], tuple[Reading, bool]] = {}

    def step(self, position: Position, symbol: int) -> Position:
        text, begins_envelope = self._step(position.text, symbol)
        envelope = position.envelope
        if envelope:
            envelope, _ = self._step(envelope, symbol)
        if envelope == _NO_CALL:
            envelope = None
        # If the envelope is a call, the reasoning has ended too, so one ending is enough.
        if text.state == ENDED and not text.under_way:
            return _END
        if envelope and envelope.state == ENDED:
            return _END
        if begins_envelope and (not envelope or envelope.state == NO_CALL):
            envelope = Reading(ENVELOPE)
        return Position(text, envelope)

    def _step(self, reading: Reading, symbol: int) -> tuple[Reading, bool]:
        """The next reading, and whether the head of an envelope has become whole."""
        if (reading, symbol) not in self._steps:
            self._steps[reading, symbol] = self._match(reading, symbol)
        return self._steps[reading, symbol]

    def _match(self, reading: Reading, symbol: int) -> tuple[Reading, bool]:
        if _ends_item(reading.value, symbol):
            return self._step(_after_item(reading.value.depth)._replace(under_way=reading.under_way), symbol)
        candidates = list(reading.under_way)
        if reading.value.part not in (_In.STRING, _In.ESCAPE):
            candidates += self._first[reading.state]
        under_way: dict[PatternNode, None] = {}
        begins_envelope = False
        for following in (each for node in candidates if symbol in node.symbols for each in node.following):
            if isinstance(following, PatternNode):
                under_way[following] = None
            elif Do.BEGIN_CALL in following.do and following.to == ENVELOPE:
                begins_envelope = True
            else:
                return Reading(_destination(following), tuple(under_way)), begins_envelope
        as_text = _as_text(reading, symbol)._replace(under_way=tuple(under_way))
        if not reading.has_text and any(symbol in node.symbols for node in reading.under_way):
            # The marker that led here has a longer form, which this symbol continues.
            return as_text._replace(has_text=False), begins_envelope
        return as_text, begins_envelope


def _destination(rule: Rule) -> str:
    if Do.NAME_CALL in rule.do:
        return ENDED
    if rule.to in (START, REASONING, ENVELOPE, VALUE):
        return rule.to
    if Do.END_ARGUMENTS in rule.do:
        return NO_CALL
    return ENDED


def _as_text(reading: Reading, symbol: int) -> Reading:
    """Where the symbol leads if it belongs to no marker."""
    if reading.state == REASONING:
        return Reading(REASONING, has_text=True)
    if reading.state == VALUE:
        return _in_value(reading.value, symbol)
    if symbol in _SPACE or reading.state in (ENDED, NO_CALL):
        return Reading(reading.state)
    if reading.state == START:
        return Reading(ENDED)
    return _NO_CALL


def _ends_item(value: _Value, symbol: int) -> bool:
    """Whether the symbol shows that a word or a string ended before it."""
    is_colon_of_member = symbol == ord(":") and value.depth > 0
    if value.part is _In.WORD:
        return symbol in _WORD_ENDS or is_colon_of_member
    if value.part is _In.QUOTE_SPACE and symbol == value.quote:
        return True
    return value.part in (_In.QUOTE, _In.QUOTE_SPACE) and (symbol in _FOLLOWERS or is_colon_of_member)


def _in_value(value: _Value, symbol: int) -> Reading:
    if value.quote is not None:
        return Reading(VALUE, value=value._replace(part=_in_string(value, symbol)))
    if value.part is _In.WORD or symbol in _SPACE or symbol == ord(":"):
        return Reading(VALUE, value=value)
    if symbol in _QUOTES:
        return Reading(VALUE, value=_Value(value.depth, _In.STRING, symbol))
    if symbol in _OPENERS:
        if value.depth == _DEEPEST:
            return Reading(ENDED)
        return Reading(VALUE, value=_Value(value.depth + 1))
    if symbol in _CLOSERS:
        return _after_item(value.depth - 1)
    if symbol == ord(","):
        return _after_item(value.depth)
    return Reading(VALUE, value=_Value(value.depth, _In.WORD))


def _in_string(value: _Value, symbol: int) -> _In:
    if value.part is _In.ESCAPE:
        return _In.STRING
    if symbol == value.quote:
        return _In.QUOTE
    if symbol == ord("\\"):
        return _In.ESCAPE
    if symbol in _SPACE and value.part is not _In.STRING:
        return _In.QUOTE_SPACE
    return _In.STRING


def _after_item(depth: int) -> Reading:
    if depth <= 0:
        return Reading(ENVELOPE)
    return Reading(VALUE, value=_Value(depth))
