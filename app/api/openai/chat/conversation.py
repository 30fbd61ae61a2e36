"""The fields of a chat request that make its prompt."""

from typing import Annotated

from pydantic import Field

from app.api import limits
from app.api.fields.content import ContentReader, refuse_malformed
from app.api.fields.history import KnownItems
from app.api.fields.thinking import ThinkingFields
from app.api.openai.chat.history import ChatInputMessage, read_messages
from app.api.openai.chat.tools import ChatTool
from app.json_types import JsonObject
from app.prompt import Conversation

ChatMessages = Annotated[
    list[ChatInputMessage],
    limits.at_most(limits.MAX_MESSAGES),
    limits.members_within_limit("content", "tool_calls"),
]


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
        refuse_malformed(messages, prefilled=self.continue_final_message)
        return Conversation(
            messages,
            tools=[declared.tool(f"tools[{at}]") for at, declared in enumerate(self.tools or ())],
            template_kwargs=self.template_kwargs(),
            documents=self.documents or (),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            has_media=reader.has_media,
        )
