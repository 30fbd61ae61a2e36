"""Other servers on loopback for the browser to visit: a foreign page, and a proxy."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

# The proxy ends each response by closing its connection.
_HOP_HEADERS = {"host", "connection", "transfer-encoding"}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


class _Page(_Handler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()
        self.wfile.write(b"<!doctype html><title>Another site</title><body>")


class _Proxy(_Handler):
    """Like nginx by default, it sends the upstream's address as `Host`, and no `X-Forwarded-Host`."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = [(name, value) for name, value in self.headers.items() if name.lower() not in _HOP_HEADERS]
        with self.server.client.stream(self.command, self.path, headers=headers, content=body) as reply:
            self.send_response_only(reply.status_code)
            for name, value in reply.headers.items():
                if name not in _HOP_HEADERS:
                    self.send_header(name, value)
            self.end_headers()
            for data in reply.iter_raw():
                self.wfile.write(data)

    def do_POST(self):
        self.do_GET()


def foreign_page():
    """A context manager that gives the port of an empty page."""
    return _serving(_Page)


@contextmanager
def proxy(upstream):
    """Gives the port of a proxy for the URL `upstream`."""
    with (
        httpx.Client(base_url=upstream, trust_env=False, timeout=60) as client,
        _serving(_Proxy, client) as port,
    ):
        yield port


@contextmanager
def _serving(handler, client=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.client = client
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
