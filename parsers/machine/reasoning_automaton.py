"""A finite automaton that tells where reasoning begins and ends, derived from a family's table.

The thinking budget runs on a GPU, where the parser can't. A finite automaton can: it is one table, with a row
for each state and a column for each kind of symbol. A symbol is a byte of ordinary text, a token that is a
marker, or a special token that the parser skips. `MarkerChains` turns markers into chains of nodes, and
`_Stepper` follows the table's rules along them. `reasoning_automaton` lists every position that the stepper
can come to, and merges those that can't be told apart.
"""

from collections.abc import Hashable, Iterable
from enum import Enum, IntEnum, auto
from typing import NamedTuple

import msgspec

from parsers.family import Family
from parsers.machine.lexer import program_for
from parsers.machine.marker_chains import FIRST_TOKEN, SKIPPED, MarkerChains, Node
from parsers.machine.table import REASONING, START, Do, Rule, Table
from parsers.machine.table_builder import ENVELOPE, VALUE, table_of
from parsers.vocabulary import Vocabulary

# These two stand for all the states that are not followed.
_ENDED = "the reasoning has ended"
_NO_CALL = "the envelope is no call"

_SPACE = frozenset({*b" \t\r\n", SKIPPED})
_QUOTES, _OPENERS, _CLOSERS = frozenset(b"\"'"), frozenset(b"{["), frozenset(b"}]")
_FOLLOWERS = frozenset(b",}]")
_WORD_ENDS = _FOLLOWERS | frozenset(b'"\n')
# An envelope whose values nest more deeply is taken for a call.
_MAX_DEPTH = 5


class Place(IntEnum):
    """Where an output stands, after any of its tokens."""

    OUTSIDE = 0  # Not in the reasoning: before it, between two blocks of it, or past it.
    REASONING = 1
    # In the reasoning, unless a marker that is under way becomes whole. Any other text would settle that.
    UNDECIDED = 2
    # In a JSON object that will be a call if it comes to a name.
    ENVELOPE = 3


class ReasoningAutomaton(msgspec.Struct, frozen=True):
    """The automaton as plain data, for another process. States and columns are numbered from 0."""

    # For each state, the next one in each column.
    transitions: list[list[int]]
    # The column of each byte of ordinary text, of each marker's token, and of all other special tokens.
    byte_columns: list[int]
    token_columns: dict[int, int]
    special_column: int
    # For each state: where the output stands, and whether the token that led there held no reasoning.
    places: list[Place]
    before_text: list[bool]
    # The state if the prompt leaves the block to the model, or leaves it open, and the state that is final.
    undecided_start: int
    open_start: int
    ended: int

    def start(self, is_open: bool) -> int:
        """The first state, by whether the prompt leaves the block open."""
        return self.open_start if is_open else self.undecided_start

    def after(self, state: int, tokens: Iterable[int], vocabulary: Vocabulary) -> int:
        """The state to which these tokens lead from `state`."""
        known: list[dict[int, int]] = [{} for _ in self.transitions]
        for token in tokens:
            if state == self.ended:
                break
            following = known[state].get(token)
            if following is None:
                following = known[state][token] = self.step(state, token, vocabulary)
            state = following
        return state

    def step(self, state: int, token: int, vocabulary: Vocabulary) -> int:
        """The state to which one token leads from `state`."""
        for column in self._columns_of(token, vocabulary):
            state = self.transitions[state][column]
        return state

    def _columns_of(self, token: int, vocabulary: Vocabulary) -> list[int]:
        if token in self.token_columns:
            return [self.token_columns[token]]
        if token in vocabulary.special:
            return [self.special_column]
        # A model may have more tokens than its tokenizer.
        piece = vocabulary.pieces[token] if token < len(vocabulary.pieces) else b""
        return [self.byte_columns[byte] for byte in piece]


def reasoning_automaton(family: Family, vocabulary: Vocabulary, *, calls: bool) -> ReasoningAutomaton:
    """The automaton of a family that reasons. `calls` says whether tools are declared."""
    scanner = program_for(family, vocabulary, calls=calls, skip_special=True).scanner
    chains = MarkerChains(scanner)
    stepper = _Stepper(table_of(family, calls=calls), chains)

    marker_tokens = sorted(scanner.marker_tokens.values())
    symbols = [*range(FIRST_TOKEN), *(FIRST_TOKEN + token for token in marker_tokens)]
    sets = list(chains.symbol_sets)
    columns = _numbered(tuple(symbol in each for each in sets) for symbol in symbols)
    examples = [symbols[columns.index(column)] for column in range(max(columns) + 1)]

    positions = [_Position(_Reading(state)) for state in (START, REASONING, _ENDED)]
    numbers = {position: number for number, position in enumerate(positions)}
    transitions = []
    for position in positions:  # The list grows until no position is new.
        row = []
        for symbol in examples:
            following = stepper.step(position, symbol)
            if following not in numbers:
                numbers[following] = len(positions)
                positions.append(following)
            row.append(numbers[following])
        transitions.append(row)

    labels = [(_place(position), _is_before_text(position)) for position in positions]
    states = _merged(transitions, labels)
    kept = [states.index(state) for state in range(max(states) + 1)]
    return ReasoningAutomaton(
        transitions=[[states[following] for following in transitions[number]] for number in kept],
        byte_columns=columns[:SKIPPED],
        token_columns=dict(zip(marker_tokens, columns[FIRST_TOKEN:], strict=True)),
        special_column=columns[SKIPPED],
        places=[labels[number][0] for number in kept],
        before_text=[labels[number][1] for number in kept],
        undecided_start=states[0],
        open_start=states[1],
        ended=states[2],
    )


def _place(position: "_Position") -> Place:
    if position.text.state != REASONING:
        return Place.OUTSIDE
    if position.envelope:
        return Place.ENVELOPE
    if position.text.under_way:
        return Place.UNDECIDED
    return Place.REASONING


def _is_before_text(position: "_Position") -> bool:
    text = position.text
    if text.state == REASONING:
        return not text.has_text
    return text.state == START or bool(text.under_way)


def _merged(transitions: list[list[int]], labels: Iterable[Hashable]) -> list[int]:
    """A group for each state, by Moore's algorithm: one for each label, split where members part ways."""
    groups = _numbered(labels)
    while True:
        split = _numbered(
            (group, *[groups[following] for following in row])
            for group, row in zip(groups, transitions, strict=True)
        )
        if split == groups:
            return groups
        groups = split


def _numbered(values: Iterable[Hashable]) -> list[int]:
    """A number for each value, the same for equal ones, counting from 0."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]


class _ValuePart(Enum):
    """What is being read of a JSON value."""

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
    part: _ValuePart = _ValuePart.PUNCTUATION
    quote: int | None = None


class _Reading(NamedTuple):
    """A state of the table, and the markers that are under way in it. See `_Stepper`."""

    state: str
    under_way: tuple[Node, ...] = ()
    has_text: bool = False  # The state has had text since its marker.
    value: _Value = _Value()


class _Position(NamedTuple):
    """A state of the automaton before merging: the output as text, and as any envelope that is open."""

    text: _Reading
    envelope: _Reading | None = None


_END_POSITION = _Position(_Reading(_ENDED))
_NO_CALL_READING = _Reading(_NO_CALL)


class _Stepper:
    """Follows a table one symbol at a time, as far as the end of the reasoning, and never goes back.

    The machine waits at a marker that is undecided, and rewinds after a call that it rejects. An automaton
    can do neither, so all possibilities stay open side by side. A `_Reading` holds the markers that are under
    way, in the order in which the machine would try them, and the state in which it is if none of them comes
    true. When one becomes whole, it replaces that state and ends the markers that rank below it.

    A call whose head names it ends the reasoning at once. A JSON envelope may give its name after its
    arguments, so there a second `_Reading` goes through the envelope, while the first goes on as if it were
    text.
    """

    def __init__(self, table: Table, chains: MarkerChains) -> None:
        followed = [START, REASONING]
        if ENVELOPE in table:
            followed += [ENVELOPE, VALUE]
            chains.symbol_sets.update(frozenset({byte}) for byte in b"\"'\\{[}],:\n")
        chains.symbol_sets.add(_SPACE)
        self._first: dict[str, list[Node]] = {_ENDED: [], _NO_CALL: []}
        for name in followed:
            # What a rule looks ahead to in an envelope is read by the envelope's own states.
            self._first[name] = [
                node
                for rule in table[name].rules
                for node in chains.first_nodes(rule, look_ahead=rule.to not in (ENVELOPE, VALUE))
            ]
        self._steps: dict[tuple[_Reading, int], tuple[_Reading, bool]] = {}

    def step(self, position: _Position, symbol: int) -> _Position:
        text, envelope = position
        if envelope:
            was_open = envelope.state != _NO_CALL
            is_in_marker = any(symbol in node.symbols for node in envelope.under_way)
            envelope, _ = self._step(envelope, symbol)
            # No call begins in text that the machine rejects. A marker that rejects it is not part of that.
            if was_open and envelope.state == _NO_CALL and not is_in_marker:
                text = text._replace(under_way=tuple(node for node in text.under_way if not node.in_head))
        text, begins_envelope = self._step(text, symbol)
        if envelope == _NO_CALL_READING:
            envelope = None
        # If the envelope is a call, the reasoning has ended too, so one ending is enough.
        if text.state == _ENDED and not text.under_way:
            return _END_POSITION
        if envelope and envelope.state == _ENDED:
            return _END_POSITION
        if begins_envelope and (not envelope or envelope.state == _NO_CALL):
            envelope = _Reading(ENVELOPE)
        return _Position(text, envelope)

    def _step(self, reading: _Reading, symbol: int) -> tuple[_Reading, bool]:
        """The next reading, and whether the head of an envelope has become whole."""
        if (reading, symbol) not in self._steps:
            self._steps[reading, symbol] = self._match(reading, symbol)
        return self._steps[reading, symbol]

    def _match(self, reading: _Reading, symbol: int) -> tuple[_Reading, bool]:
        if _ends_item(reading.value, symbol):
            return self._step(_after_item(reading.value.depth)._replace(under_way=reading.under_way), symbol)
        candidates = list(reading.under_way)
        if reading.value.part not in (_ValuePart.STRING, _ValuePart.ESCAPE):
            candidates += self._first[reading.state]
        under_way: dict[Node, None] = {}
        begins_envelope = False
        for following in (each for node in candidates if symbol in node.symbols for each in node.following):
            if isinstance(following, Node):
                under_way[following] = None
            elif Do.BEGIN_CALL in following.do and following.to == ENVELOPE:
                begins_envelope = True
            else:
                return _Reading(_destination(following), tuple(under_way)), begins_envelope
        as_text = _as_text(reading, symbol)._replace(under_way=tuple(under_way))
        if not reading.has_text and any(symbol in node.symbols for node in reading.under_way):
            # The marker that led here has a longer form, which this symbol continues.
            return as_text._replace(has_text=False), begins_envelope
        return as_text, begins_envelope


def _destination(rule: Rule) -> str:
    if Do.NAME_CALL in rule.do:
        return _ENDED
    if rule.to in (START, REASONING, ENVELOPE, VALUE):
        return rule.to
    if Do.END_ARGUMENTS in rule.do:
        return _NO_CALL
    return _ENDED


def _as_text(reading: _Reading, symbol: int) -> _Reading:
    """Where the symbol leads if it belongs to no marker."""
    if reading.state == REASONING:
        return _Reading(REASONING, has_text=True)
    if reading.state == VALUE:
        return _in_value(reading.value, symbol)
    if symbol in _SPACE or reading.state in (_ENDED, _NO_CALL):
        return _Reading(reading.state)
    if reading.state == START:
        return _Reading(_ENDED)
    return _NO_CALL_READING


def _ends_item(value: _Value, symbol: int) -> bool:
    """Whether the symbol shows that a word or a string ended before it."""
    is_colon_of_member = symbol == ord(":") and value.depth > 0
    if value.part is _ValuePart.WORD:
        return symbol in _WORD_ENDS or is_colon_of_member
    if value.part is _ValuePart.QUOTE_SPACE and symbol == value.quote:
        return True
    return value.part in (_ValuePart.QUOTE, _ValuePart.QUOTE_SPACE) and (
        symbol in _FOLLOWERS or is_colon_of_member
    )


def _in_value(value: _Value, symbol: int) -> _Reading:
    if value.quote is not None:
        return _Reading(VALUE, value=value._replace(part=_in_string(value, symbol)))
    if value.part is _ValuePart.WORD or symbol in _SPACE or symbol == ord(":"):
        return _Reading(VALUE, value=value)
    if symbol in _QUOTES:
        return _Reading(VALUE, value=_Value(value.depth, _ValuePart.STRING, symbol))
    if symbol in _OPENERS:
        if value.depth == _MAX_DEPTH:
            return _Reading(_ENDED)
        return _Reading(VALUE, value=_Value(value.depth + 1))
    if symbol in _CLOSERS:
        return _after_item(value.depth - 1)
    if symbol == ord(","):
        return _after_item(value.depth)
    return _Reading(VALUE, value=_Value(value.depth, _ValuePart.WORD))


def _in_string(value: _Value, symbol: int) -> _ValuePart:
    if value.part is _ValuePart.ESCAPE:
        return _ValuePart.STRING
    if symbol == value.quote:
        return _ValuePart.QUOTE
    if symbol == ord("\\"):
        return _ValuePart.ESCAPE
    if symbol in _SPACE and value.part is not _ValuePart.STRING:
        return _ValuePart.QUOTE_SPACE
    return _ValuePart.STRING


def _after_item(depth: int) -> _Reading:
    if depth <= 0:
        return _Reading(ENVELOPE)
    return _Reading(VALUE, value=_Value(depth))
