"""A real model that a prefill has started in a loop, inside a think block."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from app.engine.token_cycles import LOOP_TOKENS
from tests.support.chat import streamed, user, whole
from tests.support.client import wait_until
from tests.support.server import Server

pytestmark = pytest.mark.slow

LINE = "Let me check that again.\n"


def turn(country, capital, checks=1, *, answers=True):
    answer = f"</think>\nThe capital of {country} is {capital}." if answers else ""
    written = f"<think>\nI recall that it is {capital}.\n{LINE * checks}{answer}"
    return [user(f"What is the capital of {country}?"), {"role": "assistant", "content": written}]


# It was never trained to reason, and takes `</think>` for the end of its turn unless it has seen examples.
STUCK = [*turn("Italy", "Rome"), *turn("Spain", "Madrid"), *turn("France", "Paris", 8, answers=False)]
# The budget of -1 turns the answer reserve off, which would close the block too.
FIELDS = {"continue_final_message": True, "temperature": 0, "max_tokens": 600, "thinking_budget": -1}


@pytest.fixture(scope="module")
def smollm2():
    """Its template has no think block, so the parser is named."""
    with Server.smollm2("--reasoning-parser", "think") as server:
        yield server.wait_ready()


def test_it_is_stopped_and_answers_even_across_a_restart(smollm2):
    with ThreadPoolExecutor() as pool:
        left_alone = pool.submit(whole, smollm2, STUCK, return_token_ids=True, **FIELDS)
        reply = streamed(smollm2, STUCK, **FIELDS)
        left_alone = left_alone.result()
        assert left_alone["reasoning_tokens"] == FIELDS["max_tokens"] and "reasoning_loop" not in left_alone
        assert (reply["reasoning_loop"], reply["reasoning_tokens"]) == (True, LOOP_TOKENS + 1)
        assert reply["reasoning"].startswith(LINE * 50)
        assert (reply["content"], reply["finish_reason"]) == ("The capital of France is Paris.", "stop")
        assert smollm2.metric("prefrontal_reasoning_loops_total") == 1

        goal = smollm2.metric("vllm:generation_tokens_total") + LOOP_TOKENS // 2
        broken = pool.submit(streamed, smollm2, STUCK, **FIELDS)
        wait_until(lambda: smollm2.metric("vllm:generation_tokens_total") >= goal, 300)
        smollm2.engines()[0].kill()
        assert broken.result() == reply


def test_repetition_detection_ends_a_loop_in_an_answer(smollm2):
    stuck = [STUCK[0], {"role": "assistant", "content": LINE * 8}]
    reply = whole(smollm2, stuck, repetition_detection={"max_pattern_size": 20, "min_count": 3}, **FIELDS)
    assert (reply["content"], reply["finish_reason"]) == (LINE * 3, "repetition")
