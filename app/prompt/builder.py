"""The way from a conversation to token ids: clean, repair, render, tokenize."""

import math
from array import array
from collections.abc import Callable, Mapping
from typing import Any

from app.prompt.encoder import encoder_for
from app.prompt.guard import Guard, unmask, well_formed
from app.prompt.history import History
from app.prompt.loading import template_without_tools
from app.prompt.template import GLOBALS, ChatTemplate
from app.prompt.thinking import EFFORTS
from app.prompt.traits import Traits
from app.prompt.types import (
    CodeRenderer,
    Conversation,
    Json,
    Prompt,
    PromptError,
    Renderer,
    Rendering,
    TooMuchWork,
)
from app.prompt.writer import Writer
from parsers import Family, Vocabulary

_RESERVED = GLOBALS | {
    *("chat_template", "messages", "conversation", "conversations", "tools", "documents", "self"),
    *("add_generation_prompt", "continue_final_message", "sanitize_control_tokens", "tokenize"),
    *("tokenizer_kwargs", "padding", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
}
_NO_TEMPLATE = (
    "This model has no chat template. Start the server with --chat-template, or use /v1/completions."
)


class PromptBuilder:
    """Built once for a model, and safe to use from any thread."""

    def __init__(
        self,
        tokenizer: Any,
        vocabulary: Vocabulary,
        family: Family,
        *,
        template: str | None,
        renderer: CodeRenderer | None = None,
        trust_control_tokens: bool = False,
        default_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        named_tokens = dict(getattr(tokenizer, "special_tokens_map", {}))
        self._family = family
        self._encoder = encoder_for(tokenizer, vocabulary)
        self._reserved = _RESERVED | named_tokens.keys()
        self._defaults = dict(default_kwargs or {})
        self._check_kwargs(self._defaults, _RESERVED)
        # The first renders requests with tools and the last those without. Most models have just one.
        renderers: list[Renderer] = (
            [_Code(renderer)] if renderer else _compile(tokenizer, template, named_tokens)
        )
        self._writers = [Writer(each, family, self._defaults) for each in renderers]
        unguarded = trust_control_tokens or any(each.writes_ids for each in renderers)
        erased = [text for each in renderers for text in each.erased]
        self._guard = Guard(() if unguarded else self._encoder.special, erased)
        self.reads_effort = any(writer.thinking.reads_effort for writer in self._writers)

    @property
    def traits(self) -> Traits:
        """What the template renders without help."""
        return self._writer(has_tools=True).traits

    def thinking_variables(self, thinking: bool | None, effort: str | None = None) -> Json:
        return dict(self._writer(has_tools=True).thinking.variables(thinking, effort))

    def build(
        self,
        conversation: Conversation,
        *,
        thinking: bool | None = None,
        effort: str | None = None,
        check: Callable[[str], None] | None = None,
        most_new: float = math.inf,
    ) -> Prompt:
        """`check` sees the text before it is tokenized. `most_new` is as for `Encoder.encode`."""
        writer = self._writer(bool(conversation.tools))
        if writer.renderer.writes_ids and most_new < math.inf:
            raise TooMuchWork
        self._check(conversation, writer, effort)
        try:
            history = History(conversation.messages, self._guard, self._family)
            variables = self._variables(conversation) | writer.thinking.variables(thinking, effort)
            text, tail, ids = writer.write(history, variables, conversation.continue_final_message)
        except RecursionError:
            raise PromptError("The messages or tools are nested too deeply.", "messages") from None
        if check:
            check(text)
        tokens = self._encoder.encode(text, most_new) if ids is None else array("i", ids)
        if not tokens:
            raise PromptError("The chat template made an empty prompt of these messages.", "messages")
        return Prompt(tokens, unmask(text), self._guard.defuse(tail or ""), history.calls)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """A raw prompt, in which special tokens are meant as such."""
        return self._encoder.backend.encode(well_formed(text), add_special_tokens)

    def _writer(self, has_tools: bool) -> Writer:
        if not self._writers:
            raise PromptError(_NO_TEMPLATE, "messages")
        return self._writers[0 if has_tools else -1]

    def _variables(self, conversation: Conversation) -> Json:
        clean = self._guard.clean
        return {
            **self._defaults,
            **(clean(conversation.template_kwargs) if conversation.template_kwargs else {}),
            "tools": clean(conversation.tools) if conversation.tools else None,
            "documents": clean(conversation.documents) if conversation.documents else None,
            "add_generation_prompt": conversation.add_generation_prompt
            and not conversation.continue_final_message,
        }

    def _check(self, conversation: Conversation, writer: Writer, effort: str | None) -> None:
        if not conversation.messages:
            raise PromptError("messages must hold at least one message.", "messages")
        if conversation.documents and "documents" not in writer.renderer.variables:
            raise PromptError(
                "This model's chat template takes no documents; put them in a message.", "documents"
            )
        if effort not in (None, "none", *EFFORTS):
            raise PromptError(f"The effort must be none or one of {', '.join(EFFORTS)}.", "reasoning_effort")
        self._check_kwargs(conversation.template_kwargs, self._reserved)

    @staticmethod
    def _check_kwargs(kwargs: Mapping[str, Any], reserved: frozenset[str]) -> None:
        for key in kwargs or ():
            if key in reserved:
                message = f"chat_template_kwargs can't set {key!r}, which belongs to the renderer."
                raise PromptError(message, f"chat_template_kwargs.{key}")


class _Code:
    """A model's own code, which doesn't say where its generation prompt starts."""

    def __init__(self, renderer: CodeRenderer) -> None:
        self._render = renderer.render
        self.variables = renderer.variables
        self.writes_ids = renderer.writes_ids
        self.erased = ()

    def render(self, messages: list[Json], variables: Json) -> Rendering:
        text, ids = self._render(messages, variables)
        return Rendering(text, ids=ids)


def _compile(tokenizer: Any, template: str | None, named_tokens: Mapping[str, str]) -> list[Renderer]:
    sources = [template, template_without_tools(tokenizer, template)] if template else []
    return [ChatTemplate(source, named_tokens) for source in dict.fromkeys(sources) if source]
