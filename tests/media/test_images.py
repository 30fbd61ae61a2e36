"""Images as cameras, scanners and browsers save them."""

import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from vllm.multimodal.image import convert_image_mode

from app.media.images import decode_image
from app.media.items import MediaError
from tests.support.pictures import saved

# White, with a dark corner that shows which way up it is.
PICTURE = Image.new("RGB", (48, 32), "white")
PICTURE.paste((102, 102, 102), (0, 0, 16, 16))
OTHER = Image.new("RGB", PICTURE.size, "red")


def turned(format, orientation, turn):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(PICTURE.transpose(turn), format, exif=exif)


def cut_out(mode):
    """The white is transparent, with black beneath it."""
    image = Image.new("RGBA", PICTURE.size, (0, 0, 0, 0))
    image.paste((102, 102, 102, 255), (0, 0, 16, 16))
    return image.convert(mode)


VARIANTS = {
    "png": saved(PICTURE),
    "progressive jpeg": saved(PICTURE, "JPEG", progressive=True),
    "cmyk jpeg": saved(PICTURE.convert("CMYK"), "JPEG"),
    "grey jpeg": saved(PICTURE.convert("L"), "JPEG"),
    "a phone's jpeg with a second picture": saved(PICTURE, "MPO", save_all=True, append_images=[OTHER]),
    "a motion photo's trailing video": saved(PICTURE, "JPEG") + b"\0\0\0\x18ftypmp42" * 9,
    "damaged exif": saved(PICTURE, "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xff"),
    "jpeg taken upright": turned("JPEG", 6, Image.Transpose.ROTATE_90),
    "jpeg taken upside down": turned("JPEG", 3, Image.Transpose.ROTATE_180),
    "mirrored png": turned("PNG", 2, Image.Transpose.FLIP_LEFT_RIGHT),
    "turned webp": turned("WEBP", 8, Image.Transpose.ROTATE_270),
    "16-bit grey png": saved(Image.fromarray(np.asarray(PICTURE.convert("L"), np.uint16) * 257)),
    "palette png": saved(PICTURE.convert("P")),
    "transparent png": saved(cut_out("RGBA")),
    "transparent grey png": saved(cut_out("LA")),
    "transparent palette png": saved(cut_out("P")),
    "transparent webp": saved(cut_out("RGBA"), "WEBP", lossless=True),
    "transparent gif": saved(cut_out("RGBA"), "GIF"),
    "animated gif": saved(PICTURE, "GIF", save_all=True, append_images=[OTHER]),
    "animated webp": saved(PICTURE, "WEBP", save_all=True, append_images=[OTHER]),
    "animated png": saved(PICTURE, "PNG", save_all=True, append_images=[OTHER]),
}


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_is_the_same_picture(name):
    image = convert_image_mode(decode_image(VARIANTS[name], 10**4), "RGB")
    assert image.size == PICTURE.size
    assert np.abs(np.asarray(image, int) - np.asarray(PICTURE, int)).mean() < 3
    assert image.getexif().get(0x0112, 1) == 1, "vLLM would turn it again"


def declaring(width, height):
    """A PNG whose header has this size, and whose pixels can't be decoded."""
    header = b"IHDR" + struct.pack(">II", width, height) + VARIANTS["png"][24:29]
    return VARIANTS["png"][:12] + header + struct.pack(">I", zlib.crc32(header)) + VARIANTS["png"][33:60]


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "not a PNG"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a PNG"),
        (saved(PICTURE, "TIFF"), "not a PNG"),
        (VARIANTS["png"][:60], "cut short"),
        (declaring(101, 100), "101 by 100 pixels.*--max-image-pixels"),
        (declaring(10**5, 10**5), "--max-image-pixels"),
    ],
    ids=range(6),
)
def test_a_refusal_names_the_cause(data, complaint):
    with pytest.raises(MediaError, match=complaint):
        decode_image(data, 10**4)


@pytest.mark.filterwarnings("ignore")
def test_any_damage_gives_an_image_or_a_refusal():
    chance, outcomes = random.Random(0), set()
    for data in list(VARIANTS.values()) * 25:
        damaged = bytearray(data)
        for _ in range(3):
            damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        try:
            outcomes.add(convert_image_mode(decode_image(bytes(damaged), 10**4), "RGB").mode)
        except MediaError:
            outcomes.add("refused")
    assert outcomes == {"RGB", "refused"}
