"""The app under nothing but ASGI: no connection of ours, and no socket."""

import asyncio
import json

import pytest
from starlette.testclient import TestClient

from app.engine.controls import EngineMode
from app.generation.admission import Admission, SharedCounts
from app.generation.service import Service
from app.keys import load_keys
from app.lora_adapters import Registry
from app.server import create_app
from app.settings import Settings
from tests.support.chat import CHAT
from tests.support.local_server import LocalService, on_loop
from tests.support.replay import saying

ENDLESS = {"messages": saying(" on", repeat=20_000, step=20), "stream": True}


@pytest.fixture(scope="module")
def core():
    return LocalService("--max-stream-buffer-bytes", 2**12, "--sse-keep-alive-interval", 0.05)


@pytest.mark.parametrize("keys", [[], ["sk-1"]])
def test_the_probes_answer_before_there_is_a_model(keys, tmp_path):
    settings = Settings(api_key=keys, access_log=False)
    admission = Admission(settings, SharedCounts(1, 1), 0)
    app = create_app(Service(settings, load_keys(settings), admission, EngineMode(1), Registry(tmp_path)))
    assert TestClient(app, "http://localhost").get("/health").json() == {"status": "ok"}
    with TestClient(app, "http://localhost") as client:  # This also runs the lifespan.
        assert client.get("/ready").json()["error"]["code"] == "model_loading"
        assert client.get("/v1/models").status_code == (401 if keys else 503)


def test_a_test_client_gets_replies_and_errors(core):
    body = {"messages": saying("<think>Easy.</think>Four it is.")}
    with TestClient(create_app(core.service), "http://localhost") as client:
        client.portal.call(core.attach)
        whole = client.post(CHAT, json=body).json()
        stream = client.post(CHAT, json=body | {"stream": True}).text
        refused = client.post(CHAT, json=body | {"allowed_token_ids": [], "stream": True})
        client.portal.call(core.detach)
    *frames, done = [line.removeprefix("data: ") for line in stream.splitlines() if line.startswith("data")]
    deltas = [json.loads(frame)["choices"][0]["delta"] for frame in frames]
    assert "".join(delta.get("content", "") for delta in deltas) == "Four it is."
    assert (whole["choices"][0]["message"]["content"], done) == ("Four it is.", "[DONE]")
    assert refused.status_code == 400


def call(core, body, on_message):
    """Run one request to its end. `on_message` sees what the app sends, and may make the client leave."""

    async def run():
        await core.attach()
        inbox, sent = asyncio.Queue(), []
        inbox.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

        async def send(message):
            sent.append(message)
            await on_message(message, lambda: inbox.put_nowait({"type": "http.disconnect"}))

        scope = {"type": "http", "method": "POST", "path": CHAT, "headers": [], "query_string": b""}
        try:
            await create_app(core.service)(scope, inbox.get, send)
            assert (core.service.runs, core.service.admission.sequences) == ({}, 0)
        finally:
            await core.detach()
        return sent

    return on_loop(run())


def is_complete(sent):
    return sent[-1]["type"] == "http.response.body" and not sent[-1].get("more_body")


def test_a_disconnect_ends_the_generation(core):
    async def leave_at_once(message, leave):
        leave()

    assert not is_complete(call(core, ENDLESS, leave_at_once))


def test_a_send_that_fails_ends_the_generation(core):
    async def fail(message, leave):
        if message["type"] == "http.response.body":
            raise OSError

    assert not is_complete(call(core, ENDLESS, fail))


def test_a_client_that_stops_reading_is_dropped(core):
    async def stall(message, leave):
        if message["type"] == "http.response.body":
            await asyncio.Future()

    assert len(call(core, ENDLESS, stall)) == 2


def test_a_silent_stream_is_kept_alive(core):
    async def leave_at_a_comment(message, leave):
        if b": keep-alive\n\n" in message.get("body", b""):
            leave()

    body = {"messages": saying(["<think>", " on" * 15_000]), "include_reasoning": False, "stream": True}
    assert call(core, body, leave_at_a_comment)[-1]["body"] == b": keep-alive\n\n"
