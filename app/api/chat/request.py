"""A chat completion request, and the task that it asks for."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field

from app.api.chat.conversation import ConversationFields
from app.api.chunks import prompt_logprobs
from app.api.generate import GenerateRequest
from app.api.tools import tool_use
from app.errors import Refusal
from app.generation.constraints import ToolUse
from app.generation.task import Task

_TOOLS_INSTEAD = "Use tools and tool_choice."


class FunctionName(BaseModel):
    name: str


class NamedTool(BaseModel):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool]


class AllowedToolChoice(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(ConversationFields, GenerateRequest):
    unsupported: ClassVar[dict[str, tuple[tuple[Any, ...], str]]] = {
        **GenerateRequest.unsupported,
        "audio": ((), "Only text is served."),
        "modalities": ((["text"], []), "Only text is served."),
        "web_search_options": ((), "Declare a search function in tools."),
        "functions": (([],), _TOOLS_INSTEAD),
        "function_call": (("none",), _TOOLS_INSTEAD),
        "chat_template": ((), "The operator sets the template, with --chat-template."),
        "add_special_tokens": ((False,), "The chat template writes them."),
        "echo": ((False,), "Use /v1/completions."),
    }

    max_completion_tokens: int | None = Field(None, ge=1, description="Clamped to the context that is left.")
    max_tokens: int | None = Field(None, ge=1, description="The older name of max_completion_tokens.")
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedToolChoice = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=2**20)
    logprobs_scope: Literal["answer", "all"] = "answer"
    # These change nothing that a client could check, so they are reported instead of refused.
    store: bool = False
    verbosity: str | None = None
    prediction: dict[str, Any] | None = None

    def task(self) -> Task:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", param="top_logprobs")
        limit = self.max_completion_tokens or self.max_tokens
        task = self.base_task(self.conversation(), limit, self.top_logprobs if self.logprobs else None)
        task.thinking = self.thinking_policy()
        task.tools = self._tool_use()
        task.all_logprobs = self.logprobs_scope == "all"
        if self.return_token_ids and task.thinking.hidden:
            raise Refusal("return_token_ids would show the hidden reasoning.", param="return_token_ids")
        if (top := self.prompt_logprobs) is not None:
            task.write_scores = lambda speller, _ids, entries, _text: prompt_logprobs(speller, entries, top)
        for name, in_effect in (("store", "false"), ("verbosity", "null"), ("prediction", "null")):
            if getattr(self, name):
                task.adjusted[name] = in_effect
        return task

    def _tool_use(self) -> ToolUse | None:
        tools, choice, parallel = self.tool_definitions, self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, NamedTool):
            return tool_use(tools, "required", choice.function.name, parallel)
        if isinstance(choice, AllowedToolChoice):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return tool_use(tools, choice.allowed_tools.mode, None, parallel, names)
        return tool_use(tools, choice, None, parallel)
