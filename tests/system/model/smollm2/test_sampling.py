"""Each sampling parameter reaches the engine, checked against reference arithmetic on the real model."""

from collections import Counter

import pytest
import torch

from tests.support.client import wait_until

PATH = "/v1/completions"
LOOP = "one two one two one two one two one"
OPEN = "My favourite animal is the"
EOS = 2

pytestmark = pytest.mark.slow


@pytest.fixture
def generate(smollm2):
    def outputs(prompt, **fields):
        reply = smollm2.post(PATH, prompt=prompt, return_token_ids=True, **{"max_tokens": 8} | fields)
        return [choice["token_ids"] for choice in reply["choices"]]

    return outputs


def penalised(logits, prompt, output, presence_penalty=0, frequency_penalty=0, repetition_penalty=1):
    for token in set(prompt + output):
        logits[token] *= repetition_penalty ** (-1 if logits[token] > 0 else 1)
    for token, count in Counter(output).items():
        logits[token] -= presence_penalty + frequency_penalty * count
    return logits


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": -2}, {"frequency_penalty": 2}, {"repetition_penalty": 1.8}], ids=str
)
def test_penalties(generate, reference, penalty):
    prompt = reference.tokenizer.encode("The sea, the sky, the" if "presence_penalty" in penalty else LOOP)
    (output,) = generate(prompt, temperature=0, max_tokens=12, **penalty)
    steps = reference.steps(prompt, output)
    assert output != [logits.argmax().item() for logits, _ in steps]
    assert output == [
        penalised(logits, prompt, before, **penalty).argmax().item() for logits, before in steps
    ]


def test_logit_bias_is_added(generate, reference):
    prompt = reference.tokenizer.encode(OPEN)
    (best, second), (first_id, second_id) = (each.tolist() for each in reference.logits(prompt)[-1].topk(2))
    for margin, winner in ((-0.01, first_id), (0.01, second_id)):
        bias = {second_id: best - second + margin}
        assert generate(prompt, temperature=0, max_tokens=1, logit_bias=bias) == [[winner]]


def test_allowed_token_ids(generate, reference):
    prompt, allowed = reference.tokenizer.encode(OPEN), list(range(1000, 1020))
    (output,) = generate(prompt, temperature=0, max_tokens=4, allowed_token_ids=allowed)
    assert output == [allowed[logits[allowed].argmax()] for logits, _ in reference.steps(prompt, output)]


def test_bad_words(generate, reference):
    prompt, (two,) = reference.tokenizer.encode(LOOP), reference.tokenizer.encode(" two")
    best = reference.logits(prompt)[-1].topk(2).indices.tolist()
    assert best[0] == two
    assert generate(prompt, temperature=0, max_tokens=1, bad_words=["two"]) == [[best[1]]]


def test_min_tokens_and_ignore_eos(generate):
    fields = {"temperature": 0, "max_tokens": 5, "logit_bias": {EOS: 100}}
    (output,) = generate(OPEN, min_tokens=3, **fields)
    assert (len(output), output.index(EOS)) == (4, 3)
    assert generate(OPEN, ignore_eos=True, **fields) == [[EOS] * 5]


def draws(generate, prompt, **fields):
    outputs = (generate(prompt, max_tokens=1, n=16, seed=seed, **fields) for seed in (0, 100, 200, 300))
    return Counter(token for batch in outputs for (token,) in batch)


@pytest.mark.parametrize("name", ["top_k", "top_p", "min_p"])
def test_filters_keep_exactly_their_tokens(generate, reference, name):
    prompt = reference.tokenizer.encode(OPEN)
    chances, tokens = (reference.logits(prompt)[-1] / 1.5).softmax(-1).topk(4)
    value = {
        "top_k": 3,
        "top_p": chances[:2].sum() + chances[2] / 2,
        "min_p": chances[2:].mean() / chances[0],
    }[name]
    fields = {name: value if name == "top_k" else value.item()}
    assert set(draws(generate, prompt, temperature=1.5, **fields)) == set(tokens[:3].tolist())


@pytest.mark.parametrize("temperature", [0.25, 2])
def test_temperature_divides_the_logits(generate, reference, temperature):
    prompt = reference.tokenizer.encode(OPEN)
    (best, second), tokens = (each.tolist() for each in reference.logits(prompt)[-1].topk(2))
    fields = {"allowed_token_ids": tokens, "logit_bias": {tokens[0]: second - best + 1}}
    share = draws(generate, prompt, temperature=temperature, **fields)[tokens[0]] / 64
    assert share == pytest.approx(torch.tensor(1 / temperature).sigmoid().item(), abs=0.15)


def test_a_seed_repeats_and_its_choices_differ(generate):
    outputs = generate(OPEN, seed=-2, n=3, temperature=1.5)
    assert outputs == generate(OPEN, seed=-2, n=3, temperature=1.5)
    assert len(set(map(tuple, outputs))) == 3


def test_masking_every_token_does_not_stop_the_engine(smollm2, generate):
    restarts = smollm2.metric("prefrontal_engine_restarts_total")
    fields = {"allowed_token_ids": [EOS], "min_tokens": 2, "max_tokens": 3, "logprobs": 2}
    assert smollm2.http.post(PATH, json={"prompt": OPEN, **fields}).status_code in (200, 400)
    assert generate(OPEN, max_tokens=1)
    assert smollm2.metric("prefrontal_engine_restarts_total") == restarts


def test_a_chosen_processor_runs_and_is_timed(smollm2, generate):
    chosen = [{"name": "say", "args": {"ids": [70, 71, 72]}}]
    assert generate(OPEN, max_tokens=3, n=2, logits_processors=chosen) == [[70, 71, 72]] * 2
    wait_until(lambda: smollm2.metric("prefrontal_processor_seconds_total", processor="say") > 0)


def test_a_processor_that_raises_fails_only_its_own_request(smollm2):
    def complete(**fields):
        return smollm2.http.post(PATH, json={"prompt": LOOP, "temperature": 0, **fields})

    with smollm2.http.stream(
        "POST", PATH, json={"prompt": LOOP, "temperature": 0, "stream": True}
    ) as bystander:
        response = complete(logits_processors=[{"name": "explode"}])
        assert '"finish_reason":"length"' in bystander.read().decode()
    assert (response.status_code, response.json()["error"]["code"]) == (500, "processor_error")
    assert "secret" not in response.text + smollm2.log

    events = smollm2.events(PATH, prompt=OPEN, logits_processors=[{"name": "say", "args": {"ids": [70] * 4}}])
    assert events[-1]["error"]["code"] == "processor_error"
    assert not any(event["choices"][0]["finish_reason"] for event in events[:-1])
