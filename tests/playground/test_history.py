"""What a request holds is what the page shows."""

import pytest
from playwright.sync_api import expect

from tests.playground.driver import CHAT, chunk, weather_call
from tests.support.replay import say

pytestmark = pytest.mark.slow


def roles(body):
    return [message["role"] for message in body["messages"]]


def hold_requests(playground):
    """Until `unroute`, no request for a reply is answered."""
    playground.page.route(CHAT, lambda route: None)


def test_an_earlier_turn_keeps_the_choice_that_the_chat_went_on_from(playground):
    second = {"choices": [{"index": 1, "delta": {"content": "second"}}]}
    playground.answer_with(chunk(content="first"), second, "[DONE]")
    playground.send("Pick")
    playground.field("Choice 2").check()
    playground.send("Go on")
    playground.turns.first.get_by_text("Choice 1").click(force=True)
    assert playground.send("And on")["messages"][1]["content"] == "second"


def test_a_refusal_leaves_the_choices_open(playground):
    playground.field("Choices").fill("2")
    playground.send("Pick")
    playground.page.route(CHAT, lambda route: route.fulfill(status=400, json={"error": {"message": "No."}}))
    playground.start("Go on")
    expect(playground.problem).to_have_text("No.")
    expect(playground.field("Choice 2")).to_be_enabled()


def test_with_an_empty_box_the_preview_has_no_empty_message(playground):
    playground.button("Copy as curl").click()
    expect(playground.problem).to_have_text("Write a message first.")
    playground.send("Hello")
    assert playground.curl_body() == playground.exchange(playground.button("Regenerate").click)


@pytest.mark.parametrize(("message", "button"), [("", "Send results"), ("", "Send"), ("And Lima?", "Send")])
def test_a_typed_result_is_previewed_and_sent(playground, message, button):
    playground.field("Offer tools").check()
    playground.send(say(weather_call("Oslo")))
    playground.field("Result").fill("deep snow")
    playground.message.fill(message)
    assert "deep snow" in playground.view(playground.button("Preview prompt"))
    previewed = playground.curl_body()
    assert playground.exchange(playground.button(button).click) == previewed
    assert roles(previewed) == ["user", "assistant", "tool", *(["user"] if message else [])]
    expect(playground.turns.last).to_contain_text(f"deep snow{message}")


def test_a_message_may_pass_over_a_call(playground):
    playground.field("Offer tools").check()
    playground.send(say(weather_call("Oslo")))
    assert roles(playground.send("Never mind")) == ["user", "assistant", "user"]


def test_a_double_click_is_one_action(playground, allow):
    playground.message.fill(say("One two three"))
    playground.button("Send").dblclick()
    allow(2)
    expect(playground.answer).to_have_text("One two")
    playground.message.fill("My draft")
    playground.button("Stop").dblclick(delay=100)
    expect(playground.reply).to_contain_text("Stopped.")
    expect(playground.turns).to_have_count(1)
    expect(playground.message).to_have_value("My draft")


def test_a_stop_before_the_first_token_leaves_the_chat_as_it_was(playground):
    playground.send(say("Old reply"))
    hold_requests(playground)
    for start in (playground.button("Regenerate").click, lambda: playground.start("Too soon")):
        playground.request_of(start)
        playground.button("Stop").click()
        expect(playground.answer).to_have_text("Old reply")
    expect(playground.message).to_have_value("Too soon")
    playground.page.unroute(CHAT)
    assert roles(playground.send("Next")) == ["user", "assistant", "user"]


def test_a_failure_before_the_first_token_leaves_the_chat_as_it_was(playground):
    playground.answer_with(chunk(role="assistant", content=""), {"error": {"message": "The engine stopped."}})
    playground.start("Keep me")
    expect(playground.problem).to_have_text("The engine stopped.")
    expect(playground.turns).to_have_count(0)
    expect(playground.message).to_have_value("Keep me")


def test_a_new_chat_before_the_first_token_stays_new(playground):
    playground.send("Old chat")
    hold_requests(playground)
    playground.request_of(playground.button("Regenerate").click)
    playground.button("New chat").click()
    expect(playground.button("Send")).to_be_visible()
    expect(playground.turns).to_have_count(0)
