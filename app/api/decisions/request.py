"""A request for decisions, and the task that it asks for."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec.structs import replace
from pydantic import Field, StrictBool, StrictStr

from app.api import limits
from app.api.fields.content_parts import ContentReader, refuse_malformed
from app.api.fields.request_body import Reported, RequestBody, RequestObject, Unsupported, quoted
from app.api.responses.history import InputItem, InputItems, read_input
from app.decisions.questions import DecisionTask, Option, Question
from app.errors import ApiError
from app.json_types import JsonObject, json_text
from app.prompt import Conversation, MediaPart, Message, Part, TextPart

_TRUTH = (Option(True), Option(False))


class QuestionPart(RequestObject):
    """It has `text`, `image_url` or `data`, as its type says."""

    type: Literal["input_text", "input_image", "input_json"]
    text: str | None = None
    image_url: str | None = None
    detail: Literal["low", "high", "auto", "original"] = "auto"
    data: Any = None

    def part(self, where: str) -> Part:
        if self.type == "input_json":
            return TextPart(_json_as_text(self.data, where))
        key, value = ("text", self.text) if self.type == "input_text" else ("image_url", self.image_url)
        if value is None:
            raise ApiError(f"{where}.{key} is needed, as a string.", param=f"{where}.{key}")
        if self.type == "input_text":
            return TextPart(value)
        image = ContentReader().attachment("image", self.model_dump(), where)
        assert isinstance(image, MediaPart)
        return replace(image, is_required=True)


class ChoiceOption(RequestObject):
    value: StrictStr | StrictBool
    description: str = ""


class ScoreLevel(RequestObject):
    label: str
    description: str = ""


class DecisionQuestion(RequestObject):
    """A choice has `choices`, and a score has `levels`, from the lowest."""

    type: Literal["predicate", "choice", "score"]
    instructions: str | Annotated[list[QuestionPart], limits.max_items(limits.MAX_PARTS)]
    name: str | None = None
    choices: Annotated[list[ChoiceOption], limits.max_items(limits.MAX_OPTIONS_OF_CHOICE)] | None = None
    levels: Annotated[list[ScoreLevel], limits.max_items(limits.MAX_LEVELS)] | None = None

    def question(self, where: str) -> Question:
        for kind, field in (("choice", "choices"), ("score", "levels")):
            given, param = getattr(self, field), f"{where}.{field}"
            if kind == self.type and len(given or ()) < 2:
                raise ApiError(f"{param} needs at least 2 members.", param=param)
            if kind != self.type and given:
                raise ApiError(f"{param} is only for a question of the type {kind}.", param=param)
        options = [Option(level.label, level.description) for level in self.levels or ()]
        options += [Option(choice.value, choice.description) for choice in self.choices or ()]
        self._check_distinct(where)
        return Question(self.type, self._parts(where), options or _TRUTH, where)

    def _parts(self, where: str) -> list[Part]:
        if isinstance(self.instructions, str):
            return [TextPart(self.instructions)]
        parts = [each.part(f"{where}.instructions[{at}]") for at, each in enumerate(self.instructions)]
        return parts or [TextPart("")]

    def _check_distinct(self, where: str) -> None:
        seen: set[str | bool] = set()
        for at, choice in enumerate(self.choices or ()):
            if choice.value in seen:
                param = f"{where}.choices[{at}].value"
                raise ApiError(f"{param} repeats {quoted(json_text(choice.value))}.", param=param)
            seen.add(choice.value)


class DecisionRequest(RequestBody):
    """The body of `/v1/decisions`."""

    unsupported: ClassVar[dict[str, Unsupported]] = {
        "joint": Unsupported("Each question is read on its own.", harmless=[False]),
        "read_kwargs": Unsupported(harmless=[{}]),
    }
    reported: ClassVar[dict[str, Reported]] = {"prompt_cache_options": Reported()}

    input: str | InputItems
    questions: Annotated[
        list[DecisionQuestion],
        limits.max_items(limits.MAX_QUESTIONS),
        limits.members_within_limit("instructions", "choices", "levels"),
    ] = Field(min_length=1)
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    priority: int = Field(0, ge=-(2**31), le=2**31 - 1)

    def task(self) -> DecisionTask:
        reader = ContentReader()
        messages = self._messages(reader)
        return DecisionTask(
            input=Conversation(messages, parts_are_lines=True, param="input", has_media=reader.has_media),
            questions=[each.question(f"questions[{at}]") for at, each in enumerate(self.questions)],
            model=self.model,
            priority=self.priority,
            cache_salt=self.cache_salt,
            adjusted=self.not_served() | reader.adjusted,
        )

    def _messages(self, reader: ContentReader) -> list[Message]:
        if not self.input:
            return []
        if isinstance(self.input, str):
            return [Message("user", self.input)]
        _check_outputs_have_calls(self.input)
        items = [_with_json_as_text(item, f"input[{at}]") for at, item in enumerate(self.input)]
        messages = read_input(None, items, "input[{}]".format, reader, None)
        refuse_malformed(messages)
        return messages


def _check_outputs_have_calls(items: list[InputItem]) -> None:
    calls = {
        item.get("call_id") for item in items if item.get("type") in ("function_call", "custom_tool_call")
    }
    for at, item in enumerate(items):
        is_output = item.get("type") in ("function_call_output", "custom_tool_call_output")
        if is_output and item.get("call_id") not in calls:
            param = f"input[{at}].call_id"
            raise ApiError(f"{param} is {quoted(str(item.get('call_id')))}, which no call has.", param=param)


def _with_json_as_text(item: InputItem, where: str) -> InputItem:
    """The item with a text part for each `input_json`, which only this API has."""
    content = item.get("content")
    if not isinstance(content, list):
        return item
    parts: list[JsonObject | str] = [
        _json_as_text(part.get("data"), f"{where}.content[{at}]")
        if isinstance(part, dict) and part.get("type") == "input_json"
        else part
        for at, part in enumerate(content)
    ]
    return {**item, "content": parts}


def _json_as_text(data: Any, where: str) -> str:
    if not isinstance(data, dict | list):
        raise ApiError(f"{where}.data is needed, as an object or a list of objects.", param=f"{where}.data")
    return json_text(data)
