"""Video and audio, through vLLM's processors for Qwen2-VL and Qwen2-Audio. The models are made up."""

import base64
import io
import json
from unittest.mock import AsyncMock

import cv2
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from vllm.entrypoints.scale_out.token_in_token_out.mm_serde import encode_mm_kwargs_item
from vllm.model_executor.models.qwen2_vl import Qwen2VLForConditionalGeneration, _create_qwen2vl_field_factory
from vllm.multimodal.inputs import MultiModalKwargsItems

from app.media.media_items import MediaError, MediaFile
from tests.conftest import local_server
from tests.media.support import VISION, Chat, in_the_past, last_ids, last_prompt, last_request
from tests.support.pictures import chat_image, data_url, plain, saved, text, user
from tests.support.templates import SMOLLM2, TEMPLATES
from tests.support.tokens import GENERATE

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}


def tokenizer_with(*tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    return tokenizer, tokenizer.convert_tokens_to_ids(list(tokens))


@pytest.fixture(scope="module")
def qwen_vl(tmp_path_factory):
    """Only its processor has a chat template."""
    folder = tmp_path_factory.mktemp("qwen-vl")
    tokenizer, ids = tokenizer_with("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
    tokenizer.chat_template = None
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    rope = {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 1e6}
    transformers.Qwen2VLConfig(
        architectures=["Qwen2VLForConditionalGeneration"],
        text_config=SMALL | {"vocab_size": len(tokenizer), "rope_parameters": rope},
        **dict(zip(names, ids, strict=True)),
    ).save_pretrained(folder)
    size = {"shortest_edge": 56 * 56, "longest_edge": 224 * 224}
    images, videos = (
        transformers.Qwen2VLImageProcessor(size=size),
        transformers.Qwen2VLVideoProcessor(size=size),
    )
    transformers.Qwen2VLProcessor(images, tokenizer, videos).save_pretrained(folder)
    template = {"chat_template": (TEMPLATES / "qwen2_5_vl.jinja").read_text()}
    (folder / "chat_template.json").write_text(json.dumps(template))
    with local_server(model=str(folder), max_model_len=2048) as server:
        yield server


@pytest.fixture(scope="module")
def qwen_audio(tmp_path_factory):
    """Its template takes only strings."""
    folder = tmp_path_factory.mktemp("qwen-audio")
    tokenizer, ids = tokenizer_with("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")
    transformers.Qwen2AudioConfig(
        architectures=["Qwen2AudioForConditionalGeneration"],
        text_config=SMALL | {"model_type": "qwen2", "vocab_size": len(tokenizer)},
        audio_token_index=ids[0],
    ).save_pretrained(folder)
    features = transformers.WhisperFeatureExtractor(feature_size=128)
    processor = transformers.Qwen2AudioProcessor(features, tokenizer, chat_template=tokenizer.chat_template)
    processor.save_pretrained(folder)
    with local_server(model=str(folder), max_model_len=2048) as server:
        yield server


def video_part(data):
    return {"type": "video_url", "video_url": {"url": data_url(data, "video/mp4")}}


def audio_part(data):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"}}


def video_of(folder, size):
    writer = cv2.VideoWriter(str(folder / "a.mp4"), cv2.VideoWriter_fourcc(*"mp4v"), 2, size)
    for frame in range(4):
        writer.write(np.full((*size[::-1], 3), 50 * frame, np.uint8))
    writer.release()
    return (folder / "a.mp4").read_bytes()


def test_a_video_and_an_image_get_their_positions(qwen_vl, tmp_path):
    video, image = video_part(video_of(tmp_path, (112, 56))), chat_image(plain(9, (56, 56)))
    reply = qwen_vl.chat([user(video, text("Typed: <|image_pad|>")), *Chat().step(image)], max_tokens=1)
    assert qwen_vl.core.model.input_modalities == ["text", "image", "video"]
    features, ids = last_request(qwen_vl).mm_features, last_ids(qwen_vl)
    assert [(each.modality, each.mm_position.length) for each in features] == [("video", 16), ("image", 4)]
    assert reply["usage"]["prompt_tokens"] == len(ids)
    config = qwen_vl.core.config.model_config.hf_config
    assert ids.count(config.image_token_id) == 4

    # A GPU worker computes these for a resumed sequence from its prompt and its output together.
    model = object.__new__(Qwen2VLForConditionalGeneration)
    vars(model)["config"] = config
    first, delta = model.get_mrope_input_positions(ids, features)
    resumed, resumed_delta = model.get_mrope_input_positions([*ids, 5, 6], features)
    assert resumed[:, : len(ids)].equal(first) and resumed_delta == delta < 0


def with_own_tensors(server, file, **changes):
    """A body with an image that the client has processed, as the library `renderers` makes it."""
    processor = transformers.AutoImageProcessor.from_pretrained(server.model)
    inputs = processor(Image.open(io.BytesIO(file)), return_tensors="pt")
    length = int(inputs["image_grid_thw"].prod()) // 4
    inputs.update(changes)
    (item,) = MultiModalKwargsItems.from_hf_inputs(inputs, _create_qwen2vl_field_factory(2)(inputs))["image"]
    features = {
        "mm_hashes": {"image": ["the client's own"]},
        "mm_placeholders": {"image": [{"offset": 1, "length": length}]},
        "kwargs_data": {"image": [encode_mm_kwargs_item(item)]},
    }
    image = server.core.config.model_config.hf_config.image_token_id
    body = {
        "token_ids": [5, *[image] * length, 6],
        "features": features,
        "sampling_params": {"max_tokens": 1},
    }
    return body


@pytest.mark.parametrize("size", [(30, 30), (300, 200), (90, 700), (2000, 1500)])
def test_a_clients_own_tensors_become_those_of_its_file(qwen_vl, size):
    file = saved(Image.merge("RGB", [Image.effect_noise(size, 64) for _ in "RGB"]))
    qwen_vl.post(GENERATE, **with_own_tensors(qwen_vl, file))
    (given,) = last_request(qwen_vl).mm_features
    qwen_vl.chat([user(chat_image(file))], max_tokens=1)
    (made,) = last_request(qwen_vl).mm_features
    assert given.data == made.data and given.identifier != made.identifier


@pytest.mark.parametrize(
    "changes",
    [
        *({"image_grid_thw": [grid]} for grid in ([1, 2, 2], [2, 4, 2], [1, 1, 16], [1, -4, -4])),
        {"pixel_values": [[50.0] * 1176] * 16},
    ],
)
def test_tensors_that_no_image_gives_are_refused(qwen_vl, changes):
    body = with_own_tensors(qwen_vl, plain(9, (56, 56)), **{k: torch.tensor(v) for k, v in changes.items()})
    response = qwen_vl.http.post(GENERATE, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "features")


@pytest.mark.parametrize("payload", [None, "tensors"])
def test_a_rendered_video_runs_from_its_token_ids(qwen_vl, tmp_path, payload):
    history = [user(video_part(video_of(tmp_path, (112, 56))), chat_image(plain(9, (56, 56))))]
    qwen_vl.post(GENERATE, **qwen_vl.post(f"{Chat.path}/render", messages=history, mm_payload=payload))
    from_ids = last_request(qwen_vl)
    qwen_vl.chat(history, max_tokens=1)
    assert list(from_ids.prompt_token_ids) == last_ids(qwen_vl)
    for ours, chats in zip(from_ids.mm_features, last_request(qwen_vl).mm_features, strict=True):
        assert (ours.identifier, ours.mm_position) == (chats.identifier, chats.mm_position)


def test_an_image_that_the_processor_refuses_is_named(qwen_vl):
    processor = qwen_vl.core.model.checkpoint.media_processor
    with pytest.raises(MediaError, match=r"is refused by the model's processor.*aspect ratio"):
        processor.process(MediaFile("image", b"", "thin"), lambda: Image.new("RGB", (600, 2)))


def test_a_thin_video_is_refused(qwen_vl, tmp_path):
    reply = Chat().send(qwen_vl, user(video_part(video_of(tmp_path, (2000, 4)))))
    assert "content[0] has 2000 by 4 pixels" in reply.text


def test_counts_need_no_tensors(qwen_vl, tmp_path):
    history = [user(video_part(video_of(tmp_path, (168, 112))), chat_image(plain(8, (300, 200))))]
    count = qwen_vl.post("/tokenize", messages=history)["count"]
    assert qwen_vl.chat(history, max_tokens=1)["usage"]["prompt_tokens"] == count


def test_audio_gets_its_tokens(qwen_audio, monkeypatch):
    assert "could not be decoded as audio" in Chat().send(qwen_audio, user(audio_part(b"noise"))).text
    decoder = qwen_audio.core.model.checkpoint.media_processor.decoders["audio"]
    one_second = np.zeros(16000, np.float32), 16000
    monkeypatch.setattr(decoder._sandbox, "run", AsyncMock(return_value=one_second))
    qwen_audio.chat([user(audio_part(b"RIFF"), text("Who speaks?"))], max_tokens=1)
    (feature,) = last_request(qwen_audio).mm_features
    assert (feature.modality, feature.mm_position.get_num_embeds()) == ("audio", 25)
    assert "Audio 1: <|audio_bos|><|AUDIO|>" in last_prompt(qwen_audio)


def test_a_playlist_makes_no_video_decoder_fetch(qwen_vl, web):
    playlists = [
        f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{web.url}/a.ts\n#EXT-X-ENDLIST\n",
        f"ffconcat version 1.0\nfile {web.url}/a.mp4\n",
    ]
    for part in [video_part(playlist.encode()) for playlist in playlists]:
        assert "could not be decoded" in Chat().send(qwen_vl, user(part)).text
        assert (
            Chat().send(qwen_vl, *in_the_past(part)).headers["x-request-adjusted"] == "history.video=omitted"
        )
    assert web.asked == []


def test_language_model_only():
    with local_server(**VISION, language_model_only=True) as server:
        assert server.core.model.input_modalities == ["text"]
        assert "only text is supported" in Chat().send(server, user(chat_image(plain(9)))).text
