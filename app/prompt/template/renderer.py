"""What writes a prompt: a chat template, or a model's own code."""

import sys
from collections.abc import Sequence, Set
from typing import NamedTuple, Protocol

from app.json_types import JsonObject
from app.prompt.limits import current_limiter, step

_MANY_MESSAGES = 2048


class Rendering(NamedTuple):
    text: str
    tail: str | None = None
    """The generation prompt, when the renderer knows where it starts."""
    ids: list[int] | None = None
    item_order: Sequence[int] = ()
    """The numbers of the media items, in the order of their placeholders."""
    call_ids: Set[str] = frozenset()
    """The ids that the history's calls were given."""


class CodeRenderer(Protocol):
    """A model's own code for writing prompts, in place of a chat template."""

    @property
    def variables(self) -> Set[str]:
        """The template kwargs it reads."""

    @property
    def writes_ids(self) -> bool:
        """It tokenizes too, and keeps special tokens in messages as text by itself."""

    def render(self, messages: list[JsonObject], variables: JsonObject) -> tuple[str, list[int] | None]:
        """The text and any ids. `variables` holds the kwargs, `tools` and `add_generation_prompt`."""


class Renderer(Protocol):
    """A code renderer or a compiled template."""

    @property
    def variables(self) -> Set[str]: ...

    @property
    def writes_ids(self) -> bool: ...

    @property
    def erased(self) -> Sequence[str]:
        """Strings that it takes out of messages."""

    @property
    def searched(self) -> Sequence[str]:
        """Strings that it may look for in messages."""

    @property
    def texts(self) -> Sequence[str] | None:
        """All that it has to write or to look for. None if that is not known."""

    def render(self, messages: list[JsonObject], variables: JsonObject) -> Rendering: ...


class CodeAdapter:
    """A `CodeRenderer` as a `Renderer`. It doesn't say where its generation prompt starts."""

    erased = ()
    searched = ()
    texts = None

    def __init__(self, code: CodeRenderer) -> None:
        self._code = code
        self.variables = code.variables
        self.writes_ids = code.writes_ids

    def render(self, messages: list[JsonObject], variables: JsonObject) -> Rendering:
        meter, profiler = current_limiter(), sys.getprofile()
        # Its loops count no steps. Its calls can, but that makes it several times slower.
        if meter and len(messages) > _MANY_MESSAGES:
            sys.setprofile(step)
        try:
            text, ids = self._code.render(messages, variables)
        finally:
            sys.setprofile(profiler)
        if meter and len(text) > meter.max_output:
            meter.overflow()
        return Rendering(text, ids=ids)
