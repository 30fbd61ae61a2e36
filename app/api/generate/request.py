"""A request whose prompt the client has made into token ids, and the task that it asks for."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, StrictInt

from app.api import limits
from app.api.fields.generation_fields import (
    LogprobTokenIds,
    SamplingFields,
    Stops,
    StopString,
    StreamOptions,
    StructuredOutputs,
    stop_strings,
)
from app.api.fields.request_body import OFF, VLLM_UNSUPPORTED, Reported, RequestBody, Unsupported
from app.api.fields.thinking_fields import Budget
from app.api.generate.media_fields import ContentPart, Features
from app.engine.engine_request import AuxRequest
from app.engine.kv_transfer import KvTransfer
from app.engine.sampling_options import Sampling
from app.errors import ApiError
from app.generation.task import ClientRendering, Task, ThinkingPolicy
from logprobs import PackedEntries

# As in vLLM, the model's `generation_config.json` has no say here. A trainer that leaves out `top_k` takes
# its samples for draws from the whole distribution.
_NEUTRAL = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}
_ENCODER_ONLY = Unsupported("It is for a server that runs only the encoder.", harmless=[False])


class SamplingParams(SamplingFields):
    """vLLM's `SamplingParams`."""

    unsupported: ClassVar[dict[str, Unsupported]] = {
        **VLLM_UNSUPPORTED,
        "extra_args": Unsupported("Use logits_processors.", harmless=[{}]),
        "prompt_logprob_token_ids": Unsupported("Use prompt_logprobs."),
        "prompt_logprob_start": Unsupported("The whole prompt is scored.", harmless=[0]),
        "trace_decode_token_ids": Unsupported("Put them in token_ids, with prompt_logprobs.", harmless=[[]]),
        **dict.fromkeys(
            ("cache_salt", "kv_transfer_params", "model"), Unsupported("Put it beside sampling_params.")
        ),
    }
    reported: ClassVar[dict[str, Reported]] = {
        "skip_reading_prefix_cache": OFF,
    }

    n: int = Field(1, ge=1, description="Clamped to the scheduler's limit.")
    max_tokens: int | None = Field(None, ge=1)
    stop: StopString | Stops = ""
    detokenize: bool = True
    logprobs: int | None = limits.alternatives(None)
    prompt_logprobs: int | None = limits.alternatives(None)
    logprob_token_ids: LogprobTokenIds | None = None
    structured_outputs: StructuredOutputs | None = None
    thinking_token_budget: Budget | None = None
    routed_experts_prompt_start: int = Field(0, ge=0, description="How many tokens' experts to leave out.")


class TokensRequest(RequestBody):
    """The body of `/inference/v1/generate`."""

    unsupported: ClassVar[dict[str, Unsupported]] = {
        **{
            name: VLLM_UNSUPPORTED[name]
            for name in ("ec_transfer_params", "mm_processor_kwargs", "media_io_kwargs")
        },
        "return_prompt_features": _ENCODER_ONLY,
        "encode_media_fragment": _ENCODER_ONLY,
    }

    token_ids: Annotated[list[StrictInt], limits.max_items(limits.MAX_PROMPT_IDS), Field(min_length=1)]
    sampling_params: SamplingParams
    features: Features | None = None
    content_parts: Annotated[list[ContentPart], limits.max_items(limits.MAX_PARTS)] = Field([])
    request_id: str | None = Field(None, max_length=1024, description="For the reply. Else `x-request-id`.")
    reasoning_ended: bool | None = Field(None, description="True makes a format hold from the first token.")
    output_mode: Literal["tokens", "text"] = "tokens"
    return_token_ids: bool = Field(False, description="Whether the reply also has the prompt's ids.")
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    priority: int | None = Field(None, ge=-(2**31), le=2**31 - 1)
    kv_transfer_params: KvTransfer | None = Field(
        None, description="For a proxy that separates prefill from decode."
    )

    def task(self) -> Task:
        params, transfer = self.sampling_params, self.kv_transfer_params
        self._check_together()
        unserved = {f"sampling_params.{name}": value for name, value in params.not_served().items()}
        return Task(
            prompt=[self.token_ids],
            rendering=ClientRendering(
                reasoning_ended=bool(self.reasoning_ended),
                placed=self.features.items(len(self.token_ids)) if self.features else (),
                attached=[part.part(index) for index, part in enumerate(self.content_parts)],
            ),
            model=self.model,
            sampling=self._sampling(),
            n=params.n,
            max_tokens=params.max_tokens,
            stop=stop_strings(params.stop),
            include_stop=params.include_stop_str_in_output,
            thinking=ThinkingPolicy(budget=params.thinking_token_budget),
            format=params.structured_outputs.format(None) if params.structured_outputs else None,
            logprobs_scope="all",
            tokens_as_ids=True if self.output_mode == "tokens" else None,
            returns_token_ids=True,
            aux=AuxRequest(
                experts=None, experts_start=params.routed_experts_prompt_start, masks=True, versions=True
            ),
            kept_logprob_bytes=0 if self.stream else PackedEntries.BYTES_PER_LOGPROB,
            skip_special_tokens=params.skip_special_tokens is not False,
            cache_salt=self.cache_salt,
            kv_transfer=transfer if transfer and transfer.for_engine() else None,
            adjusted=self.not_served() | unserved,
        )

    def _sampling(self) -> Sampling:
        params = self.sampling_params
        sampling = params.sampling(params.logprobs, params.prompt_logprobs, params.logprob_token_ids)
        for name, value in _NEUTRAL.items():
            if getattr(sampling, name) is None:
                setattr(sampling, name, value)
        if self.priority is not None:
            sampling.priority = self.priority
        return sampling

    def _check_together(self) -> None:
        params, transfer = self.sampling_params, self.kv_transfer_params
        is_prefill_leg = transfer and transfer.do_remote_decode
        if params.max_tokens is not None and params.min_tokens > params.max_tokens and not is_prefill_leg:
            raise ApiError("min_tokens must not exceed max_tokens.", param="sampling_params.min_tokens")
        if params.logprob_token_ids and params.logprobs not in (None, len(params.logprob_token_ids)):
            message = "Beside logprob_token_ids, logprobs must be their number, or be left out."
            raise ApiError(message, param="sampling_params.logprob_token_ids")
        if not params.detokenize and (params.stop or self.output_mode == "text"):
            message = "Stop strings and the output_mode text need sampling_params.detokenize to be true."
            raise ApiError(message, param="sampling_params.detokenize")
