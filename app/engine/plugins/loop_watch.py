"""Watches outputs for loops in the scheduler, and gives reasoning that has one a limit.

The scheduler has every token on the host, one step late at most. So nothing runs on the device, and workers
know nothing of a request until it loops. That matters, because vLLM copies all of a step's logits as soon as
a logits processor has a use for one row.

Workers read a request's parameters only as it enters their batch. So a request that loops is preempted, and
enters again with its limit and, as a rule, with its blocks still in the prefix cache. The limit's position
follows from the output alone, and lies past any draft that was accepted meanwhile. Thus async scheduling,
drafts, parallel ranks and a restart of the engine all give the same tokens.

A step visits only the requests whose `LoopFinder` can't rule out a loop any longer: about 3 in 1,024.
"""

from collections import defaultdict
from itertools import count
from typing import TYPE_CHECKING, NamedTuple
from weakref import ReferenceType, ref

from app.engine import patches
from app.engine.constraints import LOOP_KEY, WatchedReasoning, close_reasoning_at
from app.engine.token_cycles import LoopFinder
from parsers import Vocabulary

if TYPE_CHECKING:
    from vllm.v1.request import Request


class _Watched(NamedTuple):
    # An idle engine takes no steps, and must not keep finished requests until its next.
    request: "ReferenceType[Request]"
    reasoning: WatchedReasoning
    finder: LoopFinder


class LoopWatch:
    """The requests of one scheduler whose reasoning is closed if it loops."""

    def __init__(self, vocabulary: Vocabulary, max_drafts: int) -> None:
        self._vocabulary = vocabulary
        self._max_tokens_per_step = max_drafts + 1
        self._step = 0
        self._by_next_step = defaultdict[int, list[_Watched]](list)
        self._arrivals = count()

    def add(self, request: "Request") -> None:
        """Watch a new request, if it asks for that. A resumed one that has looped gets its limit at once."""
        extra_args = request.sampling_params.extra_args if request.sampling_params else None
        if not extra_args or LOOP_KEY not in extra_args:
            return
        # It is taken out, since workers have no use for it.
        reasoning = WatchedReasoning(*extra_args.pop(LOOP_KEY))
        # Requests that arrive together get their visits in different steps.
        self._visit(_Watched(ref(request), reasoning, LoopFinder()), request, next(self._arrivals))

    def after_step(self) -> list["Request"]:
        """Note that a step's tokens have been added. Returns the requests that have just got a limit."""
        self._step += 1
        limited = []
        for watched in self._by_next_step.pop(self._step, ()):
            request = watched.request()
            if request is not None and not request.is_finished() and self._visit(watched, request):
                limited.append(request)
        return limited

    def _visit(self, watched: _Watched, request: "Request", stagger: int = 0) -> bool:
        """Read the request's new tokens, and plan the next visit if it needs one. True if it got a limit."""
        _, reasoning, finder = watched
        output = patches.output_view(request)
        found_at = finder.read(output)
        if found_at is None:
            steps = max((finder.earliest - len(output)) // self._max_tokens_per_step, 1)
            self._by_next_step[self._step + steps - stagger % (steps // 2 + 1)].append(watched)
            return False
        if reasoning.has_ended(output[:found_at], self._vocabulary):
            return False
        assert request.sampling_params
        close_reasoning_at(request.sampling_params, reasoning, found_at + reasoning.delay)
        return True
