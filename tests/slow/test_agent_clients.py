"""Real clients finish a scripted tool loop, and llm-comply checks each protocol.

They are installed with uv and npm, into PREFRONTAL_CLIENTS_DIR if it is set, so that it is done once.
"""

import json
import os
import socket
import subprocess
from pathlib import Path
from shutil import copy

import pytest

from tests.support.programs import install
from tests.support.protocols import xml_call
from tests.support.replay import say

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).with_name("clients")
PYTHON_PACKAGES = {
    "pydantic-ai": ["pydantic-ai-slim[openai,anthropic]==2.82.0", "llm-comply==0.5.0"],
    "litellm": ["litellm==1.114.2"],
}
NODE_PACKAGES = [
    *(
        "ai@6.0.347",
        "@ai-sdk/openai@3.0.141",
        "@ai-sdk/anthropic@3.0.146",
        "@ai-sdk/openai-compatible@2.0.92",
    ),
    *("zod@4.6.7", "@openai/codex@0.177.3"),
]
CODEX_CONFIG = """
model = "{model}"
model_provider = "prefrontal"
model_context_window = 32768
show_raw_agent_reasoning = true
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.prefrontal]
name = "Prefrontal"
base_url = "{url}/v1"
wire_api = "responses"

[features]
view_image = false
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false
"""
PROMPT = say(f"Too bright.\n</think>\n\n{xml_call('dim', level=40)}")
TOOL_RESULT = say("That worked.\n</think>\n\nThe lamps are low.")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Path(os.environ.get("PREFRONTAL_CLIENTS_DIR") or tmp_path_factory.mktemp("clients"))


@pytest.fixture(scope="module")
def node_folder(folder):
    npm = ["npm", "install", "--no-audit", "--no-fund", "--prefix", folder / "node"]
    subprocess.run([*npm, *NODE_PACKAGES], check=True)
    return folder / "node"


def python_bin(folder, name):
    return Path(install(folder / name, *PYTHON_PACKAGES[name])).parent


@pytest.fixture
def run(tmp_path):
    """Runs a client with none of the user's keys, and with a proxy that refuses all but loopback."""

    def run(*command, statuses=(0,), **variables):
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path),
            "DO_NOT_TRACK": "1",
            "NO_PROXY": "127.0.0.1",
            **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{deaf.getsockname()[1]}"),
        }
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 600}
        done = subprocess.run(command, env=env | variables, cwd=tmp_path, **options)
        assert done.returncode in statuses, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield run


def json_lines(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def check_loops(output):
    loops = json_lines(output)
    assert len({(loop["protocol"], loop["stream"]) for loop in loops}) == 6
    for loop in loops:
        assert (loop["levels"], loop["text"]) == ([40], "The lamps are low."), loop
        assert loop["reasoning"] == "That worked.", loop


def test_pydantic_ai(xml, folder, run):
    python = python_bin(folder, "pydantic-ai") / "python"
    check_loops(run(python, SCRIPTS / "with_pydantic_ai.py", xml.url, xml.model, PROMPT, TOOL_RESULT))


def test_litellm(xml, folder, run):
    command = [python_bin(folder, "litellm") / "python", SCRIPTS / "with_litellm.py", xml.url, xml.model]
    local = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}
    check_loops(run(*command, PROMPT, TOOL_RESULT, **local))


def test_ai_sdk(xml, node_folder, run):
    script = copy(SCRIPTS / "with_ai_sdk.mjs", node_folder)
    check_loops(run("node", script, xml.url, xml.model, PROMPT, TOOL_RESULT))


def test_codex(xml, node_folder, run, tmp_path):
    (home := tmp_path / ".codex").mkdir()
    (home / "config.toml").write_text(CODEX_CONFIG.format(model=xml.model, url=xml.url))
    (tmp_path / "note.txt").write_text(TOOL_RESULT)
    prompt = say(f"Read it first.\n</think>\n\n{xml_call('exec_command', cmd='cat note.txt')}")
    command = [node_folder / "node_modules/.bin/codex", "exec", "--json", "--sandbox", "read-only"]
    events = json_lines(run(*command, "--skip-git-repo-check", prompt))
    items = {event["item"]["type"]: event["item"] for event in events if event["type"] == "item.completed"}
    assert items["command_execution"]["exit_code"] == 0
    assert items["agent_message"]["text"] == "The lamps are low."
    assert events[-1]["type"] == "turn.completed"


@pytest.mark.parametrize(
    ("form", "prefix", "by_design"),
    [
        ("openai-chat", "chat-", ["image-input", "error-handling"]),
        ("open-responses", "", ["image-input", "error-handling"]),
        ("anthropic", "anth-", ["image-input"]),
    ],
)
def test_llm_comply(hermes, smollm2, folder, run, form, prefix, by_design):
    """docs/clients.md explains the failures."""
    command = [python_bin(folder, "pydantic-ai") / "llm-comply", "--format", form, "--json"]

    def statuses(server, *more):
        target = ("-u", f"{server.url}/v1", "-k", "none", "-m", server.model, "--timeout", "500")
        results = json.loads(run(*command, *target, *more, statuses=(0, 1)))["results"]
        return {result["id"].removeprefix(prefix): result["status"] for result in results}

    failed = {name for name, status in statuses(hermes).items() if status == "failed"}
    assert failed == {*by_design, "tool-calling"}
    assert statuses(smollm2, "--filter", f"{prefix}tool-calling") == {"tool-calling": "passed"}
