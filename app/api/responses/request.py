"""A Responses request, and the task that it asks for."""

from collections.abc import Sequence, Set
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Raw
from pydantic import Field

from app.api import limits
from app.api.fields.content_parts import ContentReader, refuse_malformed
from app.api.fields.generation_fields import FlatFormat, SamplingFields, Stops, StopString, stop_strings
from app.api.fields.history_builder import HistoryBody
from app.api.fields.past_compactions import PackedCompaction, packed_messages
from app.api.fields.request_body import (
    CHAT_ONLY,
    CONVERSATION_UNSUPPORTED,
    LISTED_LOGPROBS,
    OBFUSCATION,
    OFF,
    OPENAI_REPORTED,
    VLLM_REPORTED,
    Reported,
    RequestObject,
    Unsupported,
)
from app.api.fields.thinking_fields import ReasoningOptions, ThinkingFields
from app.api.fields.tool_fields import DIRECT_CALLS
from app.api.responses.echo import repeated_fields
from app.api.responses.history import InputItem, InputItems, add_tools_in, prefill_of, read_input, tools_in
from app.api.responses.tool_set import ResponsesTools, ToolChoice, ToolSet
from app.context.compaction import Compact, Compaction
from app.context.edits import Truncate
from app.engine.engine_request import AuxRequest
from app.generation.task import Task
from app.grammar import Format
from app.json_types import JsonObject, first_string
from app.prompt import Conversation, Message

_TOOL_REPORTED = {
    "tools.allowed_callers": DIRECT_CALLS,
    "tools.output_schema": Reported(),
    "tools.async": OFF,
}
# A response repeats its logprobs, as JSON, when it ends. A background one logs all those events too.
_KEPT_LOGPROB_BYTES = 270


class ResponsesReasoning(ReasoningOptions):
    summary: str | None = Field(None, description="`detailed` repeats the whole reasoning as its summary.")
    generate_summary: str | None = Field(None, description="The older name of summary.")


class TextOptions(RequestObject):
    format: FlatFormat | None = None
    verbosity: str | None = None


class NamedConversation(RequestObject):
    id: str


class ContextEntry(RequestObject):
    type: str = Field(description="`compaction`. Any other is left out.")
    compact_threshold: int | None = Field(None, ge=0, description="Clamped to what the context allows.")


class ResponsesRequest(ThinkingFields, SamplingFields, HistoryBody):
    """The body of `/v1/responses`."""

    history_field: ClassVar[str] = "input"
    unsupported: ClassVar[dict[str, Unsupported]] = {
        **CONVERSATION_UNSUPPORTED,
        **LISTED_LOGPROBS,
        "previous_input_messages": Unsupported("Send the whole conversation in input.", harmless=[[]]),
        "prompt": Unsupported("This server stores no prompts. Send the text in instructions and input."),
        "moderation": Unsupported(),
        "n": Unsupported("Use /v1/chat/completions.", harmless=[1]),
        "max_tokens": Unsupported("Use max_output_tokens."),
        "response_format": Unsupported("Use text.format."),
        "structured_outputs": Unsupported("Use text.format, or /v1/chat/completions."),
    }
    reported: ClassVar[dict[str, Reported]] = {
        **OPENAI_REPORTED,
        "text.verbosity": Reported(),
        "reasoning.context": Reported("auto", harmless=["auto"]),
        "reasoning.mode": Reported("standard", harmless=["standard"]),
        "reasoning.experimental": Reported(),
        "access_programs": Reported(),
        "background_options": Reported(),
        "image": Reported(),
        "storage_routing": Reported(),
        "enable_response_messages": OFF,
        **_TOOL_REPORTED,
        # The members of a namespace.
        **{f"tools.{path}": field for path, field in _TOOL_REPORTED.items()},
        **OBFUSCATION,
        **VLLM_REPORTED,
        **CHAT_ONLY,
    }

    input: str | InputItems = Field([], description="May be left out beside instructions.")
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: int | None = Field(None, ge=1, description="Clamped to the context that is left.")
    stop: StopString | Stops = ""
    reasoning: ResponsesReasoning | bool | None = None
    text: TextOptions = TextOptions()
    tools: ResponsesTools = Field([])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include: Annotated[list[str], limits.max_items(limits.MAX_OPTIONS)] = Field([])
    top_logprobs: int = limits.alternatives(0)
    return_token_ids: bool = Field(False, description="Also gives the logprob of each generated token.")
    return_weight_versions: bool = False
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: Annotated[list[ContextEntry], limits.max_items(limits.MAX_OPTIONS)] = Field([])
    client_metadata: Any = Field(None, description="Codex says here that it asks for a summary.")
    # These need a store.
    store: bool = Field(True, description="Without --store, nothing is stored.")
    background: bool = False
    previous_response_id: str = ""
    named_conversation: str | NamedConversation = Field("", alias="conversation")
    # These only come back in the reply. `max_tool_calls` counts calls of built-in tools.
    metadata: Annotated[dict[str, Any], limits.max_items(limits.MAX_OPTIONS)] = Field({})
    max_tool_calls: int | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    # The items of the previous response or the conversation, once they are loaded.
    _earlier: Sequence[InputItem] = ()
    # The positions in `input` of the items that repeat one of those.
    _duplicates: Set[int] = frozenset()

    @property
    def conversation_id(self) -> str:
        named = self.named_conversation
        return named if isinstance(named, str) else named.id

    @property
    def input_items(self) -> list[InputItem]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return self.input

    @property
    def duplicates(self) -> Set[int]:
        return self._duplicates

    def set_items(self, earlier: Sequence[InputItem], own: list[InputItem], duplicates: Set[int]) -> None:
        """Give the request the stored items that it refers to, before anything is made of it."""
        if earlier or own != self.input:
            self.cached_history = None
        self._earlier, self.input, self._duplicates = earlier, own, duplicates

    @cached_property
    def _new_positions(self) -> Sequence[int]:
        """The positions in `input` of the items that join the history."""
        positions, duplicates = range(len(self.input_items)), self._duplicates
        return [at for at in positions if at not in duplicates] if duplicates else positions

    @cached_property
    def _all_items(self) -> list[InputItem]:
        return [*self._earlier, *map(self.input_items.__getitem__, self._new_positions)]

    def _place(self, position: int) -> str:
        """Where the item at a position of the whole history came from, for an error to name."""
        earlier = len(self._all_items) - len(self._new_positions)
        if position >= earlier:
            return f"input[{self._new_positions[position - earlier]}]"
        if self.previous_response_id:
            return f"previous_response_id[{position}]"
        return f"conversation[{position}]"

    @cached_property
    def tool_set(self) -> ToolSet:
        """The tools of the request, and those that its input items add."""
        tool_set = ToolSet()
        tool_set.add(self.tools, "tools")
        add_tools_in(self._all_items, self._place, tool_set)
        tool_set.show_unreachable(self.tool_choice)
        return tool_set

    @property
    def summary(self) -> str | None:
        """The kind of reasoning summary that is served.

        Many clients show only summaries, so one that insists gets the reasoning itself there.
        """
        if self._asked_summary in ("concise", "detailed"):
            return "detailed"
        return None

    @property
    def _asked_summary(self) -> str | None:
        if isinstance(self.reasoning, ResponsesReasoning):
            return self.reasoning.summary or self.reasoning.generate_summary
        return None

    @cached_property
    def repeated(self) -> dict[str, Raw]:
        """The fields that the response repeats, as JSON."""
        return repeated_fields(self)

    def task(self) -> Task:
        reader, compact = ContentReader(), self._compact()
        # For a large body this is a thread, and the encoder works on the event loop.
        _ = self.repeated, compact and self._brought_tools
        if self.return_token_ids:
            self.refuse_ids_of_withheld_reasoning()
        has_logprobs = self.wants_text_logprobs or self.return_token_ids
        kept_bytes = _KEPT_LOGPROB_BYTES * (3 if self.background else 1)
        return Task(
            prompt=self.conversation(reader),
            model=self.model,
            sampling=self.sampling(self.top_logprobs if has_logprobs else None),
            max_tokens=self.max_output_tokens,
            stop=stop_strings(self.stop),
            include_stop=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            thinking=self.thinking_policy(),
            returns_token_ids=self.return_token_ids,
            aux=AuxRequest(versions=True) if self.return_weight_versions else None,
            kept_logprob_bytes=kept_bytes if self.wants_text_logprobs else 0,
            encodes_hidden_reasoning=True,
            tools=self.tool_set.use(self.tool_choice, parallel=self.parallel_tool_calls),
            format=self._format(),
            # A history that is compacted in time never needs truncation.
            edits=[Truncate()] if self.truncation == "auto" and not compact else [],
            compact=compact,
            is_clients_summary=not compact and self._asks_for_summary,
            exact_history=self.exact_history,
            item_ids=[item_id for item in self._all_items if isinstance(item_id := item.get("id"), str)],
            cache_salt=self.cache_salt,
            kv_transfer=self.kv_transfer,
            forwarded_ids=self.forwarded_ids,
            adjusted=self.not_served() | reader.adjusted,
        )

    def conversation(self, reader: ContentReader | None = None) -> Conversation:
        reader = reader or ContentReader()
        messages = read_input(self.instructions, self._all_items, self._place, reader, self.cached_history)
        prefill = prefill_of(self._all_items, messages[-1], reader, has_format=bool(self._format()))
        if prefill == Message("assistant", "") and messages[:-1]:
            messages, prefill = messages[:-1], None  # It starts nothing.
        elif prefill:
            messages[-1] = prefill
        refuse_malformed(messages, prefilled=bool(prefill))
        return Conversation(
            messages,
            tools=self.tool_set.tools,
            template_kwargs=self.template_kwargs(),
            continue_final_message=bool(prefill),
            parts_are_lines=True,
            param="input",
            has_media=reader.has_media,
            dropped_call_ids=reader.compacted_call_ids,
        )

    def encode_compaction(self, compaction: Compaction) -> str:
        """The `encrypted_content` for a compaction of this request's history."""
        kept = packed_messages(compaction, [Message("system", self.instructions or "")])
        follows = self._ends_in_trigger
        return PackedCompaction(compaction.summary, kept, self._brought_tools, [], follows).encoded()

    @cached_property
    def _brought_tools(self) -> list[JsonObject]:
        return tools_in(self._all_items)

    @property
    def _asks_for_summary(self) -> bool:
        given = self.client_metadata
        turn = first_string(given, "x-codex-turn-metadata") if isinstance(given, dict) else None
        return '"request_kind":"compaction"' in (turn or "")

    @property
    def _ends_in_trigger(self) -> bool:
        return any(item.get("type") == "compaction_trigger" for item in self.input_items[-1:])

    def _compact(self) -> Compact | None:
        if self._ends_in_trigger:
            return Compact(is_forced=True, answers=False)
        entries = [entry for entry in self.context_management if entry.type == "compaction"]
        return Compact(max_tokens=entries[-1].compact_threshold) if entries else None

    def _format(self) -> Format | None:
        return self.text.format.format("text.format") if self.text.format else None

    @property
    def wants_text_logprobs(self) -> bool:
        """Whether each `output_text` is to have its logprobs."""
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def not_served(self) -> dict[str, object]:
        adjusted = self.tool_set.adjusted | super().not_served()
        if self._asked_summary in ("auto", "concise"):
            adjusted["reasoning.summary"] = self.summary or "null"
        if any(entry.type != "compaction" for entry in self.context_management):
            adjusted["context_management"] = "omitted"
        if self._duplicates:
            adjusted["history.duplicates"] = "omitted"
        return adjusted


class CompactRequest(ResponsesRequest):
    """The body of `/v1/responses/compact`. What it says of the reply's form has no bearing on a summary."""

    unsupported: ClassVar[dict[str, Unsupported]] = {
        **ResponsesRequest.unsupported,
        "stream": Unsupported("Stream a response whose input ends with a compaction_trigger.", [False]),
        "background": Unsupported("End a background response's input with a compaction_trigger.", [False]),
    }
    reported: ClassVar[dict[str, Reported]] = {
        **ResponsesRequest.reported,
        "return_token_ids": OFF,
        "return_weight_versions": OFF,
    }

    def _compact(self) -> Compact:
        return Compact(is_forced=True, answers=False)
