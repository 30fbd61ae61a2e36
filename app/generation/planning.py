"""From a task to what the engine runs: prompts, limits, a thinking budget and a grammar."""

import hashlib
import math
import sys
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

from msgspec import structs

from app.engine.constraints import ThinkingLimit
from app.engine.engine_request import EngineRequest, LoraAdapter
from app.errors import ApiError
from app.generation.served_model import Items, ServedModel
from app.generation.task import Caller, Task
from app.grammar import Compiler, Constraint, Format, GrammarRequest, ToolUse, family_for, needs_grammar
from app.media.media_items import PlacedMedia
from app.prompt import Conversation, Message, Prompt, PromptError, PromptLimits, PromptTooLong, TooMuchWork
from app.prompt.chat_messages import count_calls
from app.prompt.prompt_limits import MAX_COUNTED_TOKENS
from app.prompt.prompt_writer import call_ids
from app.prompt.tools.tool_schemas import indexed_tools
from app.settings import Settings
from app.work import checkpoint
from parsers import Family, Parser, Start, Tools, Vocabulary
from parsers.family import Reasoning
from parsers.parser import read_tail

# Prompt tokens times (alternatives + 1), over all the prompts and choices of a request.
MAX_PROMPT_LOGPROBS = 2**19
# Over all of a request's prompts.
MAX_BATCH_TOKENS = 2**23
MAX_REPEATED_TOKENS = 2**21
_MAX_TAIL = 2**12
_FORWARDED = "kv_transfer_params.prompt_token_ids"


@dataclass(slots=True, kw_only=True)
class Plan:
    """One prompt, ready to run, and how to read its output."""

    prompt: Prompt
    request: EngineRequest
    family: Family
    # With the family and the prompt, these make each choice's parser.
    vocabulary: Vocabulary
    tools: Tools | None
    skip_special_tokens: bool
    is_constrained: bool
    # Whether a choice that ends with nothing but reasoning gets the content fallback.
    may_fall_back: bool
    # What had to be clamped or left out, in the form of `Task.adjusted`.
    adjusted: dict[str, object]
    # If the output needs a grammar: what it is made from, and the result once it has been compiled.
    grammar_request: GrammarRequest | None
    compiler: Compiler
    constraint: Constraint | None = None

    def new_parser(self) -> Parser:
        return Parser(
            self.family,
            self.vocabulary,
            prompt_tail=self.prompt.tail,
            tools=self.tools,
            skip_special_tokens=self.skip_special_tokens,
            constrained=self.is_constrained,
        )

    @property
    def media(self) -> Sequence[PlacedMedia]:
        """Each item's modality, hash, offset and length, in the order of the prompt."""
        return self.request.media


@dataclass(slots=True)
class Planner:
    """Makes one task's plans. It does no I/O and changes no argument, so it may run in a thread."""

    task: Task
    caller: Caller
    model: ServedModel
    max_model_len: int
    settings: Settings
    lora: LoraAdapter | None = None
    data_parallel_rank: int | None = None
    # The media that the task's marks stand for.
    items: Items = ()

    def plans(self, max_new: float = math.inf, *, on_loop: bool = False) -> list[Plan]:
        """A plan for each prompt. The arguments are `PromptBuilder.build`'s, and may raise `TooMuchWork`."""
        prompts: list[Prompt] = []
        tokens = text_bytes = 0
        limits = self._limits(self.max_model_len)
        for made in self._prompts(limits, max_new, on_loop=on_loop):
            prompt = self._fitted(made)
            prompts.append(prompt)
            tokens += len(prompt.tokens)
            # Text that was decoded from ids comes on top of the body's.
            text_bytes += sys.getsizeof(prompt.text) if prompt.is_decoded else 0
            if len(prompts) > 1 and (tokens > MAX_BATCH_TOKENS or text_bytes > 8 * limits.max_characters):
                raise too_many_prompts(
                    f"{MAX_BATCH_TOKENS} tokens, or {8 * limits.max_characters} bytes of text,"
                )
        self._check_prompt_logprobs(prompts)
        if self.task.repeats_prompt and tokens * self.task.n > MAX_REPEATED_TOKENS:
            message = f"A stream repeats at most {MAX_REPEATED_TOKENS} prompt tokens, over all its choices."
            raise ApiError(f"{message} Ask for fewer choices, or don't stream.", param="n")
        return [self._plan(prompt, on_loop=on_loop) for prompt in prompts]

    def prompts(self) -> list[Prompt]:
        """The prompts alone, even if they don't fit the context, up to `MAX_COUNTED_TOKENS`."""
        return list(self._prompts(self._limits(max(self.max_model_len, MAX_COUNTED_TOKENS))))

    def _limits(self, context: int) -> PromptLimits:
        task = self.task
        keep = None if self.items else task.truncate_prompt
        return PromptLimits.of(
            self.settings.max_body_bytes, self.model.longest_piece, context, keep, task.truncation_side
        )

    def _prompts(
        self, limits: PromptLimits, max_new: float = math.inf, *, on_loop: bool = False
    ) -> Iterator[Prompt]:
        given = self.task.prompt
        try:
            if isinstance(given, Conversation):
                forwarded = self._forwarded(given, limits, on_loop=on_loop)
                yield forwarded or self._rendered(given, limits, max_new, on_loop=on_loop)
                return
            if not limits.cut:
                for each in given:
                    self._check_raw_length(each, limits)
            for each in given:
                checkpoint()
                yield self._raw_prompt(self._with_suffix(each), limits)
        except PromptTooLong as error:
            raise self.too_long(error.size) from None
        except PromptError as error:
            raise ApiError(error.message, param=error.param or self._param, code=error.code) from None

    def _rendered(
        self, given: Conversation, limits: PromptLimits, max_new: float, *, on_loop: bool
    ) -> Prompt:
        thinking, tools = self.task.thinking, self.task.tools
        if self.settings.exclude_tools_when_tool_choice_none and tools and tools.mode == "none":
            given = structs.replace(given, tools=())
        if names := self.model.request_fields:
            fields = {name: value for name, value in self.task.chat_fields().items() if name in names}
            given = structs.replace(given, template_kwargs={**given.template_kwargs, **fields})
        prompt = self.model.prompts.build(
            given,
            thinking=thinking.switch(self.settings),
            effort=thinking.effort,
            limits=limits,
            on_loop=on_loop,
            max_new=max_new,
            scope=cache_salt(self.task, self.caller) or "",
        )
        if self.items and self.model.media:
            return self.model.media.expanded(prompt, self.items)
        return prompt

    def _forwarded(self, given: Conversation, limits: PromptLimits, *, on_loop: bool) -> Prompt | None:
        """The prompt of the tokens that a proxy has forwarded, or None if the messages must be rendered."""
        task = self.task
        is_allowed = self.caller.is_trusted_proxy and (
            task.kv_transfer or self.settings.enable_prompt_token_ids
        )
        if not task.forwarded_ids or not is_allowed or given.has_media or given.continue_final_message:
            return None
        if on_loop:
            raise TooMuchWork
        self.model.check_tokens(task.forwarded_ids, _FORWARDED)
        prompt = self._raw_prompt(task.forwarded_ids, limits)
        # Tokens don't show where the history ends, and the parser must not start from a tag that a user
        # typed. So they must end as the prompt of an empty question does, whose tail is known.
        question = structs.replace(given, messages=[Message("user", "")], tools=(), documents=())
        tail = self._rendered(question, limits, math.inf, on_loop=False).tail
        if not prompt.text.endswith(tail):
            return None
        calls, ids = count_calls(given.messages), call_ids(given.messages)
        return replace(prompt, tail=tail, past_calls=calls, past_call_ids=ids)

    def _check_raw_length(self, given: str | list[int], limits: PromptLimits) -> None:
        if isinstance(given, str):
            limits.fitted(given)
        elif len(given) > limits.context:
            raise self.too_long(f"{len(given)} tokens")

    def _with_suffix(self, given: str | list[int]) -> str | list[int]:
        """The prompt for filling in the middle, if the task asks for that."""
        suffix = self.task.suffix
        if suffix is None or not isinstance(given, str):
            return given
        written = self.model.checkpoint.fill_in_prompt(given, suffix)
        if written is None and suffix:
            message = "This model takes no suffix. Write its own fill-in tokens into the prompt."
            raise ApiError(message, param="suffix")
        return written or given

    def _raw_prompt(self, given: str | list[int], limits: PromptLimits) -> Prompt:
        if isinstance(given, str):
            return Prompt(
                self.model.prompts.encode_within(given, self.task.add_special_tokens, limits), given
            )
        self.model.check_tokens(given, "prompt")
        kept = given[-limits.keep :] if limits.cut == "left" else given[: limits.keep or None]
        if (size := self.model.text_bytes(kept)) > limits.max_characters:
            raise self.too_long(
                f"{size} bytes of text (no prompt may have more than {limits.max_characters})"
            )
        return Prompt(array("i", kept), self.model.decode(kept), is_decoded=True)

    def _check_prompt_logprobs(self, prompts: list[Prompt]) -> None:
        alternatives = self.task.sampling.prompt_logprobs
        if alternatives is None:
            return
        size = sum(len(prompt.tokens) for prompt in prompts) * (alternatives + 1) * self.task.n
        if size > MAX_PROMPT_LOGPROBS:
            message = f"This asks for {size} prompt logprobs, and the limit is {MAX_PROMPT_LOGPROBS}."
            raise ApiError(f"{message} Ask for fewer alternatives or prompts.", param="prompt_logprobs")

    def _fitted(self, prompt: Prompt) -> Prompt:
        longest = self.max_model_len - 1  # The reply needs a token too.
        keep = self.task.truncate_prompt
        if keep == -1:
            keep = longest
        if keep is not None and len(prompt.tokens) > keep:
            prompt = self._truncated(prompt, keep)
        if not prompt.tokens:
            raise ApiError("The prompt is empty.", param="prompt")
        if len(prompt.tokens) > longest:
            raise self.too_long(f"{len(prompt.tokens)} tokens")
        return prompt

    def _truncated(self, prompt: Prompt, keep: int) -> Prompt:
        if prompt.media:
            message = f"The prompt has {len(prompt.tokens)} tokens, and one with media can't be truncated."
            raise ApiError(message, param="truncate_prompt_tokens")
        added = self._added_start(prompt)[:keep]
        if self.task.truncation_side == "right":
            tokens, tail = prompt.tokens[:keep], ""
        else:
            added = added if self.task.keeps_added_start else []
            tokens, tail = (
                array("i", added) + prompt.tokens[len(prompt.tokens) - keep + len(added) :],
                prompt.tail,
            )
        text = self.model.decode(tokens[len(added) :])
        return replace(prompt, tokens=tokens, text=text, tail=tail, is_decoded=True)

    def _added_start(self, prompt: Prompt) -> list[int]:
        """The tokens that the tokenizer has put before a raw text. They are no part of that text."""
        if (
            prompt.is_decoded
            or isinstance(self.task.prompt, Conversation)
            or not self.task.add_special_tokens
        ):
            return []
        with_added, (first, *_) = (self.model.prompts.encode("a", adds) for adds in (True, False))
        return list(takewhile(first.__ne__, with_added))

    @property
    def _param(self) -> str:
        return self.task.prompt.param if isinstance(self.task.prompt, Conversation) else "prompt"

    def too_long(self, size: str) -> ApiError:
        # Agents recognise the first sentence, which is OpenAI's, and compact their history.
        return ApiError(
            f"This model's maximum context length is {self.max_model_len} tokens. "
            f"The prompt is too long: it has {size}, and the reply needs room too.",
            param=self._param,
            code="context_length_exceeded",
        )

    def _plan(self, prompt: Prompt, *, on_loop: bool) -> Plan:
        task, model = self.task, self.model
        tools = task.tools if task.tools and task.tools.offered else None
        family = model.raw_family
        if isinstance(task.prompt, Conversation):
            family = family_for(model.family, tools)
        if len(prompt.tail) > _MAX_TAIL:
            prompt = replace(prompt, tail=short_tail(prompt.tail, family))
        try:
            shared_tools = indexed_tools(tools.tools, on_loop=on_loop) if tools else None
        except PromptError as error:
            raise ApiError(error.message, param=error.param) from None
        adjusted: dict[str, object] = {}
        if tools and not model.reads_calls:
            adjusted["tools"] = "unparsed"
        if task.forwarded_ids and prompt.ids != task.forwarded_ids:
            adjusted[_FORWARDED] = "replaced"
        max_tokens = self._max_tokens(len(prompt.tokens), adjusted)
        grammar_request = self._grammar_request(family, prompt, tools)
        if model.checkpoint.is_diffusion:
            self._check_for_diffusion(grammar_request)
        request = EngineRequest(
            prompt=prompt.tokens,
            media=prompt.media,
            n=task.n,
            max_tokens=max_tokens,
            sampling=task.sampling,
            arrival=self.caller.arrival,
            request_id=self.caller.request_id,
            sender=self.caller.as_sender(),
            thinking_limit=self._thinking_limit(family, prompt, tools, max_tokens, adjusted),
            cache_salt=cache_salt(task, self.caller, self.lora),
            lora=self.lora,
            kv_transfer=task.kv_transfer,
            data_parallel_rank=self.data_parallel_rank,
            trace_headers=self.caller.trace_headers,
        )
        return Plan(
            prompt=prompt,
            request=request,
            family=family,
            vocabulary=model.vocabulary,
            tools=shared_tools,
            skip_special_tokens=(
                model.checkpoint.skips_special_tokens
                if task.skip_special_tokens is None
                else task.skip_special_tokens
            ),
            is_constrained=needs_grammar(tools, task.format),
            may_fall_back=self._may_fall_back(),
            adjusted=adjusted,
            grammar_request=grammar_request,
            compiler=model.compiler,
        )

    def _check_for_diffusion(self, grammar_request: GrammarRequest | None) -> None:
        """Refuse what acts on one token after another. Such a model settles a whole block at once."""
        task = self.task
        asked = {
            task.format.param if task.format else "tool_choice": grammar_request,
            "logits_processors": task.sampling.logits_processors,
        }
        for param, value in asked.items():
            if value:
                message = "A diffusion model's output can't be constrained, by a format, a forced or strict "
                raise ApiError(f"{message}tool, or a logits processor.", param=param)

    def _may_fall_back(self) -> bool:
        """Whether the content fallback applies. It can't show hidden reasoning, or be a format or a call."""
        task = self.task
        if self.settings.content_fallback == "off" or task.thinking.hidden:
            return False
        return task.format is None and not (task.tools and task.tools.forced)

    def _grammar_request(
        self, family: Family, prompt: Prompt, tools: ToolUse | None
    ) -> GrammarRequest | None:
        format = self.task.format
        if tools and self.settings.tool_strict_level != "auto":
            tools = replace(tools, strict_level=self.settings.tool_strict_level)
        if not needs_grammar(tools if family.has_calls else None, format):
            return None
        if format and self.model.checkpoint.compact_json:
            format = replace(format, compact=True)
        opening = read_tail(prompt.tail, family.reasoning, family.header)
        given, mid_answer = self.task.prompt, False
        if isinstance(given, Conversation) and given.continue_final_message:
            mid_answer = opening.start is Start.CLOSED and opening.continued
            if format and (mid_answer or given.messages[-1].role != "assistant"):
                _check_follows_text(format)
        return GrammarRequest(family, opening.start, tools, format, mid_answer)

    def _max_tokens(self, prompt_tokens: int, adjusted: dict[str, object]) -> int:
        asked, min_tokens = self.task.max_tokens, self.task.sampling.min_tokens
        checkpoint = self.model.checkpoint
        max_tokens = self.max_model_len - prompt_tokens
        if checkpoint.max_tokens_cap:
            max_tokens = min(max_tokens, checkpoint.max_tokens_cap)
        if asked is None:
            limit = min(max(checkpoint.default_max_tokens or max_tokens, min_tokens), max_tokens)
        else:
            limit = min(max(asked, 1), max_tokens)  # The engine must write a token, even to score a prompt.
            if limit < asked:
                adjusted["max_tokens"] = limit
        if (fitting := self._tokens_whose_logprobs_fit()) < limit:
            limit = adjusted["max_tokens"] = int(fitting)
        if min_tokens > limit:
            adjusted["min_tokens"] = limit
        return limit

    def _tokens_whose_logprobs_fit(self) -> float:
        task = self.task
        if task.sampling.logprobs is None or not task.kept_logprob_bytes:
            return math.inf
        # Beside its alternatives, a token takes about as much as three of them.
        token_bytes = task.kept_logprob_bytes * (task.sampling.logprobs + 3)
        return max(self.settings.max_logprob_bytes // (token_bytes * task.n * task.prompt_count), 1)

    def _thinking_limit(
        self,
        family: Family,
        prompt: Prompt,
        tools: ToolUse | None,
        max_tokens: int,
        adjusted: dict[str, object],
    ) -> ThinkingLimit | None:
        policy = self.task.thinking
        budget = policy.token_budget(self.settings, self.model.prompts.reads_effort)
        if budget is not None and policy.budget not in (None, budget):
            adjusted["thinking_budget"] = budget
        # Only a limit that the client set is shared out between reasoning and answer.
        reserve = policy.answer_reserve(self.settings, max_tokens if self.task.max_tokens else None)
        if budget is None and not reserve:
            return None
        answer_at = max_tokens - reserve if reserve else None
        start = read_tail(prompt.tail, family.reasoning, family.header).start
        limit = self.model.thinking_limits.limit(
            family, start, has_tools=tools is not None, budget=budget, answer_at=answer_at
        )
        if limit and self.model.checkpoint.is_diffusion:  # Its sampler calls no logits processor.
            if policy.budget is not None and budget is not None:
                raise ApiError("A diffusion model can't be held to a budget.", param="thinking_token_budget")
            adjusted["answer_reserve" if budget is None else "thinking_budget"] = "ignored"
            return None
        return limit


def short_tail(tail: str, family: Family) -> str:
    """A few characters from which a parser starts as from `tail`. Every choice reads it, on the loop."""
    read = partial(read_tail, reasoning=family.reasoning, header=family.header)
    opening, header = read(tail), family.header or "<assistant>"
    block = family.reasoning or Reasoning()
    shorter = [
        header + start + text
        for start in ("", block.opener, block.opener + block.closer)
        for text in ("", "a")
    ]
    return next((each for each in shorter if read(each) == opening), tail)


def too_many_prompts(limit: str) -> ApiError:
    message = f"The prompts have more than {limit} in all. Send fewer at once."
    return ApiError(message, code="request_too_large", status=413)


def _check_follows_text(format: Format) -> None:
    """Refuse a JSON format after prefilled text.

    Other formats hold for the text that is generated. JSON would begin anew after a prefilled `{`.
    """
    if format.kind in ("json_object", "json_schema"):
        raise ApiError(
            f"{format.param} asks for a whole JSON value, so prefilled text can't be continued with it. "
            "Leave the prefill out, or prefill only the reasoning.",
            param=format.param,
        )


def cache_salt(task: Task, caller: Caller, lora: LoraAdapter | None = None) -> str | None:
    """The salt that keeps the prefix caches of keys, clients' salts and adapters apart."""
    salt = caller.key.cache_owner + (task.cache_salt or "").encode()
    if lora:
        salt += lora.cache_salt.encode()
    if not salt:
        return None
    # A digest has a shape that every KV store accepts, and one key can't spell another's.
    return hashlib.sha256(salt).hexdigest()
