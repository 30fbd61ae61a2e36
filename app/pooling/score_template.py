"""A template that writes a query and a document as one prompt, for a language model that scores them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from app.errors import ApiError
from app.json_types import JsonObject
from app.prompt.prompt_limits import PromptLimits, RenderLimiter
from app.prompt.template.chat_template import ChatTemplate
from app.prompt.tokens.escaping import Escaper
from app.prompt.tokens.tokenizer import PromptTokenizer

_SAMPLES = ("The sample query", "The sample document")


class ScoreTemplate:
    """As in vLLM, it gets two messages, with the roles `query` and `document`. Safe from any thread."""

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
        # A document comes from anywhere, and with a control token it could write its own verdict.
        masked_tokens = [] if trust_control_tokens else list(tokenizer.special)
        self._mask = Escaper(masked_tokens, self._template.erased)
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
        """Raises `PromptError` for what is far too long. It cuts nothing, whatever `limits` allow."""
        with RenderLimiter(limits, len(query) + len(document), None).running():
            messages = _messages(self._mask.text(query), self._mask.text(document), self._takes_parts)
            try:
                text = self._render(messages, self._mask.json(kwargs))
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
