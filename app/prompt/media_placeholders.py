"""Write a placeholder for each image, sound or video that the model gets.

While a history is adapted, an item is a mark in its text: a long random number, which no client can type.
So it is joined, wrapped and moved like any other text. The marks are taken out just before the template
runs. Where the template renders such a part in that role, a mark becomes a part, as for transformers'
`apply_chat_template`. Elsewhere, as in most templates' tool results, it becomes the model's placeholder. The
item then stays where it was, and no turn has to be added for it.
"""

import re
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from app.json_types import JsonObject
from app.media.media_items import MODEL_MODALITIES, Modality
from app.prompt.chat_messages import Message, TextPart, text_of
from app.prompt.template.capability_detector import PART_WORDS, SAMPLE_CALL
from parsers.derivation.input_format import ANSWER

# The roles whose media a model gets.
MEDIA_ROLES = ("user", "tool")

_MARK = "".join(secrets.choice("123456789") for _ in range(24))
# A mark, the position of its modality in `MODEL_MODALITIES`, and its item's number.
_MARKED = re.compile(f"{_MARK}([0-9])([0-9]{{7}})")
# With the newlines that `text_of` has put around it.
_MARKED_LINE = re.compile(f"\n?{_MARK}([0-9])[0-9]{{7}}\n?")
_MARKED_AND_NEWLINE = (re.compile(f"{_MARKED.pattern}\n"), re.compile(f"\n{_MARKED.pattern}"))

# Gives the prompt for some messages, with these forms, or "" when the template refuses them.
RenderWithMedia = Callable[[list[Message], "MediaForms"], str]


class Placeholders(NamedTuple):
    """The modalities that a model takes, and the text that stands for an item in its prompts."""

    media: Collection[Modality]
    # The text that stands for the item of a modality with this number, from 1. Not every model has one.
    spell: Callable[[Modality, int], str | None]

    def spellings(self, added_tokens: Collection[str]) -> set[str]:
        """The strings by which a processor finds placeholders."""
        found = set()
        for modality in self.media:
            text = (self.spell(modality, 1) or "").strip()
            if self.spell(modality, 1) != self.spell(modality, 2):  # As in Phi-3's `<|image_1|>`.
                text = text.partition("1")[0]
            found |= {token for token in added_tokens if token.strip() and token in text} or {text}
        return found - {""}


def marked(modality: Modality, number: int) -> TextPart:
    """The part that stands for the caller's item with this number."""
    return TextPart(f"{_MARK}{MODEL_MODALITIES.index(modality)}{number:07}")


def with_media_named(text: str) -> str:
    """The text with `[image]` or the like in place of each mark."""
    return _MARKED.sub(lambda mark: f"[{MODEL_MODALITIES[int(mark[1])]}]", text)


def item_order(messages: Iterable[Message]) -> list[int]:
    """The numbers of the items, in the order in which these messages have them."""
    return [int(mark[2]) for message in messages for mark in _MARKED.finditer(text_of(message.content))]


class MediaForms:
    """How one template gets media."""

    def __init__(
        self, as_parts: Collection[tuple[str, Modality]], spell: Callable[[Modality, int], str | None]
    ) -> None:
        # Each role and modality for which the template writes the placeholder itself.
        self.as_parts = as_parts
        self._spell = spell

    def spelled_out(self) -> "MediaForms":
        """The forms in which every item is its placeholder, and none a part."""
        return MediaForms((), self._spell)

    def unmarked(self, messages: list[JsonObject]) -> list[JsonObject]:
        """The messages' dicts, with a part or a placeholder in place of each mark."""
        seen = Counter[Modality]()
        return [self._message(message, seen) for message in messages]

    def _message(self, message: JsonObject, seen: Counter[Modality]) -> JsonObject:
        content, role = message.get("content"), message["role"]
        if not content:
            return message
        texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
        if not any(_MARK in text for text in texts):
            return message

        def spelled(mark: re.Match[str]) -> str:
            modality = MODEL_MODALITIES[int(mark[1])]
            seen[modality] += 1
            if (role, modality) in self.as_parts:
                return mark[0]
            return self._spell(modality, seen[modality]) or ""

        def unless_unwritten(line: re.Match[str]) -> str:
            """Some processors need no placeholder, as PaliGemma's. The item then has no line either."""
            modality = MODEL_MODALITIES[int(line[1])]
            return line[0] if (role, modality) in self.as_parts or self._spell(modality, 1) else ""

        for pattern in _MARKED_AND_NEWLINE:
            texts = [pattern.sub(unless_unwritten, text) for text in texts]
        texts = [_MARKED.sub(spelled, text) for text in texts]
        if isinstance(content, str) and _MARK not in texts[0]:
            return message | {"content": texts[0]}
        references = [] if isinstance(content, str) else [part for part in content if "text" not in part]
        return message | {"content": [part for text in texts for part in _parts(text)] + references}


def _parts(text: str) -> list[JsonObject]:
    parts: list[JsonObject] = []
    for position, piece in enumerate(_MARKED_LINE.split(text)):
        if position % 2:
            parts.append({"type": MODEL_MODALITIES[int(piece)]})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts


def find_media_forms(
    placeholders: Placeholders, added_tokens: Collection[str], render: RenderWithMedia
) -> MediaForms:
    """Find in which roles the template writes the placeholder for each modality itself.

    A template may skip a part, print it as Python would, or write an apology in its place. It renders the
    part if its prompt gains a token or a placeholder for it, in an earlier turn as well as in the last.
    """
    signs = {token for token in added_tokens if token.strip()} | placeholders.spellings(added_tokens)
    as_parts = set()
    learned: dict[Modality, str] = {}
    for modality in placeholders.media:
        for role in MEDIA_ROLES:
            forms = MediaForms({(role, modality)}, lambda *_: None)
            prompts = [render(_sample_messages(role, modality, items), forms) for items in range(3)]
            if _gains_signs(prompts, signs) and "type" not in _between_words(prompts[2]):
                as_parts.add((role, modality))
                learned.setdefault(modality, _between_words(prompts[2]).strip())
    return MediaForms(
        as_parts, lambda modality, number: placeholders.spell(modality, number) or learned.get(modality)
    )


def _sample_messages(role: str, modality: Modality, items: int) -> list[Message]:
    """Two turns of this role. The last has an item if `items` is 1, and both have one if it is 2."""
    before, after = map(TextPart, PART_WORDS)
    plain, with_item = [before, after], [before, marked(modality, 0), after]
    first, last = [(plain, plain), (plain, with_item), (with_item, with_item)][items]
    if role == "user":
        return [Message("user", first), Message("assistant", ANSWER), Message("user", last)]
    step = Message("assistant", None, tool_calls=[SAMPLE_CALL])
    results = [Message("tool", content, call_id=SAMPLE_CALL.id) for content in (first, last)]
    return [Message("user", ANSWER), step, results[0], step, results[1]]


def _gains_signs(prompts: list[str], signs: Iterable[str]) -> bool:
    """Whether prompts with no item, one and two have ever more of some token or placeholder."""
    none, one, two = prompts
    if any(two.count(word) < 2 for word in PART_WORDS):
        return False
    return any(none.count(sign) < one.count(sign) < two.count(sign) for sign in signs if sign in two)


def _between_words(prompt: str) -> str:
    return prompt.rpartition(PART_WORDS[0])[2].partition(PART_WORDS[1])[0]
