"""The fields that say how to generate: sampling, stop strings and output formats."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictInt

from app.api import limits
from app.api.fields.request_body import (
    OBFUSCATION,
    VLLM_REPORTED,
    VLLM_UNSUPPORTED,
    Reported,
    RequestBody,
    RequestObject,
    Unsupported,
    quoted,
)
from app.engine.engine_request import AuxRequest
from app.engine.kv_transfer import KvTransfer
from app.engine.sampling_options import MAX_LOGPROB_TOKEN_IDS, Sampling, SamplingOptions
from app.errors import ApiError
from app.generation.task import Task
from app.grammar import Format
from app.prompt import Conversation, Side
from logprobs import PackedEntries

StopString = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
Stops = Annotated[list[StopString], limits.max_items(limits.MAX_STOPS)]
# `Task.settle_alternatives` holds them to the vocabulary.
LogprobTokenIds = Annotated[list[StrictInt], limits.max_items(MAX_LOGPROB_TOKEN_IDS)]

_Schema = dict[str, Any] | bool

_OPTIONS = frozenset(SamplingOptions.model_fields)


class SamplingFields(SamplingOptions, RequestBody):
    """The sampling fields that every protocol takes."""

    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool | None = Field(
        None, description="True, unless the model's `generation_config.json` says otherwise."
    )
    kv_transfer_params: KvTransfer | None = Field(
        None, description="For a proxy that separates prefill from decode."
    )

    # Only `/render` honours these two. Any other route reports them.
    mm_payload: Literal["tensors", "metadata", "none"] | None = None
    return_mm_kwargs: bool | None = None

    @property
    def media_payload(self) -> str | None:
        """What `/render` is to give of each item, beside its hash and its range. None asks for its URL."""
        if self.mm_payload or self.return_mm_kwargs is None:
            return self.mm_payload
        return "tensors" if self.return_mm_kwargs else "none"

    @property
    def kv_transfer(self) -> KvTransfer | None:
        """The KV transfer that is asked for. An empty object asks for none."""
        given = self.kv_transfer_params
        return given if given and given.for_engine() else None

    @property
    def forwarded_ids(self) -> list[int] | None:
        return self.kv_transfer_params.prompt_token_ids if self.kv_transfer_params else None

    @property
    def is_prefill_leg(self) -> bool:
        """Whether a proxy sent this only for its prefill, with a limit of one token that it will discard."""
        return bool(self.kv_transfer_params and self.kv_transfer_params.do_remote_decode)

    def sampling(
        self, logprobs: int | None = None, prompt_logprobs: int | None = None, listed: list[int] | None = None
    ) -> Sampling:
        """The request's sampling. Its `listed` tokens are the alternatives, whatever `logprobs` says."""
        given = {name: getattr(self, name) for name in _OPTIONS & self.model_fields_set}
        if listed:
            given["logprob_token_ids"] = distinct = list(dict.fromkeys(listed))
            logprobs = len(distinct)
        return Sampling(**given, logprobs=logprobs, prompt_logprobs=prompt_logprobs)


class JsonSchema(RequestObject):
    name: str | None = None
    description: str | None = None
    schema_: _Schema | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(RequestObject):
    """OpenAI's `response_format`."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchema | None = None
    schema_: _Schema | None = Field(None, alias="schema", description="Beside the type json_object.")
    # A structural tag has a format, or in its older form structures and triggers.
    format_: dict[str, Any] | None = Field(None, alias="format")
    structures: Any = None
    triggers: Any = None

    def format(self) -> Format | None:
        nested = self.json_schema.schema_ if self.json_schema else None
        if self.type == "json_schema" and nested is None:
            param = "response_format.json_schema.schema"
            raise ApiError(f"{param} is needed when the type is json_schema.", param=param)
        form = _json_format(self.type, self.schema_, nested, "response_format")
        if self.type == "structural_tag":
            return Format("structural_tag", self._tag())
        return form

    def _tag(self) -> dict[str, Any]:
        if self.structures is not None:
            return {"structures": self.structures, "triggers": self.triggers}
        if self.format_ is None:
            param = "response_format.format"
            raise ApiError(f"{param} is needed when the type is structural_tag.", param=param)
        return {"format": self.format_}


class FlatFormat(JsonSchema):
    """A format with its schema beside its type, as Responses and Messages write it."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = Field(None, exclude=True, description="Beside the type json_object.")

    def format(self, param: str) -> Format | None:
        if self.type == "json_schema" and self.schema_ is None:
            raise ApiError(f"{param}.schema is needed when the type is json_schema.", param=f"{param}.schema")
        return _json_format(
            self.type, self.schema_, self.json_schema.schema_ if self.json_schema else None, param
        )


class StructuredOutputs(RequestObject, extra="allow"):
    """vLLM's `structured_outputs`.

    It has exactly one format, unless it only adds `disable_any_whitespace` to a `response_format`.
    """

    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = Field(None, max_length=limits.MAX_CHOICES, fail_fast=True)
    grammar: str | None = None
    structural_tag: str | None = None
    disable_any_whitespace: bool = False

    def format(self, response_format: Format | None) -> Format:
        for name, value in (self.model_extra or {}).items():
            if value:
                message = f"structured_outputs has no option {quoted(name)} here."
                raise ApiError(message, param="structured_outputs")
        formats = (
            Format("json_schema", self.json_, "structured_outputs.json"),
            Format("json_object", self.json_object or None, "structured_outputs.json_object"),
            Format("regex", self.regex, "structured_outputs.regex"),
            Format("choice", self.choice, "structured_outputs.choice"),
            Format("grammar", self.grammar, "structured_outputs.grammar"),
            Format("structural_tag", self.structural_tag, "structured_outputs.structural_tag"),
        )
        given = [each for each in formats if each.value is not None]
        if response_format:
            if given:
                raise ApiError(
                    "Give response_format or structured_outputs, not both.", param="structured_outputs"
                )
            given = [response_format]
        if len(given) != 1:
            names = "json, json_object, regex, choice, grammar and structural_tag"
            raise ApiError(f"structured_outputs takes exactly one of {names}.", param="structured_outputs")
        return replace(given[0], compact=self.disable_any_whitespace)


class StreamOptions(RequestObject):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerateRequest(SamplingFields):
    """The fields that chat and text completions share."""

    unsupported: ClassVar[dict[str, Unsupported]] = VLLM_UNSUPPORTED
    reported: ClassVar[dict[str, Reported]] = {**VLLM_REPORTED, **OBFUSCATION}

    n: int = Field(1, ge=1, description="Clamped to the scheduler's limit.")
    stream: bool = False
    stream_options: StreamOptions | None = None
    stop: StopString | Stops = ""
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    prompt_logprobs: int | None = limits.alternatives(None)
    logprob_token_ids: LogprobTokenIds | None = Field(
        None, description="The alternatives for each token of the output, in place of the likeliest."
    )
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = Field(None, description="Logprobs call each token token_id:N.")
    return_weight_versions: bool = False
    # This is SGLang's, but trainers send it to vLLM too.
    return_routed_experts: bool | None = Field(
        None, description="Under --enable-return-routed-experts it is true, unless the reply is streamed."
    )
    routed_experts_prompt_start: int = Field(0, ge=0, description="How many tokens' experts to leave out.")
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Side = "left"

    def base_task(
        self, prompt: Conversation | Sequence[str | list[int]], max_tokens: int | None, logprobs: int | None
    ) -> Task:
        """The task that these fields ask for. Each protocol adds its own."""
        if max_tokens is not None and self.min_tokens > max_tokens and not self.is_prefill_leg:
            raise ApiError("min_tokens must not exceed the limit on tokens.", param="min_tokens")
        if self.truncate_prompt_tokens == 0:
            raise ApiError("truncate_prompt_tokens must be -1 or at least 1.", param="truncate_prompt_tokens")
        if self.logprob_token_ids and logprobs is None:
            raise ApiError("logprob_token_ids needs logprobs to be asked for.", param="logprob_token_ids")
        return Task(
            prompt=prompt,
            model=self.model,
            sampling=self.sampling(logprobs, self.prompt_logprobs, self.logprob_token_ids),
            n=self.n,
            max_tokens=max_tokens,
            stop=stop_strings(self.stop),
            include_stop=self.include_stop_str_in_output,
            format=self._format(),
            kept_logprob_bytes=0 if self.stream else PackedEntries.BYTES_PER_LOGPROB,
            tokens_as_ids=self.return_tokens_as_token_ids,
            returns_token_ids=self.return_token_ids,
            aux=self._aux(),
            skip_special_tokens=self.skip_special_tokens,
            truncate_prompt=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            cache_salt=self.cache_salt,
            kv_transfer=self.kv_transfer,
            forwarded_ids=self.forwarded_ids,
            adjusted=self.not_served(),
        )

    def _aux(self) -> AuxRequest:
        experts = self.return_routed_experts
        if experts is None and self.stream:  # As in vLLM.
            experts = False
        start = self.routed_experts_prompt_start
        return AuxRequest(experts=experts, experts_start=start, versions=self.return_weight_versions)

    def _format(self) -> Format | None:
        asked = None
        if self.response_format:
            asked = self.response_format.format()
        if self.structured_outputs is None:
            return asked
        return self.structured_outputs.format(asked)


def stop_strings(given: str | list[str]) -> list[str]:
    """The stop strings as a list, without empty ones, which would match at once and mean none."""
    if isinstance(given, str):
        given = [given]
    return [stop for stop in given if stop]


def _json_format(kind: str, flat: _Schema | None, nested: _Schema | None, param: str) -> Format | None:
    """The format for a type and a schema in either place. A schema is enforced or refused, never dropped.

    llama.cpp's and Fireworks' clients give theirs beside the type `json_object`.
    """
    if flat is not None and nested is not None and flat != nested:
        raise ApiError(f"{param} has two schemas. Give one.", param=f"{param}.schema")
    schema = nested if flat is None else flat
    if kind != "json_schema" and schema in (None, {}, True):
        return Format("json_object", None, param) if kind == "json_object" else None
    if kind not in ("json_object", "json_schema"):
        raise ApiError(f"{param} has a schema, so its type must be json_schema.", param=f"{param}.type")
    return Format("json_schema", schema, param)
