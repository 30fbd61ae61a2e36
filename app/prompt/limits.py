"""The bounds on making one prompt: its size, and the time that it may take.

Sizes are checked from the cheapest to the dearest: the raw texts (`history/sizes.py`), their masks, the
template's output as it is written, and the tokens as they are made. Each step stops at the first excess.

A template is a program, and many are quadratic in the messages, so no size bounds their time. They run under
a `RenderLimiter`, on which each round of their loops is a `step`.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, NoReturn, Self

from app.prompt.errors import PromptError, PromptTooLong, TooMuchWork
from app.work import checkpoint

Side = Literal["left", "right"]

# Seven for each token of a context of a million. One emoji makes Python keep four bytes for every character
# of a text, and a template has several copies of it at once.
MAX_CHARACTERS = 7 * 2**20
# For the routes that count a prompt whether or not it fits.
MAX_COUNTED_TOKENS = 2**21
# JSON values in one call's arguments, in one message's other keys, or in all the tools and documents. Writing
# them is one call that keeps the interpreter's lock.
MAX_VALUES = 2**18
# CPU time for one prompt's text. In a thread it grows with the texts, since some templates search the whole
# history for each result: 2,000 steps of an agent would take them 18 s, and have a million characters.
MIN_SECONDS, SECONDS_PER_CHARACTER, MAX_SECONDS = 5.0, 50e-6, 120.0
MAX_SECONDS_ON_LOOP = 0.025

# Up to here a refusal can say just how many tokens there are, by which a client knows how much to cut.
_EXACT_TOKENS = 2**18
_USUAL_BODY_BYTES = 2**25
_STEPS_PER_CHECK = 32
# Past this many, it pays to find out whether the prompt can fit at all.
_MANY_STEPS = 2**17


@dataclass(frozen=True, slots=True)
class PromptLimits:
    """How large one prompt may get before it is refused with `PromptTooLong`, or cut."""

    max_characters: int = MAX_CHARACTERS
    max_tokens: int = MAX_COUNTED_TOKENS
    # The most bytes in a token.
    longest_piece: int = MAX_CHARACTERS
    # The tokens that the caller has a use for. It refuses or truncates a longer prompt itself.
    context: int = MAX_COUNTED_TOKENS
    # The side from which an excess is taken away, in place of a refusal, and the tokens that are to be left.
    cut: Side | None = None
    keep: int = 0

    @classmethod
    def of(cls, max_body_bytes: int, longest_piece: int, context: int, keep: int | None, side: Side) -> Self:
        """`keep` is a request's `truncate_prompt_tokens`. With larger bodies come longer texts."""
        max_characters = MAX_CHARACTERS * max(max_body_bytes, _USUAL_BODY_BYTES) // _USUAL_BODY_BYTES
        max_tokens = max(_EXACT_TOKENS, context, min(2 * context, MAX_COUNTED_TOKENS))
        if keep is None:
            return cls(max_characters, max_tokens, longest_piece, context)
        return cls(
            max_characters, max_tokens, longest_piece, context, side, keep if 0 < keep < context else context
        )

    @property
    def fitting_characters(self) -> int:
        """A longer text can't fit, however it is tokenized."""
        # A WordPiece tokenizer drops white space, so even a short context may take this many.
        return min(max(self.context * self.longest_piece, 2**16), self.max_characters)

    def fitted(self, text: str, extra: int = 0) -> str:
        """Refuse or cut a text that is not worth tokenizing whole. `extra` characters of it don't count."""
        longest = self.fitting_characters + extra
        if len(text) <= longest:
            return text
        if not self.cut:
            raise self.too_many_characters(len(text))
        return text[-longest:] if self.cut == "left" else text[:longest]

    def too_many_characters(self, count: int, *, or_more: bool = False) -> PromptTooLong:
        size = f"{count} characters{' or more' if or_more else ''}"
        if count > self.max_characters:
            size += f" (no prompt may have more than {self.max_characters})"
        return PromptTooLong(size)


DEFAULT_LIMITS = PromptLimits()


class _Stopped(BaseException):
    """Carries `error` out of a rendering. Any `Exception` would pass for the template's refusal."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class RenderLimiter:
    """What is left for the text of one prompt.

    `check_fit` is called once, if the steps become many. It raises if the prompt can't fit anyway.
    """

    def __init__(
        self, limits: PromptLimits, characters: int, param: str | None, *, on_loop: bool = False
    ) -> None:
        self.check_fit: Callable[[], None] | None = None
        # A quarter more than the texts may have, for the template's own text and the masks.
        self.max_output = limits.max_characters * 5 // 4
        self.steps = 0
        self._room_for_masks = self.max_output - characters
        self._limits = limits
        self._param = param
        self._on_loop = on_loop
        self._seconds = min(MIN_SECONDS + characters * SECONDS_PER_CHARACTER, MAX_SECONDS)
        self._deadline = time.thread_time() + (MAX_SECONDS_ON_LOOP if on_loop else self._seconds)

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _METER.set(self)
        try:
            yield
        except _Stopped as stopped:
            raise stopped.error from None
        finally:
            _METER.reset(token)

    def check(self) -> None:
        checkpoint()
        if time.thread_time() > self._deadline:
            if self._on_loop:
                raise _Stopped(TooMuchWork())
            message = f"The chat template takes more than {self._seconds:.0f} seconds for this request."
            error = PromptError(f"{message} Send fewer messages or tools.", self._param)
            error.code = PromptTooLong.code  # At this, agents compact their history.
            raise _Stopped(error)
        if self.check_fit and self.steps > _MANY_STEPS:
            check_fit, self.check_fit = self.check_fit, None
            try:
                check_fit()
            except PromptError as error:
                raise _Stopped(error) from None

    def add_masks(self, characters: int) -> None:
        self._room_for_masks -= characters
        if self._room_for_masks < 0:
            self.overflow()

    def overflow(self) -> NoReturn:
        limit = self._limits.max_characters
        raise _Stopped(PromptTooLong(f"more than {limit} characters, with its markup and escapes"))


_METER = ContextVar[RenderLimiter | None]("meter", default=None)
# None for the probes at start-up.
current_limiter = _METER.get


def step(*_: object) -> None:
    """Count a small piece of work, and stop the prompt if its time is up or its client has left."""
    if meter := _METER.get():
        meter.steps += 1
        if not meter.steps % _STEPS_PER_CHECK:
            meter.check()
