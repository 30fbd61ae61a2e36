"""What goes into a prompt and what comes out."""

from array import array
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

Json = dict[str, Any]


class PromptError(Exception):
    """The input can't become a prompt. `param` names the request field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class TooMuchWork(Exception):
    """More text would have to be tokenized than the caller has time for."""


@dataclass
class Conversation:
    """Messages and tools in OpenAI's chat shape, as a client sent them. They are never changed."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    documents: Sequence[Mapping[str, Any]] | None = None


@dataclass(slots=True)
class Prompt:
    tokens: "array[int]"
    """Packed as the engine takes them: a long prompt is never a Python object for each token."""
    text: str
    tail: str = ""
    """What the prompt has already written of the assistant's turn."""
    past_calls: int = 0

    @property
    def ids(self) -> list[int]:
        return self.tokens.tolist()


class Rendering(NamedTuple):
    text: str
    tail: str | None = None
    """The generation prompt, when the renderer knows where it starts."""
    ids: list[int] | None = None


class CodeRenderer(Protocol):
    """A model's own code for writing prompts, in place of a chat template."""

    @property
    def variables(self) -> Set[str]:
        """The template kwargs it reads."""

    @property
    def writes_ids(self) -> bool:
        """It tokenizes too, and keeps special tokens in messages as text by itself."""

    def render(self, messages: list[Json], variables: Json) -> tuple[str, list[int] | None]:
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

    def render(self, messages: list[Json], variables: Json) -> Rendering: ...
