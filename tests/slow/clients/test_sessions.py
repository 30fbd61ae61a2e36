"""Agents finish the session of `session.py`, each set up as docs/clients.md says."""

import json
from pathlib import Path

import pytest

from tests.conftest import local_server
from tests.slow.clients.session import ANSWERS, NOTE, QUESTIONS, SCREENSHOT, Session
from tests.support.protocols import xml_call
from tests.support.templates import XML_TEMPLATE

pytestmark = pytest.mark.slow

CONTEXT = 65536
CODEX_CONFIG = """
model = "{model}"
model_provider = "prefrontal"
model_context_window = {context}
show_raw_agent_reasoning = true
web_search = "disabled"
sandbox_mode = "read-only"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.prefrontal]
name = "Prefrontal"
base_url = "{url}/v1"
wire_api = "responses"

[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false
multi_agent = false
goals = false
"""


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
    models = ["ANTHROPIC_MODEL", *(f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("OPUS", "SONNET", "HAIKU"))]
    switches = [
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
        *("DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER"),
    ]
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": "none",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        **dict.fromkeys(models, server.model),
        **dict.fromkeys(switches, "1"),
    }
    command = [installed("claude-code") / "claude", "--tools", "Read", "--output-format", "json", "--print"]

    def ask(*arguments):
        return json.loads(run(*command, *arguments, **variables))["result"]

    first, *later = QUESTIONS
    assert [ask(first), *(ask("--continue", question) for question in later)] == ANSWERS
    session.check(preserves_thinking=server.preserves_thinking)
    assert "Mind the steps." in session.prompts()[2]


def test_codex(server, installed, home, project, run):
    def call(name):
        if name == SCREENSHOT:
            return xml_call("view_image", path=name)
        return xml_call("exec_command", cmd=f"cat {name}")

    session = Session(server, project, call)
    (home / ".codex").mkdir()
    config = CODEX_CONFIG.format(model=server.model, url=server.url, context=CONTEXT)
    (home / ".codex/config.toml").write_text(config)

    def ask(*arguments):
        return run(installed("codex") / "codex", "exec", "--skip-git-repo-check", *arguments).strip()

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
    command = [installed("agents-sdk") / "python", Path(__file__).with_name("scripts") / "with_agents_sdk.py"]
    arguments = [server.url, server.model, protocol, delivery, memory, *QUESTIONS]
    assert json.loads(run(*command, *arguments)) == ANSWERS
    session.check(preserves_thinking=server.preserves_thinking)
