"""A text completion request, and the task that it asks for."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field, StrictInt, field_validator

from app.api import limits
from app.api.fields.generation_fields import GenerateRequest
from app.api.fields.request_body import Reported, Unsupported
from app.errors import ApiError
from app.generation.task import WHOLE_VOCABULARY, Task

Tokens = Annotated[list[StrictInt], limits.max_items(limits.MAX_PROMPT_IDS)]


class CompletionRequest(GenerateRequest):
    """The body of `/v1/completions`."""

    unsupported: ClassVar[dict[str, Unsupported]] = {
        **GenerateRequest.unsupported,
        "thinking_token_budget": Unsupported("Use /v1/chat/completions.", harmless=[-1]),
    }
    reported: ClassVar[dict[str, Reported]] = {
        **GenerateRequest.reported,
        "logprobs_scope": Reported("all", harmless=["all"]),
    }

    prompt: (
        str
        | Tokens
        | Annotated[list[str], limits.max_items(limits.MAX_PROMPTS)]
        | Annotated[list[Tokens], limits.max_items(limits.MAX_PROMPTS)]
    )
    max_tokens: int = Field(16, ge=0, description="0 only scores the prompt.")
    suffix: str | None = Field(None, description="The text after the gap, for a model that fills one in.")
    echo: bool = False
    logprobs: int | None = limits.alternatives(None)
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _name_a_long_batch(cls, prompt: Any) -> Any:
        """Refuse too many prompts by name. The union's own error would say that the first is no token."""
        if (
            isinstance(prompt, list)
            and len(prompt) > limits.MAX_PROMPTS
            and isinstance(prompt[0], str | list)
        ):
            raise ApiError(f"A batch takes at most {limits.MAX_PROMPTS} prompts.", param="prompt")
        return prompt

    def task(self) -> Task:
        task = self.base_task(self._prompts(), self.max_tokens, self.logprobs)
        if self.logprob_token_ids and not self.max_tokens:
            message = "logprob_token_ids are scored in the output, so max_tokens must be at least 1."
            raise ApiError(message, param="logprob_token_ids")
        task.add_special_tokens = self.add_special_tokens
        if not (self.echo or task.truncate_prompt is not None or isinstance(self._prompts()[0], list)):
            task.suffix = self.suffix
        elif self.suffix:
            message = "suffix can't go with echo, truncate_prompt_tokens or a prompt of token ids."
            raise ApiError(message, param="suffix")
        task.keeps_added_start = "truncation_side" not in self.model_fields_set  # As in vLLM.
        task.logprobs_scope = "all"
        task.repeats_prompt = self.stream and (self.echo or self.return_token_ids)
        echoed = self.logprobs if self.echo else None
        # `echo` and `prompt_logprobs` both score the prompt, each with its own number of alternatives.
        tops = [top for top in (echoed, self.prompt_logprobs) if top is not None]
        if tops:
            task.sampling.prompt_logprobs = WHOLE_VOCABULARY if WHOLE_VOCABULARY in tops else max(tops)
        return task

    def _prompts(self) -> Sequence[str | list[int]]:
        prompt: Any = self.prompt
        if prompt == []:
            raise ApiError("The prompt is empty.", param="prompt")
        if isinstance(prompt, str) or isinstance(prompt[0], int):
            return [prompt]
        return prompt
