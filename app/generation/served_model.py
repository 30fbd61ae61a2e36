"""The served model as a front-end holds it: its vocabulary, family, template and media. It is built once."""

import time
from array import array
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from app.decoding import normalize_text
from app.engine.constraints import ReasoningFormat, ThinkingLimit
from app.errors import ApiError, StartupError
from app.grammar import Compiler
from app.media.library import MediaLibrary
from app.media.media_items import GivenMedia, MediaError, MediaFile, NeedsFiles, ProcessedMedia
from app.prompt import (
    Conversation,
    Message,
    Prompt,
    PromptBuilder,
    PromptError,
    TextPart,
    load_template,
    select_model_family,
)
from app.prompt.fill_in import find_fill_in
from app.prompt.media_placeholders import Placeholders, marked
from app.prompt.tokens.tokenizer import tokenizer_for
from app.rollouts.fingerprints import digest_of
from app.settings import Settings
from app.work import checkpoint
from logprobs import TokenText
from parsers import Family, Parser, Start, Vocabulary, get_family
from parsers.derivation.selection import CallSupport
from parsers.introspection import reasoning_automaton

if TYPE_CHECKING:
    from app.engine.client.checkpoint import Checkpoint
    from app.engine.client.media_processor import MediaProcessor

# A request's items, by the numbers in their marks.
Items = Sequence[tuple[MediaFile, ProcessedMedia]]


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
_TEMPLATE_IGNORED = "--chat-template has no effect: as in `vllm serve`, code writes this model's prompts."


class ServedModel:
    """All that is derived from the checkpoint, and shared by its requests."""

    def __init__(self, checkpoint: "Checkpoint", settings: Settings) -> None:
        tokenizer = checkpoint.tokenizer
        self.checkpoint = checkpoint
        self.name = checkpoint.names[0]
        self.created = int(time.time())
        self.vocabulary = Vocabulary.from_tokenizer(tokenizer)
        self.token_text = TokenText(self.vocabulary.pieces)
        self.longest_piece = max(map(len, self.vocabulary.pieces))

        self.template = load_template(tokenizer, settings.chat_template, checkpoint.model_type)
        renderer = checkpoint.code_renderer(self.vocabulary, settings.chat_template and self.template)
        without_tools = None
        if not (renderer or settings.chat_template) and (templates := checkpoint.media_templates()):
            self.template, without_tools = map(normalize_text, templates)
        template = None if renderer else self.template
        self.has_chat_template = bool(renderer or template)
        default_kwargs = checkpoint.template_kwargs | settings.default_chat_template_kwargs
        if renderer and "cohere_format" in renderer.variables:
            default_kwargs = {"cohere_format": settings.cohere_format} | default_kwargs
        # The fields of a request that its prompt may tell the model of.
        self.request_fields = renderer.request_fields if renderer else ()
        try:
            selection = select_model_family(
                tokenizer,
                checkpoint.architectures,
                template=template,
                renderer=renderer,
                default_kwargs=default_kwargs,
                reasoning_parser=settings.reasoning_parser,
                tool_call_parser=settings.tool_call_parser,
            )
        except LookupError as error:
            raise StartupError(error.args[0]) from None
        self.family = selection.family
        self.raw_family = get_family("plain")
        self.reads_calls = selection.calls is not CallSupport.UNREAD
        self.warnings = [_WARNINGS[selection.calls]] if selection.calls in _WARNINGS else []
        content_format = settings.chat_template_content_format
        if content_format == "auto" and template:
            is_own = not settings.chat_template
            if checkpoint.gives_strings_to(without_tools or template, is_own=is_own):
                content_format = "string"
        processor = checkpoint.media_processor
        self._rendered_with = template or checkpoint.model_type, default_kwargs, settings.trust_control_tokens
        self.prompts = PromptBuilder(
            tokenizer,
            self.vocabulary,
            self.family,
            template=template,
            template_without_tools=without_tools,
            renderer=renderer,
            trust_control_tokens=settings.trust_control_tokens,
            default_kwargs=default_kwargs,
            content_format=content_format,
            placeholders=Placeholders(processor.limits, processor.placeholder) if processor else None,
        )
        if template:
            self.warnings += ineffective_flags(settings, self.prompts)
        elif renderer and settings.chat_template and not renderer.takes_template:
            self.warnings.append(_TEMPLATE_IGNORED)
        self.fill_in = find_fill_in(
            tokenizer_for(tokenizer, self.vocabulary),
            self.vocabulary,
            checkpoint.vocab_size,
            checkpoint.model_type,
        )
        self.media = self._load_media(settings)
        self.thinking_limits = ThinkingLimits(self.vocabulary, self.prompts.encode_markup)
        self.thinking_limits.prepare(self.family)
        # A pooling model generates nothing, so it never needs the compiler's process.
        families = self.family, self.raw_family
        self.compiler = Compiler(families, self.vocabulary, lazy=checkpoint.pooling is not None)
        # The first parser of each kind compiles its tables, which no request should wait for.
        for family, tools in ((self.raw_family, None), (self.family, None), (self.family, {"tool": {}})):
            Parser(family, self.vocabulary, tools=tools)
            Parser(family, self.vocabulary, tools=tools, constrained=True)

    @property
    def input_modalities(self) -> list[str]:
        return ["text", *self.media.limits] if self.media else ["text"]

    @cached_property
    def prompt_format(self) -> str:
        """A digest of the vocabulary and the template. Servers that agree in it can share rollouts."""
        pieces = self.vocabulary.pieces
        slices = [digest_of(pieces[start : start + 2**12]) for start in range(0, len(pieces), 2**12)]
        return digest_of(slices, *self._rendered_with)

    def _load_media(self, settings: Settings) -> "ModelMedia | None":
        """Set up the model's media, or return None if it reads only text here."""
        checkpoint, fault = self.checkpoint, self.checkpoint.media_fault
        if processor := checkpoint.media_processor:
            is_cached = checkpoint.engine_cache_bytes > 0
            media = ModelMedia(processor, self.prompts.control_tokens, settings, is_cached=is_cached)
            fault = media.fault_with(self.prompts)
            if not fault:
                return media
        if fault:
            self.warnings.append(f"The model could take media, but is served with text only. {fault}")
        return None

    def check_tokens(self, tokens: list[int], param: str, size: int = 0) -> None:
        """Raise a 400 for an id that is not below `size`, which by default is that of the model's table."""
        size = size or self.checkpoint.vocab_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise ApiError(f"Token ids must be from 0 to {size - 1}.", param=param)

    def text_bytes(self, tokens: Sequence[int]) -> int:
        """The size of the tokens' text, which may be a hundred times their number."""
        return sum(map(len, map(self.token_text.piece, tokens)))

    def decode(self, tokens: Sequence[int]) -> str:
        text = bytearray()
        # Joining takes 80 bytes for each piece.
        for start in range(0, len(tokens), 2**14):
            checkpoint()
            text += b"".join(map(self.token_text.piece, tokens[start : start + 2**14]))
        return text.decode(errors="replace")


class ModelMedia:
    """What a multimodal model needs to turn media into tokens and tensors."""

    def __init__(
        self, processor: "MediaProcessor", control_tokens: Set[int], settings: Settings, *, is_cached: bool
    ) -> None:
        self.limits = processor.limits
        self.library = MediaLibrary(processor, settings)
        # Whether the engine keeps tensors, so that all sequences with an item share one copy of them.
        self.is_cached_in_engine = is_cached
        self.given = processor.given
        self._processor = processor
        self._control_tokens = np.array(sorted(control_tokens))

    def expanded(self, prompt: Prompt, items: Items) -> Prompt:
        """The prompt with each item's tokens in place of its placeholder.

        Some processors decode the prompt and tokenize it again, which would make a control token of one
        that the client typed. It shows as a difference from the prompt in which the typed ones are escaped,
        and that prompt is then used.
        """
        ordered = [items[number] for number in prompt.item_order]
        tokens, media = self._processor.expand(prompt.tokens, ordered)
        if prompt.spaced_tokens is not None:
            checkpoint()
            safe_tokens, safe_media = self._processor.expand(prompt.spaced_tokens, ordered)
            if not np.array_equal(self._controls_in(tokens), self._controls_in(safe_tokens)):
                tokens, media = safe_tokens, safe_media
        return replace(prompt, tokens=tokens, media=media, spaced_tokens=None)

    def placed(self, tokens: "array[int]", given: Sequence[GivenMedia], items: Items) -> Prompt:
        """A client's prompt, as yet without its text. `items` are those of `given`, and then any others.

        The others' placeholders are expanded. They follow the last of `given`, whose ranges would move.
        """
        media = []
        for each, (_, item) in zip(given, items, strict=False):
            checkpoint()
            try:
                media.append(self.given.place(tokens, each, item))
            except MediaError as error:
                raise each.refusal(error) from None
        if others := items[len(given) :]:
            start = given[-1].end if given else 0
            try:
                rest, found = self._processor.expand(tokens[start:], others)
            except MediaError as error:
                where = f"Each of content_parts needs a placeholder in token_ids, from offset {start} on."
                raise MediaError(f"{where} {error.message}") from None
            tokens = tokens[:start] + rest
            media += [self.given.moved(item, start) for item in found]
        self._processor.check_encoder_room(media)
        return Prompt(tokens, "", media=media)

    def fault_with(self, prompts: PromptBuilder) -> str | None:
        """Why a question with an image fails, if it does. This also has the processor load its parts."""
        if "image" not in self.limits:
            return None
        file, sample = MediaFile("image", b"", "sample"), Image.new("RGB", (256, 128), "grey")
        question = Message("user", [marked("image", 0), TextPart("What is this?")])
        try:
            prompt = prompts.build(Conversation([question], has_media=True))
            item = self._processor.process(file, sample.copy)
            try:
                self.expanded(prompt, [(file, item)])
            except NeedsFiles:
                self.expanded(prompt, [(file, replace(item, decoded=sample))])
        except (MediaError, PromptError) as error:
            return str(error)
        return None

    def _controls_in(self, tokens: "array[int]") -> "np.ndarray":
        ids = np.frombuffer(tokens, np.int32)
        return np.sort(ids[np.isin(ids, self._control_tokens)])


class ThinkingLimits:
    """Makes the `ThinkingLimit` by which the engine ends a request's reasoning in time."""

    def __init__(self, vocabulary: Vocabulary, encode: Callable[[str], list[int]]) -> None:
        self._vocabulary = vocabulary
        self._encode = encode
        self._unlimited: dict[tuple[Family, bool], ThinkingLimit] = {}

    def prepare(self, family: Family) -> None:
        """Do now what the family's first limited requests would otherwise wait for."""
        if family.reasoning:
            for has_tools in (False, True):
                self._without_numbers(family, has_tools=has_tools)

    def limit(
        self,
        family: Family,
        start: Start,
        *,
        has_tools: bool,
        budget: int | None,
        answer_at: int | None,
        loop_delay: int | None = None,
    ) -> ThinkingLimit | None:
        """A request's limit, if it needs one. The answer must have begun by the position `answer_at`."""
        if family.reasoning is None or start is Start.CLOSED:
            return None
        if budget is None and answer_at is None and loop_delay is None:
            return None
        limit = self._without_numbers(family, has_tools=has_tools)
        close_by = None if answer_at is None else answer_at - len(limit.closer)
        return replace(
            limit, starts_open=start is Start.OPEN, budget=budget, close_by=close_by, loop_delay=loop_delay
        )

    def _without_numbers(self, family: Family, *, has_tools: bool) -> ThinkingLimit:
        if (family, has_tools) not in self._unlimited:
            assert family.reasoning
            opener, closer = self._encode(family.reasoning.opener), self._encode(family.reasoning.closer)
            # Cut off in the middle of a line, SmolLM3 invents a user's turn. After a newline it answers.
            lead_in = self._encode("\n")[-1:]
            automaton = reasoning_automaton(family, self._vocabulary, calls=has_tools)
            packed = ReasoningFormat(automaton, lead_in, closer).pack()
            self._unlimited[family, has_tools] = ThinkingLimit(packed, opener, lead_in, closer)
        return self._unlimited[family, has_tools]


def ineffective_flags(settings: Settings, prompts: PromptBuilder) -> list[str]:
    """Warnings for flags that have no effect on a model whose prompts a chat template writes."""
    warnings = []
    form = settings.chat_template_content_format
    roles = prompts.capabilities.parts_roles if form == "openai" else prompts.capabilities.string_roles
    if form != "auto" and "user" not in roles:
        warnings.append(
            f"--chat-template-content-format {form} has no effect: the chat template would garble that form."
        )
    return warnings
