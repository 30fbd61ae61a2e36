"""The served SmolLM2 against transformers, in float32."""

import pytest
import torch

from tests.support.chat import CHAT, spelled, streamed

MESSAGES = [{"role": "user", "content": "Name three colours of the sea."}]
# Longer than the server's prefill chunks of 64 tokens.
LONG = "The harbour pilot checked the tide table twice before she answered the radio, señor 🦜. " * 7

pytestmark = pytest.mark.slow


def test_greedy_text_and_logprobs(smollm2, reference):
    prompt = reference.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    output = reference.model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=16)[
        0, len(prompt) :
    ]
    fields = {"logprobs": True, "top_logprobs": 3, "logprobs_scope": "all", "return_token_ids": True}
    reply = streamed(smollm2, MESSAGES, temperature=0, max_tokens=16, **fields)
    assert reply["token_ids"] == output.tolist()
    assert reply["content"] == reference.tokenizer.decode(output, skip_special_tokens=True)
    entries = reply["logprobs"]["content"]
    assert spelled(entries) == reference.tokenizer.decode(output)
    for entry, (logits, _) in zip(entries, reference.steps(prompt, output.tolist()), strict=True):
        best = logits.log_softmax(-1).topk(3).values.tolist()
        assert [each["logprob"] for each in entry["top_logprobs"]] == pytest.approx(best, abs=1e-3)
        assert entry["logprob"] == pytest.approx(best[0], abs=1e-3)


def test_scoring_a_prompt_over_several_prefill_chunks(smollm2, reference):
    tokens = reference.tokenizer.encode(LONG)
    reply = smollm2.post(
        "/v1/completions", prompt=LONG, max_tokens=0, echo=True, logprobs=1, prompt_logprobs=2
    )
    choice, rows = reply["choices"][0], reference.logits(tokens).log_softmax(-1)[:-1]
    expected = [row[token].item() for row, token in zip(rows, tokens[1:], strict=True)]
    assert len(tokens) > 128
    assert (choice["text"], reply["usage"]["completion_tokens"]) == (LONG, 0)

    columns = choice["logprobs"]
    assert columns["token_logprobs"][0] is columns["top_logprobs"][0] is choice["prompt_logprobs"][0] is None
    assert columns["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
    for token, offset in zip(columns["tokens"], columns["text_offset"], strict=True):
        assert token.startswith("bytes:") or LONG.startswith(token, offset)
    for scores, row, token in zip(choice["prompt_logprobs"][1:], rows, tokens[1:], strict=True):
        assert set(map(int, scores)) == {token, *row.topk(2).indices.tolist()}
        assert scores[str(token)]["rank"] == pytest.approx((row >= row[token]).sum().item(), rel=0.01)


def test_a_prompt_of_one_token_has_one_null_score(smollm2):
    reply = smollm2.post("/v1/completions", prompt=[504], max_tokens=1, echo=True, logprobs=0, n=2)
    for choice in reply["choices"]:
        assert [value is None for value in choice["logprobs"]["token_logprobs"]] == [True, False]


def test_chat_prompt_logprobs_come_once(smollm2):
    fields = {"messages": MESSAGES, "prompt_logprobs": 0, "max_tokens": 2, "n": 2}
    reply = smollm2.post(CHAT, **fields)
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
    chunks = smollm2.events(CHAT, **fields)
    assert [at for at, chunk in enumerate(chunks) if "prompt_logprobs" in chunk] == [0]
    assert len(chunks[0]["prompt_logprobs"]) == len(reply["prompt_logprobs"])


def test_a_repeated_prompt_is_cached_unless_salted(smollm2):
    def cached(**fields):
        usage = smollm2.post("/v1/completions", prompt="Cache: " + LONG, max_tokens=1, **fields)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached() > 0, cached(cache_salt="mine")] == [0, True, 0]


def test_the_cpu_and_the_unknown_template_are_announced(smollm2):
    assert "RUNNING ON THE CPU" in smollm2.log
    assert "the prompt teaches the model one" in smollm2.log
