"""Requests in the shapes that real clients send. The whole history must reach the model."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.support.protocols import xml_call
from tests.support.replay import REPORT, read_report

SHAPES = yaml.safe_load(Path(__file__).with_name("client_shapes.yaml").read_bytes())["shapes"]
HISTORY = (
    "Mind the lamps.",
    "Darker.",
    f"<think>\nToo bright.\n</think>\n\n{xml_call('dim', level=40)}",
    REPORT,
)


def answer_of(reply):
    if "choices" in reply:
        return reply["choices"][0]["message"]["content"]
    return (reply["output"][0] if "output" in reply else reply)["content"][0]["text"]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape["client"] + shape["path"])
def test_shape(xml, shape):
    # The report must be an answer: the grammar of a strict tool lets no reply end inside its reasoning.
    body = shape["body"] | {"chat_template_kwargs": {"enable_thinking": False}}
    reply = xml.http.post(shape["path"], content=json.dumps(body).replace("RESULT", REPORT))
    assert reply.status_code == 200, reply.text
    assert re.fullmatch(shape.get("adjusted", ""), reply.headers.get("x-request-adjusted", ""))
    prompt = read_report(answer_of(reply.json()))["prompt"]
    assert re.findall("|".join(map(re.escape, HISTORY)), prompt) == list(HISTORY)
    assert "Dim the lamps." in prompt and "billing" not in prompt
