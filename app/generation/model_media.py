"""The media side of the served model: what it takes, and how a prompt's placeholders become its items."""

from array import array
from collections.abc import Sequence, Set
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from app.media.library import MediaLibrary
from app.media.media_items import MediaError, MediaFile, NeedsFiles, ProcessedMedia
from app.prompt import Conversation, Message, Prompt, PromptBuilder, PromptError, TextPart
from app.prompt.media_placeholders import marked
from app.settings import Settings
from app.work import checkpoint

if TYPE_CHECKING:
    from app.engine.client.media_processor import MediaProcessor

# A request's items, by the numbers in their marks.
Items = Sequence[tuple[MediaFile, ProcessedMedia]]


class ModelMedia:
    def __init__(
        self, processor: "MediaProcessor", control_tokens: Set[int], settings: Settings, *, is_cached: bool
    ) -> None:
        self.limits = processor.limits
        self.library = MediaLibrary(processor, settings)
        # Whether the engine keeps tensors, so that all sequences with an item share one copy of them.
        self.is_cached_in_engine = is_cached
        self._processor = processor
        self._control_tokens = np.array(sorted(control_tokens))

    def expanded(self, prompt: Prompt, items: Items) -> Prompt:
        """The prompt with each item's tokens in place of its placeholder.

        Some processors decode the prompt and tokenize it again, which would make a control token of one
        that the client typed. It shows as a difference from the prompt in which the typed ones are defused,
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
