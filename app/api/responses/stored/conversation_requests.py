"""The bodies of the Conversations routes, with the limits that OpenAI's SDK states."""

from typing import Annotated

from pydantic import Field, StringConstraints

from app.api import limits
from app.api.fields.request_body import RequestObject
from app.api.responses.history import AnyItem

_NewItems = Annotated[
    list[AnyItem],
    limits.max_items(limits.MAX_ADDED_ITEMS),
    limits.members_within_limit("content", "summary", "tools"),
]
_Metadata = Annotated[
    dict[Annotated[str, StringConstraints(max_length=64)], Annotated[str, StringConstraints(max_length=512)]],
    limits.max_items(16),
]


class CreateConversationRequest(RequestObject):
    items: _NewItems = Field([])
    metadata: _Metadata = Field({})


class UpdateConversationRequest(RequestObject):
    metadata: _Metadata = Field({}, description="Replaces all of it.")


class AddItemsRequest(RequestObject):
    items: _NewItems
