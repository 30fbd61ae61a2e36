"""A tool loop on each protocol, whole and streamed. Prints a JSON line for each."""

import json
import sys

import litellm

url, name, prompt, tool_result = sys.argv[1:]
litellm.telemetry = False
litellm.suppress_debug_info = True
PARAMETERS = {"type": "object", "properties": {"level": {"type": "integer"}}, "required": ["level"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "dim", "description": "Dim the lamps.", "parameters": PARAMETERS},
    }
]
ROUTES = {
    "chat": {"model": f"hosted_vllm/{name}", "api_base": f"{url}/v1"},
    "responses": {
        "model": f"openai/responses/{name}",
        "api_base": f"{url}/v1",
        "reasoning_effort": {"effort": "high", "summary": "detailed"},
        "allowed_openai_params": ["reasoning_effort"],
    },
    "messages": {"model": f"anthropic/{name}", "api_base": url},
}


def ask(route, messages, stream):
    reply = litellm.completion(messages=messages, tools=TOOLS, stream=stream, api_key="none", **route)
    return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message


def loop(route, stream):
    messages = [{"role": "system", "content": "Mind the lamps."}, {"role": "user", "content": prompt}]
    first, levels = ask(route, messages, stream), []
    messages.append(first.model_dump())
    for call in first.tool_calls:
        levels.append(json.loads(call.function.arguments)["level"])
        messages.append({"role": "tool", "tool_call_id": call.id, "content": tool_result})
    last = ask(route, messages, stream)
    return {"levels": levels, "text": last.content, "reasoning": getattr(last, "reasoning_content", None)}


for protocol, route in ROUTES.items():
    for stream in (False, True):
        print(json.dumps({"protocol": protocol, "stream": stream, **loop(route, stream)}))
