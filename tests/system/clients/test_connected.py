"""Agents that have only the settings of `prefrontal connect` work with a server that has keys."""

import json
import re

import pytest

from app.context.compaction import SUMMARY_REQUEST
from tests.conftest import local_server
from tests.support.client import KEYS
from tests.support.protocols import xml_call
from tests.support.replay import say
from tests.support.templates import XML_TEMPLATE
from tests.system.clients.agents import claude_code, codex, opencode

pytestmark = pytest.mark.slow

NAME = 'team/it\'s "{env:HOME}" $(touch ran) é'
CONTEXT = 32768
# Figures have more tokens for their bytes than the agents reckon with.
TABLE = "".join(f"{n},{n * 7919 % 10007},{n % 13}\n" for n in range(20_000))
PATCH = """*** Begin Patch
*** Update File: lamps.py
@@ def lumens():
-    return 80
+    return 120
*** Add File: notes/porch.txt
+The porch lamp is out.
*** End Patch"""


@pytest.fixture(scope="module")
def shared():
    flags = [*XML_TEMPLATE, "--served-model-name", NAME, "--api-key", KEYS["ada"]]
    with local_server(*flags, key=KEYS["ada"], max_model_len=CONTEXT) as server:
        yield server


@pytest.fixture
def server(shared):
    for kept in (shared.core.stub.queued, shared.core.stub.received, shared.request_log):
        kept.clear()
    shared.core.stub.answer = None
    return shared


def reply(output):
    return say(f"Hm.\n</think>\n\n{output}", step=3)


def script(server, *outputs):
    server.core.stub.queued.extend(map(reply, outputs))


def repeat(server, calls):
    """The model makes these calls and then answers. A request for a summary gets that answer too."""

    def answer(ids):
        prompt = server.core.model.decode(list(ids))
        is_for_summary = SUMMARY_REQUEST.strip() in prompt or "<tools>" not in prompt  # opencode's has none.
        return reply("Numbers." if is_for_summary or not calls else calls.pop())

    server.core.stub.answer = answer


def assert_compacted_in_time(server, route):
    lines = [line for line in server.request_log if line["route"] == route]
    assert {line["status"] for line in lines} == {200}
    sizes = [line["prompt_tokens"] for line in lines]
    assert CONTEXT * 0.6 < max(sizes) < CONTEXT - 2048 and sizes != sorted(sizes)


def prompts(server):
    decode = server.core.model.checkpoint.tokenizer.decode
    return [decode(list(request.prompt_token_ids)) for request in server.core.stub.received]


def test_codex_applies_a_patch(server, installed, home, project, run):
    (project / "lamps.py").write_text("def watts():\n    return 80\n\n\ndef lumens():\n    return 80\n")
    script(server, xml_call("apply_patch", input=PATCH), "It is brighter.")
    events = codex(server, installed, run, home, "--sandbox", "workspace-write", "--json")("Brighten it.")
    items = [event["item"] for event in map(json.loads, events.splitlines()) if "item" in event]

    assert (
        project / "lamps.py"
    ).read_text() == "def watts():\n    return 80\n\n\ndef lumens():\n    return 120\n"
    assert (project / "notes/porch.txt").read_text() == "The porch lamp is out.\n"
    assert "file_change" in [item["type"] for item in items] and items[-1]["text"] == "It is brighter."
    assert "metadata" not in events
    first, second = prompts(server)
    assert "*** Update File: src/prices.py" in first and second.startswith(first)


def test_codex_applies_the_example_in_its_instructions(server, installed, home, project, run):
    (entry,) = server.http.get("/v1/models", params={"client_version": "1"}).json()["models"]
    example = re.search(r"\*\*\* Begin Patch.*End Patch", entry["base_instructions"], re.DOTALL)[0]
    (project / "src").mkdir()
    (project / "src/old_prices.py").touch()
    old = "def total(items):\n    subtotal = sum(item.price for item in items)\n    return subtotal\n"
    (project / "src/prices.py").write_text(old)
    script(server, xml_call("apply_patch", input=example), "Done.")
    assert codex(server, installed, run, home, "--sandbox", "workspace-write")("Round it.") == "Done."
    assert sorted(path.name for path in project.glob("*/*.*")) == ["prices.md", "prices.py"]
    assert "round(subtotal, 2)" in (project / "src/prices.py").read_text()


def test_codex_cuts_outputs_and_compacts_before_the_context_ends(server, installed, home, project, run):
    (project / "table.csv").write_text(TABLE)
    calls = [xml_call("exec_command", cmd="cat table.csv")] * 12
    repeat(server, calls)
    assert codex(server, installed, run, home)("Read it.") == "Numbers."
    assert not calls
    assert_compacted_in_time(server, "/v1/responses")


def test_codex_falls_back_from_websockets_at_once(server, installed, home, run):
    script(server, "Hello.")
    flags = ["--config", "model_providers.prefrontal.supports_websockets=true"]
    assert codex(server, installed, run, home, *flags)("Hi.") == "Hello."
    lines = [line for line in server.request_log if line["route"] == "/v1/responses"]
    assert [(line["method"], line["status"]) for line in lines] == [("GET", 426), ("POST", 200)]


def test_claude_code(server, installed, project, run):
    script(server, "Hello.")
    assert claude_code(server, installed, run, "--tools", "Read")("Hi.") == "Hello."
    assert not list(project.iterdir())


def test_opencode(server, installed, home, project, run):
    (project / "hall.txt").write_text("The hall lamp burns at 80 lumens.")
    script(server, xml_call("read", filePath=project / "hall.txt"), "At 80.")
    assert opencode(server, installed, run, home)("How bright is it?").endswith("At 80.")
    first, second = prompts(server)
    assert second.startswith(f"{first}Hm.\n</think>") and "burns at 80 lumens" in second


def test_opencode_cuts_outputs_and_compacts_before_the_context_ends(server, installed, home, project, run):
    (project / "table.csv").write_text(TABLE)
    calls = [
        xml_call("bash", command=f"tail -n +{n} table.csv", description="Reads it.") for n in range(1, 9)
    ]
    repeat(server, calls)
    assert opencode(server, installed, run, home)("Read it.").endswith("Numbers.")
    assert not calls
    assert_compacted_in_time(server, "/v1/chat/completions")
