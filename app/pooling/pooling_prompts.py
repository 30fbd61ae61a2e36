"""A request to a pooling model, and the token ids of each of its inputs, cut to fit the context."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from app.engine.engine_request import Pooling
from app.errors import ApiError
from app.generation.task import ThinkingPolicy
from app.pooling.pooling_model import PoolingModel, ScoreTemplate, SpecialTokens
from app.prompt import Conversation, PromptError, PromptLimits, PromptTooLong, Side
from app.settings import Settings

# `/rerank` asks the same of the model as `/score` does.
PoolingRoute = Literal["/v1/embeddings", "/classify", "/score"]


@dataclass(frozen=True, slots=True)
class Input:
    """One text, list of token ids or conversation that the client sent."""

    content: str | list[int] | Conversation
    # Its place in the request, such as `input[3]`, which an error names.
    param: str
    # A query or a document is cut to this many tokens before anything else is done. 0 is no limit.
    max_tokens: int = 0
    # Whether it is a document that loses its end, and is not refused, if its prompt overflows the context.
    may_be_cut: bool = False


@dataclass(slots=True, kw_only=True)
class PoolingTask:
    """What to embed, classify or score, as plain data. Each pooling route turns its request into one."""

    route: PoolingRoute
    inputs: Sequence[Input]
    # For scores, the inputs are documents. There is one query for all, or one for each.
    queries: Sequence[Input] = ()
    model: str | None = None
    pooling: Pooling = field(default_factory=Pooling)
    # None adds them to a text or a pair, and not to a conversation.
    add_special_tokens: bool | None = None
    # Keep this many tokens of each prompt; -1 is as many as fit.
    truncate_prompt: int | None = None
    truncation_side: Side = "right"
    # Whether each prompt is filled up to the context with the padding token.
    pads: bool = False
    thinking: ThinkingPolicy = field(default_factory=ThinkingPolicy)
    # For the template that writes a query and a document as one prompt.
    score_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    priority: int = 0
    cache_salt: str | None = None
    # As `Task.adjusted`.
    adjusted: dict[str, object] = field(default_factory=dict)


def cut(tokens: list[int], keep: int, side: Side) -> list[int]:
    """Keep `keep` tokens, and take the others away from `side`."""
    if side == "left":
        return tokens[max(len(tokens) - keep, 0) :]
    return tokens[:keep]


def cut_pair(first: list[int], second: list[int], keep: int, side: Side) -> tuple[list[int], list[int]]:
    """Take from the longer of the two until `keep` tokens are left, as transformers' `longest_first` does."""
    if len(first) + len(second) <= keep:
        return first, second
    for_shorter = min(len(first), len(second), keep // 2)
    for_first = keep - for_shorter if len(first) > len(second) else for_shorter
    return cut(first, for_first, side), cut(second, keep - for_first, side)


# Token ids, and the positions among them that have token type 1.
PairPrompt = tuple[list[int], tuple[int, int] | None]
# Makes the prompt for an input, which may still be too long.
_Writer = Callable[[Input], PairPrompt]


class PoolingPrompts:
    """Tokenizes one task's inputs. It does no I/O, so it may run in a thread. It adds to `task.adjusted`."""

    def __init__(
        self, task: PoolingTask, model: PoolingModel, max_model_len: int, settings: Settings, scope: str = ""
    ) -> None:
        """Use the caches of `scope`, as `PromptBuilder.build` does."""
        self._scope = scope
        self._task = task
        self._model = model
        self._max_model_len = max_model_len
        self._settings = settings
        self._side = side = task.truncation_side
        limits = partial(PromptLimits.of, settings.max_body_bytes, model.longest_piece, max_model_len)
        self._limits = limits(task.truncate_prompt, side)
        # The length to which prompts are cut. None refuses those that are too long.
        self._keep = self._limits.keep or None
        self._shortest_cut = max_model_len
        # For a text that has a limit of its own, which takes away its end.
        self._limits_of_start = limits(-1, "right")

    def single(self, given: Input) -> list[int]:
        """The prompt for one input."""
        return self._fitted(given, lambda each: (self._alone(each), None))[0]

    def pairs(self, query: Input, documents: Iterable[Input]) -> Iterator[PairPrompt]:
        """A cross-encoder's prompt for each document. The query is tokenized and cut once for all."""
        if self._model.score_template is None and self._model.pooling_config.separates_pairs:
            write = self._segmented(query)
        else:
            write = partial(self._joined, self._limited_text(query))
        return (self._fitted(document, write) for document in documents)

    def _fitted(self, given: Input, write: _Writer) -> PairPrompt:
        """The finished prompt that `write` makes of an input, or of as much of a document as fits."""
        try:
            tokens, second_segment = write(given)
            return self._finished(tokens, given.param), second_segment
        except ApiError as error:
            if error.code != "context_length_exceeded" or not given.may_be_cut:
                raise
            context = self._max_model_len
            limit = len(
                self._text_tokens(replace(given, max_tokens=min(given.max_tokens or context, context)))
            )
            # A text may be tokenized otherwise inside a template than alone, so one cut may not be enough.
            while limit > 0:
                tokens, second_segment = write(replace(given, max_tokens=limit))
                if len(tokens) <= context:
                    self._shortest_cut = min(self._shortest_cut, limit)
                    self._task.adjusted["max_tokens_per_doc"] = self._shortest_cut
                    return self._finished(tokens, given.param), second_segment
                limit -= len(tokens) - context
            raise

    def _alone(self, given: Input) -> list[int]:
        special = self._wanted(self._model.around_text)
        if isinstance(given.content, str):
            tokens = self._text_tokens(given)
        elif isinstance(given.content, Conversation):
            tokens = self._conversation_tokens(given.content, given.param)
            if not self._task.add_special_tokens:
                special = SpecialTokens()
        else:
            self._model.check_tokens(given.content, given.param)
            tokens, special = given.content, SpecialTokens()
        return special.around(self._truncated(tokens, special))

    def _joined(self, query: str, document: Input) -> PairPrompt:
        """The pair as one text: in the score template, or else with nothing between the two."""
        text = self._limited_text(document)
        if template := self._model.score_template:
            with self._errors_of(document.param):
                return self._templated(template, query, text), None
        return self._alone(Input(query + text, document.param)), None

    def _segmented(self, query: Input) -> _Writer:
        special = self._wanted(self._model.around_pair)
        query_tokens = self._text_tokens(query)
        if self._keep is None and len(query_tokens) + special.count > self._max_model_len:
            raise self._too_long(query.param, f"{len(query_tokens) + special.count} tokens")

        def write(document: Input) -> PairPrompt:
            pair = query_tokens, self._text_tokens(document)
            if self._keep is not None:
                pair = cut_pair(*pair, self._room(special.count), self._side)
            return special.around(*pair), special.second_segment(*pair)

        return write

    def _templated(self, template: ScoreTemplate, query: str, document: str) -> list[int]:
        """Render a pair. If that is too long, cut the two texts, since the model answers at the very end."""
        special = self._wanted(self._model.around_text)
        render = partial(template.tokens, kwargs=self._task.score_template_kwargs, limits=self._limits)
        tokens = special.around(render(query, document))
        if self._keep is None or len(tokens) <= self._keep:
            return tokens
        pair = self._encode(query, self._limits), self._encode(document, self._limits)
        taken = special.count + len(render("", ""))
        # A text may be tokenized otherwise inside the template than alone, so one cut may not be enough.
        while len(tokens) > self._keep:
            pair = cut_pair(*pair, self._room(taken), self._side)
            tokens = special.around(render(*map(self._decode, pair)))
            taken += len(tokens) - self._keep
        return tokens

    def _text_tokens(self, given: Input) -> list[int]:
        """A text's tokens, without special tokens around them."""
        assert isinstance(given.content, str)
        with self._errors_of(given.param):
            if given.max_tokens:
                limits = replace(self._limits_of_start, keep=min(given.max_tokens, self._max_model_len))
                return self._encode(given.content, limits)[: given.max_tokens]
            return self._encode(given.content, self._limits)

    def _limited_text(self, given: Input) -> str:
        """A text, cut to its own limit and to what a truncated prompt could hold."""
        assert isinstance(given.content, str)
        if limits := [limit for limit in (given.max_tokens, self._keep) if limit]:
            tokens = self._text_tokens(given)
            if len(tokens) >= min(limits):
                return self._decode(cut(tokens, min(limits), self._side))
        with self._errors_of(given.param):
            return self._limits.fitted(given.content)

    def _conversation_tokens(self, conversation: Conversation, param: str) -> list[int]:
        if self._model.template is None:
            message = "This model has no chat template. Send text, or start the server with --chat-template."
            raise ApiError(message, param=param)
        thinking = self._task.thinking
        with self._errors_of(param):
            prompt = self._model.prompts.build(
                conversation,
                thinking=thinking.switch(self._settings),
                effort=thinking.effort,
                limits=self._limits,
                scope=self._scope,
            )
        return prompt.ids

    def _encode(self, text: str, limits: PromptLimits) -> list[int]:
        if self._model.pooling_config.lowercases:
            text = limits.fitted(text).lower()
        return self._model.prompts.encode_within(text, False, limits).tolist()

    def _decode(self, tokens: list[int]) -> str:
        """The tokens' text, without the part of a character that a cut has gone through."""
        return self._model.prompts.decode(tokens).strip("\ufffd")

    def _wanted(self, special: SpecialTokens) -> SpecialTokens:
        return special.left_out() if self._task.add_special_tokens is False else special

    @contextmanager
    def _errors_of(self, param: str) -> Iterator[None]:
        try:
            yield
        except PromptTooLong as error:
            raise self._too_long(param, error.size) from None
        except PromptError as error:
            raise ApiError(error.message, param=error.param or param, code=error.code) from None

    def _truncated(self, tokens: list[int], special: SpecialTokens) -> list[int]:
        if self._keep is None:
            return tokens
        return cut(tokens, self._room(special.count), self._side)

    def _room(self, taken: int) -> int:
        """How many of a truncated prompt's tokens are left for the client's own."""
        assert self._keep is not None
        if taken >= self._keep:
            message = f"{self._keep} tokens leave no room for text, since the model's format takes {taken}."
            raise ApiError(message, param="truncate_prompt_tokens")
        return self._keep - taken

    def _finished(self, tokens: list[int], param: str) -> list[int]:
        if not tokens:
            raise ApiError(f"{param} is empty.", param=param)
        if len(tokens) > self._max_model_len:
            raise self._too_long(param, f"{len(tokens)} tokens")
        if not self._task.pads:
            return tokens
        padding = self._model.checkpoint.tokenizer.pad_token_id
        if padding is None:
            raise ApiError("This model has no padding token.", param="padding")
        return tokens + [padding] * (self._max_model_len - len(tokens))

    def _too_long(self, param: str, size: str) -> ApiError:
        return ApiError(
            f"This model's maximum context length is {self._max_model_len} tokens. {param} is too long: "
            f"its prompt has {size}. Shorten it, or set truncate_prompt_tokens to -1.",
            param=param,
            code="context_length_exceeded",
        )
