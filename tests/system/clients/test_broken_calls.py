"""Agents meet a call that is broken or cut. None runs what the model wrote, and each asks the model again.

Where it can, the call holds enough to make a file, so the project's folder shows whether it ran.
"""

import pytest

from app.api.http.reply_responses import ReplyResponse
from app.errors import ApiError
from tests.conftest import local_server
from tests.support.protocols import broken_xml_call, xml_call
from tests.support.replay import say
from tests.support.templates import XML_TEMPLATE
from tests.system.clients.agents import CONTEXT, agents_sdk, claude_code, codex

pytestmark = pytest.mark.slow

QUESTION, ANSWER = "Make the file.", "That call went wrong."
PATCH = "*** Begin Patch\n*** Add File: ran\n+x\n*** End Patch"


@pytest.fixture(scope="module")
def server():
    with local_server(*XML_TEMPLATE, max_model_len=CONTEXT) as server:
        yield server


@pytest.fixture
def meets(server):
    """Has the model write a call and then an answer, and checks that the agent comes to that answer."""

    def meets(call, ask, outcome="broken"):
        stub = server.core.stub
        stub.queued.clear()
        stub.queued.extend(say(f"Hm.\n</think>\n\n{output}", step=3) for output in (call, ANSWER))
        before = count(outcome)
        assert ask(QUESTION).endswith(ANSWER)
        assert count(outcome) == before + 1

    def count(outcome):
        return server.metric("prefrontal_call_outcomes_total", outcome=outcome)

    return meets


@pytest.fixture
def without_streams(monkeypatch):
    """Claude Code asks for a whole reply when its stream is refused."""
    respond = ReplyResponse.__call__

    async def refuse_streams(self, *arguments):
        if self._reply.streams:
            raise ApiError("No streams here.", status=404)
        await respond(self, *arguments)

    monkeypatch.setattr(ReplyResponse, "__call__", refuse_streams)


@pytest.mark.parametrize("delivery", ["whole", "streamed"])
@pytest.mark.parametrize("outcome", ["broken", "cut"])
def test_claude_code(server, installed, project, run, meets, request, outcome, delivery):
    if delivery == "whole":
        request.getfixturevalue("without_streams")
    calls = {
        # All that the tool requires is in the part that can be read.
        "broken": broken_xml_call("Bash", command="touch ran", description="Makes it."),
        "cut": xml_call("Bash", command="touch ran", description="long " * 400),
    }
    flags = ["--tools", "Bash", "--allowedTools", "Bash"]
    ask = claude_code(server, installed, run, *flags, CLAUDE_CODE_MAX_OUTPUT_TOKENS="200")
    meets(calls[outcome], ask, outcome)
    assert not list(project.iterdir())


@pytest.mark.parametrize(
    "call",
    [broken_xml_call("exec_command", cmd="touch ran"), broken_xml_call("apply_patch", input=PATCH)],
    ids=["function", "custom"],
)
def test_codex(server, installed, home, project, run, meets, call):
    meets(call, codex(server, installed, run, home, "--sandbox", "workspace-write"))
    assert not list(project.iterdir())


@pytest.mark.parametrize("delivery", ["whole", "streamed"])
@pytest.mark.parametrize("protocol", ["chat", "responses"])
def test_agents_sdk(server, installed, project, run, meets, protocol, delivery):
    def ask(question):
        return agents_sdk(server, installed, run, protocol, delivery, "client", ["write_file"], question)[0]

    meets(broken_xml_call("write_file", path="ran", text="x"), ask)
    assert not list(project.iterdir())


@pytest.mark.parametrize("delivery", ["whole", "streamed"])
def test_agents_sdk_with_a_custom_tool(server, installed, project, run, meets, delivery):
    """The SDK has these only in Responses. It calls the handler whatever the status, here with no text."""

    def ask(question):
        return agents_sdk(server, installed, run, "responses", delivery, "client", ["take_note"], question)[0]

    meets(broken_xml_call("take_note", input="ran"), ask)
    assert (project / "notes.txt").read_text() == "\n"
