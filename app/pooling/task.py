"""A request to a pooling model, in terms that no protocol owns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from app.engine.engine_request import Pooling
from app.generation.thinking_policy import ThinkingPolicy
from app.prompt import Conversation, Side

# `/rerank` asks the same of the model as `/score` does.
PoolingRoute = Literal["/v1/embeddings", "/classify", "/score"]


@dataclass(frozen=True, slots=True)
class Input:
    """One thing that the client sent."""

    content: str | list[int] | Conversation
    # Its place in the request, such as `input[3]`, which an error names.
    param: str
    # A query or a document is cut to this many tokens before anything else is done. 0 is no limit.
    max_tokens: int = 0


@dataclass(slots=True, kw_only=True)
class PoolingTask:
    route: PoolingRoute
    inputs: Sequence[Input]
    # For scores, the inputs are documents. There is one query for all, or one for each.
    queries: Sequence[Input] = ()
    model: str | None = None
    pooling: Pooling = field(default_factory=Pooling)
    # None adds them to a text or a pair, and not to a conversation.
    add_special_tokens: bool | None = None
    # Keep this many tokens of each prompt; -1 is as many as fit.
    truncate_prompt: int | None = None
    truncation_side: Side = "right"
    # Whether each prompt is filled up to the context with the padding token.
    pads: bool = False
    thinking: ThinkingPolicy = field(default_factory=ThinkingPolicy)
    # For the template that writes a query and a document as one prompt.
    score_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    priority: int = 0
    cache_salt: str | None = None
    # As `Task.adjusted`.
    adjusted: dict[str, object] = field(default_factory=dict)
