"""The media of a prompt of token ids: `features` for those that are in place, and `content_parts`."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, StrictBool, StrictInt

from app.api import limits
from app.api.fields.media_parts import modality_of, source_of
from app.api.fields.request_body import RequestObject
from app.errors import ApiError
from app.json_types import JsonObject
from app.media.media_items import GivenMedia, MediaError, PlacedMedia
from app.prompt import MediaPart

_Member = TypeVar("_Member")
# The last is Kimi K2.5's name for an image.
_Modality = Literal["image", "audio", "video", "vision_chunk"]
_ByModality = Annotated[
    dict[_Modality, Annotated[list[_Member], limits.max_items(limits.MAX_PARTS)]], limits.max_items(4)
]


class Placeholder(RequestObject):
    """The range of an item's tokens in a prompt."""

    offset: StrictInt = Field(ge=0)
    length: StrictInt = Field(gt=0)
    is_embed: list[StrictBool] | None = Field(None, max_length=limits.MAX_PROMPT_IDS, fail_fast=True)


class Features(RequestObject):
    """The media whose tokens a prompt has. Each field has a list for each modality, in the prompt's order."""

    mm_hashes: _ByModality[Annotated[str, Field(max_length=1024)]]
    mm_placeholders: _ByModality[Placeholder]
    mm_sources: _ByModality[str | None] | None = Field(None, description="The URL of each item.")
    kwargs_data: _ByModality[str | None] | None = Field(None, description="The tensors of each item.")
    mm_metadata: _ByModality[str | None] | None = None
    kwargs_refs: _ByModality[Any] | None = Field(None, description="Not supported.")

    def items(self, prompt_length: int) -> list[GivenMedia]:
        """The items in the order of their ranges. Raises a 400 unless those lie apart, inside the prompt."""
        if any(reference for references in (self.kwargs_refs or {}).values() for reference in references):
            message = "features.kwargs_refs is not supported. Use kwargs_data or content_parts."
            raise ApiError(message, param="features.kwargs_refs")
        columns = [
            self._column(name) for name in ("mm_placeholders", "mm_sources", "kwargs_data", "mm_metadata")
        ]
        items = []
        for modality, hashes in self.mm_hashes.items():
            rows = zip(hashes, *(column[modality] for column in columns), strict=True)
            for index, (name, place, source, data, metadata) in enumerate(rows):
                tensors = () if data is None else (data, metadata) if metadata else (data,)
                items.append(
                    GivenMedia(
                        modality,
                        index,
                        name,
                        place.offset,
                        place.length,
                        place.is_embed,
                        source or "",
                        tensors,
                    )
                )
        items.sort(key=lambda item: item.offset)
        for before, item in pairwise(items):
            if item.offset < before.end:
                raise item.refusal(MediaError(f"has a range at {item.offset} that overlaps another."))
        if items and items[-1].end > prompt_length:
            message = f"has a range that ends at {items[-1].end}, and token_ids has {prompt_length}."
            raise items[-1].refusal(MediaError(message))
        return items

    def _column(self, name: str) -> dict[_Modality, list[Any]]:
        """A field's lists, which are as long as those of `mm_hashes`. One that is left out is all nulls."""
        lengths = {modality: len(hashes) for modality, hashes in self.mm_hashes.items()}
        column = getattr(self, name)
        if column is None:
            return {modality: [None] * length for modality, length in lengths.items()}
        if {modality: len(members) for modality, members in column.items()} != lengths:
            message = f"features.{name} must have one member for each of features.mm_hashes."
            raise ApiError(message, param=f"features.{name}")
        return column


class ContentPart(RequestObject, extra="allow"):
    """A file for the next placeholder in the prompt. Its URL may also stand where chat has it."""

    type: Literal["image_url", "audio_url", "video_url", "input_audio"]
    url: str | None = None

    def part(self, index: int) -> MediaPart:
        param, modality = f"content_parts[{index}]", modality_of(self.type)
        source = self.url or source_of(self.model_extra or {})
        if not source:
            raise ApiError(f"{param} has no URL and no data.", param=param)
        assert modality
        return MediaPart("", modality, source, self.type, param)


def hashes_and_ranges(media: Sequence[PlacedMedia]) -> JsonObject:
    """The least of `features` by which a later request can name these items."""
    return {
        "mm_hashes": by_modality(media, [item.hash for item in media]),
        "mm_placeholders": by_modality(
            media, [{"offset": item.offset, "length": item.length} for item in media]
        ),
    }


def by_modality(media: Sequence[PlacedMedia], values: Sequence[Any]) -> JsonObject:
    """A field of `features`, from its value for each item."""
    lists = defaultdict(list)
    for item, value in zip(media, values, strict=True):
        lists[item.modality].append(value)
    return lists
