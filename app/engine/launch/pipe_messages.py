"""What the engine host, the supervisor and the front-ends tell each other, over pipes.

    host --HostReport--> supervisor --Notice, Diagnosis, FrontEndGone----------------------> each front-end
                         supervisor <--FailureReport, TrialBegins, TrialsOver, DeathReport-- any front-end

A launch is one lifetime of the engine. Launches are numbered from 0, so that news of one is never taken for
news of the next. Each ends in the same way: a notice that it is down, a `DeathReport` from every front-end,
and a diagnosis.
"""

import signal
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from app.engine.engine_request import Sender

ENGINE_EXITED = "The engine exited."


class Stage(Enum):
    """How far one launch of the engine has come."""

    # vLLM has read the flags. The payload is its configuration, with which a front-end loads the tokenizer
    # while the engine loads the weights.
    CONFIGURED = auto()
    # The model is loaded. The payload is the sockets on which a front-end reaches the engine.
    READY = auto()
    # The front-end has the engine to itself, to try its suspects. They get this one after another.
    TRIALS = auto()
    # All trials are over. Paused generations resume, and new requests are let in.
    SERVING = auto()
    DOWN = auto()


class Death(Enum):
    """How a launch ended."""

    # It raised, exited or hung.
    FAILED = auto()
    # By SIGKILL or SIGTERM.
    KILLED = auto()
    # By SIGSTOP, or in another way that no request can cause.
    FROZEN = auto()

    @staticmethod
    def of_exit(status: int | None) -> "Death":
        """The kind of death for an exit status. An engine answers SIGTERM by exiting cleanly."""
        return Death.KILLED if status in (0, -signal.SIGKILL, -signal.SIGTERM) else Death.FAILED


class HostReport(NamedTuple):
    """The host's news that its launch has reached a stage."""

    stage: Stage
    # A pickle for each front-end. The supervisor passes them on unread, so it needs no vLLM.
    payloads: tuple[bytes, ...] = ()
    # Why it is down.
    reason: str = ""
    death: Death = Death.FAILED
    # With the configuration: the device that later launches must have too.
    device: str = ""


class Notice(NamedTuple):
    """The supervisor's news for a front-end that a launch has reached a stage."""

    stage: Stage
    launch: int
    payload: bytes = b""


class FailureReport(NamedTuple):
    """A front-end has lost this launch of the engine or, with no launch, can't go on at all."""

    launch: int | None
    reason: str
    death: Death = Death.FAILED


class FrontEndGone(NamedTuple):
    """Another front-end's process has ended, and may have left sequences in the engine."""

    front_end: int


class TrialBegins(NamedTuple):
    """A front-end is about to run a suspect alone."""

    # The longest that it can take to pass, or to find the engine hung.
    max_seconds: float


class TrialsOver(NamedTuple):
    """A front-end has tried all its suspects, and the next may have the engine."""

    launch: int


class InterruptedSequence(NamedTuple):
    """A sequence that was in the engine when it died."""

    sequence_id: str
    request_hash: bytes
    # How many tokens it had written.
    position: int
    sender: Sender = Sender()


class RequestOnTrial(NamedTuple):
    """The suspect request that has the engine to itself."""

    request_hash: bytes
    sender: Sender
    arrival: float


class DeathReport(NamedTuple):
    """What one front-end had in the engine when it died."""

    interrupted: tuple[InterruptedSequence, ...] = ()
    on_trial: RequestOnTrial | None = None


class HoldOff(NamedTuple):
    """The decision to refuse a sender's new requests for a time."""

    sender: Sender
    seconds: float
    # Whether those that it has in flight end too.
    ends_replies: bool = False


class Diagnosis(NamedTuple):
    """What the supervisor decides after a death, from the reports of all front-ends."""

    # The ids of the sequences that must have a trial.
    suspects: frozenset[str] = frozenset()
    # Whether sequences that don't resume must have one too. Only their front-end knows which they are.
    suspects_unresumed: bool = False
    # The hash of the request that killed the engine.
    culprit: bytes | None = None
    hold: HoldOff | None = None
    # The request on trial killed the engine, and must do so once more before that counts.
    is_retrial: bool = False


ToFrontEnd: TypeAlias = Notice | Diagnosis | FrontEndGone
ToSupervisor: TypeAlias = FailureReport | TrialBegins | TrialsOver | DeathReport
