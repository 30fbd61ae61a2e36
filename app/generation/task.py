"""A request, in terms that no protocol owns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from app.engine.orders import Sampling
from app.generation.constraints import Format, ToolUse
from app.generation.thinking import Thinking
from app.keys import Key
from app.prompt import Conversation
from logprobs import Entry, Speller

# Writes a prompt's logprobs for a protocol, from its tokens, their entries and, for a raw prompt, its text.
ScoreWriter = Callable[[Speller, list[int], list[Entry | None], str], Any]


@dataclass(slots=True, kw_only=True)
class Task:
    # A conversation, or raw prompts, whose output is not parsed. Each prompt gets `n` choices.
    prompt: Conversation | Sequence[str | list[int]]
    model: str | None = None
    sampling: Sampling = field(default_factory=Sampling)
    n: int = 1
    # 0 only scores the prompt.
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    include_stop: bool = False
    thinking: Thinking = field(default_factory=Thinking)
    tools: ToolUse | None = None
    format: Format | None = None
    # Markers and EOS get logprob entries too.
    all_logprobs: bool = False
    # Needed with `sampling.prompt_logprobs`. It runs in a thread, and its result is `Choice.prompt_scores`.
    write_scores: ScoreWriter | None = None
    skip_special_tokens: bool = True
    add_special_tokens: bool = True
    # Keep this many tokens of each prompt, from its end; -1 is as many as fit.
    truncate_prompt: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: str | None = None
    # Fields that are served otherwise than they were asked, with the value that holds.
    # They go into a header and a metric's label, so neither may be a client's text.
    adjusted: dict[str, object] = field(default_factory=dict)


@dataclass(slots=True)
class Caller:
    """Who asks, and what the transport knows of the request."""

    key: Key
    request_id: str
    arrival: float
    body_bytes: int = 0
    trace_headers: Mapping[str, str] | None = None
