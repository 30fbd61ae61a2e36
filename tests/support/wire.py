"""HTTP as bytes on a socket, and front-ends that start at once."""

import asyncio
import contextlib
import json
import socket

import h11

from app.runtime.front_end import HttpServer
from app.runtime.serve import listening
from app.settings import Settings
from tests.support.chat import CHAT
from tests.support.client import Client, wait_until
from tests.support.local_server import _loop, _request_log, service_for


def connect(server):
    connection = socket.create_connection(("127.0.0.1", server.port), 60)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def post(body, *headers, version="1.1", chunked=False):
    """The head and the body of a chat request."""
    payload = json.dumps(body).encode()
    framing = f"content-length: {len(payload)}"
    if chunked:
        framing = "transfer-encoding: chunked"
        payload = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (payload[:9], payload[9:], b""))
    return "\r\n".join(
        [f"POST {CHAT} HTTP/{version}", "host: localhost", *headers, framing, "\r\n"]
    ).encode(), payload


def read_responses(connection, count):
    """The status and body of each, as a strict parser reads them."""
    responses, unread = [], b""
    for _ in range(count):
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method="GET", target="/", headers=[("host", "test")]))
        if unread:
            parser.receive_data(unread)
        status, body = None, b""
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                parser.receive_data(connection.recv(2**16))
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data):
                body += event.data
        responses.append((status, body))
        unread = parser.trailing_data[0]
    return responses


def read_to_end(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while data := connection.recv(2**16):
            received += data
    return received


def line_of(request_id):
    """A local server's line in the access log."""

    def found():
        return [line for line in _request_log() if line["request_id"] == request_id]

    return wait_until(found)[-1]


@contextlib.contextmanager
def without_model(grace_seconds=1, **values):
    """A front-end that is still waiting for its engine. Yields its URL."""
    with _serving(new_service(**values), grace_seconds) as url:
        yield url


@contextlib.contextmanager
def beside(server, key=None, **values):
    """A front-end with settings of its own, on the model and the engine of a local server."""
    service = new_service(**values)
    service.attach(*server.core.service.serving())
    render_listener = None if service.settings.render_port is None else socket.create_server(("127.0.0.1", 0))
    with _serving(service, render_listener=render_listener) as url:
        client = Client(url, key)
        client.render_port = render_listener and render_listener.getsockname()[1]
        client.service, client.stub, client.request_log = service, server.core.stub, _request_log()
        with client.http:
            yield client


def new_service(**values):
    return service_for(Settings(port=0, **values))


@contextlib.contextmanager
def _serving(service, grace_seconds=1, render_listener=None):
    _request_log()
    with listening(service.settings) as (listener, url), listener:
        server = HttpServer(service)
        serving = asyncio.run_coroutine_threadsafe(server.serve(listener, render_listener), _loop())
        try:
            yield url
        finally:
            server.stop(grace_seconds)
            serving.result(60)
