"""Compiles grammars and validates values for the front-end, in a sandbox and with a cache."""

import hashlib
import pickle
import sys
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from app import work
from app.cache import SharedCache
from app.engine.constraints import Grammar, Restrictions
from app.errors import ApiError
from app.grammar.grammar_builder import MAX_SEARCH_STATES, GrammarBuilder
from app.grammar.grammar_request import Constraint, Format, GrammarRequest, ToolUse
from app.prompt import Tool
from app.sandbox import Overrun, Sandbox, SandboxLimits
from parsers import Family, Vocabulary
from parsers.family import with_calls

LIMITS = SandboxLimits(cpu_seconds=3, memory_bytes=192 * 2**20, max_jobs=8, max_jobs_per_sender=4)
# The largest pickle of a job. The sandbox has no time to read much more than this.
MAX_JOB_BYTES = 2**23
# This much is pickled and hashed in a few milliseconds, which the event loop can afford.
_INLINE_JOB_BYTES = 2**17
# About the memory of a schema's objects, for each byte of their pickle.
_MEMORY_PER_JOB_BYTE = 8


def family_for(family: Family, use: ToolUse | None) -> Family:
    """The family that reads the output. A model with no call syntax makes a forced call in the taught one."""
    return with_calls(family) if use and use.forced else family


class Compiler:
    """Compiles grammars for the `families`, and for what `family_for` makes of them.

    To create one takes a second or two. Results are cached for each `scope` apart, or one key could tell by
    the time what another has sent.
    """

    def __init__(self, families: Sequence[Family], vocabulary: Vocabulary, *, lazy: bool = False) -> None:
        """If `lazy`, its process starts only with the first job."""
        self._families = list(dict.fromkeys([*families, *map(with_calls, families)]))
        self._sandbox = Sandbox(GrammarBuilder, self._families, vocabulary, limits=LIMITS, lazy=lazy)
        # Clients send the same schemas and tools with request after request.
        self._cache = SharedCache[Any]()

    def close(self) -> None:
        self._sandbox.close()

    async def compile(self, request: GrammarRequest, scope: str | None = None) -> Constraint:
        """The grammar for a request's whole output. Raises a 400 if it can't be enforced."""
        use, format = request.use, request.format
        if use:
            use = replace(use, tools=list(map(_essentials, use.tools)))
        family = self._families.index(request.family)
        try:
            return await self._cached(scope, "build", family, request.start, use, format, request.mid_answer)
        except Overrun:
            param = format.param if format else "tools"
            message = (
                f"{param} is nested too deeply, or takes too much time or memory to compile into a grammar."
            )
            raise ApiError(message, param=param) from None

    async def is_blocked(
        self, grammar: Grammar, restrictions: Restrictions, scope: str | None = None
    ) -> bool:
        """Whether it is certain that the restrictions leave no output."""
        restrictions = replace(restrictions, max_tokens=min(restrictions.max_tokens, MAX_SEARCH_STATES))
        try:
            return await self._cached(scope, "is_blocked", grammar, restrictions)
        except Overrun:
            return False

    async def answer_error(self, format: Format, text: str, sender: Hashable = None) -> str | None:
        """Why a finished answer doesn't fit its format's schema, or None if it does."""
        return await self._schema_error(sender, "answer_error", format, text)

    async def arguments_error(self, tool: Tool, text: str, sender: Hashable = None) -> str | None:
        """Why a call's arguments don't fit the tool's schema or its grammar, or None if they do."""
        return await self._schema_error(sender, "arguments_error", _essentials(tool), text)

    async def _schema_error(self, sender: Hashable, method: str, *arguments: Any) -> str | None:
        """Validate in the sandbox. Raises a 503 if the machine had no room, whatever the value."""
        try:
            return await self._sandbox.call(method, *arguments, sender=sender)
        except Overrun:
            return "The value could not be validated within the server's limits on time and memory."

    async def _cached(self, scope: str | None, method: str, *arguments: Any) -> Any:
        """Call a method of `GrammarBuilder` in the sandbox, unless its result is in the cache."""
        job = scope, method, arguments
        try:
            key, size = _digest(job, _INLINE_JOB_BYTES)
        except Overrun:
            key, size = await work.in_thread(_digest, job, MAX_JOB_BYTES)
        if (result := self._cache.get(key)) is None:
            # The request's body is no longer counted, but what was made of it waits here.
            with work.reserved(size * _MEMORY_PER_JOB_BYTE):
                async with self._sandbox.semaphore.held():
                    # Of many requests with one new schema, those that had to wait find it done.
                    if (result := self._cache.get(key)) is None:
                        result = await self._sandbox.run(method, *arguments)
                        self._cache.put(key, result, _size(result))
        return result


def _essentials(tool: Tool) -> Tool:
    """The tool without what no grammar depends on, such as its description."""
    return Tool(tool.name, parameters=tool.parameters, strict=tool.strict, grammar=tool.grammar)


def _size(result: Constraint | bool) -> int:
    return 1024 + (sys.getsizeof(result.grammar.rules) if isinstance(result, Constraint) else 0)


class _Digest:
    """A file that keeps only the hash and the size of what is written to it."""

    def __init__(self, max_size: int) -> None:
        self.hash = hashlib.sha256()
        self.size = 0
        self._max_size = max_size

    def write(self, data: bytes) -> None:
        self.size += len(data)
        if self.size > self._max_size:
            raise Overrun
        work.checkpoint()
        self.hash.update(data)


def _digest(job: object, max_size: int) -> tuple[bytes, int]:
    """The hash and the size of a job's pickle. It is written frame by frame, which lets go of the GIL."""
    digest = _Digest(max_size)
    pickler = pickle.Pickler(digest)
    # With no references between its parts, equal jobs are equal bytes.
    pickler.fast = True
    try:
        pickler.dump(job)
    except RecursionError:
        raise Overrun from None
    return digest.hash.digest(), digest.size
