import pytest
from openai.types import Completion

from app.api import limits
from tests.support.replay import say

PATH = "/v1/completions"


def test_the_output_is_not_parsed_or_trimmed(hermes):
    text = "\n\n<think>\na\n</think> b\n"
    reply = Completion.model_validate(hermes.post(PATH, prompt=say(text)), strict=True)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (text, "stop")


def test_the_default_limit_is_sixteen_tokens(hermes):
    reply = hermes.post(PATH, prompt=say(" a", repeat=50))
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == (" a" * 16, "length")


@pytest.mark.parametrize("as_tokens", [False, True])
def test_batched_prompts_each_get_n_choices_in_order(hermes, as_tokens):
    prompts = [say("red"), say("green")]
    tokens = [hermes.post("/tokenize", prompt=prompt)["tokens"] for prompt in prompts]
    reply = hermes.post(PATH, prompt=tokens if as_tokens else prompts, n=2, echo=True)
    texts = [prompts[0] + "red"] * 2 + [prompts[1] + "green"] * 2
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(enumerate(texts))
    assert reply["usage"]["prompt_tokens"] == sum(map(len, tokens))


@pytest.mark.parametrize("step", [1, 3])
def test_a_stream_is_the_whole_reply(hermes, step):
    fields = {"prompt": say("a 🦜 and<|im_start|> so on", step=step), "logprobs": 2, "stop": "o o"}
    expected = hermes.post(PATH, **fields)["choices"][0]
    parts = [chunk["choices"][0] for chunk in hermes.events(PATH, **fields)]
    assert "".join(part["text"] for part in parts) == expected["text"] == "a 🦜 and s"
    for column, values in expected["logprobs"].items():
        assert [value for part in parts for value in part["logprobs"][column]] == values


def test_offsets_point_into_the_text(hermes):
    choice = hermes.post(PATH, prompt=say("é<|im_start|> tide tables"), logprobs=0)["choices"][0]
    assert choice["logprobs"]["tokens"] == ["é", "<|im_start|>", " tide", " tables", "<|im_end|>"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 1, 6, 13]


def test_truncation_keeps_the_end(hermes):
    reply = hermes.post(PATH, prompt=[5, 6, 7, 8], truncate_prompt_tokens=2, return_token_ids=True)
    assert reply["choices"][0]["prompt_token_ids"] == [7, 8]


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": []},
        {"prompt": [[]]},
        {"prompt": "", "add_special_tokens": False},
        {"prompt": [-1]},
        {"prompt": [2**70]},
        {"prompt": ["a", 1]},
        {"prompt": ["a"] * (limits.MAX_PROMPTS + 1)},
        {"prompt": "a", "suffix": "b"},
        {"prompt": [5] * 30_000, "prompt_logprobs": 20},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_refused(hermes, fields):
    assert hermes.http.post(PATH, json=fields).status_code == 400


def test_tokenize_and_detokenize(hermes):
    reply = hermes.post("/tokenize", prompt="a tide 🦜", return_token_strs=True)
    assert reply["count"] == len(reply["tokens"]) == len(reply["token_strs"])
    assert reply["max_model_len"] == 32768
    assert hermes.post("/detokenize", tokens=reply["tokens"]) == {"prompt": "a tide 🦜"}
    assert hermes.http.post("/detokenize", json={"tokens": [10**7]}).status_code == 400
    assert hermes.http.post("/tokenize", json={}).status_code == 400
