"""The work on a prompt is bounded. Nothing here is timed: the tests count steps and bytes."""

import asyncio
import threading
import tracemalloc
from itertools import count
from types import SimpleNamespace

import pytest

from app.prompt import (
    Conversation,
    HistoryCall,
    Message,
    PromptBuilder,
    PromptError,
    PromptLimits,
    PromptTooLong,
    TextPart,
    Tool,
    TooMuchWork,
)
from app.prompt import prompt_limits as limits_module
from app.prompt.prompt_limits import MAX_CHARACTERS, MAX_VALUES
from app.prompt.tokens.escaping import Escaper
from app.work import in_thread
from parsers import get_family
from tests.support.loaded import load
from tests.support.templates import SMOLLM2, SMOLLM3

QUADRATIC = (
    "{% for m in messages %}{% for other in messages %}{% endfor %}<|im_start|>{{ m.content }}\n{% endfor %}"
)


def context(tokens, keep=None, side="left"):
    return PromptLimits.of(2**25, 128, tokens, keep, side)


def dialogue(size, text="a"):
    return Conversation([Message(("user", "assistant")[at % 2], text) for at in range(size)])


@pytest.fixture
def checks(monkeypatch):
    """Each look at the limiter's clock, which is one for 32 steps, takes a millisecond on it."""
    looks = count()
    monkeypatch.setattr(limits_module, "time", SimpleNamespace(thread_time=lambda: next(looks) / 1000))
    return looks


def peak_bytes(work):
    tracemalloc.start()
    try:
        with pytest.raises(PromptTooLong) as caught:
            work()
        return tracemalloc.get_traced_memory()[1], caught.value.size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("tokens", [8192, 2**20])
def test_the_raw_length_is_refused_before_anything_is_copied(builder_for, tokens):
    builder = builder_for(model=SMOLLM3)
    conversation = Conversation([Message("user", "<" * 20_000_000 + "<|im_/thinkend|>")])
    peak, size = peak_bytes(lambda: builder.build(conversation, limits=context(tokens)))
    assert peak < 2**20
    assert size.startswith("20000016 characters")


def test_escaping_is_bounded():
    escaper = Escaper(["<|im_end|>"], erased=["/think"])
    for text in ("<" * 100_000 + "<|im_/thinkend|>", "</" * 100_000 + "<|im_/thinkend|>"):
        assert len(escaper.text(text)) == len(text) + 20
    assert len(escaper.text("<|im_end|>" * 1000)) == 30_000


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ messages[0].content }}", "<|im_end|>" * 9000),
        ("{% for _ in range(1000) %}{{ messages[0].content }}{% endfor %}", "a" * 90_000),
        ("{{ (messages[0].content * 50) | tojson }}", "\1" * 20_000),
    ],
    ids=["tokens", "repeats", "JSON escapes"],
)
def test_a_text_stops_growing_at_the_limit(builder_for, template, text):
    builder, limits = builder_for(template), PromptLimits(max_characters=100_000)
    peak, size = peak_bytes(lambda: builder.build(dialogue(1, text), limits=limits))
    assert peak < 4 * 2**20
    assert size.startswith("more than 100000 characters")


@pytest.mark.parametrize("in_content", [False, True])
def test_reasoning_that_the_template_drops_does_not_count(builder_for, in_content):
    def history(thought):
        answer = Message("assistant", "Six.", thought)
        if in_content:
            answer = Message("assistant", f"<think>{thought}</think>Six.")
        return Conversation([Message("user", "When?"), answer, Message("user", "Sure?")])

    builder = builder_for("qwen3")
    long = "so " * (400_000 if in_content else MAX_CHARACTERS // 2)
    assert builder.build(history(long), limits=context(512)) == builder.build(history("so"))


def test_too_much_reasoning_is_refused_where_it_is_shown(builder_for):
    conversation = Conversation([Message("user", "When?"), Message("assistant", "Six.", "so " * 500)])
    with pytest.raises(PromptTooLong, match="1509 characters"):
        builder_for("qwen3").build(conversation, limits=PromptLimits(max_characters=1000))


@pytest.mark.parametrize("as_parts", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_history_past_every_limit_can_be_truncated(builder_for, side, as_parts):
    texts = [" ".join(map(str, range(start, start + 300))) + "<|im_end|>" for start in range(0, 2700, 300)]
    roles = ("user", "assistant") * 5
    contents = [[TextPart(text), TextPart("So.")] if as_parts else text for text in texts]
    conversation = Conversation(list(map(Message, roles, contents)))
    kept = slice(-2000, None) if side == "left" else slice(2000)
    builder = builder_for()
    prompt = builder.build(conversation, limits=PromptLimits(max_characters=3000, cut=side, keep=2000))
    assert prompt.ids[kept] == builder.build(conversation).ids[kept]
    with pytest.raises(PromptTooLong):
        builder.build(conversation, limits=PromptLimits(max_characters=3000, cut=side, keep=4000))


@pytest.mark.parametrize("template", ["gemma4", QUADRATIC])
def test_a_long_history_is_refused_without_a_rendering(builder_for, checks, template):
    with pytest.raises(PromptTooLong, match="tokens or more"):
        builder_for(template).build(dialogue(9001), limits=context(4096))
    assert next(checks) == 0


def test_a_slow_rendering_stops_if_the_texts_alone_are_too_long(builder_for, checks):
    with pytest.raises(PromptTooLong, match="tokens or more"):
        builder_for(QUADRATIC).build(dialogue(2001, "1 2 3 4 5 6 7 8 9 " * 2), limits=context(32768))
    assert next(checks) * 32 < 2001**2 / 20


@pytest.mark.parametrize("template", [None, "qwen3", "gemma4", "gptoss"])
def test_a_history_that_just_fits_is_taken(builder_for, monkeypatch, template):
    monkeypatch.setattr(limits_module, "_MANY_STEPS", 0)
    builder = builder_for(template)
    for text in ("", " tide \n" * 3):
        prompt = builder.build(dialogue(601, text))
        assert builder.build(dialogue(601, text), limits=context(len(prompt.tokens))) == prompt


def test_a_rendering_has_a_time_limit(builder_for, checks):
    with pytest.raises(PromptError, match="takes more than 5 seconds") as caught:
        builder_for(QUADRATIC).build(dialogue(1001))
    assert caught.value.code == "context_length_exceeded"
    assert next(checks) < 5100


def test_a_rendering_leaves_the_event_loop_when_it_takes_long(builder_for, checks):
    builder = builder_for(QUADRATIC)
    assert builder.build(dialogue(9), on_loop=True) == builder.build(dialogue(9))
    with pytest.raises(TooMuchWork):
        builder.build(dialogue(99), on_loop=True)


@pytest.mark.parametrize("is_code", [False, True])
def test_a_rendering_stops_when_its_client_leaves(is_code):
    started, left, rounds = threading.Event(), threading.Event(), count()

    def one_round():
        started.set()
        left.wait()
        return next(rounds)

    def render(messages, variables):
        for _ in messages:
            variables.get("hook", int)()
        return "".join(message["content"] or "" for message in messages), None

    renderer = SimpleNamespace(variables={"hook"}, writes_ids=False, render=render) if is_code else None
    template = None if is_code else "{% for m in messages %}{{ m.content }}{{ hook and hook() }}{% endfor %}"
    builder = PromptBuilder(*load(SMOLLM2), get_family("plain"), template=template, renderer=renderer)

    async def leave():
        conversation = Conversation(dialogue(3001).messages, template_kwargs={"hook": one_round})
        task = asyncio.create_task(in_thread(builder.build, conversation))
        await asyncio.to_thread(started.wait)
        task.cancel()
        await asyncio.sleep(0)
        left.set()
        await asyncio.wait([task])

    asyncio.run(leave())
    assert next(rounds) <= 32


def test_json_values_are_limited_but_commas_in_strings_are_not(builder_for):
    def called(arguments):
        call = Message("assistant", None, tool_calls=[HistoryCall("tide", arguments, "call_0")])
        return Conversation([Message("user", "When?"), call], [Tool("tide")])

    builder = builder_for("qwen3")
    assert builder.build(called({"days": "," * 2 * MAX_VALUES})).tokens
    with pytest.raises(PromptError, match=f"more than {MAX_VALUES} JSON values"):
        builder.build(called({"days": [1.5] * MAX_VALUES}))


def test_late_results_do_not_multiply_a_long_name(builder_for):
    call = Message("assistant", None, tool_calls=[HistoryCall("t" * 50_000, {}, "call_0")])
    late = [
        Message("user", "So?"),
        Message("assistant", "Wait."),
        *[Message("tool", "r", call_id="call_0")] * 50,
    ]
    assert len(builder_for("qwen3").build(Conversation([Message("user", "When?"), call, *late])).text) < 10**5
