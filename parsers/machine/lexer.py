"""Compiles a family's table for one vocabulary, and finds its markers in the model's tokens.

A `Program` is the compiled table. Its `Scanner` turns token ids into text, and it has a `Lexer` for each
state, which finds that state's markers in the text. A lexer's `Shortcuts` let most tokens skip both.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from parsers.arguments.base_reader import Shortcut
from parsers.family import Family
from parsers.machine.audit import Audit
from parsers.machine.markers import GAP, MORE, first_characters, unfinished, whole
from parsers.machine.repairs import with_repairs
from parsers.machine.table import Rule, State, When
from parsers.machine.table_builder import marker_texts, table_of
from parsers.vocabulary import Vocabulary

# The sentinel for each character of a special token that is skipped.
HIDDEN = "\udffe"
_PUNCTUATED = re.compile(r"[^\w\s].*[^\w\s]")
_VISIBLE = re.compile(f"[^{HIDDEN}]+")
# The characters that a split may carry over.
_CARRIED = "\\]})"
_compile = cache(re.compile)


class Program:
    """A family's table, compiled for one vocabulary. `program_for` shares one among all parsers.

    `calls` says whether calls are read, `skip_special` whether special tokens that are no markers are
    dropped, and `repairs` whether damaged markup is read.
    """

    def __init__(
        self,
        family: Family,
        vocabulary: Vocabulary,
        *,
        calls: bool,
        skip_special: bool,
        repairs: bool = False,
    ) -> None:
        # The markers of calls stay visible as text even when no call is read.
        self.scanner = Scanner(vocabulary, marker_texts(family), skip_special=skip_special)
        table = table_of(family, calls=calls)
        if repairs:
            table = with_repairs(table, family.reasoning, family.calls if calls else None)
        self.states = {name: Lexer(name, state, self.scanner) for name, state in table.items()}
        self.syntax = family.calls
        head = family.calls and family.calls.faultless_head
        self.faultless_head = re.compile(whole((GAP, head), self.scanner.spell)) if head else None
        self.audit = Audit(family.calls, repairs=repairs) if calls and family.calls else None


program_for = lru_cache(maxsize=128)(Program)


class Scanner:
    """Turns token ids into the text that the lexer reads.

    Where the tokenizer has a token for a marker, only that token is the marker, and the lexer must tell it
    from the same characters in ordinary tokens. So such a token reaches the lexer with a *sentinel* in place
    of its first character, and the lexer's patterns are spelled in the same way. Sentinels are surrogates,
    which decoded text never holds. A special token that is to be skipped becomes a run of `HIDDEN`. Either
    way the text keeps its length, so offsets stay true.
    """

    def __init__(self, vocabulary: Vocabulary, texts: Iterable[str], *, skip_special: bool) -> None:
        self._pieces = vocabulary.pieces
        joined = "\0".join(set(texts))
        # Tokenizers also add words and whitespace, which are no more markers for that. A special token such
        # as `<function` is one, since it would be hidden otherwise.
        token_texts = [
            text
            for text, token in vocabulary.added.items()
            if text and text in joined and (token in vocabulary.special or _PUNCTUATED.search(text))
        ]
        token_texts.sort(key=lambda text: (-len(text), text))
        # A token such as `｜DSML｜` is only a part of tags, and also stands in their near misses.
        tags = [text for text in token_texts if text[0] in "<[]" or text[-1] in ">]"]
        self._tags = re.compile("|".join(map(re.escape, tags)) or "(?!)")
        self._sentinel_text_of = {
            text: chr((0xD800 if text in tags else 0xDC00) + i) + text[1:]
            for i, text in enumerate(token_texts)
        }
        self._without_sentinels = {ord(seen[0]): text[0] for text, seen in self._sentinel_text_of.items()}
        self._token_pattern = re.compile(f"({'|'.join(map(re.escape, token_texts)) or '(?!)'})")
        self.marker_tokens = {text: vocabulary.added[text] for text in token_texts}
        hidden = vocabulary.special if skip_special else ()
        # What the lexer sees of each token that has a sentinel.
        self.sentinel_texts = {i: HIDDEN * len(self.piece(i).decode(errors="replace")) for i in hidden}
        self.sentinel_texts |= {vocabulary.added[text]: seen for text, seen in self._sentinel_text_of.items()}

    def piece(self, token: int) -> bytes:
        if 0 <= token < len(self._pieces):
            return self._pieces[token]
        return b""

    def whole_text(self, token: int) -> str | None:
        """The token's text, if it is an ordinary token of whole characters."""
        if token in self.sentinel_texts:
            return None
        try:
            return self.piece(token).decode()
        except UnicodeDecodeError:
            return None

    def spell(self, text: str) -> str:
        """A marker's text as the lexer sees it when the model writes that marker."""
        return self._token_pattern.sub(lambda token: self._sentinel_text_of[token[0]], text)

    def spells_out_a_token(self, text: str) -> bool:
        """Whether the lexer's `text` has the characters of a tag's token in ordinary ones."""
        return self._tags.search(text) is not None

    def split(self, text: str) -> list[str | int]:
        """Split a marker's text into runs of ordinary text and the ids of its tokens."""
        return [self.marker_tokens.get(part, part) for part in self._token_pattern.split(text) if part]

    def visible(self, text: str) -> list[tuple[int, str]]:
        """The runs of the lexer's `text` between hidden tokens, without sentinels, each with its offset."""
        return [(run.start(), run[0].translate(self._without_sentinels)) for run in _VISIBLE.finditer(text)]

    def plain_text(self, text: str) -> str:
        """The lexer's `text` without sentinels and hidden tokens."""
        return "".join(run for _, run in self.visible(text))


class Lexer:
    """Finds the markers of one state. A match that takes in `MORE` is not decided yet."""

    def __init__(self, name: str, state: State, scanner: Scanner) -> None:
        self.name = name
        self.text = state.text
        self.otherwise = state.otherwise
        self._scanner = scanner
        self._rules = [
            (_compile(f"{unfinished(rule.marker, scanner.spell)}|{whole(rule.marker, scanner.spell)}"), rule)
            for rule in state.rules
        ]
        starts = [first for rule in state.rules for first in first_characters(rule.marker, scanner.spell)[0]]
        self.next_start = _compile("|".join(sorted(set(starts))) or "(?!)").search
        self._shortcuts: dict[Shortcut, Shortcuts] = {}

    def matches(self, text: str, at: int, *, quoted: bool) -> Iterator[tuple[Rule, re.Match[str]]]:
        """The rules that match at `at`, in order. In a `quoted` string, only those for strings are tried."""
        for pattern, rule in self._rules:
            if (not quoted or rule.when is When.IN_STRING) and (found := pattern.match(text, at)):
                yield rule, found

    def shortcuts(self, shortcut: Shortcut, *, quoted: bool = False) -> "Shortcuts":
        """This state's table of shortcuts, for tokens whose text `shortcut` turns into an event's."""
        if shortcut not in self._shortcuts:
            self._shortcuts[shortcut] = _Shortcuts(self, shortcut, quoted=quoted)
        return self._shortcuts[shortcut]

    def text_of(self, token: int) -> str | None:
        return self._scanner.whole_text(token)

    def length_before_marker(self, text: str, *, quoted: bool) -> int:
        """How much of the text comes before the first place where a marker may begin."""
        at = 0
        while start := self.next_start(text, at):
            if any(self.matches(text + MORE, start.start(), quoted=quoted)):
                return start.start()
            at = start.end()
        return len(text)


class Split(NamedTuple):
    """What becomes of a token, together with the character that was carried over to it."""

    text: str  # Of the event. It may be empty.
    length: int  # The token's length in the raw output.
    carried: str  # The last character, if it is undecided.


class Shortcuts(dict[int, tuple[str, int] | None]):
    """For each token that needs no lexing, the text of its event and its length in the raw output.

    Most tokens are a word in the middle of reasoning, content or a string. No marker can begin in them, and
    the machine would only hand their text on. That depends on the state and the token alone, so each state
    keeps such a table, and the parser looks there first. The machine offers the table only while it holds
    nothing back, since a held text could make any token part of a marker. This saves 3 us on a token of
    prose, 7% of its whole cost in the front-end (`benchmarks.parser_cost`).

    This base class is the empty table, which stands in while the machine offers none.
    """

    def __missing__(self, token: int) -> tuple[str, int] | None:
        return None

    def split(self, carried: str, token: int) -> Split | None:
        """The shortcut for all but the last character of a token in a quoted string, if there is one.

        Code is full of tokens whose last character is undecided: a backslash that begins an escape, or a
        bracket that may end the call. The rest of such a token skips the machine too, and the parser carries
        that one character over to the next token. The machine gives the same result however its text is cut,
        so it need never see the character unless the next token needs lexing. This saves 34% of the CPU time
        of a token in the benchmark's tool call.
        """
        return None


class _Shortcuts(Shortcuts):
    """One state's shortcuts, filled as tokens are first seen. A state meets little of the vocabulary."""

    def __init__(self, lexer: Lexer, shortcut: Shortcut, *, quoted: bool) -> None:
        self._lexer = lexer
        self._shortcut = shortcut
        self._quoted = quoted
        self._splits: dict[tuple[str, int], Split | None] = {}

    def __missing__(self, token: int) -> tuple[str, int] | None:
        entry = None
        text = self._lexer.text_of(token)
        has_no_marker = text and self._lexer.length_before_marker(text, quoted=self._quoted) == len(text)
        if text and has_no_marker and (result := self._shortcut(text)):
            entry = (result, len(text))
        self[token] = entry
        return entry

    def split(self, carried: str, token: int) -> Split | None:
        if not self._quoted:
            return None
        key = carried, token
        if key not in self._splits:
            self._splits[key] = self._split(carried, token)
        return self._splits[key]

    def _split(self, carried: str, token: int) -> Split | None:
        own = self._lexer.text_of(token)
        if not own:
            return None
        text = carried + own
        decided = self._lexer.length_before_marker(text, quoted=True)
        if decided == len(text) and (result := self._shortcut(text)):
            return Split(result, len(own), "")
        head, last = text[:-1], text[-1]
        if last not in _CARRIED or decided < len(head):
            return None
        result = self._shortcut(head) if head else ""
        if result is None:
            return None
        return Split(result, len(own), last)
