"""Where trl has a response template for a chat template, transformers' parser is a second opinion."""

import importlib
import re
import sys
from functools import cache
from types import SimpleNamespace
from unittest import mock

import pytest
from transformers.utils.chat_parsing import parse_response

from parsers import Parser
from tests.parsers.test_templates import NAMES
from tests.support.read_back import SCHEMAS, TOOLS, TURNS, Turn, from_trl, tokenizations, turn_of

# A training template writes what its original does.
ORIGINALS = [name for name in NAMES if not name.endswith("_training")]


@cache
def trl():
    # trl is installed without its dependencies, which only this module of it needs.
    sys.modules.setdefault("trl.data_utils", mock.Mock())
    return importlib.import_module("trl.chat_template_utils")


def response_template(source):
    tokenizer = SimpleNamespace(chat_template=source)
    try:
        return trl().add_response_schema(tokenizer).response_template
    except ValueError:
        return None


def their_reading(template, tail, output):
    """None where transformers can't read the output."""
    try:
        message = parse_response(output, template, prefix=tail, tools=TOOLS)
    except ValueError:
        return None
    functions = [call["function"] for call in message.get("tool_calls", [])]
    reasoning = message.get("reasoning_content") or message.get("thinking") or message.get("reasoning") or ""
    calls = tuple((function["name"], function["arguments"]) for function in functions)
    return Turn(reasoning.strip(), message.get("content", "").strip(), calls)


def they_can_read(name, template, tail, output):
    anchor = template.get("start_anchor_pattern") or re.escape(template["start_anchor"])
    if not re.search(anchor, tail):
        return False  # The past turn lacks the block that the prompt opens.
    if name.startswith("lfm2"):
        # Its patterns take only a plain word for a name, and know no escapes.
        return "get-forecast" not in output and "def f(x)" not in output
    # Containers are read only as JSON, and Qwen3-Coder's template may write them as Python.
    return "[{'" not in output


@pytest.mark.slow
def test_we_agree():
    compared = 0
    for name in ORIGINALS:
        subject = from_trl(name)
        if not (template := response_template(subject.template.source)):
            continue
        for turn in TURNS:
            tail, output, _ = subject.output(turn)
            theirs = their_reading(template, tail, output + subject.stop_token(turn))
            if theirs and they_can_read(name, template, tail, output):
                vocabulary, tokens = tokenizations(output)[0]
                ours = Parser(subject.family, vocabulary, prompt_tail=tail, tools=SCHEMAS).parse(tokens)
                assert turn_of(ours) == theirs, (name, output)
                compared += 1
    assert compared > 350
