"""The sampling fields and stop strings, which every protocol that generates has."""

from typing import Annotated

from pydantic import Field

from app.api import limits
from app.api.fields.unsupported import RequestBody
from app.engine.kv_transfer import KvTransfer
from app.engine.sampling_options import Sampling, SamplingOptions

StopString = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
Stops = Annotated[list[StopString], limits.at_most(limits.MAX_STOPS)]

_OPTIONS = frozenset(SamplingOptions.model_fields)


def stop_strings(given: str | list[str]) -> list[str]:
    """Leaves out empty strings. One would match at once, and a client that sends one means none."""
    if isinstance(given, str):
        given = [given]
    return [stop for stop in given if stop]


class SamplingFields(SamplingOptions, RequestBody):
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    kv_transfer_params: KvTransfer | None = Field(
        None, description="For a proxy that separates prefill from decode."
    )

    @property
    def kv_transfer(self) -> KvTransfer | None:
        """An empty object asks for nothing."""
        given = self.kv_transfer_params
        return given if given and given.model_fields_set else None

    @property
    def is_prefill_leg(self) -> bool:
        """A proxy has set its limit to one token, and will throw that token away."""
        return bool(self.kv_transfer_params and self.kv_transfer_params.do_remote_decode)

    def sampling(self, logprobs: int | None = None, prompt_logprobs: int | None = None) -> Sampling:
        given = {name: getattr(self, name) for name in _OPTIONS & self.model_fields_set}
        return Sampling(**given, logprobs=logprobs, prompt_logprobs=prompt_logprobs)
