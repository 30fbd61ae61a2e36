"""The responses that this front-end is running, and the task that writes their progress."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

from app.errors import ApiError
from app.json_types import JsonObject
from app.logs import log_failure
from app.store.database.database import Database
from app.store.queries import responses, retention
from app.store.records import ResponseInput

# Events are written this often, those of all responses in one transaction.
WRITE_SECONDS = 0.1
RENEW_SECONDS = 1.0
# The backlog of an outage is written in parts of about this size, each of which is done within the timeout.
_WRITE_BYTES = 2**22


class Recorder:
    """The task that logs the events and renews the leases of all recordings, in one transaction at a time."""

    def __init__(self, database: Database) -> None:
        self.database = database
        # By id, from when each one's beginning is committed.
        self.recordings: dict[str, Recording] = {}
        self._has_recordings = asyncio.Event()

    def enter(self, recording: "Recording") -> None:
        self.recordings[recording.id] = recording
        self._has_recordings.set()

    def note_ended_elsewhere(self, response_id: str) -> None:
        """Stop a recording whose response has been cancelled, deleted or given up."""
        if recording := self.recordings.pop(response_id, None):
            recording.on_ended_elsewhere()

    async def run(self) -> None:
        renewed_at = 0.0
        while True:
            if not self.recordings:
                self._has_recordings.clear()
                await self._has_recordings.wait()
                renewed_at = monotonic()
            await asyncio.sleep(WRITE_SECONDS)
            renews_all = monotonic() - renewed_at >= RENEW_SECONDS
            if renews_all:
                renewed_at = monotonic()
            try:
                await self._write(renews_all)
            except ApiError:
                await asyncio.sleep(RENEW_SECONDS)  # The events wait for the database to come back.
            except Exception as error:
                log_failure("writing events to the store", error)

    async def _write(self, renews_all: bool) -> None:
        progress: dict[str, responses.Progress] = {}
        room = _WRITE_BYTES
        for recording in self.recordings.values():
            batches, room = recording.unwritten(room)
            if batches or renews_all:
                progress[recording.id] = responses.Progress(recording.owner, batches)
        if not progress:
            return
        unfinished = await self.database.write_ahead_of_others(partial(responses.advance, progress=progress))
        for response_id, written in progress.items():
            if response_id not in unfinished:
                self.note_ended_elsewhere(response_id)
            elif response_id in self.recordings:
                self.recordings[response_id].note_written(len(written.batches))


class Recording:
    """One response on its way into the store."""

    def __init__(self, recorder: Recorder, owner: str, stored_input: ResponseInput) -> None:
        self.id = ""
        # Called if the response is cancelled, deleted or given up while it runs.
        self.on_ended_elsewhere: Callable[[], None] = lambda: None
        # Called with the error if the store can take no more of a running response's events.
        self.on_overflow: Callable[[ApiError], None] = lambda error: None
        self._recorder = recorder
        self._database = recorder.database
        self.owner = owner
        self._stored_input = stored_input
        self._unfinished: responses.UnfinishedResponse | None = None
        # The JSON of the events that have yet to be logged: the newest, and the older ones in batches.
        # A batch keeps its bounds, because a write that seems to fail may have been committed.
        self._events: list[bytes] = []
        self._batches: list[list[bytes]] = []

    @property
    def is_running(self) -> bool:
        return self.id in self._recorder.recordings

    async def begin(self, response: JsonObject, events: Sequence[bytes] = ()) -> None:
        """Write the response, its input and its first events. Raises `StoreFull` if the input doesn't fit."""
        await self._begin(responses.begin, response, self._stored_input, events)

    async def begin_unstored_turn(self) -> None:
        """Begin a response that only its conversation will keep. Raises `StoreFull` as `begin` does."""
        await self._begin(responses.begin_unstored_turn, self._stored_input)

    async def _begin(self, query: Callable[..., responses.UnfinishedResponse], *args: object) -> None:
        self._unfinished = await self._database.write(retention.within_limits(query), self.owner, *args)
        self.id = self._unfinished.id
        self._recorder.enter(self)

    def add(self, events: Sequence[bytes]) -> None:
        """Queue the JSON of more events for the log. It runs for every token of a background response."""
        self._events += events

    def unwritten(self, room: int) -> tuple[list[list[bytes]], int]:
        """The oldest batches of events, until they fill `room` bytes, and the room that is left."""
        if self._events:
            self._batches.append(self._events)
            self._events = []
        batches = []
        for batch in self._batches:
            if room <= 0:
                break
            batches.append(batch)
            room -= sum(map(len, batch))
        return batches, room

    def note_written(self, count: int) -> None:
        del self._batches[:count]

    async def finish(self, response: JsonObject, events: Sequence[bytes] = ()) -> None:
        """Commit the response's end, after all of its events. It may be tried again if it fails."""
        while self.is_running and (self._events or self._batches):
            await asyncio.sleep(WRITE_SECONDS / 4)
        assert self._unfinished
        await self._database.write(responses.finish, self._unfinished, response, self._stored_input, events)
        self.release()

    async def discard(self) -> None:
        """Delete an unfinished response whose id no client has seen."""
        if self.is_running:
            self.release()
            with contextlib.suppress(ApiError):
                await self._database.write(responses.delete_response, self.owner, self.id)

    def release(self) -> None:
        """Stop renewing the lease, so that an unfinished response is failed in time. Safe to repeat."""
        self._recorder.recordings.pop(self.id, None)
