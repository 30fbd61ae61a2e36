"""Bounds the work in flight, over all front-end processes."""

from dataclasses import dataclass
from multiprocessing.sharedctypes import RawArray

from app.errors import Refusal, unavailable
from app.keys import Key
from app.settings import Settings

# The ledger's rows. One for each key follows them.
_DRAINING, _ATTACHED, _SEQUENCES, _PREPARING, _PROMPT_TOKENS, _KEYS = range(6)


class Ledger:
    """Counts in shared memory. Each process writes only its own column, so none needs a lock."""

    def __init__(self, processes: int, keys: int) -> None:
        self._width = processes
        self._cells = RawArray("q", (_KEYS + keys + 1) * processes)

    def add(self, row: int, process: int, amount: int) -> None:
        self._cells[row * self._width + process] += amount

    def total(self, row: int) -> int:
        return sum(self._cells[row * self._width : (row + 1) * self._width])


class Admission:
    def __init__(self, settings: Settings, ledger: Ledger, process: int) -> None:
        self._settings = settings
        self._ledger = ledger
        self._process = process

    @property
    def draining(self) -> bool:
        return self._ledger.total(_DRAINING) > 0

    @property
    def all_attached(self) -> bool:
        """A probe reaches one front-end and the next request another, so they are ready together."""
        return self._ledger.total(_ATTACHED) == self._settings.api_server_count

    @property
    def sequences(self) -> int:
        return self._ledger.total(_SEQUENCES)

    @property
    def preparing(self) -> int:
        return self._ledger.total(_PREPARING)

    def note_attached(self, attached: bool) -> None:
        self.add(_ATTACHED, 1 if attached else -1)

    def begin_drain(self) -> None:
        self.add(_DRAINING, 1)

    def add(self, row: int, amount: int) -> None:
        self._ledger.add(row, self._process, amount)

    def most_sequences(self, key: Key) -> int:
        """The most that one request could ever be admitted with."""
        most = self._settings.max_num_queued_reqs
        return min(most, key.max_sequences or most)

    def admit(self, key: Key, sequences: int) -> "Ticket":
        if key.max_sequences and self._ledger.total(_KEYS + key.index) + sequences > key.max_sequences:
            message = f"This key may run {key.max_sequences} sequences at once. Try again when some finish."
            raise Refusal(message, code="rate_limit_exceeded", status=429, retry_after=1)
        if self.sequences + sequences > self._settings.max_num_queued_reqs:
            raise unavailable(
                "The server has too many requests in flight. Try again.", "too_many_sequences", 1
            )
        for row in (_SEQUENCES, _PREPARING, _KEYS + key.index):
            self.add(row, sequences)
        return Ticket(self, key, sequences, sequences)

    def check_prompt_tokens(self, tokens: int) -> None:
        """A request is let in when nothing waits, however large: it could never be served otherwise."""
        waiting = self._ledger.total(_PROMPT_TOKENS)
        if waiting and waiting + tokens > self._settings.max_num_queued_tokens:
            raise unavailable(
                "The server has too many prompts waiting. Try again.", "too_many_prompt_tokens", 1
            )


@dataclass(slots=True)
class Ticket:
    """What one request holds of the bounds."""

    _admission: Admission
    _key: Key
    _sequences: int
    _preparing: int
    _prompt_tokens: int = 0

    def queue(self, prompt_tokens: int) -> None:
        self._admission.check_prompt_tokens(prompt_tokens)
        self._admission.add(_PROMPT_TOKENS, prompt_tokens)
        self._admission.add(_PREPARING, -self._preparing)
        self._prompt_tokens, self._preparing = prompt_tokens, 0

    def prefilled(self, prompt_tokens: int) -> None:
        self._prompt_tokens -= prompt_tokens
        self._admission.add(_PROMPT_TOKENS, -prompt_tokens)

    def finished(self, sequences: int) -> None:
        self._sequences -= sequences
        self._admission.add(_SEQUENCES, -sequences)
        self._admission.add(_KEYS + self._key.index, -sequences)

    def close(self) -> None:
        """Give back whatever is still held. Safe to repeat."""
        if self._sequences:
            self.finished(self._sequences)
        if self._prompt_tokens:
            self.prefilled(self._prompt_tokens)
        if self._preparing:
            self._admission.add(_PREPARING, -self._preparing)
            self._preparing = 0
