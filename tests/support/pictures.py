"""Images for tests, and the parts in which each protocol sends one."""

import base64
import io

from PIL import Image, ImageDraw, ImageFont


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def plain(shade, size=(32, 24)):
    """A PNG of one grey, by which a test can tell it in the engine's tensors."""
    return saved(Image.new("RGB", size, (shade,) * 3))


def written(word, size=(512, 256)):
    image = Image.new("RGB", size, "white")
    middle = (size[0] / 2, size[1] / 2)
    ImageDraw.Draw(image).text(middle, word, "black", ImageFont.load_default(size[0] // 6), anchor="mm")
    return saved(image)


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def url_of(image):
    return data_url(image) if isinstance(image, bytes) else image


def text(words):
    return {"type": "text", "text": words}


def user(*content):
    return {"role": "user", "content": list(content)}


def chat_image(image):
    """`image` is a file's bytes or a URL, here and below."""
    return {"type": "image_url", "image_url": {"url": url_of(image)}}


def responses_image(image):
    return {"type": "input_image", "image_url": url_of(image), "detail": "auto"}


def messages_image(image):
    if isinstance(image, str):
        return {"type": "image", "source": {"type": "url", "url": image}}
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(image).decode()}
    return {"type": "image", "source": source}
