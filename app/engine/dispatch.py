"""Carries each output of an engine step to the receiver of its sequence."""

import asyncio
from collections.abc import Callable

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

from app.engine.inputs import Inputs
from app.engine.logits import processor_failed
from app.engine.orders import Ending
from app.engine.stats import Stats
from app.engine.track import Track
from app.errors import Refusal, internal_error, unavailable
from app.logs import log_failure

# The loop accepts one connection a turn, so a large step lets it turn after this many outputs.
_SLICE = 128
# With this many steps waiting, the front-end has fallen behind, and sends each stream their tokens together.
_BACKLOG_STEPS = 3


class Dispatcher:
    def __init__(self, inputs: Inputs, stats: Stats, abort: Callable[[str], None]) -> None:
        # Outputs for any other id come from a sequence that was aborted.
        self.tracks: dict[str, Track] = {}
        self.processors_ran = False
        self._inputs = inputs
        self._stats = stats
        self._abort = abort
        self._merged: dict[Track, list[int]] = {}

    def end(self, sequence_id: str, finished: bool) -> None:
        """Stop a sequence that has `finished` at a stop string, or that nobody waits for. Safe to repeat."""
        if track := self.tracks.get(sequence_id):
            self._retire(track, FinishReason.STOP if finished else FinishReason.ABORT)
            self._abort(sequence_id)

    def fail_all(self, refusal: Refusal) -> None:
        for track in list(self.tracks.values()):
            if track.id in self.tracks:  # A failure ends the request's other sequences too.
                self._fail(track, refusal)

    async def deliver(self, steps: list[EngineCoreOutputs]) -> None:
        merge = len(steps) >= _BACKLOG_STEPS
        for step in steps:
            tokens = 0
            earlier: list[float] = []
            for at in range(0, len(step.outputs), _SLICE):
                if at:
                    await asyncio.sleep(0)
                tokens += self._deliver(step.outputs[at : at + _SLICE], step, earlier, merge)
            self._stats.step(step, tokens, earlier)
        if merge:
            for count, track in enumerate(list(self._merged), start=1):
                self._deliver_merged(track)
                if count % _SLICE == 0:
                    await asyncio.sleep(0)

    def _deliver(
        self, outputs: list[EngineCoreOutput], step: EngineCoreOutputs, earlier: list[float], merge: bool
    ) -> int:
        tracks, now, tokens = self.tracks, step.timestamp, 0
        for output in outputs:
            track = tracks.get(output.request_id)
            if track is None:
                continue
            count = len(output.new_token_ids)
            tokens += count
            track.tokens += count
            before, track.last_token_at = track.last_token_at, now
            if before:
                earlier.append(before)
            try:
                if not before or output.finish_reason is not None or output.events is not None:
                    self._deliver_rare(track, output, step, first=not before)
                elif merge and output.new_logprobs is None:
                    self._merged.setdefault(track, []).extend(output.new_token_ids)
                else:
                    track.receiver.advance(output.new_token_ids, output.new_logprobs, None)
            except Exception as error:
                self._give_up(track, error)
        return tokens

    def _deliver_merged(self, track: Track) -> None:
        tokens = self._merged.pop(track)
        try:
            if track.id in self.tracks:
                track.receiver.advance(tokens, None, None)
        except Exception as error:
            self._give_up(track, error)

    def _deliver_rare(
        self, track: Track, output: EngineCoreOutput, step: EngineCoreOutputs, first: bool
    ) -> None:
        """A sequence's first or last output, or one that follows a preemption."""
        if track in self._merged:
            self._deliver_merged(track)
            if track.id not in self.tracks:
                return
        if output.events:
            self._stats.note_events(track, output)
        if first:
            self._stats.begin(track, output, step)
        reason, ending = output.finish_reason, None
        if reason is not None:
            if refusal := self._failure(track, output):
                return self._fail(track, refusal)
            self._retire(track, reason)
            stop_token = output.stop_reason if isinstance(output.stop_reason, int) else None
            ending = Ending(reason is not FinishReason.STOP, stop_token)
        if first:
            track.receiver.begin(track.cached_tokens, output.new_prompt_logprobs_tensors)
        track.receiver.advance(output.new_token_ids, output.new_logprobs, ending)

    def _failure(self, track: Track, output: EngineCoreOutput) -> Refusal | None:
        if output.finish_reason is FinishReason.ABORT:
            return unavailable("The engine gave this request up. Try again.", "engine_unavailable")
        if output.finish_reason is FinishReason.ERROR:
            error = output.error
            if error and error.code == "validation_error":
                return Refusal(error.message[:500], code="invalid_request")
            if error and error.retryable:
                return unavailable("The engine could not run this request now.", "engine_unavailable", 1)
            return Refusal("The engine failed while generating this reply.", code="engine_error", status=500)
        if track.order.sampling.logits_processors and processor_failed(output, self._inputs.failure_token):
            message = "A logits processor that this request chose failed."
            return Refusal(message, param="logits_processors", code="processor_error", status=500)
        return None

    def _give_up(self, track: Track, error: Exception) -> None:
        log_failure("delivering a token", error)
        self.end(track.id, finished=False)
        track.receiver.fail(internal_error())

    def _fail(self, track: Track, refusal: Refusal) -> None:
        self._retire(track, FinishReason.ERROR)
        track.receiver.fail(refusal)

    def _retire(self, track: Track, reason: FinishReason) -> None:
        del self.tracks[track.id]
        self._stats.finish(track, reason)
        if track.order.sampling.logits_processors:
            self.processors_ran = True
