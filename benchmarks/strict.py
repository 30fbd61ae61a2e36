"""What strict tools cost when their schemas are new, so that a grammar must be compiled for them."""

import json
import statistics
import uuid

from benchmarks.client import BenchError
from benchmarks.coding_agent import AGENT_TOOLS
from benchmarks.timing import times_of
from benchmarks.workloads import chat_body, say

TOOL_COUNTS = {"1 tool": 1, "20 tools": 20}
_STRICT_REQUESTS = 8
_WORD = "tide"
_ANSWER = say(f"<think>\n {_WORD}\n</think>\n\nYes.")


async def measure_strict_tools(server, tool_count, quick):
    """Requests go one at a time, to an engine that steps as fast as it can."""
    await server.prepare(step_ms=0, tools=_new_tools(tool_count))
    requests = 2 if quick else _STRICT_REQUESTS
    bodies = [chat_body(server.model, _ANSWER, tools=_new_tools(tool_count)) for _ in range(requests)]
    new = await _send_one_by_one(server, bodies)
    seen = await _send_one_by_one(server, bodies[-1:] * requests)
    figures = new | {f"seen_{name}": value for name, value in seen.items()}
    return figures | {"enforced": await _is_enforced(server)}


def _new_tools(count):
    """A coding agent's tools, each with one more parameter, whose name no cache has seen."""
    tools = []
    for tool in AGENT_TOOLS[:count]:
        schema = tool["function"]["parameters"]
        properties = schema["properties"] | {f"note_{uuid.uuid4().hex[:8]}": {"type": "string"}}
        schema = schema | {"properties": properties, "required": list(properties)}
        tools.append(tool | {"function": tool["function"] | {"parameters": schema, "strict": True}})
    return tools


async def _send_one_by_one(server, bodies):
    await server.settle()
    before = server.cpu_with_ended_children()
    replies = [await server.post(body) for body in bodies]
    await server.settle()
    after = server.cpu_with_ended_children()
    frontend, engine = ((b - a) / len(bodies) * 1e3 for a, b in zip(before, after, strict=True))
    return {
        "first_token_ms": statistics.median(map(_seconds_to_first_token, replies)) * 1e3,
        "frontend_cpu_ms": frontend,
        "engine_cpu_ms": engine,
        "cpu_ms": frontend + engine,
    }


def _seconds_to_first_token(reply):
    reply.events()
    return times_of(_WORD.encode(), reply.reads, reply.read_times)[0] - reply.sent


async def _is_enforced(server):
    """A server that ignores `strict` is cheap. Under a grammar, the engine ends a script that breaks it."""
    call = {"name": AGENT_TOOLS[0]["function"]["name"], "arguments": {"unknown": _WORD}}
    script = say(f"<think>\n\n</think>\n\n<tool_call>\n{json.dumps(call)}\n</tool_call>")
    reply = await server.post(chat_body(server.model, script, tools=_new_tools(1)))
    try:
        return not any(_WORD.encode() in event for event in reply.events())
    except BenchError:
        return True
