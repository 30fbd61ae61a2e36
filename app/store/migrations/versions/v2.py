"""Format 2: a size for each owner, a mark on items that a reference may name, and small rows of events."""

from collections.abc import Iterator

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, ForeignKey, Integer, Text, false, text

revision = "2"
down_revision = "1"

_ROW_BYTES = 300
_ROW_TEXT_BYTES = 2**15
_OUTPUT_TYPES = ("message", "reasoning", "function_call", "custom_tool_call")


def upgrade() -> None:
    # This comes first. It waits for the writes of replicas that still run format 1, and fails their next.
    op.drop_table("prefrontal_size_changes")
    op.create_table(
        "prefrontal_size_changes",
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("owner", Text, nullable=False),
        Column("bytes", BigInteger, nullable=False),
    )
    for table in ("prefrontal_responses", "prefrontal_conversations"):
        op.create_index(f"ix_{table}_owner", table, ["owner", "written_at"])
    _mark_originals()
    _split_events()
    _count_sizes()


def _mark_originals() -> None:
    """Format 1 doesn't say who made an item's id, but its JSON does.

    An id that a client chose is in the JSON. So is that of an output item, but there it precedes the type.
    A client's item of such a type was validated, which put its type first.
    """
    heads = [f"""'{{"id":"' || id || '","type":"{kind}"'""" for kind in _OUTPUT_TYPES]
    is_output = " OR ".join(f"substr(json, 1, length({head})) = {head}" for head in heads)
    is_original = f"""
        EXISTS (SELECT 1 FROM prefrontal_documents AS d
            WHERE d.digest = document AND ({is_output} OR json NOT LIKE '%' || id || '%'))"""
    # A response to a conversation has only copies, which stay when an item is deleted from that.
    copies = """
        WITH RECURSIVE copies (digest) AS (
            SELECT last_item FROM prefrontal_responses WHERE settings LIKE '%"conversation":{"id":"conv%'
            UNION SELECT (SELECT parent FROM prefrontal_items i WHERE i.digest = copies.digest) FROM copies
        ) SELECT digest FROM copies"""
    for table in ("prefrontal_items", "prefrontal_conversation_items"):
        op.add_column(table, Column("is_original", Boolean, nullable=False, server_default=false()))
        op.execute(f"UPDATE {table} SET is_original = true WHERE {is_original}")
    op.execute(f"UPDATE prefrontal_items SET is_original = false WHERE digest IN ({copies})")


def _split_events() -> None:
    op.add_column("prefrontal_events", Column("further_parts", Integer, nullable=False, server_default="0"))
    op.create_table(
        "prefrontal_event_parts",
        Column("response_id", Text, ForeignKey("prefrontal_responses.id"), primary_key=True),
        Column("last_number", BigInteger, primary_key=True),
        Column("part", Integer, primary_key=True),
        Column("size", BigInteger, nullable=False),
        Column("text", Text, nullable=False),
    )
    execute = op.get_bind().execute
    large = text(f"SELECT response_id, last_number FROM prefrontal_events WHERE size > {_ROW_TEXT_BYTES}")
    take = text("DELETE FROM prefrontal_events WHERE response_id = :id AND last_number = :n RETURNING lines")
    add_row = text("INSERT INTO prefrontal_events VALUES (:id, :n, :size, :text, :part)")
    add_part = text("INSERT INTO prefrontal_event_parts VALUES (:id, :n, :part, :size, :text)")
    for response_id, last_number in execute(large).all():
        lines = execute(take, {"id": response_id, "n": last_number}).scalar_one().split("\n")
        for number, group in _grouped(lines, last_number - len(lines) + 1):
            # A character has up to four bytes.
            step = len(group) if len(group.encode()) <= _ROW_TEXT_BYTES else _ROW_TEXT_BYTES // 4
            pieces = [group[start : start + step] for start in range(0, len(group), step)]
            first, *rest = (
                {"id": response_id, "n": number, "part": at, "size": len(piece.encode()), "text": piece}
                for at, piece in enumerate(pieces)
            )
            execute(add_row, first | {"part": len(rest)})
            if rest:
                execute(add_part, rest)


def _grouped(lines: list[str], first_number: int) -> Iterator[tuple[int, str]]:
    """Runs of events that fit a row, or long events alone, each with its last number."""
    start = size = 0
    for at, line in enumerate(lines):
        length = len(line.encode())
        if size and size + length > _ROW_TEXT_BYTES:
            yield first_number + at - 1, "\n".join(lines[start:at])
            start, size = at, 0
        size += length + 1
    yield first_number + len(lines) - 1, "\n".join(lines[start:])


def _count_sizes() -> None:
    of_response = "AS part JOIN prefrontal_responses AS entry ON entry.id = part.response_id"
    of_conversation = "AS part JOIN prefrontal_conversations AS entry ON entry.id = part.conversation_id"
    op.execute(f"""
        INSERT INTO prefrontal_size_changes (owner, bytes)
        SELECT owner, sum(size + {_ROW_BYTES}) FROM (
            SELECT owner, size FROM prefrontal_responses
            UNION ALL SELECT owner, size FROM prefrontal_conversations
            UNION ALL SELECT owner, 0 FROM prefrontal_items
            UNION ALL SELECT owner, 0 FROM prefrontal_long_settings {of_response}
            UNION ALL SELECT owner, 0 FROM prefrontal_leases {of_response}
            UNION ALL SELECT owner, part.size FROM prefrontal_events {of_response}
            UNION ALL SELECT owner, part.size FROM prefrontal_event_parts {of_response}
            UNION ALL SELECT owner, 0 FROM prefrontal_conversation_items {of_conversation}
            UNION ALL SELECT owner, size FROM prefrontal_documents JOIN (
                SELECT owner, document FROM prefrontal_items
                UNION SELECT owner, document FROM prefrontal_long_settings {of_response}
                UNION SELECT owner, document FROM prefrontal_conversation_items {of_conversation}
            ) AS used ON used.document = digest
        ) AS counted GROUP BY owner""")
