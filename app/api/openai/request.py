"""The fields that chat and text completions share, and the task that they make."""

from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from app.api import limits
from app.api.fields.formats import ResponseFormat, StructuredOutputs
from app.api.fields.nulls import RequestObject
from app.api.fields.sampling import SamplingFields, Stops, StopString, stop_strings
from app.api.fields.unserved import OBFUSCATION, VLLM_REPORTED, VLLM_UNSUPPORTED
from app.api.fields.unsupported import OFF, Reported, Unsupported
from app.errors import ApiError
from app.generation.task import Task
from app.grammar import Format
from app.prompt import Conversation, Side
from logprobs import PackedEntries


class StreamOptions(RequestObject):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerateRequest(SamplingFields):
    unsupported: ClassVar[dict[str, Unsupported]] = VLLM_UNSUPPORTED
    reported: ClassVar[dict[str, Reported]] = {
        **VLLM_REPORTED,
        **OBFUSCATION,
        # This is SGLang's, but trainers send it to vLLM too.
        "return_routed_experts": OFF,
    }

    n: int = Field(1, ge=1, description="Clamped to the scheduler's limit.")
    stream: bool = False
    stream_options: StreamOptions | None = None
    stop: StopString | Stops = ""
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    prompt_logprobs: int | None = Field(None, ge=0, le=limits.MAX_TOP_LOGPROBS)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = Field(None, description="Logprobs call each token token_id:N.")
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Side = "left"

    def base_task(
        self, prompt: Conversation | Sequence[str | list[int]], max_tokens: int | None, logprobs: int | None
    ) -> Task:
        if max_tokens is not None and self.min_tokens > max_tokens and not self.is_prefill_leg:
            raise ApiError("min_tokens must not exceed the limit on tokens.", param="min_tokens")
        if self.truncate_prompt_tokens == 0:
            raise ApiError("truncate_prompt_tokens must be -1 or at least 1.", param="truncate_prompt_tokens")
        return Task(
            prompt=prompt,
            model=self.model,
            sampling=self.sampling(logprobs, self.prompt_logprobs),
            n=self.n,
            max_tokens=max_tokens,
            stop=stop_strings(self.stop),
            include_stop=self.include_stop_str_in_output,
            format=self._format(),
            kept_logprob_bytes=0 if self.stream else PackedEntries.BYTES_PER_LOGPROB,
            tokens_as_ids=self.return_tokens_as_token_ids,
            skip_special_tokens=self.skip_special_tokens,
            truncate_prompt=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            cache_salt=self.cache_salt,
            kv_transfer=self.kv_transfer,
            adjusted=self.not_served(),
        )

    def _format(self) -> Format | None:
        asked = None
        if self.response_format:
            asked = self.response_format.format()
        if self.structured_outputs is None:
            return asked
        return self.structured_outputs.format(asked)
