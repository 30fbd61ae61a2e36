"""A request's items on their way into the store."""

from collections.abc import Container, Sequence

from msgspec import json

from app.api.fields.values import required_string
from app.api.responses.history import InputItem, names_reasoning, placed, type_of
from app.api.responses.output import ID_PREFIXES
from app.store.records import SECRET_ID, StoredContext, StoredItem, is_id, secret_id

_ID_PREFIXES = ID_PREFIXES | {"function_call_output": "fco", "custom_tool_call_output": "ctco"}


def references_in(items: Sequence[InputItem], field: str) -> dict[str, str]:
    """The id in each `item_reference`, by its place.

    Every turn passes its whole history through here, so a place is spelled only for a reference.
    """
    references = {}
    for at, item in enumerate(items):
        if type_of(item) == "item_reference":
            where = f"{field}[{at}]"
            references[where] = required_string(item, "id", where)
    return references


def reasoning_named_in(items: Sequence[InputItem], field: str, *, has_history: bool) -> dict[str, str]:
    """The id of each reasoning item that came back without its text, by its place.

    Without a chain or a conversation, the store could only find an id that this server has made.
    """
    return {
        f"{field}[{at}]": item["id"] or ""
        for at, item in enumerate(items)
        if names_reasoning(item) and (has_history or SECRET_ID.fullmatch(item["id"] or ""))
    }


def with_referenced(items: list[InputItem], field: str, recalled: StoredContext) -> list[InputItem]:
    """With the stored item in place of each reference."""
    found = recalled.referenced
    if not found:
        return items
    return [
        found[where].decoded | {"id": found[where].id} if where in found else item
        for item, where in placed(items, field)
    ]


def for_storing(
    items: Sequence[InputItem],
    field: str,
    recalled: StoredContext,
    *,
    final_ids: bool,
    skipped: Container[int] = (),
) -> list[StoredItem]:
    """An item that needs an id gets it here with `final_ids`, and otherwise when it is first written."""
    taken = {item.id for item in recalled.earlier}
    stored = []
    for at, (item, where) in enumerate(placed(items, field)):
        if at in skipped:
            continue
        made = as_stored(item, taken, recalled.referenced.get(where))
        if final_ids and not made.id:
            made = StoredItem(secret_id(made.id_prefix), made.json, is_original=True)
        stored.append(made)
    return stored


def as_stored(item: InputItem, taken: set[str], referenced: StoredItem | None = None) -> StoredItem:
    """An item is listed under its own id, if it has one that no earlier item has. Pages depend on that.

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
