"""An MCP server on standard input and output, with two tools. It notes each call in `calls.txt`."""

import json
import sys
from pathlib import Path

LEVEL = {"type": "object", "properties": {"level": {"type": "integer"}}, "required": ["level"]}
TOOLS = [
    {
        "name": name,
        "description": description,
        "inputSchema": LEVEL,
        "annotations": {"readOnlyHint": True},
    }
    for name, description in (("dim", "Lowers a lamp's brightness."), ("shade", "Draws a curtain."))
]


def result_of(method, parameters):
    match method:
        case "initialize":
            server = {"name": "hall", "version": "1"}
            version = parameters["protocolVersion"]
            return {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": server}
        case "tools/list":
            return {"tools": TOOLS}
        case "tools/call":
            with Path(sys.argv[1], "calls.txt").open("a") as calls:
                calls.write(f"{parameters['name']} {json.dumps(parameters['arguments'])}\n")
            return {"content": [{"type": "text", "text": "Done."}]}
    return None


def answer(request):
    result = result_of(request["method"], request.get("params"))
    if result is None:
        return {"error": {"code": -32601, "message": "Method not found"}}
    return {"result": result}


for line in sys.stdin:
    message = json.loads(line)
    if "id" in message and "method" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer(message)}), flush=True)
