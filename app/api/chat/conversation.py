"""The fields of a chat request that make its prompt."""

from typing import Annotated

from msgspec.structs import replace
from pydantic import Field

from app.api import limits
from app.api.chat.history import ChatInputMessage, read_messages
from app.api.chat.tools import ChatTool
from app.api.fields.content import ContentReader, refuse_malformed
from app.api.fields.history import KnownItems
from app.api.fields.thinking import ThinkingFields
from app.json_types import JsonObject
from app.prompt import Conversation, Message, text_of

ChatMessages = Annotated[
    list[ChatInputMessage],
    limits.at_most(limits.MAX_MESSAGES),
    limits.members_within_limit("content", "tool_calls"),
]
# These mark a message as a prefill: `prefix` for DeepSeek and Mistral, `partial` for Kimi and Qwen.
_PREFILL_KEYS = ("prefix", "partial")


class ConversationFields(ThinkingFields):
    messages: ChatMessages = Field(min_length=1)
    tools: Annotated[list[ChatTool], limits.at_most(limits.MAX_TOOLS)] | None = None
    documents: Annotated[list[JsonObject], limits.at_most(limits.MAX_PARTS)] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(
        self, reader: ContentReader | None = None, known: KnownItems | None = None
    ) -> Conversation:
        reader = reader or ContentReader()
        messages = read_messages(self.messages, reader, known)
        prefilled = self._continues(messages[-1])
        for at, message in enumerate(messages[:-1] if prefilled else messages):
            if message.extra:
                messages[at] = _closed(message, reader)
        refuse_malformed(messages, prefilled=prefilled)
        return Conversation(
            messages,
            tools=[declared.tool(f"tools[{at}]") for at, declared in enumerate(self.tools or ())],
            template_kwargs=self.template_kwargs(),
            documents=self.documents or (),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=prefilled,
            has_media=reader.has_media,
        )

    def _continues(self, final: Message) -> bool:
        """Whether the model goes on with the final message, in place of starting a turn."""
        if self.continue_final_message:
            return True
        if final.role != "assistant" or final.tool_calls:
            return False
        if _prefill_keys(final):
            return True
        # Chat UIs resend a reply that was cut in its reasoning, with no flag. A request that says how its
        # prompt ends is taken at its word.
        if not self.add_generation_prompt or "continue_final_message" in self.model_fields_set:
            return False
        return bool(final.reasoning) and not text_of(final.content)


def _prefill_keys(message: Message) -> list[str]:
    return [key for key in _PREFILL_KEYS if message.extra and message.extra.get(key) is True]


def _closed(message: Message, reader: ContentReader) -> Message:
    """Take back and report a message's claim to be a prefill. A template would leave its turn open."""
    keys = _prefill_keys(message)
    if not keys or not message.extra:
        return message
    reader.adjusted |= {f"messages.{key}": "false" for key in keys}
    return replace(message, extra={key: value for key, value in message.extra.items() if key not in keys})
