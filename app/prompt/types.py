"""What goes into a prompt and what comes out."""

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
    ids: list[int]
    text: str
    tail: str
    """What the prompt has already written of the assistant's turn."""
    past_calls: int


class Rendering(NamedTuple):
    text: str
    tail: str | None = None
    """The generation prompt, when the renderer knows where it starts."""
    ids: list[int] | None = None


class CodeRenderer(Protocol):
    """What writes a prompt: a model's own code, or a compiled chat template."""

    @property
    def variables(self) -> Set[str]:
        """The names it reads."""

    @property
    def writes_ids(self) -> bool:
        """It tokenizes too, and keeps special tokens in messages as text by itself."""

    def render(self, messages: list[Json], variables: Json) -> Rendering:
        """`variables` holds `tools`, `documents`, `add_generation_prompt` and the template kwargs."""
