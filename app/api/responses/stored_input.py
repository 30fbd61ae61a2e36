"""A request's items and the store: those that it refers to, those that it repeats, and those to be saved."""

from collections import Counter
from collections.abc import Container, Hashable, Sequence
from functools import cache
from typing import TYPE_CHECKING

from msgspec import json

from app.api import limits
from app.api.fields.content_parts import ContentReader
from app.api.fields.history_builder import HistoryBuilder, required_string
from app.api.responses.history import InputItem, names_reasoning, placed, read_item, type_of
from app.api.responses.output_items import ID_PREFIXES
from app.decoding import check_weight
from app.errors import ApiError
from app.generation.task import Caller
from app.json_types import first_string
from app.prompt import MediaPart, Message, text_of
from app.settings import Settings
from app.store.records import SECRET_ID, ContextQuery, StoredContext, StoredItem, is_id, secret_id
from app.work import in_thread

if TYPE_CHECKING:
    from app.store.store import Store

_ID_PREFIXES = ID_PREFIXES | {
    "function_call_output": "fco",
    "custom_tool_call_output": "ctco",
    "tool_search_output": "tso",
}
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
# No JSON of this size is too heavy.
_LIGHT_BYTES = 2**18


async def load_context(
    store: "Store",
    caller: Caller,
    settings: Settings,
    given: Sequence[InputItem],
    field: str,
    *,
    previous_response_id: str = "",
    conversation_id: str = "",
    needs_history: bool = True,
) -> StoredContext:
    """Load what a request refers to. It has the limits that it would have if the client had sent it."""
    has_history = bool(previous_response_id or conversation_id)
    references = _references_in(given, field)
    reasoning = _reasoning_named_in(given, field, has_history=has_history)
    if not (references or reasoning or (has_history and needs_history)):
        return StoredContext()
    query = ContextQuery(
        max_items=limits.MAX_MESSAGES - len(given),
        max_bytes=settings.max_body_bytes,
        previous_response_id=previous_response_id,
        conversation_id=conversation_id,
        needs_history=needs_history,
        references=references,
        optional_references=reasoning,
    )
    context = await store.load_context(caller.key.owner, query)
    # This size decides whether later work on the request leaves the event loop.
    caller.body_bytes += context.size
    if context.size > _LIGHT_BYTES:
        await in_thread(_check_weight, context, query.max_bytes)
    return context


def _check_weight(context: StoredContext, max_body_bytes: int) -> None:
    """Refuse a history that is too costly to decode. Each of its items has passed this check alone."""
    try:
        items = (*context.earlier, *context.referenced.values())
        check_weight(b",".join(item.prompt_json for item in items), max_body_bytes)
    except ApiError as error:
        message = f"{error.message} That counts the stored items. Begin a shorter history."
        raise ApiError(message, code=error.code, status=error.status) from None


def _references_in(items: Sequence[InputItem], field: str) -> dict[str, str]:
    """The id in each `item_reference`, by its place.

    Every turn passes its whole history through here, so a place is spelled only for a reference.
    """
    references = {}
    for at, item in enumerate(items):
        if type_of(item) == "item_reference":
            where = f"{field}[{at}]"
            references[where] = required_string(item, "id", where)
    return references


def _reasoning_named_in(items: Sequence[InputItem], field: str, *, has_history: bool) -> dict[str, str]:
    """The id of each reasoning item that came back without its text, by its place.

    Without a chain or a conversation, the store could only find an id that this server has made.
    """
    return {
        f"{field}[{at}]": item["id"] or ""
        for at, item in enumerate(items)
        if names_reasoning(item) and (has_history or SECRET_ID.fullmatch(item["id"] or ""))
    }


def with_referenced(items: list[InputItem], field: str, context: StoredContext) -> list[InputItem]:
    """The items, with the stored one in place of each reference."""
    found = context.referenced
    if not found:
        return items
    return [
        found[where].decoded | {"id": found[where].id} if where in found else item
        for item, where in placed(items, field)
    ]


def for_storing(
    items: Sequence[InputItem],
    field: str,
    context: StoredContext,
    *,
    final_ids: bool,
    skipped: Container[int] = (),
) -> list[StoredItem]:
    """The items as the store takes them. Missing ids are made now with `final_ids`, or else later."""
    taken = {item.id for item in context.earlier}
    stored = []
    for at, (item, where) in enumerate(placed(items, field)):
        if at in skipped:
            continue
        made = _as_stored(item, taken, context.referenced.get(where))
        if final_ids and not made.id:
            made = StoredItem(secret_id(made.id_prefix), made.json, is_original=True)
        stored.append(made)
    return stored


def _as_stored(item: InputItem, taken: set[str], referenced: StoredItem | None = None) -> StoredItem:
    """One item for the store. It keeps its own id if no earlier item has that, which paging depends on.

    `taken` has the ids of the earlier items, and gets this one's.
    """
    if referenced:
        own_id, text = referenced.id, referenced.json
    else:
        own_id, text = item.get("id") or "", json.encode(item)
    if is_id(own_id) and own_id not in taken:
        taken.add(own_id)
        return StoredItem(own_id, text)
    return StoredItem("", text, _ID_PREFIXES.get(type_of(item), "item"))


def duplicates_in(items: Sequence[InputItem], earlier: Sequence[StoredItem]) -> set[int]:
    """The positions of the `items` that repeat one of `earlier`.

    Some clients name a stored history and send part of it again. An id alone doesn't show that, since a
    client may give one id to different items. Nor does content alone, since a user may say "Go on." twice. So
    an item is a duplicate if it makes the same prompt as a stored one, and also one of these holds:

    - it has that item's id;
    - it is a call that still waits for its output, or the output that its call has already;
    - it comes before such a duplicate, in the request as in the history;
    - the request begins with the whole history, answers included.
    """
    if not earlier:
        return set()
    finder = _Finder(items, earlier)
    named = finder.named()
    return {*named, *finder.before(named), *finder.whole_history()}


class _Finder:
    """Applies the rules of `duplicates_in`, reading each item at most once."""

    def __init__(self, items: Sequence[InputItem], earlier: Sequence[StoredItem]) -> None:
        self._items = items
        self._earlier = earlier
        # Most requests repeat nothing, so an item is read only once it is in question.
        self._sent = cache(lambda at: _meaning(items[at], f"input[{at}]"))
        self._stored = cache(lambda at: _meaning(earlier[at].decoded, "input"))

    def named(self) -> dict[int, int]:
        """The duplicates that an id or a call id shows, each with the position of its original."""
        by_id = {item.id: at for at, item in enumerate(self._earlier)}
        # For each call id the call, or its output if it has one.
        by_call_id = {_call_id(item.decoded): at for at, item in enumerate(self._earlier)}
        found = {}
        for at, item in enumerate(self._items):
            call_id = _call_id(item)
            same_id = by_id.get(first_string(item, "id") or "")
            same_call = by_call_id.get(call_id) if call_id else None
            for original in (same_id, same_call):
                if original is not None and self._repeats(at, original):
                    found[at] = original
            if at not in found and type_of(item) in _CALLS:
                by_call_id.pop(call_id, None)  # A new call has taken the id, and its output is new too.
        return found

    def before(self, named: dict[int, int]) -> list[int]:
        """The duplicates without an id that stand before the last named one, such as the user's messages."""
        if not named:
            return []
        last = max(named)
        others = [at for at in range(last) if at not in named]
        if not others:
            return []
        taken = set(named.values())
        unmatched = Counter(self._stored(at) for at in range(named[last]) if at not in taken)
        found = []
        for at in others:
            if unmatched[self._sent(at)]:
                unmatched[self._sent(at)] -= 1
                found.append(at)
        return found

    def whole_history(self) -> range:
        """The positions of the history, if the items begin with all of it. They may lack its reasoning."""
        count, answered = 0, False
        for original, stored in enumerate(self._earlier):
            if count < len(self._items) and self._repeats(count, original):
                count += 1
                answered |= stored.decoded.get("role") == "assistant" or type_of(stored.decoded) in _CALLS
            elif type_of(stored.decoded) != "reasoning":
                return range(0)
        return range(count if answered else 0)

    def _repeats(self, at: int, original: int) -> bool:
        kind = type_of(self._items[at])
        if kind != type_of(self._earlier[original].decoded):
            return False
        # Reasoning may come back without its text.
        return self._sent(at) in (self._stored(original), _NO_REASONING)


def _call_id(item: InputItem) -> str | None:
    return first_string(item, "call_id") if item.get("type") in _CALLS + _OUTPUTS else None


def _meaning(item: InputItem, where: str) -> Hashable:
    """What an item puts in the prompt. A client may send it back in another shape than it was stored in."""
    history = HistoryBuilder("input")
    read_item(item, where, history, ContentReader())
    return type_of(item), json.encode(item.get("tools")), *map(_said, history.finish())


def _said(message: Message) -> Hashable:
    parts = message.content if isinstance(message.content, list) else []
    sources = tuple(part.source for part in parts if isinstance(part, MediaPart))
    calls = tuple((call.id, call.name, repr(call.arguments)) for call in message.tool_calls)
    return message.role, text_of(message.content), sources, message.reasoning, calls, message.call_id


_NO_REASONING = _meaning({"type": "reasoning"}, "input")
