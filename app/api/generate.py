"""The fields that chat and text completions share, and the task that they make."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field

from app.api.fields import SamplingFields, Stops, StopString, stop_strings
from app.api.formats import ResponseFormat, StructuredOutputs
from app.errors import Refusal
from app.generation.constraints import Format
from app.generation.task import Task
from app.prompt import Conversation

_GUIDED = ((), "Use structured_outputs or response_format.")


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerateRequest(SamplingFields):
    unsupported: ClassVar[dict[str, tuple[tuple[Any, ...], str]]] = {
        "use_beam_search": ((False,), ""),
        "length_penalty": ((1,), "It applies to beam search."),
        "best_of": ((1,), "Use n."),
        "logprob_token_ids": (([],), ""),
        "return_tokens_as_token_ids": ((False,), "Use return_token_ids."),
        "return_token_offsets": ((False,), ""),
        "return_prompt_text": ((False,), "Use /tokenize."),
        "repetition_detection": ((), "Use the no_repeat_ngram logits processor."),
        "vllm_xargs": (({},), "Use logits_processors."),
        "kv_transfer_params": (({},), ""),
        "ec_transfer_params": (({},), ""),
        "mm_processor_kwargs": (({},), "Only text is served."),
        "media_io_kwargs": (({},), "Only text is served."),
        "prompt_embeds": ((), "Only text is served."),
        "watermarking": ((True,), ""),
        "stream_interval": ((1,), ""),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), _GUIDED),
    }

    n: int = Field(1, ge=1, description="Clamped to the scheduler's limit.")
    stream: bool = False
    stream_options: StreamOptions | None = None
    stop: StopString | Stops = ""
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    prompt_logprobs: int | None = Field(None, ge=0, le=2**20)
    return_token_ids: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"

    def base_task(
        self, prompt: Conversation | Sequence[str | list[int]], max_tokens: int | None, logprobs: int | None
    ) -> Task:
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise Refusal("min_tokens must not exceed the limit on tokens.", param="min_tokens")
        if self.truncate_prompt_tokens == 0:
            raise Refusal("truncate_prompt_tokens must be -1 or at least 1.", param="truncate_prompt_tokens")
        return Task(
            prompt=prompt,
            model=self.model,
            sampling=self.sampling(logprobs, self.prompt_logprobs),
            n=self.n,
            max_tokens=max_tokens,
            stop=stop_strings(self.stop),
            include_stop=self.include_stop_str_in_output,
            format=self._format(),
            skip_special_tokens=self.skip_special_tokens,
            truncate_prompt=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            cache_salt=self.cache_salt,
        )

    def _format(self) -> Format | None:
        asked = self.response_format.format() if self.response_format else None
        if self.structured_outputs is None:
            return asked
        if asked:
            raise Refusal("Give response_format or structured_outputs, not both.", param="structured_outputs")
        return self.structured_outputs.format()
