"""The first format."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, ForeignKey, Index, Integer, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "prefrontal_documents",
        Column("digest", Text, primary_key=True),
        Column("size", BigInteger, nullable=False),
        Column("json", Text, nullable=False),
    )
    op.create_table(
        "prefrontal_items",
        Column("digest", Text, primary_key=True),
        Column("parent", Text, ForeignKey("prefrontal_items.digest"), index=True),
        Column("owner", Text, nullable=False),
        Column("id", Text, nullable=False, index=True),
        _document(),
        Column("written_at", Double, nullable=False),
    )
    op.create_table(
        "prefrontal_responses",
        Column("id", Text, primary_key=True),
        Column("owner", Text, nullable=False),
        Column("status", Text, nullable=False),
        Column("background", Boolean, nullable=False),
        Column("written_at", Double, nullable=False, index=True),
        Column("last_item", Text, ForeignKey("prefrontal_items.digest"), index=True),
        Column("output_count", Integer, nullable=False),
        Column("size", BigInteger, nullable=False),
        Column("settings", Text, nullable=False),
        Column("outcome", Text, nullable=False),
    )
    op.create_table(
        "prefrontal_long_settings", _response_id(), Column("name", Text, primary_key=True), _document()
    )
    op.create_table("prefrontal_leases", _response_id(), Column("renewals", BigInteger, nullable=False))
    op.create_table(
        "prefrontal_events",
        _response_id(),
        Column("last_number", BigInteger, primary_key=True),
        Column("size", BigInteger, nullable=False),
        Column("lines", Text, nullable=False),
    )
    op.create_table(
        "prefrontal_conversations",
        Column("id", Text, primary_key=True),
        Column("owner", Text, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        Column("written_at", Double, nullable=False, index=True),
        Column("size", BigInteger, nullable=False),
        Column("metadata", Text, nullable=False),
    )
    op.create_table(
        "prefrontal_conversation_items",
        Column("conversation_id", Text, ForeignKey("prefrontal_conversations.id"), primary_key=True),
        Column("position", BigInteger, primary_key=True),
        Column("id", Text, nullable=False),
        _document(),
        Index("ix_prefrontal_conversation_items_id", "id", "conversation_id", unique=True),
    )
    op.create_table(
        "prefrontal_size_changes",
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("bytes", BigInteger, nullable=False),
    )


def _document() -> Column[Any]:
    return Column("document", Text, ForeignKey("prefrontal_documents.digest"), nullable=False, index=True)


def _response_id() -> Column[Any]:
    return Column("response_id", Text, ForeignKey("prefrontal_responses.id"), primary_key=True)
