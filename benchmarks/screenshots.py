"""What an agent that works a screen sends: a history that holds ten screenshots."""

import random
from functools import lru_cache

from PIL import Image, ImageDraw, ImageFont

from tests.support.pictures import chat_image, data_url, saved, text, user

_SCREENSHOT_COUNT, _SCREEN_SIZE = 10, (1280, 720)
_SCREEN_WORDS = (
    "File",
    "Edit",
    "harbour",
    "pilot",
    "tide",
    "table",
    "radio",
    "Save",
    "12:45",
    "shape.width",
    "=",
)


def screenshot_messages(conversation, turns, script):
    """The first turns have a screenshot each, and the later ones only text."""
    history = []
    for turn in range(turns):
        parts = [text(f"Conversation {conversation}, step {turn}. What now?")]
        if turn < _SCREENSHOT_COUNT:
            parts.insert(0, chat_image(_screenshot(f"{conversation} {turn}")))
        history += [user(*parts), {"role": "assistant", "content": "I will press the next button."}]
    return [*history, {"role": "user", "content": script}]


@lru_cache(_SCREENSHOT_COUNT)
def _screenshot(name):
    """The data URL of a PNG of about 200 KB: a window of text, beside a small photograph."""
    chance = random.Random(name)
    image = Image.new("RGB", _SCREEN_SIZE, "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(14)
    for top in range(10, _SCREEN_SIZE[1], 24):
        draw.text((220, top), " ".join(chance.choices(_SCREEN_WORDS, k=20)), "black", font)
    image.paste(Image.frombytes("RGB", (160, 160), chance.randbytes(160 * 160 * 3)), (20, 20))
    return data_url(saved(image))
