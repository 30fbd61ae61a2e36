"""The page while a reply streams. Each stream is held or endless, so that no test races its end."""

import pytest
from playwright.sync_api import expect

from tests.support.client import wait_until
from tests.support.replay import say, saying

# A server that is always ahead of the page: each read has more chunks, and even an abort doesn't end them.
FLOOD = """() => {
  const entry = { bytes: [...new TextEncoder().encode("word ")], logprob: -1, top_logprobs: [] };
  const choice = { index: 0, delta: { content: "word " }, logprobs: { content: [entry] } };
  const frames = new TextEncoder().encode(`data: ${JSON.stringify({ choices: [choice] })}\\n\\n`.repeat(100));
  const flood = new Response(new ReadableStream({ pull: (stream) => stream.enqueue(frames) }));
  const real = fetch;
  window.fetch = async (url, options) => (options.method === "POST" ? flood : real(url, options));
}"""
SELECTED = "block => { getSelection().selectAllChildren(block); return getSelection().toString(); }"


def test_a_stream_shows_its_speed_and_can_be_stopped(playground, hermes, allow):
    playground.start(say("One two three four five six"))
    allow(2)
    expect(playground.answer).to_have_text("One two")
    playground.page.wait_for_timeout(150)  # A rate needs at least 100 ms.
    allow(2)
    expect(playground.answer).to_have_text("One two three four")
    expect(playground.reply.locator(".figures")).to_contain_text("tokens/s")
    playground.message.press("Escape")
    expect(playground.reply).to_contain_text("Stopped.")
    wait_until(hermes.is_idle)
    expect(playground.answer).to_have_text("One two three four")
    expect(playground.button("Send")).to_be_visible()


def test_a_stream_that_is_faster_than_the_page_is_shown_and_can_be_stopped(playground):
    playground.page.evaluate(FLOOD)
    playground.start("Go on for ever")
    expect(playground.answer).to_be_visible()
    playground.message.press("Escape")
    expect(playground.reply).to_have_attribute("aria-busy", "false")
    expect(playground.reply.locator(".warning").last).to_have_text("Stopped.")


def test_escape_closes_a_tooltip_before_it_stops_the_reply(playground, allow):
    playground.start(say("One two three four"))
    allow(2)
    expect(playground.answer).to_have_text("One two")
    playground.answer.locator(".token").first.hover()
    expect(playground.tooltip).to_be_visible()
    for _ in ("pressed", "held"):
        playground.page.keyboard.down("Escape")
    playground.page.keyboard.up("Escape")
    expect(playground.tooltip).to_be_hidden()
    allow(1)
    expect(playground.answer).to_have_text("One two three")
    playground.page.keyboard.press("Escape")
    expect(playground.reply).to_contain_text("Stopped.")


@pytest.mark.slow
def test_a_reply_that_stands_still_says_what_is_known_of_the_cause(playground, allow):
    playground.start(say("One two three"))
    allow(1)
    expect(playground.answer).to_have_text("One")
    line = playground.reply.get_by_role("status")
    playground.skip_an_hour()
    expect(line).to_have_text("The reply waits for the server.")
    paused = {"error": {"message": "The engine is paused. Try again when it is resumed."}}
    playground.page.route("**/ready", lambda route: route.fulfill(status=503, json=paused))
    expect(line).to_have_text("The reply waits. The engine is paused.")
    playground.page.unroute("**/ready")
    expect(line).to_have_text("The server is ready again. The reply will go on.")
    allow(3)
    playground.wait_done()
    expect(line).to_be_hidden()


@pytest.mark.slow
def test_every_choice_has_a_card_while_it_waits_for_room(playground, hermes, allow):
    with hermes.open_stream(messages=saying("la ", repeat=99), n=3):
        wait_until(lambda: hermes.metric("prefrontal_open_sequences") == 3)
        playground.field("Choices").fill("3")
        playground.start(say("One two three"))
        waiting = playground.reply.locator(".choice.waiting")
        expect(waiting).to_have_count(3)
        allow(2)
        expect(playground.answer).to_have_text(["One two", "", ""])
        expect(waiting).to_have_count(2)
        shown = "parts => getComputedStyle(parts, '::before').content"
        assert "Waiting" in waiting.last.locator(".parts").evaluate(shown)
        playground.button("Stop").click()
        playground.wait_done()
        assert "Nothing" in waiting.last.locator(".parts").evaluate(shown)
    wait_until(hermes.is_idle)


@pytest.mark.slow
@pytest.mark.parametrize("colours", [True, False])
def test_a_long_text_is_laid_out_in_sections_and_copied_as_it_was_written(playground, colours):
    text = "A line.\n\n  Another.\n" * 150 + "paragraph " * 700 + ("information" * 5 + "🦩") * 150 + " end"
    playground.field("Colour tokens").set_checked(colours)
    playground.send(say(text, step=64))
    assert max(map(len, playground.answer.locator(".section").all_text_contents())) < 6100
    assert playground.answer.evaluate(SELECTED) == text
