"""What docs/configuration.md tells an operator to type."""

import re
import shlex
from pathlib import Path

from app.cli.flags import parse_serve_flags
from app.generation.task import ThinkingPolicy
from parsers import Parser, choose_family, get_family
from parsers.family import EFFORTS
from tests.support.loaded import load
from tests.support.templates import SMOLLM2

PAGE = (Path(__file__).parents[2] / "docs/configuration.md").read_text()


def test_the_line_for_evaluations_leaves_thinking_alone():
    line = re.search(r"### Comparing evaluation scores.*?```sh\n(.*?)\n```", PAGE, re.DOTALL)[1]
    settings, engine_flags = parse_serve_flags(shlex.split(line.replace("\\\n", ""))[2:])
    assert (settings.content_fallback, settings.loop_breaking, engine_flags) == ("off", "off", ["MODEL"])
    for effort in EFFORTS:
        policy = ThinkingPolicy("on", effort)
        assert policy.token_budget(settings, template_reads_effort=False) is None
        assert policy.answer_reserve(settings, max_tokens=4096) == 0


def test_the_plain_reasoning_parser_leaves_reasoning_in_the_content():
    assert "`--reasoning-parser plain`" in PAGE
    tokenizer, vocabulary = load(SMOLLM2)
    parser = Parser(choose_family(get_family("hermes"), "plain", None), vocabulary)
    assert parser.parse(tokenizer.encode("<think>a</think>b")).content == "<think>a</think>b"
