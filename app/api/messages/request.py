"""Anthropic's requests, and the tasks that they ask for."""

from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from app.api import hosted, limits
from app.api.fields import Request, SamplingFields, Stops, stop_strings
from app.api.formats import FlatFormat
from app.api.messages.history import Blocks, InputMessage, read_messages
from app.api.messages.tools import MessagesTool, MessagesToolChoice, as_functions
from app.api.thinking import Effort, ThinkingFields, ThinkingOptions
from app.api.turns import Json
from app.errors import Refusal
from app.generation.constraints import Format
from app.generation.task import Task
from app.generation.thinking import Thinking
from app.prompt import Conversation

_STATELESS = ((), "This server stores nothing. Send the whole conversation in messages.")


class MessagesThinking(ThinkingOptions):
    display: str | None = Field(None, description="`omitted` hides the reasoning.")

    @field_validator("type", mode="before")
    @classmethod
    def _left_to_the_model(cls, kind: Any) -> Any:
        return "adaptive" if kind == "between_tools" else kind

    def policy(self) -> Thinking:
        return replace(super().policy(), hidden=self.display == "omitted" or None)


class OutputConfig(BaseModel):
    effort: Effort | None = None
    format: FlatFormat | None = None


class CountTokensRequest(ThinkingFields, Request):
    """The fields that make the prompt."""

    messages: list[InputMessage] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    system: Blocks = ""
    thinking: MessagesThinking | bool | None = None
    tools: list[MessagesTool] = Field([], max_length=limits.MAX_TOOLS)
    output_config: OutputConfig = OutputConfig()

    _conversation: Conversation

    @model_validator(mode="after")
    def _translate(self) -> Self:
        """Here, because a long request is validated in a thread."""
        self._conversation = self._read_conversation()
        if self.output_config.effort:
            self.reasoning_effort = self.output_config.effort
        return self

    def task(self) -> Task:
        return Task(prompt=self._conversation, model=self.model, thinking=self.thinking_policy())

    def _read_conversation(self) -> Conversation:
        messages = read_messages(self.system, self.messages)
        if messages[-1:] == [{"role": "assistant", "content": ""}]:
            messages.pop()
        prefilled = (
            bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        )
        tools = as_functions(self.tools) or None
        return Conversation(messages, tools, self.template_kwargs(), continue_final_message=prefilled)


class MessagesRequest(CountTokensRequest, SamplingFields):
    unsupported: ClassVar[dict[str, tuple[tuple[Any, ...], str]]] = {
        "container": ((), "This server runs no code."),
        "thread": _STATELESS,
        "resumption": _STATELESS,
        "compaction": ((), "Ask for a summary in a message."),
        "n": ((1,), "Use /v1/chat/completions."),
        "logprobs": ((False,), "Use /v1/chat/completions or /v1/responses."),
        "response_format": ((), "Use output_config.format."),
        "structured_outputs": ((), "Use output_config.format, or /v1/chat/completions."),
    }

    max_tokens: int = Field(ge=0, description="Clamped to the context that is left. 0 only fills the cache.")
    stream: bool = False
    stop_sequences: Stops = Field([])
    tool_choice: MessagesToolChoice = MessagesToolChoice(type="auto")
    output_format: FlatFormat | None = Field(None, description="The older name of output_config.format.")
    # These are reported instead of refused.
    mcp_servers: list[Any] = Field([])
    context_management: Json | None = None

    def task(self) -> Task:
        conversation = self._conversation
        functions = list(map(dict, conversation.tools or ()))
        return Task(
            prompt=conversation,
            model=self.model,
            sampling=self.sampling(),
            max_tokens=self.max_tokens,
            stop=stop_strings(self.stop_sequences),
            thinking=self.thinking_policy(),
            tools=self.tool_choice.use(self.tools, functions),
            format=self._format(conversation.continue_final_message),
            cache_salt=self.cache_salt,
            adjusted=self._not_served(),
        )

    def _format(self, prefilled: bool) -> Format | None:
        given = self.output_config.format or self.output_format
        param = "output_config.format" if self.output_config.format else "output_format"
        form = given.format(param) if given else None
        if form and prefilled:
            raise Refusal(f"{param} shapes the whole answer, so the answer can't be prefilled.", param=param)
        return form

    def _not_served(self) -> dict[str, object]:
        types = [tool.hosted_type for tool in self.tools if tool.hosted_type]
        adjusted = hosted.left_out([*types, "mcp"] if self.mcp_servers else types)
        return adjusted | ({"context_management": "null"} if self.context_management else {})
