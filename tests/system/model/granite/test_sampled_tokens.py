"""What a request asks for reaches the sampler, and what that gives comes back, with nothing stood in for."""

import json

import pytest

from tests.support.chat import streamed, whole

QUESTION = {"role": "user", "content": "Describe a harbour town at length."}
THOUGHT_BEGUN = {"role": "assistant", "content": "<think>\nThe town"}
WET = {
    "type": "object",
    "properties": {"wet": {"type": "boolean"}},
    "required": ["wet"],
    "additionalProperties": False,
}
AS_WET = {"type": "json_schema", "json_schema": {"name": "sky", "schema": WET}}


def test_tokens_and_logprobs_are_those_of_transformers(granite, reference):
    fields = {"logprobs": True, "top_logprobs": 3, "return_token_ids": True}
    reply = streamed(granite, reference.messages, temperature=0, max_tokens=4, **fields)
    assert reply["token_ids"] == reference.token_ids
    for entry, row in zip(reply["logprobs"]["content"], reference.logprobs, strict=True):
        best = row.topk(3).values.tolist()
        assert [each["logprob"] for each in entry["top_logprobs"]] == pytest.approx(best, abs=1e-3)
        assert entry["logprob"] == pytest.approx(best[0], abs=1e-3)


def test_a_schema_that_the_prompt_never_mentions_is_followed(granite):
    reply = whole(granite, [QUESTION], response_format=AS_WET, temperature=0, max_tokens=20)
    assert json.loads(reply["content"]) in ({"wet": True}, {"wet": False})
    assert reply["finish_reason"] == "stop"


@pytest.mark.parametrize("budget", [3, 6])
def test_a_budget_closes_the_reasoning_and_the_grammar_holds_the_answer(granite, budget):
    hits = granite.metric("prefrontal_thinking_budget_hits_total")
    fields = {"continue_final_message": True, "response_format": AS_WET, "temperature": 0, "max_tokens": 30}
    reply = streamed(granite, [QUESTION, THOUGHT_BEGUN], thinking_budget=budget, **fields)
    assert reply["reasoning"].strip() and reply["reasoning_tokens"] == budget
    assert json.loads(reply["content"]) in ({"wet": True}, {"wet": False})
    assert granite.metric("prefrontal_thinking_budget_hits_total") == hits + 1


def test_forced_tokens_are_listed_and_have_the_models_own_logprobs(granite):
    fields = {"max_tokens": 6, "temperature": 0, "thinking_budget": 3, "return_token_ids": True}
    reply = granite.post("/v1/messages", messages=[QUESTION, THOUGHT_BEGUN], **fields)
    tokens = reply["token_ids"]
    assert reply["forced_token_positions"] == [2, 3]
    assert granite.post("/detokenize", tokens=tokens[2:4])["prompt"] == "\n</think>"
    scoring = {"max_tokens": 0, "echo": True, "logprobs": 0}
    (scored,) = granite.post("/v1/completions", prompt=reply["prompt_token_ids"] + tokens, **scoring)[
        "choices"
    ]
    unforced = scored["logprobs"]["token_logprobs"][-len(tokens) :]
    assert reply["token_logprobs"] == pytest.approx(unforced, abs=1e-3) and unforced[3] < -1
