"""A session with one turn for each question, which the server compacts. Prints the answers as a JSON list.

After a compaction, pydantic-ai sends only the item or block and what follows it.
"""

import asyncio
import json
import sys
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicCompaction, AnthropicModel
from pydantic_ai.models.openai import OpenAICompaction, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

url, name, way, delivery, instructions, *questions = sys.argv[1:]


def read_file(path: str) -> str:
    """Read a text file."""
    return Path(path).read_text()


async def drain(_context, events):
    async for _ in events:
        pass


def model_and_compaction():
    responses = OpenAIResponsesModel(name, provider=OpenAIProvider(base_url=f"{url}/v1", api_key="none"))
    match way:
        case "threshold":
            return responses, OpenAICompaction()
        case "endpoint":
            return responses, OpenAICompaction(message_count_threshold=30)
        case "edit":
            provider = AnthropicProvider(base_url=url, api_key="none")
            return AnthropicModel(name, provider=provider), AnthropicCompaction()


async def main():
    model, compaction = model_and_compaction()
    # Unlike `instructions`, a system prompt is a part of the history that is compacted.
    agent = Agent(model, system_prompt=instructions, tools=[read_file], capabilities=[compaction])
    handler = drain if delivery == "streamed" else None
    history, answers = [], []
    for question in questions:
        result = await agent.run(question, message_history=history, event_stream_handler=handler)
        history = result.all_messages()
        answers.append(result.output)
    print(json.dumps(answers))


asyncio.run(main())
