"""A media item at each stage of its way, and the failure that can end that way."""

from dataclasses import dataclass, field
from typing import Any, Literal

# `data` is encoded or encrypted bytes of no known kind. No model takes that, or a `file`.
Medium = Literal["image", "audio", "video", "file", "data"]
MODEL_MEDIA: tuple[Medium, ...] = ("image", "audio", "video")

_SUBJECTS: dict[Medium, str] = {
    "image": "An image",
    "audio": "Audio",
    "video": "A video",
    "file": "A file",
    "data": "Encoded data",
}


def note_for(medium: Medium, reason: str = "") -> str:
    """What the model reads in place of something that it doesn't get."""
    if reason:
        return f"[{_SUBJECTS[medium]} was left out: {reason}.]"
    return f"[{_SUBJECTS[medium]} was left out.]"


class MediaError(Exception):
    """An item can't be given to the model.

    `complaint` is for the client, and goes on from the item's place, as in "input[0] is not an image".
    `reason` is for the note. It is the same on every turn, so that the prompt is too.
    """

    def __init__(self, complaint: str, reason: str = "it could not be read") -> None:
        super().__init__(complaint)
        self.complaint = complaint
        self.reason = reason


def too_large(complaint: str) -> MediaError:
    return MediaError(complaint, "it is too large")


@dataclass(frozen=True, slots=True)
class MediaFile:
    """An item's bytes, as a client saved them."""

    medium: Medium
    data: bytes = field(repr=False)
    # Of the bytes and of all else that decides what becomes of them.
    digest: str


@dataclass(frozen=True, slots=True)
class ProcessedMedia:
    """What the model's processor has made of a file. It is shared between requests, and never changed."""

    digest: str
    # The positions that the encoder fills. A few tokens of markup come on top.
    tokens: int
    tensor_bytes: int
    # vLLM's tensors and its changes to a prompt. Only `app.engine` looks inside.
    result: Any = field(repr=False)


@dataclass(frozen=True, slots=True)
class PlacedMedia:
    """An item in one prompt, under the names that the engine and its KV events use."""

    modality: str
    hash: str
    offset: int
    length: int
    # vLLM's `MultiModalFeatureSpec`, with the tensors.
    feature: Any = field(repr=False)
