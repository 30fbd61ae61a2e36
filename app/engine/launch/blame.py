"""Finds the request that kills the engine, from what the front-ends say was running at each death.

A death names no request, and most deaths are no request's fault. So it takes three to blame one:

1. At the first, each sequence's position is noted, and all of them resume together.
2. A sequence that is at about the same position at another death is a suspect. It may have been resumed, or
   sent again by its client, to any front-end. Before the next launch serves, each suspect has a trial: a copy
   of it runs for a few steps, with nothing else in the engine.
3. If the engine dies in a trial, that request is the culprit.

This needs nothing of the engine, so it holds for any executor and for every way to die: an exception, an
exit or a hang, on adding a request, in its prefill or later.

A sender that varies its request, and never waits for it to resume, is at no position twice. So when a death
follows another that is unexplained, the sequences that don't resume are suspects too. Once a sender has had
a culprit, all its sequences are suspects at the first death, and its next culprit gets it held off. A faulty
GPU or an operator can strike during anyone's trial, so that culprit must kill the engine in two in a row.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import TTLCache

from app.engine.engine_request import Sender
from app.engine.launch.pipe_messages import (
    Death,
    DeathReport,
    Diagnosis,
    HoldOff,
    InterruptedSequence,
    RequestOnTrial,
)

# Positions differ by the outputs that were lost with the engine.
_NEAR_TOKENS = 32
_REMEMBERED_SECONDS = 3600
_REMEMBERED_REQUESTS = 2**16
# The hold-offs for a sender's second culprit and later ones. They begin short: an address may be shared.
_HOLD_OFF_SECONDS = (60, 240, 960, 3600)
# Counted from a sender's latest culprit. It must outlast the longest hold-off.
_SENDER_REMEMBERED_SECONDS = 7200


class _LastDeath(NamedTuple):
    """Where a request's sequences were at the latest death that they saw, and how the engine died."""

    positions: set[int]
    death: Death


class _SenderRecord(NamedTuple):
    """What is remembered of a sender that has had a culprit."""

    culprits: int = 0
    # When its latest hold-off was imposed, on the clock of a request's arrival.
    held_at: float = 0.0


class Blame:
    """The supervisor's memory of deaths, from which it names suspects and culprits."""

    def __init__(self) -> None:
        self._last_deaths: TTLCache[bytes, _LastDeath] = TTLCache(_REMEMBERED_REQUESTS, _REMEMBERED_SECONDS)
        self._senders: TTLCache[Sender, _SenderRecord] = TTLCache(
            _REMEMBERED_REQUESTS, _SENDER_REMEMBERED_SECONDS
        )
        # Until then, a death follows one for which no culprit was found.
        self._unexplained_until = 0.0
        self._in_retrial: RequestOnTrial | None = None

    def diagnose(
        self, reports: Sequence[DeathReport], death: Death, *, suspect_all: bool = False
    ) -> Diagnosis:
        """Name one death's suspects or its culprit. Use `suspect_all` if there is no time for another."""
        in_retrial, self._in_retrial = self._in_retrial, None
        if death is Death.FROZEN:
            return Diagnosis()
        for on_trial in filter(None, (each.on_trial for each in reports)):
            if self._is_to_blame(on_trial.request_hash, death):
                return self._quarantine(on_trial, is_confirmed=on_trial == in_retrial)
        interrupted = [sequence for each in reports for sequence in each.interrupted]
        if not interrupted:
            return Diagnosis()
        suspects = frozenset(
            each.sequence_id
            for each in interrupted
            if suspect_all or self._is_repeated(each) or each.sender in self._senders
        )
        records: dict[bytes, _LastDeath] = {}
        for sequence in interrupted:
            record = records.setdefault(sequence.request_hash, _LastDeath(set(), death))
            record.positions.add(sequence.position)
        self._last_deaths.update(records)
        follows_another = time.monotonic() < self._unexplained_until
        self._unexplained_until = time.monotonic() + _REMEMBERED_SECONDS
        return Diagnosis(suspects, suspects_unresumed=follows_another)

    def _quarantine(self, on_trial: RequestOnTrial, *, is_confirmed: bool) -> Diagnosis:
        """The diagnosis for a request that killed the engine in its trial."""
        sender = on_trial.sender
        earlier = self._senders.get(sender, _SenderRecord())
        if earlier.culprits == 1 and not is_confirmed:
            self._in_retrial = on_trial
            return Diagnosis(is_retrial=True)
        self._unexplained_until = 0.0
        if not earlier.culprits:
            self._senders[sender] = _SenderRecord(1)
            return Diagnosis(culprit=on_trial.request_hash)
        self._senders[sender] = _SenderRecord(earlier.culprits + 1, time.time())
        seconds = _HOLD_OFF_SECONDS[min(earlier.culprits, len(_HOLD_OFF_SECONDS)) - 1]
        # This culprit was in flight at the last hold-off, and more may be. But an address may be everybody's.
        ends_replies = sender.is_key and on_trial.arrival < earlier.held_at
        return Diagnosis(culprit=on_trial.request_hash, hold=HoldOff(sender, seconds, ends_replies))

    def _is_to_blame(self, request_hash: bytes, death: Death) -> bool:
        """Whether a death during a request's trial counts against it.

        A kill may be an operator's, which strikes whoever happens to be on trial. It may also be the kernel's
        answer to a request that takes all memory, but then the death before it was a kill too.
        """
        record = self._last_deaths.get(request_hash, _LastDeath(set(), Death.FAILED))
        self._last_deaths[request_hash] = record._replace(death=death)
        return death is Death.FAILED or record.death is Death.KILLED

    def _is_repeated(self, sequence: InterruptedSequence) -> bool:
        record = self._last_deaths.get(sequence.request_hash)
        positions = record.positions if record else ()
        return any(abs(sequence.position - position) <= _NEAR_TOKENS for position in positions)
