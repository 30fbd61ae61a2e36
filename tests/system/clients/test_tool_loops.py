"""Client libraries finish a scripted tool loop on each protocol, whole and streamed."""

import json
from pathlib import Path
from shutil import copy

import pytest

from tests.support.protocols import xml_call
from tests.support.replay import say

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).with_name("scripts")
PROMPT = say(f"Too bright.\n</think>\n\n{xml_call('dim', level=40)}")
TOOL_RESULT = say("That worked.\n</think>\n\nThe lamps are low.")


def check_loops(output):
    loops = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert len({(loop["protocol"], loop["stream"]) for loop in loops}) == 6
    for loop in loops:
        assert (loop["levels"], loop["text"]) == ([40], "The lamps are low."), loop
        assert loop["reasoning"] == "That worked.", loop


def test_pydantic_ai(xml, installed, run):
    python = installed("pydantic-ai") / "python"
    check_loops(run(python, SCRIPTS / "with_pydantic_ai.py", xml.url, xml.model, PROMPT, TOOL_RESULT))


def test_litellm(xml, installed, run):
    command = [installed("litellm") / "python", SCRIPTS / "with_litellm.py", xml.url, xml.model]
    local = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}
    check_loops(run(*command, PROMPT, TOOL_RESULT, **local))


def test_ai_sdk(xml, installed, run):
    # Node looks for packages beside the script.
    script = copy(SCRIPTS / "with_ai_sdk.mjs", installed("ai-sdk").parents[1])
    check_loops(run("node", script, xml.url, xml.model, PROMPT, TOOL_RESULT))
