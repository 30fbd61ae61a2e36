"""Images as cameras, scanners and browsers save them."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from vllm.multimodal.image import convert_image_mode

from app.media.decoders import MAX_ASPECT_RATIO, MAX_JPEG_SCANS, decode_image
from app.media.media_items import MediaError
from tests.media.support import jpeg_with_scans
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
    image = decode_image(VARIANTS[name], 10**4)
    assert image.size == PICTURE.size
    assert np.abs(np.asarray(image, int) - np.asarray(PICTURE, int)).mean() < 3
    assert image.getexif().get(0x0112, 1) == 1, "vLLM would turn it again"


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "L+key", "P+key", "RGB+key"])
def test_the_pixels_are_those_that_vllm_would_make(mode):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 4, (24, 32, 4), np.uint8) * 85)
    mode, _, has_key = mode.partition("+")
    noise = noise.convert(mode)
    data = saved(noise, **({"transparency": noise.getpixel((0, 0))} if has_key else {}))
    expected = convert_image_mode(ImageOps.exif_transpose(Image.open(io.BytesIO(data))), "RGB", (1, 2, 3))
    assert decode_image(data, 10**4, (1, 2, 3)).tobytes() == expected.tobytes()


@pytest.mark.parametrize("size", [(1, 1), (1080, 30_000), (2, 2 * MAX_ASPECT_RATIO), (MAX_ASPECT_RATIO, 1)])
def test_long_screenshots_are_taken(size):
    assert decode_image(saved(Image.new("1", size)), 2**26).size == size


def test_only_the_pictures_own_scans_count():
    markers = b"\xff\xda\0\2" * 200
    data = jpeg_with_scans(MAX_JPEG_SCANS, 8)
    comment = b"\xff\xfe" + struct.pack(">H", len(markers) + 2) + markers
    assert decode_image(data[:2] + comment + data[2:] + markers, 10**4).size == (8, 8)


def declaring(width, height):
    """A PNG whose header has this size, and whose pixels can't be decoded."""
    header = b"IHDR" + struct.pack(">II", width, height) + VARIANTS["png"][24:29]
    return VARIANTS["png"][:12] + header + struct.pack(">I", zlib.crc32(header)) + VARIANTS["png"][33:60]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a PNG"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a PNG"),
        (saved(PICTURE, "TIFF"), "not a PNG"),
        (VARIANTS["png"][:60], "cut short"),
        (declaring(101, 100), "101 by 100 pixels.*--max-image-pixels"),
        (declaring(10**5, 10**5), "--max-image-pixels"),
        (declaring(1, 201), "1 by 201 pixels.*200 times"),
        (declaring(5000, 2), "5000 by 2 pixels.*200 times"),
        (jpeg_with_scans(MAX_JPEG_SCANS + 1, 8), "more than 100 scans"),
    ],
    ids=range(9),
)
def test_a_refusal_names_the_cause(data, message):
    with pytest.raises(MediaError, match=message):
        decode_image(data, 10**4)


@pytest.mark.filterwarnings("ignore")
def test_any_damage_gives_an_image_or_a_refusal():
    chance, outcomes = random.Random(0), set()
    for data in list(VARIANTS.values()) * 25:
        damaged = bytearray(data)
        for _ in range(3):
            damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        try:
            outcomes.add(decode_image(bytes(damaged), 10**4).mode)
        except MediaError:
            outcomes.add("refused")
    assert outcomes == {"RGB", "refused"}
