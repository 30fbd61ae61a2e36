"""Agents search for a tool that the prompt lacks, and call it. Each prompt begins with the one before."""

import json
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from tests.conftest import local_server
from tests.support.protocols import broken_xml_call, xml_call
from tests.support.replay import say
from tests.support.templates import XML_TEMPLATE
from tests.system.clients.agents import CONTEXT, claude_code, codex

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).with_name("scripts")
QUESTION, ANSWER = "Make the hall darker.", "It is darker now."
DESCRIPTION = "Lowers a lamp's brightness."


@pytest.fixture(scope="module")
def server():
    with local_server(*XML_TEMPLATE, max_model_len=CONTEXT) as server:
        yield server


@pytest.fixture
def prompts_for(server, project):
    """Has the model write these calls and an answer, checks that `dim` has run, and returns the prompts."""

    def prompts_for(ask, *calls):
        stub = server.core.stub
        stub.received.clear()
        stub.queued.clear()
        stub.queued.extend(say(f"Hm.\n</think>\n\n{output}", step=3) for output in (*calls, ANSWER))
        assert ask(QUESTION).strip() == ANSWER
        assert (project / "calls.txt").read_text() == 'dim {"level": 4}\n'
        decode = server.core.model.checkpoint.tokenizer.decode
        return [decode(list(request.prompt_token_ids)) for request in stub.received]

    return prompts_for


def check_loading(prompts):
    assert [prompt.count(DESCRIPTION) for prompt in prompts] == [0, 1, 1]
    for earlier, later in pairwise(prompts):
        assert later.startswith(earlier)


@pytest.fixture
def hall(project):
    """The settings of an MCP server."""
    return {"command": sys.executable, "args": [str(SCRIPTS / "lamp_server.py"), str(project)]}


@pytest.fixture
def ask_codex(server, installed, run, home, hall):
    flags = [f"--config=mcp_servers.hall.{key}={json.dumps(value)}" for key, value in hall.items()]
    return codex(server, installed, run, home, *flags, "--config=mcp_servers.hall.required=true")


def test_codex(ask_codex, prompts_for):
    search = xml_call("tool_search", query="lamp brightness", limit=1)
    check_loading(prompts_for(ask_codex, search, xml_call("mcp__hall__dim", level=4)))


def test_codex_runs_no_broken_search_and_asks_again(ask_codex, prompts_for):
    searches = [write("tool_search", query="lamp brightness") for write in (broken_xml_call, xml_call)]
    check_loading(prompts_for(ask_codex, *searches, xml_call("mcp__hall__dim", level=4))[1:])


def test_claude_code(server, installed, run, hall, prompts_for):
    flags = ["--mcp-config", json.dumps({"mcpServers": {"hall": hall}}), "--allowedTools", "mcp__hall"]
    ask = claude_code(server, installed, run, *flags, ENABLE_TOOL_SEARCH="true")
    search = xml_call("ToolSearch", query="select:mcp__hall__dim")
    check_loading(prompts_for(ask, search, xml_call("mcp__hall__dim", level=4)))


@pytest.mark.parametrize("execution", ["client", "server"])
def test_agents_sdk(server, installed, run, prompts_for, execution):
    """We run no search, so a tool that waits for one of ours is shown from the start."""
    command = [
        installed("agents-sdk") / "python",
        SCRIPTS / "with_agents_search.py",
        server.url,
        server.model,
    ]

    def ask(question):
        return run(*command, execution, question)

    call = xml_call("hall__dim", level=4)
    if execution == "client":
        check_loading(prompts_for(ask, xml_call("tool_search", query="lamp"), call))
    else:
        assert DESCRIPTION in prompts_for(ask, call)[0]
