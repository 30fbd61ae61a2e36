"""The Agents SDK with a deferred tool, and a search that the server or the client runs. Prints the answer."""

import asyncio
import sys

from agents import (
    Agent,
    ModelSettings,
    ModelTracing,
    OpenAIResponsesModel,
    Runner,
    ToolSearchTool,
    function_tool,
    set_tracing_disabled,
    tool_namespace,
)
from agents.models.openai_responses import Converter
from openai import AsyncOpenAI

url, name, execution, question = sys.argv[1:]
set_tracing_disabled(True)
INSTRUCTIONS = "Mind the lamps."


@function_tool(defer_loading=True, strict_mode=False)
def dim(level: int) -> str:
    """Lowers a lamp's brightness."""
    with open("calls.txt", "a") as calls:
        calls.write(f'dim {{"level": {level}}}\n')
    return "Done."


async def search(model, tools, items):
    """The runner refuses a search that the client runs, so that step is taken without it."""
    unused = dict.fromkeys(("output_schema", "previous_response_id", "conversation_id", "prompt"))
    options = {"handoffs": [], "tracing": ModelTracing.DISABLED, **unused}
    response = await model.get_response(INSTRUCTIONS, items, ModelSettings(), tools, **options)
    *thoughts, call = response.to_input_items()
    namespace, _search = Converter.convert_tools(tools, []).tools
    output = {"type": "tool_search_output", "execution": "client", "tools": [namespace]}
    return [*thoughts, call, output | {"call_id": call["call_id"]}]


async def main():
    model = OpenAIResponsesModel(name, AsyncOpenAI(base_url=f"{url}/v1", api_key="none"))
    hall = tool_namespace(name="hall", description="The hall.", tools=[dim])
    tools, items = [*hall, ToolSearchTool(execution=execution)], [{"role": "user", "content": question}]
    if execution == "client":
        items += await search(model, tools, items)
    result = await Runner.run(Agent("Caretaker", instructions=INSTRUCTIONS, model=model, tools=tools), items)
    print(result.final_output)


asyncio.run(main())
