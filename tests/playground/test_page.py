import json
import os

import pytest
from playwright.sync_api import expect

from tests.support.binaries import run
from tests.support.client import KEYS
from tests.support.replay import REPORT, read_report, say

pytestmark = pytest.mark.slow


def test_settings_reach_the_request_and_empty_ones_stay_out(playground):
    assert playground.send("Hi").keys() == {
        *("model", "messages", "logprobs", "top_logprobs", "logprobs_scope", "stream", "stream_options")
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
    for tools, complaint in (("[{", "of tools:"), ('[{"type": "function", "function": {}}]', "name")):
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
    expect(blank.page.locator("#viewer-note")).to_contain_text("Copied.")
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


def test_the_key_dialog_can_be_cancelled_and_opened_again(blank, keyed):
    dialog = blank.open(keyed.url).page.get_by_role("dialog")
    dialog.locator("input").fill(KEYS["ada"])
    blank.button("Cancel").click()
    expect(dialog).to_be_hidden()
    expect(blank.status).to_have_text("An API key is needed.")
    blank.button("Key").click()
    expect(dialog.locator("input")).to_have_value("")


def test_a_seed_of_64_bits_is_sent_as_it_was_typed(playground, hermes):
    playground.page.get_by_text("More", exact=True).click()
    playground.field("Seed").fill(str(-(2**63)))
    assert playground.send("Hi")["seed"] == hermes.core.stub.received[-1].sampling_params.seed == -(2**63)
    other = {"seed": 2**63 - 1, "user": "9223372036854775807", "temperature": 0.5}
    playground.field("Other fields").fill(json.dumps(other))
    assert other.items() <= playground.send("Hi").items()
    assert other.items() <= playground.curl_body().items()


def test_the_settings_outlast_a_reload(playground):
    playground.field("System prompt").fill("Be brief.")
    playground.field("Offer tools").check()
    playground.field("Definitions").fill('{"type": "function", "function": {"name": "mine"}}')
    playground.field("Colour tokens").uncheck()
    playground.page.get_by_role("radio", name="Off").check()
    before = playground.send("Hi")
    playground.reload().button("New chat").click()
    assert playground.send("Hi") == before
    expect(playground.field("Budget")).to_be_disabled()


def test_other_fields_replace_nothing_unseen(playground):
    playground.page.get_by_text("More", exact=True).click()
    for name in ("messages", "stream", "stream_options"):
        playground.field("Other fields").fill(json.dumps({name: []}))
        playground.start("Keep me")
        expect(playground.problem).to_contain_text(f'Leave out "{name}"')
        expect(playground.message).to_have_value("Keep me")
    expect(playground.turns).to_have_count(0)

    playground.field("Temperature").fill("1")
    playground.field("Other fields").fill('{"temperature": 0, "top_p": 0.5, "top_logprobs": 2}')
    assert playground.send("Hi")["temperature"] == 0
    expect(playground.reply.locator(".notices")).to_have_text(
        "Other fields replace your setting of temperature."
    )


def test_an_idle_page_sees_the_server_go_and_return(playground):
    paused = {"error": {"message": "The engine is paused. Try again when it is resumed."}}
    playground.page.route("**/ready", lambda route: route.fulfill(status=503, json=paused))
    expect(playground.status).to_have_text("The engine is paused.")
    expect(playground.status).not_to_have_class("ready")
    # A proxy may keep the probes to itself.
    playground.page.route("**/ready", lambda route: route.fulfill(status=404))
    playground.wait_ready()


def test_each_example_sets_its_own_settings_and_keeps_the_draft(playground):
    playground.message.fill("My draft")
    for name, n, has_tools in (
        ("Call a tool", None, True),
        ("Compare three choices", 3, False),
        ("Reason about numbers", None, False),
    ):
        body = playground.exchange(playground.button(name).click)
        assert (body.get("n"), "tools" in body) == (n, has_tools)
        assert "My draft" not in json.dumps(body)
        playground.button("New chat").click()
    expect(playground.message).to_have_value("My draft")


def test_the_complaint_of_a_lost_server_goes_when_it_is_back(playground):
    playground.page.route("**/v1/**", lambda route: route.abort())
    playground.start("Keep me")
    expect(playground.problem).to_have_text("The server can't be reached.")
    expect(playground.status).to_have_text("The server can't be reached.")
    playground.page.unroute("**/v1/**")
    expect(playground.wait_ready().problem).to_be_empty()
    expect(playground.message).to_have_value("Keep me")
