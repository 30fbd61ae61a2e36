"""A session with one turn for each question. Prints the answers as a JSON list.

The variable TRUNCATION sets that field, and CONVERSATION names a stored conversation to go on with.
"""

import asyncio
import base64
import json
import os
import sys
from pathlib import Path

from agents import (
    Agent,
    CustomTool,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIConversationsSession,
    OpenAIResponsesModel,
    Runner,
    SQLiteSession,
    ToolOutputImage,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

url, name, protocol, delivery, memory, tool_names, *questions = sys.argv[1:]
set_tracing_disabled(True)


@function_tool
def read_file(path: str) -> str:
    """Read a text file."""
    return Path(path).read_text()


@function_tool
def view_image(path: str) -> ToolOutputImage:
    """Look at a PNG file."""
    encoded = base64.b64encode(Path(path).read_bytes()).decode()
    return ToolOutputImage(image_url=f"data:image/png;base64,{encoded}")


@function_tool(strict_mode=False)
def write_file(path: str, text: str) -> str:
    """Write a text file."""
    Path(path).write_text(text)
    return "Written."


def take_note(_context, text):
    with Path("notes.txt").open("a") as notes:
        notes.write(f"{text}\n")
    return "Noted."


TOOLS = {
    tool.name: tool
    for tool in (read_file, view_image, write_file, CustomTool("take_note", "Add to the notes.", take_note))
}


async def ask(agent, question, options):
    if delivery == "whole":
        return await Runner.run(agent, question, max_turns=100, **options)
    result = Runner.run_streamed(agent, question, max_turns=100, **options)
    async for _ in result.stream_events():
        pass
    return result


async def options_for_memory(client):
    """Where the history is kept: by the SDK, or in one of three ways by the server."""
    match memory:
        case "client":
            return {"session": SQLiteSession("lamps")}
        case "previous_response_id":
            return {"auto_previous_response_id": True}
        case "conversations_session":
            return {"session": OpenAIConversationsSession(openai_client=client)}
        case "conversation_id":
            return {
                "conversation_id": os.environ.get("CONVERSATION") or (await client.conversations.create()).id
            }


async def main():
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key="none")
    models = {
        "responses": OpenAIResponsesModel(name, client),
        "chat": OpenAIChatCompletionsModel(name, client, should_replay_reasoning_content=lambda _: True),
    }
    tools = [TOOLS[tool] for tool in tool_names.split(",")]
    agent = Agent("Caretaker", instructions="Mind the lamps.", model=models[protocol], tools=tools)
    agent.model_settings = ModelSettings(truncation=os.environ.get("TRUNCATION"))
    options, answers = await options_for_memory(client), []
    for question in questions:
        result = await ask(agent, question, options)
        answers.append(result.final_output)
        if memory == "previous_response_id":
            options = {"previous_response_id": result.last_response_id}
    print(json.dumps(answers))


asyncio.run(main())
