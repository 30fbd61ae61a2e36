"""From a task to what the engine runs: prompts, limits, a thinking budget and a grammar."""

import hashlib
import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from app.engine.orders import Order
from app.errors import Refusal
from app.generation.constraints import build_grammar, family_for, needs_grammar
from app.generation.model import Model
from app.generation.task import Caller, Task
from app.generation.thinking import NO_LIMIT
from app.prompt import Conversation, Prompt, PromptError
from app.settings import Settings
from parsers import Family, Parser

if TYPE_CHECKING:
    from app.engine.client import Engine

# Prompt tokens times (alternatives + 1), over all the prompts and choices of a request.
MAX_PROMPT_LOGPROBS = 2**19


@dataclass(slots=True)
class Plan:
    """One prompt, ready to run."""

    prompt: Prompt
    family: Family
    new_parser: Callable[[], Parser]
    order: Order
    requests: list[Any]


@dataclass(slots=True)
class Planner:
    """Does no I/O and shares no state, so it may run in a thread."""

    task: Task
    caller: Caller
    model: Model
    engine: "Engine"
    settings: Settings

    def plans(self, most_new: float = math.inf) -> list[Plan]:
        """Raises `TooMuchWork` if more than `most_new` characters would have to be tokenized."""
        given = self.task.prompt
        if self.task.format and isinstance(given, Conversation) and given.continue_final_message:
            message = (
                "A format holds for a whole answer, so it can't go with a message that is being continued."
            )
            raise Refusal(message, param=self.task.format.param)
        prompts = [self._fitted(prompt) for prompt in self.prompts(most_new)]
        if (top := self.task.sampling.prompt_logprobs) is not None:
            size = sum(len(prompt.tokens) for prompt in prompts) * (top + 1) * self.task.n
            if size > MAX_PROMPT_LOGPROBS:
                message = f"This asks for {size} prompt logprobs, and the limit is {MAX_PROMPT_LOGPROBS}."
                raise Refusal(f"{message} Ask for fewer alternatives or prompts.", param="prompt_logprobs")
        return [self._plan(prompt) for prompt in prompts]

    def prompts(self, most_new: float = math.inf) -> list[Prompt]:
        given, thinking = self.task.prompt, self.task.thinking
        try:
            if isinstance(given, Conversation):
                switch = thinking.switch(self.settings)
                return [
                    self.model.prompts.build(
                        given,
                        thinking=switch,
                        effort=thinking.effort,
                        check=self._check_size,
                        most_new=most_new,
                    )
                ]
            return [self._raw_prompt(each) for each in given]
        except PromptError as error:
            raise Refusal(error.message, param=error.param) from None

    def _raw_prompt(self, given: str | list[int]) -> Prompt:
        if isinstance(given, str):
            self._check_size(given)
            return Prompt(array("i", self.model.prompts.encode(given, self.task.add_special_tokens)), given)
        self.model.check_tokens(given, "prompt")
        return Prompt(array("i", given), self.model.decode(given))

    def _check_size(self, text: str) -> None:
        """Refuse text that can't fit however it is tokenized, without spending seconds to find that out."""
        if len(text) > self.engine.max_model_len * self.model.longest_piece:
            raise self._too_long(f"{len(text)} characters")

    def _fitted(self, prompt: Prompt) -> Prompt:
        most, keep = self.engine.max_model_len - 1, self.task.truncate_prompt
        if keep is not None and len(prompt.tokens) > (keep := most if keep == -1 else keep):
            left = self.task.truncation_side == "left"
            kept = prompt.tokens[-keep:] if left else prompt.tokens[:keep]
            prompt = Prompt(kept, self.model.decode(kept), prompt.tail if left else "", prompt.past_calls)
        if not prompt.tokens:
            raise Refusal("The prompt is empty.", param="prompt")
        if len(prompt.tokens) > most:
            raise self._too_long(f"{len(prompt.tokens)} tokens")
        return prompt

    def _too_long(self, size: str) -> Refusal:
        # Agents recognise the first sentence, which is OpenAI's, and compact their history.
        return Refusal(
            f"This model's maximum context length is {self.engine.max_model_len} tokens. "
            f"The prompt is too long: it has {size}, and the reply needs room too.",
            param="messages" if isinstance(self.task.prompt, Conversation) else "prompt",
            code="context_length_exceeded",
        )

    def _plan(self, prompt: Prompt) -> Plan:
        task, model = self.task, self.model
        use = task.tools if task.tools and task.tools.offered else None
        family = family_for(model.family, use) if isinstance(task.prompt, Conversation) else model.raw_family
        functions = [tool["function"] for tool in use.tools] if use else []
        new_parser = partial(
            Parser,
            family,
            model.vocabulary,
            prompt_tail=prompt.tail,
            tools={function["name"]: function.get("parameters") or {} for function in functions} or None,
            skip_special_tokens=task.skip_special_tokens,
        )
        order = Order(
            prompt=prompt.tokens,
            n=task.n,
            max_tokens=self._max_tokens(len(prompt.tokens)),
            sampling=task.sampling,
            arrival=self.caller.arrival,
            request_id=self.caller.request_id,
            cache_salt=cache_salt(task, self.caller, self.settings),
            trace_headers=self.caller.trace_headers,
        )
        budget = self._budget()
        reserve = task.thinking.answer_reserve(self.settings, task.max_tokens and order.max_tokens)
        if reserve or budget is not None:
            answer_at = order.max_tokens - reserve if reserve else None
            order.thinking_limit = model.thinking_limit(new_parser().start, bool(use), budget, answer_at)
        if needs_grammar(use, task.format):
            order.grammar = build_grammar(family, model.vocabulary, new_parser().start, use, task.format)
        return Plan(prompt, family, new_parser, order, self.engine.prepare(order))

    def _max_tokens(self, prompt_tokens: int) -> int:
        task, checkpoint = self.task, self.model.checkpoint
        left = self.engine.max_model_len - prompt_tokens
        most = min(left, checkpoint.max_tokens_cap or left)
        if task.max_tokens is None:
            limit = min(max(checkpoint.default_max_tokens or most, task.sampling.min_tokens), most)
        else:
            # The engine must generate something, even to score a prompt.
            limit = min(max(task.max_tokens, 1), most)
            if limit < task.max_tokens:
                task.adjusted["max_tokens"] = limit
        if task.sampling.min_tokens > limit:
            task.adjusted["min_tokens"] = limit
        return limit

    def _budget(self) -> int | None:
        asked = self.task.thinking.budget
        budget = self.task.thinking.token_budget(self.settings, self.model.prompts.reads_effort)
        if asked is not None and asked != (NO_LIMIT if budget is None else budget):
            self.task.adjusted["thinking_budget"] = budget
        return budget


def cache_salt(task: Task, caller: Caller, settings: Settings) -> str | None:
    salt = (caller.key.digest if settings.isolate_prefix_cache else b"") + (task.cache_salt or "").encode()
    # A digest has a shape that every KV store accepts, and one key can't spell another's.
    return hashlib.sha256(salt).hexdigest() if salt else None
