"""Finds the request that kills the engine, from what the front-ends say was running at each death.

A death names no request, and most deaths are no request's fault. So it takes three to convict one:

1. At the first, each sequence's position is noted, and all of them resume together.
2. A sequence that is at about the same position at another death is a suspect. It may have been resumed, or
   sent again by its client, to any front-end. Before the next start serves, each suspect has a trial: a copy
   of it runs for a few steps, with nothing else in the engine.
3. If the engine dies in a trial, that request is the culprit.

This needs nothing of the engine, so it holds for any executor and for every way to die: an exception, an
exit or a hang, on adding a request, in its prefill or later.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cachetools import TTLCache

from app.engine.launch.messages import Casualty, Death, Losses, Verdict

# Positions differ by the outputs that were lost with the engine.
_NEAR_TOKENS = 32
_REMEMBERED_SECONDS = 3600
_REMEMBERED_REQUESTS = 2**16


class _Record(NamedTuple):
    """Of the latest death at which a request was running."""

    positions: set[int]
    death: Death


class Blame:
    def __init__(self) -> None:
        self._records: TTLCache[bytes, _Record] = TTLCache(_REMEMBERED_REQUESTS, _REMEMBERED_SECONDS)

    def judge(self, losses: Sequence[Losses], death: Death, *, suspect_all: bool = False) -> Verdict:
        """`suspect_all` is for when the server can't wait for a death to repeat."""
        if death is Death.FROZEN:
            return Verdict()
        for each in losses:
            if each.on_trial and self._convicts(each.on_trial, death):
                return Verdict(culprit=each.on_trial)
        casualties = [casualty for each in losses for casualty in each.casualties]
        suspects = frozenset(
            each.sequence_id for each in casualties if suspect_all or self._is_repeated(each)
        )
        records: dict[bytes, _Record] = {}
        for casualty in casualties:
            records.setdefault(casualty.fingerprint, _Record(set(), death)).positions.add(casualty.position)
        self._records.update(records)
        return Verdict(suspects)

    def _convicts(self, on_trial: bytes, death: Death) -> bool:
        """A kill may be an operator's, which strikes whoever happens to be on trial. It may also be the
        kernel's answer to a request that takes all memory, but then the death before it was a kill too.
        """
        record = self._records.get(on_trial, _Record(set(), Death.FAILED))
        self._records[on_trial] = record._replace(death=death)
        return death is Death.FAILED or record.death is Death.KILLED

    def _is_repeated(self, casualty: Casualty) -> bool:
        record = self._records.get(casualty.fingerprint)
        positions = record.positions if record else ()
        return any(abs(casualty.position - position) <= _NEAR_TOKENS for position in positions)
