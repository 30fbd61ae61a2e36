"""A Responses request, and the task that it asks for."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, model_validator

from app.api import limits
from app.api.fields import SamplingFields, Stops, StopString, stop_strings
from app.api.formats import FlatFormat
from app.api.responses.history import STATELESS, InputItem, read_items
from app.api.responses.tools import ResponsesTool, Toolbox, ToolChoice
from app.api.thinking import ReasoningOptions, ThinkingFields
from app.api.turns import Json, Turns
from app.errors import Refusal
from app.generation.task import Task
from app.prompt import Conversation

_Items = Annotated[list[InputItem], Field(max_length=limits.MAX_MESSAGES, fail_fast=True)]


class ResponsesReasoning(ReasoningOptions):
    summary: str | None = Field(None, description="`detailed` repeats the whole reasoning as its summary.")


class TextOptions(BaseModel):
    format: FlatFormat | None = None
    verbosity: str | None = None


class ResponsesRequest(ThinkingFields, SamplingFields):
    unsupported: ClassVar[dict[str, tuple[tuple[Any, ...], str]]] = {
        "previous_response_id": (("",), STATELESS),
        "conversation": ((), STATELESS),
        "background": ((False,), "This server stores nothing. Use stream for a long reply."),
        "prompt": ((), "This server stores no prompts. Send the text in instructions and input."),
        "moderation": ((), ""),
        "n": ((1,), "Use /v1/chat/completions."),
        "max_tokens": ((), "Use max_output_tokens."),
        "response_format": ((), "Use text.format."),
        "structured_outputs": ((), "Use text.format, or /v1/chat/completions."),
    }

    input: str | _Items
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: int | None = Field(None, ge=1, description="Clamped to the context that is left.")
    stop: StopString | Stops = ""
    reasoning: ResponsesReasoning | bool | None = None
    text: TextOptions = TextOptions()
    tools: list[ResponsesTool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include: list[str] = Field([])
    top_logprobs: int = Field(0, ge=0, le=2**20)
    # These only come back in the reply. `max_tool_calls` counts hosted tools.
    metadata: dict[str, Any] = Field({})
    max_tool_calls: int | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    # These are reported instead of refused.
    store: bool = False
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: list[Any] | None = None

    _messages: list[Json]

    @cached_property
    def toolbox(self) -> Toolbox:
        toolbox = Toolbox()
        toolbox.add(self.tools, "tools")
        return toolbox

    @model_validator(mode="after")
    def _translate(self) -> Self:
        """Here, because a long request is validated in a thread."""
        self._messages = self._read_input()
        return self

    @property
    def summary(self) -> str | None:
        """Many clients show only summaries. One that insists gets the reasoning itself there."""
        return "detailed" if self._asked_summary in ("concise", "detailed") else None

    @property
    def _asked_summary(self) -> str | None:
        return self.reasoning.summary if isinstance(self.reasoning, ResponsesReasoning) else None

    def task(self) -> Task:
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return Task(
            prompt=Conversation(self._messages, self.toolbox.definitions or None, self.template_kwargs()),
            model=self.model,
            sampling=self.sampling(self.top_logprobs if wants_logprobs else None),
            max_tokens=self.max_output_tokens,
            stop=stop_strings(self.stop),
            thinking=self.thinking_policy(),
            tools=self.toolbox.use(self.tool_choice, self.parallel_tool_calls),
            format=self.text.format.format("text.format") if self.text.format else None,
            cache_salt=self.cache_salt,
            adjusted=self.toolbox.adjusted | self._not_served(),
        )

    def _read_input(self) -> list[Json]:
        turns = Turns()
        if self.instructions:
            turns.say("system", self.instructions)
        if isinstance(self.input, str):
            turns.say("user", self.input)
        else:
            read_items(self.input, turns, self.toolbox)
        if not turns.messages:
            raise Refusal("input must hold at least one message.", param="input")
        return turns.messages

    def _not_served(self) -> dict[str, object]:
        fields = (
            ("store", self.store, "false"),
            ("truncation", self.truncation == "auto", "disabled"),
            ("context_management", self.context_management, "null"),
            ("text.verbosity", self.text.verbosity, "null"),
            ("reasoning.summary", self._asked_summary in ("auto", "concise"), self.summary or "null"),
        )
        return {name: in_effect for name, asked, in_effect in fields if asked}
