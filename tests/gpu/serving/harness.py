"""Runs `prefrontal serve` on vLLM's real workers, and judges its replies by transformers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from tests.gpu.interpreter.installation import VARIABLES
from tests.gpu.serving.tiny_models import tokenizer
from tests.gpu.worker.cases import SPECS
from tests.support.chat import streamed
from tests.support.client import wait_until
from tests.support.server import Server, environment

# For logprobs and embeddings. Both sides compute in float32, but they add in different orders.
TOLERANCE = 1e-3
_TOP = 3
_FIELDS = {"temperature": 0, "max_tokens": 8, "logprobs": True, "top_logprobs": _TOP}
_FIELDS |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
_FLAGS = [
    *("--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", 2**22, "--max-model-len", 256),
    *("--max-num-seqs", 4, "--block-size", 16, "--log-tracebacks"),
]
# Every chat prompt takes more than one step, and reasoning is closed only where a test asks for it.
GENERATING = ["--max-num-batched-tokens", 32, "--answer-reserve", 0, "--logits-processor", *SPECS]


@contextmanager
def serve(folder, *flags, **variables):
    # On GPUs each engine and worker is spawned, which would cost an import of vLLM for each.
    variables = VARIABLES | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"} | variables
    with Server(folder, *_FLAGS, *flags, env=environment(**variables)) as server:
        try:
            yield server.wait_ready()
        finally:
            print(server.log)  # pytest shows it if the last test has failed.


def workers_of(server):
    """The processes of an engine that has several workers."""
    return [each for each in server.descendants() if each.name().startswith("VLLM::Worker")]


def ask(server, messages, **fields):
    """A streamed chat reply with its token ids and logprobs. It is greedy unless `fields` say otherwise."""
    return streamed(server, messages, **_FIELDS | fields)


def ask_whole(server, messages, **fields):
    """The same without a stream: the reply's choice, and its `cached_tokens`."""
    reply = server.chat(messages, **_FIELDS | fields)
    return reply["choices"][0] | reply["usage"]["prompt_tokens_details"]


def together(*calls):
    """Make the calls at once, so that their requests share steps, and return their results."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def across_sigkill(server, *calls, victim):
    """Like `together`, but `victim` is killed once each call's one sequence has begun. All must resume."""
    begun, tokens = "vllm:time_to_first_token_seconds_count", "vllm:generation_tokens_total"
    resumed = "prefrontal_resumed_requests_total"
    before = {name: server.metric(name) for name in (begun, resumed)}

    def kill():
        wait_until(lambda: server.metric(begun) == before[begun] + len(calls), 300)
        goal = server.metric(tokens) + 2 * len(calls)
        wait_until(lambda: server.metric(tokens) >= goal, 300)
        victim.kill()

    *replies, _ = together(*calls, kill)
    assert server.metric(resumed) == before[resumed] + len(calls)
    return replies


def prompt_for(messages):
    """A text model's inputs for a conversation."""
    return tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


def logprobs_of(model, prompt, output):
    """transformers' logprobs after each token of `prompt` and `output` but the last, in one pass."""
    inputs = {name: value for name, value in prompt.items() if name != "attention_mask"}
    extend = partial(torch.nn.functional.pad, pad=(0, len(output)))
    inputs["input_ids"] = torch.tensor([[*prompt["input_ids"][0].tolist(), *output]])
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = extend(inputs["mm_token_type_ids"])
    return model(**inputs, use_cache=False).logits[0, :-1].log_softmax(-1)


def assert_scored(reply, model, prompt):
    """The reply's logprobs, sampled and top, are transformers'. Returns those, a row for each token."""
    tokens = reply["token_ids"]
    rows = logprobs_of(model, prompt, tokens)[-len(tokens) :]
    for token, entry, row in zip(tokens, reply["logprobs"]["content"], rows, strict=True):
        assert entry["token"] == f"token_id:{token}"
        assert entry["logprob"] == pytest.approx(row[token].item(), abs=TOLERANCE)
        values, ids = row.topk(_TOP)
        expected = {
            f"token_id:{each}": value for each, value in zip(ids.tolist(), values.tolist(), strict=True)
        }
        top = {each["token"]: each["logprob"] for each in entry["top_logprobs"]}
        assert top == pytest.approx(expected, abs=TOLERANCE)
    return rows


def assert_greedy(reply, model, prompt):
    """Each token is the one that transformers finds likeliest, and has its logprobs."""
    assert reply["token_ids"] == assert_scored(reply, model, prompt).argmax(-1).tolist()
    assert reply["finish_reason"] == "length"


def assert_prompt_scored(server, model, prompt):
    ids = prompt["input_ids"][0].tolist()
    reply = server.post("/v1/completions", prompt=ids, max_tokens=1, prompt_logprobs=1)
    first, *entries = reply["choices"][0]["prompt_logprobs"]
    assert first is None
    for token, entry, row in zip(ids[1:], entries, logprobs_of(model, prompt, []), strict=True):
        expected = {str(each): row[each].item() for each in (token, row.argmax().item())}
        assert {each: entry[each]["logprob"] for each in entry} == pytest.approx(expected, abs=TOLERANCE)


def limits(budget, length):
    """The fields that close the reasoning after `budget` tokens, and then allow `length` of a to f."""
    grammar = {"regex": f"[a-f]{{{length}}}"}
    return {"thinking_budget": budget, "structured_outputs": grammar, "max_tokens": budget + length + 8}


def assert_limited(reply, model, prompt, budget, length):
    """The reply to `limits` is the likeliest that they allow."""
    tokens = reply["token_ids"]
    rows = logprobs_of(model, prompt, tokens)[-len(tokens) :]
    free = budget - 1  # The newline before the closer is the reasoning's last token.
    assert tokens[:free] == rows[:free].argmax(-1).tolist()
    assert tokenizer().decode(tokens[free : budget + 1]) == "\n</think>"
    assert reply["forced_token_positions"] == [free, budget]
    allowed = torch.tensor(tokenizer().encode("abcdef"))
    logprobs, choices = rows[-length - 1 : -1, allowed].log_softmax(-1).max(-1)
    answer = allowed[choices].tolist()
    assert tokens[-length - 1 :] == [*answer, tokenizer().eos_token_id]
    assert (reply["content"], reply["reasoning_tokens"]) == (tokenizer().decode(answer), budget)
    assert reply["finish_reason"] == "stop"
    # Logprobs are taken after the mask, which allows a newline too until the answer has begun.
    found = [entry["logprob"] for entry in reply["logprobs"]["content"][-length:-1]]
    assert found == pytest.approx(logprobs[1:].tolist(), abs=TOLERANCE)


def assert_loop_closed(server, model, messages, **fields):
    """Reasoning that is biased to one letter is closed in time, and the answer is computed from all of it."""
    fields |= {"logit_bias": {tokenizer().encode("z")[0]: 100}, "max_tokens": 60}
    fields |= {"return_token_ids": False, "return_tokens_as_token_ids": False, "logprobs_scope": "all"}
    reply = ask(server, messages, structured_outputs={"regex": "[a-f]{3}"}, **fields)
    assert (reply["reasoning"], reply["reasoning_loop"], reply["finish_reason"]) == ("z" * 40, True, "stop")
    tokens = tokenizer().encode(f"{reply['reasoning']}\n</think>{reply['content']}")
    rows = logprobs_of(model, prompt_for(messages), tokens)[-2:]
    allowed = torch.tensor(tokenizer().encode("abcdef"))
    found = [entry["logprob"] for entry in reply["logprobs"]["content"][-3:-1]]
    assert found == pytest.approx(rows[:, allowed].log_softmax(-1).amax(-1).tolist(), abs=TOLERANCE)


def assert_counted(reply, model, prompt):
    """The processor `count` wrote the reply, and the logprobs are still the model's own."""
    assert_scored(reply, model, prompt)
    tokens = prompt["input_ids"][0, -2:].tolist()
    for length in range(len(reply["token_ids"])):
        tokens += tokenizer().encode(str((sum(tokens[-2:]) + length) % 10))
    assert reply["token_ids"] == tokens[2:]
