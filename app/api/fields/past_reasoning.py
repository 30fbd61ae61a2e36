"""Read the reasoning of a past turn, in each provider's spelling.

Gateways and SDKs send back what their provider gave them, often in several spellings at once. The turn gets
the text once. What only another provider can read is reported, and leaves no note in the prompt: the model
would take a note for a thought of its own.
"""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from typing import Any

from app.api.fields.content_parts import ContentReader
from app.prompt import Part

_PREFIX = "prefrontal:"


# The keys that may hold a block's text, by its type.
_TEXT_KEYS = {
    # Anthropic's and LiteLLM's hold a string, and Mistral's holds parts.
    "thinking": ("thinking", "text"),
    "redacted_thinking": (),
    # The AI SDK's, LangChain's, and an item of Responses.
    "reasoning": ("text", "reasoning", "content"),
    "reasoning_text": ("text",),
    # OpenRouter's.
    "reasoning.text": ("text",),
    "reasoning.summary": (),
    "reasoning.encrypted": (),
}
_OPAQUE_KEYS = ("signature", "encrypted_content", "data")
# The signature of our own reasoning that is shown.
_CARRIES_NOTHING = (None, "", "unsigned")


def is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("type"), str) and part["type"] in _TEXT_KEYS


def report_unread(reader: ContentReader) -> None:
    """Report that the history has reasoning that the model is not shown."""
    reader.adjusted["history.reasoning"] = "omitted"


def read_block(block: Mapping[str, Any], where: str, reader: ContentReader) -> str:
    """Read a block of reasoning: its text, or else what we encoded in it, or else its summary."""
    for key in _TEXT_KEYS[block["type"]]:
        if block.get(key) and (text := reader.text(block[key], f"{where}.{key}")):
            return text
    for key in _OPAQUE_KEYS:
        if text := decode_reasoning(block.get(key)):
            return text
        if block.get(key) not in _CARRIES_NOTHING:
            report_unread(reader)
    return reader.text(block.get("summary"), f"{where}.summary")


def read_blocks(given: Any, where: str, reader: ContentReader) -> str:
    """Read LiteLLM's `thinking_blocks` or OpenRouter's `reasoning_details`. Summaries are a last resort."""
    if not given or isinstance(given, str):
        return given or ""
    texts: list[str] = []
    summaries: list[str] = []
    last_index = None
    for at, block in enumerate(given if isinstance(given, list) else [given]):
        if not is_reasoning(block):
            report_unread(reader)
        elif text := read_block(block, f"{where}[{at}]", reader):
            pieces = summaries if block["type"] == "reasoning.summary" else texts
            # A client may keep each delta of a stream as a block. Those of one text share an index.
            index = block.get("index")
            if pieces and (index is None or index != last_index):
                pieces.append("\n")
            pieces.append(text)
            last_index = index
    return "".join(texts or summaries)


def split_reasoning(
    members: Sequence[Any], where: str, reader: ContentReader
) -> tuple[list[Part], str | None]:
    """Read an answer's parts, and apart from them its reasoning. That is None if no part is reasoning."""
    parts: list[Part] = []
    thoughts = []
    for at, member in enumerate(members):
        if is_reasoning(member):
            thoughts.append(read_block(member, f"{where}[{at}]", reader))
        else:
            parts += reader.parts(member, f"{where}[{at}]")
    return parts, "\n".join(filter(None, thoughts)) if thoughts else None


def first_spelling(spellings: Sequence[str | None], reader: ContentReader) -> str | None:
    """Choose among a message's spellings of its reasoning: the first that has text.

    Another that says something else is reported. Empty reasoning is kept, since some templates tell it from
    none.
    """
    texts = list(dict.fromkeys(filter(None, spellings)))
    if not texts:
        return "" if "" in spellings else None
    # Gateways join blocks in their own ways, so whitespace doesn't count.
    if any("".join(other.split()) not in "".join(texts[0].split()) for other in texts[1:]):
        report_unread(reader)
    return texts[0]


def encode_reasoning(reasoning: str) -> str:
    """Pack hidden reasoning into a signature or an `encrypted_content`, for the client to send back.

    Clients keep these in saved conversations, so the format must stay readable: a prefix, then the
    reasoning's UTF-8 in base64. Another format needs another prefix. It is encoded, and is no secret.
    """
    return _PREFIX + b64encode(reasoning.encode()).decode()


def decode_reasoning(field: object) -> str:
    """Unpack what `encode_reasoning` gave. What another provider has signed or encrypted gives no text."""
    if not isinstance(field, str) or not field.startswith(_PREFIX):
        return ""
    try:
        return b64decode(field.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
