"""Images reach the model: they take room in the prompt, and their pixels decide what it writes."""

from base64 import b64encode
from io import BytesIO
from typing import Any

from PIL import Image

from app.check.findings import Fault, PoorAnswer, Skipped, quoted
from app.check.replies import SeenReply
from app.check.rounding import EVERY_TOKEN
from app.check.subject import Subject

_COLOUR_QUESTION = "What color is this image? Answer in one word."
_COLOURS = ("red", "blue")


async def images(subject: Subject) -> str:
    if "image" not in subject.card.input_modalities:
        raise Skipped("The model takes no images.")
    blind = await subject.ask(_COLOUR_QUESTION, 1)
    red, blue = [await subject.ask(_showing(colour), 12, **EVERY_TOKEN) for colour in _COLOURS]
    added = red.usage.prompt_tokens - blind.usage.prompt_tokens
    if added <= 0:
        raise Fault("An image adds no token to the prompt.", red.request, blind.request)
    if _are_alike(red, blue):
        message = (
            "A red and a blue image give the same tokens and logprobs, so the model doesn't get each one."
        )
        raise Fault(message, red.request, blue.request)
    for colour, reply in zip(_COLOURS, (red, blue), strict=True):
        if colour not in reply.choice.answer.lower():
            raise PoorAnswer(
                f"The images reach the model, but it calls a {colour} one {quoted(reply.choice.answer)}."
            )
    return f"The model tells a red image from a blue one, at {added} tokens each."


def _showing(colour: str) -> list[dict[str, Any]]:
    png = BytesIO()
    Image.new("RGB", (112, 112), colour).save(png, "PNG", optimize=True)
    image = {"url": f"data:image/png;base64,{b64encode(png.getvalue()).decode()}"}
    parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": _COLOUR_QUESTION}]
    return [{"role": "user", "content": parts}]


def _are_alike(first: SeenReply, second: SeenReply) -> bool:
    """The bounds allow for rounding. Even if a model writes the same, another picture moves its logprobs."""
    for one, other in zip(first.choice.tokens, second.choice.tokens, strict=False):
        if not one.is_same(other) or abs(one.logprob - other.logprob) > 0.01:
            return False
        alternatives = zip(one.top_logprobs, other.top_logprobs, strict=False)
        if any(abs(own.logprob - theirs.logprob) > 0.25 for own, theirs in alternatives):
            return False
    return True
