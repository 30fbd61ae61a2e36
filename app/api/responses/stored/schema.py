"""Describes the store's replies for the OpenAPI page. They are written without these models."""

from typing import Literal

from pydantic import BaseModel


class ListedItem(BaseModel, extra="allow"):
    """An input or output item, with the fields of its type."""

    id: str
    type: str


class ItemList(BaseModel):
    object: Literal["list"]
    data: list[ListedItem]
    first_id: str
    last_id: str
    has_more: bool


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response.deleted"]
    deleted: Literal[True]


class ConversationObject(BaseModel):
    id: str
    object: Literal["conversation"]
    created_at: int
    metadata: dict[str, str]


class DeletedConversation(BaseModel):
    id: str
    object: Literal["conversation.deleted"]
    deleted: Literal[True]
