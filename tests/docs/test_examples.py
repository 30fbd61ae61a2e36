"""Every page opens with an example, and its examples do what it shows."""

import contextlib
import json
import sys
from pathlib import Path

import pytest

from tests.docs.pages import PAGES, ROOT, Block, blocks_of, is_shown_by
from tests.docs.terminal import Terminal
from tests.support.client import wait_until

# The title, and a few sentences.
MAX_LINES_BEFORE_EXAMPLE = 6


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each([page for page in PAGES if page.name != "glossary.md"])
def test_a_page_opens_with_an_example_that_is_run(page):
    blocks = blocks_of(page)
    assert blocks, "it has no example"
    assert len([line for line in blocks[0].before.splitlines() if line]) <= MAX_LINES_BEFORE_EXAMPLE
    assert not blocks[0].said("not run")


@each(PAGES)
@pytest.mark.sampled(2)
def test_the_examples_do_what_the_page_shows(page, hermes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # Loading a logits processor adds to it.
    blocks = blocks_of(page)
    with contextlib.ExitStack() as exits:
        terminal = Terminal(tmp_path, hermes, exits)
        printed = None
        for block, following in zip(blocks, [*blocks[1:], None], strict=False):
            if block.said("not run") or block.said("run by"):
                assert all(page.name in (ROOT / test).read_text() for test in block.said("run by"))
            elif block.said("log"):
                assert_is_logged(block, terminal.server)
            elif block.is_output:
                assert is_shown_by(block, printed), f"The page shows\n{block.text}but it prints\n{printed}"
            elif names := block.said("file"):
                Path(*names).write_text(block.text)
                assert any(Path(*names).stem in other.text for other in blocks if other.language == "sh")
            else:
                assert block.language in ("sh", "python"), f"Nothing runs\n{block.text}"
                printed = terminal.run(block, shows_output=bool(following and following.is_output))


def assert_is_logged(block, server):
    def is_logged():
        return any(is_shown_by(block, json.dumps(line)) for line in server.request_log[-3:])

    wait_until(is_logged, 10, f"{block.text} being among {server.request_log[-3:]}")


@pytest.mark.parametrize(
    ("language", "shown", "printed", "agrees"),
    [
        ("json", '{"id": "call_...", "created": 1}', '{"id": "call_7", "created": 2, "more": 3}', True),
        ("json", '{"ids": [1, "..."]}', '{"ids": [1, 2, 3]}', True),
        ("json", '{"ids": [1]}', '{"ids": [1, 2]}', False),
        ("json", '{"ids": [1, 2, "..."]}', '{"ids": [1]}', False),
        ("json", '{"content": null}', "{}", False),
        ("json", '{"content": "Four."}', '{"content": "Four. Or five."}', False),
        ("json", '{"index": 0}', '{"index": 1}', False),
        ("json", '{"store": false}', '{"store": 0}', False),
        ("text", "a ...\nc", "a  1\nb\nc", True),
        ("text", "c\na", "a\nb\nc", False),
    ],
)
def test_a_page_may_leave_things_out_but_not_differ(language, shown, printed, agrees):
    assert is_shown_by(Block(language, shown, [], ""), printed) == agrees
