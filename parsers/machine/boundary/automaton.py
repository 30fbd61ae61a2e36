"""Lists every position that the reader can come to, and merges those that can't be told apart."""

from collections.abc import Hashable, Iterable
from enum import IntEnum

import msgspec

from parsers.family import Family
from parsers.machine.boundary.patterns import FIRST_TOKEN, SKIPPED, Patterns
from parsers.machine.boundary.reader import ENDED, BoundaryReader, Position, Reading
from parsers.machine.program import program_for, table_of
from parsers.machine.table import REASONING, START
from parsers.vocabulary import Vocabulary


class Place(IntEnum):
    """Where an output stands, after any of its tokens."""

    OUTSIDE = 0  # Not in the reasoning: before it, between two blocks of it, or past it.
    REASONING = 1
    # In the reasoning, unless a marker that is under way becomes whole. Any other text would settle that.
    UNDECIDED = 2
    # In a JSON object that will be a call if it comes to a name.
    ENVELOPE = 3


class ReasoningAutomaton(msgspec.Struct, frozen=True):
    """Plain data, which can be sent to another process. States and columns are numbered from 0."""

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


def reasoning_automaton(family: Family, vocabulary: Vocabulary, *, calls: bool) -> ReasoningAutomaton:
    """For a family that reasons. `calls` says whether tools are declared."""
    scanner = program_for(family, vocabulary, calls=calls, skip_special=True).scanner
    patterns = Patterns(scanner)
    reader = BoundaryReader(table_of(family, calls=calls), patterns)

    marker_tokens = sorted(scanner.marker_tokens.values())
    symbols = [*range(FIRST_TOKEN), *(FIRST_TOKEN + token for token in marker_tokens)]
    sets = list(patterns.symbol_sets)
    columns = _numbered(tuple(symbol in each for each in sets) for symbol in symbols)
    examples = [symbols[columns.index(column)] for column in range(max(columns) + 1)]

    positions = [Position(Reading(state)) for state in (START, REASONING, ENDED)]
    numbers = {position: number for number, position in enumerate(positions)}
    transitions = []
    for position in positions:  # The list grows until no position is new.
        row = []
        for symbol in examples:
            following = reader.step(position, symbol)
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


def _place(position: Position) -> Place:
    if position.text.state != REASONING:
        return Place.OUTSIDE
    if position.envelope:
        return Place.ENVELOPE
    if position.text.under_way:
        return Place.UNDECIDED
    return Place.REASONING


def _is_before_text(position: Position) -> bool:
    text = position.text
    if text.state == REASONING:
        return not text.has_text
    return text.state == START or bool(text.under_way)


def _merged(transitions: list[list[int]], labels: Iterable[Hashable]) -> list[int]:
    """Moore's algorithm: begin with a group for each label, and split groups whose members part ways."""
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
