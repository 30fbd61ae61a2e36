"""The check of origins and hosts, against what a real browser sends. Every site here is on loopback."""

import json
from types import SimpleNamespace

import pytest
from playwright.sync_api import Error, expect

from tests.conftest import local_server
from tests.playground.driver import REBOUND_NAME, Playground
from tests.playground.sites import foreign_page, proxy
from tests.support.client import KEYS, wait_until
from tests.support.replay import say, saying
from tests.support.stores import CONVERSATIONS, true_bytes

slow = pytest.mark.slow
CHAT = "/v1/chat/completions"
# Each would run the model or write to the store.
WRITES = {
    CHAT: {"messages": saying("Ran.")},
    "/v1/responses": {"input": say("Ran."), "background": True},
    CONVERSATIONS: {"items": [{"role": "user", "content": "Stored."}]},
}
# The ways to send a body with no preflight.
POSTS = {
    "no-cors fetch": "([url, body]) => { fetch(url, { method: 'POST', mode: 'no-cors', body }); }",
    "no-cors fetch with no referrer": """([url, body]) => {
      fetch(url, { method: "POST", mode: "no-cors", referrerPolicy: "no-referrer", body: new Blob([body]) });
    }""",
    "cors fetch": "([url, body]) => { fetch(url, { method: 'POST', body }).catch(() => {}); }",
    "beacon": "([url, body]) => { navigator.sendBeacon(url, body); }",
    # A text/plain form sends NAME=VALUE, which is JSON if the sign falls inside a string.
    "form": """([url, body]) => {
      const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
      const form = make("form", { action: url, method: "post", enctype: "text/plain", target: "_blank" });
      form.append(make("input", { name: `${body.slice(0, -1)}, "padding": "`, value: '"}' }));
      document.body.append(form);
      form.submit();
    }""",
    "sandboxed frame": """([url, body]) => {
      const call = `fetch(...${JSON.stringify([url, { method: "POST", mode: "no-cors", body }])})`;
      const frame = { sandbox: "allow-scripts", srcdoc: `<script>${call}</script>` };
      document.body.append(Object.assign(document.createElement("iframe"), frame));
    }""",
}
EMBED = """([tag, url]) => {
  document.body.append(Object.assign(document.createElement(tag), { src: url, data: url }));
}"""
FETCH = """async ([url, body, headers]) => {
  const post = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(url, { ...post, headers: { "content-type": "application/json", ...headers } });
  return { status: response.status, id: response.headers.get("x-request-id"), text: await response.text() };
}"""
AS_PLAYGROUND = {"x-playground": "1"}
LINK = "url => document.body.append(Object.assign(document.createElement('a'), { href: url, text: 'Go' }))"
# To the browser, a page under the first is of the server's site, and one under the others is not.
PAGE_HOSTS = ["127.0.0.1", pytest.param("localhost", marks=slow), pytest.param(REBOUND_NAME, marks=slow)]


@pytest.fixture(scope="module")
def ports():
    with foreign_page() as foreign, foreign_page() as allowed:
        yield SimpleNamespace(foreign=foreign, allowed=allowed)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return str(tmp_path_factory.mktemp("store") / "responses.db")


@pytest.fixture(scope="module")
def server(ports, store):
    with local_server("--store", store, "--allowed-origins", f"http://127.0.0.1:{ports.allowed}") as server:
        yield server


@pytest.fixture(scope="module")
def named():
    with local_server("--allowed-hosts", REBOUND_NAME) as server:
        yield server


@pytest.fixture
def page(browser):
    """Unlike `blank`, it may write to the console, as the browser does for each request that it blocks."""
    with browser.new_context() as context:
        yield context.new_page()


def answer_to(server, page, script, arguments):
    """The status and error in the server's log. The page can't see them, nor tell that a request arrived."""
    known = len(server.request_log)
    page.evaluate(script, arguments)

    def logged():
        page.wait_for_timeout(1)  # A new window waits for Playwright.
        return [line for line in server.request_log[known:] if (line.get("route") or "").startswith("/v1/")]

    line = wait_until(logged, what="the request's arrival")[0]
    return line["status"], line.get("error")


def traces(server, store):
    return list(map(id, server.core.stub.received)), true_bytes(store)


def chat_in(playground):
    playground.wait_ready().send(say("Here."))
    expect(playground.answer).to_have_text("Here.")
    assert "<|im_start|>" in playground.view(playground.button("Prompt"))


@pytest.mark.parametrize("host", PAGE_HOSTS)
def test_a_foreign_page_runs_nothing_and_stores_nothing(page, server, store, ports, host):
    before = traces(server, store)
    page.goto(f"http://{host}:{ports.foreign}")
    for way, script in POSTS.items():
        for path, body in WRITES.items():
            answer = answer_to(server, page, script, [server.url + path, json.dumps(body)])
            assert answer == (403, "origin_not_allowed"), (way, path)
    with pytest.raises(Error, match="Failed to fetch"):
        page.evaluate(FETCH, [server.url + CHAT, WRITES[CHAT], AS_PLAYGROUND])
    assert traces(server, store) == before


@slow
@pytest.mark.parametrize("way", ["no-cors fetch", "cors fetch", "beacon", "form"])
def test_the_same_requests_do_run_from_an_allowed_origin(page, server, store, ports, way):
    """So it is the check that stops them, and no fault of theirs."""
    received, size = traces(server, store)
    page.goto(f"http://127.0.0.1:{ports.allowed}")
    for path, body in WRITES.items():
        assert answer_to(server, page, POSTS[way], [server.url + path, json.dumps(body)]) == (200, None)
    wait_until(server.is_idle)
    assert traces(server, store)[0] != received
    assert traces(server, store)[1] > size


@pytest.mark.parametrize("host", PAGE_HOSTS)
def test_a_foreign_page_embeds_nothing(page, server, ports, host):
    url = f"{server.url}{CONVERSATIONS}/{server.post(CONVERSATIONS)['id']}"
    wait_until(lambda: server.request_log and server.request_log[-1].get("route") == CONVERSATIONS)
    page.goto(f"http://{host}:{ports.foreign}")
    for tag in ("img", "script", "iframe", "object"):
        assert answer_to(server, page, EMBED, [tag, f"{url}?{tag}"]) == (403, "origin_not_allowed"), tag


def test_an_allowed_origin_reads_whole_and_streamed_replies(page, server, ports):
    page.goto(f"http://127.0.0.1:{ports.allowed}")
    whole = page.evaluate(FETCH, [server.url + CHAT, WRITES[CHAT], {}])
    assert json.loads(whole["text"])["choices"][0]["message"]["content"] == "Ran."
    streamed = page.evaluate(FETCH, [server.url + CHAT, WRITES[CHAT] | {"stream": True}, {}])
    assert streamed["id"]
    *chunks, end = (event.removeprefix("data: ") for event in streamed["text"].strip().split("\n\n"))
    deltas = [json.loads(chunk)["choices"][0]["delta"] for chunk in chunks]
    assert ("".join(delta.get("content", "") for delta in deltas), end) == ("Ran.", "[DONE]")


@slow
def test_a_sandboxed_frame_is_not_its_allowed_parent(page, server, ports):
    page.goto(f"http://127.0.0.1:{ports.allowed}")
    arguments = [server.url + CHAT, json.dumps(WRITES[CHAT])]
    assert answer_to(server, page, POSTS["sandboxed frame"], arguments) == (403, "origin_not_allowed")


@pytest.mark.parametrize("host", PAGE_HOSTS)
def test_a_link_on_a_foreign_page_opens_the_playground(page, server, ports, host):
    page.goto(f"http://{host}:{ports.foreign}")
    page.evaluate(LINK, server.url)
    page.get_by_role("link").click()
    chat_in(Playground(page))
    chat_in(Playground(page).reload())


@slow
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_the_playground_works_on_loopback_and_behind_a_proxy_there(blank, server, host):
    chat_in(blank.open(f"http://{host}:{server.port}"))
    with proxy(server.url) as port:
        chat_in(blank.open(f"http://{host}:{port}"))


def test_a_rebound_name_reads_nothing_and_is_told_the_flag(page, server, store):
    before = traces(server, store)
    assert page.goto(f"http://{REBOUND_NAME}:{server.port}").status == 403
    expect(page.locator("body")).to_contain_text("--allowed-hosts")
    # The browser now takes the server for this page's own origin.
    for path, body in (("/v1/models", None), *WRITES.items()):
        answer = page.evaluate(FETCH, [path, body, AS_PLAYGROUND])
        assert (answer["status"], json.loads(answer["text"])["error"]["code"]) == (403, "host_not_allowed")
    assert traces(server, store) == before


@slow
def test_the_playground_works_under_a_name_that_is_allowed(blank, named):
    chat_in(blank.open(f"http://{REBOUND_NAME}:{named.port}"))


@slow
def test_the_playground_works_behind_a_proxy_whose_name_is_allowed(blank, named):
    """Over plain HTTP to a name, the browser sends no `Sec-Fetch-Site`."""
    with proxy(named.url) as port:
        chat_in(blank.open(f"http://{REBOUND_NAME}:{port}"))


@slow
def test_another_port_of_an_allowed_name_is_foreign(page, named, ports):
    page.goto(f"http://{REBOUND_NAME}:{ports.foreign}")
    for way, script in POSTS.items():
        arguments = [f"http://{REBOUND_NAME}:{named.port}{CHAT}", json.dumps(WRITES[CHAT])]
        assert answer_to(named, page, script, arguments) == (403, "origin_not_allowed"), way
    received = list(map(id, named.core.stub.received))
    with pytest.raises(Error, match="Failed to fetch"):
        page.evaluate(FETCH, [arguments[0], WRITES[CHAT], AS_PLAYGROUND])
    assert list(map(id, named.core.stub.received)) == received


@slow
def test_a_name_that_is_rebound_to_a_proxy_runs_nothing(page, server):
    with proxy(server.url) as port:
        page.goto(f"http://{REBOUND_NAME}:{port}")
        assert page.evaluate(FETCH, [CHAT, WRITES[CHAT], AS_PLAYGROUND])["status"] == 403


@slow
def test_with_a_key_the_playground_works_behind_any_proxy(blank, keyed):
    with proxy(keyed.url) as port:
        blank.open(f"http://{REBOUND_NAME}:{port}").page.locator("#key").fill(KEYS["ada"])
        blank.page.keyboard.press("Enter")
        chat_in(blank)
