"""A chat completion request, and the task that it asks for."""

from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import Field

from app.api import limits
from app.api.chat.conversation import ConversationFields
from app.api.chat.tools import ChatToolChoice, Custom
from app.api.fields.content import ContentReader
from app.api.fields.history import HistoryBody
from app.api.fields.tools import ToolMode, tool_use
from app.api.fields.unserved import CONVERSATION_UNSUPPORTED, OPENAI_REPORTED
from app.api.fields.unsupported import Reported, Unsupported
from app.api.openai.custom_tools import GRAMMAR_NOT_ENFORCED
from app.api.openai.request import GenerateRequest
from app.api.replies.chunks import prompt_logprobs
from app.errors import ApiError
from app.generation.task import Task
from app.grammar import ToolUse
from app.prompt import Tool
from app.settings import LogprobsScope

_TOOLS_INSTEAD = "Use tools and tool_choice."


class ChatRequest(ConversationFields, GenerateRequest, HistoryBody):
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
    top_logprobs: int = Field(0, ge=0, le=limits.MAX_TOP_LOGPROBS)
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
        conversation = self.conversation(reader, self.known_items)
        task = self.base_task(conversation, limit, logprobs)
        task.thinking = self.thinking_policy()
        task.tools = self._tool_use(conversation.tools)
        task.logprobs_scope = self.logprobs_scope or ("all" if self.return_token_ids else None)
        if task.thinking.hidden:
            self._refuse_token_ids()
        if (top := self.prompt_logprobs) is not None:
            task.write_scores = lambda token_text, _ids, entries, _text: prompt_logprobs(
                token_text, entries, top
            )
        task.adjusted |= reader.adjusted
        return task

    @property
    def custom_tools(self) -> list[Custom]:
        return [tool.custom for tool in self.tools or () if tool.custom]

    def not_served(self) -> dict[str, object]:
        adjusted = super().not_served()
        if any(tool.format.grammar for tool in self.custom_tools):
            adjusted |= GRAMMAR_NOT_ENFORCED
        return adjusted

    def _refuse_token_ids(self) -> None:
        """Refuse to list a reply's ids. Those of hidden reasoning would be shown, or else be missing."""
        if self.return_token_ids:
            raise ApiError("return_token_ids would show the hidden reasoning.", param="return_token_ids")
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
