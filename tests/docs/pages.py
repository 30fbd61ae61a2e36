"""The manual's pages, and the examples in them.

A fenced block's language says what becomes of it:

    sh, python    is run, in a folder and with variables that last for the page
    json, text    is what the block before it prints; see `is_shown_by`
    none          is a picture, and is ignored

Comments just before a block, which a reader doesn't see, say the rest:

    <!-- model: TEXT -->    what the model writes, with \\n for a newline; one comment for each sequence
    <!-- file: NAME -->     the block is saved as this file, for a later command to read
    <!-- log: -->           the block is the last request's line in the access log
    <!-- run by: PATH -->   that test reads the page and runs the block
    <!-- not run: WHY -->   nothing runs it
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(r"^((?:<!--[^\n]*-->\n)*)```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_COMMENT = re.compile(r"<!-- ([a-z ]+): ?(.*?) -->")
# Numbers that depend on the clock, on the date in a chat template, or on weights.
_VARYING = re.compile(
    r"time|created(_at)?|\w+_ms|(prompt|input|total)_tokens|embedding|relevance_score|probability|confidence"
)


@dataclass
class Block:
    language: str
    text: str
    comments: list[tuple[str, str]]
    # The page up to the block.
    before: str

    def said(self, kind):
        return [value for name, value in self.comments if name == kind]

    @property
    def is_output(self):
        return self.language in ("json", "text") and not self.said("file")


def blocks_of(page):
    text = page.read_text()
    return [
        Block(found[2], found[3], _COMMENT.findall(found[1]), text[: found.start()])
        for found in _BLOCK.finditer(text)
        if found[2]
    ]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_shown_by(block, printed):
    """Whether all that an output block shows is in what was printed.

    A page may leave out keys of an object and whole lines of a text. `...` stands for any characters, and
    as the last item of a list for its remaining items.
    """
    if block.language == "json":
        return _is_part_of(json.loads(block.text), json.loads(printed))
    lines = (" ".join(line.split()) for line in printed.splitlines())
    shown_lines = (" ".join(line.split()) for line in block.text.splitlines() if line)
    return all(any(_matches(shown, line) for line in lines) for shown in shown_lines)


def _is_part_of(shown, real, key=""):
    match shown, real:
        case dict(), dict():
            return all(name in real and _is_part_of(shown[name], real[name], name) for name in shown)
        case [*first, "..."], list():
            return _is_part_of(first, real[: len(first)], key)
        case list(), list():
            pairs = zip(shown, real, strict=False)
            return len(shown) == len(real) and all(_is_part_of(*pair, key) for pair in pairs)
        case str(), str():
            return _matches(shown, real)
        case int() | float(), int() | float() if _VARYING.fullmatch(key):
            return True
    return type(shown) is type(real) and shown == real


def _matches(shown, real):
    return bool(re.fullmatch(".*".join(map(re.escape, shown.split("..."))), real, re.DOTALL))
