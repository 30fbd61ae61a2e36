"""SmolVLM reads words from images, and agrees with transformers in float32."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from vllm.entrypoints.scale_out.token_in_token_out.mm_serde import encode_mm_kwargs_item
from vllm.multimodal.inputs import MultiModalBatchedField, MultiModalFieldElem, MultiModalKwargsItem

from tests.support.chat import streamed
from tests.support.client import wait_until
from tests.support.pictures import chat_image, data_url, messages_image, responses_image, text, user, written
from tests.support.server import SMOLVLM_TILES
from tests.support.templates import SMOLVLM
from tests.support.tokens import GENERATE

pytestmark = pytest.mark.slow

QUESTION = "What word is written in the image?"
LIMIT = 16
TILE_TOKENS = 64


def by_transformers(words, question):
    """The greedy text, and the logprob of each of its tokens."""
    processor = AutoProcessor.from_pretrained(SMOLVLM)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    messages = [user(*({"type": "image"} for _ in words), text(question))]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = [Image.open(io.BytesIO(written(word))) for word in words]
    inputs = processor(text=prompt, images=images, return_tensors="pt", **SMOLVLM_TILES)
    output = model.generate(
        **inputs, do_sample=False, max_new_tokens=LIMIT, output_logits=True, return_dict_in_generate=True
    )
    answer = processor.decode(output.sequences[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return answer, [row.log_softmax(-1).max().item() for row in output.logits]


def ask(server, *words, question=QUESTION):
    content = [*(chat_image(written(word)) for word in words), text(question)]
    options = {"temperature": 0, "max_tokens": LIMIT, "logprobs": True, "logprobs_scope": "all"}
    return server.chat([user(*content)], **options)


def test_each_sdk_gets_the_greedy_text_of_transformers(smolvlm):
    image, model = written("HELLO"), smolvlm.model
    chat = smolvlm.openai.chat.completions.create(
        model=model, messages=[user(chat_image(image), text(QUESTION))], temperature=0, max_tokens=LIMIT
    )
    response = smolvlm.openai.responses.create(
        model=model,
        input=[user(responses_image(image), {"type": "input_text", "text": QUESTION})],
        temperature=0,
        max_output_tokens=LIMIT,
    )
    message = smolvlm.anthropic.messages.create(
        model=model,
        messages=[user(messages_image(image), text(QUESTION))],
        max_tokens=LIMIT,
        extra_body={"temperature": 0},
    )
    wanted, _ = by_transformers(["HELLO"], QUESTION)
    assert "hello" in wanted.lower()
    assert [chat.choices[0].message.content, response.output_text, message.content[0].text] == [wanted] * 3


def test_two_images_beside_a_text_request_give_the_logprobs_of_transformers(smolvlm):
    question = "Which words do you see?"
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(smolvlm.chat, [user(text("Count to ten."))], max_tokens=LIMIT, ignore_eos=True)
        (choice,) = ask(smolvlm, "TIDE", "GULL", question=question)["choices"]
        assert beside.result()["usage"]["completion_tokens"] == LIMIT
    answer, logprobs = by_transformers(["TIDE", "GULL"], question)
    assert choice["message"]["content"] == answer
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == pytest.approx(logprobs, abs=1e-3)


def test_only_the_same_image_hits_the_prefix_cache(smolvlm):
    first, again, other = (ask(smolvlm, word) for word in ("WORLD", "WORLD", "OCEAN"))
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (first, again, other)]
    assert cached[0] == cached[2] == 0 and cached[1] >= 3 * TILE_TOKENS
    answers = [reply["choices"][0]["message"]["content"].lower() for reply in (first, again, other)]
    assert answers[0] == answers[1] and "world" in answers[0] and "ocean" in answers[2]


def test_a_reply_goes_on_with_its_image_after_a_restart(smolvlm):
    messages = [user(chat_image(written("HELLO")), text("Describe the image."))]

    def describe():
        reply = streamed(smolvlm, messages, temperature=0, max_tokens=60, ignore_eos=True)
        return reply["content"], reply["tokens"]

    unbroken = describe()
    goal = smolvlm.metric("vllm:generation_tokens_total") + 4
    with ThreadPoolExecutor() as pool:
        broken = pool.submit(describe)
        wait_until(lambda: smolvlm.metric("vllm:generation_tokens_total") >= goal)
        smolvlm.engines()[0].kill()
        assert broken.result() == unbroken
    assert smolvlm.metric("prefrontal_resumed_requests_total") == 1


def from_a_client(form, rendered, image):
    """The fields with which a client that has rendered the prompt itself gives its image."""
    if form == "render":
        return rendered
    processor = AutoProcessor.from_pretrained(SMOLVLM)
    prompt = processor.apply_chat_template(
        [user({"type": "image"}, text(QUESTION))], add_generation_prompt=True
    )
    if form == "parts":
        parts = [{"type": "image_url", "url": data_url(image)}]
        return {"token_ids": processor.tokenizer.encode(prompt), "content_parts": parts}
    inputs = processor(
        text=prompt, images=[Image.open(io.BytesIO(image))], return_tensors="pt", **SMOLVLM_TILES
    )
    tensors = {name: inputs[name][0] for name in ("pixel_values", "pixel_attention_mask")}
    tensors["num_patches"] = torch.tensor(len(tensors["pixel_values"]))
    item = {name: MultiModalFieldElem(data, MultiModalBatchedField()) for name, data in tensors.items()}
    features = {
        "mm_hashes": {"image": ["the client's own"]},
        "mm_placeholders": rendered["features"]["mm_placeholders"],
        "kwargs_data": {"image": [encode_mm_kwargs_item(MultiModalKwargsItem(item))]},
    }
    return {"token_ids": inputs["input_ids"][0].tolist(), "features": features}


@pytest.mark.parametrize("form", ["render", "parts", "tensors"])
def test_token_ids_with_an_image_get_what_chat_gets(smolvlm, form):
    image = written("RIVER")
    body = {"messages": [user(chat_image(image), text(QUESTION))], "temperature": 0, "max_tokens": LIMIT}
    chat = smolvlm.chat(**body, logprobs=True, return_token_ids=True, logprobs_scope="all")
    fields = from_a_client(form, smolvlm.post("/v1/chat/completions/render", **body), image)
    sampling = {"temperature": 0, "max_tokens": LIMIT, "logprobs": 0}
    fields |= {"sampling_params": sampling, "return_token_ids": True, "cache_salt": form}
    reply = smolvlm.post(GENERATE, **fields)
    (expected,), (choice,) = chat["choices"], reply["choices"]
    assert "RIVER" in expected["message"]["content"].upper()
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert (reply["prompt_token_ids"], choice["token_ids"]) == (
        chat["prompt_token_ids"],
        expected["token_ids"],
    )
    ours, chats = ([entry["logprob"] for entry in each["logprobs"]["content"]] for each in (choice, expected))
    assert ours == pytest.approx(chats, abs=1e-4)
