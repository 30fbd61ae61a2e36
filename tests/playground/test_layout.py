"""What is in view and within reach, on a desktop and on a phone."""

import re

import pytest
from playwright.sync_api import expect

from tests.playground.driver import DESKTOP, PHONE, card, chunk, weather_call
from tests.support.replay import say

pytestmark = pytest.mark.slow
LONG = "First\n" + "line\n" * 120 + "Last"


@pytest.mark.parametrize("width", [1280, 390])
def test_a_long_word_wraps_in_the_message_box(playground, width):
    playground.page.set_viewport_size({"width": width, "height": 664})
    before = playground.button("Send").bounding_box()
    playground.message.fill(f"https://example.com/{'0123456789abcdef' * 40}")
    assert playground.button("Send").bounding_box() == pytest.approx(before, abs=1)
    assert playground.overflow() == 0


def test_a_phone_needs_no_sideways_scrolling(playground):
    playground.page.set_viewport_size({"width": 340, "height": 640})
    playground.button("Settings").click()
    playground.field("Choices").fill("2")
    playground.field("Offer tools").check()
    playground.button("Settings").click()
    playground.send(say(f"<think>{'a' * 200}</think>{'b' * 200}{weather_call('c' * 200)}"))
    assert playground.overflow() == 0
    expect(playground.reply.locator(".figures")).to_be_in_viewport()
    expect(playground.reply.locator(".figures")).to_have_text(re.compile(r"First token [\d.]+ m?s"))


def test_on_a_phone_every_control_fits_a_finger(playground):
    playground.field("Offer tools").check()
    playground.page.set_viewport_size(PHONE)
    playground.send(say(f"<think>Hm.</think>{weather_call('Oslo')}"))
    controls = playground.page.locator(":is(button, summary, select, label.check, .segments label):visible")
    for _ in ("the chat", "the settings"):
        boxes = [control.bounding_box() for control in controls.all()]
        assert min(min(box["width"], box["height"]) for box in boxes) >= 44
        playground.button("Settings").click()


@pytest.mark.parametrize("lines_before", [0, 8, 30])
def test_a_tall_tooltip_leaves_its_token_visible(playground, lines_before):
    playground.page.set_viewport_size(PHONE)
    parts = [{"bytes": [byte], "logprob": -1} for byte in "𓀀".encode()]
    glyph = chunk(content="𓀀")
    glyph["choices"][0]["logprobs"] = {"content": [part | {"top_logprobs": parts} for part in parts]}
    playground.answer_with(chunk(content="line\n" * lines_before), glyph, "[DONE]")
    playground.send("Hello")
    playground.next_frame()
    playground.answer.locator(".token").hover()
    expect(playground.tooltip).to_be_in_viewport(ratio=1)
    token, tooltip = playground.answer.locator(".token").bounding_box(), playground.tooltip.bounding_box()
    assert tooltip["y"] >= token["y"] + token["height"] or tooltip["y"] + tooltip["height"] <= token["y"]


def test_a_long_reasoning_unfolds_with_its_start_in_view(playground):
    playground.send(say(f"<think>{LONG}</think>Done.", step=64))
    summary = playground.reply.get_by_text("Reasoning", exact=True)
    for _ in ("fold", "unfold"):
        summary.click()
        playground.next_frame()
    expect(playground.reasoning.locator(".token").first).to_be_in_viewport()


def test_the_end_of_a_reply_stays_in_view_as_the_message_grows(playground):
    playground.send(say(LONG, step=64))
    playground.next_frame()
    playground.message.fill("line\n" * 8)
    expect(playground.button("Regenerate")).to_be_in_viewport()


def test_the_keys_reach_the_tokens_of_a_long_reply_wherever_the_mouse_lies(playground):
    playground.send(say(LONG, step=64))
    playground.next_frame()
    sampled = playground.tooltip.locator(".sampled td").first
    playground.button("Prompt").press("Shift+Tab")
    expect(playground.tooltip).to_be_visible()
    expect(playground.answer.locator(".inspected")).to_be_in_viewport()

    playground.answer.locator(".token", has_text="line").nth(-8).hover()
    for key, token in (("Home", '"First"'), ("End", '"Last"')):
        playground.page.keyboard.press(key)
        playground.page.wait_for_timeout(300)  # The browser looks under the mouse a moment after a scroll.
        expect(sampled).to_have_text(token)


@pytest.mark.parametrize("size", [DESKTOP, PHONE])
def test_the_clamp_the_marked_choice_and_its_result_box_are_in_view_after_a_long_reply(
    playground, hermes, size
):
    playground.field("Choices").fill("9")
    playground.field("Offer tools").check()
    playground.page.set_viewport_size(size)
    # The marked choice is the shortest.
    hermes.core.stub.queued.extend(
        say(LONG * times + weather_call("Oslo"), step=64) for times in (1, 3, 3, 3)
    )
    playground.send("Go")
    for part in (
        playground.reply.locator(".adjustments"),
        playground.field("Choice 1"),
        playground.field("Result").first,
        playground.reply.get_by_role("button", name="Send results"),
        playground.button("Regenerate"),
    ):
        expect(part).to_be_in_viewport(ratio=0.95)
    assert playground.overflow() == 0
    playground.field("Choice 4").check()
    playground.field("Result").last.focus()
    expect(playground.field("Result").last).to_be_in_viewport(ratio=0.5)


def test_a_card_stays_at_its_end_when_its_width_changes(playground):
    playground.field("Choices").fill("4")
    playground.field("Offer tools").check()
    playground.send(say("Some words about the weather. " * 60 + weather_call("Oslo"), step=64))
    for size in (DESKTOP, PHONE, DESKTOP):
        playground.page.set_viewport_size(size)
        playground.next_frame()
        expect(playground.field("Result").first).to_be_in_viewport(ratio=0.95)


def test_a_clamp_stays_in_view_above_one_long_reply(playground):
    playground.field("Max tokens").fill("999999")
    playground.send(say(LONG, step=64))
    expect(playground.answer.locator(".token").last).to_be_in_viewport()
    expect(playground.reply.locator(".adjustments")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("width", [1280, 390, 320])
def test_a_status_of_any_length_can_be_read_whole(blank, hermes, width):
    blank.page.set_viewport_size({"width": width, "height": 664})
    blank.list_models([card("team/" + "Model" * 40)]).open(hermes.url).wait_ready()
    expect(blank.status).to_be_in_viewport(ratio=1)
    assert blank.status.evaluate("status => status.scrollWidth <= status.clientWidth")
    assert blank.overflow() == 0
