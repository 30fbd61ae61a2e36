"""The watch for loops, between vLLM's requests and our real logits editor.

`tests/gpu` has it in vLLM's scheduler, with preemption.
"""

import weakref
from array import array
from functools import cache
from itertools import cycle, islice

import pytest
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request, RequestStatus

from app.engine.constraints import GRACE, LIMIT_KEY, LOOP_KEY, limit_thinking
from app.engine.plugins.loop_watch import LoopWatch
from app.engine.token_cycles import LOOP_NOTICE, LOOP_TOKENS, LoopFinder
from app.generation.served_model import ThinkingLimits
from parsers import Parser, Start, get_family
from parsers.families import BUILT_IN
from tests.parsers.harness import TOOLS, Tokenizer
from tests.support.worker import Worker

TOKENIZERS = {markers: Tokenizer(markers) for markers in ("special", "text")}
SPECIAL = TOKENIZERS["special"]
LENGTH = 700


def new_request(limit, output=()):
    params = SamplingParams()
    limit_thinking(params, limit)
    request = Request("id", [0] * LENGTH, params, None)  # A loop in the prompt counts for nothing.
    request.append_output_token_ids(list(output))
    return request


def was_closed(limit, output, tokenizer=SPECIAL):
    return limit.watched.was_closed(array("i", output), tokenizer.vocabulary)


@cache
def _limits(tokenizer):
    return ThinkingLimits(tokenizer.vocabulary, lambda text: tokenizer.encode(text, seed=1))


def _worker(tokenizer):
    """A new one, since this tokenizer's vocabulary grows."""
    return Worker(tokenizer.vocabulary, slots=1, max_length=2 * LENGTH)


def limit_of(family="hermes", start=Start.OPEN, tokenizer=SPECIAL, budget=None, answer_at=None):
    return _limits(tokenizer).limit(
        get_family(family), start, has_tools=True, budget=budget, answer_at=answer_at, loop_delay=LOOP_NOTICE
    )


def looping(before="", repeated=" so", tokenizer=SPECIAL):
    """The tokens of a model that would never stop, and the position at which its cycle begins."""
    head = tokenizer.encode(before, seed=1) if before else []
    return head + list(islice(cycle(tokenizer.encode(repeated, seed=1)), LENGTH)), len(head)


def generate(limit, wishes, *, tokenizer=SPECIAL, step=1, resumed_at=0):
    """The output up to the last forced token, or all the wishes; and whether the watch gave a limit."""
    request, watch = new_request(limit, wishes[:resumed_at]), LoopWatch(tokenizer.vocabulary, step - 1)
    params, output = request.sampling_params, wishes[:resumed_at]
    own_limit = params.extra_args.get(LIMIT_KEY)
    watch.add(request)
    while params.extra_args.get(LIMIT_KEY) == own_limit:
        if len(output) == len(wishes):
            return output, False
        request.append_output_token_ids(wishes[len(output) : len(output) + step])
        output = list(request.output_token_ids)
        watch.after_step()
    worker, has_forced = _worker(tokenizer), False
    worker.add(0, [0], output, extra_args=params.extra_args)
    while len(output) < len(wishes):
        [token] = worker.forced({0: []})
        if token is None and has_forced:
            break
        has_forced |= token is not None
        output.append(wishes[len(output)] if token is None else token)
        worker.histories[0].append(output[-1])
    return output, True


def ending(limit):
    return [*limit.lead_in, *limit.closer]


@pytest.mark.sampled(8)
@pytest.mark.parametrize("markers", TOKENIZERS)
@pytest.mark.parametrize("family", [each for each in BUILT_IN if each.reasoning], ids=lambda each: each.name)
def test_in_every_family_a_loop_is_closed_and_an_answer_follows(family, markers):
    tokenizer = TOKENIZERS[markers]
    limit = limit_of(family.name, Start.UNDECIDED, tokenizer)
    wishes, start = looping(family.reasoning.opener + "First:", " wait, no.", tokenizer)
    output, _ = generate(limit, wishes, tokenizer=tokenizer)
    assert output == wishes[: start + LOOP_TOKENS] + ending(limit)
    output += tokenizer.encode("Done.")
    assert Parser(family, tokenizer.vocabulary, tools=TOOLS).parse(output).content == "Done."
    assert was_closed(limit, output, tokenizer)
    assert not was_closed(limit, wishes + ending(limit), tokenizer)


@pytest.mark.parametrize("step", [1, 4, LOOP_NOTICE + 1])
@pytest.mark.parametrize("resumed_at", [0, 300, 500, LOOP_TOKENS + 1])
def test_drafts_and_resuming_do_not_move_the_ending(step, resumed_at):
    limit = limit_of()
    expected = looping()[0][:LOOP_TOKENS] + ending(limit)
    wishes = expected[: LOOP_TOKENS + (resumed_at > LOOP_TOKENS)] + [0] * 9
    assert generate(limit, wishes, step=step, resumed_at=resumed_at) == (expected, True)


@pytest.mark.parametrize(
    ("family", "start", "before"),
    [
        ("hermes", Start.OPEN, "So.</think>Here:"),
        ("hermes", Start.UNDECIDED, "Here:"),
        ("hermes", Start.OPEN, 'So <tool_call>\n{"name": "put", "arguments": {"text": "'),
        ("qwen_xml", Start.OPEN, "So <tool_call>\n<function=put>\n<parameter=text>\n"),
        ("gpt_oss", Start.UNDECIDED, "<|channel|>final<|message|>"),
    ],
)
def test_a_loop_in_an_answer_or_a_call_is_left_alone(family, start, before):
    limit, (wishes, _) = limit_of(family, start), looping(before)
    assert LoopFinder().read(memoryview(array("i", wishes)))
    assert generate(limit, wishes) == (wishes, False)
    assert not was_closed(limit, wishes)


def test_so_is_one_in_arguments_that_come_before_the_name():
    limit, (wishes, _) = limit_of(), looping('So <tool_call>{"arguments": {"text": "')
    wishes = wishes[:600] + SPECIAL.encode('"}, "name": "put"}</tool_call>\n</think>')
    assert generate(limit, wishes)[0] == wishes
    assert not was_closed(limit, wishes)


def test_a_loop_of_markers_is_closed_after_the_grace():
    limit, (wishes, _) = limit_of(), looping(repeated="<tool_call>")
    output, _ = generate(limit, wishes)
    assert output == wishes[: LOOP_TOKENS + GRACE] + ending(limit)
    assert was_closed(limit, output)


def test_a_model_that_ends_its_own_loop_just_in_time_is_not_marked():
    limit = limit_of()
    wishes = looping()[0][: LOOP_TOKENS - 3] + ending(limit) + SPECIAL.encode("It is high tide.")
    assert generate(limit, wishes)[0] == wishes
    assert not was_closed(limit, wishes)


@pytest.mark.parametrize(
    ("limits", "length"), [({"budget": 505}, 504), ({"budget": 600}, 512), ({"answer_at": 600}, 512)]
)
def test_the_sooner_of_a_limit_and_a_loop_holds(limits, length):
    limit, (wishes, _) = limit_of(**limits), looping()
    output, _ = generate(limit, wishes)
    assert output == wishes[:length] + ending(limit)
    assert was_closed(limit, output) == (length == LOOP_TOKENS)


def test_workers_have_nothing_to_do_for_a_request_until_it_loops():
    request = new_request(limit_of())
    assert request.sampling_params.extra_args.keys() == {LOOP_KEY}
    LoopWatch(SPECIAL.vocabulary, 0).add(request)
    assert not _worker(SPECIAL).add(0, [0], extra_args=request.sampling_params.extra_args)


def test_a_finished_request_is_neither_limited_nor_kept():
    watch, finished, gone = LoopWatch(SPECIAL.vocabulary, 0), new_request(limit_of()), new_request(limit_of())
    watch.add(finished)
    watch.add(gone)
    finished.append_output_token_ids(looping()[0])
    finished.status = RequestStatus.FINISHED_ABORTED
    gone = weakref.ref(gone)
    assert gone() is None
    assert not any(watch.after_step() for _ in range(LENGTH))


def test_a_step_visits_few_of_the_requests_even_if_they_came_together(monkeypatch):
    watch, requests = LoopWatch(SPECIAL.vocabulary, 0), [new_request(limit_of()) for _ in range(256)]
    for request in requests:
        watch.add(request)
    reads, read = [], LoopFinder.read
    monkeypatch.setattr(LoopFinder, "read", lambda *arguments: reads.append(step) or read(*arguments))
    for step in range(1000):
        for request in requests:
            request.append_output_token_ids(step)
        watch.after_step()
    assert len(reads) < 4 * len(requests) and max(map(reads.count, reads)) <= 6
