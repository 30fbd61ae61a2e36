"""Qwen3.5, a hybrid model with a vision tower, under tensor parallelism and with drafts from its MTP head."""

import io
import json
from functools import partial

import pytest
from PIL import Image

from tests.gpu.serving import tiny_models
from tests.gpu.serving.harness import (
    GENERATING,
    across_sigkill,
    ask,
    ask_whole,
    assert_counted,
    assert_greedy,
    assert_limited,
    assert_loop_closed,
    assert_prompt_scored,
    limits,
    prompt_for,
    serve,
    together,
    workers_of,
)
from tests.support.chat import user
from tests.support.decisions import DECISIONS, predicate
from tests.support.pictures import chat_image, text, written

pytestmark = pytest.mark.slow

QUESTION = [user("When is high tide?")]
STORY = "The tide turns twice a day, and the boats go out with it. "


@pytest.fixture(scope="module")
def model(folder):
    return tiny_models.hybrid(folder)


@pytest.fixture(scope="module")
def server(folder, model):
    drafts = json.dumps({"method": "mtp", "num_speculative_tokens": 2})
    flags = ["--tensor-parallel-size", 2, "--speculative-config", drafts, "--max-num-seqs", 2]
    # These workers are spawned, as on GPUs, so they must find our plug-ins by themselves.
    with serve(folder, *GENERATING, *flags, VLLM_WORKER_MULTIPROC_METHOD="spawn") as server:
        yield server


def about_image(word):
    """A conversation with an image of this word, and its inputs as transformers makes them."""
    image = written(word, (128, 64))
    messages = [user([chat_image(image), text("Read it.")])]
    prompt = tiny_models.tokenizer().apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = tiny_models.processor()(text=prompt, images=Image.open(io.BytesIO(image)), return_tensors="pt")
    return messages, inputs


def test_right_and_wrong_drafts_leave_the_tokens_of_transformers(server, model):
    assert_greedy(ask(server, QUESTION, max_tokens=16), model, prompt_for(QUESTION))
    accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    assert 0 < accepted < server.metric("vllm:spec_decode_num_draft_tokens_total")


def test_a_prompt_is_scored(server, model):
    assert_prompt_scored(server, model, prompt_for(QUESTION))


def test_a_budget_a_grammar_and_a_processor_hold_against_drafts(server, model):
    limited, counted = together(
        partial(ask, server, QUESTION, **limits(5, 4)),
        partial(ask, server, QUESTION, logits_processors=[{"name": "count"}]),
    )
    assert_limited(limited, model, prompt_for(QUESTION), 5, 4)
    assert_counted(counted, model, prompt_for(QUESTION))


def test_both_ranks_close_a_loop_at_the_same_token(server, model):
    assert_loop_closed(server, model, QUESTION)


def test_the_prefix_cache_restores_both_kinds_of_layer(server, model):
    messages = [user(2 * STORY)]
    first, again = (ask_whole(server, messages, max_tokens=4) for _ in range(2))
    assert first["cached_tokens"] == 0 < again["cached_tokens"]
    for reply in (first, again):
        assert_greedy(reply, model, prompt_for(messages))


def test_questions_share_their_input_in_both_kinds_of_layer(server):
    text = "Fog lies on the water until noon, and no ferry leaves before the wind has cleared it all away."
    usage = server.post(DECISIONS, input=text, questions=list(map(predicate, "abcde")))["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] >= 3 * len(text)


def test_images_pass_the_vision_tower_and_are_not_mixed_up(server, model):
    """The prompts have the same tokens. The last image has been sent before, so its tensors are left out."""
    for word in ("EBB", "FLOOD", "EBB"):
        messages, inputs = about_image(word)
        assert_greedy(ask(server, messages, max_tokens=3), model, inputs)


def test_replies_go_on_after_one_worker_is_killed(server, model):
    messages, inputs = about_image("EBB")
    limited, counted = across_sigkill(
        server,
        partial(ask, server, messages, **limits(12, 8)),
        partial(ask, server, QUESTION, logits_processors=[{"name": "count"}], max_tokens=20),
        victim=workers_of(server)[1],
    )
    assert_limited(limited, model, inputs, 12, 8)
    assert_counted(counted, model, prompt_for(QUESTION))
