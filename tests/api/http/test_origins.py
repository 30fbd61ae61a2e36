"""Which requests count as a foreign page's. `tests/playground` sends them from a real browser."""

import pytest

from app.api.http.auth import OriginCheck
from app.cli.flags import parse_serve_flags
from tests.support.chat import CHAT
from tests.support.replay import saying

OWN = "127.0.0.1:8000"


def refusal(*flags, method="POST", has_keys=False, host=OWN, **headers):
    settings, _ = parse_serve_flags(["m", *flags])
    sent = {name.replace("_", "-").encode(): value.encode() for name, value in headers.items()}
    error = OriginCheck(settings, has_keys=has_keys).refusal(method, sent | {b"host": host.encode()})
    return error and error.code


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"sec_fetch_mode": "cors"},  # Node's fetch.
        {"origin": f"http://{OWN}"},
        {"origin": "https://llm.example", "sec_fetch_site": "same-origin"},  # A proxy has changed Host.
        {"origin": "http://llm.example:81", "x_forwarded_host": "llm.example:81, inner"},
        {"origin": "http://localhost:81", "x_playground": "1"},
        {"origin": "https://localhost", "host": "LOCALHOST:443"},
        {"method": "GET", "sec_fetch_site": "none"},
        {"method": "GET", "sec_fetch_site": "cross-site", "sec_fetch_dest": "document"},
    ],
)
def test_programs_and_the_servers_own_page_pass(headers):
    assert refusal(**headers) is None


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://page.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:8001"},
        {"origin": "http://127.0.0.1"},
        {"origin": f"http://{OWN}.page.example"},
        {"origin": f"chrome-extension://{OWN}"},
        {"origin": f"https://{OWN}", "sec_fetch_site": "cross-site"},
        {"method": "GET", "sec_fetch_site": "same-site", "sec_fetch_dest": "image"},
        {"method": "GET", "sec_fetch_site": "cross-site", "sec_fetch_dest": "iframe"},
        {"sec_fetch_site": "cross-site", "sec_fetch_dest": "document"},
    ],
)
@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0"])
def test_other_pages_are_refused(headers, address):
    assert refusal("--host", address, **headers) == "origin_not_allowed"
    assert refusal("--allowed-origins", "*", **headers) is None


@pytest.mark.parametrize(
    "typed", ["https://app.example", "https://App.Example:443/chat/", '["https://app.example/"]']
)
def test_an_allowed_origin_may_be_typed_as_a_url(typed):
    assert (
        refusal("--allowed-origins", typed, origin="https://app.example", sec_fetch_site="cross-site") is None
    )
    assert refusal("--allowed-origins", typed, origin="http://app.example") == "origin_not_allowed"


@pytest.mark.parametrize(
    "host",
    [
        "",
        "localhost",
        "Localhost.:80",
        "a.localhost:1",
        "[::1]:8000",
        "10.0.0.7",
        "host.docker.internal:8000",
    ],
)
def test_names_that_no_page_can_own_pass(host):
    assert refusal(host=host) is None


@pytest.mark.parametrize(
    "host", ["page.example:8000", "localhost.page.example", "127.0.0.1.page.example", "box"]
)
def test_loopback_without_keys_refuses_other_names(host):
    assert refusal(host=host) == refusal("--host", "localhost", host=host) == "host_not_allowed"
    for flags in (("--host", "0.0.0.0"), ("--uds", "s"), ("--allowed-hosts", "*"), ("--allowed-hosts", host)):
        assert refusal(*flags, host=host) is None
    assert refusal(host=host, has_keys=True) is None


def test_allowed_hosts_hold_on_any_address():
    flags = ("--host", "0.0.0.0", "--allowed-hosts", "https://LLM.example/v1", "*.corp.example")
    assert refusal(*flags, host="llm.example:8443") is refusal(*flags, host="a.corp.example") is None
    assert refusal(*flags, host="10.1.2.3:8000", origin="https://llm.example") is None
    assert refusal(*flags, host="evilcorp.example") == "host_not_allowed"


def test_the_refusals_name_their_flags_and_run_nothing(hermes):
    before = hermes.metric("vllm:prompt_tokens_total")
    for header, flag in (
        ({"origin": "https://page.example"}, "--allowed-origins"),
        ({"host": "page.example"}, "--allowed-hosts"),
    ):
        reply = hermes.http.post(CHAT, json={"messages": saying("a")}, headers=header)
        assert reply.status_code == 403 and flag in reply.json()["error"]["message"]
    assert hermes.metric("vllm:prompt_tokens_total") == before


def test_a_valid_key_passes_from_anywhere(keyed):
    page = {"origin": "https://page.example", "host": "page.example:1"}
    assert keyed.http.post(CHAT, json={"messages": saying("a")}, headers=page).status_code == 200
