"""The store, as the routes see it. Every method raises `ApiError` for what it can't do."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Sequence
from time import monotonic
from typing import Any

from app.errors import shutting_down
from app.json_types import JsonObject
from app.keys import Keys
from app.settings import Settings
from app.store.database.database import Database
from app.store.following import EventPoller
from app.store.journal import Journal, Recording
from app.store.limits import StoreLimits
from app.store.queries import conversations, lifecycle, responses
from app.store.queries.recall import load_context
from app.store.queries.space import within_limits
from app.store.recent_histories import RecentHistories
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
)
from app.store.upkeep import Maintenance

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
        await self._database.write(lifecycle.cancel, owner, response_id)
        self._journal.note_ended_elsewhere(response_id)

    async def delete_response(self, owner: str, response_id: str) -> None:
        await self._database.write(lifecycle.delete_response, owner, response_id)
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
