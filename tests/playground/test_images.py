"""Images in the composer and in the chat. The model's card and its replies are mocked."""

import base64
import io
import json

import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect

from tests.playground.driver import CHAT, MODELS, PHONE, card
from tests.support.binaries import run
from tests.support.client import KEYS

slow = pytest.mark.slow
HAND_OVER = """(target, [event, files, texts]) => {
  const data = new DataTransfer();
  for (const { name, mimeType: type, bytes } of files) {
    data.items.add(new File([Uint8Array.from(bytes)], name, { type }));
  }
  for (const [type, text] of Object.entries(texts)) data.setData(type, text);
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  return !target.dispatchEvent(new (event === "paste" ? ClipboardEvent : DragEvent)(event, options));
}"""


def picture(name, size=(40, 30)):
    kind, data = name.rpartition(".")[2], io.BytesIO()
    Image.linear_gradient("L").resize(size).save(data, kind)
    return {"name": name, "mimeType": f"image/{kind}", "buffer": data.getvalue()}


def part(file):
    url = f"data:{file['mimeType']};base64,{base64.b64encode(file['buffer']).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def pick(playground, *files):
    with playground.page.expect_file_chooser() as chooser:
        playground.button("Image").click()
    chooser.value.set_files(files)


def hand_over(playground, event, *files, texts=None):
    """Pastes or drops. True if the page kept the browser from its own handling."""
    plain = [file | {"buffer": None, "bytes": list(file["buffer"])} for file in files]
    return playground.message.evaluate(HAND_OVER, [event, plain, texts or {}])


def thumbnails(playground):
    return playground.field("Attached images").locator("img")


def test_images_come_by_button_paste_and_drop_and_stay_in_the_history(seeing):
    files = [picture(name) for name in ("a.png", "<b>.jpeg", "c.webp", "d.gif")]
    pick(seeing, *files[:2])
    expect(thumbnails(seeing)).to_have_count(2)
    assert hand_over(seeing, "paste", files[2])
    assert hand_over(seeing, "drop", files[3])
    seeing.button("Remove <b>.jpeg").click()
    del files[1]

    asked = {"role": "user", "content": [*map(part, files), {"type": "text", "text": "Which colour?"}]}
    assert seeing.send("Which colour?")["messages"] == [asked]
    expect(thumbnails(seeing)).to_have_count(0)
    shown = seeing.turns.locator(".message img").all()
    assert [image.evaluate("image => image.decode().then(() => image.width)") for image in shown] == [40] * 3
    assert seeing.send("Sure?")["messages"][::2] == [asked, {"role": "user", "content": "Sure?"}]


@slow
def test_an_image_needs_no_text_and_a_refusal_gives_it_back(seeing):
    file = picture("a.png")
    seeing.page.route(CHAT, lambda route: route.fulfill(status=400, json={"error": {"message": "No."}}))
    hand_over(seeing, "paste", file)
    assert seeing.request_of(lambda: seeing.start(""))["messages"][0]["content"] == [part(file)]
    expect(seeing.problem).to_have_text("No.")
    expect(thumbnails(seeing)).to_have_count(1)
    expect(seeing.turns).to_have_count(0)


@slow
def test_a_file_that_is_no_usable_image_is_named_and_the_others_are_kept(seeing, tmp_path):
    image = picture("good.png")["buffer"]
    files = {
        "notes.pdf": image,
        "broken.png": b"no image",
        "huge.png": bytes(20 * 2**20 + 1),
        "good.png": image,
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    pick(seeing, *(tmp_path / name for name in files))
    for complaint in ("notes.pdf: Give a PNG", "broken.png: It can't be read", "huge.png: The page takes"):
        expect(seeing.problem).to_contain_text(complaint)
    expect(thumbnails(seeing)).to_have_attribute("alt", "good.png")


@slow
def test_text_is_pasted_as_text_even_beside_its_picture(seeing):
    assert not hand_over(seeing, "paste", texts={"text/plain": "words"})
    assert not hand_over(seeing, "paste", picture("a.png"), texts={"text/plain": "1", "text/html": "<td>1"})


@slow
def test_a_model_that_cannot_see_takes_no_image(blank, hermes):
    blank.list_models([card(hermes.model)]).open(hermes.url).wait_ready()
    expect(blank.button("Image")).to_be_hidden()
    assert hand_over(blank, "drop", picture("a.png"))
    expect(blank.problem).to_have_text("This model takes no images.")
    expect(thumbnails(blank)).to_have_count(0)


@slow
def test_curl_shows_an_image_in_short_and_copies_and_saves_it_whole(seeing):
    file = picture("a.gif", (900, 900))
    seeing.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    hand_over(seeing, "paste", file)
    seeing.button("Copy as curl").click()
    expect(seeing.page.locator("#viewer-note")).to_contain_text("Copied.")
    assert len(seeing.page.locator("#viewer-text").text_content()) < 1000 < len(file["buffer"])
    command = seeing.page.evaluate("navigator.clipboard.readText()")
    assert json.loads(run("sh", input=f"curl() {{ cat; }}\n{command}"))["messages"][0]["content"] == [
        part(file)
    ]

    with seeing.page.expect_download() as download:
        seeing.button("Save").click()
    assert download.value.path().read_text() == command

    # Without TLS a page has no such method, and the user presses the keys.
    seeing.page.evaluate(
        "navigator.clipboard.writeText('').then(() => { navigator.clipboard.writeText = null; })"
    )
    seeing.button("Copy").click()
    expect(seeing.page.locator("#viewer-note")).to_contain_text("Press Ctrl+C")
    seeing.page.keyboard.press("ControlOrMeta+c")
    assert seeing.page.evaluate("navigator.clipboard.readText()") == command


@slow
def test_the_prompt_counts_the_tokens_of_an_image(seeing):
    file, counted = picture("a.png"), {"tokens": [], "count": 900, "max_model_len": 4096}
    seeing.page.route("**/tokenize", lambda route: route.fulfill(json=counted))
    seeing.page.route("**/detokenize", lambda route: route.fulfill(json={"prompt": f"<s>{'<|pad|>' * 898}?"}))
    hand_over(seeing, "paste", file)
    with seeing.page.expect_request("**/tokenize") as sent:
        assert seeing.view(seeing.button("Preview prompt")) == "<s><|pad|>×898?"
    assert sent.value.post_data_json["messages"][0]["content"] == [part(file)]


@slow
def test_many_wide_images_fit_a_phone(seeing):
    seeing.page.set_viewport_size(PHONE)
    pick(seeing, *(picture(f"{number}.png", (2000, 300)) for number in range(8)))
    expect(thumbnails(seeing)).to_have_count(8)
    assert seeing.overflow() == 0
    seeing.send("Look")
    assert seeing.overflow() == 0


@slow
def test_an_image_too_large_for_the_server_gets_its_refusal(blank, keyed, tmp_path):
    (tmp_path / "large.png").write_bytes(picture("a.png")["buffer"] + bytes(8 * 2**20))
    blank.list_models([card(keyed.model, input_modalities=["text", "image"])]).open(keyed.url).wait_ready()
    blank.page.evaluate("key => sessionStorage.setItem('prefrontal-key /', key)", KEYS["ada"])
    pick(blank, tmp_path / "large.png")
    expect(thumbnails(blank)).to_have_count(1)
    assert len(blank.view(blank.button("Copy as curl"))) < 1000
    blank.start("Look")
    expect(blank.problem).not_to_be_empty()
    assert "exceeds 1 MiB. Remove or shrink an image: large.png (8 MiB)." in blank.problem.text_content()
    expect(thumbnails(blank)).to_have_count(1)


@slow
def test_a_request_that_is_too_large_names_its_new_images_and_its_earlier_ones(seeing):
    hand_over(seeing, "paste", picture("first.png"))
    seeing.send("Look")
    seeing.page.route(CHAT, lambda route: route.fulfill(status=413, body="A proxy's page"))
    hand_over(seeing, "paste", picture("second.png"))
    seeing.start("And this")
    advice = "Remove or shrink an image: second.png (1 KiB). A new chat would leave out first.png (1 KiB)."
    expect(seeing.problem).to_contain_text(advice)


@slow
def test_an_image_that_comes_before_the_key_is_kept(blank, keyed):
    dialog = blank.open(keyed.url).page.get_by_role("dialog")
    expect(dialog).to_be_visible()
    assert hand_over(blank, "drop", picture("a.png"))
    expect(thumbnails(blank)).to_have_count(1)
    blank.list_models([card(keyed.model, input_modalities=["text", "image"])])
    dialog.locator("input").fill(KEYS["ada"])
    blank.button("Use key").click()
    expect(blank.wait_ready().problem).to_be_empty()
    assert blank.curl_body()["messages"][0]["content"][0]["type"] == "image_url"


@slow
def test_an_image_that_comes_while_a_text_model_loads_is_kept_and_named(blank, hermes):
    loading = {"error": {"message": "The model is loading. Try again.", "code": "model_loading"}}
    blank.page.route(MODELS, lambda route: route.fulfill(status=503, json=loading))
    expect(blank.open(hermes.url).status).to_have_text("The model is loading.")
    pick(blank, picture("a.png"))
    expect(thumbnails(blank)).to_have_count(1)
    blank.page.unroute(MODELS)
    expect(blank.problem).to_have_text("This model takes no images. Remove a.png.")
    blank.start("Look")
    expect(blank.problem).to_contain_text("a.png has the type")
    expect(thumbnails(blank)).to_have_count(1)


@slow
def test_black_on_a_transparent_image_stands_on_white_in_the_dark(seeing):
    drawing, data = Image.new("RGBA", (56, 56)), io.BytesIO()
    ImageDraw.Draw(drawing).rectangle((0, 0, 27, 55), "black")
    drawing.save(data, "png")

    def halves(image):
        shown = Image.open(io.BytesIO(image.screenshot())).convert("L")
        return shown.getpixel((14, 28)), shown.getpixel((42, 28))

    seeing.page.emulate_media(color_scheme="dark")
    hand_over(seeing, "paste", picture("a.png") | {"buffer": data.getvalue()})
    assert halves(thumbnails(seeing)) == (0, 255)
    seeing.send("Read")
    assert halves(seeing.turns.locator("img")) == (0, 255)
