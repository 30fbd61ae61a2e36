"""Listed tokens, the whole vocabulary and decisions on real weights, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.chat import COMPLETIONS
from tests.support.client import wait_until
from tests.support.decisions import choice, predicate, score
from tests.support.server import Server

pytestmark = pytest.mark.slow

TOLERANCE = 1e-3
PROMPT = "The harbour at low tide is"
VOCABULARY = 49152
INPUT = "The kettle that I bought last week leaks, and its lid is cracked. I would like my money back. " * 2


@pytest.fixture(scope="module")
def server():
    with Server.smollm2("--max-logprobs", -1) as server:
        yield server.wait_ready()


def by_id(top):
    return {int(name.removeprefix("token_id:")): value for name, value in top.items()}


def complete(server, **fields):
    fields = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "return_token_ids": True} | fields
    return server.post(COMPLETIONS, prompt=PROMPT, return_tokens_as_token_ids=True, **fields)["choices"][0]


def assert_scored(reference, reply, expected_ids):
    """`expected_ids` gives the alternatives for a row of logprobs."""
    prompt, output = reply["prompt_token_ids"], reply["token_ids"]
    rows = reference.logits(prompt + output)[len(prompt) - 1 : -1].log_softmax(-1)
    for token, top, row in zip(output, reply["logprobs"]["top_logprobs"], rows, strict=True):
        top, ids = by_id(top), [*dict.fromkeys([token, *expected_ids(row)])]
        assert list(top) == ids or (len(ids) == VOCABULARY and top.keys() == set(ids))
        assert (row[list(top)] - row.new_tensor(list(top.values()))).abs().max() < TOLERANCE


def test_requests_of_each_width_share_steps_and_keep_their_own_logprobs(server, reference):
    many = list(range(3000, 3256))
    cases = [
        ({"logprobs": 3}, lambda row: row.topk(3).indices.tolist()),
        ({"logprobs": 5, "logprob_token_ids": [0, 49151, 253]}, lambda _: [0, 49151, 253]),
        ({"logprobs": 0, "logprob_token_ids": many}, lambda _: many),
        ({"logprobs": -1}, lambda _: range(VOCABULARY)),
        ({"logprobs": 0}, lambda _: []),
    ]
    with ThreadPoolExecutor(len(cases)) as pool:
        replies = list(pool.map(lambda case: complete(server, **case[0]), cases))
    for reply, (_, expected_ids) in zip(replies, cases, strict=True):
        assert_scored(reference, reply, expected_ids)


def test_a_prompt_is_scored_over_the_whole_vocabulary(server, reference):
    reply = complete(server, max_tokens=1, prompt_logprobs=-1, logprobs=-1, echo=True)
    rows = reference.logits(reply["prompt_token_ids"])[:-1].log_softmax(-1)
    echoed = reply["logprobs"]["top_logprobs"][:-1]
    assert reply["prompt_logprobs"][0] is echoed[0] is None
    for scores, top, row in zip(reply["prompt_logprobs"][1:], echoed[1:], rows, strict=True):
        values = [scores[str(token)]["logprob"] for token in range(VOCABULARY)]
        assert (row - row.new_tensor(values)).abs().max() < TOLERANCE
        assert by_id(top) == dict(enumerate(values))
        assert scores[str(row.argmax().item())]["rank"] == 1


def test_listed_tokens_are_for_the_output_and_not_for_the_echo(server):
    tops = complete(server, max_tokens=1, echo=True, logprobs=2, logprob_token_ids=[7] * 9)["logprobs"][
        "top_logprobs"
    ]
    assert all(len(top) in (2, 3) and 7 not in by_id(top) for top in tops[1:-1])
    assert list(by_id(tops[-1]))[1:] == [7]


def test_decisions_are_the_shares_that_transformers_gives_the_labels(server, reference):
    questions = [
        predicate("Does the customer ask for a refund?"),
        choice("billing", "returns", "recruiting", instructions="Which team?"),
        score("calm", "annoyed", "furious", instructions="How angry?"),
    ]
    how = "Answer with the {} of the best option, and nothing else.".format
    endings = [
        "Does the customer ask for a refund?\n"
        "Answer with one word: Yes if that holds for the input above, or else No.",
        f"Which team?\nOptions:\nA. billing\nB. returns\nC. recruiting\n{how('letter')}",
        f"How angry?\nOptions:\n0. calm\n1. annoyed\n2. furious\n{how('number')}",
    ]
    labels = [[("Yes", "yes", "YES"), ("No", "no", "NO")], "ABC", "012"]
    reply = server.openai.decisions.create(model=server.model, input=INPUT, questions=questions)
    tokenizer, lengths = reference.tokenizer, []
    for answer, ending, options in zip(reply.answers, endings, labels, strict=True):
        messages = [{"role": "user", "content": f"{INPUT}\n\nQuestion: {ending}"}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        lengths.append(len(prompt))
        row = reference.logits(prompt)[-1].softmax(-1)
        spellings = [[tokenizer.encode(s + text) for text in texts for s in ("", " ")] for texts in options]
        masses = [sum(row[ids[0]].item() for ids in each if len(ids) == 1) for each in spellings]
        shares = [mass / sum(masses) for mass in masses]
        if answer.type == "predicate":
            assert answer.probability == pytest.approx(shares[0], abs=1e-4)
        else:
            assert [each.probability for each in answer.probabilities] == pytest.approx(shares, abs=1e-4)
            assert answer.confidence == pytest.approx(max(masses), abs=1e-4)
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (sum(lengths), 3)
    assert reply.usage.input_tokens_details.cached_tokens >= 2 * len(tokenizer.encode(INPUT))


def test_listed_tokens_are_scored_after_a_restart(server, reference):
    resumed, tokens = server.metric("prefrontal_resumed_requests_total"), "vllm:generation_tokens_total"
    goal = server.metric(tokens) + 5
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(complete, server, max_tokens=80, logprobs=0, logprob_token_ids=[30, 28])
        wait_until(lambda: server.metric(tokens) >= goal)
        server.engines()[0].kill()
        assert_scored(reference, reply.result(), lambda _: [30, 28])
    assert server.metric("prefrontal_resumed_requests_total") == resumed + 1
