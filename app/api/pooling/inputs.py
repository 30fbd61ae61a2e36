"""What is to be embedded or classified: texts, token ids or conversations, one or a batch."""

from typing import Annotated, Any

from pydantic import Field, StrictInt, model_validator

from app.api import limits
from app.api.chat.conversation import ChatMessages, ConversationFields
from app.api.fields.content import ContentReader
from app.api.pooling.request import MAX_INPUTS, PoolingRequest, check_count, check_template_kwargs, not_text
from app.errors import ApiError
from app.pooling.task import Input, PoolingRoute, PoolingTask

_Tokens = Annotated[list[StrictInt], limits.at_most(limits.MAX_PROMPT_IDS)]
_Batch = limits.at_most(MAX_INPUTS)


class InputRequest(ConversationFields, PoolingRequest):
    input: str | _Tokens | Annotated[list[str], _Batch] | Annotated[list[_Tokens], _Batch] | None = Field(
        None, description="It may also hold what `messages` does."
    )
    messages: ChatMessages | Annotated[list[ChatMessages], _Batch] = Field([])  # type: ignore[assignment]
    add_generation_prompt: bool = False

    @model_validator(mode="before")
    @classmethod
    def _sort_out_forms(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if _has_messages(data.get("input")) and not data.get("messages"):
            data = {**data, "messages": data["input"], "input": None}
        for name in ("input", "messages"):
            # The union's own complaint would be that the first of the batch is no token or message.
            given = data.get(name)
            if given and isinstance(given, list) and isinstance(given[0], str | list):
                check_count(given, name)
        if isinstance(data.get("messages"), list):
            _check_messages(data["messages"])
        return data

    def input_task(self, route: PoolingRoute) -> PoolingTask:
        if (self.input is not None) == bool(self.messages):
            raise ApiError("Give either input or messages.", param="input")
        if self.input is not None:
            self._refuse_fields_for_messages()
            return self.base_task(route, _inputs(self.input))
        reader = ContentReader()
        task = self.base_task(route, self._conversations(reader))
        task.thinking = self.thinking_policy()
        task.adjusted |= reader.adjusted
        return task

    def _conversations(self, reader: ContentReader) -> list[Input]:
        if not isinstance(self.messages[0], list):
            return [Input(self.conversation(reader), "messages")]
        # These would be read and rendered again for each conversation, however large they are.
        for name in ("tools", "documents"):
            if getattr(self, name):
                raise ApiError(f"{name} goes with one conversation, not with a batch.", param=name)
        check_template_kwargs(self.chat_template_kwargs)
        inputs = []
        for at, messages in enumerate(self.messages):
            param = f"messages[{at}]"
            if not messages:
                raise ApiError(f"{param} is empty.", param=param)
            inputs.append(Input(self.model_copy(update={"messages": messages}).conversation(reader), param))
        return inputs

    def _refuse_fields_for_messages(self) -> None:
        for name in ConversationFields.model_fields:
            if getattr(self, name):
                raise ApiError(f"{name} goes with messages, not with a plain input.", param=name)


def _inputs(given: Any) -> list[Input]:
    if given == []:
        raise ApiError("input is empty.", param="input")
    if isinstance(given, str) or isinstance(given[0], int):
        return [Input(given, "input")]
    return [Input(each, f"input[{at}]") for at, each in enumerate(given)]


def _has_messages(given: Any) -> bool:
    """Whether the first thing in it, or in its first list, is a message."""
    for _ in range(2):
        given = given[0] if given and isinstance(given, list) else None
        if isinstance(given, dict):
            return "role" in given
    return False


def _check_messages(given: list[Any]) -> None:
    """Chat's limits on one conversation hold for the batch as a whole, and no message may have media."""
    messages = [message for each in given for message in (each if isinstance(each, list) else [each])]
    if len(messages) > limits.MAX_MESSAGES:
        raise ApiError(f"The limit is {limits.MAX_MESSAGES} messages, in all.", param="messages")
    members = 0
    for message in messages:
        if not isinstance(message, dict):
            continue
        content, calls = message.get("content"), message.get("tool_calls")
        parts = content if isinstance(content, list) else [content]
        members += len(parts) + (len(calls) if isinstance(calls, list) else 0)
        if members > limits.MAX_MEMBERS:
            raise ApiError(f"The limit is {limits.MAX_MEMBERS} parts and calls, in all.", param="messages")
        if message.get("audio") or message.get("images") or not all(map(_is_text, parts)):
            raise not_text("messages")


def _is_text(part: Any) -> bool:
    return not isinstance(part, dict) or isinstance(part.get("text"), str)
