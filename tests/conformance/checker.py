"""Checks a server that plays scripts against one case of the YAML files beside this one.

A case is sent unstreamed and streamed, at several tokens per engine step. All its replies must agree
exactly, and match what it wants. The cases and their right results are model-written. Their keys:

    server                      `hermes` or `xml`, a fixture of that name
    request, messages, tools    what the client sends; `ping`, `dim` and `put` are ready-made tools
    say                         what the model writes; the items of a list are tokenized one by one
    prompt                      what the engine must receive: `has` (once each), `order`, `lacks`, `thinking`,
                                `turns`
    want                        `status`, `error_code`, `choices`, `reasoning`, `content`, `calls`, `finish`,
                                `reasoning_tokens`, `logprob_text`, `logprob_bytes`, `alternatives`
"""

import http.client
import json
from pathlib import Path
from typing import Any

import yaml

from tests.support.replay import read_report, say

Json = dict[str, Any]
CASES = [
    case
    for file in sorted(Path(__file__).parent.glob("*.yaml"))
    for case in yaml.safe_load(file.read_bytes())
]
TURN_START_ID = 128011  # <|im_start|> in the SmolLM3 tokenizer
TOOLS: dict[str, Json] = {
    "ping": {},
    "dim": {"level": {"type": "integer"}},
    "put": {"path": {"type": "string"}, "text": {"type": "string"}},
}


class Mismatch(AssertionError):
    pass


def expect(what: str, got: Any, wanted: Any) -> None:
    if json.dumps(got, sort_keys=True) != json.dumps(wanted, sort_keys=True):
        raise Mismatch(f"{what}: got {got!r:.160}, wanted {wanted!r:.160}")


def strict_json(text: str | bytes) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def exchange(port: int, path: str, body: Json | None = None) -> tuple[int, bytes]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    payload = None if body is None else json.dumps(body)
    connection.request("POST" if body else "GET", path, payload, {"content-type": "application/json"})
    response = connection.getresponse()
    return response.status, response.read()


def tool(spec: str | Json) -> Json:
    if isinstance(spec, str):
        spec = {"name": spec, "parameters": {"type": "object", "properties": TOOLS[spec]}}
    return {"type": "function", "function": {"description": "A tool.", **spec}}


def request_body(model: str, case: Json, script: Json, stream: bool) -> Json:
    marker = " " + say(**script)
    messages = [dict(m) for m in case.get("messages", [{"role": "user", "content": "Go."}])]
    last_user = next(m for m in reversed(messages) if m["role"] == "user")
    last_user["content"] += (
        marker if isinstance(last_user["content"], str) else [{"type": "text", "text": marker}]
    )
    body = {"model": model, "messages": messages}
    if "tools" in case:
        body["tools"] = [tool(spec) for spec in case["tools"]]
    body |= case.get("request", {})
    return body | ({"stream": True, "stream_options": {"include_usage": True}} if stream else {})


def absorb(choice: Json, part: Json, message: Json) -> None:
    """Add a delta, or a whole message, to what a client would hold for this choice."""
    choice["reasoning"] += message.get("reasoning_content") or message.get("reasoning") or ""
    choice["content"] += message.get("content") or ""
    for position, call in enumerate(message.get("tool_calls") or []):
        index = call.get("index", position)
        if index == len(choice["calls"]):
            if not call.get("id") or not call["function"].get("name"):
                raise Mismatch(f"a call's first delta lacks its id or name: {call}")
            choice["calls"].append([call["function"]["name"], ""])
        choice["calls"][index][1] += call.get("function", {}).get("arguments") or ""
    choice["logprobs"] += (part.get("logprobs") or {}).get("content") or []
    if part.get("finish_reason"):
        expect("earlier finish_reason", choice["finish"], None)
        choice["finish"] = part["finish_reason"]


def ask(port: int, body: Json) -> Json:
    status, raw = exchange(port, "/v1/chat/completions", body)
    if status != 200:
        if not strict_json(raw)["error"]["message"]:
            raise Mismatch("an error with no message")
        return {"status": status, "choices": [], "usage": None, "error": raw.decode()}
    if body.get("stream"):
        # str.splitlines, as some clients use: it also splits at U+2028 and U+0085.
        events = [
            line.removeprefix("data: ") for line in raw.decode().splitlines() if line[:1] not in ("", ":")
        ]
        expect("last event", events.pop(), "[DONE]")
        chunks = [strict_json(event) for event in events]
    else:
        chunks = [strict_json(raw)]
    choices: dict[int, Json] = {}
    for chunk in chunks:
        if "error" in chunk:
            raise Mismatch(f"an error under status 200: {chunk['error']!r:.160}")
        for part in chunk["choices"]:
            empty = {"reasoning": "", "content": "", "calls": [], "logprobs": [], "finish": None}
            absorb(
                choices.setdefault(part["index"], empty), part, part.get("delta") or part.get("message") or {}
            )
    return {"status": 200, "choices": [choices[i] for i in sorted(choices)], "usage": chunks[-1].get("usage")}


def parsed_calls(choice: Json) -> list[Any]:
    def parse(arguments: str) -> Any:
        try:
            return strict_json(arguments)
        except ValueError:
            return "INCOMPLETE"

    return [[name, parse(arguments)] for name, arguments in choice["calls"]]


def check_reply(reply: Json, want: Json) -> None:
    expect(f"status ({reply.get('error', '')[:120]})", reply["status"], want.get("status", 200))
    if reply["status"] != 200:
        if "error_code" in want:
            expect("error.code", json.loads(reply["error"])["error"].get("code"), want["error_code"])
        return
    expect("number of choices", len(reply["choices"]), want.get("choices", 1))
    if "reasoning_tokens" in want:
        details = reply["usage"].get("completion_tokens_details") or {}
        expect("reasoning_tokens", details.get("reasoning_tokens"), want["reasoning_tokens"])
    for choice in reply["choices"]:
        check_choice(choice, want)


def check_choice(choice: Json, want: Json) -> None:
    for channel in ("reasoning", "content"):
        if channel in want:
            expect(channel, choice[channel].strip(), want[channel].strip())
    calls = parsed_calls(choice)
    if want.get("finish") == "length":
        calls = [call for call in calls if call[1] != "INCOMPLETE"]
    expect("calls", calls, want.get("calls", []))
    expect("finish_reason", choice["finish"], want.get("finish", "tool_calls" if calls else "stop"))
    if "logprob_text" in want:
        spelled = b"".join(bytes(entry["bytes"]) for entry in choice["logprobs"])
        expect("logprob bytes", spelled.decode(errors="replace"), want["logprob_text"])
    if "logprob_bytes" in want:
        expect("logprob bytes", [entry["bytes"] for entry in choice["logprobs"]], want["logprob_bytes"])
    if "alternatives" in want:
        expect(
            "alternatives",
            sorted({len(e["top_logprobs"]) for e in choice["logprobs"]}),
            [want["alternatives"]],
        )


def check_prompt(port: int, model: str, case: Json) -> None:
    reply = ask(port, request_body(model, case, {"report": True, "step": 256}, stream=False))
    expect(f"status ({reply.get('error', '')[:120]})", reply["status"], 200)
    written = reply["choices"][0]["reasoning"] or reply["choices"][0]["content"]
    seen, want = read_report(written), case["prompt"]
    for text in want.get("has", []):
        expect(f"times {text!r} is in the prompt", seen["prompt"].count(text), 1)
    for text in want.get("lacks", []):
        expect(f"times {text!r} is in the prompt", seen["prompt"].count(text), 0)
    if "order" in want:
        found = [text for text in want["order"] if text in seen["prompt"]]
        expect("the order in the prompt", sorted(found, key=seen["prompt"].index), want["order"])
    if "thinking" in want:
        expect("thinking", not seen["prompt"].rstrip().endswith("</think>"), want["thinking"])
    if "turns" in want:
        expect("turn markers", seen["ids"].count(TURN_START_ID), want["turns"])


def check_case(port: int, model: str, case: Json) -> None:
    if "prompt" in case:
        check_prompt(port, model, case)
    if "want" not in case:
        return
    script = {"text": case.get("say", "Fine.")}
    modes = [(False, 1)] + [(True, step) for step in case.get("steps", [1, 2, 5, 500])]
    replies = [
        ask(port, request_body(model, case, script | {"step": step}, stream)) for stream, step in modes
    ]
    for (stream, step), reply in zip(modes, replies, strict=True):
        try:
            check_reply(reply, case["want"])
            for got, first in zip(reply["choices"], replies[0]["choices"], strict=True):
                for key in ("reasoning", "content", "logprobs"):
                    expect(f"{key} against the unstreamed reply", got[key], first[key])
        except Mismatch as mismatch:
            raise Mismatch(f"{f'streamed, {step} a step' if stream else 'unstreamed'}: {mismatch}") from None
