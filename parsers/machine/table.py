"""The terms in which a format is declared: states, and rules that lead from one to the next."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from parsers.machine.markers import Marker


class Text(Enum):
    """What becomes of a state's text, which is everything that none of its rules match."""

    REASONING = auto()
    CONTENT = auto()
    VALUE = auto()  # Goes to the call's argument reader.
    GAP = auto()  # Whitespace is framing. Anything else ends the state.
    LEFTOVER = auto()  # Follows a call's arguments. It is held until it proves to be the call's, or content.
    LATE_BLOCK = auto()  # Follows an opener that begins the answer. Held until it proves to be reasoning.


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
    NOTE_ENDING = auto()  # The syntax's `after_arguments` has been written.
    END_CALL = auto()
    # The rest are for repairs.
    SKIP = auto()  # Passes a piece of a damaged head. A head has only so many.
    TRUST = auto()  # The family's own markup shows that a call with no opener is meant as one.
    NOTE_NAME = auto()  # As NAME_CALL, but the call stays tentative.
    END_HEAD = auto()  # The head is well formed, so raw text may follow it.
    PROVE_CALL = auto()  # The tentative call is a call, unless it must also end in a certain way.
    REJECT_CALL = auto()  # The tentative call is text.
    READ_OBJECT = auto()  # As READ_ARGUMENTS, for JSON or keywords in a family that writes neither.
    OPEN_OBJECT = auto()  # Supplies the brace before the first key.
    OPEN_STRING = auto()  # Supplies the quote before `text`.
    END_STRING = auto()  # Supplies the quote that ends a string, before or among `brackets`.
    READ_RAW = auto()  # Text stands where arguments were due.
    LEAVE_MARKER = auto()  # The next state reads it again. As `Ahead`, without another pattern to compile.
    GUESS = auto()  # The marker is a stray bracket or quote, which leaves the call's structure a guess.
    GIVE_UP = auto()  # The leftover text stood inside the call, which is broken.


class If(Enum):
    """What must hold, of the name or key that a marker has captured, for the marker to count."""

    DECLARED = auto()  # The name is that of a declared tool.
    CLOSED = auto()  # As DECLARED, and the call must go on to its closer.
    MISSING_KEY = auto()  # The key is a parameter of the tool that has no value yet.
    FOREIGN_KEY = auto()  # The key is no parameter of the tool.
    UNNAMED = auto()  # The call has no name yet.
    # The rest are for repairs.
    WHOLE = auto()  # As DECLARED, and nothing may follow the call.
    BARE_NAME = auto()  # As WHOLE, until the family's own markup follows the name.
    SAME_NAME = auto()  # The name is the call's own.
    OTHER_NAME = auto()
    SAME_KEY = auto()  # The key is the one whose value is being read.
    DECLARED_KEY = auto()  # The key is a parameter of the tool.
    NO_LITERAL = auto()  # The text doesn't begin with a whole `true`, `false` or `null`.


class When(Enum):
    """What must hold of the call for a repair to be tried, whatever its marker captures."""

    UNANSWERED = auto()  # There has been no content and no call.
    NAMED = auto()  # The call has its name.
    AFTER_HEAD = auto()  # The call is tentative, and what follows its well-formed head may be raw text.
    RAW = auto()  # Raw text is being read in place of an object.
    NOT_RAW = auto()
    ALONE = auto()  # The call is tentative, and counts only if nothing follows it.
    NO_OBJECT = auto()  # The call has its name, and its object of arguments has not begun.
    IN_STRING = auto()  # A string is open. In a quoted one, only such rules are tried.
    NO_ELEMENT = auto()  # There is text that stands in no element.
    NO_VALUE_DUE = auto()  # No value could begin here.
    TYPED = auto()  # The value can't be a string, or a container that holds one.
    VERBATIM = auto()  # The value may be a string, and the call has shown no mistake so far.
    REPAIRED = auto()  # The call has shown a mistake.
    GUESSED = auto()  # It has shown one in its brackets, separators or quotes.


@dataclass(frozen=True)
class Rule:
    """Where `marker` matches and both conditions hold: drop it, `do` the actions and go `to` that state."""

    marker: Marker
    to: str
    do: tuple[Do, ...] = ()
    only: If | None = None
    # The rule repairs a mistake of the model's, so the call counts as malformed.
    is_repair: bool = False
    when: When | None = None


@dataclass(frozen=True)
class State:
    """What becomes of text in one state, and the rules that lead on. The first rule that matches wins."""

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
