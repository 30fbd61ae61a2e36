"""What a user has typed or attached outlasts a reload and a new reply."""

import json

import pytest
from playwright.sync_api import expect

from tests.playground.driver import CHAT, weather_call
from tests.playground.test_images import hand_over, part, pick, picture, thumbnails
from tests.support.replay import say

slow = pytest.mark.slow


def regenerate(playground, hermes, *texts):
    hermes.core.stub.queued.extend(map(say, texts))
    playground.exchange(playground.button("Regenerate").click)


def test_a_reload_keeps_the_chat_the_marked_choice_a_typed_result_and_the_draft(playground, hermes):
    playground.field("System prompt").fill("Be brief.")
    playground.page.get_by_text("More", exact=True).click()
    playground.field("Seed").fill(str(2**63 - 1))
    playground.send(say("<think>Hm.</think>Hello 🦩."))
    playground.field("Offer tools").check()
    playground.field("Choices").fill("2")
    hermes.core.stub.queued.extend(say(weather_call(city)) for city in ("Oslo", "Lima"))
    sent = playground.send("Weather?")
    playground.field("Choice 2").last.check()
    playground.field("Result").last.fill("sun")
    playground.message.fill("My draft")
    shown, request = playground.turns.all_inner_texts(), playground.curl_body()

    playground.reload()
    assert (playground.turns.all_inner_texts(), playground.curl_body()) == (shown, request)
    assert [message["content"] for message in request["messages"][-2:]] == ["sun", "My draft"]
    command = playground.view(playground.reply.get_by_role("button", name="Copy as curl"))
    assert json.loads(command[command.index("{") : command.rindex("}") + 1]) == sent


@slow
def test_a_reload_keeps_large_images_and_a_new_chat_drops_them(seeing, tmp_path):
    """Together they are just within what the tab keeps, and more than the server takes."""
    large = [tmp_path / "one.png", tmp_path / "two.png"]
    for path in large:
        path.write_bytes(picture("a.png")["buffer"] + bytes(18 * 2**20 - 10_000))
    sent = picture("sent.png")
    hand_over(seeing, "paste", sent)
    seeing.send("Look")
    pick(seeing, *large)
    expect(thumbnails(seeing)).to_have_count(2)

    expect(thumbnails(seeing.reload())).to_have_count(2)
    seeing.page.unroute(CHAT)
    seeing.start("Too much")
    expect(seeing.problem).to_contain_text("Remove or shrink an image: one.png (18 MiB), two.png (18 MiB).")
    for path in large:
        seeing.button(f"Remove {path.name}").click()
    assert seeing.send("Again")["messages"][0]["content"][0] == part(sent)
    seeing.button("New chat").click()
    expect(seeing.reload().turns).to_have_count(0)
    assert seeing.page.evaluate("history.state") == {}
    assert "Look" not in seeing.page.evaluate("JSON.stringify(sessionStorage)")


@slow
def test_images_that_the_tab_has_lost_are_named_and_the_chat_goes_on(seeing, hermes):
    hand_over(seeing, "paste", picture("sent.png"))
    seeing.send("Look")
    hand_over(seeing, "paste", picture("unsent.png"))
    expect(thumbnails(seeing)).to_have_count(1)
    seeing.open(f"{hermes.url}/?another-entry").wait_ready()
    expect(seeing.problem).to_have_text("The browser has not kept sent.png, unsent.png.")
    assert seeing.send("And?")["messages"][0]["content"][0]["text"] == "[sent.png was not kept]"


@slow
def test_the_browser_asks_before_it_loses_what_it_has_no_room_for(playground):
    playground.message.press("a")
    playground.page.locator("[name=tools]").evaluate(
        "box => { box.value = 'a'.repeat(6e6); box.dispatchEvent(new Event('input', { bubbles: true })); }"
    )
    with playground.page.expect_event("dialog") as asked:
        playground.page.evaluate("setTimeout(() => location.reload())")
    assert asked.value.type == "beforeunload"
    asked.value.dismiss()
    assert playground.send("Hi")["messages"] == [{"role": "user", "content": "Hi"}]


@slow
def test_a_reload_before_the_first_token_gives_the_message_back(playground):
    playground.send(say("Old reply"))
    playground.page.route(CHAT, lambda route: None)
    playground.request_of(lambda: playground.start("Unanswered"))
    playground.message.fill("Typed since")
    expect(playground.reload().message).to_have_value("Unanswered\nTyped since")
    expect(playground.answer).to_have_text("Old reply")


@slow
def test_a_reload_during_a_reply_keeps_what_had_come_and_does_not_call_it_whole(playground, allow):
    playground.start(say("One two three"))
    allow(2)
    expect(playground.answer).to_have_text("One two")
    expect(playground.reload().answer).to_have_text("One two")
    expect(playground.reply.locator(":is(.warning, .error):visible")).to_have_count(1)
    expect(playground.message).to_have_value("")


def test_a_typed_result_follows_its_call_through_regenerations(playground, hermes):
    playground.field("Offer tools").check()
    playground.send(say(weather_call("Oslo")))
    playground.field("Result").fill("deep snow")
    unsent = playground.reply.locator(".unsent")

    regenerate(playground, hermes, weather_call("Lima"))
    expect(playground.field("Result")).to_have_value("")
    expect(unsent).to_contain_text("deep snow")
    regenerate(playground, hermes, "No call.")
    expect(playground.reload().reply.locator(".unsent")).to_contain_text("deep snow")
    regenerate(playground, hermes, f"{weather_call('Lima')}\n{weather_call('Oslo')}")
    assert [box.input_value() for box in playground.field("Result").all()] == ["", "deep snow"]
    expect(unsent).to_be_hidden()


@slow
def test_a_result_for_a_choice_that_was_passed_over_stays_in_sight(playground):
    playground.field("Offer tools").check()
    playground.field("Choices").fill("2")
    playground.send(say(weather_call("Oslo")))
    playground.field("Result").first.fill("deep snow")
    playground.field("Choice 2").check()
    playground.field("Result").last.fill("rain")
    assert playground.exchange(playground.button("Send").click)["messages"][-1]["content"] == "rain"
    expect(playground.turns.first.locator(".unsent .text")).to_have_text(["deep snow"])
