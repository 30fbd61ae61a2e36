"""A tool loop on each protocol, whole and streamed. Prints a JSON line for each."""

import asyncio
import json
import sys

from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

url, name, prompt, tool_result = sys.argv[1:]


async def drain(_context, events):
    async for _ in events:
        pass


async def loop(model, stream):
    levels = []

    def dim(level: int) -> str:
        """Dim the lamps."""
        levels.append(level)
        return tool_result

    agent = Agent(model, instructions="Mind the lamps.", tools=[dim])
    result = await agent.run(prompt, event_stream_handler=drain if stream else None)
    return {"levels": levels, "text": result.output, "reasoning": result.response.thinking}


async def main():
    provider = OpenAIProvider(base_url=f"{url}/v1", api_key="none")
    models = {
        "chat": OpenAIChatModel(name, provider=provider),
        "responses": OpenAIResponsesModel(
            name, provider=provider, settings={"openai_reasoning_summary": "detailed"}
        ),
        "messages": AnthropicModel(name, provider=AnthropicProvider(base_url=url, api_key="none")),
    }
    for protocol, model in models.items():
        for stream in (False, True):
            print(json.dumps({"protocol": protocol, "stream": stream, **await loop(model, stream)}))


asyncio.run(main())
