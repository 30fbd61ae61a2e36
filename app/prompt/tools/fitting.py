"""Choose each tool's form for one template.

A template that prints schemas as they are gets the tools as they came. For any other, `forms.py` offers forms
of a tool until `coverage.py` finds one whole. That takes several prompts, and an agent sends the same tools
with each request, so the choice is cached.
"""

from typing import NamedTuple

import msgspec

from app.cache import SizedCache
from app.json_types import JsonObject
from app.prompt.errors import TooMuchWork
from app.prompt.tools.coverage import Coverage, RenderTool, prints_schemas_as_they_are
from app.prompt.tools.forms import first_whole_form, plainest_form
from app.prompt.tools.indexing import encoded_within_limits
from app.work import checkpoint

# The length of the cached tools' JSON. As Python objects they take about ten times as many bytes.
_CACHE_CHARACTERS = 2**22
_ENTRY_OVERHEAD_CHARACTERS = 100
# When a request's tools have taken this many prompts, the rest get their plainest form. A long prompt counts
# as several.
_MAX_RENDERS = 4000
# A larger tool gets its plainest form at once. Any other takes several prompts, and a copy for each.
_MAX_FITTED_BYTES = 2**17


class _Choice(NamedTuple):
    form: JsonObject
    renders: int


class ToolFitter:
    """Safe to use from any thread."""

    def __init__(self, render: RenderTool) -> None:
        self._render = render
        self.rewrites_schemas = not prints_schemas_as_they_are(render)
        self._choices = SizedCache[_Choice](_CACHE_CHARACTERS)

    def fit(self, tools: list[JsonObject], *, scope: str = "", cached_only: bool = False) -> list[JsonObject]:
        """The cache keeps scopes apart. With `cached_only`, a new tool raises `TooMuchWork`."""
        if not self.rewrites_schemas:
            return tools
        forms = []
        # A cached choice counts too, so that the same tools always give the same prompt.
        renders = 0
        for tool, text in zip(tools, encoded_within_limits(tools), strict=True):
            checkpoint()
            if renders < _MAX_RENDERS and len(text) <= _MAX_FITTED_BYTES:
                choice = self._choice(tool, text, scope, cached_only=cached_only)
                renders += choice.renders
                forms.append(choice.form)
            else:
                forms.append(plainest_form(tool))
        return forms

    def _choice(self, tool: JsonObject, text: bytes, scope: str, *, cached_only: bool) -> _Choice:
        if choice := self._choices.get((scope, text)):
            return choice
        if cached_only:
            raise TooMuchWork
        coverage = Coverage(self._render, tool["function"]["name"])
        choice = _Choice(first_whole_form(tool, coverage.is_whole), coverage.renders)
        size = len(text) + len(msgspec.json.encode(choice.form)) + _ENTRY_OVERHEAD_CHARACTERS
        self._choices.put((scope, text), choice, size)
        return choice
