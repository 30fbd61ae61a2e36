"""llm-comply checks each protocol against its specification."""

import json

import pytest

from tests.conftest import local_server
from tests.media.support import VISION

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def vision():
    with local_server(**VISION) as server:
        yield server


@pytest.mark.parametrize(
    ("form", "prefix", "by_design"),
    [
        ("openai-chat", "chat-", ["image-input", "error-handling"]),
        ("open-responses", "", ["image-input", "error-handling", "compact-missing-model"]),
        ("anthropic", "anth-", ["image-input"]),
    ],
)
def test_llm_comply(hermes, smollm2, installed, run, form, prefix, by_design):
    """docs/verification.md explains the failures."""
    command = [installed("llm-comply") / "llm-comply", "--format", form, "--json"]

    def statuses(server, *more):
        target = ("-u", f"{server.url}/v1", "-k", "none", "-m", server.model, "--timeout", "500")
        results = json.loads(run(*command, *target, *more, statuses=(0, 1)))["results"]
        return {result["id"].removeprefix(prefix): result["status"] for result in results}

    failed = {name for name, status in statuses(hermes).items() if status == "failed"}
    assert failed == {*by_design, "tool-calling"}
    assert statuses(smollm2, "--filter", f"{prefix}tool-calling") == {"tool-calling": "passed"}


@pytest.mark.parametrize(
    ("form", "check"),
    [
        ("openai-chat", "chat-image-input"),
        ("open-responses", "image-input"),
        ("anthropic", "anth-image-input"),
    ],
)
def test_a_model_that_sees_passes_the_image_check(vision, installed, run, form, check):
    command = [installed("llm-comply") / "llm-comply", "--format", form, "--json", "--filter", check]
    target = ("-u", f"{vision.url}/v1", "-k", "none", "-m", vision.model, "--timeout", "500")
    results = json.loads(run(*command, *target, statuses=(0, 1)))["results"]
    assert [result["status"] for result in results] == ["passed"], results
