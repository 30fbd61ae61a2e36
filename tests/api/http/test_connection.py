"""What ordinary clients and proxies send, byte for byte."""

import gzip
import json
import zlib

import httpx
import pytest

from tests.support.chat import CHAT
from tests.support.client import KEYS, wait_until
from tests.support.replay import saying
from tests.support.wire import connect, post, read_responses, read_to_end, without_model

H2C = ("connection: Upgrade, HTTP2-Settings", "upgrade: h2c", "http2-settings: AAEAAEAAAAIAAAAB")
WEBSOCKET = ("Connection: keep-alive, Upgrade", "Upgrade: websocket")
ENDLESS = {"messages": saying(" on", repeat=30_000), "stream": True}
HEALTH = b"GET /health HTTP/1.1\r\nhost: localhost\r\n"


def answers(connection, count):
    replies = [json.loads(body) for _, body in read_responses(connection, count)]
    return [reply["choices"][0]["message"]["content"] for reply in replies]


@pytest.mark.parametrize("upgrade", [H2C, WEBSOCKET])
@pytest.mark.parametrize("chunked", [False, True])
def test_an_upgrade_is_ignored_however_the_request_is_cut(hermes, upgrade, chunked):
    head, body = post({"messages": saying("a")}, *upgrade, chunked=chunked)
    request = head + body
    with connect(hermes) as connection:
        for cut in (20, len(head) - 1, len(head), len(head) + 5, len(request)):
            connection.sendall(request[:cut])
            hermes.http.get("/health")  # By its answer, the server has read the first part.
            connection.sendall(request[cut:])
            assert answers(connection, 1) == ["a"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [(WEBSOCKET, 426), (("sec-websocket-key: c2FtcGxl",), 426), (H2C, 405), ((), 405)],
    ids=["direct", "through-a-proxy", "h2c", "plain"],
)
def test_a_websocket_gets_a_426_and_the_connection_goes_on(hermes, headers, status):
    def get(*more):
        return "\r\n".join(["GET /v1/responses HTTP/1.1", "host: localhost", *more, "\r\n"]).encode()

    with connect(hermes) as connection:
        connection.sendall(get(*headers) + get() + b"".join(post({"messages": saying("a")})))
        assert [each for each, _ in read_responses(connection, 3)] == [status, 405, 200]


def test_a_websocket_needs_a_key_to_learn_that(keyed):
    headers = dict(line.split(": ") for line in WEBSOCKET)
    response = keyed.http.get("/v1/responses", headers=headers)
    assert (response.status_code, response.json()["error"]["code"]) == (426, "unsupported_websocket")
    assert keyed.http.get("/v1/responses", headers=headers | {"authorization": ""}).status_code == 401


def test_pipelined_upgrades(hermes):
    forms = {"a": (H2C, False), "b": ((), False), "c": (H2C, True), "d": (H2C, False)}
    requests = [
        post({"messages": saying(text)}, *more, chunked=chunked) for text, (more, chunked) in forms.items()
    ]
    probe = HEALTH + "\r\n".join([*H2C, "\r\n"]).encode()
    with connect(hermes) as connection:
        connection.sendall(probe + b"".join(head + body for head, body in requests))
        (status, _), *replies = read_responses(connection, 5)
    assert status == 200
    assert [json.loads(body)["choices"][0]["message"]["content"] for _, body in replies] == list(forms)


@pytest.mark.parametrize("upgrade", [H2C, ()])
@pytest.mark.parametrize("chunked", [False, True])
def test_a_client_that_expects_a_100(hermes, upgrade, chunked):
    head, body = post({"messages": saying("a")}, *upgrade, "expect: 100-continue", chunked=chunked)
    with connect(hermes) as connection:
        for _ in range(2):
            connection.sendall(head)
            assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
            connection.sendall(body)
            assert answers(connection, 1) == ["a"]


def test_a_refusal_in_place_of_the_100_closes_the_connection(keyed):
    with connect(keyed) as connection:
        connection.sendall(post({}, "expect: 100-continue")[0])
        received = read_to_end(connection)
    assert received.startswith(b"HTTP/1.1 401") and b"connection: close" in received


def test_a_stream_with_an_upgrade_and_a_close(hermes):
    with connect(hermes) as connection:
        request = post(
            {"messages": saying("a b"), "stream": True}, "connection: upgrade, close", "upgrade: h2c"
        )
        connection.sendall(b"".join(request))
        ((status, body),) = read_responses(connection, 1)
        assert (status, body[-14:], read_to_end(connection)) == (200, b"data: [DONE]\n\n", b"")


@pytest.mark.parametrize("headers", [(), ("connection: keep-alive",), H2C, ("expect: 100-continue",)])
@pytest.mark.parametrize("stream", [True, False])
def test_http_1_0_gets_no_chunks(hermes, headers, stream):
    with connect(hermes) as connection:
        body = {"messages": saying(" on", repeat=20), "stream": stream}
        connection.sendall(b"".join(post(body, *headers, version="1.0")))
        head, _, body = read_to_end(connection).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200") and b"transfer-encoding" not in head
    if not stream:
        assert json.loads(body)["choices"][0]["message"]["content"] == " on" * 20
        return
    *frames, done, rest = body.split(b"\n\n")
    deltas = [json.loads(frame.removeprefix(b"data: "))["choices"][0]["delta"] for frame in frames]
    assert ("".join(each.get("content", "") for each in deltas), done, rest) == (
        " on" * 20,
        b"data: [DONE]",
        b"",
    )


@pytest.mark.parametrize(("version", "then"), [("1.0", b""), ("1.1", HEALTH + b"\r\n")])
def test_a_client_that_leaves_is_noticed(hermes, version, then):
    before = hermes.metric("vllm:request_success_total", finished_reason="abort")
    with connect(hermes) as connection:
        connection.sendall(b"".join(post(ENDLESS, version=version)) + then)
        assert connection.recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: hermes.metric("vllm:request_success_total", finished_reason="abort") == before + 1)


def test_a_long_body_does_not_count_as_the_next_requests_headers(hermes):
    first = b"".join(post({"messages": saying("a"), "padding": "x" * 70_000}))
    second = b"".join(post({"messages": saying("b")}))
    with connect(hermes) as connection:
        connection.sendall(first + second[:30])
        assert answers(connection, 1) == ["a"]
        connection.sendall(second[30:])
        assert answers(connection, 1) == ["b"]


@pytest.mark.parametrize(
    "request_bytes",
    [
        HEALTH + b"x: " + b"a" * 70_000 + b"\r\n\r\n",
        HEALTH + b"x: a\r\n" * 12_000 + b"\r\n",
        b"GET /health?" + b"a" * 70_000 + b" HTTP/1.1\r\n\r\n",
        HEALTH + "\r\n".join([*H2C, "x: " + "a" * 70_000, "\r\n"]).encode(),
    ],
    ids=["one", "many", "url", "upgrade"],
)
def test_long_headers_are_refused_in_one_read_too(hermes, request_bytes):
    with connect(hermes) as connection:
        connection.sendall(request_bytes)
        assert read_responses(connection, 1) == [(400, b"The request's headers exceed 65536 bytes.")]
    assert hermes.request_log[-1]["error"] == "headers_too_large"


def test_trailers_are_bounded_as_headers_are(hermes):
    head, body = post({"messages": saying("a")}, "expect: 100-continue", chunked=True)
    with connect(hermes) as connection:
        connection.sendall(head + body.removesuffix(b"\r\n"))
        assert connection.recv(100).startswith(b"HTTP/1.1 100")  # So the server has read that much.
        connection.sendall(b"x: " + b"a" * 2**16)
        assert read_responses(connection, 1)[0][0] == 400


def test_the_limits_on_headers_are_flags():
    with without_model(h11_max_incomplete_event_size=100_000, h11_max_header_count=10) as url:

        def status(headers):
            return httpx.get(f"{url}/health", headers=headers, trust_env=False).status_code

        assert [status({"x": "a" * size}) for size in (90_000, 100_000)] == [200, 400]
        assert [status([("x", "a")] * count) for count in (5, 6)] == [200, 400]  # httpx adds five.


@pytest.mark.parametrize("garbage", [b"\x00\xff nonsense\r\n\r\n", HEALTH + b"x: " + b"a" * 70_000])
def test_garbage_during_a_stream_closes_the_connection(hermes, garbage):
    with hermes.open_stream(**ENDLESS) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        connection.sendall(garbage)
        received = read_to_end(connection)
    assert b"HTTP/1.1" not in received and not received.endswith(b"\r\n0\r\n\r\n")
    wait_until(hermes.is_idle)


@pytest.mark.parametrize(
    "garbage",
    [
        b"\x16\x03\x01 TLS on a plain port",
        b"CONNECT /health HTTP/1.1\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        post({}, chunked=True)[0] + b"not a size\r\n",
        post({}, *H2C, chunked=True)[0] + b"not a size\r\n",
        b"".join(post({}, *H2C, "content-length: 2", chunked=True)),
    ],
)
def test_garbage_in_place_of_a_request_gets_one_400(hermes, garbage):
    before = hermes.metric("prefrontal_rejections_total", reason="invalid_http")
    with connect(hermes) as connection:
        connection.sendall(garbage)
        received = read_to_end(connection)
    assert received.startswith(b"HTTP/1.1 400") and received.count(b"HTTP/1.1") == 1
    assert hermes.metric("prefrontal_rejections_total", reason="invalid_http") == before + 1


@pytest.mark.parametrize(("coding", "compress"), [("gzip", gzip.compress), ("Deflate", zlib.compress)])
@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/tokenize"])
def test_a_compressed_body(hermes, path, coding, compress):
    response = hermes.http.post(path, content=compress(b"{}"), headers={"content-encoding": coding})
    assert (response.status_code, response.headers["accept-encoding"]) == (415, "identity")
    assert "compressed" in response.json()["error"]["message"]


@pytest.mark.parametrize("coding", ["identity", "UTF-8"])
def test_a_content_encoding_that_is_no_compression(hermes, coding):
    headers = {"content-encoding": coding}
    assert hermes.http.post("/tokenize", json={"prompt": "a"}, headers=headers).status_code == 200
    assert hermes.http.post("/tokenize", content=b"{", headers=headers).status_code == 400


@pytest.mark.parametrize(
    "path", ["/health", "/ready", "/metrics", "/v1/models", "/v1/models/pilot", "/", CHAT]
)
def test_head_is_get_without_the_body(keyed, path):
    head, got = keyed.http.head(path), keyed.http.get(path)
    assert (head.status_code, head.headers["content-type"]) == (got.status_code, got.headers["content-type"])
    with connect(keyed) as connection:
        connection.sendall(f"HEAD {path} HTTP/1.0\r\nx-api-key: {KEYS['ada']}\r\n\r\n".encode())
        assert read_to_end(connection).partition(b"\r\n\r\n")[2] == b""
