"""The store, as the routes see it.

Every stream of a background response is read from the store, the first one too. So no client ever holds an
event that a crash could take back, and one that returns to any replica finds the same numbers.

A follower holds one page at a time. One that is up to date gets a page of a single row's size from the next
poll, which is less than its connection buffers anyway. One that is behind reads larger pages by itself, and
counts them against the server's memory. While there is no room for that, it goes on at the pace of the poll.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Sequence
from time import monotonic
from typing import Any

from app import work
from app.errors import ApiError, internal_error, shutting_down
from app.json_types import JsonObject
from app.keys import Keys
from app.logs import log_failure
from app.settings import Settings
from app.store.database.database import Database
from app.store.maintenance import Maintenance
from app.store.queries import conversations, event_log, responses
from app.store.queries.retention import within_limits
from app.store.queries.stored_context import RecentHistories, load_context
from app.store.quotas import StoreLimits
from app.store.recording import Journal, Recording
from app.store.records import (
    ContextQuery,
    Cursor,
    ItemPage,
    NewEvents,
    Paging,
    ResponseInput,
    StoredContext,
    StoredConversation,
    StoredItem,
    not_found,
)

POLL_SECONDS = 0.1
_CATCHING_UP_ROWS = 8
# As rows, as one text and as frames.
_CATCHING_UP_MEMORY = 3 * _CATCHING_UP_ROWS * event_log.ROW_TEXT_BYTES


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
        if found := await self._database.read(event_log.read_after, [cursor], _CATCHING_UP_ROWS):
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
            return await self._database.read(event_log.read_after, cursors, 1), None
        except ApiError as error:
            return {}, error
        except Exception as error:
            log_failure("reading events from the store", error)
            return {}, internal_error()


# Once the server stops, streams get this long to read the last events of the responses that it has ended.
_LAST_EVENTS_SECONDS = 2
# A deletion waits this long for its text to leave the files. After that, the upkeep sees to it.
_ERASE_SECONDS = 2


class Store:
    """One for each front-end process. An `owner` stands for a key: see `records.owner_of`.

    A read counts what it loads against the request's memory, and stops when the request is cancelled. A write
    runs to its end.
    """

    def __init__(self, settings: Settings, keys: Callable[[], Keys] = dict) -> None:
        """`keys` gives the keys that hold now."""
        self._limits = StoreLimits(settings, keys)
        self._timeout = settings.store_timeout
        self._database = Database(settings, self._limits)
        self._journal = Journal(self._database)
        self._poller = EventPoller(self._database)
        self._recent = RecentHistories()
        self._background: set[asyncio.Task[None]] = set()
        self._streams_end_at = float("inf")

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The store works within this. On leaving, it waits for background responses to be committed."""
        parts = (self._journal, self._poller, Maintenance(self._database, self._journal, self._limits))
        tasks = [asyncio.create_task(part.run()) for part in parts]
        try:
            yield
            if self._background:
                await asyncio.wait(self._background, timeout=self._timeout)
        finally:
            tasks += self._background
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self._database.close()

    def end_streams(self) -> None:
        """A stream of another replica's response must not hold up this one's exit."""
        self._streams_end_at = monotonic() + _LAST_EVENTS_SECONDS

    def in_background(self, work: Coroutine[Any, Any, None]) -> None:
        """For the work that ends a background response, which no request waits for."""
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    # Responses

    async def load_context(self, owner: str, wanted: ContextQuery) -> StoredContext:
        return await self._database.read(load_context, owner, wanted, self._recent)

    def recording(self, owner: str, prompted: ResponseInput) -> Recording:
        return Recording(self._journal, owner, prompted)

    async def response(self, owner: str, response_id: str) -> JsonObject:
        return await self._database.read(responses.load, owner, response_id)

    async def input_items(self, owner: str, response_id: str, paging: Paging) -> ItemPage:
        return await self._database.read(responses.input_page, owner, response_id, paging)

    async def settings_for_events(self, owner: str, response_id: str) -> JsonObject:
        return await self._database.read(responses.settings_for_events, owner, response_id)

    async def events(self, cursor: Cursor) -> AsyncGenerator[NewEvents, None]:
        """Follow a response whose owner `settings_for_events` has checked."""
        async with contextlib.aclosing(self._poller.pages(cursor)) as pages:
            async for page in pages:
                yield page
                if not page.ended and monotonic() > self._streams_end_at:
                    raise shutting_down()

    async def cancel_response(self, owner: str, response_id: str) -> None:
        await self._database.write(responses.cancel, owner, response_id)
        self._journal.note_ended_elsewhere(response_id)

    async def delete_response(self, owner: str, response_id: str) -> None:
        await self._database.write(responses.delete_response, owner, response_id)
        self._journal.note_ended_elsewhere(response_id)
        await self._database.erase(_ERASE_SECONDS)

    # Conversations

    async def create_conversation(
        self, owner: str, metadata: JsonObject, items: Sequence[StoredItem]
    ) -> StoredConversation:
        return await self._database.write(within_limits(conversations.create), owner, metadata, items)

    async def conversation(self, owner: str, conversation_id: str) -> StoredConversation:
        return await self._database.read(conversations.load, owner, conversation_id)

    async def set_metadata(
        self, owner: str, conversation_id: str, metadata: JsonObject
    ) -> StoredConversation:
        return await self._database.write(
            within_limits(conversations.set_metadata), owner, conversation_id, metadata
        )

    async def delete_conversation(self, owner: str, conversation_id: str) -> None:
        await self._database.write(conversations.delete, owner, conversation_id)
        await self._database.erase(_ERASE_SECONDS)

    async def add_items(self, owner: str, conversation_id: str, items: Sequence[StoredItem]) -> ItemPage:
        return await self._database.write(
            within_limits(conversations.add_items), owner, conversation_id, items
        )

    async def items(self, owner: str, conversation_id: str, paging: Paging) -> ItemPage:
        return await self._database.read(conversations.item_page, owner, conversation_id, paging)

    async def item(self, owner: str, conversation_id: str, item_id: str) -> StoredItem:
        return await self._database.read(conversations.load_item, owner, conversation_id, item_id)

    async def delete_item(self, owner: str, conversation_id: str, item_id: str) -> StoredConversation:
        conversation = await self._database.write(conversations.delete_item, owner, conversation_id, item_id)
        await self._database.erase(_ERASE_SECONDS)
        return conversation
