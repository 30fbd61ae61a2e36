"""A chat completion request, and the task that it asks for."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec.structs import replace
from pydantic import Field, ModelWrapValidatorHandler, model_validator

from app.api import limits
from app.api.chat.history import ChatInputMessage, read_messages
from app.api.fields.content_parts import ContentReader, refuse_malformed
from app.api.fields.generation_fields import GenerateRequest
from app.api.fields.history_builder import CachedHistory, HistoryBody
from app.api.fields.request_body import (
    CONVERSATION_UNSUPPORTED,
    OPENAI_REPORTED,
    Reported,
    RequestObject,
    Unsupported,
    without_nulls,
)
from app.api.fields.thinking_fields import ThinkingFields
from app.api.fields.tool_fields import (
    ToolMode,
    ToolName,
    custom_tool,
    input_grammar,
    tool_use,
)
from app.errors import ApiError
from app.generation.task import Task
from app.grammar import ToolUse
from app.json_types import JsonObject
from app.prompt import Conversation, Message, Tool, text_of
from app.settings import LogprobsScope

# These mark a message as a prefill: `prefix` for DeepSeek and Mistral, `partial` for Kimi and Qwen.
_PREFILL_KEYS = ("prefix", "partial")
_TOOLS_INSTEAD = "Use tools and tool_choice."


class Function(RequestObject):
    name: ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class CustomGrammar(RequestObject):
    syntax: str | None = None
    definition: str


class CustomFormat(RequestObject):
    type: Literal["text", "grammar"] = "text"
    grammar: CustomGrammar | None = None


class Custom(RequestObject):
    """A tool that takes free text."""

    name: ToolName
    description: str | None = None
    format: CustomFormat = CustomFormat()

    def tool(self, where: str) -> Tool:
        given, param = self.format.grammar, f"{where}.format.grammar"
        if given is None and self.format.type == "grammar":
            raise ApiError(f"{param} is required.", param=param)
        grammar = input_grammar(given.syntax, given.definition, param) if given else None
        return custom_tool(self.name, self.description, grammar)


class ChatTool(RequestObject):
    """A declared tool. It has `function` or `custom`."""

    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    _sent: JsonObject

    @model_validator(mode="wrap")
    @classmethod
    def _remember_what_was_sent(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Keep the tool's JSON.

        Validation loses the order of keys and the unknown ones, and a template prints both.
        """
        tool = validate(data)
        if isinstance(data, dict):
            tool._sent = data
        if tool.function:
            tool.custom = None
        return tool

    def tool(self, where: str) -> Tool:
        if self.custom:
            return self.custom.tool(f"{where}.custom")
        function = self.function
        if function is None:
            raise ApiError(f"{where}.{self.type} is required.", param=f"{where}.{self.type}")
        as_sent = without_nulls(self._sent)
        as_sent["function"] = without_nulls(as_sent["function"])
        if "type" not in as_sent:
            as_sent = {"type": "function", **as_sent}
        return Tool(function.name, function.description, function.parameters, function.strict, as_sent)


class Named(RequestObject):
    name: str


class _ToolReference(RequestObject):
    function: Named | None = None
    custom: Named | None = None

    def name(self, where: str) -> str:
        named = self.function or self.custom
        if named is None:
            raise ApiError(f"{where} needs function.name or custom.name.", param=f"{where}.function")
        return named.name


class AllowedTool(_ToolReference):
    type: Literal["function", "custom"] = "function"


class AllowedTools(RequestObject):
    mode: ToolMode = "auto"
    tools: Annotated[list[AllowedTool], limits.max_items(limits.MAX_TOOLS)]


class ChatToolChoice(_ToolReference):
    """One tool, a list of them, or a mode that is written as an object."""

    type: Literal["function", "custom", "allowed_tools", ToolMode] = "function"
    allowed_tools: AllowedTools | None = None

    def use(self, tools: Sequence[Tool], *, parallel: bool) -> ToolUse | None:
        if self.type == "function" or self.type == "custom":
            return tool_use(tools, "required", parallel=parallel, name=self.name("tool_choice"))
        if self.type != "allowed_tools":
            return tool_use(tools, self.type, parallel=parallel)
        where = "tool_choice.allowed_tools"
        if self.allowed_tools is None:
            raise ApiError(f"{where} is required.", param=where)
        names = [tool.name(f"{where}.tools[{at}]") for at, tool in enumerate(self.allowed_tools.tools)]
        return tool_use(tools, self.allowed_tools.mode, parallel=parallel, allowed=names)


ChatMessages = Annotated[
    list[ChatInputMessage],
    limits.max_items(limits.MAX_MESSAGES),
    limits.members_within_limit("content", "tool_calls"),
]


class ConversationFields(ThinkingFields):
    """The fields of a chat request that make its prompt."""

    messages: ChatMessages = Field(min_length=1)
    tools: Annotated[list[ChatTool], limits.max_items(limits.MAX_TOOLS)] | None = None
    documents: Annotated[list[JsonObject], limits.max_items(limits.MAX_PARTS)] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(
        self, reader: ContentReader | None = None, known: CachedHistory | None = None
    ) -> Conversation:
        reader = reader or ContentReader()
        messages = read_messages(self.messages, reader, known)
        prefilled = self._continues(messages[-1])
        for at, message in enumerate(messages[:-1] if prefilled else messages):
            if message.extra:
                messages[at] = _closed(message, reader)
        refuse_malformed(messages, prefilled=prefilled)
        return Conversation(
            messages,
            tools=[declared.tool(f"tools[{at}]") for at, declared in enumerate(self.tools or ())],
            template_kwargs=self.template_kwargs(),
            documents=self.documents or (),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=prefilled,
            has_media=reader.has_media,
        )

    def _continues(self, final: Message) -> bool:
        """Whether the model goes on with the final message, in place of starting a turn."""
        if self.continue_final_message:
            return True
        if final.role != "assistant" or final.tool_calls:
            return False
        if _prefill_keys(final):
            return True
        # Chat UIs resend a reply that was cut in its reasoning, with no flag. A request that says how its
        # prompt ends is taken at its word.
        if not self.add_generation_prompt or "continue_final_message" in self.model_fields_set:
            return False
        return bool(final.reasoning) and not text_of(final.content)


class ChatRequest(ConversationFields, GenerateRequest, HistoryBody):
    """The body of `/v1/chat/completions`."""

    unsupported: ClassVar[dict[str, Unsupported]] = {
        **CONVERSATION_UNSUPPORTED,
        "audio": Unsupported("Only text is served."),
        "modalities": Unsupported("Only text is served.", harmless=[["text"], []]),
        "web_search_options": Unsupported("Declare a search function in tools."),
        "functions": Unsupported(_TOOLS_INSTEAD, harmless=[[]]),
        "function_call": Unsupported(_TOOLS_INSTEAD, harmless=["none"]),
        "moderation": Unsupported(),
    }
    reported: ClassVar[dict[str, Reported]] = {
        **OPENAI_REPORTED,
        "verbosity": Reported(),
        "prediction": Reported(),
        **GenerateRequest.reported,
    }

    max_completion_tokens: int | None = Field(None, ge=1, description="Clamped to the context that is left.")
    max_tokens: int | None = Field(None, ge=1, description="The older name of max_completion_tokens.")
    tool_choice: ToolMode | ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = limits.alternatives(0)
    logprobs_scope: LogprobsScope | None = Field(
        None, description="The tokens in logprobs.content. A request for token ids defaults to all."
    )
    # These are only reported.
    store: bool = False
    verbosity: str | None = None
    prediction: dict[str, Any] | None = None

    def task(self) -> Task:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        limit = self.max_completion_tokens or self.max_tokens
        logprobs = self.top_logprobs if self.logprobs else None
        reader = ContentReader()
        conversation = self.conversation(reader, self.cached_history)
        task = self.base_task(conversation, limit, logprobs)
        task.thinking, task.exact_history = self.thinking_policy(), self.exact_history
        task.tools = self._tool_use(conversation.tools)
        task.logprobs_scope = self.logprobs_scope or ("all" if self.return_token_ids else None)
        if task.thinking.hidden:
            self._refuse_token_ids()
        task.adjusted |= reader.adjusted
        return task

    @property
    def custom_tools(self) -> list[Custom]:
        return [tool.custom for tool in self.tools or () if tool.custom]

    def _refuse_token_ids(self) -> None:
        """Refuse to list a reply's ids. Those of hidden reasoning would be shown, or else be missing."""
        if self.return_token_ids:
            self.refuse_ids_of_withheld_reasoning()
        if self.return_tokens_as_token_ids and self.logprobs and self.logprobs_scope != "answer":
            raise ApiError(
                "return_tokens_as_token_ids would show the hidden reasoning. "
                'For the ids of the answer alone, set logprobs_scope to "answer".',
                param="return_tokens_as_token_ids",
            )

    def _tool_use(self, tools: Sequence[Tool]) -> ToolUse | None:
        if isinstance(self.tool_choice, str):
            return tool_use(tools, self.tool_choice, parallel=self.parallel_tool_calls)
        return self.tool_choice.use(tools, parallel=self.parallel_tool_calls)


def _prefill_keys(message: Message) -> list[str]:
    return [key for key in _PREFILL_KEYS if message.extra and message.extra.get(key) is True]


def _closed(message: Message, reader: ContentReader) -> Message:
    """Take back and report a message's claim to be a prefill. A template would leave its turn open."""
    keys = _prefill_keys(message)
    if not keys or not message.extra:
        return message
    reader.adjusted |= {f"messages.{key}": "false" for key in keys}
    return replace(message, extra={key: value for key, value in message.extra.items() if key not in keys})
