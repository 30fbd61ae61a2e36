"""Images in a prompt of token ids: by hash, by URL, as tensors, or for a placeholder."""

import base64
import pickle
from unittest import mock

import pytest
import torch
from msgspec import msgpack
from vllm.entrypoints.scale_out.token_in_token_out.mm_serde import (
    decode_mm_kwargs_item,
    encode_mm_kwargs_item,
)

from tests.media.support import MAX_IMAGES, Chat, last_ids, last_request, shades, with_settings
from tests.support.client import KEYS, Client
from tests.support.pictures import chat_image, data_url, plain, text, user
from tests.support.tokens import GENERATE, generated, ids_of

ONE = {"max_tokens": 1}


def render(server, *greys, **fields):
    messages = [user(text("See."), *(chat_image(plain(grey)) for grey in greys))]
    return server.post(f"{Chat.path}/render", messages=messages, max_tokens=1, **fields)


def with_features(body, **columns):
    """The body with these lists for its images. None takes a field away."""
    return body | {"features": body["features"] | {k: v and {"image": v} for k, v in columns.items()}}


def with_tensor(body, name, change):
    item = decode_mm_kwargs_item(body["features"]["kwargs_data"]["image"][0])
    item[name].data = change(item[name].data)
    return with_features(body, kwargs_data=[encode_mm_kwargs_item(item)])


def part(grey):
    return {"type": "image_url", "url": data_url(plain(grey))}


def places(server):
    positions = [each.mm_position for each in last_request(server).mm_features]
    return [(each.offset, each.length, each.get_num_embeds()) for each in positions]


def refusal(server, body):
    """The error, which must have kept the request from the engine."""
    received = len(server.core.stub.received)
    response = server.http.post(GENERATE, json=body)
    assert (response.status_code, len(server.core.stub.received)) == (400, received), response.text
    return response.json()["error"]


@pytest.fixture(scope="module")
def with_tensors(vision):
    return render(vision, 70, mm_payload="tensors")


@pytest.mark.parametrize("payload", [None, "none", "tensors"])
def test_a_rendered_request_runs_as_chat_does(vision, payload):
    Chat().send(vision, user(text("See."), chat_image(plain(10)), chat_image(plain(20))))
    expected = last_ids(vision), places(vision)
    body = render(vision, 10, 20, mm_payload=payload)
    reply = vision.post(GENERATE, **body, return_token_ids=True)
    assert (last_ids(vision), places(vision), shades(vision)) == (*expected, [10, 20])
    assert (reply["prompt_token_ids"], reply["mm_hashes"]) == (expected[0], body["features"]["mm_hashes"])


def test_a_front_end_that_lacks_an_image_makes_it_from_its_source(vision):
    body = render(vision, 30)
    with mock.patch.object(vision.core.model.media.library, "known", return_value=None):
        vision.post(GENERATE, **body)
        assert shades(vision) == [30]
        assert "doesn't know" in refusal(vision, with_features(body, mm_sources=None))["message"]


def test_a_range_may_be_only_the_run_of_image_tokens(vision):
    """As TRL gives it, in a prompt of its own."""
    image = ids_of(vision, "<image>")
    features = with_features(render(vision, 40), mm_placeholders=[{"offset": 2, "length": 64}])["features"]
    vision.post(GENERATE, token_ids=[5, 6, *image * 64, 7], features=features, sampling_params=ONE)
    assert (places(vision), shades(vision)) == ([(2, 64, 64)], [40])


def test_placeholders_are_expanded_after_the_images_that_are_in_place(vision):
    expected = render(vision, 10, 20)
    first, second = expected["features"]["mm_placeholders"]["image"]
    ids, image = expected["token_ids"], ids_of(vision, "<image>")
    turn = generated(
        vision, ids[: first["offset"]] + image, ONE, content_parts=[part(10)], return_token_ids=True
    )
    assert turn["prompt_token_ids"] == ids[: second["offset"]]

    known = {name: turn[name] for name in ("mm_hashes", "mm_placeholders")}
    prompt = turn["prompt_token_ids"] + image + ids[second["offset"] + second["length"] :]
    reply = generated(
        vision, prompt, ONE, features=known, content_parts=[chat_image(plain(20))], return_token_ids=True
    )
    assert (reply["prompt_token_ids"], shades(vision)) == (ids, [10, 20])
    assert {name: reply[name] for name in known} == {name: expected["features"][name] for name in known}
    assert [offset for offset, _, _ in places(vision)] == [first["offset"], second["offset"]]


def test_another_keys_hash_names_nothing(vision):
    body = with_features(render(vision, 50), mm_sources=None)
    response = Client(vision.url, KEYS["unnamed"]).http.post(GENERATE, json=body)
    assert (response.status_code, "doesn't know" in response.text) == (400, True)
    assert vision.http.post(GENERATE, json=body).status_code == 200


@pytest.mark.parametrize("key", ["ada", "unnamed"])
def test_tensors_never_take_the_hash_that_they_came_with(vision, with_tensors, key):
    client, white = Client(vision.url, KEYS[key]), with_tensor(with_tensors, "pixel_values", torch.ones_like)
    reply = client.post(GENERATE, **white, return_token_ids=True)
    assert shades(vision) == [255]
    assert reply["mm_hashes"] != with_tensors["features"]["mm_hashes"]
    by_hash = with_features(with_tensors, kwargs_data=None)
    vision.post(GENERATE, **by_hash)
    assert shades(vision) == [70]
    client.post(GENERATE, **with_features(by_hash, mm_hashes=reply["mm_hashes"]["image"]))
    assert shades(vision) == [255]


def test_tensors_of_an_unknown_image_get_the_models_dtype(vision, with_tensors):
    vision.post(GENERATE, **with_tensors)
    dtype = last_request(vision).mm_features[0].data["pixel_values"].data.dtype
    body = with_tensor(
        with_tensors, "pixel_values", lambda data: -torch.ones(data.shape, dtype=torch.float64)
    )
    vision.post(GENERATE, **with_features(body, mm_hashes=["mine"]))
    assert shades(vision) == [0]
    assert last_request(vision).mm_features[0].data["pixel_values"].data.dtype == dtype


@pytest.mark.parametrize("name", ["mine", None])
@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("pixel_values", lambda data: data[..., :-1].contiguous()),
        ("pixel_values", lambda data: data[0]),
        ("pixel_values", lambda data: data[:0]),
        ("pixel_values", lambda data: torch.cat([data, data])),
        ("pixel_values", lambda data: data.to(torch.int8)),
        ("pixel_values", lambda data: data * torch.nan),
        ("pixel_values", lambda data: data * 1e30),
        ("pixel_values", lambda data: [data]),
        ("pixel_values", lambda data: None),
        ("pixel_attention_mask", torch.zeros_like),
        ("num_patches", lambda data: data + 1),
    ],
)
@pytest.mark.sampled(3)
def test_tensors_that_the_processor_would_not_make_are_refused(vision, with_tensors, name, field, change):
    body = with_tensor(with_tensors, field, change)
    error = refusal(vision, with_features(body, mm_hashes=[name]) if name else body)
    assert (error["param"], "image[0]" in error["message"], field in error["message"]) == (
        "features",
        True,
        True,
    )


def packed(value):
    return base64.b64encode(msgpack.encode(value)).decode()


@pytest.mark.parametrize(
    "data",
    [
        "",
        "not base64",
        packed([]),
        packed({}),
        packed({"self": {"data": 1}}),
        packed({"pixel_values": {"data": msgpack.Ext(1, pickle.dumps(1))}}),
        packed({"pixel_values": {"data": ["uint8", [5], msgpack.Ext(1, pickle.dumps(1))]}}),
        packed({"pixel_values": {"data": ["load", [1], msgpack.Ext(3, b"a")]}}),
        packed({"pixel_values": {"data": ["uint8", [2**30, 2**30], msgpack.Ext(3, b"a")]}}),
        packed({"pixel_values": {"data": ["uint8", [1], 0]}}),
        packed({"grid": {"data": [1, 2**62, -5]}}),
        packed({"grid": {"data": [1, 2**64 - 1, 1]}}),
        base64.b64encode(b"\x81\xa1a\x81\xa4data" + b"\x91" * 10**5).decode(),
    ],
    ids=lambda data: data[:40],
)
def test_data_of_another_form_is_refused(vision, with_tensors, data):
    with mock.patch("pickle.loads", side_effect=AssertionError) as loads:
        error = refusal(vision, with_features(with_tensors, kwargs_data=[data]))
    assert (error["param"], loads.called) == ("features", False)


def test_a_range_that_is_wrong_is_refused(vision):
    body = render(vision, 10, 20)
    first, second = body["features"]["mm_placeholders"]["image"]
    faults = {
        "overlaps": first,
        "ends at": second | {"offset": len(body["token_ids"])},
        "doesn't hold its placeholder": second | {"offset": second["offset"] + 1},
        "and takes 67": second | {"length": 66},
        "is_embed": second | {"is_embed": [True] * 67},
        "offset": second | {"offset": -1},
    }
    for words, place in faults.items():
        error = refusal(vision, with_features(body, mm_placeholders=[first, place]))
        assert words in error["message"] and error["param"].startswith("features")
    assert (
        refusal(vision, with_features(body, mm_placeholders=[first]))["param"] == "features.mm_placeholders"
    )
    assert (
        refusal(vision, with_features(body, kwargs_refs=[{"uri": "a"}, None]))["param"]
        == "features.kwargs_refs"
    )
    for token in (-1, 10**6):
        assert refusal(vision, body | {"token_ids": [*body["token_ids"], token]})["param"] == "token_ids"


def test_a_part_that_is_wrong_is_refused(vision, hermes):
    body = {"token_ids": ids_of(vision, "<image>"), "sampling_params": ONE}
    faults = [
        ([part(1), part(2)], "content_parts"),
        ([part(1)] * (MAX_IMAGES + 1), f"content_parts[{MAX_IMAGES}]"),
        ([{"type": "image_url", "url": data_url(b"noise")}], "content_parts[0]"),
        ([{"type": "image_url", "uuid": "a"}], "content_parts[0]"),
        ([part(1) | {"type": "audio_url"}], "content_parts[0]"),
        ([{"type": "text"}], "content_parts[0].type"),
    ]
    for parts, param in faults:
        assert refusal(vision, body | {"content_parts": parts})["param"] == param
    assert "only text" in refusal(hermes, body | {"content_parts": [part(1)]})["message"]
    assert "only text" in refusal(hermes, render(vision, 1) | {"model": None})["message"]


def test_tensors_count_against_the_servers_limits(vision, with_tensors):
    with with_settings(vision, max_queued_tensor_bytes=2**20):
        assert "--max-queued-tensor-bytes" in refusal(vision, with_tensors)["message"]
    with with_settings(vision, max_body_bytes=2**20):
        body = {"messages": [user(chat_image(plain(70)))], "mm_payload": "tensors"}
        assert vision.http.post(f"{Chat.path}/render", json=body).json()["error"]["param"] == "mm_payload"
