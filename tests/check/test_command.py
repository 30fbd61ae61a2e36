"""The command as an operator meets it: addresses, keys, TLS, waiting, and what it prints."""

import os
import re
import shutil
import socket
import ssl
import subprocess
import sys

import pytest
import trustme

from app.check.check_command import base_url, check
from app.check.suite import CannotCheck
from tests.check.toy_server import CHAT, ToyServer

pytestmark = pytest.mark.usefixtures("plain_surroundings")

KEY = "sk-7f3a9c01"
QUICK = ("--only", "completions")


@pytest.fixture
def refusal(capsys):
    """The one line of a run that can't begin."""

    def refusal(*words):
        assert check(list(words)) == 1
        out, err = capsys.readouterr()
        assert not out and err.count("\n") == 1
        return err

    return refusal


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("localhost:8000", "http://localhost:8000"),
        (" HTTP://Localhost:8000/v1/ ", "http://localhost:8000"),
        ("127.0.0.1:8000/v1/chat/completions", "http://127.0.0.1:8000"),
        ("[::1]:8000/", "http://[::1]:8000"),
        ("http://localhost:8000/docs#/Status", "http://localhost:8000"),
        ("http://localhost:8000/?tab=chat", "http://localhost:8000"),
        ("llm.example/v1", "https://llm.example"),
        ("llm.example:443", "https://llm.example"),
        ("llm.example:80", "http://llm.example:80"),
        ("https://llm.example/v1/team%20a/v1/models", "https://llm.example/v1/team%20a"),
    ],
)
def test_urls_as_people_type_them(typed, url):
    assert base_url(typed) == url


@pytest.mark.parametrize(
    "typed",
    ["", "http://", "ftp://llm.example", "localhost:port", "localhost:99999", "me:hunter2@localhost:80"],
)
def test_what_is_no_url_is_refused(typed):
    with pytest.raises(CannotCheck) as refused:
        base_url(typed)
    assert "URL" in str(refused.value) and "hunter2" not in str(refused.value)


def test_the_url_is_required(capsys):
    with pytest.raises(SystemExit):
        check([])
    assert "required: URL" in capsys.readouterr().err


def test_a_root_path(run, refusal):
    with ToyServer(root="/llm") as server:
        assert run(f"127.0.0.1:{server.server_port}/llm/v1/", *QUICK)["ok"]
        assert "/v1/models answered 404" in refusal(f"127.0.0.1:{server.server_port}")


def test_an_unreachable_server(run, refusal, closed_port):
    line = f"Can't use http://127.0.0.1:{closed_port}. No connection: nothing listens there."
    assert refusal(f"127.0.0.1:{closed_port}") == f"prefrontal: {line}\n"
    assert run(f"127.0.0.1:{closed_port}", "--wait", 0.05)["error"] == line


def test_a_redirect_is_shown_and_not_followed(refusal):
    with ToyServer() as server:
        server.canned["/v1/models"] = [(308, {"location": f"{server.url}/new"}, "")]
        assert f"redirects to {server.url}/new" in refusal(server.url)
    assert len(server.received) == 1


def test_a_missing_or_wrong_key(refusal):
    with ToyServer(key=KEY) as server:
        assert "needs an API key" in refusal(server.url, "--wait", "5m")
        assert (
            refusal(server.url, "--api-key", "sk-wrong") == f"prefrontal: {server.url} refuses the API key.\n"
        )
        assert "line break" in refusal(server.url, "--api-key", "sk-one\nsk-two")


@pytest.mark.parametrize(
    ("variable", "value"),
    [("PREFRONTAL_API_KEY", f"{KEY}\n"), ("PREFRONTAL_API_KEY", f"{KEY},sk-other"), ("VLLM_API_KEY", KEY)],
)
def test_a_key_from_a_variable(run, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with ToyServer(key=KEY) as server:
        assert run(server.url, *QUICK)["ok"]


@pytest.mark.parametrize(
    "text", [f"# Keys\n\n{KEY} name=ada # Hers\nsk-other\n", f"sk-other\r\n{KEY} name=check"]
)
def test_a_key_from_the_servers_file(run, tmp_path, text):
    (tmp_path / "keys").write_text(text)
    with ToyServer(key=KEY) as server:
        assert run(server.url, "--api-key-file", tmp_path / "keys", *QUICK)["ok"]


@pytest.mark.parametrize("flag", ["--api-key-file", "--cacert", "--cert"])
def test_a_missing_file(refusal, tmp_path, closed_port, flag):
    assert f"{flag}: can't" in refusal(f"127.0.0.1:{closed_port}", flag, str(tmp_path / "missing"))


def test_tls_with_a_private_authority(run, refusal, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")
    trusting = ("--cacert", tmp_path / "ca.pem", *QUICK)
    with ToyServer(tls=tls) as server:
        assert "Give --cacert" in refusal(server.url)
        assert "https://" in refusal(f"127.0.0.1:{server.server_port}")
        assert run(f"127.0.0.1:{server.server_port}", *trusting)["ok"]
        assert run(server.url, "--insecure", *QUICK)["ok"]
        authority.configure_trust(tls)
        tls.verify_mode = ssl.CERT_REQUIRED
        assert not run(server.url, *trusting)["ok"]
        assert run(server.url, "--cert", tmp_path / "client.pem", *trusting)["ok"]


def test_a_server_that_loads(run, refusal):
    with ToyServer() as server:
        server.refuse("/v1/models", 503, times=4, retry_after=5, message="The model is loading.")
        assert re.search("--wait SECONDS .* The model is loading", refusal(server.url))
        assert run(server.url, "--wait", "5m", *QUICK)["ok"]


def test_the_base_model_is_checked_unless_another_is_named(run, refusal):
    with ToyServer() as server:
        server.cards.insert(0, {"id": "pirate", "parent": "toy"})
        assert run(server.url, *QUICK)["model"] == "toy"
        assert run(server.url, "--model", "pirate", *QUICK)["model"] == "pirate"
        assert "no model gpt. It serves: pirate, toy." in refusal(server.url, "--model", "gpt")
    assert [body["model"] for body in server.sent_to("/v1/completions")] == ["toy", "pirate"]


def test_limits_are_waited_for(run):
    with ToyServer() as server:
        server.refuse("/v1/models", 429, retry_after=0)
        server.refuse(CHAT, 429, times=3, retry_after=0)
        server.refuse(CHAT, 503, times=3, retry_after=0, code="too_many_sequences")
        assert run(server.url, "--only", "burst", "restarts")["ok"]


@pytest.mark.parametrize(
    ("status", "retry_after", "first", "second"),
    [
        (429, 900, "skip", "pass"),
        (503, 900, "fail", "skip"),
        (503, None, "fail", "pass"),
        (500, 1, "fail", "pass"),
    ],
)
def test_refusals_that_cant_be_waited_for(run, status, retry_after, first, second):
    with ToyServer() as server:
        server.refuse(CHAT, status, retry_after=retry_after)
        checks = run(server.url, "--only", "stream", "json")["checks"]
    assert (checks["stream"]["status"], checks["json"]["status"]) == (first, second)
    assert f"answered {status}: No." in checks["stream"]["detail"]


@pytest.mark.parametrize("content", ["<html>", {"choices": 3}, {"choices": [{"index": 0}]}, {}])
def test_a_reply_of_the_wrong_form_is_a_fault(run, content):
    with ToyServer() as server:
        server.canned[CHAT] = [(200, {}, content)]
        assert run(server.url, "--only", "json")["checks"]["json"]["status"] == "fail"


def test_a_server_that_hangs_costs_one_timeout(run):
    with ToyServer("hangs") as server:
        report = run(server.url, "--wait", "5m", "--timeout", 0.3, "--only", "stream", "json")
    assert "--timeout" in report["checks"]["stream"]["detail"]
    assert report["checks"]["json"]["detail"] == "The server has stopped answering."


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_a_curl_line_repeats_the_request_and_holds_no_key(capsys):
    with ToyServer("streams lose text", key=KEY) as server:
        server.refuse("/v1/completions", 403, message=f"{KEY} may not.")
        assert check([server.url, "--api-key", KEY, "--only", "logprobs", "completions"]) == 1
        out = capsys.readouterr().out
        sent = server.sent_to(CHAT)[-1]
        line = next(line for line in out.splitlines() if line.startswith("curl"))
        variables = os.environ | {"PREFRONTAL_API_KEY": KEY}
        again = subprocess.run(line, shell=True, env=variables, capture_output=True, text=True)
    assert again.stdout.endswith("data: [DONE]\n\n") and server.sent_to(CHAT)[-2:] == [sent, sent]
    assert KEY not in out and "Set PREFRONTAL_API_KEY" in out


def test_plain_lines_in_which_the_servers_text_stays_text(capsys):
    with ToyServer("streams end in errors", id="[bold]toy:smile:") as server:
        check([server.url, "--only", "stream", "json"])
    lines = re.sub(r" +[\d.]+ s\b", " T", capsys.readouterr().out).splitlines()
    assert lines[0] == f"Checking [bold]toy:smile: at {server.url}, family think, context 4096"
    assert lines[2] == r"FAIL  stream T  The reply ended in an error: [red]Bad\x1b[2J\nluck"
    assert lines[3].startswith("pass  json T  ")
    assert lines[-1] == "FAILED: 1 passed, 1 failed, 0 skipped, in T."


def test_the_command_loads_nothing_of_the_server():
    program = "import sys; from app.cli import main; status = main(); print(*sys.modules); sys.exit(status)"
    with ToyServer() as server:
        command = [sys.executable, "-c", program, "check", server.url, *QUICK]
        loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "app.check.suite" in loaded
    assert not {"torch", "vllm", "transformers", "numpy", "fastapi", "app.settings"} & set(loaded)
