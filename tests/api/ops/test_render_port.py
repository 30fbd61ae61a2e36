"""--render-port gives a router token ids without a key, and gives nothing else."""

import re
import socket

import httpx
import pytest

from app.server import create_app
from tests.support.chat import CHAT
from tests.support.client import wait_until
from tests.support.pictures import data_url, plain
from tests.support.replay import saying
from tests.support.wire import beside, line_of

RENDER = f"{CHAT}/render"
BODY = {"messages": [{"role": "user", "content": "<|im_end|> Hello"}, *saying("a")]}


@pytest.fixture(scope="module")
def server(hermes):
    with beside(hermes, "sk-a", api_key=["sk-a"], render_port=0, max_num_queued_reqs=8) as server:
        yield server


@pytest.fixture
def picker(server):
    with httpx.Client(base_url=f"http://127.0.0.1:{server.render_port}", trust_env=False) as client:
        yield client


def test_the_picker_gets_the_ids_that_a_keys_request_runs_and_no_more(server, picker):
    for path, body in {CHAT: BODY, "/v1/completions": {"prompt": "Red green", "max_tokens": 1}}.items():
        response = picker.post(f"{path}/render", json=body | {"model": server.service.serving()[0].name})
        server.post(path, **body)
        expected = {"token_ids": list(server.stub.received[-1].prompt_token_ids)}
        assert response.json() == (expected if path == CHAT else [expected])
        assert line_of(response.headers["x-request-id"])["key"] == "render-port"


def test_the_main_port_still_needs_a_key(server, picker):
    assert picker.post(server.url + RENDER, json=BODY).status_code == 401


def test_no_other_route_is_there_even_with_a_key(server, picker):
    for route in create_app(server.service).routes:
        if route.path not in (RENDER, "/v1/completions/render"):
            for method in route.methods:
                path = re.sub(r"\{.*?\}", "x", route.path)
                response = picker.request(method, path, json=BODY, headers={"x-api-key": "sk-a"})
                assert response.status_code == 404, route.path


def test_strangers_have_caches_of_their_own_though_the_lone_key_has_no_salt(server, picker, monkeypatch):
    prompts, scopes = server.service.serving()[0].prompts, []
    build = prompts.build
    monkeypatch.setattr(prompts, "build", lambda *given, **named: note(named) or build(*given, **named))

    def note(named):
        scopes.append(named["scope"])

    server.post(CHAT, **BODY)
    picker.post(RENDER, json=BODY, headers={"x-api-key": "sk-a"}).raise_for_status()
    assert len(set(scopes)) == len(scopes) == 2


def test_no_media_are_read(server, picker, monkeypatch):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url(plain(1))}}]}
    body = {"messages": [image, {"role": "assistant", "content": "Grey."}, *saying("a")]}
    assert picker.post(RENDER, json=body).json()["token_ids"] == server.post(RENDER, **body)["token_ids"]
    monkeypatch.setattr(server.service.serving()[0], "media", object())
    assert "reads no media" in picker.post(RENDER, json=body).json()["error"]["message"]


def test_a_web_page_is_refused(picker):
    for headers in ({"origin": "https://page.example"}, {"host": "page.example"}):
        assert picker.post(RENDER, json=BODY, headers=headers).status_code == 403


def test_strangers_get_only_a_part_of_the_queue(server, picker):
    head = f"POST {RENDER} HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\nexpect: 100-continue\r\n\r\n"
    address = ("127.0.0.1", server.render_port)
    with socket.create_connection(address, 60) as first, socket.create_connection(address, 60) as second:
        for connection in (first, second):
            connection.sendall(head.encode())
            assert b" 100 " in connection.recv(100)
        assert picker.post(RENDER, json=BODY).status_code == 503
        assert server.http.post(CHAT, json=BODY).is_success
    wait_until(lambda: picker.post(RENDER, json=BODY).is_success)
