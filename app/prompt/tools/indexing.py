"""Measure the schemas of a request's tools, and index the large ones for its parsers.

A parser reads a tool's schema in the task that reads the engine, when the tool is first called. For a usual
schema that takes microseconds, and nothing at all for a tool that is never called. A large one is indexed
while the request is planned, in a thread.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from app.json_types import count_marks
from app.prompt.errors import PromptError, TooMuchWork
from app.prompt.messages import Tool
from app.work import checkpoint
from parsers import Tools

# For all the tools of a request. Real schemas of either size have about a million tokens.
MAX_SCHEMA_BYTES = 2**23
MAX_SCHEMA_MARKS = 2**18
# A schema within these is read in under 20 ms, whatever it holds.
_MAX_UNINDEXED_BYTES = 2**16
_MAX_UNINDEXED_BYTES_WITH_REFERENCES = 2**13


def indexed_tools(tools: Sequence[Tool], *, on_loop: bool) -> Tools:
    """What all the parsers of a plan share. With `on_loop`, a large schema raises `TooMuchWork`."""
    shared = Tools({tool.name: tool.parameters or {} for tool in tools})
    schemas = [tool.parameters for tool in tools]
    for tool, text in zip(tools, encoded_within_limits(schemas), strict=True):
        if len(text) > _MAX_UNINDEXED_BYTES_WITH_REFERENCES and _is_large(text):
            if on_loop:
                raise TooMuchWork
            shared.index(tool.name, checkpoint)
    return shared


def _is_large(text: bytes) -> bool:
    return len(text) > _MAX_UNINDEXED_BYTES or b'"$' in text


def encoded_within_limits(schemas: Iterable[Any]) -> list[bytes]:
    """The JSON of each. Raises `PromptError` if together they are too large to be read."""
    texts = list(map(msgspec.json.encode, schemas))
    size = sum(map(len, texts))
    if size > MAX_SCHEMA_BYTES or (
        size > MAX_SCHEMA_MARKS and sum(map(count_marks, texts)) > MAX_SCHEMA_MARKS
    ):
        raise PromptError(
            f"The tools are too large. Together they may have {MAX_SCHEMA_BYTES} bytes of JSON, "
            f"and {MAX_SCHEMA_MARKS} brackets and commas.",
            param="tools",
        )
    return texts
