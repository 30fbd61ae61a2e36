"""A run written down as data, so that another process can take it up.

Nothing that is particular to a process is saved: no parser, grammar, tensor or adapter id. The new process
reads the body and plans it again, and checks that it has made the same prompts. It then replays the engine's
outputs, step by step as they first came, through its own choices and encoder. That rebuilds their state and
repeats the same events, since every id derives from the run's. The engine gets each unfinished sequence with
its output, as after a restart.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct, msgpack

from app.engine.engine_request import AuxOutput, Ending, EngineRequest, Receiver
from app.errors import ApiError
from app.generation.disaggregation import digest_of_prompt
from app.json_types import JsonObject
from logprobs import Rows

# A replay lets the event loop turn after this many outputs.
_OUTPUTS_PER_TURN = 128

_SavedRows = list[list[Any]] | None


class _Prefilled(Struct, array_like=True, tag="prefilled", gc=False):
    """A call of `Receiver.begin`, for the request's sequence `index`."""

    index: int
    cached_tokens: int
    rows: _SavedRows

    def replay(self, receiver: Receiver) -> None:
        receiver.begin(self.cached_tokens, _as_arrays(self.rows))


class _SavedEnding(Struct, array_like=True):
    truncated: bool
    stop_token: int | None
    kv_transfer: JsonObject | None
    vector: bytes | None
    repeated: bool = False

    @classmethod
    def of(cls, ending: Ending) -> "_SavedEnding":
        vector = None if ending.vector is None else ending.vector.tobytes()
        return cls(ending.truncated, ending.stop_token, ending.kv_transfer, vector, ending.repeated)

    def restored(self) -> Ending:
        vector = None if self.vector is None else np.frombuffer(self.vector, np.float32)
        return Ending(self.truncated, self.stop_token, self.kv_transfer, vector, self.repeated)


class _Step(Struct, array_like=True, tag="step", gc=False):
    """A call of `Receiver.advance`."""

    index: int
    tokens: list[int]
    rows: _SavedRows
    ending: _SavedEnding | None

    def replay(self, receiver: Receiver) -> None:
        receiver.advance(self.tokens, _as_arrays(self.rows), self.ending.restored() if self.ending else None)


class _Aux(Struct, array_like=True, tag="aux", gc=False):
    """A call of `Receiver.take_aux`."""

    index: int
    tokens: int
    weight_version: str | None
    # The array's data, type and shape.
    experts: tuple[bytes, str, tuple[int, ...]] | None
    masks: list[bytes]

    @classmethod
    def of(cls, index: int, aux: AuxOutput) -> "_Aux":
        rows = aux.experts
        experts = None if rows is None else (rows.tobytes(), rows.dtype.str, rows.shape)
        return cls(index, aux.tokens, aux.weight_version, experts, aux.masks)

    def replay(self, receiver: Receiver) -> None:
        experts = None
        if self.experts:
            data, dtype, shape = self.experts
            experts = np.frombuffer(data, dtype).reshape(shape)
        receiver.take_aux(AuxOutput(self.tokens, self.weight_version, experts, self.masks))


_Output = _Prefilled | _Aux | _Step


class SavedPrompt(Struct):
    """One prompt of a saved run, and what the engine has written for it."""

    # Stands for the prompt's tokens, media and adapter, its sequences, their limit and auxiliary outputs.
    digest: str
    # For logits processors, if the body has no seed of its own.
    drawn_seed: int | None
    outputs: list[_Output]


class SavedRun(Struct):
    """All that is needed to go on with a run, but for its caller's key."""

    # The route, and the JSON that was sent to it.
    path: str
    body: bytes
    id: str
    created_at: int
    request_id: str
    model_name: str
    prompts: list[SavedPrompt]
    # The `WeightState.identity` of the weights that it was running on.
    weights: int = 0

    def to_bytes(self) -> bytes:
        return msgpack.encode(self)  # A logprob may be -inf, which JSON can't hold.

    @classmethod
    def from_bytes(cls, data: bytes) -> "SavedRun":
        return msgpack.decode(data, type=cls)


class OutputLog:
    """The engine's outputs for one run, by the position of their prompt."""

    def __init__(self) -> None:
        self._outputs = defaultdict[int, list[_Output]](list)
        # The positions whose outputs came from a saved run, and have yet to be replayed.
        self._to_replay: set[int] = set()
        self._saved: Sequence[SavedPrompt] = ()

    @classmethod
    def restored(cls, saved: SavedRun, model_name: str) -> "OutputLog":
        """The log of `saved`. Each request must then be matched with its saved prompt."""
        if model_name != saved.model_name:
            raise _not_resumable()
        log = cls()
        log._saved = saved.prompts
        for position, prompt in enumerate(saved.prompts):
            if prompt.outputs:
                log._outputs[position] = list(prompt.outputs)
                log._to_replay.add(position)
        return log

    def match_all(self, requests: Sequence[EngineRequest]) -> None:
        """Give `requests` the saved seeds. Raises a 409 unless they are the saved ones."""
        if len(requests) != len(self._saved):
            raise _not_resumable()
        for position, request in enumerate(requests):
            self.match(position, request)

    def match(self, position: int, request: EngineRequest) -> None:
        """As `match_all`, for one request of a run that makes them one after another."""
        if self._saved[position].digest != _digest(request):
            raise _not_resumable()
        request.drawn_seed = self._saved[position].drawn_seed

    def saved_prompts(self, requests: Sequence[EngineRequest]) -> list[SavedPrompt]:
        return [
            SavedPrompt(_digest(request), request.drawn_seed, list(self._outputs[position]))
            for position, request in enumerate(requests)
        ]

    def logging(self, position: int, receivers: Sequence[Receiver]) -> list[Receiver]:
        """Receivers for the engine, which log each output and pass it on to one of `receivers`."""
        outputs = self._outputs[position]
        begun = {output.index for output in outputs}
        return [
            _LoggingReceiver(each, index, outputs, index in begun) for index, each in enumerate(receivers)
        ]

    def has_saved_outputs(self, position: int) -> bool:
        return position in self._to_replay

    async def replay(self, position: int, receivers: Sequence[Receiver]) -> set[int]:
        """Give `receivers` the saved outputs. Returns the indexes of those that the engine had not ended."""
        self._to_replay.remove(position)
        unfinished = set(range(len(receivers)))
        for count, output in enumerate(self._outputs[position], start=1):
            output.replay(receivers[output.index])
            if isinstance(output, _Step) and output.ending:
                unfinished.remove(output.index)
            if count % _OUTPUTS_PER_TURN == 0:
                await asyncio.sleep(0)
        return unfinished


class _LoggingReceiver:
    def __init__(self, receiver: Receiver, index: int, outputs: list[_Output], has_begun: bool) -> None:
        self.sequence_id = receiver.sequence_id
        self.fail = receiver.fail
        self.output = receiver.output
        self._receiver = receiver
        self._index = index
        self._outputs = outputs
        self._has_begun = has_begun

    def begin(self, cached_tokens: int, prompt_rows: Rows | None) -> None:
        if not self._has_begun:  # A sequence that is taken up is prefilled a second time.
            self._outputs.append(_Prefilled(self._index, cached_tokens, _as_lists(prompt_rows)))
            self._receiver.begin(cached_tokens, prompt_rows)

    def take_aux(self, aux: AuxOutput) -> None:
        self._outputs.append(_Aux.of(self._index, aux))
        self._receiver.take_aux(aux)

    def advance(self, tokens: list[int], rows: Rows | None, ending: Ending | None) -> None:
        saved_ending = _SavedEnding.of(ending) if ending else None
        self._outputs.append(_Step(self._index, tokens, _as_lists(rows), saved_ending))
        self._receiver.advance(tokens, rows, ending)


def _not_resumable() -> ApiError:
    message = "This server makes another prompt of the request, so it can't go on with its reply."
    return ApiError(message, code="run_not_resumable", status=409)


def _digest(request: EngineRequest) -> str:
    return f"{digest_of_prompt(request)}:{request.n}:{request.max_tokens}:{request.aux}"


def _as_lists(rows: Rows | None) -> _SavedRows:
    return None if rows is None else [column.tolist() for column in rows[:3]]


def _as_arrays(rows: _SavedRows) -> Rows | None:
    return None if rows is None else [np.array(column) for column in rows]
