import base64
import json

import numpy as np
import pytest
import torch
from vllm.entrypoints.pooling.embed.protocol import EmbeddingResponse
from vllm.entrypoints.pooling.utils import MetadataItem, decode_pooling_output
from vllm.utils.serial_utils import EMBED_DTYPES, binary2tensor

from tests.support.pooling import pooling_server, prompts, received, refusal
from tests.support.stub_pooler import vector_for

PATH = "/v1/embeddings"
TEXTS = ["Pandas eat bamboo.", "", "Ünïcödé 東京 [SEP] 🐼", "one two three " * 20]
TEMPLATE = (
    "{{ style }} {% for m in messages %}{{ m.role }}: {{ m.content }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
HELLO = [{"role": "user", "content": "Hello [SEP]"}]


@pytest.fixture(scope="module")
def matryoshka():
    """It has a chat template too."""
    with pooling_server("matryoshka", "--chat-template", TEMPLATE) as server:
        yield server


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_the_sdk_gets_a_vector_for_each_text_in_order(embedder, tokenizer, options):
    texts = [f"{text} {number}" for number in range(10) for text in TEXTS] + TEXTS
    reply = embedder.openai.embeddings.create(model="embedder", input=texts, user="ada", **options)
    expected = tokenizer(texts)["input_ids"]
    assert [each.index for each in reply.data] == list(range(len(texts)))
    assert [each.embedding for each in reply.data] == [vector_for(ids, 384).tolist() for ids in expected]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, expected))
    assert reply.model == "embedder"


def test_the_reply_has_vllms_shape(embedder):
    reply = embedder.post(PATH, input="Hello", request_id="mine", dimensions=None, unknown=1)
    assert EmbeddingResponse(**reply).model_dump(exclude_none=True) == reply
    assert reply["id"] == "embd-mine"


def test_token_ids_are_taken_as_they_are(embedder):
    assert len(embedder.post(PATH, input=[7, 8, 9])["data"]) == 1
    assert len(embedder.post(PATH, input=[[0], [30521] * 256])["data"]) == 2
    assert prompts(embedder, 3) == [[7, 8, 9], [0], [30521] * 256]


@pytest.mark.parametrize("endianness", ["native", "big", "little"])
@pytest.mark.parametrize("dtype", EMBED_DTYPES)
def test_vllms_own_readers_decode_every_binary_form(embedder, dtype, endianness):
    body = {"input": [[5], [6]], "embed_dtype": dtype, "endianness": endianness}
    vectors = [torch.tensor(vector_for(ids, 384)) for ids in body["input"]]
    expected = [vector.to(EMBED_DTYPES[dtype].torch_dtype).tolist() for vector in vectors]
    data = embedder.post(PATH, **body, encoding_format="base64")["data"]
    packed = [base64.b64decode(each["embedding"]) for each in data]
    assert [binary2tensor(bytearray(each), (384,), dtype, endianness).tolist() for each in packed] == expected

    response = embedder.http.post(PATH, json=body | {"encoding_format": "bytes", "request_id": "é\r\n"})
    items = [MetadataItem(**item) for item in json.loads(response.headers["metadata"])["data"]]
    assert [each.tolist() for each in decode_pooling_output(items, bytearray(response.content))] == expected
    bare = embedder.http.post(PATH, json=body | {"encoding_format": "bytes_only"})
    assert bare.content == b"".join(packed) and "metadata" not in bare.headers


def test_options_reach_the_engine(embedder):
    embedder.post(PATH, input="a")
    embedder.post(
        PATH, input="a", use_activation=False, priority=-3, cache_salt="s", add_special_tokens=False
    )
    plain, chosen = received(embedder, 2)
    assert (plain.pooling_params.task, plain.pooling_params.use_activation) == ("embed", True)
    assert (plain.sampling_params, plain.cache_salt, len(plain.prompt_token_ids)) == (None, None, 3)
    assert (chosen.pooling_params.use_activation, chosen.priority) == (False, -3)
    assert chosen.cache_salt and len(chosen.prompt_token_ids) == 1


def test_dimensions_need_a_model_that_was_trained_for_them(embedder, matryoshka):
    assert len(matryoshka.post(PATH, input="a", dimensions=64)["data"][0]["embedding"]) == 64
    assert "[32, 64, 384]" in refusal(matryoshka, PATH, input="a", dimensions=65)["message"]
    assert refusal(matryoshka, PATH, input="a", dimensions=385)["param"] == "dimensions"
    assert len(embedder.post(PATH, input="a", dimensions=384)["data"][0]["embedding"]) == 384
    assert "is_matryoshka" in refusal(embedder, PATH, input="a", dimensions=64)["message"]


@pytest.mark.parametrize(("keep", "length"), [(3, 3), (40, 40), (-1, 256), (9999, 256)])
def test_truncation_keeps_the_special_tokens(embedder, tokenizer, keep, length):
    text = " ".join(map(str, range(14_000)))
    ids = tokenizer.encode(text)
    response = embedder.http.post(PATH, json={"input": text, "truncate_prompt_tokens": keep})
    assert response.headers.get("x-request-adjusted") == (
        "truncate_prompt_tokens=256" if keep > 256 else None
    )
    embedder.post(PATH, input=text, truncate_prompt_tokens=keep, truncation_side="left")
    embedder.post(PATH, input=ids, truncate_prompt_tokens=keep)
    assert prompts(embedder, 3) == [ids[: length - 1] + ids[-1:], ids[:1] + ids[1 - length :], ids[:length]]


def test_white_space_is_not_taken_for_length(embedder, tokenizer):
    embedder.post(PATH, input="a" + " " * 30_000 + "b")
    assert prompts(embedder) == [tokenizer.encode("a b")]


def test_padding_fills_the_context(embedder, tokenizer):
    embedder.post(PATH, input="a", padding="max_length")
    assert prompts(embedder) == [tokenizer.encode("a") + [tokenizer.pad_token_id] * 253]


def test_messages_go_through_the_chat_template(matryoshka, tokenizer):
    plain = tokenizer.encode("user: Hello [ SEP ] [SEP]", add_special_tokens=False)
    for body, count in [
        ({"messages": HELLO}, 1),
        ({"input": HELLO}, 1),
        ({"messages": [HELLO, HELLO]}, 2),
        ({"input": [HELLO] * 3}, 3),
    ]:
        assert len(matryoshka.post(PATH, **body)["data"]) == count
        assert prompts(matryoshka, count) == [plain] * count
    options = {"add_generation_prompt": True, "chat_template_kwargs": {"style": "terse"}}
    matryoshka.post(PATH, messages=HELLO, add_special_tokens=True, **options)
    assert prompts(matryoshka) == [tokenizer.encode("terse user: Hello [ SEP ] [SEP] assistant:")]
    assert matryoshka.post("/tokenize", messages=HELLO, add_generation_prompt=False)["tokens"] == plain


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
REFUSED = [
    ({}, "input", "either input or messages"),
    ({"input": "a", "messages": HELLO}, "input", "either input or messages"),
    ({"input": []}, "input", "empty"),
    ({"input": [[1], []]}, "input[1]", "empty"),
    ({"input": " ", "add_special_tokens": False}, "input", "empty"),
    ({"input": [1, 30522]}, "input", "from 0 to 30521"),
    ({"input": [[1], [-1]]}, "input[1]", "from 0 to 30521"),
    ({"input": [2**70]}, "input", "from 0 to 30521"),
    ({"input": ["a", "a " * 255]}, "input[1]", "257 tokens"),
    ({"input": [1] * 257}, "input", "maximum context length is 256"),
    ({"input": "a" * 100_000}, "input", "100000 characters"),
    ({"input": ["a"] * 2049}, "input", "limit is 2048"),
    ({"input": 5}, "input", "valid string"),
    ({"input": "a", "dimensions": 0}, "dimensions", "greater than"),
    ({"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "-1 or at least 1"),
    ({"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "no room"),
    ({"input": "a", "encoding_format": "hex"}, "encoding_format", "base64"),
    ({"input": "a", "embed_dtype": "float16"}, "embed_dtype", "base64"),
    ({"input": "a", "normalize": False}, "normalize", "use_activation"),
    ({"input": "a", "mm_processor_kwargs": {"a": 1}}, "mm_processor_kwargs", "Only text"),
    ({"input": "a", "add_generation_prompt": True}, "add_generation_prompt", "goes with messages"),
    ({"messages": HELLO}, "messages", "no chat template"),
    ({"messages": HELLO, "chat_template": "{{ 1 }}"}, "chat_template", "--chat-template"),
    ({"messages": [HELLO, []]}, "messages[1]", "empty"),
    ({"messages": [HELLO], "documents": [{"text": "a"}]}, "documents", "one conversation"),
    (
        {"messages": [HELLO], "chat_template_kwargs": {"a": "b" * 2**16}},
        "chat_template_kwargs",
        "65536 bytes",
    ),
    ({"messages": [HELLO * 6000] * 2}, "messages", "10000 messages"),
    ({"messages": [{"role": "user", "content": [IMAGE]}, *HELLO]}, "messages", "only text"),
]


@pytest.mark.parametrize(("body", "param", "cause"), REFUSED, ids=range(len(REFUSED)))
def test_a_bad_request_is_refused_before_any_of_it_runs(embedder, body, param, cause):
    before = received(embedder, 1)
    error = refusal(embedder, PATH, **body)
    assert error["param"] == param and cause in error["message"]
    assert list(map(id, received(embedder, 1))) == list(map(id, before))
    assert embedder.core.service.admission.sequences == 0


def test_a_vector_that_is_not_finite_is_an_error(embedder):
    assert "input[1]" in refusal(embedder, PATH, status=500, input=["a", "nan"])["message"]
    assert np.isfinite(embedder.post(PATH, input="a")["data"][0]["embedding"]).all()
