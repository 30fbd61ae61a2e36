"""Claude Code and Codex take replies that have token ids, and a proxy can record a rollout from those."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.conftest import local_server
from tests.support.client import Client
from tests.support.protocols import MESSAGES, RESPONSES, events_of, xml_call
from tests.support.templates import XML_TEMPLATE
from tests.system.clients.agents import CONTEXT, claude_code, codex
from tests.system.clients.session import ANSWERS, QUESTIONS, SCREENSHOT, STEPS, TURN_STARTS, Session

pytestmark = pytest.mark.slow


class Recorder(BaseHTTPRequestHandler):
    """Passes requests on with its server's `added` fields, and keeps the end of each reply."""

    def do_GET(self):
        self.answer(self.server.upstream.http.get(self.path))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        response = self.server.upstream.http.post(self.path, json=body | self.server.added)
        path = self.path.partition("?")[0]
        if path == MESSAGES:
            self.server.turns.append(events_of(response)[-2]["delta"])
        elif path == RESPONSES:
            self.server.turns.append(events_of(response)[-1]["response"])
        self.answer(response)

    def answer(self, response):
        self.send_response(response.status_code)
        self.send_header("content-type", response.headers["content-type"])
        self.end_headers()
        self.wfile.write(response.content)


@pytest.fixture(scope="module")
def server():
    with local_server(*XML_TEMPLATE, max_model_len=CONTEXT) as server:
        yield server


@pytest.fixture
def proxy(server):
    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as proxy:
        proxy.upstream, proxy.added, proxy.turns = server, {}, []
        proxy.client = Client(f"http://127.0.0.1:{proxy.server_port}")
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield proxy
        proxy.shutdown()


def check(server, turns):
    """The turns are those of the first question, each with what the engine read and wrote."""
    tokenizer, steps = server.core.model.checkpoint.tokenizer, STEPS[: TURN_STARTS[1]]
    for turn, request, step in zip(turns, server.core.stub.received, steps, strict=True):
        assert turn["prompt_token_ids"] == list(request.prompt_token_ids)
        written = tokenizer.decode(turn["token_ids"])
        assert written.startswith(f"{step.reasoning}\n</think>") and written.endswith("<|im_end|>")
        assert len(turn["token_logprobs"]) == len(turn["token_ids"])


def test_claude_code(server, proxy, installed, project, run):
    Session(server, project, lambda name: xml_call("Read", file_path=project / name))
    extra = json.dumps({"return_token_ids": True})
    ask = claude_code(proxy.client, installed, run, "--tools", "Read", CLAUDE_CODE_EXTRA_BODY=extra)
    assert ask(QUESTIONS[0]) == ANSWERS[0]
    check(server, proxy.turns)


def test_codex(server, proxy, installed, home, project, run):
    def call(name):
        return xml_call("view_image", path=name) if name == SCREENSHOT else xml_call("exec_command", cmd="ls")

    Session(server, project, call)
    proxy.added = {"return_token_ids": True}
    assert codex(proxy.client, installed, run, home)(QUESTIONS[0]) == ANSWERS[0]
    check(server, proxy.turns)
