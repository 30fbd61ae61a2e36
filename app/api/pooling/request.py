"""The fields that every request to a pooling model has."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from app.api.fields import unserved
from app.api.fields.unsupported import RequestBody, Unsupported
from app.api.replies.encoder import encode
from app.engine.engine_request import Pooling
from app.errors import ApiError
from app.pooling.task import Input, PoolingRoute, PoolingTask
from app.prompt import Side

# In one list of inputs, queries or documents. This is OpenAI's limit.
MAX_INPUTS = 2048
# A template's variables are rendered again for each input.
_MAX_KWARGS_BYTES = 2**16

_RENAMED = Unsupported("Use use_activation.")
_TEXT_ONLY = Unsupported("Only text is pooled.", harmless=[{}])


class PoolingRequest(RequestBody):
    unsupported: ClassVar[dict[str, Unsupported]] = {
        **unserved.CHAT_TEMPLATE,
        "normalize": _RENAMED,
        "activation": _RENAMED,
        "softmax": _RENAMED,
        "mm_processor_kwargs": _TEXT_ONLY,
        "media_io_kwargs": _TEXT_ONLY,
    }

    truncate_prompt_tokens: int | None = Field(None, ge=-1, description="-1 keeps as many as fit.")
    truncation_side: Side = Field("right", description="The side that is cut off.")
    add_special_tokens: bool | None = Field(None, description="True by default, except with messages.")
    padding: Literal["max_length", "do_not_pad"] = "do_not_pad"
    use_activation: bool | None = Field(None, description="False gives raw embeddings or logits.")
    request_id: str | None = Field(None, max_length=256, description="Ends the reply's id.")
    priority: int = Field(0, ge=-(2**31), le=2**31 - 1)
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)

    def base_task(self, route: PoolingRoute, inputs: Sequence[Input]) -> PoolingTask:
        if self.truncate_prompt_tokens == 0:
            raise ApiError("truncate_prompt_tokens must be -1 or at least 1.", param="truncate_prompt_tokens")
        return PoolingTask(
            route=route,
            inputs=inputs,
            model=self.model,
            pooling=Pooling(use_activation=self.use_activation),
            add_special_tokens=self.add_special_tokens,
            truncate_prompt=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            pads=self.padding == "max_length",
            priority=self.priority,
            cache_salt=self.cache_salt,
            adjusted=self.not_served(),
        )


def check_count(items: Sequence[Any], param: str) -> None:
    if not items:
        raise ApiError(f"{param} is empty.", param=param)
    if len(items) > MAX_INPUTS:
        raise ApiError(f"{param} has {len(items)} items, and the limit is {MAX_INPUTS}.", param=param)


def check_template_kwargs(kwargs: Mapping[str, Any]) -> None:
    if len(encode(kwargs)) > _MAX_KWARGS_BYTES:
        message = f"instruction and chat_template_kwargs may have {_MAX_KWARGS_BYTES} bytes in all."
        raise ApiError(message, param="chat_template_kwargs")


def not_text(param: str) -> ApiError:
    return ApiError(f"{param} has something other than text, and only text is pooled.", param=param)
