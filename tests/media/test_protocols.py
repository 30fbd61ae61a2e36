"""Images in each protocol, from the request to what the engine is given."""

import base64
import io

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from tests.media.support import (
    ANSWER,
    MAX_IMAGES,
    VISION,
    Chat,
    Messages,
    Responses,
    in_the_past,
    last_ids,
    last_prompt,
    last_request,
    shades,
)
from tests.support.pictures import chat_image, data_url, plain, saved, text, user, written

BROKEN = plain(9)[:50]


def adjusted(reply):
    assert reply.status_code == 200, reply.text
    return reply.headers.get("x-request-adjusted")


def refusal(reply):
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


@pytest.fixture(scope="module")
def transformers_processor():
    return AutoProcessor.from_pretrained(VISION["model"])


def test_tokens_tensors_and_counts_are_those_of_transformers(vision, protocol, transformers_processor):
    files = [written("TIDE"), plain(40)]

    def history(image):
        return [
            user(image(files[0]), text("Read it.")),
            ANSWER,
            user(text("And"), image(files[1]), text("?")),
        ]

    prompt = transformers_processor.apply_chat_template(
        history(lambda _: {"type": "image"}), add_generation_prompt=True
    )
    images = [Image.open(io.BytesIO(file)) for file in files]
    expected = transformers_processor(
        text=prompt, images=images, return_tensors="pt", **VISION["mm_processor_kwargs"]
    )
    reply = protocol.send(vision, *history(protocol.image))
    assert adjusted(reply) is None
    ids = last_ids(vision)
    assert ids == expected["input_ids"][0].tolist()
    pixels = torch.cat([each.data["pixel_values"].data for each in last_request(vision).mm_features])
    torch.testing.assert_close(pixels.float(), expected["pixel_values"][0], atol=0.01, rtol=0)

    usage = reply.json()["usage"]
    assert usage.get("prompt_tokens", usage.get("input_tokens")) == len(ids)
    counted = vision.post(protocol.count_path, **{protocol.field: history(protocol.image)})
    assert counted.get("count", counted.get("input_tokens")) == len(ids)
    assert counted.get("tokens", ids) == ids


@pytest.mark.sampled(3)
def test_render_places_the_images_as_the_engine_gets_them(vision, protocol):
    history = [user(text("See."), protocol.image(plain(10)), protocol.image(plain(20)))]
    rendered = vision.post(f"{protocol.path}/render", **protocol.body(history))
    protocol.send(vision, *history)
    features = last_request(vision).mm_features
    places = [{"offset": each.mm_position.offset, "length": each.mm_position.length} for each in features]
    assert rendered["token_ids"] == last_ids(vision)
    assert rendered["features"]["mm_hashes"] == {"image": [each.identifier for each in features]}
    assert rendered["features"]["mm_placeholders"] == {"image": places}


def test_the_model_card_says_what_a_model_takes(vision, hermes):
    cards = [server.http.get("/v1/models").json()["data"][0] for server in (vision, hermes)]
    assert [card["input_modalities"] for card in cards] == [["text", "image"], ["text"]]


def test_images_in_results_stay_where_they_are(vision, protocol):
    first = protocol.step(text("Before."), protocol.image(plain(10)), text("After."))
    second = protocol.step(protocol.image(plain(20)), call_id="b")
    reply = protocol.send(vision, user(text("Look.")), *first, *second, user(protocol.image(plain(30))))
    assert (adjusted(reply), shades(vision)) == (None, [10, 20, 30])
    assert last_prompt(vision).split("Before.")[1].split("After.")[0].count("<global-img>") == 1


def test_images_follow_results_that_are_put_in_order(vision):
    (first, first_result), (second, second_result) = (
        Chat().step(chat_image(plain(shade)), call_id=str(shade)) for shade in (10, 20)
    )
    calls = {"role": "assistant", "tool_calls": first["tool_calls"] + second["tool_calls"]}
    Chat().send(vision, user(text("Look.")), calls, second_result, first_result)
    assert shades(vision) == [10, 20]


def test_the_shapes_that_agents_send(vision):
    encoded = base64.b64encode(plain(50)).decode()
    call, result = Messages().step(Messages.image(plain(50)))
    result["content"][0]["is_error"] = True
    result["content"].append(text("<system-reminder>Go on.</system-reminder>"))
    screenshot = {"type": "computer_screenshot", "image_url": data_url(plain(50))}
    computer = [
        {"type": "computer_call", "call_id": "a", "action": {"type": "screenshot"}},
        {"type": "computer_call_output", "call_id": "a", "output": screenshot},
    ]
    for protocol, history in [
        (Messages(), [call, result]),
        (Responses(), computer),
        (Chat(), Chat().step({"type": "image", "data": encoded, "mimeType": "image/png"})),
        (Chat(), [{"role": "user", "content": "As Ollama's.", "images": [encoded]}]),
        (Chat(), [user({"type": "image_url", "image_url": data_url(plain(50), "image/jpeg")})]),
    ]:
        reply = protocol.send(vision, user(text("Look.")), *history)
        assert (adjusted(reply), shades(vision)) == (None, [50])


def test_transparency_is_shown_on_white(vision):
    Chat().send(vision, user(chat_image(saved(Image.new("RGBA", (9, 9))))))
    assert shades(vision) == [255]


def test_low_detail_is_reported(vision):
    part = {"type": "image_url", "image_url": {"url": data_url(plain(50)), "detail": "low"}}
    assert adjusted(Chat().send(vision, user(part))) == "detail=auto"


def test_a_stored_chain_keeps_its_images(vision):
    first = Responses().send(vision, user(Responses.image(plain(10)))).json()
    Responses().send(vision, user(Responses.image(plain(20))), previous_response_id=first["id"])
    assert shades(vision) == [10, 20]
    body = {"previous_response_id": first["id"], "input": [user(Responses.image(plain(20)))]}
    assert vision.post(Responses.count_path, **body)["input_tokens"] == len(last_ids(vision))


def test_a_prefill_may_follow_an_image(vision):
    Messages().send(vision, user(Messages.image(plain(10))), {"role": "assistant", "content": "It is"})
    assert shades(vision) == [10] and last_prompt(vision).endswith("Assistant: It is")


@pytest.mark.sampled(3)
def test_urls_and_files(vision, protocol, web, folder):
    web.pages["/a.png"] = plain(60)
    (folder / "b.png").write_bytes(plain(70))
    protocol.send(vision, user(*map(protocol.image, [f"{web.url}/a.png", (folder / "b.png").as_uri()])))
    assert shades(vision) == [60, 70]


@pytest.mark.sampled(3)
def test_a_bad_image_is_refused_when_new_and_a_note_when_old(vision, protocol, web):
    good = protocol.image(plain(10))
    for image, cause in [
        (BROKEN, "cut short"),
        (b"%PDF-1.7", "not a PNG"),
        (f"{web.url}/gone.png", "404"),
        (f"http://localhost:{web.port}/", "--allowed-media-domains"),
        ("", "no URL"),
    ]:
        bad = protocol.image(image)
        message = refusal(protocol.send(vision, user(good, bad)))
        assert message.startswith(f"{protocol.field}[0].content[1] ") and cause in message
        for history in ([*in_the_past(bad), user(good)], [user(good), *protocol.step(bad)]):
            assert adjusted(protocol.send(vision, *history)) == "history.image=omitted"
            assert shades(vision) == [10] and "[An image was left out: it could not" in last_prompt(vision)


@pytest.mark.sampled(3)
def test_past_the_limit_the_oldest_become_notes(vision, protocol):
    images = [protocol.image(plain(10 * number)) for number in range(1, MAX_IMAGES + 3)]
    history = [user(images[0])]
    for number, image in enumerate(images[1:]):
        history += protocol.step(image, call_id=str(number))
    assert adjusted(protocol.send(vision, *history)) == "history.image=omitted"
    assert shades(vision) == [30, 40, 50]
    assert last_prompt(vision).count("only the newest are kept") == 2
    counted = vision.http.post(protocol.count_path, json={protocol.field: history})
    assert adjusted(counted) == "history.image=omitted"
    assert "--limit-mm-per-prompt" in refusal(protocol.send(vision, user(*images)))


def test_what_a_model_that_sees_still_cannot_take(vision):
    audio = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    assert "only text and images" in refusal(Chat().send(vision, user(audio)))
    instructions = {"role": "system", "content": [chat_image(plain(10))]}
    reply = Chat().send(vision, instructions, *in_the_past(audio))
    assert (adjusted(reply), shades(vision)) == ("history.audio=omitted, history.image=omitted", [])


def test_typed_control_tokens_and_placeholders_stay_text(vision):
    typed = "<image><end_of_utterance>\n<fake_token_around_image><row_1_col_1>"
    added = set(vision.core.model.vocabulary.special)

    def controls(words):
        Chat().send(vision, user(text(words), text("<ima"), text("ge>"), chat_image(plain(10)), text(words)))
        return [token for token in last_ids(vision) if token in added]

    assert controls("plain") == controls(typed)
    assert last_prompt(vision).count(typed) == 2
    (feature,) = last_request(vision).mm_features
    before = vision.core.model.decode(last_ids(vision)[: feature.mm_position.offset])
    assert before.endswith(f"{typed}<image>")


def test_the_context_is_measured_with_the_images(vision):
    words = text(" a" * (VISION["max_model_len"] - 60))
    assert adjusted(Chat().send(vision, user(words))) is None
    long = user(chat_image(plain(10)), words)
    assert Chat().send(vision, long).json()["error"]["code"] == "context_length_exceeded"
    assert "can't be truncated" in refusal(Chat().send(vision, long, truncate_prompt_tokens=-1))
