"""The model fills a gap with what only the suffix can have told it, and stops there."""

import pytest

pytestmark = pytest.mark.slow

PATH = "/v1/completions"
GAP = {
    "prompt": "import math\n\n\ndef area(radius):\n    ",
    "suffix": " = math.pi * radius**2\n    return disc_size\n",
}


def test_the_middle_leads_up_to_the_suffix(granite):
    (choice,) = granite.post(PATH, **GAP, temperature=0, max_tokens=32)["choices"]
    assert choice["text"].endswith("\n    disc_size") and choice["finish_reason"] == "stop"


def test_the_middle_can_be_constrained(granite):
    (choice,) = granite.post(PATH, **GAP, structured_outputs={"regex": "[a-z_]{1,9}"}, temperature=0)[
        "choices"
    ]
    assert choice["text"].isidentifier() and choice["finish_reason"] == "stop"


def test_prompt_logprobs_are_of_the_whole_prompt(granite):
    fields = {"prompt_logprobs": 0, "return_token_ids": True, "max_tokens": 1}
    (choice,) = granite.post(PATH, prompt="a", suffix="b", **fields)["choices"]
    assert len(choice["prompt_logprobs"]) == len(choice["prompt_token_ids"]) == 5
