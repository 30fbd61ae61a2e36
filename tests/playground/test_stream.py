"""The page while a reply streams. Each stream is held or endless, so that no test races its end."""

import pytest
from playwright.sync_api import expect

from tests.support.client import wait_until
from tests.support.replay import say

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


@pytest.mark.slow
@pytest.mark.parametrize("colours", [True, False])
def test_a_long_text_is_laid_out_in_sections_and_copied_as_it_was_written(playground, colours):
    text = "A line.\n\n  Another.\n" * 150 + "paragraph " * 700 + ("information" * 5 + "🦩") * 150 + " end"
    playground.field("Colour tokens").set_checked(colours)
    playground.send(say(text, step=64))
    assert max(map(len, playground.answer.locator(".section").all_text_contents())) < 6100
    assert playground.answer.evaluate(SELECTED) == text
