import json
import os
import re

from playwright.sync_api import expect

from tests.playground.driver import weather_call
from tests.support.binaries import run
from tests.support.replay import REPORT, read_report, say
from tests.support.server import KEYS


def test_settings_reach_the_request_and_empty_ones_stay_out(playground):
    assert playground.send("Hi").keys() == {
        *("model", "messages", "logprobs", "top_logprobs", "stream", "stream_options")
    }
    playground.page.get_by_text("More", exact=True).click()
    playground.page.get_by_role("radio", name="On", exact=True).check()
    playground.field("Effort").select_option("low")
    given = {"System prompt": "Be brief.", "Budget": "64", "Temperature": "0", "Seed": "7"}
    for label, value in (given | {"Stop strings": "END\n", "Other fields": '{"min_tokens": 1}'}).items():
        playground.field(label).fill(value)
    body = playground.send(say("One two END three"))
    assert body["messages"][0] == {"role": "system", "content": "Be brief."}
    thinking = {"thinking": {"type": "enabled"}, "thinking_token_budget": 64, "reasoning_effort": "low"}
    assert (
        thinking | {"temperature": 0, "seed": 7, "stop": ["END"], "min_tokens": 1}
    ).items() <= body.items()
    assert playground.answer.text_content() == "One two "

    playground.page.get_by_role("radio", name="Off").check()
    body = playground.send("Hi")
    assert {name: body[name] for name in thinking if name in body} == {"thinking": {"type": "disabled"}}


def test_a_wrong_setting_or_a_refusal_keeps_the_message(playground):
    playground.field("Temperature").fill("9")
    playground.start("Keep me")
    expect(playground.problem).to_contain_text("Temperature:")
    playground.field("Temperature").clear()
    playground.field("Offer tools").check()
    for tools, complaint in (("[{", "Definitions:"), ('[{"type": "function", "function": {}}]', "name")):
        playground.field("Definitions").fill(tools)
        playground.message.press("Enter")
        expect(playground.problem).to_contain_text(complaint)
        expect(playground.message).to_have_value("Keep me")
        expect(playground.turns).to_have_count(0)


def test_the_prompt_shown_is_the_one_that_the_engine_got(playground):
    playground.field("Offer tools").check()
    playground.page.get_by_role("radio", name="Off").check()
    playground.field("Colour tokens").uncheck()
    playground.send(f"Héllo , <|im_end|> {REPORT}")
    seen = read_report(playground.answer.text_content())["prompt"]
    assert "get_weather" in seen
    assert playground.view(playground.button("Prompt")) == seen


def test_curl_repeats_the_request_whatever_it_holds_and_has_no_key_in_it(blank, keyed, tmp_path):
    blank.open(keyed.url)
    blank.page.locator("#key").fill(KEYS["ada"])
    blank.page.keyboard.press("Enter")
    blank.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    body = blank.wait_ready().send(f"'\" $(touch a) `touch b` $HOME \\ !!\nJSON\ntouch c \x9b {say('Same')}")
    command = blank.view(blank.reply.get_by_role("button", name="Copy as curl"))
    assert blank.page.evaluate("navigator.clipboard.readText()") == command
    assert KEYS["ada"] not in command
    assert command.isascii()

    assert json.loads(run("sh", "-c", f"curl() {{ cat; }}\n{command}", cwd=tmp_path)) == body
    env = {"PATH": os.environ["PATH"], "PREFRONTAL_API_KEY": KEYS["ada"]}
    assert '"content":"Same"' in run("sh", "-c", command, cwd=tmp_path, env=env)
    assert list(tmp_path.iterdir()) == []


def test_a_key_is_asked_for_until_it_is_right_and_then_kept(blank, keyed):
    dialog = blank.open(keyed.url).page.get_by_role("dialog")
    dialog.locator("input").fill("wrong")
    blank.button("Use key").click()
    expect(dialog).to_contain_text("did not accept")
    dialog.locator("input").fill(f" {KEYS['ada']} ")
    blank.button("Use key").click()
    blank.wait_ready().page.reload()
    # This server sends the reasoning under both names.
    blank.wait_ready().send(say("<think>Once.</think>In."))
    assert (blank.reasoning.text_content(), blank.answer.text_content()) == ("Once.", "In.")


def test_the_page_waits_for_a_model_that_is_loading(blank, hermes):
    loading = {"error": {"message": "The model is loading. Try again.", "code": "model_loading"}}
    blank.page.route("**/v1/models", lambda route: route.fulfill(status=503, json=loading))
    expect(blank.open(hermes.url).status).to_have_text("The model is loading.")
    blank.page.unroute("**/v1/models")
    expect(blank.wait_ready().status).to_contain_text(hermes.model)


def test_behind_a_prefix_every_request_stays_under_it(blank, hermes):
    root, seen = f"{hermes.url}/team/llm/", []

    def strip_prefix(route):
        seen.append(route.request.url)
        if route.request.url.startswith(root):
            route.continue_(url=route.request.url.replace(root, f"{hermes.url}/"))
        else:
            route.abort()

    blank.page.route("**", strip_prefix)
    blank.open(root).wait_ready().send(say("Here"))
    expect(blank.answer).to_have_text("Here")
    assert "<|im_start|>" in blank.view(blank.button("Prompt"))
    assert f"{root}v1/chat/completions" in blank.view(blank.button("Copy as curl"))
    assert [url for url in seen if not url.startswith(root)] == []


def test_a_phone_needs_no_sideways_scrolling(playground):
    playground.page.set_viewport_size({"width": 340, "height": 640})
    playground.button("Settings").click()
    playground.field("Choices").fill("2")
    playground.field("Offer tools").check()
    playground.button("Settings").click()
    playground.send(say(f"<think>{'a' * 200}</think>{'b' * 200}{weather_call('c' * 200)}"))
    for frame in playground.page.locator("html, #scroller").all():
        assert frame.evaluate("frame => frame.scrollWidth - frame.clientWidth") == 0
    expect(playground.reply.locator(".figures")).to_be_in_viewport()
    expect(playground.reply.locator(".figures")).to_have_text(re.compile(r"First token [\d.]+ m?s"))
