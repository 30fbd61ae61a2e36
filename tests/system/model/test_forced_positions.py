"""A budget on real weights whose closer is several tokens, against one forward pass of transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.chat import user
from tests.support.client import wait_until
from tests.support.protocols import MESSAGES, RESPONSES, fold_message, fold_response, named_events
from tests.support.server import Server
from tests.system.model.smollm2.conftest import Reference

pytestmark = pytest.mark.slow

QUESTION, BEGUN = user("Describe a harbour town at length."), "The town"
BUDGET = 40
FIELDS = {
    "return_token_ids": True,
    "thinking_budget": BUDGET,
    "min_tokens": 50,
    "temperature": 0.7,
    "seed": 1,
}


def as_message(server):
    prefill = {"role": "assistant", "content": [{"type": "thinking", "thinking": BEGUN}]}
    return fold_message(named_events(server, MESSAGES, messages=[QUESTION, prefill], max_tokens=50, **FIELDS))


def as_response(server):
    prefill = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": BEGUN}]}
    body = {"input": [QUESTION, prefill], "max_output_tokens": 50, **FIELDS}
    return fold_response(named_events(server, RESPONSES, **body))


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_ids_logprobs_and_forced_positions_even_across_a_restart(mode):
    with Server.smollm2("--reasoning-parser", "think", "--logprobs-mode", mode) as server:
        replies = [as_response(server.wait_ready())]
        with ThreadPoolExecutor() as pool:
            goal = server.metric("vllm:generation_tokens_total") + 3
            broken = pool.submit(as_message, server)
            if mode == "raw_logprobs":
                wait_until(lambda: server.metric("vllm:generation_tokens_total") >= goal, 300)
                server.engines()[0].kill()
            replies.append(broken.result())
        assert server.metric("prefrontal_resumed_requests_total") == (mode == "raw_logprobs")

    reference = Reference()
    for reply in replies:
        tokens, forced = reply["token_ids"], reply["forced_token_positions"]
        assert forced == list(range(BUDGET - 1, forced[-1] + 1)) and len(forced) > 2
        assert reference.tokenizer.decode([tokens[at] for at in forced]) == "\n</think>"
        if mode == "processed_logprobs":
            assert [reply["token_logprobs"][at] for at in forced] == [0] * len(forced)
            continue
        steps = reference.steps(reply["prompt_token_ids"], tokens)
        expected = [row.log_softmax(-1)[token].item() for (row, _), token in zip(steps, tokens, strict=True)]
        assert reply["token_logprobs"] == pytest.approx(expected, abs=1e-4)
