"""The served model as a front-end holds it: vocabulary, family and template. Built once."""

import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from app.errors import ApiError, StartupError
from app.generation.model_media import ModelMedia
from app.generation.thinking_limits import ThinkingLimits
from app.generation.unfollowed_flags import unfollowed_flags
from app.grammar import Compiler
from app.prompt import PromptBuilder, load_template, select_model_family
from app.prompt.media_placeholders import Placeholders
from app.settings import Settings
from app.work import checkpoint
from logprobs import TokenText
from parsers import Parser, Vocabulary, get_family
from parsers.derivation.selection import CallSupport

if TYPE_CHECKING:
    from app.engine.client.checkpoint import Checkpoint

_WARNINGS = {
    CallSupport.UNREAD: (
        "No family reads back the tool calls of this chat template, so the model's calls will be plain "
        "content. If its format is a known one, name it with --tool-call-parser."
    ),
    CallSupport.TAUGHT: (
        "The chat template shows no known format for tool calls, so the prompt teaches the model one. "
        "If the model has a format of its own, name it with --reasoning-parser and --tool-call-parser."
    ),
}


class ServedModel:
    def __init__(self, checkpoint: "Checkpoint", settings: Settings) -> None:
        tokenizer = checkpoint.tokenizer
        self.checkpoint = checkpoint
        self.name = checkpoint.names[0]
        self.created = int(time.time())
        self.vocabulary = Vocabulary.from_tokenizer(tokenizer)
        self.token_text = TokenText(self.vocabulary.pieces)
        self.longest_piece = max(map(len, self.vocabulary.pieces))

        self.template = template = load_template(tokenizer, settings.chat_template)
        renderer = None if template else checkpoint.code_renderer(self.vocabulary)
        if not template and not renderer:
            self.template = template = checkpoint.processor_template()
        try:
            selection = select_model_family(
                tokenizer,
                checkpoint.architectures,
                template=template,
                renderer=renderer,
                default_kwargs=settings.default_chat_template_kwargs,
                reasoning_parser=settings.reasoning_parser,
                tool_call_parser=settings.tool_call_parser,
            )
        except LookupError as error:
            raise StartupError(error.args[0]) from None
        self.family = selection.family
        self.raw_family = get_family("plain")
        self.reads_calls = selection.calls is not CallSupport.UNREAD
        self.warnings = [_WARNINGS[selection.calls]] if selection.calls in _WARNINGS else []
        processor = checkpoint.media_processor
        self.prompts = PromptBuilder(
            tokenizer,
            self.vocabulary,
            self.family,
            template=template,
            renderer=renderer,
            trust_control_tokens=settings.trust_control_tokens,
            default_kwargs=settings.default_chat_template_kwargs,
            content_format=settings.chat_template_content_format,
            placeholders=Placeholders(processor.limits, processor.placeholder) if processor else None,
        )
        if template:
            has_code = checkpoint.code_renderer(self.vocabulary) is not None
            self.warnings += unfollowed_flags(settings, self.prompts, has_code_renderer=has_code)
        self.media = self._load_media(settings, writes_ids=bool(renderer and renderer.writes_ids))
        self.thinking_limits = ThinkingLimits(
            self.vocabulary, partial(self.prompts.encode, add_special_tokens=False)
        )
        self.thinking_limits.prepare(self.family)
        self.compiler = Compiler((self.family, self.raw_family), self.vocabulary)
        # The first parser of each kind compiles its tables, which no request should wait for.
        for family, tools in ((self.raw_family, None), (self.family, None), (self.family, {"tool": {}})):
            Parser(family, self.vocabulary, tools=tools)
            Parser(family, self.vocabulary, tools=tools, constrained=True)

    @property
    def input_modalities(self) -> list[str]:
        return ["text", *self.media.limits] if self.media else ["text"]

    def _load_media(self, settings: Settings, *, writes_ids: bool) -> ModelMedia | None:
        """None for a model that reads only text here."""
        checkpoint, fault = self.checkpoint, self.checkpoint.media_fault
        if writes_ids and checkpoint.media_processor:
            fault = "Its prompts are written by vLLM's code. Give it a template, with --chat-template."
        elif processor := checkpoint.media_processor:
            is_cached = checkpoint.engine_cache_bytes > 0
            media = ModelMedia(processor, self.prompts.control_tokens, settings, is_cached=is_cached)
            fault = media.fault_with(self.prompts)
            if not fault:
                return media
        if fault:
            self.warnings.append(f"The model could take media, but is served with text only. {fault}")
        return None

    def check_tokens(self, tokens: list[int], param: str) -> None:
        size = self.checkpoint.vocab_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise ApiError(f"Token ids must be from 0 to {size - 1}.", param=param)

    def text_bytes(self, tokens: Sequence[int]) -> int:
        """The size of their text, which may be a hundred times their number."""
        return sum(map(len, map(self.token_text.piece, tokens)))

    def decode(self, tokens: Sequence[int]) -> str:
        text = bytearray()
        # Joining takes 80 bytes for each piece.
        for start in range(0, len(tokens), 2**14):
            checkpoint()
            text += b"".join(map(self.token_text.piece, tokens[start : start + 2**14]))
        return text.decode(errors="replace")
