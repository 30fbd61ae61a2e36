"""The fields of a chat request that make its prompt."""

from typing import Annotated, Any, Literal, NotRequired, Required, cast

from pydantic import BaseModel, Field, ValidatorFunctionWrapHandler, WrapValidator
from typing_extensions import TypedDict

from app.api import limits
from app.api.thinking import ThinkingFields
from app.prompt import Conversation

Json = dict[str, Any]
Parts = Annotated[list[Json | str], Field(max_length=limits.MAX_PARTS)]


class PastFunction(TypedDict):
    name: str
    arguments: NotRequired[Any]


class PastCall(TypedDict, total=False):
    id: str | None
    type: str | None
    function: PastFunction | None
    custom: Json | None


class Message(TypedDict, total=False):
    role: Required[Literal["system", "developer", "user", "assistant", "tool", "function"]]
    content: Annotated[str | Parts | Json, Field(union_mode="left_to_right")] | None
    name: str | None
    reasoning_content: str | None
    reasoning: str | None
    refusal: str | None
    tool_calls: Annotated[list[PastCall], Field(max_length=limits.MAX_PARTS)] | None
    tool_call_id: str | None
    function_call: PastFunction | None
    audio: Any


class Function(BaseModel):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class FunctionTool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


def _as_sent(tool: Any, check: ValidatorFunctionWrapHandler) -> Json:
    """Templates print a tool as JSON, so its keys keep the client's order. Only nulls go."""
    check(tool)
    function = {key: value for key, value in tool["function"].items() if value is not None}
    return {**({} if "type" in tool else {"type": "function"}), **tool, "function": function}


class ConversationFields(ThinkingFields):
    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    tools: list[Annotated[FunctionTool, WrapValidator(_as_sent)]] | None = Field(
        None, max_length=limits.MAX_TOOLS
    )
    documents: list[Json] | None = Field(None, max_length=limits.MAX_PARTS)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def tool_definitions(self) -> list[Json]:
        return cast(list[Json], self.tools or [])

    def conversation(self) -> Conversation:
        return Conversation(
            self.messages,
            self.tool_definitions or None,
            self.template_kwargs(),
            self.add_generation_prompt,
            self.continue_final_message,
            self.documents,
        )
