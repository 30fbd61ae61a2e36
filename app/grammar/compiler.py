"""The front-end's way to grammars and validation. The work itself is done in the sandbox."""

import hashlib
import io
import pickle
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cachetools import LRUCache

from app.engine.grammar import Grammar, Restrictions
from app.errors import ApiError
from app.grammar.conflicts import MOST_STEPS
from app.grammar.output import Builder
from app.grammar.request import Constraint, Demand, Format, ToolUse
from app.prompt import Tool
from app.sandbox import Limits, Overrun, Sandbox
from parsers import Family, Vocabulary
from parsers.family import with_calls

LIMITS = Limits(cpu_seconds=3, memory_bytes=2**28, max_jobs=8, max_jobs_per_sender=4)
# Clients send the same schemas and tools with request after request.
_KEPT_CHARACTERS = 2**24


def family_for(family: Family, use: ToolUse | None) -> Family:
    """The family that reads the output. A model with no call syntax makes a forced call in the taught one."""
    return with_calls(family) if use and use.forced else family


class Compiler:
    """Serves the `families`, and what `family_for` makes of them. To create one takes a second or two."""

    def __init__(self, families: Sequence[Family], vocabulary: Vocabulary) -> None:
        self._families = list(dict.fromkeys([*families, *map(with_calls, families)]))
        self._sandbox = Sandbox(Builder, self._families, vocabulary, limits=LIMITS)
        self._recent: LRUCache[bytes, Any] = LRUCache(_KEPT_CHARACTERS, getsizeof=_size)

    def close(self) -> None:
        self._sandbox.close()

    async def compile(self, demand: Demand) -> Constraint:
        use, format = demand.use, demand.format
        if use:
            use = replace(use, tools=list(map(_essentials, use.tools)))
        try:
            return await self._remembered(
                "build", self._families.index(demand.family), demand.start, use, format, demand.mid_answer
            )
        except Overrun:
            param = format.param if format else "tools"
            message = (
                f"{param} is nested too deeply, or takes too much time or memory to compile into a grammar."
            )
            raise ApiError(message, param=param) from None

    async def is_blocked(self, grammar: Grammar, restrictions: Restrictions) -> bool:
        """Whether it is certain that the restrictions leave no output."""
        restrictions = replace(restrictions, max_tokens=min(restrictions.max_tokens, MOST_STEPS))
        try:
            return await self._remembered("is_blocked", grammar, restrictions)
        except Overrun:
            return False

    async def answer_error(self, format: Format, text: str) -> str | None:
        return await self._schema_error("answer_error", format, text)

    async def arguments_error(self, tool: Tool, text: str) -> str | None:
        return await self._schema_error("arguments_error", _essentials(tool), text)

    async def _schema_error(self, method: str, *arguments: Any) -> str | None:
        try:
            return await self._sandbox.call(method, *arguments)
        except Overrun:
            return "The value could not be validated within the server's limits on time and memory."

    async def _remembered(self, method: str, *arguments: Any) -> Any:
        job = _job(method, *arguments)
        key = hashlib.sha256(job).digest()
        if key not in self._recent:
            async with self._sandbox.slots.held():
                # Of many requests with one new schema, those that had to wait find it done.
                if key not in self._recent:
                    self._recent[key] = await self._sandbox.run(method, *arguments)
        return self._recent[key]


def _essentials(tool: Tool) -> Tool:
    return Tool(tool.name, parameters=tool.parameters, strict=tool.strict)


def _size(result: Constraint | bool) -> int:
    return 1024 + (len(result.grammar.rules) if isinstance(result, Constraint) else 0)


def _job(method: str, *arguments: Any) -> bytes:
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    # With no references between its parts, equal jobs are equal bytes.
    pickler.fast = True
    try:
        pickler.dump((method, arguments))
    except RecursionError:
        raise Overrun from None
    return buffer.getvalue()
