"""A request's sampling fields, with their types and limits.

They are declared here alone: the protocols inherit them, and the engine's parameters are made from whatever
is declared.
"""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from logprobs import MAX_NARROW

# The sizes of the tables in vLLM's sampler, which raises inside a step when one overflows.
MAX_LISTED_TOKENS = 1024
MAX_STOP_TOKENS = 128
MAX_LOGPROB_TOKEN_IDS = 256
MAX_BAD_WORDS = 128
MAX_BAD_WORD_LENGTH = 1024
MAX_PROCESSORS = 16
_MAX_PROCESSOR_NAME_LENGTH = 256
_MAX_BIAS = 100.0
# The scheduler searches this much of an output after each of its tokens.
MAX_PATTERN_SIZE = 1024
MAX_REPETITION_TOKENS = 8192


def _clamp_bias(bias: float) -> float:
    return max(-_MAX_BIAS, min(bias, _MAX_BIAS))


TokenId = Annotated[int, Field(ge=0, le=2**31 - 1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Bias = Annotated[float, AfterValidator(_clamp_bias)]
_BadWord = Annotated[str, Field(max_length=MAX_BAD_WORD_LENGTH)]


class ProcessorChoice(BaseModel):
    """A logits processor that a request turns on, with its arguments."""

    name: str = Field(max_length=_MAX_PROCESSOR_NAME_LENGTH)
    args: dict[str, Any] | None = None


class RepetitionDetection(BaseModel):
    """Ends an output as soon as its last tokens are `min_count` copies of one pattern."""

    max_pattern_size: int = Field(0, ge=0, le=MAX_PATTERN_SIZE, description="In tokens. 0 turns it off.")
    min_pattern_size: int = Field(0, ge=0)
    min_count: int = Field(0, ge=0, le=MAX_REPETITION_TOKENS)

    @field_validator("*", mode="before")
    @classmethod
    def _null_is_absent(cls, value: Any) -> Any:
        return 0 if value is None else value

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError("min_pattern_size must not exceed max_pattern_size")
        if self.max_pattern_size and self.min_count < 2:
            raise ValueError("min_count must be at least 2")
        if self.max_pattern_size * self.min_count > MAX_REPETITION_TOKENS:
            raise ValueError(f"max_pattern_size times min_count must be at most {MAX_REPETITION_TOKENS}")
        return self


class SamplingOptions(BaseModel):
    """OpenAI's sampling fields, and vLLM's additions under its names.

    None leaves a value to the model's `generation_config.json`, or else to vLLM.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: float | None = Field(default=None, ge=0.001, le=1000)
    repetition_detection: RepetitionDetection | None = None
    seed: int | None = Field(default=None, ge=-(2**63), le=2**63 - 1)
    logit_bias: dict[TokenId, _Bias] | None = Field(
        default=None, max_length=MAX_LISTED_TOKENS, fail_fast=True
    )
    allowed_token_ids: list[TokenId] | None = Field(
        default=None, max_length=MAX_LISTED_TOKENS, fail_fast=True
    )
    bad_words: list[_BadWord] | None = Field(default=None, max_length=MAX_BAD_WORDS, fail_fast=True)
    min_tokens: int = Field(default=0, ge=0)
    ignore_eos: bool = False
    # An id may be repeated. `MAX_STOP_TOKENS` is checked once the model's own have joined them.
    stop_token_ids: list[TokenId] | None = Field(default=None, max_length=MAX_LISTED_TOKENS, fail_fast=True)
    logits_processors: list[ProcessorChoice] | None = Field(
        default=None, max_length=MAX_PROCESSORS, fail_fast=True
    )
    priority: int = Field(default=0, ge=-(2**31), le=2**31 - 1)

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_first(cls, biases: Any) -> Any:
        """Refuse too many biases at once. Pydantic counts a map's items only after validating them all."""
        if isinstance(biases, dict) and len(biases) > MAX_LISTED_TOKENS:
            raise ValueError(f"The limit is {MAX_LISTED_TOKENS} tokens")
        return biases


class Sampling(SamplingOptions):
    """The options, and the logprobs that are wanted, which each protocol asks for in its own way."""

    # How many alternatives each token gets. None asks for no logprobs at all.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    # Distinct tokens, which are the alternatives in place of the likeliest. `logprobs` is their number.
    logprob_token_ids: list[int] | None = None

    @property
    def has_wide_logprobs(self) -> bool:
        """Whether one token's alternatives, in the output or the prompt, are too many to write at once."""
        return max(self.logprobs or 0, self.prompt_logprobs or 0) > MAX_NARROW
