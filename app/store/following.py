"""Reads new events for all the clients of this front-end that follow background responses.

Every stream of a background response is read from the store, the first one too. So no client ever holds an
event that a crash could take back, and one that returns to any replica finds the same numbers.

A follower holds one page at a time. One that is up to date gets a page of a single row's size from the next
poll, which is less than its connection buffers anyway. One that is behind reads larger pages by itself, and
counts them against the server's memory. While there is no room for that, it goes on at the pace of the poll.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from app import work
from app.errors import ApiError, internal_error
from app.logs import log_failure
from app.store.database.database import Database
from app.store.queries import events
from app.store.records import Cursor, NewEvents, not_found

POLL_SECONDS = 0.1
_CATCHING_UP_ROWS = 8
# As rows, as one text and as frames.
_CATCHING_UP_MEMORY = 3 * _CATCHING_UP_ROWS * events.ROW_TEXT_BYTES


class EventPoller:
    """One transaction in each interval serves all who are waiting, however many they are."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: list[tuple[Cursor, asyncio.Future[NewEvents | ApiError]]] = []
        self._has_waiting = asyncio.Event()

    async def pages(self, cursor: Cursor) -> AsyncGenerator[NewEvents, None]:
        """All that follows the cursor, until the response ends. A page may be empty."""
        page = NewEvents(b"", cursor, has_more=False, ended=False)
        while not page.ended:
            with contextlib.ExitStack() as memory:
                read = self._await_poll
                if page.has_more:
                    with contextlib.suppress(ApiError):
                        memory.enter_context(work.reserved(_CATCHING_UP_MEMORY))
                        read = self._catch_up
                page = await read(page.reached)
                yield page

    async def _catch_up(self, cursor: Cursor) -> NewEvents:
        if found := await self._database.read(events.read_after, [cursor], _CATCHING_UP_ROWS):
            return found[cursor]
        raise not_found("response", cursor.response_id)

    async def _await_poll(self, cursor: Cursor) -> NewEvents:
        """Returns after the next poll, perhaps with no events."""
        answer: asyncio.Future[NewEvents | ApiError] = asyncio.get_running_loop().create_future()
        self._waiting.append((cursor, answer))
        self._has_waiting.set()
        result = await answer
        if isinstance(result, ApiError):
            raise result
        return result

    async def run(self) -> None:
        while True:
            await self._has_waiting.wait()
            self._has_waiting.clear()
            waiting, self._waiting = self._waiting, []
            found, failure = await self._poll(list({cursor for cursor, _ in waiting}))
            for cursor, answer in waiting:
                if not answer.cancelled():
                    answer.set_result(
                        found.get(cursor) or failure or not_found("response", cursor.response_id)
                    )
            await asyncio.sleep(POLL_SECONDS)

    async def _poll(self, cursors: list[Cursor]) -> tuple[dict[Cursor, NewEvents], ApiError | None]:
        try:
            return await self._database.read(events.read_after, cursors, 1), None
        except ApiError as error:
            return {}, error
        except Exception as error:
            log_failure("reading events from the store", error)
            return {}, internal_error()
