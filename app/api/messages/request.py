"""Anthropic's requests, and the tasks that they ask for."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from app.api import limits
from app.api.fields.content_parts import ContentReader, refuse_malformed
from app.api.fields.generation_fields import FlatFormat, SamplingFields, Stops, stop_strings
from app.api.fields.history_builder import HistoryBody
from app.api.fields.past_compactions import PackedCompaction, packed_messages
from app.api.fields.request_body import (
    CHAT_ONLY,
    CHAT_TEMPLATE,
    CONVERSATION_UNSUPPORTED,
    LISTED_LOGPROBS,
    VLLM_REPORTED,
    Reported,
    RequestObject,
    Unsupported,
)
from app.api.fields.thinking_fields import Effort, ThinkingFields, ThinkingOptions
from app.api.fields.tool_fields import DIRECT_CALLS, left_out
from app.api.messages.context_management import CompactionOptions, ContextManagement
from app.api.messages.deferred_tools import shown_tools
from app.api.messages.history import (
    Blocks,
    InputMessage,
    MessagesTool,
    MessagesToolChoice,
    ends_in_summary,
    latest_effort,
    read_messages,
    read_system,
    tools_in,
)
from app.context.compaction import Compact, Compaction
from app.context.edits import Edit
from app.engine.engine_request import AuxRequest
from app.errors import ApiError
from app.generation.task import Task, ThinkingPolicy
from app.grammar import Format
from app.prompt import Conversation, Message, Tool

_Messages = Annotated[
    list[InputMessage], limits.max_items(limits.MAX_MESSAGES), limits.members_within_limit("content")
]
_STATELESS = Unsupported("Messages are not stored. Send the whole conversation in messages.")


class MessagesThinking(ThinkingOptions):
    display: str | None = Field(None, description="`omitted` leaves the reasoning in the signature alone.")

    @field_validator("type", mode="before")
    @classmethod
    def _left_to_the_model(cls, kind: Any) -> Any:
        if kind == "between_tools":
            return "adaptive"
        return kind

    def policy(self) -> ThinkingPolicy:
        policy = super().policy()
        if self.display == "omitted":
            return replace(policy, hidden=True)
        return policy


class OutputConfig(RequestObject):
    effort: Effort | None = None
    format: FlatFormat | None = None


class CountTokensRequest(ThinkingFields, HistoryBody):
    """The body of `/v1/messages/count_tokens`: the fields that make the prompt."""

    unsupported: ClassVar[dict[str, Unsupported]] = CHAT_TEMPLATE
    reported: ClassVar[dict[str, Reported]] = {
        "resumption": Reported(),
        # To clear a message would end the cached prefix there.
        "messages.clear_at": Reported("never", harmless=["never"]),
        "output_config.task_budget": Reported(),
        "thinking.block_binding": Reported(),
        "thinking.display": Reported("summarized", harmless=["summarized", "omitted"]),
        "service_tier": Reported("auto", harmless=["auto", "standard_only"]),
        "speed": Reported("standard", harmless=["standard"]),
        "inference_geo": Reported(),
        "billing_policy": Reported(),
        "diagnostics": Reported(),
        "fallbacks": Reported(),
        "fallback_credit_token": Reported(),
        "server_timeout_minutes": Reported(),
        "top_logprobs": Reported("0", harmless=[0]),
        "tools.allowed_callers": DIRECT_CALLS,
        **VLLM_REPORTED,
        **CHAT_ONLY,
    }

    messages: _Messages = Field(min_length=1)
    system: Blocks = ""
    thinking: MessagesThinking | bool | None = None
    tools: Annotated[list[MessagesTool], limits.max_items(limits.MAX_TOOLS)] = Field([])
    tool_choice: MessagesToolChoice = MessagesToolChoice(type="auto")
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement(edits=[])
    # This is only reported.
    mcp_servers: Annotated[list[Any], limits.max_items(limits.MAX_OPTIONS)] = Field([])

    @cached_property
    def all_tools(self) -> list[MessagesTool]:
        """The declared tools, and then those that the history defines, which replace any of the same name."""
        added: dict[str | None, MessagesTool] = {
            tool.name: tool for tool in tools_in(self.messages) if tool.name
        }
        tools = [added.pop(tool.name, tool) for tool in self.tools] + list(added.values())
        if len(tools) > limits.MAX_TOOLS:
            raise ApiError(f"The limit is {limits.MAX_TOOLS} tools, with those in messages.", param="tools")
        return tools

    def task(self) -> Task:
        reader = ContentReader()
        prompt = self.conversation(reader)
        return Task(
            prompt=prompt,
            model=self.model,
            thinking=self.thinking_policy(),
            edits=self.context_management.read()[0],
            exact_history=self.exact_history,
            adjusted=self.not_served() | reader.adjusted,
        )

    def conversation(self, reader: ContentReader | None = None) -> Conversation:
        reader = reader or ContentReader()
        messages = read_messages(self.system, self.messages, reader, self.cached_history)
        # A final assistant message is the start of the answer, and an empty one starts nothing.
        if messages and messages[-1] == Message("assistant", ""):
            messages.pop()
        if not messages:
            raise ApiError("messages must hold at least one message.", param="messages")
        prefilled = messages[-1].role == "assistant" and not messages[-1].tool_calls
        refuse_malformed(messages, prefilled=prefilled)
        forced = self.tool_choice.name if self.tool_choice.type == "tool" else None
        return Conversation(
            messages,
            tools=shown_tools(self.tools, self.all_tools, messages, forced, reader),
            template_kwargs=self.template_kwargs(),
            continue_final_message=prefilled,
            parts_are_lines=True,
            has_media=reader.has_media,
            dropped_call_ids=reader.compacted_call_ids,
        )

    def not_served(self) -> dict[str, object]:
        adjusted = left_out(tool.builtin_type for tool in self.all_tools if tool.builtin_type)
        if self.mcp_servers:
            adjusted |= left_out(["mcp"])
        if self.context_management.has_unknown_edits:
            adjusted["context_management.edits"] = "omitted"
        return adjusted | super().not_served()

    def _effort(self) -> str | None:
        return latest_effort(self.messages) or self.output_config.effort or self.reasoning_effort


class MessagesRequest(CountTokensRequest, SamplingFields):
    """The body of `/v1/messages`."""

    unsupported: ClassVar[dict[str, Unsupported]] = {
        **CONVERSATION_UNSUPPORTED,
        **LISTED_LOGPROBS,
        "container": Unsupported("This server runs no code."),
        "thread": _STATELESS,
        "resumption": _STATELESS,
        "n": Unsupported("Use /v1/chat/completions.", harmless=[1]),
        "response_format": Unsupported("Use output_config.format."),
        "structured_outputs": Unsupported("Use output_config.format, or /v1/chat/completions."),
    }

    max_tokens: int = Field(ge=0, description="Clamped to the context that is left. 0 only fills the cache.")
    stream: bool = False
    stop_sequences: Stops = Field([])
    output_format: FlatFormat | None = Field(None, description="The older name of output_config.format.")
    compaction: CompactionOptions | None = None
    return_token_ids: bool = Field(False, description="Also gives the logprob of each generated token.")
    return_weight_versions: bool = False
    logprobs: bool = Field(False, description="Only beside return_token_ids, which gives them anyway.")

    def task(self) -> Task:
        if self.return_token_ids:
            self.refuse_ids_of_withheld_reasoning()
        elif self.logprobs:
            message = "logprobs needs return_token_ids here. Or use /v1/chat/completions or /v1/responses."
            raise ApiError(message, param="logprobs")
        reader = ContentReader()
        conversation = self.conversation(reader)
        edits, compact = self._edits()
        return Task(
            prompt=conversation,
            model=self.model,
            sampling=self.sampling(0 if self.return_token_ids else None),
            returns_token_ids=self.return_token_ids,
            aux=AuxRequest(versions=True) if self.return_weight_versions else None,
            max_tokens=self.max_tokens,
            stop=stop_strings(self.stop_sequences),
            include_stop=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            thinking=self.thinking_policy(),
            encodes_hidden_reasoning=True,
            tools=self.tool_choice.use(self.all_tools, conversation.tools),
            format=self._format(),
            edits=edits,
            compact=compact,
            exact_history=self.exact_history,
            cache_salt=self.cache_salt,
            kv_transfer=self.kv_transfer,
            forwarded_ids=self.forwarded_ids,
            adjusted=self.not_served() | reader.adjusted,
        )

    def encode_compaction(self, compaction: Compaction, tools: Sequence[Tool]) -> str:
        """The `encrypted_content` for a compaction of this request's history, whose prompt had `tools`."""
        declared = set(map(id, self.tools))
        added = [tool.model_dump(exclude_none=True) for tool in self.all_tools if id(tool) not in declared]
        kept = packed_messages(compaction, read_system(self.system, ContentReader()))
        loaded = [tool.name for tool in tools if tool.deferred]
        return PackedCompaction(kept=kept, tools=added, loaded=loaded).encoded()

    def _edits(self) -> tuple[list[Edit], Compact | None]:
        if self.compaction:
            if self.context_management.edits:
                raise ApiError("Give compaction or context_management, not both.", param="compaction")
            return [], self.compaction.compact()
        edits, compact = self.context_management.read()
        # A client that goes on after a pause must get an answer, however low its trigger is.
        return edits, None if ends_in_summary(self.messages) else compact

    def _format(self) -> Format | None:
        if self.output_config.format:
            return self.output_config.format.format("output_config.format")
        if self.output_format:
            return self.output_format.format("output_format")
        return None
