"""A pooling model as a front-end holds it: its special tokens and its score template. It is built once."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from app.errors import ApiError, StartupError
from app.generation.served_model import ServedModel
from app.json_types import JsonObject
from app.prompt import load_template
from app.prompt.prompt_limits import PromptLimits, RenderLimiter
from app.prompt.template.chat_template import ChatTemplate
from app.prompt.tokens.escaping import Escaper
from app.prompt.tokens.tokenizer import PromptTokenizer, tokenizer_for
from app.settings import Settings

if TYPE_CHECKING:
    from app.engine.client.checkpoint import Checkpoint

_SAMPLES = ("The sample query", "The sample document")


class PoolingModel(ServedModel):
    """A model that embeds, classifies or scores. It tokenizes and renders as one that generates does."""

    def __init__(self, checkpoint: "Checkpoint", settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        # Nothing is generated, so there are no calls to warn of.
        self.warnings = []

        assert checkpoint.pooling
        self.pooling_config = config = checkpoint.pooling
        tokenizer = checkpoint.tokenizer
        self.around_text = around_text(tokenizer)
        self.around_pair = self.around_text
        self.score_template = None
        if len(config.labels) == 1:
            self.score_template = self._score_template(settings)
            if config.separates_pairs:
                self.around_pair = around_pair(tokenizer, config.has_token_types)

    def _score_template(self, settings: Settings) -> "ScoreTemplate | None":
        """The score template, if one is asked for. A reranker's own is often its base model's, for chat."""
        tokenizer = self.checkpoint.tokenizer
        source, kwargs = None, {}
        if settings.chat_template:
            source = self.template
        elif self.pooling_config.score_template_kwargs is not None:
            kwargs = dict(self.pooling_config.score_template_kwargs)
            source = load_template(tokenizer, kwargs.pop("chat_template", "default"))
        if source is None:
            return None
        return ScoreTemplate(
            source,
            tokenizer_for(tokenizer, self.vocabulary),
            getattr(tokenizer, "special_tokens_map", {}),
            kwargs | settings.default_chat_template_kwargs,
            trust_control_tokens=settings.trust_control_tokens,
        )


class ScoreTemplate:
    """The chat template by which a cross-encoder reads a query and a document as one prompt.

    As in vLLM, it gets two messages, with the roles `query` and `document`. Safe from any thread.
    """

    def __init__(
        self,
        source: str,
        tokenizer: PromptTokenizer,
        named_tokens: Mapping[str, str],
        default_kwargs: Mapping[str, Any],
        *,
        trust_control_tokens: bool,
    ) -> None:
        self._template = ChatTemplate(source, named_tokens)
        self._tokenizer = tokenizer
        self._default_kwargs = default_kwargs
        self._open_variables = self._template.variables - {"messages", *named_tokens}
        # A document comes from anywhere, and with a control token it could write its own score.
        escaped_tokens = [] if trust_control_tokens else list(tokenizer.special)
        self._escaper = Escaper(escaped_tokens, self._template.erased)
        self._takes_parts = not self._shows_samples(as_parts=False)
        self._shows_pairs = self._shows_samples(as_parts=self._takes_parts)

    def check(self, kwargs: Mapping[str, Any]) -> None:
        if not self._shows_pairs:
            message = "The server's template leaves out messages with the roles query and document."
            raise ApiError(f"{message} Start it with a score template as --chat-template.")
        for name in kwargs.keys() - self._open_variables:
            param = "instruction" if name == "instruction" else "chat_template_kwargs"
            raise ApiError(f"The score template takes no variable {name[:80]!r}.", param=param)

    def tokens(self, query: str, document: str, kwargs: Mapping[str, Any], limits: PromptLimits) -> list[int]:
        """The pair's prompt, uncut whatever `limits` allow. Raises `PromptError` if it is far too long."""
        with RenderLimiter(limits, len(query) + len(document), None).running():
            messages = _messages(self._escaper.text(query), self._escaper.text(document), self._takes_parts)
            try:
                text = self._render(messages, self._escaper.json(kwargs))
            except Exception as error:  # A template is a program, and a client's variables can break it.
                message = f"The score template failed: {str(error)[:200]}"
                raise ApiError(message, param="chat_template_kwargs") from None
        if limits.cut:  # The caller cuts each of the two texts, by how many tokens are over.
            limits = replace(limits, cut=None, max_tokens=3 * limits.max_tokens)
        return self._tokenizer.encode(text, limits=limits).tolist()

    def _render(self, messages: list[JsonObject], kwargs: Mapping[str, Any]) -> str:
        return self._template.render(messages, {**self._default_kwargs, **kwargs}).text

    def _shows_samples(self, *, as_parts: bool) -> bool:
        try:
            text = self._render(_messages(*_SAMPLES, as_parts), {})
        except Exception:  # It may be a template for chat, which refuses these roles.
            return False
        return all(sample in text for sample in _SAMPLES)


def _messages(query: str, document: str, as_parts: bool) -> list[JsonObject]:
    return [
        {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text}
        for role, text in (("query", query), ("document", document))
    ]


@dataclass(frozen=True)
class SpecialTokens:
    """The tokens around a text or a pair, as in `[CLS] first [SEP] second [SEP]`.

    They are found once, from what the tokenizer makes of a sample. Texts can then be tokenized and cut alone,
    so a query is tokenized once for all its documents, and a cut never takes a special token away.
    """

    before: list[int] = field(default_factory=list)
    between: list[int] = field(default_factory=list)
    after: list[int] = field(default_factory=list)
    # How many of those between still have the first text's token type. None if there is only one type.
    first_type_between: int | None = None

    @property
    def count(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: list[int], second: list[int] | None = None) -> list[int]:
        return [*self.before, *first, *self.between, *(second or ()), *self.after]

    def second_segment(self, first: list[int], second: list[int]) -> tuple[int, int] | None:
        """The positions in `around` that have token type 1."""
        if self.first_type_between is None:
            return None
        return len(self.before) + len(first) + self.first_type_between, self.count + len(first) + len(second)

    def left_out(self) -> "SpecialTokens":
        """No special tokens, for a request that wants none. The second text keeps its token type."""
        return SpecialTokens(first_type_between=None if self.first_type_between is None else 0)


def around_text(tokenizer: Any) -> SpecialTokens:
    before, after = _split(tokenizer.encode("a", add_special_tokens=True), _plain(tokenizer, "a"))
    return SpecialTokens(before, after=after)


def around_pair(tokenizer: Any, has_token_types: bool) -> SpecialTokens:
    first = _plain(tokenizer, "a")
    sample = tokenizer(text="a", text_pair="b")
    before, rest = _split(sample["input_ids"], first)
    between, after = _split(rest, _plain(tokenizer, "b"))
    types = sample.get("token_type_ids") or []
    if not has_token_types or 1 not in types:
        return SpecialTokens(before, between, after)
    return SpecialTokens(before, between, after, types.index(1) - len(before) - len(first))


def _plain(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)


def _split(ids: list[int], part: list[int]) -> tuple[list[int], list[int]]:
    """The ids before `part`, and those after it."""
    for start in range(len(ids)):
        if ids[start : start + len(part)] == part:
            return ids[:start], ids[start + len(part) :]
    raise StartupError("This tokenizer changes a text when it adds special tokens, which is not supported.")
