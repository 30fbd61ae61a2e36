"""TLS, Unix sockets, and the flags for the routes that need no model."""

import http.client
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import trustme
from starlette.responses import Response

from app.errors import StartupError
from app.logs import logger
from app.runtime.front_end import TICK_SECONDS
from tests.support.client import trusting, wait_until
from tests.support.wire import without_model


@pytest.fixture
def messages(monkeypatch):
    monkeypatch.setattr("app.runtime.reloading.POLL_SECONDS", 0.02)
    said = []
    for level in ("info", "error"):
        monkeypatch.setattr(logger, level, lambda text, *values: said.append(text % values))
    return said


def client_of(authority, identity=None):
    context = trusting(authority)
    if identity:
        identity.configure_cert(context)
    return httpx.Client(verify=context, trust_env=False)


def is_served(url, authority, identity=None):
    try:
        with client_of(authority, identity) as client:
            return client.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


def test_a_certificate_is_replaced_only_by_a_whole_pair(tmp_path, messages):
    old, new = trustme.CA(), trustme.CA()
    first, second = old.issue_cert("127.0.0.1"), new.issue_cert("127.0.0.1")
    certificate, key = tmp_path / "tls.crt", tmp_path / "tls.key"
    first.cert_chain_pems[0].write_to_path(certificate)
    first.private_key_pem.write_to_path(key)
    with without_model(ssl_certfile=str(certificate), ssl_keyfile=str(key)) as url, client_of(old) as kept:
        assert kept.get(f"{url}/health").is_success
        whole = second.cert_chain_pems[0].bytes()
        for count, broken in enumerate([b"", whole[:200], whole], start=1):  # The last lacks its key.
            (tmp_path / "new").write_bytes(broken)
            (tmp_path / "new").replace(certificate)
            wait_until(lambda count=count: len(messages) == count)
            assert "stay as they were" in messages[-1] and is_served(url, old)
        second.private_key_pem.write_to_path(key)
        wait_until(lambda: "Reloaded" in messages[-1])
        assert is_served(url, new) and not is_served(url, old)
        assert kept.get(f"{url}/health").is_success


def test_an_authority_for_clients_can_be_withdrawn(tmp_path, messages):
    ours, old, new = trustme.CA(), trustme.CA(), trustme.CA()
    ours.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    old.cert_pem.write_to_path(tmp_path / "ca.pem")
    clients = [old.issue_cert("a.example"), new.issue_cert("b.example"), None]
    files = {"ssl_certfile": str(tmp_path / "tls.pem"), "ssl_ca_certs": str(tmp_path / "ca.pem")}
    with without_model(**files, ssl_cert_reqs=2) as url:
        assert [is_served(url, ours, each) for each in clients] == [True, False, False]
        new.cert_pem.write_to_path(tmp_path / "ca.pem")
        wait_until(lambda: "Reloaded the TLS certificates" in messages)
        assert [is_served(url, ours, each) for each in clients] == [False, True, False]


@pytest.mark.parametrize("flag", ["ssl_certfile", "ssl_keyfile"])
def test_tls_files_that_are_unusable_stop_the_start(tmp_path, flag):
    with pytest.raises(StartupError, match="--ssl-"), without_model(**{flag: str(tmp_path / "missing")}):
        pass


def test_a_unix_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path has at most 107 bytes.
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind("s")
    with without_model(uds="s") as url, httpx.Client(transport=httpx.HTTPTransport(uds="s")) as client:
        with pytest.raises(StartupError, match="in use"), without_model(uds="s"):
            pass
        assert client.get(f"{url}/v1/models").json()["error"]["code"] == "model_loading"
    assert not (tmp_path / "s").exists()
    (tmp_path / "s").write_text("mine")
    with pytest.raises(StartupError, match="--uds"), without_model(uds="s"):
        pass
    assert (tmp_path / "s").read_text() == "mine"


def test_vllms_health_and_no_docs():
    with (
        without_model(health_needs_engine=True, disable_fastapi_docs=True) as url,
        httpx.Client(base_url=url, trust_env=False) as client,
    ):
        assert [client.get(path).status_code for path in ("/health", "/docs", "/openapi.json")] == [
            503,
            404,
            404,
        ]
        assert "/docs" not in client.get("/nowhere").text


@pytest.mark.parametrize(
    ("agent", "dev_mode", "status"),
    [
        ("python-requests/2.32.5", "", 503),
        ("python-httpx/0.28.1", "1", 503),
        ("kube-probe/1.34", "1", 200),
        ("curl/8.14.1", "", 200),
    ],
)
def test_a_trainer_waits_at_health_for_a_model_that_loads(hermes, monkeypatch, agent, dev_mode, status):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", dev_mode)
    headers = {"user-agent": agent}
    with without_model() as url:
        assert httpx.get(f"{url}/health", headers=headers, trust_env=False).status_code == status
    assert hermes.http.get("/health", headers=headers).status_code == 200


LONG_BODY_BYTES = 2**24  # More than the kernel's buffers hold.


def answer_at_length(app):
    return Response(b"a" * LONG_BODY_BYTES)


def read_after(seconds, response):
    time.sleep(seconds)
    return response.read()


@pytest.mark.parametrize("delay", [0, 4 * TICK_SECONDS])
def test_a_stop_waits_for_a_tls_client_to_read_but_not_to_close(tmp_path, monkeypatch, caplog, delay):
    monkeypatch.setattr("app.server.FastAPI.build_middleware_stack", answer_at_length)
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    client = trusting(authority).wrap_socket(socket.socket(), server_hostname="127.0.0.1")
    client.settimeout(60)
    with client, ThreadPoolExecutor(1) as reader:
        # The grace is shorter than the 30 s after which the transport itself gives up on a client.
        with without_model(grace_seconds=20, ssl_certfile=str(tmp_path / "tls.pem")) as url:
            client.connect(("127.0.0.1", httpx.URL(url).port))
            client.sendall(b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n")
            response = http.client.HTTPResponse(client)
            response.begin()
            body = reader.submit(read_after, delay, response)
        assert "timeout graceful shutdown exceeded" not in caplog.text
        assert len(body.result()) == LONG_BODY_BYTES
        assert client.recv(1) == b""
