"""A text completion request, and the task that it asks for."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import Field, StrictInt

from app.api import limits
from app.api.completions.scores import write_scores
from app.api.generate import GenerateRequest
from app.errors import Refusal
from app.generation.task import Task

Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]


class CompletionRequest(GenerateRequest):
    unsupported: ClassVar[dict[str, tuple[tuple[Any, ...], str]]] = {
        **GenerateRequest.unsupported,
        "suffix": (("",), "Write the model's own fill-in tokens into the prompt."),
        "thinking_token_budget": ((-1,), "Use /v1/chat/completions."),
    }

    prompt: (
        str
        | Tokens
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[Tokens], Field(fail_fast=True)]
    )
    max_tokens: int = Field(16, ge=0, description="0 only scores the prompt.")
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=2**20)
    add_special_tokens: bool = True

    def task(self) -> Task:
        task = self.base_task(self._prompts(), self.max_tokens, self.logprobs)
        task.add_special_tokens = self.add_special_tokens
        task.all_logprobs = True
        echoed = self.logprobs if self.echo else None
        if wanted := [top for top in (echoed, self.prompt_logprobs) if top is not None]:
            task.sampling.prompt_logprobs = max(wanted)
            task.write_scores = partial(write_scores, echoed, self.prompt_logprobs)
        return task

    def _prompts(self) -> Sequence[str | list[int]]:
        prompt: Any = self.prompt
        if prompt == []:
            raise Refusal("The prompt is empty.", param="prompt")
        if isinstance(prompt, str) or isinstance(prompt[0], int):
            return [prompt]
        if len(prompt) > limits.MAX_PROMPTS:
            raise Refusal(f"A batch takes at most {limits.MAX_PROMPTS} prompts.", param="prompt")
        return prompt
