"""Agents as a trainer's harness: under --exact-history, a whole session is one sequence of tokens."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest

from tests.conftest import local_server
from tests.support.agents import odd_ids
from tests.support.client import Client
from tests.support.protocols import MESSAGES, RESPONSES, events_of, xml_call
from tests.support.replay import say
from tests.support.templates import XML_TEMPLATE
from tests.system.clients.agents import CONTEXT, agents_sdk, claude_code, codex

pytestmark = pytest.mark.slow

QUESTIONS = ("Mend the porch lamp.", "And the attic?", "Is that everything?")
ANSWERS = ("The porch is lit.", "So is the attic.", "Yes.")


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
    """Its template drops the reasoning from before the last question."""
    with local_server(*XML_TEMPLATE, "--exact-history", max_model_len=CONTEXT) as server:
        yield server


@pytest.fixture
def proxy(server):
    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as proxy:
        proxy.upstream, proxy.added, proxy.turns = server, {}, []
        proxy.client = Client(f"http://127.0.0.1:{proxy.server_port}")
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield proxy
        proxy.shutdown()


@pytest.fixture
def play(server, proxy, project):
    """Has an agent ask the questions, while the model writes `steps` before each answer in odd tokens.

    If the agent goes through the proxy, what that records must be what the engine read and wrote.
    """
    (project / "upstairs").mkdir()
    (project / "porch.txt").write_text("The lamp is out.\n")
    (project / "upstairs/attic.txt").write_text("The lamp flickers.\n")

    def play(ask_all, *steps):
        texts = [
            text for calls, answer in zip(steps, ANSWERS, strict=True) for text in (*calls, f"{answer} \n")
        ]
        model, stub = server.core.model, server.core.stub
        replies = [
            odd_ids(model, f"Step {at},  at 20 °C.\n\n</think>\n{text}") for at, text in enumerate(texts)
        ]
        stub.received.clear()
        stub.queued.clear()
        stub.queued.extend(say(ids=ids, step=3) for ids in replies)
        adjustments = server.metric("prefrontal_adjustments_total", field="exact_history")
        assert [answer.strip() for answer in ask_all()] == list(ANSWERS)

        prompts = [list(request.prompt_token_ids) for request in stub.received]
        assert len(prompts) == len(replies), "the client made a request that the script doesn't have"
        replies = [[*ids, model.checkpoint.tokenizer.eos_token_id] for ids in replies]
        for turn, prompt, ids in zip(proxy.turns, prompts, replies, strict=bool(proxy.turns)):
            assert (turn["prompt_token_ids"], turn["token_ids"]) == (prompt, ids)
            assert len(turn["token_logprobs"]) == len(ids)
        for at, (before, after) in enumerate(pairwise(prompts)):
            sequence = before + replies[at]
            assert after[: len(sequence)] == sequence, f"prompt {at + 1} begins a new sequence"
        assert server.metric("prefrontal_adjustments_total", field="exact_history") == adjustments
        print(f"{len(prompts)} prompts, in one sequence of {len(prompts[-1]) + len(replies[-1])} tokens")
        return model.decode(prompts[-1])

    return play


def test_claude_code(proxy, installed, project, run, play):
    # It sends this as a reminder in the middle of a turn, once it has read a file in that folder.
    (project / "upstairs/CLAUDE.md").write_text("Mind the steps.")
    flags = ("--tools", "Read,Edit,Write,Bash", "--permission-mode", "acceptEdits")
    ask = claude_code(
        proxy.client, installed, run, *flags, CLAUDE_CODE_EXTRA_BODY='{"return_token_ids": true}'
    )
    porch, attic = project / "porch.txt", project / "upstairs/attic.txt"
    last_prompt = play(
        lambda: [ask(QUESTIONS[0]), *(ask("--continue", question) for question in QUESTIONS[1:])],
        [
            f"Look.\n{xml_call('Read', file_path=porch)}\n{xml_call('Read', limit=9, file_path=attic)}",
            xml_call("Edit", file_path=porch, old_string="out", new_string="lit ").replace(
                "</function>\n", ""
            ),
        ],
        [
            xml_call("Write", file_path=attic, content="The lamp is lit.  "),
            xml_call("Bash", command=f"cd {project} && ls upstairs"),
        ],
        [],
    )
    assert porch.read_text().strip() == attic.read_text() == "The lamp is lit."
    assert "Mind the steps." in last_prompt and proxy.turns


def test_codex(proxy, installed, home, run, play):
    proxy.added = {"return_token_ids": True}
    ask = codex(proxy.client, installed, run, home)
    read = [xml_call("exec_command", cmd=f"cat {name}") for name in ("porch.txt", "upstairs/attic.txt")]
    last_prompt = play(
        lambda: [ask(QUESTIONS[0]), *(ask("resume", "--last", question) for question in QUESTIONS[1:])],
        [f"I will look.\n{read[0]}\n{read[1]}", read[0].replace("</function>\n", "")],
        [read[1]],
        [],
    )
    assert "The lamp flickers." in last_prompt and proxy.turns


@pytest.mark.parametrize("protocol", ["chat", "responses"])
def test_agents_sdk(server, installed, run, play, protocol):
    read = [xml_call("read_file", path=name) for name in ("porch.txt", "upstairs/attic.txt")]
    last_prompt = play(
        lambda: agents_sdk(server, installed, run, protocol, "streamed", "client", ["read_file"], *QUESTIONS),
        [f"I will look.\n{read[0]}\n{read[1]}"],
        [read[1]],
        [],
    )
    assert "The lamp flickers." in last_prompt
