"""The responses that this front-end is running, and the task that writes their progress."""

import asyncio
import contextlib
from collections.abc import Callable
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


class Journal:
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
                await asyncio.sleep(RENEW_SECONDS)  # The frames wait for the database to come back.
            except Exception as error:
                log_failure("writing events to the store", error)

    async def _write(self, renews_all: bool) -> None:
        progress: dict[str, responses.Progress] = {}
        room = _WRITE_BYTES
        for recording in self.recordings.values():
            runs = recording.unwritten(room)
            room -= sum(map(len, runs))
            if runs or renews_all:
                progress[recording.id] = responses.Progress(recording.owner, runs)
        if not progress:
            return
        unfinished = await self.database.write_ahead_of_others(partial(responses.advance, progress=progress))
        for response_id, written in progress.items():
            if response_id not in unfinished:
                self.note_ended_elsewhere(response_id)
            elif response_id in self.recordings:
                self.recordings[response_id].note_written(len(written.runs_of_frames))


class Recording:
    """One response on its way into the store."""

    def __init__(self, journal: Journal, owner: str, prompted: ResponseInput) -> None:
        self.id = ""
        # Called if the response is cancelled, deleted or given up while it runs.
        self.on_ended_elsewhere: Callable[[], None] = lambda: None
        # Called with the error if the store can take no more of a running response's events.
        self.on_overflow: Callable[[ApiError], None] = lambda error: None
        self._journal = journal
        self._database = journal.database
        self.owner = owner
        self._prompted = prompted
        self._begun: responses.Begun | None = None
        self._frames: list[bytes] = []
        # A run keeps its bounds once it is cut, because a write that seems to fail may have been committed.
        self._runs: list[bytes] = []

    @property
    def is_running(self) -> bool:
        return self.id in self._journal.recordings

    async def begin(self, response: JsonObject, frames: bytes = b"") -> None:
        """Raises `StoreFull` if its input doesn't fit."""
        await self._begin(responses.begin, response, self._prompted, frames)

    async def begin_unstored_turn(self) -> None:
        """Begin a response that only its conversation will keep. Raises `StoreFull` as `begin` does."""
        await self._begin(responses.begin_unstored_turn, self._prompted)

    async def _begin(self, query: Callable[..., responses.Begun], *args: object) -> None:
        self._begun = await self._database.write(retention.within_limits(query), self.owner, *args)
        self.id = self._begun.id
        self._journal.enter(self)

    def add(self, frames: bytes) -> None:
        """Runs for every token of a background response."""
        self._frames.append(frames)

    def unwritten(self, room: int) -> list[bytes]:
        """The oldest runs of frames, until they fill `room` bytes."""
        if run := b"".join(self._frames):
            self._runs.append(run)
        self._frames.clear()
        runs = []
        for run in self._runs:
            if room <= 0:
                break
            runs.append(run)
            room -= len(run)
        return runs

    def note_written(self, count: int) -> None:
        del self._runs[:count]

    async def finish(self, response: JsonObject, frames: bytes = b"") -> None:
        """Returns once the response and all its frames are committed. It may be tried again if it fails."""
        while self.is_running and (self._frames or self._runs):
            await asyncio.sleep(WRITE_SECONDS / 4)
        assert self._begun
        await self._database.write(responses.finish, self._begun, response, self._prompted, frames)
        self.release()

    async def discard(self) -> None:
        """Delete an unfinished response whose id no client has seen."""
        if self.is_running:
            self.release()
            with contextlib.suppress(ApiError):
                await self._database.write(responses.delete_response, self.owner, self.id)

    def release(self) -> None:
        """Stop renewing the lease, so that an unfinished response is failed in time. Safe to repeat."""
        self._journal.recordings.pop(self.id, None)
