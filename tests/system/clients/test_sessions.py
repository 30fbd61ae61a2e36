"""Agents finish the session of `session.py`."""

import json

import pytest

from tests.conftest import local_server
from tests.support.protocols import xml_call
from tests.support.templates import XML_TEMPLATE
from tests.system.clients.agents import CONTEXT, agents_sdk, claude_code, codex
from tests.system.clients.session import ANSWERS, NOTE, QUESTIONS, SCREENSHOT, Session

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[False, True], ids=["last-turn", "every-turn"])
def server(request, tmp_path_factory):
    """The template writes the reasoning of the last turn only, or of every turn."""
    variables = json.dumps({"preserve_thinking": request.param})
    flags = [*XML_TEMPLATE, "--default-chat-template-kwargs", variables]
    flags += ["--store", tmp_path_factory.mktemp("store") / "responses.db"]
    with local_server(*flags, max_model_len=CONTEXT) as server:
        server.preserves_thinking = request.param
        yield server


def test_claude_code(server, installed, project, run):
    session = Session(server, project, lambda name: xml_call("Read", file_path=project / name))
    # It sends this as a reminder in the middle of a turn, once it has read a file in that folder.
    (project / "upstairs/CLAUDE.md").write_text("Mind the steps.")
    ask = claude_code(server, installed, run, "--tools", "Read")
    first, *later = QUESTIONS
    assert [ask(first), *(ask("--continue", question) for question in later)] == ANSWERS
    session.check(preserves_thinking=server.preserves_thinking)
    assert "Mind the steps." in session.prompts()[2]


def test_codex(server, installed, home, project, run):
    def call(name):
        if name == SCREENSHOT:
            return xml_call("view_image", path=name)
        return xml_call("exec_command", cmd=f"cat {name}")

    # The catalogue has told it that the model reads only text, so it writes a note of its own.
    session = Session(server, project, call, "you do not support image inputs")
    ask = codex(server, installed, run, home)
    first, *later = QUESTIONS
    assert [ask(first), *(ask("resume", "--last", question) for question in later)] == ANSWERS
    session.check(preserves_thinking=server.preserves_thinking)


@pytest.mark.parametrize("delivery", ["whole", "streamed"])
@pytest.mark.parametrize(
    ("protocol", "memory"),
    [
        ("chat", "client"),
        ("responses", "client"),
        ("responses", "previous_response_id"),
        ("responses", "conversations_session"),
        ("responses", "conversation_id"),
    ],
)
def test_agents_sdk(server, installed, project, run, protocol, memory, delivery):
    def call(name):
        if name == SCREENSHOT:
            return xml_call("view_image", path=name)
        return xml_call("read_file", path=name)

    # Chat has no place for an image in a result, so there the SDK writes a note of its own.
    note = {"responses": NOTE, "chat": "[tool output omitted]"}[protocol]
    session = Session(server, project, call, note)
    tools = ["read_file", "view_image"]
    assert agents_sdk(server, installed, run, protocol, delivery, memory, tools, *QUESTIONS) == ANSWERS
    session.check(preserves_thinking=server.preserves_thinking)
