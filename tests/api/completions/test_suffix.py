"""`suffix`, with a vocabulary like Qwen's: its fill-in tokens are not special, and none of them is EOS."""

import pytest
from transformers import LlamaConfig

from tests.conftest import local_server
from tests.support.replay import say
from tests.system.differential.made_up import save, tokenizer_with

PATH = "/v1/completions"
ADDED = "<|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|file_sep|>"


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    tokenizer = tokenizer_with("<|endoftext|> <|im_end|>", ADDED, eos_token="<|im_end|>")
    config = LlamaConfig(vocab_size=len(tokenizer), architectures=["LlamaForCausalLM"], eos_token_id=None)
    with local_server(model=str(save(tmp_path_factory.mktemp("coder"), config, tokenizer))) as server:
        yield server


def sent(server, count=1):
    requests = list(server.core.stub.received)[-count:]
    return [server.core.model.decode(list(each.prompt_token_ids)) for each in requests]


def test_each_prompt_gets_the_suffix(coder):
    reply = coder.post(PATH, prompt=["a(", ""], suffix=")")
    assert len(reply["choices"]) == 2
    assert sent(coder, 2) == [f"<|fim_prefix|>{each}<|fim_suffix|>)<|fim_middle|>" for each in ("a(", "")]


@pytest.mark.parametrize("end", ["<|fim_pad|>", "<|file_sep|>", "<|endoftext|>", "<|fim_prefix|>"])
def test_the_middle_ends_at_a_token_that_is_never_shown(coder, end):
    shown = {"skip_special_tokens": False, "include_stop_str_in_output": True}
    body = {"prompt": say(f"x + 1{end}next file", step=3), "suffix": ")", "stop_token_ids": [7], **shown}
    (choice,) = coder.post(PATH, **body)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("x + 1", "stop")
    assert "".join(each["choices"][0]["text"] for each in coder.events(PATH, **body)) == "x + 1"


@pytest.mark.parametrize("fields", [{}, {"suffix": ")", "ignore_eos": True}])
def test_other_requests_go_on_past_it(coder, fields):
    reply = coder.post(PATH, prompt=say("a<|file_sep|>b"), max_tokens=3, **fields)
    assert reply["choices"][0]["text"] == "a<|file_sep|>b"


def test_an_empty_suffix_is_the_end_of_the_file_unless_the_client_wrote_the_markers(coder):
    coder.post(PATH, prompt="a", suffix="")
    (written,) = sent(coder)
    assert written == "<|fim_prefix|>a<|fim_suffix|><|fim_middle|>"
    assert coder.post(PATH, prompt=written, suffix="")["usage"]["prompt_tokens"] == 4


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"echo": True}, "suffix"),
        ({"truncate_prompt_tokens": 9}, "suffix"),
        ({"prompt": [5, 6]}, "suffix"),
        ({"suffix": " b" * 3000}, "prompt"),
    ],
    ids=["echo", "truncation", "ids", "too-long"],
)
def test_refused(coder, fields, param):
    response = coder.http.post(PATH, json={"prompt": "a", "suffix": "b"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_model_without_the_tokens_says_so_unless_the_suffix_is_empty(hermes):
    error = hermes.http.post(PATH, json={"prompt": "a", "suffix": "b"}).json()["error"]
    assert error["param"] == "suffix" and "no fill-in-the-middle tokens" in error["message"]
    assert hermes.post(PATH, prompt="a", suffix="")["usage"]["prompt_tokens"] == 1
