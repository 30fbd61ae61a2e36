"""Request fields that several protocols have in common."""

from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from app.api import limits
from app.engine.orders import Sampling
from app.errors import Refusal

Int32 = Annotated[int, Field(ge=-(2**31), le=2**31 - 1)]
TokenId = Annotated[int, Field(ge=0, le=2**31 - 1)]
TokenCount = Annotated[int, Field(ge=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
StopString = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
Stops = Annotated[list[StopString], Field(max_length=limits.MAX_STOPS)]
_MOST_BIAS = 100.0


def _clamped_bias(bias: float) -> float:
    return max(-_MOST_BIAS, min(bias, _MOST_BIAS))


def stop_strings(given: str | list[str]) -> list[str]:
    """An empty string would match at once, and clients that send one mean none."""
    return [stop for stop in ([given] if isinstance(given, str) else given) if stop]


class Request(BaseModel):
    """Unknown fields are ignored. Known ones that can't be honoured are refused."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())
    # By name: the values that ask for nothing, and what to tell a client that sends another.
    unsupported: ClassVar[dict[str, tuple[tuple[Any, ...], str]]] = {}

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        for name in cls.unsupported.keys() & data.keys():
            harmless, advice = cls.unsupported[name]
            if data[name] not in harmless:
                raise Refusal(f"{name} is not supported. {advice}".strip(), param=name)
        return data


class ProcessorChoice(BaseModel):
    name: str
    args: dict[str, Any] | None = None


class SamplingFields(Request):
    """OpenAI's sampling fields, and vLLM's additions under its names."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)
    seed: int | None = Field(None, ge=-(2**63), le=2**63 - 1)
    logit_bias: dict[TokenId, Annotated[float, AfterValidator(_clamped_bias)]] | None = None
    allowed_token_ids: list[TokenId] | None = None
    bad_words: list[Annotated[str, Field(max_length=limits.MAX_BAD_WORD_LENGTH)]] | None = Field(
        None, max_length=limits.MAX_BAD_WORDS
    )
    min_tokens: TokenCount = 0
    ignore_eos: bool = False
    stop_token_ids: list[TokenId] | None = None
    logits_processors: list[ProcessorChoice] | None = Field(None, max_length=limits.MAX_PROCESSORS)
    priority: Int32 = 0
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)

    def sampling(self, logprobs: int | None = None, prompt_logprobs: int | None = None) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            seed=self.seed,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            stop_token_ids=self.stop_token_ids,
            logit_bias=self.logit_bias,
            allowed_token_ids=self.allowed_token_ids,
            bad_words=self.bad_words,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            logits_processors=[choice.model_dump() for choice in self.logits_processors or ()],
            priority=self.priority,
        )
