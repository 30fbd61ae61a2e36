"""The terms in which a format is declared: states, and rules that lead from one to the next."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from parsers.engine.markers import Marker


class Text(Enum):
    """What becomes of a state's text, which is everything that none of its rules match."""

    REASONING = auto()
    CONTENT = auto()
    VALUE = auto()  # Goes to the call's argument reader.
    GAP = auto()  # Whitespace is framing. Anything else ends the state.


class Do(Enum):
    """What a rule does besides dropping its marker."""

    BEGIN_CALL = auto()
    NAME_CALL = auto()
    SET_ID = auto()
    READ_ARGUMENTS = auto()
    READ_JSON_VALUE = auto()
    READ_BARE_VALUE = auto()
    END_VALUE = auto()
    TOGGLE_STRING = auto()
    OPEN_ELEMENT = auto()
    CLOSE_ELEMENT = auto()
    END_ARGUMENTS = auto()
    END_CALL = auto()


class If(Enum):
    """What must hold for a marker to count."""

    DECLARED = auto()  # The name is that of a declared tool.
    CLOSED = auto()  # As DECLARED, and the call must go on to its closer.
    MISSING_KEY = auto()  # The key is a parameter of the tool that has no value yet.
    FOREIGN_KEY = auto()  # The key is no parameter of the tool.
    UNNAMED = auto()  # The call has no name yet.


@dataclass(frozen=True)
class Rule:
    marker: Marker
    to: str
    do: tuple[Do, ...] = ()
    only: If | None = None
    mends: bool = False


@dataclass(frozen=True)
class State:
    text: Text
    rules: tuple[Rule, ...] = ()
    # Followed when a gap meets other text, or when the argument reader has read a whole value.
    otherwise: Rule | None = None


Table: TypeAlias = Mapping[str, State]

# The states that every format has.
START = "start"  # The model may yet open a reasoning block.
REASONING = "reasoning"
ANSWER = "answer"  # Before the first text of the answer, or of its part after a call.
CONTENT = "content"
