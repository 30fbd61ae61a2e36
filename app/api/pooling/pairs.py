"""What `/score` and `/rerank` share: queries and documents, and how they are cut and joined."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo

from app.api import limits
from app.api.pooling.request import MAX_INPUTS, PoolingRequest, check_count, check_template_kwargs, not_text
from app.errors import ApiError
from app.json_types import JsonObject
from app.pooling.task import Input, PoolingTask


def _count_first(given: Any, field: ValidationInfo) -> Any:
    """The union's own complaint would be that a list is no string."""
    if isinstance(given, list):
        check_count(given, str(field.field_name))
    return given


# An object is Cohere's `{"text": ...}`, or vLLM's `{"content": [parts]}`.
PairText = str | JsonObject
PairTexts = Annotated[
    PairText | Annotated[list[PairText], limits.at_most(MAX_INPUTS)], BeforeValidator(_count_first)
]


class PairRequest(PoolingRequest):
    max_tokens_per_query: int = Field(0, ge=0, description="0 is no limit.")
    max_tokens_per_doc: int = Field(0, ge=0, description="0 is no limit.")
    instruction: str | None = Field(None, description="A variable for the score template.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the score template.")

    def pair_task(self, queries_field: str, documents_field: str) -> PoolingTask:
        queries = self._inputs(queries_field, self.max_tokens_per_query)
        documents = self._inputs(documents_field, self.max_tokens_per_doc)
        if len(queries) not in (1, len(documents)):
            message = f"{queries_field} must have one text, or one for each of {documents_field}."
            raise ApiError(message, param=queries_field)
        task = self.base_task("/score", documents)
        task.queries = queries
        instruction = {"instruction": self.instruction} if self.instruction else {}
        task.score_template_kwargs = instruction | self.chat_template_kwargs
        check_template_kwargs(task.score_template_kwargs)
        return task

    def _inputs(self, field: str, max_tokens: int) -> list[Input]:
        given = getattr(self, field)
        if not isinstance(given, list):
            return [Input(_text(given, field), field, max_tokens)]
        places = [f"{field}[{at}]" for at in range(len(given))]
        return [Input(_text(each, at), at, max_tokens) for each, at in zip(given, places, strict=True)]


def _text(given: PairText, param: str) -> str:
    if isinstance(given, str):
        return given
    parts = given.get("content") or [given]
    if not isinstance(parts, list):
        raise not_text(param)
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts) or given.get("image"):
        raise not_text(param)
    return "".join(texts)
