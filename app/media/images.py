"""Decode an image as a browser would show it."""

from contextlib import suppress
from io import BytesIO

from PIL import Image, ImageOps, UnidentifiedImageError

from app.media.items import MediaError, too_large

# Pillow has dozens of other decoders, and some of them start programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def decode_image(data: bytes, max_pixels: int) -> Image.Image:
    """Upright, with 8 bits to a channel, and with any transparency. Of an animation, the first frame."""
    try:
        image: Image.Image = Image.open(BytesIO(data), formats=_FORMATS)
        if image.width * image.height > max_pixels:  # So far only the header has been read.
            size = f"{image.width} by {image.height} pixels"
            raise too_large(f"has {size}, and the limit is {max_pixels} in all (--max-image-pixels).")
        image.load()
    except UnidentifiedImageError:
        raise MediaError("is not a PNG, JPEG, WebP or GIF image.") from None
    except Image.DecompressionBombError:
        raise too_large("has more pixels than --max-image-pixels can allow.") from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise MediaError("is an image that is damaged or cut short.") from None

    # Damaged metadata raise all kinds of errors, and viewers show the picture all the same.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "I;16":
        # Pillow would clip these values to 255, which makes nearly all of them white.
        image = image.point(lambda value: value / 257).convert("L")
        image.info.pop("transparency", None)
    return image
