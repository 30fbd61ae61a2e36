"""Requests in the shapes that real clients send. The whole history must reach the model."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.support.protocols import xml_call
from tests.support.replay import REPORT, read_report

SHAPES = yaml.safe_load(Path(__file__).with_name("client_shapes.yaml").read_bytes())
HISTORY = (
    "Mind the lamps.",
    "Darker.",
    f"<think>\nToo bright.\n</think>\n\n{xml_call('dim', level=40)}",
    REPORT,
)
HISTORY_WITH_SCREENSHOT = (
    "Mind the lamps.",
    "Darker.",
    f"<think>\nToo bright.\n</think>\n\nI will look.\n\n{xml_call('dim', level=40)}\n{xml_call('look')}",
    REPORT,
    "An image was left out",
)


def answer_of(reply):
    if "choices" in reply:
        return reply["choices"][0]["message"]["content"]
    return (reply["output"][0] if "output" in reply else reply)["content"][0]["text"]


def send(server, shape):
    """The prompt, and what was adjusted."""
    # The report must be an answer: the grammar of a strict tool lets no reply end inside its reasoning.
    body = shape["body"] | {"chat_template_kwargs": {"enable_thinking": False}}
    reply = server.http.post(shape["path"], content=json.dumps(body).replace("RESULT", REPORT))
    assert reply.status_code == 200, reply.text
    return read_report(answer_of(reply.json()))["prompt"], reply.headers.get("x-request-adjusted", "")


def found_in(prompt, texts):
    return tuple(re.findall("|".join(map(re.escape, texts)), prompt))


def name_of(shape):
    return shape["client"] + shape["path"]


@pytest.mark.parametrize("shape", SHAPES["shapes"], ids=name_of)
def test_shape(xml, shape):
    prompt, adjusted = send(xml, shape)
    assert re.fullmatch(shape.get("adjusted", ""), adjusted)
    assert found_in(prompt, HISTORY) == HISTORY
    assert "Dim the lamps." in prompt and "billing" not in prompt


@pytest.mark.parametrize("shape", SHAPES["screenshots"], ids=name_of)
def test_parallel_calls_with_a_screenshot(xml, shape):
    prompt, adjusted = send(xml, shape)
    assert "history.image=omitted" in adjusted
    assert found_in(prompt, HISTORY_WITH_SCREENSHOT) == HISTORY_WITH_SCREENSHOT
    assert "iVBOR" not in prompt
