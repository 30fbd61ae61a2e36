"""Keys, certificates and a Unix socket, on a real server with two front-ends."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import trustme

from tests.support.chat import CHAT, streamed
from tests.support.client import trusting, wait_until
from tests.support.replay import saying
from tests.support.server import COMMAND, Server, replay_environment
from tests.support.templates import SMOLLM2, SMOLLM3

pytestmark = pytest.mark.slow


def test_keys_and_certificates_change_in_every_front_end(tmp_path):
    old, new = trustme.CA(), trustme.CA()
    keys, pem = tmp_path / "keys", tmp_path / "tls.pem"
    keys.write_text("sk-gone\nsk-stays priority=-1\n")
    old.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    flags = ("--api-server-count", 2, "--api-key-file", keys, "--ssl-certfile", pem)
    with Server.replay(
        *flags, "--scheduling-policy", "priority", verify=trusting(old, new), key="sk-stays"
    ) as server:
        server.wait_ready()

        def statuses(key, authority):
            """Of many new connections at once, so that both front-ends get some."""

            def status(_):
                body, headers = {"messages": saying("a")}, {"x-api-key": key}
                try:
                    with httpx.Client(verify=trusting(authority), trust_env=False, timeout=60) as client:
                        return client.post(server.url + CHAT, json=body, headers=headers).status_code
                except httpx.ConnectError:
                    return 0

            with ThreadPoolExecutor(8) as pool:
                return sorted(pool.map(status, range(24)))

        assert set(statuses("sk-gone", old)) == {200}
        with ThreadPoolExecutor(1) as reader:
            stream = reader.submit(streamed, server, saying(" on", repeat=400, step_ms=25))
            wait_until(lambda: server.metric("prefrontal_open_sequences"))
            keys.write_text("sk-new requests_per_minute=1\nsk-stays priority=-1\n")
            new.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
            wait_until(lambda: set(statuses("sk-gone", new)) == {401})
            assert stream.result()["content"] == " on" * 400
        assert set(statuses("sk-stays", old)) == {0}

        assert server.http.post(
            CHAT, json={"messages": saying("a")}, headers={"authorization": "Bearer sk-new"}
        ).is_success
        assert set(statuses("sk-new", new)) == {429}
        wait_until(lambda: server.metric("http_requests_total", handler=CHAT, status="2xx") >= 26)
        assert server.metric("prefrontal_usage_tokens_total", key="key-2", kind="completion") == 401
        assert server.log.count("Reloaded") == 2 and "no effect" not in server.log and "sk-" not in server.log


def test_two_front_ends_on_a_unix_socket(tmp_path_factory):
    path = tmp_path_factory.mktemp("uds") / "s"
    command = [
        COMMAND,
        "serve",
        SMOLLM3,
        "--max-model-len",
        "4096",
        "--api-server-count",
        "2",
        "--uds",
        str(path),
    ]
    transport = httpx.HTTPTransport(uds=str(path))
    with (
        subprocess.Popen(command, env=replay_environment()) as process,
        httpx.Client(transport=transport, timeout=300) as client,
    ):
        try:
            wait_until(path.exists)
            wait_until(lambda: client.get("http://localhost/ready").is_success, 600)
            reply = client.post(f"http://localhost{CHAT}", json={"messages": saying("a"), "stream": True})
            assert reply.text.endswith("data: [DONE]\n\n")
        finally:
            process.terminate()
    assert (process.returncode, path.exists()) == (0, False)


def test_only_a_group_shares_the_prefix_cache(tmp_path):
    (tmp_path / "keys").write_text("a\nb\nc group=team\nd group=team\n")
    flags = ("--device", "cpu", "--max-model-len", 1024, "--api-key-file", tmp_path / "keys")
    with Server(SMOLLM2, *flags, key="a") as server:
        server.wait_ready()

        def hits(key):
            body, headers = {"prompt": "tide " * 200, "max_tokens": 1}, {"authorization": f"Bearer {key}"}
            usage = server.http.post("/v1/completions", json=body, headers=headers).json()["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"] > 0

        assert [hits(key) for key in "aabcd"] == [False, True, False, False, True]
